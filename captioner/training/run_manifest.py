"""The settings that a training run stores in its workdir, and that later commands must match."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from captioner.config import Config, plugins, serialize_config
from captioner.data.dataset import CONTENT_RULES_VERSION, Dataset, Split, open_dataset
from captioner.errors import InputError
from captioner.io.console import log_info
from captioner.metrics.scorer import get_metric_defaults
from captioner.settings import flatten, override
from captioner.storage import migrations, workdir
from captioner.storage.manifest import format_split_digest_key, read_manifest
from captioner.training import stage_graph
from captioner.training.renamed_stages import (
    copy_renamed_settings,
    find_renamed_stages,
    read_swept_stages,
)

if TYPE_CHECKING:  # imports JAX, which is slow
    from captioner.checkpoints import Checkpoint

_READER_FIELDS = ("image_column", "caption_column", "array_names", "sidecar_captions")
"""Data settings that may change, since the split digests cover their effect."""
_GENERATED_JSON_PREFIX = b'{\n "format_version"'


class _ManifestUpdate(NamedTuple):
    """The arguments of `workdir.check`."""

    settings: dict[str, Any]
    defaults: dict[str, Any]
    outputs: list[str]
    unchecked: list[str]


def open_run_dataset(directory: Path, config: Config) -> Dataset:
    """Opens the data set with the splits that the run in `directory` began with."""
    config = migrations.restore_legacy_settings(config, read_manifest(directory).settings)
    return open_dataset(config.data)


def list_finished_stages(directory: Path) -> list[str]:
    """Returns the stages that earlier commands swept and that still exist, in their rows' order.

    A stage whose directory was renamed is listed under its new name.
    """
    new_names = find_renamed_stages(directory)
    names = [new_names.get(name, name) for name in read_swept_stages(directory)]
    # The manifest lists renamed stages too, in case the run that detected them was interrupted.
    suffix = ".renamed_from"
    names += [
        key.removesuffix(suffix)
        for key in read_manifest(directory).settings
        if key.endswith(suffix)
    ]
    return [name for name in dict.fromkeys(names) if (directory / name).exists()]


def check_run_settings(directory: Path, config: Config) -> None:
    """Raises those errors of `acquire_workdir` that depend on neither the data nor the weights."""
    settings, defaults, outputs, unchecked = _build_update(
        directory, config, list_finished_stages(directory)
    )
    unchecked += ["model.revision", "model.preprocessing"]
    for name, stage in config.stages.items():
        unchecked.append(f"{name}.start_from")
        if stage.epochs_if_few:
            unchecked += [f"{name}.epochs", f"{name}.epochs_if_few"]
    workdir.check_directory(directory, settings, defaults, outputs, unchecked)


@contextlib.contextmanager
def acquire_workdir(
    directory: Path,
    config: Config,
    finished_stages: Sequence[str],
    splits: dict[str, Split],
    origin: Checkpoint | None,
) -> Generator[None]:
    """Locks the workdir for a run of `config`, after checking it against the stored settings."""
    stored_settings = read_manifest(directory).settings
    settings, defaults, outputs, unchecked = _build_update(directory, config, finished_stages)
    settings["init_from"] = origin and origin.digest
    if origin and stored_settings.get("init_from") == origin.legacy_digest:
        unchecked.append("init_from")
    for name, split in splits.items():
        key = format_split_digest_key(name)
        settings[key] = split.digest
        if workdir.matches_split_digest(stored_settings.get(key), split):
            unchecked.append(key)
    paths = {"data.annotations": config.data.annotations, "data.images": config.data.images}
    sources = {name: path for name, path in paths.items() if path}
    new_names = find_renamed_stages(directory)

    with workdir.acquire_directory(directory, settings, defaults, sources, outputs, unchecked):
        for name in read_swept_stages(directory):
            if name in new_names:
                log_info(f"Stage {name} was renamed, and is swept as {new_names[name]}.")
            elif name not in (*finished_stages, *config.enabled_stages):
                log_info(f"{directory / name} no longer exists, so it is removed from the sweep.")
        yield


def check_overwritable(path: Path) -> None:
    """Raises `InputError` unless `path` is absent or starts like a generated JSON file."""
    if not path.exists():
        return
    prefix = path.read_bytes().strip(b"\0")[: len(_GENERATED_JSON_PREFIX)]
    if not _GENERATED_JSON_PREFIX.startswith(prefix):
        raise InputError(f"Training would overwrite {path}, which it did not write. Move the file.")


def _build_update(
    directory: Path, config: Config, finished_stages: Sequence[str]
) -> _ManifestUpdate:
    """A stage that has begun must match the manifest. Others may be added, changed or removed."""
    renamed_settings = copy_renamed_settings(directory)
    stored_settings = renamed_settings | read_manifest(directory).settings
    config = migrations.restore_legacy_settings(config, stored_settings)
    stages = {
        name: stage
        for name, stage in config.stages.items()
        if stage.epochs or name not in finished_stages
    }
    config = dataclasses.replace(config, stages=stages)
    if stored_settings:
        _check_stage_directories(directory, config, finished_stages, stored_settings)

    fingerprints = _fingerprint_plugins(config, plugins.fingerprint_plugin)
    v1_fingerprints = _fingerprint_plugins(config, migrations.compute_v1_fingerprint)
    pathless_config = override(config, {"data.annotations": "", "data.images": ""})
    settings = renamed_settings | serialize_config(pathless_config) | fingerprints

    unstarted_prefixes = tuple(f"{name}." for name in stages if not (directory / name).exists())
    unchecked = [name for name in settings if name.startswith(unstarted_prefixes)]
    unchecked += [name for name, value in renamed_settings.items() if settings[name] == value]
    unchecked += [
        key for key, value in v1_fingerprints.items() if stored_settings.get(key) == value
    ]
    unchecked += [f"data.{name}" for name in _READER_FIELDS]
    if config.data.rules_version < CONTENT_RULES_VERSION:  # it then affects only the test sweep
        unchecked.append("data.near_duplicates")
    unchecked += [
        "model.base",
        "sweep.metrics",
        *(f"sweep.{name}" for name in config.sweep.plugin_settings),
    ]

    default_config = Config(**{name: type(stage)() for name, stage in stages.items()})
    defaults = flatten(default_config) | dict.fromkeys(fingerprints, "") | renamed_settings
    outputs = [
        workdir.LOG_FILE_NAME,
        *config.enabled_stages,
        *finished_stages,
        "sweep",
        "validation",
        "tensorboard",
    ]
    return _ManifestUpdate(settings, defaults, outputs, unchecked)


def _check_stage_directories(
    directory: Path, config: Config, finished_stages: Sequence[str], stored_settings: dict[str, Any]
) -> None:
    """Refuses to train into an unknown directory, or to retrain the parent of an existing stage."""
    for name in (*finished_stages, *config.enabled_stages):
        if not (directory / name).exists():
            continue
        if name in config.enabled_stages and f"{name}.objective" not in stored_settings:
            raise InputError(f"{directory / name} contains other work. Rename the stage.")
        parent = stored_settings.get(f"{name}.start_from", "")
        if parent in config.enabled_stages and not (directory / parent).exists():
            raise InputError(
                f"{directory / name} started from {parent}, which is gone. To train {parent} "
                f"again, delete {name} too."
            )


def _fingerprint_plugins(config: Config, fingerprint: Callable[[str], str]) -> dict[str, str]:
    """Returns the manifest's `.code` entries. A stage's also has the settings of its metrics."""
    entries = {}
    for stage_name, stage in config.stages.items():
        metrics = stage_graph.list_stage_metrics(stage)
        fingerprints = map(fingerprint, [stage.objective, *metrics])
        metric_settings = [
            f"{name}={config.sweep.plugin_settings[name]}" for name in get_metric_defaults(metrics)
        ]
        entries[f"{stage_name}.code"] = " ".join(filter(None, [*fingerprints, *metric_settings]))
    entries["model.code"] = fingerprint(config.model.kind)
    entries["data.code"] = fingerprint(config.data.encoder)
    return entries
