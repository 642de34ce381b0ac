"""TensorFlow Datasets as a source, without TensorFlow.

A data set is exported once to image files and JSON Lines, so later reads do not import TFDS.
"""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from captioner.data.readers.examples import ReadOptions
from captioner.data.readers.unpacking import unpack_once
from captioner.errors import InputError, format_item_list, import_optional
from captioner.io.files import require_local_path

TFDS_PREFIX = "tfds:"
INFO_FILE = "dataset_info.json"
BUILT_IN_DATASETS = ("flickr8k", "coco_karpathy")


def is_tfds_source(source: Path) -> bool:
    """Returns whether `source` is `tfds:NAME` or the directory of a prepared data set."""
    return str(source).startswith(TFDS_PREFIX) or bool(_find_versions(source))


def export_dataset(source: Path, options: ReadOptions) -> Path:
    """Returns the exported annotation file. Downloads a built-in data set if necessary."""
    root = require_local_path(
        os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
    ).expanduser()
    has_prefix, name = str(source).startswith(TFDS_PREFIX), str(source).removeprefix(TFDS_PREFIX)
    directory = root / name.replace(":", "/") if has_prefix else source

    def create_rows(output_directory: Path) -> Iterator[dict]:
        _require_tfds(source)
        from captioner.data.readers.records import read_records

        return read_records(version_directory, options, output_directory)

    # TFDS prints its progress, but standard output is reserved for results.
    with contextlib.redirect_stdout(sys.stderr):
        if has_prefix and name in BUILT_IN_DATASETS and not _find_versions(directory):
            _require_tfds(source)
            from captioner.data.readers.builders import prepare_dataset

            prepare_dataset(name, root)
        version_directory = _select_version(directory)
        files = sorted(path for path in version_directory.iterdir() if path.is_file())
        columns = f"{options.image_column}\n{options.caption_column}".rstrip()
        cache_key = (version_directory / INFO_FILE).read_bytes() + columns.encode()
        return unpack_once("tfds", files, cache_key, create_rows)


def _find_versions(directory: Path) -> list[Path]:
    """Returns the prepared data sets, which TFDS stores in NAME/VERSION or NAME/CONFIG/VERSION."""
    info_files = (file for depth in range(3) for file in directory.glob("*/" * depth + INFO_FILE))
    # Hugging Face's `datasets` also writes dataset_info.json, but not features.json.
    return sorted(
        file.parent
        for file in info_files
        if file.with_name("features.json").exists() and "incomplete" not in file.parent.name
    )


def _select_version(directory: Path) -> Path:
    if not (versions := _find_versions(directory)):
        built_in_names = " and ".join(TFDS_PREFIX + name for name in BUILT_IN_DATASETS)
        raise InputError(
            f"There is no prepared TFDS data set in {directory}. "
            f"Only {built_in_names} are downloaded automatically."
        )
    if len(versions) > 1:
        raise InputError(
            f"{directory} has several TFDS data sets. Select one:{format_item_list(versions)}"
        )
    return versions[0]


def _require_tfds(source: Path) -> None:
    for module in ("tensorflow_datasets", "array_record", "tensorboard"):
        import_optional(module, "tfds", f"Reading {source} as TFDS data (Linux only)")
