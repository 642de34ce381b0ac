"""Readers of tables: delimited text, Flickr's token files, and workbooks."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from captioner.data.readers.columns import describe_required_columns, match_columns
from captioner.data.readers.examples import (
    ReadOptions,
    Row,
    SourceLocation,
    ValidationIssue,
    parse_entries,
)
from captioner.data.readers.split_names import find_split_word
from captioner.data.readers.values import normalize_name
from captioner.errors import InputError, import_optional
from captioner.io.images import IMAGE_SUFFIXES

DELIMITERS = "\t|;,"
MAX_HEADER_LINE = 50
"""A header may follow a title, up to this line."""

_IMAGE_SUFFIX = re.compile(rf"(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})\b", re.IGNORECASE)
# 1.jpg#0, or 1.jpg#zhc#0 in Flickr8k-CN, then whitespace, then the caption
_TOKEN_LINE = re.compile(r"([^\t#]+\.\w+)(?:#[a-z]+)?#\d+(?:\s(.*))?", re.DOTALL)
_NUMBER_AND_CAPTION = re.compile(r"\s*(\d+)\s+(\S.*)")

Record = tuple[SourceLocation, list[str]]
"""The cells of one line, before a header names them."""


def parse_table(path: Path, text: str, options: ReadOptions) -> Iterator[Row | ValidationIssue]:
    lines = io.StringIO(text).readlines()  # `splitlines` would split a caption at U+2028
    leading_lines = [line[: csv.field_size_limit()] for line in lines[:MAX_HEADER_LINE]]
    for number, line in enumerate(leading_lines, 1):
        if _TOKEN_LINE.fullmatch(line.strip()):
            return _parse_token_file(path, lines, number)
        for delimiter in DELIMITERS:
            header = next(_create_csv_reader([line], delimiter))
            if _is_header(header, SourceLocation(path, number), options):
                return _apply_header(header, _parse_records(path, lines, number, delimiter))

    sample_lines = [line for line in leading_lines if line.strip()]
    for delimiter in DELIMITERS:
        sample = [next(_create_csv_reader([line], delimiter)) for line in sample_lines]
        if header := _infer_header(sample, options):
            return _apply_header(header, _parse_records(path, lines, 0, delimiter))
    first_line = text.strip().partition("\n")[0]
    raise InputError(
        f"{path} starts with {first_line[:200]!r}. It is not valid JSON, and has no header with "
        f"{describe_required_columns(options)}. Without a header, give column numbers, from 1."
    )


def read_workbook(path: Path, options: ReadOptions) -> Iterator[Row | ValidationIssue]:
    """Reads the only sheet with captions, or one sheet per split if they are named accordingly."""
    calamine = import_optional("python_calamine", "excel", path)
    try:
        with calamine.CalamineWorkbook.from_path(path) as workbook:
            sheets = {
                name: workbook.get_sheet_by_name(name, load_merged_cells=False).to_python(False)
                for name in workbook.sheet_names
            }
    except (OSError, calamine.CalamineError) as error:
        raise InputError(f"Cannot read {path}: {error}.") from error

    tables = {name: rows for name in sheets if (rows := _parse_sheet(path, sheets[name], options))}
    if not tables:
        raise InputError(f"{path} has no header with {describe_required_columns(options)}.")
    if len(tables) > 1 and not all(map(find_split_word, tables)):
        raise InputError(
            f"{path} has captions in the sheets {' and '.join(tables)}. "
            "Keep one, or name them train, val and test."
        )
    for name, rows in tables.items():
        split = find_split_word(name) if len(tables) > 1 else ""
        for row in rows:
            yield row._replace(default_split=split) if isinstance(row, Row) else row


def _parse_sheet(
    path: Path, grid: list[list[Any]], options: ReadOptions
) -> Iterator[Row | ValidationIssue] | None:
    def format_cell(value: Any) -> str:  # workbooks store the id 7 as 7.0
        return str(int(value) if isinstance(value, float) and value.is_integer() else value)

    records = [
        (SourceLocation(path, number), list(map(format_cell, values)))
        for number, values in enumerate(grid, 1)
        if any(values)
    ]
    for index, (location, cells) in enumerate(records[:MAX_HEADER_LINE]):
        if _is_header(cells, location, options):
            return _apply_header(cells, records[index + 1 :])
    sample = [cells for _, cells in records[:MAX_HEADER_LINE]]
    # Without file names, a two-column sheet of notes would look like ids and captions.
    header = _infer_header(sample, options, allow_ids=False)
    return _apply_header(header, records) if header else None


def _is_header(cells: Sequence[str], location: SourceLocation, options: ReadOptions) -> bool:
    if _has_column_numbers(options) and not "".join(cells).strip().isdecimal():
        return False  # a row of data may contain those numbers
    try:
        return bool(match_columns(cells, options))
    except ValueError as error:
        raise InputError(f"{location}: {error}.") from error


def _has_column_numbers(options: ReadOptions) -> bool:
    return options.image_column.isdecimal() and options.caption_column.isdecimal()


def _infer_header(
    sample: Sequence[list[str]], options: ReadOptions, allow_ids: bool = True
) -> list[str]:
    """Returns column names for a table whose first record is data, or [] if it is not."""
    first_cells = list(sample[0]) if sample else []
    if _has_column_numbers(options):
        numbers = [str(number) for number in range(1, len(first_cells) + 1)]
        return numbers if {options.image_column, options.caption_column} <= set(numbers) else []
    while len(first_cells) > 2 and not first_cells[-1].strip():  # trailing delimiters
        first_cells.pop()
    if options.image_column or options.caption_column or len(first_cells) != 2:
        return []
    match [bool(_IMAGE_SUFFIX.search(cell)) for cell in first_cells]:
        case [True, False]:
            return ["image", "caption"]
        case [False, True]:
            return ["caption", "image"]
    # Ids without a suffix: an unknown header is one word per column, or precedes file names.
    id, caption = (cell.split() for cell in first_cells)
    has_id = len(id) == 1 and (len(caption) > 2 or any(map(str.isdigit, id[0])))
    has_file_names = any(_IMAGE_SUFFIX.search(cell) for cells in sample for cell in cells)
    return ["image", "caption"] if allow_ids and has_id and not has_file_names else []


def _apply_header(
    header: list[str], records: Iterable[Record | ValidationIssue]
) -> Iterator[Row | ValidationIssue]:
    width = len(header)
    keys: dict[str, None] = {}
    for name in header:
        while name in keys:  # trailing spaces keep repeated names distinct, and equivalent
            name += " "
        keys[name] = None

    def create_row(location: SourceLocation, cells: list[str]) -> Row:
        if len(cells) > width and "".join(cells[width:]).strip():
            raise ValueError(
                f"expected {width} cells, got {len(cells)}: "
                'a caption that contains the delimiter needs "quotes"'
            )
        # One row of Flickr30k lacks the delimiter between its caption number and its caption.
        lacks_delimiter = len(cells) == width - 1 and normalize_name(header[-2]).endswith("number")
        if lacks_delimiter and (match := _NUMBER_AND_CAPTION.fullmatch(cells[-1])):
            cells = [*cells[:-1], *match.groups()]
        return Row(location, dict(itertools.zip_longest(keys, cells[:width], fillvalue="")))

    # Concatenated files repeat their header.
    return parse_entries((record for record in records if record[1] != header), create_row)


def _parse_token_file(
    path: Path, lines: list[str], first_number: int
) -> Iterator[Row | ValidationIssue]:
    def parse_line(location: SourceLocation, line: str) -> Row:
        if not (match := _TOKEN_LINE.fullmatch(line)) or "\t" in (match[2] or "").strip():
            raise ValueError(f"expected two columns, as in '1.jpg#0 A caption', got {line!r:.60}")
        return Row.from_fields(location, match[1], match[1], (match[2] or "").strip())

    entries = (
        (SourceLocation(path, number), line.strip())
        for number, line in enumerate(lines, 1)
        if line.strip() and (number >= first_number or _IMAGE_SUFFIX.search(line))  # not a title
    )
    return parse_entries(entries, parse_line)


def _parse_records(
    path: Path, lines: list[str], skipped_count: int, delimiter: str
) -> Iterator[Record | ValidationIssue]:
    reader, start = _create_csv_reader(lines[skipped_count:], delimiter), skipped_count
    try:
        for cells in reader:
            if (end := skipped_count + reader.line_num) > start + 1:
                _validate_multiline_record(lines[start:end], cells, delimiter)
            if "".join(cells).strip():
                yield SourceLocation(path, start + 1), cells
            start = end
    except csv.Error:
        message = "unterminated quote, or a cell that is far over the length limit"
        yield ValidationIssue("bad_entry", SourceLocation(path, start + 1), message)


def _create_csv_reader(lines: list[str], delimiter: str, strict: bool = False) -> Any:
    # Flickr30k has a space after each pipe, and quotes that are part of its captions.
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter in ",;", strict=strict)


def _validate_multiline_record(lines: list[str], cells: list[str], delimiter: str) -> None:
    """Raises `csv.Error` if the record spans lines because of an unbalanced quote."""
    next(_create_csv_reader(lines, delimiter, strict=True))
    continuation_lines = (line for cell in cells for line in cell.splitlines()[1:])
    if any(delimiter in line and _IMAGE_SUFFIX.search(line) for line in continuation_lines):
        raise csv.Error
