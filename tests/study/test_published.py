"""Checks the committed report, and the figures in the docs, against the committed results."""

import re
from pathlib import Path

import numpy as np
import pytest

from captioner.cli.report import generate_report
from captioner.report import sections
from captioner.report.drawing import RenderedChart, render_chart
from captioner.study import exact_search
from tests.report.fake_runs import load_groups, read_csv

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"
RESULTS_DIRECTORY = DOCS_DIRECTORY.parent / "results"


@pytest.fixture(scope="module")
def report_directory(tmp_path_factory):
    """The report, regenerated from the committed per-image results. Rendering is slow, so only the
    charts that the study defines are rendered. The report's tests cover the others."""

    def draw_study_chart(chart):
        if chart.name in ("along", "own_score"):
            return render_chart(chart)
        return RenderedChart(b"", b"", [b""] * len(chart.panels))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("captioner.report.writer.render_chart", draw_study_chart)
        return generate_report(
            [RESULTS_DIRECTORY / "study"], tmp_path_factory.mktemp("report")
        ).parent


def read_primary_rows(report_directory, table_name):
    rows = read_csv(report_directory / f"tables/{table_name}.csv")
    return [row for row in rows if (row["Data"], row["Model"]) == ("coco10k", "transformer")]


def parse_table_rows(markdown):
    return [line[2:-2].split(" | ") for line in markdown.splitlines() if line.startswith("| ")]


def is_subsequence(cells, source_cells):
    remaining_cells = iter(source_cells)
    return all(cell in remaining_cells for cell in cells)


def assert_page_quotes_source(page_name, source):
    """Each numeric table row is a subsequence of a row of `source`, and each interval is in it."""
    page, source_rows = (DOCS_DIRECTORY / page_name).read_text("utf-8"), parse_table_rows(source)
    result_pattern = r"\d\.\d|supported|undecided"
    rows = [row for row in parse_table_rows(page) if re.search(result_pattern, "".join(row))]
    assert rows
    for row in rows:
        assert any(is_subsequence(row, source_row) for source_row in source_rows), row
    for interval in re.findall(r"[+-][\d.]+ \([+-][\d.]+ to [+-][\d.]+\)", " ".join(page.split())):
        assert interval in source


@pytest.mark.slow
def test_committed_report_matches_committed_results(report_directory):
    committed_directory = RESULTS_DIRECTORY / "report"
    for path in [report_directory / "report.md", *report_directory.glob("tables/*.tex")]:
        committed_path = committed_directory / path.relative_to(report_directory)
        assert path.read_bytes() == committed_path.read_bytes()
    figure_names = {path.name for path in report_directory.glob("figures/*.png")}
    assert figure_names == {path.name for path in committed_directory.glob("figures/*.png")}


@pytest.mark.slow
def test_data_set_with_the_controls_is_primary(report_directory):
    rows = read_csv(report_directory / "tables/controls.csv")
    assert {row["Data"] for row in rows} == {"coco10k"}


@pytest.mark.slow
@pytest.mark.parametrize("page_name", ["../README.md", "study.md"])
def test_study_figures_in_docs_match_the_report(report_directory, page_name):
    assert_page_quotes_source(page_name, (report_directory / "report.md").read_text("utf-8"))


def test_paper_figures_in_docs_match_the_tables():
    tables = [path.read_text("utf-8") for path in RESULTS_DIRECTORY.glob("papers/*/table.md")]
    assert_page_quotes_source("papers.md", "\n".join(tables))


@pytest.mark.slow
def test_exact_search_gain_excluding_empty_captions_matches_the_arrays(report_directory):
    rows = read_primary_rows(report_directory, "empty")
    assert [row["Seed"] for row in rows] == ["1", "2", "3"]
    for row in rows:
        run_directory = RESULTS_DIRECTORY / f"study/coco10k/transformer-seed{row['Seed']}"
        sweep_rows = read_csv(run_directory / "sweep.csv")
        searches = [(cell["stage"], cell["beam_size"], cell["alpha"]) for cell in sweep_rows]
        beam_cider = np.load(run_directory / "sweep.npz")["cider"][
            searches.index(("xe", "5", "0.0"))
        ]
        exact = np.load(run_directory / "exact.npz")
        is_nonempty = exact["length"][0] > 0
        assert not is_nonempty.all()
        expected = (exact["cider"][0] - beam_cider)[is_nonempty].mean()
        assert float(row["Excluding empty"]) == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
def test_search_error_rate_matches_the_error_analysis(monkeypatch):
    # The default allows for bfloat16 rounding, and so ignores up to 4 of this run's search errors.
    monkeypatch.setattr(exact_search, "LOG_PROB_TOLERANCE", 1e-4)
    (group,) = load_groups(RESULTS_DIRECTORY / "study/coco10k/transformer-seed1")
    column = "% true search errors"
    analysis_rows = sections.build_error_section([group]).tables[0].rows
    expected = {row["Stage"]: row[column].value for row in analysis_rows if row["Width"] == 5}
    exact_rows = exact_search.make_exact_search_table([group]).rows
    actual = {row["Stage"]: row["% missed by width 5"] for row in exact_rows}
    assert {stage: actual[stage] for stage in expected} == pytest.approx(expected, abs=0.1)
    assert expected["XE"] > 30
