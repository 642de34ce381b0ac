"""A table of text, numbers and estimates, independent of its output format."""

import contextlib
import dataclasses
import itertools
import statistics
from collections.abc import Generator
from typing import NamedTuple

from captioner.report.estimates import Estimate, MissingResultError
from captioner.report.groups import SeedGroup
from captioner.report.measures import ScoreColumn


class ScoreEstimate(Estimate):
    """An estimate of a score, rather than of a difference. It is formatted as value ± margin."""


class ComparedScore(NamedTuple):
    """A score with the p-value of its difference from a baseline's score."""

    value: float
    p_value: float | None = None
    is_best: bool = False

    @property
    def significance_marks(self) -> str:
        if self.p_value is None:
            return ""
        return "*" * sum(self.p_value < level for level in (0.05, 0.01))


CellValue = str | int | float | Estimate | ComparedScore | None
TableRow = dict[str, CellValue]


@dataclasses.dataclass
class Table:
    name: str
    """The stem of its file names."""
    caption: str
    rows: list[TableRow] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    decimals: dict[str, int] = dataclasses.field(default_factory=dict)
    """By column. The default is 1."""

    @contextlib.contextmanager
    def add_row(self, group: SeedGroup) -> Generator[TableRow]:
        """Yields a row to fill, which is dropped if a result that it needs is missing."""
        row: TableRow = {"Data": group.data, "Model": group.model}
        with contextlib.suppress(MissingResultError):
            yield row
            self.rows.append(row)
            self.add_stall_notes(group)

    def add_stall_notes(self, group: SeedGroup) -> None:
        """Adds a footnote for each stage whose best checkpoint is step 0."""
        for stage in filter(group.is_stalled, group.runs[0].stages):
            self.add_note(format_stall_note(group, stage))

    def add_note(self, note: str) -> None:
        """Adds a footnote, unless the table already has it."""
        if note not in self.notes:
            self.notes.append(note)

    def register_column(self, measure: ScoreColumn) -> str:
        """Records the precision that `measure` needs, and returns its column's title."""
        self.decimals[measure.title] = max(measure.decimals, self.decimals.get(measure.title, 1))
        return measure.title

    @property
    def header(self) -> list[str]:
        """All rows' columns. One that earlier rows lack follows its predecessor in its row."""
        header: list[str] = []
        for row in self.rows:
            for previous, column in itertools.pairwise([None, *row]):
                if column and column not in header:
                    header.insert(header.index(previous) + 1 if previous else 0, column)
        return header

    def is_numeric(self, column: str) -> bool:
        return not any(isinstance(row.get(column), str) for row in self.rows)

    def format_cell(self, row: TableRow, column: str) -> str:
        return format_cell_value(row.get(column), self.decimals.get(column, 1))


def format_stall_note(group: SeedGroup, stage: str) -> str:
    """Returns the footnote for a stage whose best checkpoint is step 0."""
    seeds = [
        str(seed.runs[0].settings["seed"])
        for seed in group.split_by_seed()
        if seed.is_stalled(stage)
    ]
    scope = f" with seed {', '.join(seeds)}" if len(group.runs) > 1 else ""
    return (
        f"† {stage.upper()} of {group.label} never beat its initial weights on validation{scope}, "
        "so its checkpoint is those weights."
    )


def format_cell_value(value: CellValue, decimals: int = 1) -> str:
    """Formats a cell's value.

    >>> format_cell_value(ScoreEstimate(112.24, 108.2, 116.2))
    '112.2 ± 4.0'
    >>> format_cell_value(Estimate(-0.04, -1.26, 1.3, (0.96, -0.04, -1.04)))
    '-0.0 (-1.3 to +1.3), sd 1.0'
    """
    match value:
        case ScoreEstimate(value=score, low=low, high=high):
            return f"{score:z.{decimals}f} ± {(high - low) / 2:.{decimals}f}"
        case Estimate(value=difference, low=low, high=high, seeds=seeds):
            spread = f", sd {statistics.stdev(seeds):.{decimals}f}" if len(seeds) > 1 else ""
            signed = f"+.{decimals}f"
            return f"{difference:{signed}} ({low:{signed}} to {high:{signed}}){spread}"
        case ComparedScore():
            return format_cell_value(value.value, decimals)
        case float():
            return f"{value:z.{decimals}f}"
        case int():
            return f"{value:,}"
    return value or ""
