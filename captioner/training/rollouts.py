"""Rollouts: the candidate captions that a step trains on, and their rewards."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

import decoding
from captioner.config.stages import OnCandidates
from captioner.evaluation.predict import choose_batch_size, map_in_batches
from captioner.models.interface import CaptionModel
from captioner.models.packing import pack_captions
from captioner.runtime import sharding
from captioner.runtime.compiler import jit_by_precision
from captioner.training.objective import Seed, StageContext, make_step_key
from captioner.training.reward import HostReward, Reward


class Rollout(NamedTuple):
    hypotheses: decoding.Hypotheses
    """`stage.samples` candidates, followed by the greedy caption if `stage.needs_greedy`."""
    rewards: Float[Array, "batch width"]
    token_log_probs: Float[Array, "batch length"] | None
    """Of the packed candidates under the generating parameters. Only set if several updates follow,
    since the first one overwrites those parameters."""


def precompute_rollouts(
    context: StageContext,
    model: CaptionModel,
    reward: Reward,
    host_reward: HostReward | None,
    seed: Seed,
) -> Rollout:
    """Returns every training image's candidates and complete rewards, in host memory."""
    stage, images = context.stage, np.arange(len(context.features))
    program = _jit_generate_rollout(model.precision)
    rollouts = map_in_batches(
        functools.partial(program, stage, model, sharding.replicate_tree(reward), seed=seed),
        lambda batch: (context.features[batch], batch),
        images,
        choose_batch_size(model, context.features, stage.samples),
        "Generating candidates",
    )
    if host_reward:
        for batch in np.array_split(images, -(-len(images) // stage.batch_size)):
            rollouts.rewards[batch] += host_reward(batch, rollouts.hypotheses.tokens[batch])
    return rollouts


def generate_rollout(
    stage: OnCandidates,
    model: CaptionModel,
    reward: Reward,
    features: Any,
    images: Int[Array, " batch"],
    seed: Seed,
    compactions: int = 0,
) -> Rollout:
    """Returns a batch's candidates, with only the reward terms that run on the device."""
    key = make_step_key(seed)
    if stage.fresh:
        keys = jax.random.split(key, len(images))
    else:  # every batch has the same `seed`
        keys = jax.vmap(functools.partial(jax.random.fold_in, key))(images)
    generate_shard = functools.partial(_generate_shard, stage, compactions)
    return sharding.map_over_shards(generate_shard, (model, reward), features, images, keys)


_jit_generate_rollout = jit_by_precision(generate_rollout, static_argnums=0)


def _generate_shard(
    stage: OnCandidates,
    compactions: int,
    model: CaptionModel,
    reward: Reward,
    features: Any,
    images: Array,
    keys: Array,
) -> Rollout:
    hypotheses = _decode_candidates(stage, model, features, keys, compactions)
    token_log_probs = None
    if stage.fresh and stage.updates > 1:
        tokens = hypotheses.tokens
        packed = pack_captions(tokens, hypotheses.lengths, tokens[0].size, model.tokenizer.bos)
        token_log_probs = model.run_teacher_forcing(features, packed, stage.samples).token_log_probs
    if stage.needs_greedy:
        greedy = decoding.greedy(**_make_inference_space(model, features))
        hypotheses = jax.tree.map(lambda *pair: jnp.concatenate(pair, axis=1), hypotheses, greedy)
    return Rollout(hypotheses, reward(images, hypotheses), token_log_probs)


def _decode_candidates(
    stage: OnCandidates, model: CaptionModel, features: Any, key: PRNGKeyArray, compactions: int
) -> decoding.Hypotheses:
    width = stage.samples
    if stage.candidates == "samples":
        # Unconstrained, so that they are samples of the policy that the loss scores.
        space = model.build_search_space(features)
        return decoding.sample(**space, key=key, width=width, compactions=compactions)
    space = _make_inference_space(model, features)
    options: dict[str, Any] = {"width": width, "length_penalty": decoding.gnmt(stage.alpha)}
    if stage.candidates == "beams":
        return decoding.beam_search(**space, **options, compactions=compactions)
    return decoding.diverse_beam_search(**space, **options, groups=width, diversity=stage.diversity)


def _make_inference_space(model: CaptionModel, features: Any) -> decoding.SearchSpace:
    """Returns the search space of test-time decoding, which bans tokens such as `<unk>`."""
    space = model.build_search_space(features)
    space["constraint"] = decoding.ban(model.tokenizer.barred)
    return space
