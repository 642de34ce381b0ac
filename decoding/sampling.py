"""Ancestral sampling, with top-k and nucleus (top-p) truncation."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from decoding.compaction import loop_while_active
from decoding.compilation import jit_strategy
from decoding.constraints import apply_constraint
from decoding.top_k import BLOCK_SIZE, split_into_blocks
from decoding.types import (
    DEFAULT_LAYOUT,
    Constraint,
    Hypotheses,
    Layout,
    Logits,
    Position,
    State,
    Step,
    Tokens,
    get_batch_size,
)


class _SamplingState(NamedTuple):
    position: Position
    """The number of tokens generated so far."""
    model_state: State
    last_tokens: Tokens
    samples: Hypotheses
    uniforms: Float[Array, "batch length width 2"]
    """All random numbers, generated before the loop so that compaction cannot change them."""


@jit_strategy("width", "max_length", "top_k", "compactions")
def sample(
    step: Step,
    state: State,
    *,
    key: PRNGKeyArray,
    width: int,
    max_length: int,
    bos: ArrayLike,
    eos: ArrayLike,
    top_k: int | None = None,
    top_p: ArrayLike | None = None,
    constraint: Constraint | None = None,
    layout: Layout = DEFAULT_LAYOUT,
    compactions: int = 0,
) -> Hypotheses:
    """Returns `width` independent samples per input, unsorted.

    `key` is one key, or one per input, which makes an input's samples independent of its batch.
    Each step applies `constraint`, then keeps the `top_k` most probable tokens (Fan et al., 2018),
    then the smallest set of those with probability mass `top_p` (Holtzman et al., 2020). Tokens
    tied at a cutoff are all kept. See `explore` for `compactions`.
    """
    batch_size = get_batch_size(state)
    keys = key if jax.random.key_data(key).ndim > 1 else jax.random.split(key, batch_size)
    uniforms = jax.vmap(lambda key: jax.random.uniform(key, (max_length, width, 2)))(keys)

    def is_live(samples: Hypotheses) -> Bool[Array, "batch width"]:
        return ~samples.finished & (samples.log_probs > -jnp.inf)

    def is_active(loop: _SamplingState) -> Bool[Array, " batch"]:
        return (loop.position < max_length) & is_live(loop.samples).any(axis=-1)

    def extend_samples(loop: _SamplingState) -> _SamplingState:
        position, samples = loop.position, loop.samples
        logits, model_state = step(loop.model_state, loop.last_tokens, position)
        logits = logits.astype(jnp.float32)
        masked_logits = apply_constraint(logits, constraint, samples.tokens, position)
        if top_k is not None:
            masked_logits = _truncate_logits(masked_logits, jnp.ones(()), top_k)
        if top_p is not None:
            probs = jax.nn.softmax(masked_logits)
            target_mass = top_p * probs.sum(axis=-1, keepdims=True)
            masked_logits = _truncate_logits(masked_logits, probs, target_mass)

        tokens = sample_tokens(masked_logits, loop.uniforms[:, position])
        token_logits = jnp.take_along_axis(masked_logits, tokens[..., None], axis=-1)[..., 0]
        token_log_probs = token_logits - jax.nn.logsumexp(logits, axis=-1)
        log_probs = samples.log_probs + jnp.where(is_live(samples), token_log_probs, 0)
        tokens = jnp.where(is_live(samples), tokens, eos)
        is_valid = log_probs > -jnp.inf  # false once a constraint has masked every token
        samples = samples._replace(
            tokens=jnp.where(
                is_valid[..., None], samples.tokens.at[..., position].set(tokens), eos
            ),
            lengths=jnp.where(is_valid, samples.lengths + is_live(samples), 0),
            log_probs=log_probs,
            scores=log_probs,
            finished=is_valid & (tokens == eos),
            expansions=samples.expansions + is_live(samples).sum(axis=-1, keepdims=True),
        )
        return _SamplingState(position + 1, model_state, tokens, samples, loop.uniforms)

    zeros = jnp.zeros((batch_size, width), jnp.float32)
    empty_samples = Hypotheses(
        tokens=jnp.full((batch_size, width, max_length), eos, jnp.int32),
        lengths=zeros.astype(jnp.int32),
        log_probs=zeros,
        scores=zeros,
        finished=zeros.astype(bool),
        certified=zeros.astype(bool),
        expansions=zeros.astype(jnp.int32),
    )
    bos_tokens = jnp.full((batch_size, width), bos, jnp.int32)
    initial_state = _SamplingState(
        jnp.int32(0), layout.tile(state, width), bos_tokens, empty_samples, uniforms
    )
    return loop_while_active(is_active, extend_samples, initial_state, compactions).samples


def sample_tokens(logits: Logits, uniforms: Float[Array, "batch width 2"]) -> Tokens:
    """Samples from `softmax(logits)` by inverse CDF in two levels: a block, then a token in it.

    A flat cumulative sum over the vocabulary would cost more than the model's output layer.
    """
    weights = jnp.exp(split_into_blocks(logits) - logits.max(axis=-1)[..., None, None])
    block_indices = _invert_cdf(weights.sum(axis=-1), uniforms[..., 0])
    block_weights = jnp.take_along_axis(weights, block_indices[..., None, None], axis=2)[:, :, 0]
    return block_indices * BLOCK_SIZE + _invert_cdf(block_weights, uniforms[..., 1])


def _invert_cdf(
    weights: Float[Array, "... choices"], uniforms: Float[Array, "..."]
) -> Int[Array, "..."]:
    cumulative = weights.cumsum(axis=-1)
    # `weights > 0` stops rounding errors in `cumulative` from selecting a zero-weight index.
    is_reached = (cumulative > uniforms[..., None] * cumulative[..., -1:]) & (weights > 0)
    return jnp.where(is_reached.any(axis=-1), is_reached.argmax(axis=-1), weights.argmax(axis=-1))


def _truncate_logits(logits: Logits, weights: Array, target_mass: ArrayLike) -> Logits:
    """Keeps the largest logits until their `weights` sum to `target_mass`, and masks the others.

    A sort would cost many times the model step. Non-negative floats have the same order as their
    bit patterns, so a 31-step binary search on the gap to the maximum finds the exact cutoff.
    """
    gap_bits = jnp.abs(logits.max(axis=-1, keepdims=True) - logits).view(jnp.int32)

    def refine_cutoff(bit_index: int, cutoff: Array) -> Array:
        candidate = cutoff | 1 << (30 - bit_index)
        mass = jnp.where(gap_bits < candidate, weights, 0).sum(axis=-1, keepdims=True)
        return jnp.where(mass < target_mass, candidate, cutoff)

    cutoff = jax.lax.fori_loop(0, 31, refine_cutoff, jnp.zeros_like(gap_bits[..., :1]))
    return jnp.where(gap_bits <= cutoff, logits, -jnp.inf)
