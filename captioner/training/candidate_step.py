"""Objectives that train on the model's generated captions and their rewards.

A `while_loop` has no reverse-mode gradient, so a step generates its candidates with the KV cache,
and then scores them by teacher forcing on their prefix tree. By default neither pass has dropout,
so both use the same policy.
"""

import functools
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from captioner.config.stages import OnCandidates
from captioner.evaluation.options import get_dangling_tokens
from captioner.models import prefix_tree
from captioner.models.dropout import Dropout
from captioner.models.interface import CaptionModel, Reading, Tokenizer, Weights
from captioner.models.packing import pack_captions
from captioner.models.prefix_tree import PrefixTreeOutputs
from captioner.runtime import sharding
from captioner.training.buckets import plan_buckets
from captioner.training.candidates import Candidates
from captioner.training.objective import (
    LoadStep,
    Metrics,
    Objective,
    Seed,
    StageContext,
    TrainStepFunctions,
)
from captioner.training.reward import Reward, make_device_reward, make_host_reward
from captioner.training.rollouts import Rollout, generate_rollout, precompute_rollouts
from decoding import Hypotheses


def on_candidates(loss: Callable[..., Any]) -> Objective:
    """Decorates `loss(candidates, stage, **settings)`, which returns a `[batch]` loss, and
    optionally a dictionary of per-image or per-candidate metrics. Training minimizes the mean over
    images, plus the stage's XE, KL and entropy terms."""
    return Objective(loss, OnCandidates, CandidateStepFunctions)


class StepInputs(NamedTuple):
    images: Int[Array, " batch"]
    example_mask: Bool[Array, " batch"]
    reference: tuple[Int[Array, "batch 1 length"], Int[Array, "batch 1"]] | None
    """The tokens and length of one random reference, if the stage has an XE term."""
    rollout: Rollout | None
    """Set if the rollouts are precomputed."""


class Batch(NamedTuple):
    features: Any
    images: Int[Array, " batch"]
    example_mask: Bool[Array, " batch"]
    rollout: Rollout
    tokens: Int[Array, "batch width length"]
    """The candidates, followed by one reference if the stage has an XE term."""
    lengths: Int[Array, "batch width"]

    @property
    def item_count(self) -> Array:
        return self.example_mask.sum()


class CandidateStepFunctions(TrainStepFunctions):
    """An item is a training image."""

    def __init__(self, context: StageContext, loss: Callable[..., Any]):
        super().__init__(context, loss)
        self._plan = plan_buckets(context)
        self._device_reward, self._host_reward = (
            make_device_reward(context),
            make_host_reward(context),
        )
        self.item_count = len(context.split.ids)
        self.microbatch_count = self._plan.microbatch_count
        self.update_count = context.stage.updates
        self.has_host_rewards = bool(self._host_reward) and context.stage.fresh
        self.make_batch = Partial(self._make_batch, self._device_reward)

    def make_loader(self, start_model: CaptionModel, stage_seed: tuple[int, int]) -> LoadStep:
        context = self.task

        @functools.cache
        def get_rollouts() -> Rollout:
            seed = np.array([*stage_seed, 0], np.uint32)
            rewards = self._device_reward, self._host_reward
            return precompute_rollouts(context, start_model, *rewards, seed)

        def load_step(images: np.ndarray, example_mask: np.ndarray, seed: Seed) -> StepInputs:
            reference = rollout = None
            if self.stage.xe_weight:
                references = [context.split.references[image] for image in images]
                reference = _sample_references(
                    context.model, references, np.random.default_rng(seed)
                )
            if not self.stage.fresh:
                rollout = jax.tree.map(itemgetter(images), get_rollouts())
            return StepInputs._make((images, example_mask, reference, rollout))

        return load_step

    def _make_batch(
        self, reward: Reward, model: CaptionModel, features: Any, inputs: StepInputs, seed: Seed
    ) -> Batch:
        stage, plan = self.stage, self._plan
        rollout = inputs.rollout or generate_rollout(
            stage, model, reward, features, inputs.images, seed, plan.rollout_compactions
        )
        tokens = rollout.hypotheses.tokens[:, : stage.samples]
        lengths = rollout.hypotheses.lengths[:, : stage.samples]
        if inputs.reference:
            reference_tokens, reference_lengths = inputs.reference
            tokens = jnp.concatenate([tokens, reference_tokens], axis=1)
            lengths = jnp.concatenate([lengths, reference_lengths], axis=1)
        batch = Batch(features, inputs.images, inputs.example_mask, rollout, tokens, lengths)
        if not plan.groups_by_size:
            return batch
        order = jnp.argsort(
            prefix_tree.count_tree_nodes(tokens, lengths, model.supports_prefix_trees)
        )
        # `accumulate_gradients` assigns rows to microbatches round-robin.
        interleaved = order.reshape(plan.microbatch_count, -1).T.ravel()
        return jax.tree.map(itemgetter(interleaved), batch)

    def add_host_rewards(self, batch: Batch) -> Batch:
        assert self._host_reward
        rollout = batch.rollout
        images, tokens, rewards = sharding.gather_to_host(
            (batch.images, rollout.hypotheses.tokens, rollout.rewards)
        )
        rewards = sharding.shard_batch(np.asarray, rewards + self._host_reward(images, tokens))
        return batch._replace(rollout=rollout._replace(rewards=rewards))

    def compute_gradients(
        self,
        start_model: CaptionModel,
        params: Weights,
        batch: Batch,
        key: PRNGKeyArray,
        epoch: Array,
    ) -> tuple[Weights, Metrics]:
        """Uses the shortest packed length that holds every image's prefix tree."""
        packed_lengths = self._plan.packed_lengths
        differentiate = jax.grad(self.loss_fn, argnums=1, has_aux=True)
        branches = [
            functools.partial(differentiate, start_model, params, batch, key, epoch, length)
            for length in packed_lengths
        ]
        node_count = prefix_tree.count_tree_nodes(
            batch.tokens, batch.lengths, start_model.supports_prefix_trees
        ).max()
        return jax.lax.switch((node_count > np.array(packed_lengths)).sum(), branches)

    def loss_fn(
        self,
        start_model: CaptionModel,
        params: Weights,
        batch: Batch,
        key: PRNGKeyArray,
        epoch: Array,
        packed_length: int | None = None,
    ) -> tuple[Array, Metrics]:
        """The default `packed_length` holds any candidates."""
        stage, width, rollout = self.stage, self.stage.samples, batch.rollout
        model, bos = start_model.with_weights(params), start_model.tokenizer.bos
        hypotheses = jax.tree.map(lambda leaf: leaf[:, :width], rollout.hypotheses)
        packed_length = packed_length or self._plan.packed_lengths[-1]
        tree_inputs, nodes = prefix_tree.build_prefix_tree(
            batch.tokens, batch.lengths, packed_length, bos, model.supports_prefix_trees
        )

        def gather_paths(
            tree_outputs: Reading, captions: slice = slice(width)
        ) -> PrefixTreeOutputs:
            tokens, lengths = batch.tokens[:, captions], batch.lengths[:, captions]
            packed = pack_captions(tokens, lengths, tokens[0].size, bos)
            return PrefixTreeOutputs.from_tree(tree_outputs, nodes[:, captions], packed)

        dropout = Dropout(key, stage.dropout, stage.feature_dropout)
        tree_outputs = model.run_teacher_forcing(batch.features, tree_inputs, 1, dropout)
        policy = gather_paths(tree_outputs)
        start_policy = gather_paths(start_model.run_teacher_forcing(batch.features, tree_inputs, 1))
        rollout_log_probs = rollout.token_log_probs
        if rollout_log_probs is None:
            rollout_log_probs = (policy if stage.fresh else start_policy).token_log_probs
        candidates = Candidates(
            tokens=hypotheses.tokens,
            lengths=hypotheses.lengths,
            rewards=rollout.rewards[:, :width],
            greedy_rewards=rollout.rewards[:, width:],
            reading=policy,
            starting=start_policy,
            proposal_log_probs=jax.lax.stop_gradient(rollout_log_probs),
        )
        losses, loss_metrics = self._call_loss(candidates, batch.example_mask.shape, "image")

        terms = {"entropy": _average_tokens(policy, policy.entropies)}
        if stage.kl_weight and not stage.loss_includes_kl:
            terms["kl"] = _average_tokens(policy, policy.compute_kl_divergences(start_policy))
        if stage.xe_weight:
            reference = gather_paths(tree_outputs, slice(width, None))
            terms["xe"] = _average_tokens(reference, -reference.token_log_probs)
        scales = {"entropy": -stage.entropy_weight, "kl": stage.kl_weight, "xe": stage.xe_weight}
        losses += sum(scales[name] * term for name, term in terms.items() if scales[name])

        def average_batch(values: Array) -> Array:
            mask = batch.example_mask
            return values.mean(where=mask if values.ndim == 1 else mask[:, None] & candidates.real)

        metrics = {"loss": losses, "reward": 100 * candidates.rewards}
        metrics |= _compute_caption_metrics(hypotheses, model.tokenizer) | terms | loss_metrics
        return average_batch(losses), jax.tree.map(average_batch, metrics)


def _sample_references(
    model: CaptionModel, references: Sequence[Sequence[str]], rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the padded tokens and the length of one random reference per image."""
    max_length = model.max_length
    texts = [choices[int(rng.integers(len(choices)))] for choices in references]
    captions = [model.tokenizer.encode(text)[:max_length] for text in texts]
    tokens = [[np.pad(caption, (0, max_length - len(caption)))] for caption in captions]
    lengths = [[len(caption)] for caption in captions]
    return np.array(tokens, np.int32), np.array(lengths, np.int32)


def _compute_caption_metrics(hypotheses: Hypotheses, tokenizer: Tokenizer) -> Metrics:
    lengths = hypotheses.lengths - hypotheses.finished  # without EOS
    last_index = jnp.maximum(lengths - 1, 0)[..., None]
    last_tokens = jnp.take_along_axis(hypotheses.tokens, last_index, axis=-1)[..., 0]
    return {
        "length": lengths,
        "dangling": jnp.isin(last_tokens, jnp.array(get_dangling_tokens(tokenizer), int)),
        "log_prob": hypotheses.log_probs,
    }


def _average_tokens(
    reading: Reading, values: Float[Array, "batch length"]
) -> Float[Array, " batch"]:
    return values.mean(axis=-1, where=reading.packed.token_mask)
