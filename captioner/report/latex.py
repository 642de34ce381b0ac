"""Renders a table as booktabs `tabular`s that fit the page of LaTeX's article class.

Long text wraps. A table that is still too wide or too tall is split into several `tabular`s, each
of which repeats the header and the row labels.
"""

import itertools
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence

from captioner.report.layout import RowBlock, compute_layout
from captioner.report.table import ComparedScore, Table, TableRow

# Lengths are in points, for the 8-point font and column spacing of templates/tabulars.tex.
_LINE_WIDTH = 345
_COLUMN_GAP = 8
_MAX_TEXT_WIDTH = 110
_MIN_HEADER_WIDTH = 45
_MAX_LINE_COUNT = 44
_GLYPH_WIDTHS = (
    (re.compile(r"[ .,:;'|ijl]"), 2.9),
    (re.compile(r"[()frst]"), 3.4),
    (re.compile(r"[0-9a-kn-vx-z]"), 4.3),
    (re.compile(r"[MW]"), 8.8),
)
_DEFAULT_GLYPH_WIDTH = 6.7

_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {"±": r"$\pm$", "−": "$-$", "↑": r"$\uparrow$", "↓": r"$\downarrow$", "α": r"$\alpha$"}
    | {"†": r"$^\dagger$", "‡": r"$^\ddagger$"}
    | {"[": "{[}", "]": "{]}", "*": "{*}", "\n": " ", "\r": " "}
)


def escape_latex(text: str) -> str:
    with_minus_signs = re.sub(r"(?<![\w-])-(?=\d)", "$-$", text.translate(_ESCAPES))
    return re.sub("-(?=-)", "-{}", with_minus_signs)  # a flag's hyphens must not become a dash


def escape_latex_path(text: str) -> str:
    """Escapes `text`, and allows a line break after each slash."""
    return escape_latex(text).replace("/", r"/\allowbreak{}")


def format_tabulars(table: Table) -> list[str]:
    """Returns the `tabular` environments that together hold `table`."""
    label_columns, value_columns, blocks = compute_layout(table)
    widths = {column: _measure_column(table, column) for column in label_columns + value_columns}
    tabulars = []
    for column_group in _split_columns(label_columns, value_columns, widths):
        columns = label_columns + column_group
        alignments = "".join(_get_alignment(table, column) for column in columns)
        header_cells = [
            _stack_lines(_wrap_text(column, widths[column]), "b", _get_alignment(table, column))
            for column in columns
        ]
        top = [
            rf"\begin{{tabular}}{{@{{}}{alignments}@{{}}}}",
            r"\toprule",
            _join_cells(header_cells),
        ]
        for body in _split_rows(table, blocks, columns):
            tabulars.append("\n".join([*top, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]))
    return tabulars


def _split_columns(
    label_columns: Sequence[str], value_columns: Sequence[str], widths: Mapping[str, float]
) -> list[list[str]]:
    """Returns groups of `value_columns`, each of which fits on a line beside the labels."""
    available = _LINE_WIDTH - sum(widths[column] + _COLUMN_GAP for column in label_columns)
    column_groups: list[list[str]] = [[]]
    for column in value_columns:
        used = sum(widths[previous] + _COLUMN_GAP for previous in column_groups[-1])
        if column_groups[-1] and used + widths[column] > available:
            column_groups.append([])
        column_groups[-1].append(column)
    return column_groups


def _split_rows(
    table: Table, blocks: Sequence[RowBlock], columns: Sequence[str]
) -> Iterator[list[str]]:
    """Yields the bodies of `tabular`s that each fit on a page."""
    body: list[str] = []
    line_count = 0
    for heading, rows in blocks:
        heading_lines = _wrap_text(heading, 0.9 * _LINE_WIDTH) if heading else []
        for row in rows:
            row_height = max(len(_wrap_cell(table, row, column)) for column in columns)
            if line_count + len(heading_lines) + row_height > _MAX_LINE_COUNT and body:
                yield body
                body, line_count = [], 0
            if row is rows[0] or not body:
                body += [
                    rf"\multicolumn{{{len(columns)}}}{{@{{}}l@{{}}}}{{\emph{{{line}}}}} \\"
                    for line in map(escape_latex, heading_lines)
                ]
                line_count += len(heading_lines)
            body.append(_join_cells([_format_cell(table, row, column) for column in columns]))
            line_count += row_height
    yield body


def _format_cell(table: Table, row: TableRow, column: str) -> str:
    cell, value = _stack_lines(_wrap_cell(table, row, column), "t", "l"), row.get(column)
    if isinstance(value, ComparedScore):
        if value.is_best:
            cell = rf"\textbf{{{cell}}}"
        if value.significance_marks:
            cell += rf"\rlap{{$^{{{value.significance_marks}}}$}}"
    return cell


def _measure_column(table: Table, column: str) -> float:
    """Returns the estimated width of the column, whose header wraps to the width of its cells."""
    lines = itertools.chain.from_iterable(_wrap_cell(table, row, column) for row in table.rows)
    cell_width = max(map(_measure_text, lines))
    if any(isinstance(row.get(column), ComparedScore) for row in table.rows):
        cell_width *= 1.15  # the best score is bold
    longest_word_width = max(map(_measure_text, column.split()))
    header_width = max(_MIN_HEADER_WIDTH, min(longest_word_width, _MAX_TEXT_WIDTH), cell_width)
    return max(cell_width, *map(_measure_text, _wrap_text(column, header_width)))


def _measure_text(text: str) -> float:
    """Returns an estimate of the width of `text` in Computer Modern."""
    return sum(
        next(
            (width for pattern, width in _GLYPH_WIDTHS if pattern.match(character)),
            _DEFAULT_GLYPH_WIDTH,
        )
        for character in text
    )


def _wrap_cell(table: Table, row: TableRow, column: str) -> list[str]:
    cell = table.format_cell(row, column)
    return _wrap_text(cell, _MAX_TEXT_WIDTH) if isinstance(row.get(column), str) else [cell]


def _wrap_text(text: str, max_width: float) -> list[str]:
    """Returns the longest lines of `text` that are at most `max_width` wide."""
    lines = [text]
    while max(map(_measure_text, lines)) > max_width:
        lines = textwrap.wrap(text, max(map(len, lines)) - 1) or [""]
    return lines


def _stack_lines(lines: Sequence[str], position: str, alignment: str) -> str:
    content = r"\\".join(map(escape_latex, lines))
    if len(lines) == 1:
        return content
    return rf"\begin{{tabular}}[{position}]{{@{{}}{alignment}@{{}}}}{content}\end{{tabular}}"


def _get_alignment(table: Table, column: str) -> str:
    return "r" if table.is_numeric(column) else "l"


def _join_cells(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"
