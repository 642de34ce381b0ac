"""Checkpoints of pretrained models, and the settings that inference may override in them."""

import dataclasses
from pathlib import Path
from typing import Any

from captioner.checkpoints.base_model import load_base_history
from captioner.checkpoints.checkpoint import Checkpoint
from captioner.config import INFERENCE_FIELDS, PRETRAINED, Config, Data, Model
from captioner.encoders.repository import Repository
from captioner.errors import InputError
from captioner.settings import check_values, override

ZERO_SHOT_MAX_LENGTH = 48
"""The first length limit of a pretrained model that has no training captions."""


def load_pretrained_checkpoint(name: str | Path) -> Checkpoint:
    """Returns a checkpoint with no trained weights, for a hub model, a directory or an export."""
    repository = Repository.open(Path(name).as_posix())
    repository.check_has_no_adapter()
    model = Model(kind=PRETRAINED, base=repository.name, revision=repository.revision)
    checkpoint = Checkpoint(
        config=Config(model=model),
        max_length=ZERO_SHOT_MAX_LENGTH,
        weights={},
        history=load_base_history(model),
        stage=PRETRAINED,
    )
    metadata = repository.export_metadata
    exported = {key: metadata[key] for key in ("prompt", "max_length") if key in metadata}
    checkpoint = override_inference_settings(checkpoint, **exported)
    if metadata.get("is_length_fixed"):
        return checkpoint
    config = override(checkpoint.config, {"data.max_length": 0})
    return dataclasses.replace(checkpoint, config=config)


def override_inference_settings(checkpoint: Checkpoint, **overrides: Any) -> Checkpoint:
    """Overrides a pretrained model's `prompt`, `tile`, `base` or `max_length`."""
    if unknown := overrides.keys() - INFERENCE_FIELDS:
        raise InputError(f"There is no setting {min(unknown)}: see {', '.join(INFERENCE_FIELDS)}.")
    if overrides and not checkpoint.config.model.is_pretrained:
        raise InputError(f"Only a pretrained model can be given another {min(overrides)}.")
    max_length = overrides.pop("max_length", 0)
    check_values(Data(max_length=max_length), "--")
    model = override(checkpoint.config.model, overrides)
    check_values(model, "--")
    config = dataclasses.replace(checkpoint.config, model=model)
    if max_length:
        config = override(config, {"data.max_length": max_length})
    return dataclasses.replace(
        checkpoint, config=config, max_length=max_length or checkpoint.max_length
    )
