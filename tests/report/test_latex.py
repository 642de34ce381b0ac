"""LaTeX tables, compiled on the default page of the article class."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from captioner.report.estimates import Estimate
from captioner.report.latex import format_tabulars
from captioner.report.rendering import render_template
from captioner.report.table import Table

requires_pdflatex = pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")


def compile_latex(source_path, output_directory):
    """Asserts that the file compiles, and that nothing overflows the page."""
    command = [
        "pdflatex",
        "-halt-on-error",
        f"-output-directory={output_directory}",
        source_path.name,
    ]
    process = subprocess.run(command, cwd=source_path.parent, capture_output=True, input=b"")
    log = process.stdout.decode(errors="replace")
    assert process.returncode == 0, log[-1000:]
    assert not re.findall(r"Overfull.*|Float too large.*", log)


def compile_in_article(table_paths, directory, class_options="", packages="booktabs"):
    body = "\n\n".join(rf"\input{{{path}}}" for path in table_paths)
    preamble = rf"\documentclass[{class_options}]{{article}}\usepackage{{{packages}}}"
    (directory / "paper.tex").write_text(rf"{preamble}\begin{{document}}{body}\end{{document}}")
    compile_latex(directory / "paper.tex", directory)


@pytest.fixture(scope="module")
def large_table():
    rows = [
        {"Data": "coco", "Model": f"transformer ({'directory/' * 12}{index // 30})"}
        | {"Stage": f"STAGE{index}†", "Signature": "tok:ptb-2|metrics:coco-1.2|" * (index % 4)}
        | {
            f"REGULARISED − XE at width {width}": Estimate(100 * index + width + 0.5, -1, 1, (0, 1))
            for width in range(8)
        }
        for index in range(60)
    ]
    return Table("large", "A caption with 95% intervals.", rows, ["† A footnote."])


def test_every_value_appears_once_beside_its_row_label(large_table):
    lines = "\n".join(format_tabulars(large_table)).splitlines()
    pairs = [
        (line.partition("$")[0], value)
        for line in lines
        for value in re.findall(r"\+(\d+)\.5 \(", line)
    ]
    expected = [(f"STAGE{row}", str(100 * row + width)) for row in range(60) for width in range(8)]
    assert sorted(pairs) == sorted(expected)


def test_a_table_file_includes_its_caption_and_footnotes(large_table):
    source = render_template("annotated.tex", table=large_table)
    assert r"A caption with 95\% intervals." in source and r"$^\dagger$ A footnote." in source


@requires_pdflatex
@pytest.mark.parametrize(
    ("class_options", "packages"), [("", "booktabs"), ("twocolumn", "booktabs,graphicx")]
)
def test_a_large_table_fits_the_page(large_table, tmp_path, class_options, packages):
    (tmp_path / "large.tex").write_text(render_template("annotated.tex", table=large_table))
    compile_in_article([Path("large.tex")], tmp_path, class_options, packages)
