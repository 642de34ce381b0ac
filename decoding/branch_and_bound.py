"""Exact search by breadth-first branch and bound.

Only prefixes whose score upper bound reaches the incumbent's score are expanded. That frontier is
small at both ends of a sentence and holds thousands of prefixes in the middle, whereas a beam costs
its full width at every step. So the loop runs on the host, for one input, and pads each step's
frontier to one of a few compiled sizes.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from decoding.compilation import jit_strategy, wrap_callables
from decoding.constraints import apply_constraint
from decoding.length import NO_PENALTY, compute_score_upper_bound
from decoding.types import (
    DEFAULT_LAYOUT,
    Constraint,
    Hypotheses,
    Layout,
    LengthPenalty,
    State,
    StatePenalty,
    Step,
    get_batch_size,
)

BISECTION_STEPS = 48


class _SearchProblem(NamedTuple):
    step: Step
    layout: Layout
    constraint: Constraint | None
    length_penalty: LengthPenalty
    state_penalty: StatePenalty | None
    bos: ArrayLike
    eos: ArrayLike


class _Frontier(NamedTuple):
    """The unpruned prefixes of one length."""

    parents: Int[np.ndarray, " width"]
    prefixes: Int[np.ndarray, "width length"]
    log_probs: Float[np.ndarray, " width"]

    def pad_to_bucket(self, max_size: int) -> "_Frontier":
        """Pads with empty rows to a power of two, at least 16. Above 256 rows, where padding costs
        more than a compilation, 1.5 times a power of two is also a bucket size."""
        size = len(self.parents)
        granularity = 2 ** max(4, (size - 1).bit_length() - 2 * (size > 256))
        rows = np.arange(min(size + -size % granularity, max_size))
        padded = _Frontier(*(field[rows % size] for field in self))
        return padded._replace(log_probs=np.where(rows < size, padded.log_probs, -np.inf))


def prove(
    step: Step,
    state: State,
    incumbent: Hypotheses,
    *,
    budget: int,
    max_length: int,
    bos: ArrayLike,
    eos: ArrayLike,
    length_penalty: LengthPenalty = NO_PENALTY,
    state_penalty: StatePenalty | None = None,
    constraint: Constraint | None = None,
    layout: Layout = DEFAULT_LAYOUT,
    compiler_options: Mapping[str, Any] | None = None,
) -> Hypotheses:
    """Exact search for a batch of one input. `incumbent` is the result of a cheaper search.

    Returns one hypothesis, as `exact_search` does. A frontier of more than `budget` prefixes is cut
    to the most probable ones, and the result may then not be `certified`.

    It cannot run under `jit`. `layout.reorder` must accept any number of parents up to the tiled
    width. `compiler_options` are passed to `jax.jit` for the model step.
    """
    if (batch_size := get_batch_size(state)) != 1:
        raise ValueError(f"prove requires a batch size of 1, got {batch_size}.")
    problem = wrap_callables(
        _SearchProblem(step, layout, constraint, length_penalty, state_penalty, bos, eos)
    )
    best = jax.tree.map(lambda field: np.array(field)[:, :1], incumbent)  # a mutable copy
    state = _tile_state(problem, state, width=budget)
    empty_prefix = np.full((1, max_length), eos, np.int32)
    frontier = _Frontier(np.zeros(1, np.int32), empty_prefix, np.zeros(1, np.float32))
    # At each position, the highest log-probability that was cut for exceeding the budget.
    overflow_log_probs = np.full(max_length, -np.inf, np.float32)
    expand_frontier = _jit_expand_frontier(**compiler_options or {})

    for position in range(max_length):
        best.expansions[:] += len(frontier.parents)
        incumbent_score = np.where(best.finished, best.scores, -np.inf).item()
        state, *outputs = expand_frontier(
            problem, state, frontier.pad_to_bucket(budget), position, incumbent_score, budget
        )
        log_probs, eos_scores, prune_threshold = map(np.asarray, outputs)
        if eos_scores.max() > incumbent_score:
            row = eos_scores.argmax()
            best.tokens[:] = frontier.prefixes[row]
            best.lengths[:] = position + 1
            best.log_probs[:] = log_probs[row, eos]
            best.scores[:] = eos_scores[row]
            best.finished[:] = True

        can_win = log_probs > prune_threshold
        can_win[:, eos] = False
        flat_indices = np.flatnonzero(can_win)
        if len(flat_indices) > budget:
            flat_indices = flat_indices[np.argpartition(-log_probs.flat[flat_indices], budget)]
            overflow_log_probs[position] = log_probs.flat[flat_indices[budget]]
            flat_indices = np.sort(flat_indices[:budget])
        if not len(flat_indices):
            break
        parents, tokens = divmod(flat_indices.astype(np.int32), log_probs.shape[1])
        frontier = _Frontier(parents, frontier.prefixes[parents], log_probs.flat[flat_indices])
        frontier.prefixes[:, position] = tokens

    overflow_bound = np.asarray(_compute_overflow_bound(problem, overflow_log_probs))
    return best._replace(certified=best.finished & (best.scores >= overflow_bound))


@jit_strategy("width")
def _tile_state(problem: _SearchProblem, state: State, *, width: int) -> State:
    return problem.layout.tile(state, width)


@functools.cache
def _jit_expand_frontier(**compiler_options: Any) -> Callable:
    return jax.jit(
        _expand_frontier,
        static_argnames="budget",
        donate_argnames="state",
        compiler_options=compiler_options,
    )


def _expand_frontier(
    problem: _SearchProblem,
    state: State,
    frontier: _Frontier,
    position: Array,
    incumbent_score: Array,
    budget: int,
) -> tuple[State, Float[Array, "width vocab"], Float[Array, " width"], Float[Array, ""]]:
    """Runs one model step on `frontier`.

    Returns the model state, the cumulative log-probability of every extension, the score of every
    prefix followed by EOS, and the log-probability at or below which an extension is pruned.
    """
    parents, prefixes, prefix_log_probs = (jnp.asarray(field)[None] for field in frontier)
    last_tokens = jnp.where(position > 0, prefixes[..., position - 1], problem.bos)
    logits, state = problem.step(problem.layout.reorder(state, parents), last_tokens, position)
    token_log_probs = jax.nn.log_softmax(logits.astype(jnp.float32))
    token_log_probs = apply_constraint(token_log_probs, problem.constraint, prefixes, position)
    log_probs = prefix_log_probs[..., None] + token_log_probs

    costs = problem.state_penalty(state) if problem.state_penalty else 0
    eos_scores = problem.length_penalty(log_probs[..., problem.eos], position + 1) - costs
    eos_scores = jnp.where(log_probs[..., problem.eos] > -jnp.inf, eos_scores, -jnp.inf)
    best_score = jnp.maximum(incumbent_score, eos_scores.max())
    prune_threshold = _find_prune_threshold(problem, best_score, position + 2, prefixes.shape[-1])
    # The state returns to width `budget`, so each bucket size compiles once, whatever preceded it.
    state = problem.layout.reorder(state, jnp.arange(budget)[None] % parents.size)
    return state, log_probs[0], eos_scores[0], prune_threshold


def _find_prune_threshold(
    problem: _SearchProblem, score: Array, min_length: Array, max_length: int
) -> Array:
    """Bisects for the highest log-probability whose score upper bound is below `score`."""

    def bisect_interval(_: Array, interval: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = interval
        # While `low` is -inf, this searches downwards exponentially.
        middle = jnp.maximum(low, 2 * high - 1) / 2 + high / 2
        bound = compute_score_upper_bound(problem.length_penalty, middle, min_length, max_length)
        is_below = bound < score
        return jnp.where(is_below, middle, low), jnp.where(is_below, high, middle)

    return jax.lax.fori_loop(0, BISECTION_STEPS, bisect_interval, (-jnp.inf, 0.0))[0]


@jax.jit
def _compute_overflow_bound(problem: _SearchProblem, log_probs: Float[Array, " length"]) -> Array:
    """Returns an upper bound on the score of any prefix that was cut for exceeding the budget."""
    max_length = len(log_probs)
    min_lengths = jnp.arange(max_length) + 2
    bounds = compute_score_upper_bound(problem.length_penalty, log_probs, min_lengths, max_length)
    return bounds.max()
