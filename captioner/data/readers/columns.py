"""The column mapper: selects the image, id, split and caption columns of rows."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from captioner.data.readers.examples import (
    Example,
    ReadOptions,
    Row,
    SourceLocation,
    ValidationIssue,
    parse_entries,
    parse_image_id,
)
from captioner.data.readers.split_names import normalize_split
from captioner.data.readers.values import (
    CAPTION_NAMES,
    get_nested,
    is_image_name,
    is_missing,
    is_true,
    iterate_leaves,
    normalize_name,
    parse_caption_cell,
    parse_captions,
    require_text,
    unwrap_image,
)
from captioner.errors import InputError

# Names are in the form that `normalize_name` returns, in order of preference.
FILE_NAMES = (
    *("imagepath", "filename", "imagefilename", "imagefile", "imagename", "filepath", "imgpath"),
    *("image", "img", "photo", "picture", "file", "path"),
)
ID_NAMES = ("imageid", "cocoid", "imgid")
SPLIT_COLUMN_NAMES = ("split", "subset", "partition", "set")
FLAG_NAMES = ("isprecanned", "isrejected")
"""VizWiz sets these on captions that are not descriptions, and its loader skips those."""

_GENERIC_ID_NAMES = ("id", "imagekey", "key")
_RESPONSE_NAMES = ("conversation", "message", "completion", "response", "answer", "output")
_PREDICTION_NAMES = (
    *("prediction", "pred", "predictedcaption", "predcaption", "hypothesi", "candidate"),
    *("generatedcaption", "generatedtext"),
)
_CAPTION_NUMBER = re.compile(r"(#[a-z]+)?#\d+$")  # as in Flickr's 1.jpg#0


class Columns(NamedTuple):
    """Each field is a key of the row, or a dotted path into it."""

    file: str
    id: str | None
    split: str | None
    captions: Sequence[str]
    flags: Sequence[str]


_SCHEMA_COLUMNS = Columns("file", "id", "split", ["captions"], ["flag"])


def map_rows(
    rows: Iterable[Row | ValidationIssue], options: ReadOptions
) -> Iterator[Example | ValidationIssue]:
    """Converts the rows of one file. Rows with the same keys share one selection of columns."""
    rows = list(rows)
    rows_by_header = defaultdict(list)
    for row in rows:
        if isinstance(row, Row) and not row.has_schema:
            rows_by_header[tuple(row.values)].append(row)

    columns_by_header, errors = {}, {}
    for header, group in rows_by_header.items():
        try:
            columns_by_header[header] = _select_columns(header, group, options)
        except ValueError as error:
            errors[header] = ValidationIssue("bad_entry", group[0].location, str(error))
    if errors and not columns_by_header:  # one message, instead of the same for every row
        raise InputError(str(next(iter(errors.values()))))

    def map_row(_: SourceLocation, row: Row) -> Example | ValidationIssue:
        if row.has_schema:
            return _map_row(row, _SCHEMA_COLUMNS, verbatim=True)
        if (header := tuple(row.values)) in errors:
            return ValidationIssue("bad_entry", row.location, errors[header].message)
        return _map_row(row, columns_by_header[header], verbatim=options.purpose == "results")

    return parse_entries(
        (row if isinstance(row, ValidationIssue) else (row.location, row) for row in rows), map_row
    )


def match_columns(
    header: Sequence[str], options: ReadOptions, nested_paths: Sequence[str] = ()
) -> Columns | None:
    """Selects columns by name. Returns None if one is absent; raises `ValueError` if ambiguous.

    A name matches one of `nested_paths` only if no key of `header` has a name for that column.
    """
    keys_by_name, paths_by_name = defaultdict(list), defaultdict(list)
    for key in header:
        keys_by_name[normalize_name(key)].append(key)
    for path in nested_paths:
        for name in {normalize_name(path), normalize_name(path.rpartition(".")[2])}:
            paths_by_name[name].append(path)

    if options.caption_column:
        captions = _find_override(options.caption_column, header)
    else:
        captions = _find_captions(keys_by_name, options) or _find_captions(paths_by_name, options)
    if not captions:
        return None
    if options.image_column:
        file = _require_one(_find_override(options.image_column, header))
    else:
        file = (
            _find_column(keys_by_name, FILE_NAMES)
            or _find_column(paths_by_name, FILE_NAMES)
            or _find_column(keys_by_name, (*ID_NAMES, *_GENERIC_ID_NAMES))
        )
    if file is None:
        return None
    id = _find_column(keys_by_name, ID_NAMES)
    if options.purpose == "results":
        return Columns(file, None if options.image_column else id, None, captions, ())
    split = _find_column(keys_by_name, SPLIT_COLUMN_NAMES)
    flags = [key for name in FLAG_NAMES for key in keys_by_name[name]]
    return Columns(file, id, split, captions, flags)


def describe_required_columns(options: ReadOptions) -> str:
    """Returns the part of an error message that explains how to select columns."""
    image_names = options.image_column or "image, file_name, photo, path or image_id"
    caption_names = options.caption_column or "caption, text, description, sentence or comment"
    flags = (
        "--results_image_column and --results_caption_column, in `score` or `compare`"
        if options.purpose == "results"
        else "--image_column and --caption_column or, for training, --config.data.image_column "
        "and --config.data.caption_column"
    )
    return (
        f"an image column ({image_names}) and a caption column ({caption_names}). "
        f"Select others with {flags}"
    )


def _select_columns(header: Sequence[str], rows: Sequence[Row], options: ReadOptions) -> Columns:
    """Matches the top-level keys and, if they are insufficient, the nested paths and the values."""
    columns = match_columns(header, options)
    if columns and (options.image_column or normalize_name(columns.file) in FILE_NAMES):
        return columns
    if columns and columns.id and options.purpose == "results":
        return columns

    nested_paths, image_names = {}, {}
    for row in rows:
        for path, value in iterate_leaves(row.values):
            if path not in row.values:
                nested_paths[path] = None
            if is_image_name(value):
                image_names[path] = value
    if columns:  # only an id column matched
        chat_prefix = f"{columns.captions[0]}."  # a conversation may contain its image
        paths = [path for path in image_names if path in header or path.startswith(chat_prefix)]
        return _prefer_file_names(columns, {path: image_names[path] for path in paths})
    columns = match_columns(header, options, list(nested_paths))
    if not columns and len(image_names) == 1 and not options.image_column:
        options_with_image = options._replace(image_column=next(iter(image_names)))
        columns = match_columns(header, options_with_image, list(nested_paths))
    if not columns:
        raise ValueError(
            f"found the keys {[*header, *nested_paths]!r:.300}, "
            f"but expected {describe_required_columns(options)}"
        )
    if not options.image_column and normalize_name(columns.file) in _GENERIC_ID_NAMES:
        return _prefer_file_names(columns, image_names)
    return columns


def _prefer_file_names(columns: Columns, image_names: Mapping[str, str]) -> Columns:
    """Replaces an id column, which may be a row number, by the column that holds file names."""
    candidates = [
        key
        for key, name in image_names.items()
        # Beside an image id, a URL only records where the image was downloaded from.
        if key not in columns.captions and (columns.id is None or "://" not in name)
    ]
    if not candidates or columns.file in candidates:
        return columns
    if len(candidates) > 1:
        raise ValueError(f"ambiguous image column: set image_column to {' or '.join(candidates)}")
    return columns._replace(file=candidates[0])


def _find_override(name: str, header: Sequence[str]) -> list[str]:
    """Returns the columns that a user's `name` selects. `title` also selects `title_1`."""
    keys = [key for key in header if key.strip().lower() == name.lower()]
    if not keys and not name[-1].isdigit():
        keys = [key for key in header if normalize_name(key) == normalize_name(name)]
    return [name] if not keys and name.partition(".")[0] in header else keys


def _find_captions(keys_by_name: Mapping[str, list[str]], options: ReadOptions) -> list[str]:
    # In a results file, `caption` beside `prediction` may be the reference.
    preferred = ("caption", *_PREDICTION_NAMES) if options.purpose == "results" else ("caption",)
    for names in (preferred, CAPTION_NAMES, _RESPONSE_NAMES):
        matches = [keys_by_name[name] for name in names if keys_by_name.get(name)]
        keys = [key for match in matches for key in match]
        parents = {key.rpartition(".")[0] for key in keys if not key[-1].isdigit()}
        if len(matches) > 1 or len(parents) > 1:
            setting = (
                "--results_caption_column" if options.purpose == "results" else "caption_column"
            )
            raise ValueError(f"ambiguous caption column: set {setting} to {' or '.join(keys)}")
        if keys:
            return keys
    return []


def _find_column(keys_by_name: Mapping[str, list[str]], names: Sequence[str]) -> str | None:
    return _require_one(next(filter(None, map(keys_by_name.get, names)), []))


def _require_one(keys: Sequence[str]) -> str | None:
    if len(keys) > 1:
        raise ValueError(f"expected one column, but the names {list(keys)} are equivalent")
    return keys[0] if keys else None


def _map_row(row: Row, columns: Columns, verbatim: bool) -> Example:
    values = row.values
    if row.has_schema:
        file, id = require_text(values["file"]).strip(), values["id"]
    else:
        file = _parse_file_name(get_nested(values, columns.file))
        id = file if columns.id is None or is_missing(values[columns.id]) else values[columns.id]
    parse = parse_captions if verbatim else parse_caption_cell
    captions = [text for column in columns.captions for text in parse(get_nested(values, column))]
    split = values[columns.split] if columns.split else None
    return Example(
        parse_image_id(id),
        file,
        row.default_split if is_missing(split) else normalize_split(str(split)),
        tuple(captions) if captions or verbatim else ("",),
        row.location,
        any(is_true(values[column]) for column in columns.flags),
    )


def _parse_file_name(cell: Any) -> str:
    if is_missing(name := unwrap_image(cell)):
        raise ValueError("the image column is empty")
    if not isinstance(name, str) or name.endswith(".0"):
        name = str(parse_image_id(name))
    return _CAPTION_NUMBER.sub("", name.strip().replace("\\", "/")).removeprefix("./")
