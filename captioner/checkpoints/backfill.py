"""Reconstructs the training data digest of a checkpoint that stores none, or only part of it."""

import dataclasses

from captioner.checkpoints.checkpoint import Checkpoint
from captioner.config import Data
from captioner.models.factory import get_feature_cache
from captioner.storage import migrations
from captioner.storage.training_digest import TrainingDataDigest


def backfill_training_digest(
    checkpoint: Checkpoint, fallback_data: Data | None = None
) -> Checkpoint:
    """Completes `history` from the checkpoint's data, or else from `fallback_data`."""
    if checkpoint.history:
        history = checkpoint.history.backfill_signatures(checkpoint.config.data)
        return dataclasses.replace(checkpoint, history=history)
    if checkpoint.config.model.is_pretrained:
        return checkpoint
    cache = get_feature_cache(checkpoint.config)
    split = migrations.load_v1_training_split(checkpoint.config.data, cache)
    if fallback_data and not split:
        split = migrations.load_v1_training_split(
            fallback_data, cache, checkpoint.vocabulary.regular_words
        )
    return dataclasses.replace(checkpoint, history=split and TrainingDataDigest.from_split(split))
