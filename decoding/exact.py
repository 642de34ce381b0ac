"""Exact search by iterative beam widening, with a certificate of optimality.

Every extension that a beam prunes is at most as probable as the last one that it keeps. If, at
every step, the score upper bound of that last extension does not exceed the best finished score,
no pruned prefix could have won. The search widens the beam until this holds.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from decoding.beam import explore
from decoding.compilation import jit_strategy
from decoding.length import NO_PENALTY, compute_score_upper_bound
from decoding.trellis import Trellis, rank
from decoding.types import Hypotheses, LengthPenalty, State, Step

INITIAL_WIDTH = 16
WIDTH_GROWTH_FACTOR = 4


def best_dropped(trellis: Trellis, length_penalty: LengthPenalty) -> Float[Array, " batch"]:
    """Returns an upper bound on the score of any sequence that the beam pruned.

    It holds for the default rule. If the best finished hypothesis scores above the bound, every
    wider beam returns that same hypothesis.
    """
    last_slot_log_probs, lengths = trellis.log_probs[..., -1], trellis.lengths[:, 0]
    bounds = compute_score_upper_bound(length_penalty, last_slot_log_probs, lengths, len(lengths))
    return bounds.max(axis=1)


@jit_strategy("budget", "max_length")
def exact_search(
    step: Step,
    state: State,
    *,
    budget: int,
    max_length: int,
    eos: ArrayLike,
    length_penalty: LengthPenalty = NO_PENALTY,
    **options: Any,
) -> Hypotheses:
    """Returns one hypothesis per input. If it is `certified`, no finished sequence scores higher.

    `budget` is the maximum beam width. If it is too small for a proof, the result is the best
    hypothesis of all the widths tried. The entire batch widens until every input is certified, so
    small batches are more efficient.
    """
    if "rule" in options:
        raise ValueError("exact_search does not accept rule: its bound requires the default rule.")
    explore_beam = functools.partial(explore, step, state, max_length=max_length, eos=eos)

    def search_at_width(width: int, previous: Hypotheses | None) -> Hypotheses:
        trellis = explore_beam(width=width, length_penalties=[length_penalty], **options)
        best = rank(trellis, count=1, eos=eos, length_penalty=length_penalty)
        if previous is not None:
            best = _select_better(previous, best)
        pruned_bound = best_dropped(trellis, length_penalty)[:, None]
        best = best._replace(certified=best.finished & (best.scores >= pruned_bound))
        if previous is None:
            return best
        # Certified inputs keep their result, so it does not depend on the rest of the batch.
        was_certified = previous.certified[:, 0]
        return jax.tree.map(
            lambda old, new: jnp.where(was_certified, old.T, new.T).T, previous, best
        )

    width = min(INITIAL_WIDTH, budget)
    best = search_at_width(width, None)
    while width < budget:
        width = min(width * WIDTH_GROWTH_FACTOR, budget)
        search_wider = functools.partial(search_at_width, width)
        best = jax.lax.cond(best.certified.all(), lambda previous: previous, search_wider, best)
    return best


def _select_better(first: Hypotheses, second: Hypotheses) -> Hypotheses:
    """Returns the better of two width-1 results per input, with their expansions summed."""
    merged = jax.tree.map(lambda *fields: jnp.concatenate(fields, axis=1), first, second)
    merged = merged.sort_by_score()
    merged = merged._replace(expansions=merged.expansions.sum(axis=1, keepdims=True))
    return jax.tree.map(lambda field: field[:, :1], merged)
