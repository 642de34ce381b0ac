"""Checkpoints: their contents, and how they are saved and restored."""

from captioner.checkpoints.checkpoint import Checkpoint
from captioner.checkpoints.orbax_io import check_writable
from captioner.checkpoints.serialization import FORMAT_VERSION, PluginFiles
from captioner.checkpoints.store import (
    SELECTION_FILE_NAME,
    get_best_selection,
    get_latest_path,
    load,
    restore_latest,
    save,
)

__all__ = [
    "FORMAT_VERSION",
    "SELECTION_FILE_NAME",
    "Checkpoint",
    "PluginFiles",
    "check_writable",
    "get_best_selection",
    "get_latest_path",
    "load",
    "restore_latest",
    "save",
]
