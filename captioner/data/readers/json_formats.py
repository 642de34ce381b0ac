"""Readers of JSON: COCO's layout, Karpathy's, lists of rows, captions by id, and JSON Lines."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from captioner.data.readers.columns import match_columns
from captioner.data.readers.examples import (
    ImageId,
    ReadOptions,
    Row,
    SourceLocation,
    ValidationIssue,
    parse_entries,
    parse_image_id,
)
from captioner.data.readers.split_names import parse_split_name
from captioner.data.readers.values import get_nested, is_true, require_object, require_text
from captioner.errors import InputError


def parse_json(path: Path, text: str, options: ReadOptions) -> Iterable[Row | ValidationIssue]:
    """Selects the layout by the top-level keys. Raises `ValueError` if `text` is not JSON."""
    content = json.loads(text)
    if isinstance(content, list):
        return _parse_row_list(path, "", content)
    content = content if isinstance(content, dict) else {}
    first_entries = {
        key: value[0]
        for key, value in content.items()
        if value and isinstance(value, list) and isinstance(value[0], dict)
    }
    if options.purpose == "results" and "annotations" in first_entries:
        return _parse_row_list(path, "annotations", content["annotations"])
    if "annotations" in content or {"id", "file_name"} <= first_entries.get("images", {}).keys():
        return _parse_coco(path, content, options)
    if "images" in content:
        return _parse_karpathy(path, content["images"], options)
    if len(first_entries) > 1 and all(map(parse_split_name, first_entries)):
        return [
            row
            for key in first_entries
            for row in _parse_row_list(path, key, content[key], parse_split_name(key))
        ]
    if len(first_entries) == 1:  # one list of rows, possibly beside metadata
        ((key, first_entry),) = first_entries.items()
        if options.purpose != "results" or match_columns(list(first_entry), options):
            return _parse_row_list(path, key, content[key])
    if content and all(isinstance(value, dict) for value in content.values()):
        entries = _enumerate_entries(path, "", list(content.items()))
        return (Row(location, {"key": key} | values) for location, (key, values) in entries)
    has_captions = all(isinstance(value, str | list | None) for value in content.values())
    is_nonempty = any(content.values()) or (content and options.purpose == "results")
    if is_nonempty and has_captions and not match_columns(list(content), options):
        return _parse_captions_by_id(path, text, options)
    raise InputError(
        f"{path} has the top-level keys {list(content)!r:.200}, and matches no supported layout:"
        '\n  Karpathy  {"images": [{"filename": ..., "sentences": [{"raw": ...}]}]}'
        '\n  COCO      {"images": [...], "annotations": [{"image_id": ..., "caption": ...}]}'
        '\n  rows      [{"image": ..., "caption": ...}]'
        '\n  by id     {"1.jpg": ["A caption", ...]}'
    )


def parse_json_lines(path: Path, text: str) -> Iterator[Row | ValidationIssue]:
    def parse_line(location: SourceLocation, line: str) -> Row:
        try:
            return Row(location, require_object(json.loads(line)))
        except json.JSONDecodeError as error:
            raise ValueError(f"invalid JSON at column {error.colno}: {error.msg}") from error

    lines = enumerate(text.split("\n"), 1)  # `splitlines` would split a caption at U+2028
    entries = ((SourceLocation(path, number), line) for number, line in lines if line.strip())
    return parse_entries(entries, parse_line)


def _parse_row_list(
    path: Path, key: str, items: Any, split: str = ""
) -> Iterator[Row | ValidationIssue]:
    entries = _enumerate_entries(path, key, items)
    return parse_entries(
        entries, lambda location, entry: Row(location, require_object(entry), split)
    )


def _parse_captions_by_id(
    path: Path, text: str, options: ReadOptions
) -> Iterator[Row | ValidationIssue]:
    def record_pairs(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        top_level_pairs[:] = pairs  # the outermost object is decoded last
        return dict(pairs)

    def parse_pair(location: SourceLocation, pair: tuple[str, Any]) -> Row:
        name, captions = pair
        has_objects = isinstance(captions, list) and any(isinstance(x, dict) for x in captions)
        if options.caption_column and has_objects:
            captions = get_nested(captions, options.caption_column)
        return Row.from_fields(location, name, name, captions)

    top_level_pairs: list[tuple[str, Any]] = []  # a dict would drop the entries of a repeated id
    json.loads(text, object_pairs_hook=record_pairs)
    return parse_entries(_enumerate_entries(path, "", top_level_pairs), parse_pair)


def _parse_coco(path: Path, content: dict, options: ReadOptions) -> Iterator[Row | ValidationIssue]:
    """Yields a row without captions for each image, which fixes their order, then the captions."""
    images: dict[ImageId, tuple[str, Any]] = {}

    def parse_image(location: SourceLocation, entry: Any) -> Row:
        id = parse_image_id(require_object(entry)["id"])
        column = options.image_column
        file = get_nested(entry, column) if column else entry.get("file_name", str(id))
        images[id] = file, entry.get("split")
        return Row.from_fields(location, id, file, [], entry.get("split"))

    def parse_annotation(location: SourceLocation, entry: Any) -> Row | ValidationIssue:
        id = parse_image_id(require_object(entry)["image_id"])
        captions = get_nested(entry, options.caption_column or "caption")
        if images and id not in images:
            return ValidationIssue(
                "unlisted_image", location, f'"images" has no entry with the id {id}'
            )
        file, split = images.get(id) or (str(id), None)
        is_flagged = is_true(entry.get("is_precanned")) or is_true(entry.get("is_rejected"))
        return Row.from_fields(location, id, file, captions, split, is_flagged)

    if options.purpose == "dataset" and content.get("images") is not None:
        yield from parse_entries(_enumerate_entries(path, "images", content["images"]), parse_image)
    # A test server's image-info file has images and no annotations.
    if content.get("annotations") or not content.get("images"):
        annotations = _enumerate_entries(path, "annotations", content.get("annotations"))
        yield from parse_entries(annotations, parse_annotation)


def _parse_karpathy(
    path: Path, images: Any, options: ReadOptions
) -> Iterator[Row | ValidationIssue]:
    entries = list(_enumerate_entries(path, "images", images))
    has_splits = any(isinstance(entry, dict) and "split" in entry for _, entry in entries)

    def parse_image(location: SourceLocation, entry: Any) -> Row:
        directory = require_text(require_object(entry).get("filepath") or "")
        name = require_text(get_nested(entry, options.image_column or "filename"))
        file = str(PurePosixPath(directory.strip(), name.strip()))
        id = entry.get("cocoid", entry.get("imgid", file))
        captions = get_nested(entry, options.caption_column or "sentences")
        return Row.from_fields(location, id, file, captions, entry["split"] if has_splits else None)

    return parse_entries(entries, parse_image)


def _enumerate_entries(path: Path, key: str, items: Any) -> Iterator[tuple[SourceLocation, Any]]:
    if not isinstance(items, list) or not items:
        subject = f'"{key}"' if key else "the file"
        raise InputError(f"{path}: {subject} must list one or more entries, not {items!r:.60}.")
    return ((SourceLocation(path, number, key), item) for number, item in enumerate(items, 1))
