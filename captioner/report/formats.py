"""Renders a table as CSV rows and as Markdown."""

import re
import statistics
from typing import Any

from captioner.report.estimates import Estimate
from captioner.report.table import CellValue, ComparedScore, Table, TableRow

# An underscore inside a word starts no emphasis, so it needs no escape.
_MARKDOWN_SPECIAL = re.compile(r"[\\`*\[\]<>|$&~]|(?<![^\W_])_|_(?![^\W_])")


def build_csv_rows(table: Table) -> list[dict[str, Any]]:
    """Returns rows of plain values. An estimate gets a column for each of its components."""
    csv_rows = []
    for row in table.rows:
        csv_row = {}
        for column, value in row.items():
            csv_row |= _expand_value(column, value)
        csv_rows.append(csv_row)
    return csv_rows


def format_markdown_table(table: Table) -> str:
    """Returns the header and rows as a Markdown table."""
    header = table.header
    lines = [list(map(escape_markdown, header))]
    lines += [
        [_format_markdown_cell(table, row, column) for column in header] for row in table.rows
    ]
    head, *body = (f"| {' | '.join(cells)} |" for cells in lines)
    alignments = "".join("--:|" if table.is_numeric(column) else "---|" for column in header)
    return "\n".join([head, f"|{alignments}", *body])


def escape_markdown(text: str) -> str:
    return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", " ".join(text.split()))


def _expand_value(column: str, value: CellValue) -> dict[str, Any]:
    if isinstance(value, ComparedScore):
        return {column: value.value, f"{column} p": value.p_value}
    if isinstance(value, Estimate):
        return {
            column: value.value,
            f"{column} low": value.low,
            f"{column} high": value.high,
            f"{column} sd": statistics.stdev(value.seeds) if len(value.seeds) > 1 else None,
        }
    return {column: value}


def _format_markdown_cell(table: Table, row: TableRow, column: str) -> str:
    cell, value = escape_markdown(table.format_cell(row, column)), row.get(column)
    if not isinstance(value, ComparedScore):
        return cell
    return (f"**{cell}**" if value.is_best else cell) + escape_markdown(value.significance_marks)
