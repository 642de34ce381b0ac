"""The beam search trellis, and backtracking from it to an n-best list."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from decoding.compilation import jit_strategy
from decoding.length import NO_PENALTY
from decoding.top_k import select_top_k
from decoding.types import Extensions, Hypotheses, LengthPenalty, gather_beams


class Trellis(NamedTuple):
    """The extensions selected at each position. A length penalty affects only where it stops."""

    tokens: Int[Array, "batch length width"]
    parents: Int[Array, "batch length width"]
    """Backpointers: the slot at the previous position that each token extends."""
    log_probs: Float[Array, "batch length width"]
    """Cumulative log-probabilities; `-inf` in empty slots and after the search has stopped."""
    costs: Float[Array, "batch length width"]
    """The state penalty, or 0 if there is none."""

    @classmethod
    def create_empty(cls, batch_size: int, max_length: int, width: int) -> "Trellis":
        zeros = jnp.zeros((batch_size, max_length, width), jnp.float32)
        return cls(zeros.astype(jnp.int32), zeros.astype(jnp.int32), zeros - jnp.inf, zeros)

    def record_step(self, position: Array, extensions: Extensions, costs: ArrayLike) -> "Trellis":
        updates = zip(self, (*extensions, costs), strict=True)
        return Trellis(*(field.at[:, position].set(values) for field, values in updates))

    @property
    def lengths(self) -> Int[Array, "length 1"]:
        """The prefix length at each position."""
        return jnp.arange(1, self.tokens.shape[1] + 1)[:, None]

    def compute_scores(self, length_penalty: LengthPenalty) -> Float[Array, "batch length width"]:
        return length_penalty(self.log_probs, self.lengths) - self.costs

    def compute_finished_scores(
        self, eos: ArrayLike, length_penalty: LengthPenalty
    ) -> Float[Array, "batch length width"]:
        """Returns the scores of the nodes that hold EOS, and `-inf` for all other nodes."""
        return jnp.where(self.tokens == eos, self.compute_scores(length_penalty), -jnp.inf)


@jit_strategy("count")
def rank(
    trellis: Trellis, *, count: int, eos: ArrayLike, length_penalty: LengthPenalty = NO_PENALTY
) -> Hypotheses:
    """Returns the top `count` finished hypotheses. If there are fewer, the best hypotheses that
    were truncated at the maximum length follow them."""
    batch_size, max_length, width = trellis.tokens.shape
    # A node is the flat index `position * width + slot`.
    finished_scores = trellis.compute_finished_scores(eos, length_penalty).reshape(batch_size, -1)
    scores, nodes = select_top_k(finished_scores, count)
    finished = scores > -jnp.inf

    ends_in_eos = trellis.tokens[:, -1] == eos
    last_scores = jnp.where(ends_in_eos, -jnp.inf, trellis.compute_scores(length_penalty)[:, -1])
    truncated_scores, truncated_slots = select_top_k(last_scores, count)
    truncated_ranks = jnp.arange(count) - finished.sum(axis=-1, keepdims=True)
    scores = jnp.where(finished, scores, gather_beams(truncated_scores, truncated_ranks))
    truncated_nodes = (max_length - 1) * width + gather_beams(truncated_slots, truncated_ranks)
    nodes = jnp.where(finished, nodes, truncated_nodes)

    is_filled = scores > -jnp.inf
    lengths = jnp.where(is_filled, nodes // width + 1, 0)
    # An unfinished node was expanded if the search ran another step.
    node_mask = trellis.log_probs > -jnp.inf
    is_unfinished = node_mask & (trellis.tokens != eos)
    is_expanded = is_unfinished & jnp.roll(node_mask.any(-1, keepdims=True), -1, axis=1)
    tokens = _backtrack_tokens(trellis, lengths, nodes % width, eos)
    node_log_probs = gather_beams(trellis.log_probs.reshape(batch_size, -1), nodes)
    return Hypotheses(
        tokens=tokens,
        lengths=lengths,
        log_probs=jnp.where(is_filled, node_log_probs, -jnp.inf),
        scores=scores,
        finished=finished,
        certified=jnp.zeros_like(finished),
        # The 1 counts the empty prefix.
        expansions=jnp.full_like(lengths, 1 + is_expanded[:, :-1].sum(axis=(1, 2))[:, None]),
    )


def _backtrack_tokens(trellis: Trellis, lengths: Array, last_slots: Array, eos: ArrayLike) -> Array:
    def follow_backpointers(slots: Array, position: Array) -> tuple[Array, Array]:
        token_mask = position < lengths
        tokens = jnp.where(token_mask, gather_beams(trellis.tokens[:, position], slots), eos)
        return jnp.where(
            token_mask, gather_beams(trellis.parents[:, position], slots), slots
        ), tokens

    positions = jnp.arange(trellis.tokens.shape[1])
    _, tokens = jax.lax.scan(follow_backpointers, last_slots, positions, reverse=True)
    return tokens.transpose(1, 2, 0)
