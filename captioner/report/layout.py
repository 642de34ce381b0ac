"""Arranges a table for a narrow page or screen: group headings, row labels and values."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from captioner.report.table import Table, TableRow

_HEADING_FORMATS = {"Data": "{}", "Model": "{}", "Seeds": "{} seeds", "Alpha": "alpha {}"}


class RowBlock(NamedTuple):
    """The consecutive rows of one seed group."""

    heading: str
    """The values that are constant within every block, which then need no column."""
    rows: list[TableRow]


class TableLayout(NamedTuple):
    label_columns: list[str]
    """The fewest leading columns that identify a row within its block."""
    value_columns: list[str]
    blocks: list[RowBlock]


def compute_layout(table: Table) -> TableLayout:
    groups = itertools.groupby(table.rows, lambda row: (row.get("Data"), row.get("Model")))
    block_rows = [list(rows) for _, rows in groups]
    heading_columns = [
        column
        for column in _HEADING_FORMATS
        if all(len({row.get(column) for row in rows}) == 1 for rows in block_rows)
    ]
    blocks = [RowBlock(_format_heading(rows[0], heading_columns), rows) for rows in block_rows]
    columns = [column for column in table.header if column not in heading_columns]
    label_count = _count_label_columns(columns, block_rows)
    return TableLayout(columns[:label_count], columns[label_count:], blocks)


def format_row_label(table: Table, row: TableRow, label_columns: Sequence[str]) -> str:
    """Joins a row's labels into one cell. With several, a number follows its column's name.

    >>> format_row_label(Table("", ""), {"Stage": "XE", "Width": 5}, ["Stage", "Width"])
    'XE, width 5'
    """
    labels = []
    for column in label_columns:
        if label := table.format_cell(row, column):
            needs_name = len(label_columns) > 1 and label[0].isdigit()
            labels.append(f"{column.lower()} {label}" if needs_name else label)
    return ", ".join(labels)


def _format_heading(row: TableRow, columns: Sequence[str]) -> str:
    formats = _HEADING_FORMATS | ({"Seeds": "1 seed"} if row.get("Seeds") == 1 else {})
    return ", ".join(formats[column].format(row[column]) for column in columns if row.get(column))


def _count_label_columns(columns: Sequence[str], block_rows: Sequence[list[TableRow]]) -> int:
    """A column of scores is never a label, even if the columns before it are ambiguous."""
    for count in range(1, len(columns)):
        is_unique = all(
            len({tuple(map(row.get, columns[:count])) for row in rows}) == len(rows)
            for rows in block_rows
        )
        next_values = (row.get(columns[count]) for rows in block_rows for row in rows)
        if is_unique or any(isinstance(value, float | tuple) for value in next_values):
            return count
    return 1
