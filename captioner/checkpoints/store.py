"""A stage's checkpoints, one numbered directory per step: saving, retention and selection."""

import itertools
import math
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from captioner.checkpoints import orbax_io, serialization
from captioner.checkpoints.checkpoint import Checkpoint
from captioner.checkpoints.orbax_io import CorruptCheckpointError
from captioner.checkpoints.pretrained import load_pretrained_checkpoint
from captioner.checkpoints.serialization import PluginFiles
from captioner.encoders.repository import is_repository
from captioner.errors import InputError
from captioner.io.console import log_info
from captioner.io.files import read_json, require_local_path
from captioner.runtime import sharding
from captioner.storage.manifest import read_manifest

SELECTION_FILE_NAME = "best.json"
"""In a workdir: the stage, width and alpha that were selected on validation."""


def save(
    stage_directory: Path, checkpoint: Checkpoint, opt_state: Any, keep_period: int = 0
) -> None:
    """Adds a checkpoint atomically, and verifies the stage's first one by reading it back.

    It then deletes all others except the best, the latest two, those whose step is a multiple of
    `keep_period`, and any that cannot be read.
    """
    metadata, arrays = serialization.serialize_checkpoint(checkpoint, opt_state)
    path = stage_directory / str(checkpoint.step)
    is_first = not _list_steps(stage_directory)
    try:
        orbax_io.write_checkpoint(path, arrays, metadata)
        if is_first:
            orbax_io.verify_checkpoint(path, arrays)
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot save {path}: {error}\nThe same command resumes from the previous checkpoint."
        ) from error
    step_paths = _list_steps(stage_directory)
    outscored = list(_rank_steps(step_paths, skipped=(CorruptCheckpointError, InputError)))[1:]
    expired = [
        step_path
        for step_path in step_paths[2:]
        if step_path in outscored and not (keep_period and int(step_path.name) % keep_period == 0)
    ]
    with sharding.acquire_write_access() as is_writer:
        for step_path in expired if is_writer else ():
            # After the rename, a partly deleted directory cannot be taken for a checkpoint.
            shutil.rmtree(step_path.rename(stage_directory / f"deleting-{step_path.name}"))


def load(path: str | Path, code: PluginFiles = ()) -> Checkpoint:
    """Loads a step directory, the best checkpoint of a stage directory or a workdir, or a
    pretrained model by its name or directory."""
    path = require_local_path(path)
    if is_repository(path) and not (read_manifest(path).settings or _list_steps(path)):
        return load_pretrained_checkpoint(path)
    if not path.is_dir():
        raise InputError(f"There is no checkpoint directory at {path}.")
    if selection := get_best_selection(path):
        path /= selection["stage"]
    step_paths = [path] if (path / "weights").exists() else _list_steps(path)
    if not step_paths:
        raise InputError(f"{path} holds no checkpoint.")
    return _load_first_valid(path, list(_rank_steps(step_paths)), code, with_optimizer=False)[0]


def get_best_selection(run_directory: Path) -> dict[str, Any]:
    """Returns a workdir's best `stage`, with its `beam_size` and `alpha` once the run has selected
    them. For any other directory, returns an empty dictionary."""
    if (path := run_directory / SELECTION_FILE_NAME).exists():
        match read_json(path):
            case {"stage": str(stage), "beam_size": int(width), "alpha": float(alpha)}:
                return {"stage": Path(stage).name, "beam_size": width, "alpha": alpha}
        raise InputError(f"{path} is corrupt. Run the training command again to rewrite it.")
    settings = read_manifest(run_directory).settings
    names = [name.removesuffix(".select_by") for name in settings if name.endswith(".select_by")]
    best_scores = {}
    for name in names:
        if sort_keys := _rank_steps(_list_steps(run_directory / name)).values():
            best_scores[name] = max(score for score, _ in sort_keys)
    if len({settings[f"{name}.select_by"] for name in best_scores}) > 1:
        choices = " or ".join(str(run_directory / name) for name in best_scores)
        raise InputError(
            f"{run_directory} has not selected a stage yet, and its stages differ in select_by. "
            f"Pass {choices}."
        )
    return {"stage": max(best_scores, key=best_scores.__getitem__)} if best_scores else {}


def get_latest_path(stage_directory: Path) -> Path:
    """Returns the path of a stage's last checkpoint, which may not be its best."""
    return _list_steps(stage_directory)[0]


def restore_latest(
    stage_directory: Path, opt_state: Any, code: PluginFiles = ()
) -> tuple[Checkpoint, Any] | None:
    """Returns the latest valid checkpoint and its optimizer state, in the structure of `opt_state`,
    or None if the stage has no checkpoint. Later, corrupt checkpoints are renamed."""
    restored, corrupt_paths = None, []
    if step_paths := _list_steps(stage_directory):
        checkpoint, leaves = _load_first_valid(
            stage_directory, step_paths, code, with_optimizer=True
        )
        restored = checkpoint, jax.tree.unflatten(jax.tree.structure(opt_state), leaves)
        corrupt_paths = [path for path in step_paths if int(path.name) > checkpoint.step]
    with sharding.acquire_write_access() as is_writer:
        if is_writer:
            _remove_partial_directories(stage_directory)
            for path in corrupt_paths:
                _quarantine_step(path)
    return restored


def _remove_partial_directories(stage_directory: Path) -> None:
    for path in stage_directory.glob("*.orbax-checkpoint-tmp*"):
        log_info(f"The save of {path} was interrupted; using the previous checkpoint.")
        shutil.rmtree(path)
    for path in stage_directory.glob("deleting-*"):
        shutil.rmtree(path)


def _quarantine_step(path: Path) -> None:
    """Renames a corrupt checkpoint to the first unused of `damaged-STEP`, `damaged-STEP-2`, etc."""
    suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    targets = (path.with_name(f"damaged-{path.name}{suffix}") for suffix in suffixes)
    path.rename(next(target for target in targets if not target.exists()))


def _list_steps(stage_directory: Path) -> list[Path]:
    """Returns the step directories, latest first."""
    paths = [path for path in stage_directory.glob("*") if path.name.isdecimal() and path.is_dir()]
    return sorted(paths, key=lambda path: -int(path.name))


def _rank_steps(
    step_paths: Sequence[Path], skipped: tuple[type[Exception], ...] = (CorruptCheckpointError,)
) -> dict[Path, tuple[float, int]]:
    """Returns each step's sort key, best first, omitting those whose metadata raises `skipped`.

    A tie goes to the earlier step, so that a stage must improve on its initial parameters. Steps
    without a validation score come last, latest first.
    """
    sort_keys = {}
    for path in step_paths:
        try:
            metadata = serialization.load_metadata(path)
        except skipped:
            log_info(
                f"The metadata of {path} cannot be read, so it cannot be selected as the best."
            )
            continue
        score, step = metadata["score"], metadata["step"]
        sort_keys[path] = (-math.inf, step) if score is None else (score, -step)
    return dict(sorted(sort_keys.items(), key=lambda item: item[1], reverse=True))


def _load_first_valid(
    directory: Path, step_paths: Sequence[Path], code: PluginFiles, *, with_optimizer: bool
) -> tuple[Checkpoint, list[Any]]:
    for index, path in enumerate(step_paths):
        try:
            loaded = serialization.load_checkpoint(path, code, with_optimizer)
        except CorruptCheckpointError:
            continue
        if index:
            log_info(
                f"{' and '.join(map(str, step_paths[:index]))} is corrupt; using {path} instead."
            )
        return loaded
    raise InputError(f"Every checkpoint in {directory} is corrupt.")
