"""What a fine-tuning run reads from its base model before it starts."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from captioner.config import Model
from captioner.encoders.preprocessing import resolve_preprocessing
from captioner.encoders.repository import Repository
from captioner.storage.training_digest import EXPORT_FILE_NAME, TrainingDataDigest


def pin_base_model(model: Model, recorded: Mapping[str, Any]) -> Model:
    """Returns `model` with an absolute `base`, and with its `revision` and `preprocessing` set.

    Those that are empty come from the `recorded` settings of the run that is being resumed, or
    else from the base model's latest files.
    """
    if not model.is_pretrained:
        return model
    recorded_revision = recorded.get("model.revision", "")
    is_same_path = recorded.get("model.base") == model.base
    revision = model.revision or (recorded_revision if is_same_path else "")
    repository = Repository.open(model.base, revision)

    spec = model.preprocessing
    if repository.revision == recorded_revision:
        spec = spec or recorded.get("model.preprocessing", "")
    else:
        repository.check_has_no_adapter()
    return dataclasses.replace(
        model,
        base=repository.name,
        revision=repository.revision,
        preprocessing=resolve_preprocessing(repository, spec).spec,
    )


def load_base_history(model: Model) -> TrainingDataDigest | None:
    """Returns what the base model was fine-tuned on, if it is an export that records it."""
    if not model.is_pretrained:
        return None
    repository = Repository.open(model.base, model.revision)
    if not repository.export_metadata.get("has_history"):
        return None
    return TrainingDataDigest.read(repository.fetch_file(EXPORT_FILE_NAME))
