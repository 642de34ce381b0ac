"""Beam search at several widths in one loop, sharing model steps between the beams.

Nearly all prefixes of a narrow beam are also in a wider one. So the model expands each distinct
prefix once, in a shared slot, and each beam selects from the slots of its prefixes exactly as it
would alone. The beams are padded to the widest and stacked on a `beams` axis, so the kernel count
does not grow with the number of widths.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from decoding.beam import get_live_log_probs
from decoding.compilation import jit_strategy
from decoding.constraints import apply_constraint
from decoding.length import compute_score_upper_bound
from decoding.rules import (
    Rule,
    count_extensions,
    is_default_rule,
    likeliest,
    supports_exact_pruning,
)
from decoding.top_k import select_top_extensions
from decoding.trellis import Trellis
from decoding.types import (
    DEFAULT_LAYOUT,
    Constraint,
    Extensions,
    Layout,
    LengthPenalty,
    Logits,
    Position,
    Prefixes,
    State,
    StatePenalty,
    Step,
    gather_beams,
    get_batch_size,
)


class _LoopState(NamedTuple):
    position: Position
    model_state: State
    """Not yet reordered by `parents`; the next step does that."""
    parents: Int[Array, "batch slots"]
    last_tokens: Int[Array, "batch slots"]
    prefixes: Prefixes
    beam_slots: Int[Array, "batch beams width"]
    """The shared slot that holds each hypothesis's prefix."""
    live_log_probs: Float[Array, "batch beams width"]
    trellis: Trellis
    """Its leaves are `[batch, beams, length, width]`."""
    is_complete: Bool[Array, "batch beams"]
    """Whether every live hypothesis of the beam has been assigned a slot so far."""


@jit_strategy("widths", "slots", "max_length", "count", "prune", "narrow_slots")
def explore_widths(
    step: Step, state: State, *, widths: tuple[int, ...], rule: Rule = likeliest, **options: Any
) -> list[tuple[Trellis, Bool[Array, " batch"]]]:
    """Returns `(trellis, is_complete)` per width. Where `is_complete` is true, the trellis equals
    that of `explore`. `options` are passed to `explore_stacked_widths`."""
    trellis, is_complete = explore_stacked_widths(step, state, widths=widths, rule=rule, **options)

    def unpad_trellis(beam: int, width: int) -> Trellis:
        extra_slot_count = _count_trellis_slots(rule, width) - width
        columns = np.r_[:width, widths[-1] : widths[-1] + extra_slot_count]
        return jax.tree.map(lambda leaf: leaf[:, beam][..., columns], trellis)

    return [(unpad_trellis(beam, width), is_complete[:, beam]) for beam, width in enumerate(widths)]


@jit_strategy("widths", "slots", "max_length", "count", "prune", "narrow_slots")
def explore_stacked_widths(
    step: Step,
    state: State,
    *,
    widths: tuple[int, ...],
    slots: int,
    max_length: int,
    bos: ArrayLike,
    eos: ArrayLike,
    count: int = 1,
    length_penalties: Sequence[LengthPenalty] = (),
    state_penalty: StatePenalty | None = None,
    constraint: Constraint | None = None,
    rule: Rule = likeliest,
    layout: Layout = DEFAULT_LAYOUT,
    prune: bool = False,
    narrow_slots: int | None = None,
) -> tuple[Trellis, Bool[Array, "batch beams"]]:
    """Returns all trellises, as `[batch, beams, length, width]` padded with empty slots, and
    whether each is complete.

    `widths` must be ascending and at most `slots`. Slots are assigned to the widest beam first. A
    narrower beam that runs out of slots is incomplete, and must be searched again.

    `prune` stops extending hypotheses that cannot beat their beam's best finished one under any of
    `length_penalties`, which leaves that best hypothesis unchanged. With `narrow_slots`, the model
    steps only that many slots whenever they hold every live prefix of the batch. That compiles the
    step twice, and `layout.reorder` must accept any number of parents up to `slots`.
    """
    if prune and not (count == 1 and length_penalties and supports_exact_pruning(rule)):
        raise ValueError("prune=True requires count=1, length_penalties and the default rule.")
    batch_size, max_width = get_batch_size(state), widths[-1]

    def get_beam_log_probs(trellis: Trellis, position: Position, count: ArrayLike) -> Array:
        log_probs = get_live_log_probs(trellis, position, max_width, eos, count, length_penalties)
        if prune:
            return _prune_by_upper_bound(log_probs, trellis, position, eos, length_penalties)
        return log_probs

    def extend_beams(slot_count: int, loop: _LoopState) -> _LoopState:
        position = loop.position
        state = layout.reorder(loop.model_state, loop.parents[:, :slot_count])
        logits, state = step(state, loop.last_tokens[:, :slot_count], position)
        log_probs = jax.nn.log_softmax(logits.astype(jnp.float32))
        log_probs = apply_constraint(log_probs, constraint, loop.prefixes[:, :slot_count], position)
        extensions = _select_extensions(
            rule, log_probs, loop.beam_slots, loop.live_log_probs, widths, eos
        )

        parent_slots = jnp.take_along_axis(loop.beam_slots, extensions.parents, -1, mode="clip")
        costs = state_penalty(state) if state_penalty else jnp.zeros((batch_size, slot_count))
        costs = jax.vmap(lambda row, indices: row[indices])(costs, parent_slots)
        record_beams = jax.vmap(Trellis.record_step, in_axes=(1, None, 1, 1), out_axes=1)
        trellis = record_beams(loop.trellis, position, extensions, costs)
        live_log_probs = jax.vmap(get_beam_log_probs, in_axes=(1, None, 0), out_axes=1)(
            trellis, position, np.minimum(count, widths)
        )

        parent_slots, tokens = parent_slots[..., :max_width], extensions.tokens[..., :max_width]
        is_live = live_log_probs > -jnp.inf
        beam_slots, parents, tokens = _assign_slots(parent_slots, tokens, is_live, widths, slots)
        is_complete = loop.is_complete & (beam_slots < slots).all(axis=-1)
        return _LoopState(
            position=position + 1,
            model_state=state,
            parents=parents,
            last_tokens=tokens,
            prefixes=gather_beams(loop.prefixes, parents).at[..., position].set(tokens),
            beam_slots=jnp.minimum(beam_slots, slots - 1),
            live_log_probs=jnp.where(is_complete[..., None], live_log_probs, -jnp.inf),
            trellis=trellis,
            is_complete=is_complete,
        )

    def is_active(loop: _LoopState) -> Array:
        return (loop.position < max_length) & (loop.live_log_probs > -jnp.inf).any()

    def resize_state(loop: _LoopState, slot_count: int) -> _LoopState:
        state = layout.reorder(loop.model_state, loop.parents[:, :slot_count])
        return loop._replace(model_state=state, parents=identity_parents)

    def extend_while(condition: Callable, slot_count: int, loop: _LoopState) -> _LoopState:
        loop = jax.lax.while_loop(
            lambda loop: is_active(loop) & condition(loop),
            functools.partial(extend_beams, slot_count),
            resize_state(loop, slot_count),
        )
        return resize_state(loop, slots)

    def alternate_slot_counts(narrow_slots: int, loop: _LoopState) -> _LoopState:
        def fits_narrow_slots(loop: _LoopState) -> Array:
            return loop.beam_slots.max() < narrow_slots

        loop = extend_while(fits_narrow_slots, narrow_slots, loop)
        return extend_while(lambda loop: ~fits_narrow_slots(loop), slots, loop)

    identity_parents = jnp.broadcast_to(jnp.arange(slots), (batch_size, slots))
    beams_shape = (batch_size, len(widths), max_width)
    trellis_width = _count_trellis_slots(rule, max_width)
    trellis = Trellis.create_empty(batch_size * len(widths), max_length, trellis_width)
    loop = _LoopState(
        position=jnp.int32(0),
        model_state=layout.tile(state, slots),
        parents=identity_parents,
        last_tokens=jnp.full((batch_size, slots), bos, jnp.int32),
        prefixes=jnp.full((batch_size, slots, max_length), eos, jnp.int32),
        beam_slots=jnp.zeros(beams_shape, jnp.int32),
        live_log_probs=jnp.full(beams_shape, -jnp.inf, jnp.float32).at[..., 0].set(0),
        trellis=jax.tree.map(lambda leaf: leaf.reshape(*beams_shape[:2], *leaf.shape[1:]), trellis),
        is_complete=jnp.ones(beams_shape[:2], bool),
    )
    if narrow_slots:
        body = functools.partial(alternate_slot_counts, narrow_slots)
    else:
        body = functools.partial(extend_beams, slots)
    loop = jax.lax.while_loop(is_active, body, loop)
    return loop.trellis, loop.is_complete


def _count_trellis_slots(rule: Rule, width: int) -> int:
    return count_extensions(rule, jnp.zeros((1, width)), eos=0)


def _select_extensions(
    rule: Rule,
    log_probs: Logits,
    beam_slots: Int[Array, "batch beams width"],
    live_log_probs: Float[Array, "batch beams width"],
    widths: Sequence[int],
    eos: ArrayLike,
) -> Extensions:
    """Applies `rule` to each beam. The first `width` extensions and any extra finished ones are
    padded separately to the widest beam's sizes."""
    max_width = widths[-1]
    if is_default_rule(rule):  # its output is sorted, so each beam keeps the first `width`
        select_all = jax.vmap(select_top_extensions, in_axes=(None, 1, 1), out_axes=1)
        extensions = select_all(log_probs, live_log_probs, beam_slots)
        return extensions.mask_slots(jnp.arange(max_width) >= np.array(widths)[:, None])

    def select_for_beam(beam: int, width: int) -> Extensions:
        beam_log_probs = gather_beams(log_probs, beam_slots[:, beam, :width])
        extensions = rule(beam_log_probs, live_log_probs[:, beam, :width], eos)
        columns = np.r_[:width, max_width : max_width + extensions.tokens.shape[1] - width]
        zeros = jnp.zeros((len(log_probs), _count_trellis_slots(rule, max_width)), jnp.int32)
        empty = Extensions(zeros, zeros, zeros - jnp.inf)
        return jax.tree.map(lambda pad, field: pad.at[:, columns].set(field), empty, extensions)

    extensions_by_beam = [select_for_beam(beam, width) for beam, width in enumerate(widths)]
    return jax.tree.map(lambda *fields: jnp.stack(fields, axis=1), *extensions_by_beam)


def _prune_by_upper_bound(
    live_log_probs: Float[Array, "batch width"],
    trellis: Trellis,
    position: Position,
    eos: ArrayLike,
    length_penalties: Sequence[LengthPenalty],
) -> Float[Array, "batch width"]:
    """Masks hypotheses whose score upper bound does not exceed the best finished score.

    Their extensions are less probable than those of any hypothesis that could still win, so the
    beam keeps the same possible winners without them (Meister, Vieira & Cotterell, 2020).
    """
    max_length = trellis.tokens.shape[1]

    def can_win_under(penalty: LengthPenalty) -> Bool[Array, "batch width"]:
        incumbent_score = trellis.compute_finished_scores(eos, penalty).max(axis=(1, 2))
        upper_bound = compute_score_upper_bound(penalty, live_log_probs, position + 2, max_length)
        # With no finished hypothesis, one that is truncated at `max_length` is the result.
        return (upper_bound > incumbent_score[:, None]) | (incumbent_score[:, None] == -jnp.inf)

    can_win = jnp.stack([can_win_under(penalty) for penalty in length_penalties]).any(axis=0)
    return jnp.where(can_win, live_log_probs, -jnp.inf)


def _assign_slots(
    parents: Int[Array, "batch beams width"],
    tokens: Int[Array, "batch beams width"],
    is_live: Bool[Array, "batch beams width"],
    widths: Sequence[int],
    slot_count: int,
) -> tuple[Int[Array, "batch beams width"], Int[Array, "batch slots"], Int[Array, "batch slots"]]:
    """Deduplicates the live extensions of all beams into shared slots.

    Returns each extension's slot, which is at least `slot_count` on overflow, and each slot's
    parent and token.
    """
    # Flatten the extensions without their padding, widest beam first.
    beams, columns = np.nonzero(np.arange(widths[-1]) < np.array(widths)[::-1, None])
    beams = len(widths) - 1 - beams
    flat_indices = np.zeros(is_live.shape[1:], np.int32)
    flat_indices[beams, columns] = np.arange(len(beams))
    parents, tokens, is_used = (array[:, beams, columns] for array in (parents, tokens, is_live))

    is_equal = (parents[..., None] == parents[:, None]) & (tokens[..., None] == tokens[:, None])
    first_occurrence = (is_equal & is_used[:, None]).argmax(axis=-1)
    is_first = is_used & (first_occurrence == jnp.arange(len(beams)))
    slots = gather_beams(is_first.cumsum(axis=-1) - 1, first_occurrence)
    fills_slot = is_first[:, None] & (slots[:, None] == jnp.arange(slot_count)[:, None])
    slot_sources = fills_slot.argmax(axis=-1)
    beam_slots = jnp.where(is_live, slots[:, flat_indices], 0)
    return beam_slots, gather_beams(parents, slot_sources), gather_beams(tokens, slot_sources)
