"""The types that all decoding strategies take and return.

Axes: `batch` (inputs), `width` (hypotheses per input), `length` (positions), `vocab` (tokens).
A slot is one index on the `width` axis.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, NotRequired, TypedDict

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

State = Any
"""The model's decoding state: any pytree, such as a KV cache. The first leaf of the initial state
must have the shape `[batch, ...]`."""

Tokens = Int[Array, "batch width"]
Prefixes = Int[Array, "batch width length"]
Position = Int[Array, ""]
Logits = Float[Array, "batch width vocab"]

Step = Callable[[State, Tokens, Position], tuple[Logits, State]]
"""`(state, last_tokens, position) -> (next_token_logits, state)`. Position 0 receives BOS."""

LengthPenalty = Callable[[Float[Array, "..."], Int[Array, "..."]], Float[Array, "..."]]
"""`(log_probs, lengths) -> scores`. It must be non-decreasing in `log_probs`."""

StatePenalty = Callable[[State], Float[Array, "batch width"]]
"""`state -> costs`. The cost is subtracted from the score of a hypothesis that ends at this step,
and must be non-negative."""

Constraint = Callable[
    [Prefixes, Position, Int[Array, " vocab"]], Bool[Array, "#batch #width vocab"]
]
"""`(prefixes, position, token_ids) -> allowed_mask`. `position` is the length of the prefixes, and
`token_ids` is `arange(vocab)`."""


class Hypotheses(NamedTuple):
    """The n-best list of a search. An empty slot has length 0 and score `-inf`."""

    tokens: Prefixes
    """Excludes BOS, includes EOS, and is padded with EOS."""
    lengths: Int[Array, "batch width"]
    """Includes EOS and excludes BOS."""
    log_probs: Float[Array, "batch width"]
    """The sequence log-probability under the model, not renormalised after constraints."""
    scores: Float[Array, "batch width"]
    """The ranking score: `log_probs` after the length penalty and the state penalty."""
    finished: Bool[Array, "batch width"]
    """Whether the hypothesis ends in EOS."""
    certified: Bool[Array, "batch width"]
    """Whether exact search proved that no finished sequence scores higher."""
    expansions: Int[Array, "batch width"]
    """The total number of prefixes that the search expanded for this input."""

    def sort_by_score(self) -> "Hypotheses":
        """Sorts by descending score, with finished hypotheses before unfinished ones."""
        order = jnp.lexsort((-self.scores, ~self.finished))
        return jax.tree.map(lambda field: gather_beams(field, order), self)


class Extensions(NamedTuple):
    """The (parent, token) pairs that one beam search step selects."""

    tokens: Tokens
    parents: Int[Array, "batch width"]
    """Backpointers: the slot of the prefix that each token extends."""
    log_probs: Float[Array, "batch width"]
    """The cumulative log-probability of the extended prefix; `-inf` marks an empty slot."""

    def mask_slots(self, is_dropped: Bool[Array, "batch width"]) -> "Extensions":
        """Marks the slots where `is_dropped` is true as empty."""
        return self._replace(log_probs=jnp.where(is_dropped, -jnp.inf, self.log_probs))


def gather_beams(values: Array, indices: Int[Array, "batch width"]) -> Array:
    """Gathers along axis 1: `result[b, w, ...] = values[b, indices[b, w], ...]`."""
    return values[jnp.arange(len(indices))[:, None], indices]


def _tile_leaves(state: State, width: int) -> State:
    return jax.tree.map(lambda leaf: jnp.repeat(leaf[:, None], width, axis=1), state)


def _reorder_leaves(state: State, parents: Int[Array, "batch width"]) -> State:
    return jax.tree.map(lambda leaf: gather_beams(leaf, parents), state)


class Layout(NamedTuple):
    """How a model state stores its hypotheses. The default copies every leaf per hypothesis."""

    tile: Callable[[State, int], State] = _tile_leaves
    """`(initial_state, width) -> state` with `width` hypotheses per input."""
    reorder: Callable[[State, Int[Array, "batch width"]], State] = _reorder_leaves
    """`(state, parents) -> state` in which hypothesis `w` continues hypothesis `parents[b, w]`."""


DEFAULT_LAYOUT = Layout()


class SearchSpace(TypedDict):
    """The arguments common to all strategies: `beam_search(**space, width=5)`."""

    step: Step
    state: State
    max_length: int
    bos: int
    eos: int
    layout: NotRequired[Layout]
    constraint: NotRequired[Constraint | None]


def get_batch_size(state: State) -> int:
    """Returns the size of axis 0 of the first leaf of `state`."""
    leaves = jax.tree.leaves(state)
    if not leaves or not jnp.ndim(leaves[0]):
        raise ValueError(
            "Cannot infer the batch size: the first leaf of state must have shape [batch, ...]."
        )
    return len(leaves[0])
