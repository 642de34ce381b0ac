"""Objectives that train on the reference captions, with teacher forcing."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Int, PRNGKeyArray

import decoding
from captioner.config.stages import OnReferences
from captioner.models.dropout import Dropout
from captioner.models.interface import CaptionModel, Weights
from captioner.models.packing import TrainingRows, make_training_rows, pack_captions
from captioner.training.objective import (
    LoadStep,
    Metrics,
    Objective,
    Seed,
    StageContext,
    TrainStepFunctions,
)


def on_references(loss: Callable[..., Any]) -> Objective:
    """Decorates `loss(reading, stage, **settings)`, which returns a `[batch, length]` loss for the
    tokens of a `Reading`, and optionally a dictionary of metrics of that shape. Training minimizes
    the mean over non-padding tokens, plus the model's penalty."""
    return Objective(loss, OnReferences, ReferenceStepFunctions)


class StepInputs(NamedTuple):
    images: Int[Array, " batch"]
    tokens: Int[Array, "batch width length"]
    lengths: Int[Array, "batch width"]


class Batch(NamedTuple):
    features: Any
    tokens: Int[Array, "batch width length"]
    lengths: Int[Array, "batch width"]

    @property
    def item_count(self) -> Array:
        return self.lengths.sum()


class ReferenceStepFunctions(TrainStepFunctions):
    """An item is a row of one image's packed references."""

    def __init__(self, context: StageContext, loss: Callable[..., Any]):
        super().__init__(context, loss)
        self._rows = encode_references(context.model, context.split.references)
        self.item_count = len(self._rows.images)
        self.microbatch_count = context.stage.accumulate
        self.make_batch = Partial(_make_batch)

    def make_loader(self, start_model: CaptionModel, stage_seed: tuple[int, int]) -> LoadStep:
        return self._load_step

    def _load_step(self, items: np.ndarray, example_mask: np.ndarray, seed: Seed) -> StepInputs:
        rows = self._rows
        lengths = rows.lengths[items] * example_mask[:, None]
        return StepInputs._make((rows.images[items], rows.tokens[items], lengths))

    def loss_fn(
        self,
        start_model: CaptionModel,
        params: Weights,
        batch: Batch,
        key: PRNGKeyArray,
        epoch: Array,
    ) -> tuple[Array, Metrics]:
        stage, packed_length = self.stage, self._rows.packed_length
        model, bos = start_model.with_weights(params), start_model.tokenizer.bos
        packed = pack_captions(batch.tokens, batch.lengths, packed_length, bos)
        if stage.sampling_max:
            space = jax.lax.stop_gradient(model).build_search_space(batch.features)
            probability = get_sampling_probability(stage, epoch)
            mixed = mix_in_samples(space, batch.tokens, probability, jax.random.fold_in(key, 1))
            packed = packed._replace(
                inputs=pack_captions(mixed, batch.lengths, packed_length, bos).inputs
            )
        dropout = Dropout(key, stage.dropout, stage.feature_dropout, jax.random.fold_in(key, 2))
        reading = model.run_teacher_forcing(batch.features, packed, batch.lengths.shape[1], dropout)

        token_mask = packed.token_mask
        token_losses, token_metrics = self._call_loss(reading, token_mask.shape, "token")
        penalty = (reading.penalties * (batch.lengths > 0)).sum() / batch.item_count
        loss = token_losses.mean(where=token_mask) + penalty
        metrics = {name: values.mean(where=token_mask) for name, values in token_metrics.items()}
        return loss, {"loss": loss} | metrics


def _make_batch(model: CaptionModel, features: Any, inputs: StepInputs, seed: Seed) -> Batch:
    return Batch(features, inputs.tokens, inputs.lengths)


def encode_references(model: CaptionModel, references: Sequence[Sequence[str]]) -> TrainingRows:
    """Tokenizes each image's references, and packs them into rows of one length.

    Truncation to `model.max_length` drops EOS too, or the model would learn to stop mid-sentence.
    """
    captions = [
        [model.tokenizer.encode(text)[: model.max_length] for text in image_references]
        for image_references in references
    ]
    return make_training_rows(captions, model.image_cost)


def get_sampling_probability(stage: OnReferences, epoch: Array) -> Array:
    """Returns the probability that an input token is sampled. `epoch` starts at 0."""
    return jnp.minimum(epoch // stage.sampling_every * stage.sampling_step, stage.sampling_max)


def mix_in_samples(
    space: decoding.SearchSpace,
    tokens: Int[Array, "batch width length"],
    probability: Array,
    key: PRNGKeyArray,
) -> Int[Array, "batch width length"]:
    """Scheduled sampling (Bengio et al., 2015): with `probability`, replaces each token by one that
    the model samples given the mixed prefix."""
    mask_key, sample_key = jax.random.split(key)
    sample_mask = jax.random.bernoulli(mask_key, probability, tokens.shape)

    def decode_step(state: Any, sampled: Array, position: Array) -> tuple[Array, Any]:
        use_sample = (position == 0) | sample_mask[..., position - 1]
        inputs = jnp.where(use_sample, sampled, tokens[..., position - 1])
        return space["step"](state, inputs, position)

    mixed_space = space.copy()
    ban_eos = decoding.ban([space["eos"]])  # as an input, EOS would start a new caption
    mixed_space.update(step=decode_step, constraint=ban_eos, max_length=tokens.shape[2])
    samples = decoding.sample(**mixed_space, key=sample_key, width=tokens.shape[1])
    return jnp.where(sample_mask, samples.tokens, tokens)
