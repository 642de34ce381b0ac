"""Recognises a finished stage whose directory was renamed, so that it stays in the run's sweep."""

import contextlib
from pathlib import Path
from typing import Any

from captioner.config import STAGE_NAME_PATTERN
from captioner.errors import InputError
from captioner.io.files import read_json
from captioner.storage.manifest import read_manifest


def read_swept_stages(directory: Path) -> list[str]:
    """Returns the stage names in the last sweep of the run in `directory`."""
    paths = read_manifest(directory / "sweep").sources.get("checkpoints", [])
    return [Path(path).name for path in paths]


def find_renamed_stages(directory: Path) -> dict[str, str]:
    """Maps each swept stage that has no directory to an unknown directory with its checkpoints."""
    settings = read_manifest(directory).settings
    missing_stages = {
        settings.get(f"{name}.renamed_from", name): name
        for name in read_swept_stages(directory)
        if not (directory / name).exists()
    }
    new_names = {}
    for path in sorted(directory.iterdir()) if missing_stages else ():
        if path.is_symlink() or not (name := missing_stages.get(_read_checkpoint_stage(path))):
            continue
        if not STAGE_NAME_PATTERN.fullmatch(path.name):
            raise InputError(
                f"{path} contains the stage {name}, but is not a valid stage name. Rename it with "
                "lower-case letters, digits, - and _, or move it out of the workdir."
            )
        if path.name not in read_swept_stages(directory):
            new_names.setdefault(name, path.name)
    return new_names


def copy_renamed_settings(directory: Path) -> dict[str, Any]:
    """Returns the settings to add to the manifest for renamed stages, and for their children."""
    settings = read_manifest(directory).settings
    new_names = {
        name: new_name
        for name, new_name in find_renamed_stages(directory).items()
        if f"{new_name}.renamed_from" not in settings
    }
    updates = {
        f"{new_name}.renamed_from": settings.get(f"{name}.renamed_from", name)
        for name, new_name in new_names.items()
    }
    for key, value in settings.items():
        stage, _, field = key.partition(".")
        has_renamed_parent = field == "start_from" and value in new_names
        if stage in new_names or has_renamed_parent:
            new_key = f"{new_names.get(stage, stage)}.{field}"
            updates[new_key] = new_names[value] if has_renamed_parent else value
    return updates


def _read_checkpoint_stage(stage_directory: Path) -> str | None:
    """Returns the stage name in the checkpoints of `stage_directory`, if it has any."""
    for path in stage_directory.glob("[0-9]*/_CHECKPOINT_METADATA"):
        with contextlib.suppress(InputError):
            match read_json(path):
                case {"custom_metadata": {"stage": str(stage)}}:
                    return stage
    return None
