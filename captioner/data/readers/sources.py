"""Reads a source (a file, a directory or a brace pattern) into one list of examples."""

import posixpath
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from captioner.data.readers import discovery, registry, split_names, unpacking
from captioner.data.readers.columns import map_rows
from captioner.data.readers.examples import Example, ReadOptions, ValidationIssue
from captioner.data.readers.sidecars import read_sidecars
from captioner.errors import InputError


class Annotations(NamedTuple):
    image_directory: Path
    """The default image directory."""
    examples: list[Example]
    problems: list[ValidationIssue]


def read_source(source: Path, options: ReadOptions) -> Annotations:
    try:
        directory, files = discovery.find_annotation_files(source, options)
        if any(unpacking.embeds_images(path, options) for path in files):
            return read_source(unpacking.unpack_shards(files, options), ReadOptions())
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or source}: {error.strerror}.") from error
    except RecursionError as error:
        raise InputError(f"{source} is nested too deeply to read.") from error

    if files:
        items = (x for path in files for x in _read_file(path, directory, files[path], options))
    else:
        items = map_rows(read_sidecars(directory, options), options)
    examples, problems = _separate_problems(items)
    if not examples and not problems:
        raise InputError(f"There are no captions in {source}.")
    if not files or any(path.name in discovery.METADATA_NAMES for path in files):
        examples = split_names.apply_top_level_splits(examples, allow_partial=options.legacy)
    return Annotations(directory, examples, problems)


def resolve_splits(annotations: Annotations) -> Annotations:
    """Drops the examples of unknown splits, and applies any split lists in the directory."""
    examples, problems = split_names.drop_unknown_splits(annotations.examples)
    examples = split_names.apply_flickr_lists(examples, annotations.image_directory)
    return Annotations(annotations.image_directory, examples, annotations.problems + problems)


def _read_file(
    path: Path, directory: Path, default_split: str, options: ReadOptions
) -> Iterator[Example | ValidationIssue]:
    """Adds what the file's path implies: a split and, for ImageFolder metadata, a subdirectory."""
    is_metadata = path.name in discovery.METADATA_NAMES
    subdirectories = path.parent.relative_to(directory).parts if is_metadata else ()
    for item in registry.read_examples(path, options):
        if (default_split or subdirectories) and isinstance(item, Example):
            file = posixpath.join(*subdirectories, item.file)
            id = file if item.id == item.file else item.id
            item = item._replace(id=id, file=file, split=item.split or default_split)
        yield item


def _separate_problems(
    items: Iterable[Example | ValidationIssue],
) -> tuple[list[Example], list[ValidationIssue]]:
    """Also reports ids that two files share, and removes flagged captions."""
    examples, problems, files_by_id = [], [], {}
    for item in items:
        if isinstance(item, ValidationIssue):
            problems.append(item)
        elif (first_file := files_by_id.setdefault(item.id, item.file)) != item.file:
            message = f"{first_file} and {item.file} share the id {item.id}"
            problems.append(ValidationIssue("shared_id", item.location, message))
        elif item.is_flagged:
            problems.append(
                ValidationIssue("flagged_caption", item.location, f"a caption of image {item.id}")
            )
            examples.append(item._replace(captions=()))
        else:
            examples.append(item)
    return examples, problems
