"""A run's initial checkpoint: random parameters and a new vocabulary, a pretrained model, or a
checkpoint of another run."""

import dataclasses

from captioner.checkpoints import Checkpoint
from captioner.checkpoints.backfill import backfill_training_digest
from captioner.checkpoints.base_model import load_base_history
from captioner.config import Config, serialize_config
from captioner.data.dataset import Split
from captioner.errors import InputError, format_item_list
from captioner.io.console import log_info
from captioner.metrics.tokenizer import tokenize
from captioner.models.caption_lengths import (
    choose_max_length,
    count_subwords,
    report_truncated_captions,
)
from captioner.models.interface import LazyFeatures
from captioner.models.vocabulary import Vocabulary, compute_max_length
from captioner.runtime import sharding
from captioner.settings import flatten
from captioner.storage.training_digest import TrainingDataDigest
from captioner.training.recipe import has_too_few_captions
from captioner.training.resolution import MODEL_DATA_FIELDS

CALIBRATION_IMAGE_COUNT = 1000
"""The number of images whose features give the mean and variance for standardization."""


def make_initial_checkpoint(
    config: Config, train_split: Split, origin: Checkpoint | None
) -> Checkpoint:
    """Unless `origin` has parameters, the result has none until `initialize_params`."""
    if origin and origin.weights:
        _check_compatible(config, origin)
        if not (history := backfill_training_digest(origin, config.data).history):
            log_info(
                "The checkpoint of --init_from does not record its training images. Check that "
                "none of them is in this run's validation or test split."
            )
        checkpoint = dataclasses.replace(origin, config=config)
    else:
        history = load_base_history(config.model)
        checkpoint = Checkpoint(config=config, max_length=0, weights={})
    checkpoint = dataclasses.replace(
        checkpoint, history=TrainingDataDigest.from_split(train_split, history)
    )

    texts = [text for references in train_split.references for text in references]
    max_length = checkpoint.max_length
    if config.model.is_pretrained:
        token_counts = count_subwords(config.model, texts)
        # No parameter depends on the limit, so it can grow for longer captions.
        if not checkpoint.weights or config.model.verbatim_captions:
            max_length = max(max_length, choose_max_length(config.model, token_counts))
    else:
        captions = list(map(tokenize, texts))
        token_counts = [len(caption) + 1 for caption in captions]
        if not checkpoint.weights:
            vocabulary = _build_vocabulary(config, train_split, captions)
            checkpoint = dataclasses.replace(checkpoint, vocabulary=vocabulary)
            max_length = compute_max_length(captions)
    max_length = config.data.max_length or max_length
    report_truncated_captions(token_counts, max_length, config.model)
    return dataclasses.replace(checkpoint, max_length=max_length)


def initialize_params(checkpoint: Checkpoint, features: LazyFeatures) -> Checkpoint:
    """Returns `checkpoint` with newly initialized parameters, if it has none."""
    if checkpoint.weights:
        return checkpoint
    stride = -(-len(features) // CALIBRATION_IMAGE_COUNT)
    params = checkpoint.model.init_params(checkpoint.config.seed, features[::stride])
    # Hosts may have rounded their features differently.
    return dataclasses.replace(checkpoint, weights=sharding.broadcast_from_primary_host(params))


def _build_vocabulary(config: Config, train_split: Split, captions: list[list[str]]) -> Vocabulary:
    if config.data.annotations and has_too_few_captions(train_split.references):
        log_info(
            f"A model that trains from scratch on only {len(captions):,} captions may generate "
            "incoherent text. On everyday photos, --config=pretrained scores higher."
        )
    vocabulary = Vocabulary.from_captions(captions, config.data.min_word_count)
    if not vocabulary.regular_words:
        raise InputError(
            f"No word occurs {config.data.min_word_count} times in the training captions. "
            "Lower --config.data.min_word_count."
        )
    return vocabulary


def _check_compatible(config: Config, origin: Checkpoint) -> None:
    """Raises `InputError` if a setting that `origin`'s parameters depend on differs in `config`."""
    expected = serialize_config(origin.config) | {"data.max_length": origin.max_length}
    actual = serialize_config(config) | {
        "data.max_length": config.data.max_length or origin.max_length
    }
    names = [*flatten(origin.config.model, "model.")]
    names += [f"data.{name}" for name in (*MODEL_DATA_FIELDS, *origin.config.data.plugin_settings)]
    ignored = {"model.base", "model.verbatim_captions"}  # `model.revision` identifies the base
    if config.model.is_pretrained:
        ignored.add("data.max_length")
    required_flags = [
        f"--config.{name}={expected[name]}"
        for name in names
        if name not in ignored and actual.get(name) != expected[name]
    ]
    if required_flags:
        raise InputError(
            "The checkpoint of --init_from has different model settings. "
            f"It requires:{format_item_list(required_flags)}"
        )
