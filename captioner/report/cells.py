"""Builds the cells that several tables have in common."""

from collections.abc import Mapping, Sequence

from captioner.report.estimates import BootstrapSamples, Estimate, MissingResultError
from captioner.report.groups import ResultSelector, SeedGroup
from captioner.report.measures import ScoreColumn
from captioner.report.table import ScoreEstimate, Table, TableRow
from captioner.storage.results import SearchOverrides


def format_beam_width(beam_size: float) -> str:
    """Formats a beam width. Infinite width is exact search."""
    return f"{beam_size:g}".replace("inf", "exact")


def format_search_flags(search: SearchOverrides) -> str:
    return " ".join(f"--{name}={value}" for name, value in search) or "default"


def build_search_cells(group: SeedGroup, selector: ResultSelector) -> TableRow:
    """Returns the cells that identify a stage and its search."""
    return {
        "Stage": group.format_stage_title(selector.stage),
        "Width": format_beam_width(selector.beam_size),
        "Alpha": f"{selector.alpha:g}",
    }


def build_estimate_cells(samples_by_title: Mapping[str, BootstrapSamples]) -> TableRow:
    """Returns a cell with a confidence interval for each title."""
    return {title: Estimate.from_samples(samples) for title, samples in samples_by_title.items()}


def build_mean_cells(
    group: SeedGroup, columns_by_title: Mapping[str, str], selector: ResultSelector
) -> TableRow:
    """Returns a cell with the mean over seeds for each title."""
    return {
        title: group.compute_seed_mean(column, selector)
        for title, column in columns_by_title.items()
    }


def build_score_cells(
    table: Table, group: SeedGroup, selector: ResultSelector, measures: Sequence[ScoreColumn]
) -> TableRow:
    """Returns a cell for each measure. One without per-image statistics has no interval."""
    cells: TableRow = {}
    for measure in move_cider_first(measures):
        try:
            cells[table.register_column(measure)] = ScoreEstimate.from_samples(
                group.get_bootstrap_samples(measure.column, selector)
            )
        except MissingResultError:
            cells[table.register_column(measure)] = group.compute_seed_mean(
                measure.column, selector
            )
    return cells


def move_cider_first(measures: Sequence[ScoreColumn]) -> list[ScoreColumn]:
    """A phone shows only the first score without scrolling."""
    return sorted(measures, key=lambda measure: measure.column != "cider")
