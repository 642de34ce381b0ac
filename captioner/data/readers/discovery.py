"""Finds the annotation files that a directory or a brace pattern stands for."""

import contextlib
import os.path
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path, PurePosixPath

from captioner.data.readers import registry, sidecars
from captioner.data.readers.examples import Example, ReadOptions, read_text
from captioner.data.readers.split_names import SPLIT_ALIASES, find_split_word
from captioner.data.readers.values import is_image_name
from captioner.data.readers.webdataset import TAR_SUFFIXES
from captioner.errors import InputError, format_item_list
from captioner.io.console import log_info
from captioner.io.files import walk_files
from captioner.io.images import IMAGE_SUFFIXES

METADATA_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
"""Of a Hugging Face ImageFolder. Each names its images relative to its directory."""
MAX_DEPTH = 3

_SHARD_METADATA = re.compile(r".*(infos?|stats|sizes)\.json", re.IGNORECASE)
_NUMBERED_SHARD = re.compile(r"(^|[-_])\d+\.(tar(\.\w+)?|tgz)$")
_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")


def find_annotation_files(source: Path, options: ReadOptions) -> tuple[Path, dict[Path, str]]:
    """Returns the base directory, and the annotation files with the split that each name denotes.

    There are no files if the directory's captions are in sidecars.
    """
    if source.is_dir():
        return source, _search_directory(source, options)
    if source.exists() or not _BRACES.search(str(source)):
        return source.parent, {source: ""}
    files = []
    for path in map(Path, expand_braces(str(source))):
        if not path.is_file():
            raise InputError(f"Cannot read {path}, of the pattern {source}: no such file.")
        files.append(path)
    if not files:
        raise InputError(f"The pattern {source} has a descending range, and matches no file.")
    directory = Path(os.path.commonpath([path.parent for path in files]))
    return directory, _assign_splits(files, directory) if len(files) > 1 else {files[0]: ""}


def expand_braces(pattern: str) -> Iterator[str]:
    """Expands numeric ranges and alternatives, as WebDataset and Bash do.

    >>> list(expand_braces("{train,val}-{09..10}.tar"))
    ['train-09.tar', 'train-10.tar', 'val-09.tar', 'val-10.tar']
    """
    if not (match := _BRACES.search(pattern)):
        yield pattern
        return
    first, last, alternatives = match.groups()
    if alternatives:
        expansions = alternatives.split(",")
    else:
        expansions = (str(n).zfill(len(first)) for n in range(int(first), int(last) + 1))
    for expansion in expansions:
        yield from expand_braces(pattern[: match.start()] + expansion + pattern[match.end() :])


def _search_directory(directory: Path, options: ReadOptions) -> dict[Path, str]:
    """Prefers ImageFolder metadata, then annotation files, shards, a workbook, and sidecars."""
    if metadata_files := _glob_levels(directory, *METADATA_NAMES):
        if len({file.parent for file in metadata_files}) < len(metadata_files):
            raise _create_ambiguity_error(directory, metadata_files)
        return _assign_splits(metadata_files, directory)

    sidecar_files = sidecars.find_sidecar_files(directory)
    top_level = sorted([*directory.glob("[!.]*"), *directory.glob("annotations/[!.]*")])
    top_level = [file for file in top_level if file not in sidecar_files]
    text_files = [file for file in top_level if file.suffix.lower() in registry.TEXT_SUFFIXES]
    workbooks = [
        file
        for file in top_level
        if file.suffix.lower() in registry.WORKBOOK_SUFFIXES and not file.name.startswith("~")
    ]
    archives = _glob_levels(directory, *(f"[!.]*{suffix}" for suffix in TAR_SUFFIXES))
    shards = [file for file in archives if _NUMBERED_SHARD.search(file.name)]
    shards = shards or _glob_levels(directory, "[!.]*.parquet")
    if not (shards or workbooks or sidecar_files or any(map(_has_caption_name, text_files))):
        shards = archives  # without numbers, they could also be archives of the images alone

    if shards or workbooks or sidecar_files:
        text_files = _drop_unrelated_files(text_files, directory, options)
    files = list(filter(_has_caption_name, text_files)) or text_files
    if not files and shards:
        return _select_shards(shards, directory)
    if not (files := files or workbooks):
        if sidecar_files:
            return {}
        raise InputError(
            f"Found no annotations in {directory}: no .csv, .json or similar file, no shards, "
            "and no .txt beside an image."
        )
    if len(files) == 1:
        return {files[0]: ""}
    splits = {file: find_split_word(file.name) for file in files}
    if len(set(splits.values()) - {""}) < len(files):
        raise _create_ambiguity_error(directory, files)
    return splits


def _drop_unrelated_files(
    files: Sequence[Path], directory: Path, options: ReadOptions
) -> list[Path]:
    """Removes files such as a tool's `config.json`, which would displace the real annotations."""
    candidates = [
        file
        for file in files
        if _has_caption_name(file)
        or not (file.suffix.lower() == ".txt" or _SHARD_METADATA.fullmatch(file.name))
    ]
    if options.legacy or not candidates:
        return candidates
    image_stems = {file.stem for file in walk_files(directory) if is_image_name(file.name)}
    unrelated = [file for file in candidates if not _refers_to_images(file, image_stems, options)]
    if unrelated:
        log_info(f"Ignoring files that caption no image:{format_item_list(unrelated, 3)}")
    return [file for file in candidates if file not in unrelated]


def _refers_to_images(path: Path, image_stems: Collection[str], options: ReadOptions) -> bool:
    with contextlib.suppress(InputError):
        names = [x.file for x in registry.read_examples(path, options) if isinstance(x, Example)]
        if names:
            return any(
                is_image_name(name) or name.isdecimal() or PurePosixPath(name).name in image_stems
                for name in names
            )
    # A malformed annotation file must be reported, not silently replaced by the sidecars.
    text = read_text(path).lower()
    image_name_count = sum(text.count(suffix) for suffix in IMAGE_SUFFIXES)
    return image_name_count >= max(2, len(image_stems) / 2)


def _select_shards(shards: Sequence[Path], directory: Path) -> dict[Path, str]:
    first_shards = {_get_series_name(path.relative_to(directory)): path for path in shards[::-1]}
    if len(first_shards) > 1:
        raise InputError(
            f"{directory} has several sets of shards. Select one by its directory or a brace "
            f"pattern:{format_item_list(sorted(first_shards.values()))}"
        )
    return _assign_splits(shards, directory) if len(shards) > 1 else {shards[0]: ""}


def _get_series_name(shard: Path) -> tuple[str, ...]:
    """Returns the words that the shards of one data set share: all but splits and numbers."""
    prefix = re.split(r"\d|\.tar", shard.stem, maxsplit=1)[0]
    words = re.findall(r"[^\W_\d]+", f"{shard.parent} {prefix}".lower())
    return tuple(word for word in words if word not in SPLIT_ALIASES)


def _glob_levels(directory: Path, *patterns: str) -> list[Path]:
    globs = ("[!.]*/" * depth + pattern for depth in range(MAX_DEPTH) for pattern in patterns)
    return [file for glob in globs for file in sorted(directory.glob(glob))]


def _has_caption_name(path: Path) -> bool:
    return "caption" in path.name.lower() or ".token" in path.name


def _assign_splits(files: Sequence[Path], directory: Path) -> dict[Path, str]:
    return {file: find_split_word(file.relative_to(directory).as_posix()) for file in files}


def _create_ambiguity_error(directory: Path, files: Sequence[Path]) -> InputError:
    return InputError(
        f"{directory} has several annotation files. Select one:{format_item_list(files)}"
    )
