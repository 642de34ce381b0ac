"""Unpacks sources that embed their images into the cache, as image files and JSON Lines."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from captioner.data.readers import parquet, webdataset
from captioner.data.readers.columns import FILE_NAMES, map_rows
from captioner.data.readers.examples import (
    Example,
    ReadOptions,
    Row,
    parse_image_id,
    report_issues,
)
from captioner.data.readers.values import normalize_name
from captioner.io.console import log_info
from captioner.io.files import get_cache_directory, report_write_errors, write_text

FORMAT_VERSION = 1
_UNNAMED = "?"


def embeds_images(path: Path, options: ReadOptions) -> bool:
    if path.suffix.lower() == ".parquet":
        return bool(parquet.find_embedded_columns(path, options))
    return path.name.lower().endswith(webdataset.TAR_SUFFIXES)


def unpack_shards(shards: Mapping[Path, str], options: ReadOptions) -> Path:
    """Returns the annotation file of `shards`, which maps each shard to its default split."""
    sources = [(str(path.resolve()), split) for path, split in shards.items()]
    cache_key = repr((sources, options.image_column, options.caption_column))
    if not options.legacy or options.sidecar_captions != "auto":
        cache_key += options.sidecar_captions

    def create_rows(directory: Path) -> Iterator[dict[str, Any]]:
        return _merge_images(_read_shards(shards, options, directory), directory)

    return unpack_once("shards", shards, cache_key.encode(), create_rows)


def unpack_once(
    kind: str,
    files: Iterable[Path],
    cache_key: bytes,
    create_rows: Callable[[Path], Iterable[dict]],
) -> Path:
    """Returns a cached annotation file, which is written again if `files` or `cache_key` change.

    `create_rows` receives the file's directory, and saves the images there.
    """
    from filelock import FileLock  # slow to import, and most data sets need no unpacking

    file_stats = repr([(path.name, path.stat().st_size, path.stat().st_mtime) for path in files])
    digest = hashlib.sha256(file_stats.encode() + cache_key).hexdigest()[:16]
    directory = get_cache_directory() / f"{kind}-v{FORMAT_VERSION}" / digest
    annotations = directory / "captions.jsonl"
    if not annotations.exists():  # it is written last, so it marks the directory as complete
        with report_write_errors(directory):
            directory.mkdir(parents=True, exist_ok=True)
        with FileLock(directory / "lock"):
            if not annotations.exists():
                lines = [json.dumps(row) + "\n" for row in create_rows(directory)]
                write_text(annotations, "".join(lines))
                log_info(f"Unpacked {len(lines):,} examples into {directory}.")
    return annotations


def save_image(directory: Path, stem: str, content: bytes) -> str:
    """Writes `content` unchanged, and returns its path relative to `directory`."""
    suffix = "png" if content[1:4] == b"PNG" else "jpg"  # Pillow ignores the suffix
    path = directory / (file := f"images/{stem}.{suffix}")
    with report_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return file


def _read_shards(
    shards: Mapping[Path, str], options: ReadOptions, directory: Path
) -> Iterator[tuple[str, Example]]:
    """Yields each row's stored image file, and its example under the image's original name."""

    def store_image(content: bytes) -> str:  # named by content, so new shards move no drawn split
        return save_image(directory, hashlib.sha256(content).hexdigest()[:24], content)

    is_parquet = all(path.suffix.lower() == ".parquet" for path in shards)
    read_samples = parquet.read_embedded_samples if is_parquet else webdataset.read_samples
    for samples, caption_column in read_samples(list(shards), options, store_image):
        rows = [_name_image(row, name, shards[row.location.file]) for row, name, _ in samples]
        examples = report_issues(map_rows(rows, ReadOptions(caption_column=caption_column)))
        yield from zip((file for _, _, file in samples), examples, strict=True)


def _name_image(row: Row, name: str | None, split: str) -> Row:
    values = {k: value for k, value in row.values.items() if normalize_name(k) not in FILE_NAMES}
    return Row(row.location, values | {"image": name or _UNNAMED}, split)


def _merge_images(
    stored_examples: Iterable[tuple[str, Example]], directory: Path
) -> Iterator[dict[str, Any]]:
    """Treats rows with the same bytes as one image, unless their splits or explicit ids differ."""
    images: dict[tuple, list[Example]] = defaultdict(list)
    for file, example in stored_examples:
        explicit_id = None if example.id == parse_image_id(example.file) else example.id
        images[file, example.split, explicit_id].append(example)

    id_counts, file_counts = Counter(examples[0].id for examples in images.values()), Counter()
    for (file, split, _), examples in images.items():
        file_counts[file] += 1
        if file_counts[file] > 1:
            copy_stem = f"{Path(file).stem}-{file_counts[file]}"
            file = save_image(directory, copy_stem, (directory / file).read_bytes())
        id = examples[0].id
        if id == _UNNAMED or id_counts[id] > 1:  # each shard may number its samples from 0
            id = Path(file).stem
        for example in examples:
            yield {
                "file_name": file,
                "image_id": id,
                "split": split,
                "captions": example.captions,
                "is_rejected": example.is_flagged,
            }
