"""Classifies a wrong output as a search error or a model error.

The output and the references are scored under the search's objective. If a reference scores higher
than the output, it is a search error, which a wider beam may fix. Otherwise it is a model error.
"""

import enum

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from decoding.compilation import jit_strategy
from decoding.constraints import apply_constraint
from decoding.length import NO_PENALTY
from decoding.trellis import Trellis
from decoding.types import (
    DEFAULT_LAYOUT,
    Constraint,
    Hypotheses,
    Layout,
    LengthPenalty,
    Prefixes,
    State,
    StatePenalty,
    Step,
)


class Verdict(enum.IntEnum):
    CORRECT = 0
    """The output equals a reference."""
    SEARCH = 1
    """A reference scores higher than the output, or the output is unfinished."""
    MODEL = 2
    """The output scores at least as high as every reference."""
    UNREACHABLE = 3
    """No reference is in the search space."""


@jit_strategy("max_length")
def rescore(
    step: Step,
    state: State,
    tokens: Prefixes,
    lengths: Int[Array, "batch width"],
    *,
    max_length: int,
    bos: ArrayLike,
    eos: ArrayLike,
    length_penalty: LengthPenalty = NO_PENALTY,
    state_penalty: StatePenalty | None = None,
    constraint: Constraint | None = None,
    layout: Layout = DEFAULT_LAYOUT,
) -> tuple[Hypotheses, Float[Array, "batch width length"]]:
    """Scores `tokens` by teacher forcing, under the same objective as a search.

    `tokens` include EOS and exclude BOS. A sequence that is empty, exceeds `max_length` or violates
    `constraint` scores `-inf`. Returns the scored sequences and the per-token log-probabilities.
    """
    batch_size, width, input_length = tokens.shape
    padding = max(0, max_length - input_length)
    tokens = jnp.pad(tokens, ((0, 0), (0, 0), (0, padding)))[..., :max_length]
    positions = jnp.arange(max_length)
    tokens = jnp.where(positions < lengths[..., None], tokens, eos)

    def score_position(state: State, position: Array) -> tuple[State, tuple[Array, Array]]:
        previous_tokens = jnp.where(position > 0, tokens[..., position - 1], bos)
        logits, state = step(state, previous_tokens, position)
        log_probs = jax.nn.log_softmax(logits.astype(jnp.float32))
        prefixes = jnp.where(positions < position, tokens, eos)
        log_probs = apply_constraint(log_probs, constraint, prefixes, position)
        targets = tokens[..., position, None]
        target_log_probs = jnp.take_along_axis(log_probs, targets, axis=-1)[..., 0]
        is_last = position == lengths - 1
        costs = jnp.where(is_last, state_penalty(state) if state_penalty else 0, 0)
        return state, (jnp.where(position < lengths, target_log_probs, 0), costs)

    # Both outputs are [length, batch, width].
    _, (token_log_probs, costs) = jax.lax.scan(score_position, layout.tile(state, width), positions)
    has_valid_length = (lengths > 0) & (lengths <= max_length)
    is_reachable = has_valid_length & jnp.isfinite(token_log_probs).all(axis=0)
    log_probs = jnp.where(is_reachable, token_log_probs.sum(axis=0), -jnp.inf)
    scores = length_penalty(log_probs, jnp.maximum(lengths, 1)) - costs.sum(axis=0)
    has_eos = ((tokens == eos) & (positions < lengths[..., None])).any(axis=-1)
    hypotheses = Hypotheses(
        tokens=tokens,
        lengths=lengths,
        log_probs=log_probs,
        scores=scores,
        finished=is_reachable & has_eos,
        certified=jnp.zeros((batch_size, width), bool),
        expansions=lengths,
    )
    return hypotheses, token_log_probs.transpose(1, 2, 0)


@jit_strategy()
def attribute(
    outputs: Hypotheses, references: Hypotheses
) -> tuple[Int[Array, " batch"], Int[Array, " batch"]]:
    """Returns the `Verdict` on each input's first output, and the index of the deciding reference.

    `references` is a result of `rescore`. A tie is a model error. An unfinished output is a search
    error, because any finished hypothesis would have ranked above it.
    """
    reference_scores = jnp.where(references.finished, references.scores, -jnp.inf)
    equals_output = (references.tokens == outputs.tokens[:, :1]).all(axis=-1) & references.finished
    is_outscored = reference_scores.max(axis=-1) > outputs.scores[:, 0]
    is_search_error = is_outscored | ~outputs.finished[:, 0]
    is_correct = equals_output.any(axis=-1) & outputs.finished[:, 0]
    is_unreachable = ~references.finished.any(axis=-1)
    verdicts = jnp.select(
        [is_correct, is_unreachable, is_search_error],
        [Verdict.CORRECT.value, Verdict.UNREACHABLE.value, Verdict.SEARCH.value],
        Verdict.MODEL.value,
    )
    reference_indices = jnp.where(
        is_correct, equals_output.argmax(axis=-1), reference_scores.argmax(axis=-1)
    )
    return verdicts, reference_indices


@jit_strategy()
def fell_off(trellis: Trellis, sequences: Hypotheses) -> Int[Array, "batch width"]:
    """Returns the 1-based step at which the beam pruned each sequence, or 0 if it never did.

    `trellis` must come from `explore` without `length_penalties`, which disables early stopping.
    """

    def advance_slots(slots: Array, position: Array) -> tuple[Array, Array]:
        """`slots` is the beam slot of each sequence's prefix, or -1 once it is pruned."""
        tokens, parents, log_probs, _ = (field[:, None, position] for field in trellis)
        is_child = parents == slots[..., None]
        is_match = is_child & (tokens == sequences.tokens[..., position, None])
        is_match &= log_probs > -jnp.inf
        slots = jnp.where(is_match.any(axis=-1), is_match.argmax(axis=-1), -1)
        return slots, (slots < 0) & (position < sequences.lengths)

    root_slots = jnp.zeros(sequences.lengths.shape, int)
    _, is_pruned = jax.lax.scan(advance_slots, root_slots, jnp.arange(trellis.tokens.shape[1]))
    return jnp.where(is_pruned.any(axis=0), is_pruned.argmax(axis=0) + 1, 0)
