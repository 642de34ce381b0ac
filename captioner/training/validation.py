"""Scores a checkpoint on the validation split, for the log and for checkpoint selection."""

import functools
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float

from captioner.checkpoints import Checkpoint
from captioner.config.stages import LOSS
from captioner.evaluation.decoder import Decoder
from captioner.evaluation.predict import map_in_batches, predict
from captioner.metrics.scorer import Scorer
from captioner.models.interface import CaptionModel, LazyFeatures
from captioner.models.packing import TrainingRows, pack_captions
from captioner.runtime import sharding
from captioner.runtime.compiler import jit_by_precision
from captioner.training.references import encode_references


class ValidationResult(NamedTuple):
    selection_score: float
    """The stage's `select_by`, negated if lower is better."""
    scores: dict[str, float]
    """The values to log, by column."""


class Validator:
    """Computes the validation loss, CIDEr and the `select_by` metric of one stage."""

    def __init__(self, scorer: Scorer, features: LazyFeatures, batch_size: int):
        """`scorer` has the validation corpus, with the stage's caption metric first and CIDEr.
        `batch_size` is the number of packed rows in each batch of the loss."""
        self._scorer, self._features, self._batch_size = scorer, features, batch_size
        self._rows: TrainingRows | None = None

    def __call__(self, checkpoint: Checkpoint) -> ValidationResult:
        scorer, options = self._scorer, checkpoint.config.validation
        stage = checkpoint.config.stages[checkpoint.stage]
        decoder = Decoder.of(checkpoint, options=options)
        width = stage.select_beam_size or options.beam_size
        (hypotheses,) = predict(
            decoder, self._features, width, [options.alpha], corpus=scorer.corpus
        )
        caption_scores = scorer(
            [captions[0] for captions in decoder.decode_texts(hypotheses)]
        ).corpus
        self._rows = self._rows or encode_references(decoder.model, scorer.corpus.references)
        loss = compute_mean_loss(checkpoint.model, self._features, self._rows, self._batch_size)

        scores = {column: caption_scores[column] for column in (scorer.column, "cider")}
        selection_score = -loss if stage.select_by == LOSS else scorer.sign * scores[scorer.column]
        return ValidationResult(selection_score, {LOSS: loss} | scores)


def compute_mean_loss(
    model: CaptionModel, features: LazyFeatures, rows: TrainingRows, batch_size: int
) -> float:
    """Returns the cross-entropy per token of `rows`, without dropout or label smoothing."""
    program = _jit_sum_row_losses(model.precision)
    row_losses = map_in_batches(
        functools.partial(program, rows.packed_length, sharding.replicate_tree(model)),
        lambda batch: (features[rows.images[batch]], rows.tokens[batch], rows.lengths[batch]),
        np.arange(len(rows.images)),
        min(batch_size, len(rows.images)),
        "Validation loss",
    )
    return float(row_losses.sum(dtype=np.float64) / rows.lengths.sum())


def _sum_row_losses(
    packed_length: int, model: CaptionModel, features: Any, tokens: Array, lengths: Array
) -> Float[Array, " batch"]:
    packed = pack_captions(tokens, lengths, packed_length, model.tokenizer.bos)
    return -model.run_teacher_forcing(features, packed, lengths.shape[1]).log_probs.sum(axis=-1)


_jit_sum_row_losses = jit_by_precision(_sum_row_losses, static_argnums=0)


def format_score(column: str, score: float) -> str:
    return f"{column} {score:.{3 if column == LOSS else 1}f}"
