"""The registry of readers. A reader turns one file into rows; `columns` interprets them."""

import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from captioner.data.readers import json_formats, parquet, tabular
from captioner.data.readers.columns import map_rows
from captioner.data.readers.examples import Example, ReadOptions, Row, ValidationIssue, read_text
from captioner.errors import InputError

Reader = Callable[[Path, ReadOptions], Iterable[Row | ValidationIssue]]

JSON_LINES_SUFFIXES = (".jsonl", ".jsonlines", ".ndjson")
TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".token", ".json", *JSON_LINES_SUFFIXES)
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")

_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*[]{])')
_JSON_LINES_START = re.compile(r"\s*\{.*\}[ \t]*\n\s*\{")


def read_text_file(path: Path, options: ReadOptions) -> Iterable[Row | ValidationIssue]:
    """Reads JSON, JSON Lines or a table. The content decides, because suffixes are unreliable."""
    if not (text := read_text(path)).strip():
        raise InputError(f"{path} is empty.")
    suffix = path.suffix.lower()
    if suffix in JSON_LINES_SUFFIXES and not text.lstrip().startswith("["):
        return json_formats.parse_json_lines(path, text)
    if suffix != ".json" and not _JSON_START.match(text):
        return tabular.parse_table(path, text, options)
    try:
        return json_formats.parse_json(path, text, options)
    except ValueError as error:
        if isinstance(error, json.JSONDecodeError) and _JSON_LINES_START.match(text):
            return json_formats.parse_json_lines(path, text)
        raise InputError(f"{path} is not valid JSON: {error}.") from error


READERS: dict[str, Reader] = {
    **dict.fromkeys(TEXT_SUFFIXES, read_text_file),
    **dict.fromkeys(WORKBOOK_SUFFIXES, tabular.read_workbook),
    ".parquet": parquet.read_parquet,
}
"""By lowercase suffix. A file with any other suffix is read as text."""


def read_examples(path: Path, options: ReadOptions) -> list[Example | ValidationIssue]:
    """Reads one annotation file that does not embed its images."""
    read_rows = READERS.get(path.suffix.lower(), read_text_file)
    try:
        return list(map_rows(read_rows(path, options), options))
    except RecursionError as error:
        raise InputError(f"{path} is nested too deeply to read.") from error
