"""Writes a report's files: HTML, Markdown, LaTeX, CSV and figures."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from captioner.errors import InputError
from captioner.io.files import write_bytes, write_csv, write_text
from captioner.report.drawing import render_chart
from captioner.report.formats import build_csv_rows
from captioner.report.glossary import build_glossary
from captioner.report.groups import SeedGroup
from captioner.report.rendering import render_template
from captioner.report.sections import Report, Section
from captioner.storage import workdir

_OUTPUT_NAMES = ("index.html", "report.md", "report.tex", "tables", "figures")
_FILE_SUFFIXES = {"tables": (".tex", ".csv"), "figures": (".png", ".pdf")}


def write_report(report: Report, output_directory: Path, code: Sequence[str] = ()) -> Path:
    """Returns the path of the HTML page. `code` lists the plugin files that the gallery may run."""
    sections = _drop_empty_content(report.sections)
    with workdir.acquire_directory(output_directory, {"report": True}, {}, {}, _OUTPUT_NAMES):
        _remove_previous_files(output_directory)
        context = _build_gallery_context(report.groups[0], code)
        tables = [table for section in sections for table in section.tables]
        if "gallery" in context:
            tables.append(context["gallery"].totals)
        for table in tables:
            stem = output_directory / "tables" / table.name
            write_text(stem.with_suffix(".tex"), render_template("annotated.tex", table=table))
            write_csv(stem.with_suffix(".csv"), build_csv_rows(table))
        figures = {
            chart.name: render_chart(chart) for section in sections for chart in section.charts
        }
        for name, figure in figures.items():
            write_bytes(output_directory / f"figures/{name}.png", figure.png)
            write_bytes(output_directory / f"figures/{name}.pdf", figure.pdf)
        context |= {
            "title": report.title,
            "summary": report.summary,
            "glossary": build_glossary(report.groups),
            "sections": sections,
            "figures": figures,
            "table_directory": output_directory / "tables",
        }
        for name in ("report.tex", "report.md", "index.html"):
            write_text(output_directory / name, render_template(name, **context))
    return output_directory / "index.html"


def _drop_empty_content(sections: Sequence[Section]) -> list[Section]:
    non_empty = []
    for section in sections:
        tables = [table for table in section.tables if table.rows]
        charts = [chart for chart in section.charts if chart.panels]
        if tables or charts or section.paragraphs:
            non_empty.append(section._replace(tables=tables, charts=charts))
    return non_empty


def _remove_previous_files(output_directory: Path) -> None:
    """Removes only the tables and figures that the previous report includes."""
    if not (output_directory / "report.tex").exists():
        return
    source = (output_directory / "report.tex").read_bytes()
    included = re.findall(rb"{(tables|figures)/(\w+)\.\w+}", source)
    for directory, stem in [*included, (b"tables", b"verdicts")]:
        for suffix in _FILE_SUFFIXES[directory.decode()]:
            path = output_directory / directory.decode() / (stem.decode() + suffix)
            path.unlink(missing_ok=True)


def _build_gallery_context(group: SeedGroup, code: Sequence[str]) -> dict[str, Any]:
    """Returns the template variable `gallery`, or else `gallery_error`."""
    if not group.runs[0].results[0].cell:
        return {"gallery_error": "It needs a run's workdir: published results have no captions."}
    from captioner.report.gallery import build_gallery  # the rest of a report does not need JAX

    try:
        return {"gallery": build_gallery(group, code)}
    except InputError as error:
        return {"gallery_error": str(error)}
