"""Beam search as one `lax.while_loop`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from decoding.compaction import loop_while_active
from decoding.compilation import jit_strategy
from decoding.constraints import apply_constraint
from decoding.length import NO_PENALTY, compute_score_upper_bound
from decoding.rules import Rule, count_extensions, likeliest
from decoding.trellis import Trellis, rank
from decoding.types import (
    DEFAULT_LAYOUT,
    Constraint,
    Hypotheses,
    Layout,
    LengthPenalty,
    Position,
    Prefixes,
    State,
    StatePenalty,
    Step,
    Tokens,
    gather_beams,
    get_batch_size,
)


class _BeamState(NamedTuple):
    position: Position
    """The number of tokens generated so far."""
    model_state: State
    last_tokens: Tokens
    prefixes: Prefixes
    """All generated tokens, padded with EOS. Only constraints read them."""
    live_log_probs: Float[Array, "batch width"]
    """Cumulative log-probabilities; `-inf` for hypotheses that will not be extended."""
    trellis: Trellis


@jit_strategy("width", "max_length", "compactions")
def beam_search(
    step: Step,
    state: State,
    *,
    width: int,
    eos: ArrayLike,
    length_penalty: LengthPenalty = NO_PENALTY,
    **options: Any,
) -> Hypotheses:
    """Returns the top `width` hypotheses, best first. `options` are passed to `explore`.

    Each step keeps the `width` most probable extensions of the live hypotheses. An extension that
    ends in EOS is finished, and occupies its slot for that step. Width 1 is therefore greedy
    search, and `length_penalty` affects only the final ranking.
    """
    trellis = explore(
        step, state, width=width, eos=eos, count=width, length_penalties=[length_penalty], **options
    )
    return rank(trellis, count=width, eos=eos, length_penalty=length_penalty)


def greedy(step: Step, state: State, **options: Any) -> Hypotheses:
    """Greedy search: `beam_search` with `width=1`."""
    return beam_search(step, state, width=1, **options)


@jit_strategy("width", "max_length", "count", "compactions")
def explore(
    step: Step,
    state: State,
    *,
    width: int,
    max_length: int,
    bos: ArrayLike,
    eos: ArrayLike,
    count: int = 1,
    length_penalties: Sequence[LengthPenalty] = (),
    state_penalty: StatePenalty | None = None,
    constraint: Constraint | None = None,
    rule: Rule = likeliest,
    layout: Layout = DEFAULT_LAYOUT,
    compactions: int = 0,
) -> Trellis:
    """Runs beam search and returns its trellis, which `rank` decodes for each length penalty.

    An input stops early once its top `count` hypotheses cannot change under any of
    `length_penalties`. With no `length_penalties`, it runs while any hypothesis is live.

    With `compactions`, finished inputs are removed from the batch up to that many times. Every leaf
    of `state` must then be `[batch, ...]`, and no callback may capture a per-input array.
    """

    def extend_beam(beam: _BeamState) -> _BeamState:
        position = beam.position
        logits, model_state = step(beam.model_state, beam.last_tokens, position)
        log_probs = jax.nn.log_softmax(logits.astype(jnp.float32))
        log_probs = apply_constraint(log_probs, constraint, beam.prefixes, position)
        extensions = rule(log_probs, beam.live_log_probs, eos)
        costs = gather_beams(state_penalty(model_state), extensions.parents) if state_penalty else 0
        trellis = beam.trellis.record_step(position, extensions, costs)

        tokens, parents = extensions.tokens[:, :width], extensions.parents[:, :width]
        live_log_probs = get_live_log_probs(trellis, position, width, eos, count, length_penalties)
        prefixes = gather_beams(beam.prefixes, parents).at[..., position].set(tokens)
        model_state = layout.reorder(model_state, parents)
        return _BeamState(position + 1, model_state, tokens, prefixes, live_log_probs, trellis)

    def is_active(beam: _BeamState) -> Bool[Array, " batch"]:
        return (beam.position < max_length) & (beam.live_log_probs > -jnp.inf).any(axis=-1)

    batch_size = get_batch_size(state)
    # Only slot 0 starts live. Otherwise the first step would select `width` copies of one token.
    initial_log_probs = jnp.full((batch_size, width), -jnp.inf, jnp.float32).at[:, 0].set(0)
    initial_beam = _BeamState(
        position=jnp.int32(0),
        model_state=layout.tile(state, width),
        last_tokens=jnp.full((batch_size, width), bos, jnp.int32),
        prefixes=jnp.full((batch_size, width, max_length), eos, jnp.int32),
        live_log_probs=initial_log_probs,
        trellis=Trellis.create_empty(
            batch_size, max_length, count_extensions(rule, initial_log_probs, eos)
        ),
    )
    return loop_while_active(is_active, extend_beam, initial_beam, compactions).trellis


def get_live_log_probs(
    trellis: Trellis,
    position: Position,
    width: int,
    eos: ArrayLike,
    count: ArrayLike,
    length_penalties: Sequence[LengthPenalty],
) -> Float[Array, "batch width"]:
    """Returns the log-probabilities of the extensions at `position`, with `-inf` for those that
    end in EOS and for inputs that stop early."""
    tokens = trellis.tokens[:, position, :width]
    log_probs = trellis.log_probs[:, position, :width]
    live_log_probs = jnp.where(tokens == eos, -jnp.inf, log_probs)
    if not length_penalties:
        return live_log_probs

    def can_stop_under(penalty: LengthPenalty) -> Bool[Array, " batch"]:
        """Whether `count` finished hypotheses reach the upper bound of every live one."""
        # A live prefix has `position + 1` tokens, and needs at least EOS after them.
        upper_bound = compute_score_upper_bound(
            penalty, live_log_probs.max(axis=-1), position + 2, trellis.tokens.shape[1]
        )
        reaches_bound = trellis.compute_finished_scores(eos, penalty) >= upper_bound[:, None, None]
        return reaches_bound.sum(axis=(1, 2)) >= count

    can_stop = jnp.stack([can_stop_under(penalty) for penalty in length_penalties]).all(axis=0)
    return jnp.where(can_stop[:, None], -jnp.inf, live_log_probs)
