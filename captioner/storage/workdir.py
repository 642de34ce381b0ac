"""Protects an output directory from concurrent writers, and from reuse with other settings."""

import contextlib
import json
from collections.abc import Collection, Generator, Mapping, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from captioner.data.dataset import Split
from captioner.errors import InputError, format_item_list
from captioner.io.files import report_write_errors, require_local_path
from captioner.storage import migrations
from captioner.storage.manifest import Manifest, has_manifest, read_manifest, write_manifest

LOG_FILE_NAME = "metrics.jsonl"


@contextlib.contextmanager
def acquire_directory(
    directory: Path,
    settings: Mapping[str, Any],
    defaults: Mapping[str, Any],
    sources: Mapping[str, Any],
    outputs: Sequence[str],
    unchecked: Collection[str] = (),
) -> Generator[None]:
    """Locks `directory`, checks `settings` against its manifest, and updates the manifest.

    See `check_directory` and `Manifest` for the parameters.
    """
    with lock_directory(directory) as is_writer:
        if is_writer:
            stored_settings = check_directory(directory, settings, defaults, outputs, unchecked)
            manifest = Manifest(
                main_output=outputs[0],
                settings=stored_settings | dict(settings),
                sources=dict(sources),
            )
            write_manifest(directory, manifest)
        yield


@contextlib.contextmanager
def lock_directory(directory: Path) -> Generator[bool]:
    """Creates and locks `directory` on the primary host. Yields whether this is that host."""
    from captioner.runtime import sharding  # imports JAX, which `check_directory` does not need

    require_local_path(directory)
    if not sharding.is_primary_host():
        yield False
        return
    with report_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / ".lock").acquire(blocking=False)
    except Timeout as error:
        raise InputError(f"Another run is using {directory}.") from error
    with lock:
        yield True


def check_directory(
    directory: Path,
    settings: Mapping[str, Any],
    defaults: Mapping[str, Any],
    outputs: Sequence[str],
    unchecked: Collection[str] = (),
) -> dict[str, Any]:
    """Returns the stored settings of `directory`, or raises `InputError` if `settings` conflict.

    `defaults` replace settings that the manifest lacks, and names in `unchecked` may differ from
    it. `outputs` are the entries that the command writes; the first identifies the command.
    """
    existing_outputs = [name for name in outputs if (directory / name).exists()]
    manifest = read_manifest(directory)
    if existing_outputs and not has_manifest(directory):
        raise InputError(
            f"{directory} already contains {existing_outputs[0]}, from other work. "
            "Choose another directory."
        )
    if has_manifest(directory) and manifest.main_output != outputs[0]:
        raise InputError(f"{directory} contains other work. Choose another directory.")
    if not existing_outputs:  # nothing can be overwritten yet
        return {}
    checked_settings = {name: value for name, value in settings.items() if name not in unchecked}
    _check_settings_match(directory, checked_settings, {**defaults, **manifest.settings})
    return manifest.settings


def read_log(directory: Path) -> list[dict[str, Any]]:
    """Returns the rows of a run's training log, without lines that a crash has corrupted."""
    path, rows = directory / LOG_FILE_NAME, []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with contextlib.suppress(ValueError):
            match row := json.loads(line.strip(b"\0")):
                case {"stage": str(), "step": int()}:
                    rows.append(row)
    return rows


def matches_split_digest(digest: str | None, split: Split) -> bool:
    """Returns whether a stored `digest`, of any format version, is that of `split`."""
    if not digest:
        return False
    return digest == split.digest or digest == migrations.compute_v1_split_digest(split)


def _check_settings_match(
    directory: Path, settings: Mapping[str, Any], stored_settings: Mapping[str, Any]
) -> None:
    requested, stored = json.loads(json.dumps([settings, stored_settings]))  # tuples become lists
    differences = [
        f"{name} is {stored.get(name)!s:.80} there and {value!s:.80} here"
        for name, value in requested.items()
        if stored.get(name) != value
    ]
    if differences:
        raise InputError(
            f"{directory} contains work with other settings. Choose another directory, or use the "
            f"stored values:{format_item_list(differences)}"
        )
