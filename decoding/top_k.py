"""Exact top-k over a large vocabulary in two levels: first blocks of tokens, then their tokens.

A flat top-k over `width * vocab` values would cost more than the model's output layer.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from decoding.types import Extensions, Logits, gather_beams

BLOCK_SIZE = 64
MAX_COUNTING_SORT_SIZE = 64


def select_top_extensions(
    log_probs: Logits,
    prefix_log_probs: Float[Array, "batch width"],
    rows: Int[Array, "batch width"] | None = None,
) -> Extensions:
    """Returns the `width` largest of `log_probs + prefix_log_probs`, in descending order.

    They lie in the `width` blocks with the largest maxima, so only those blocks are searched.
    With `rows`, hypothesis `w` reads `log_probs[b, rows[b, w]]` instead of `log_probs[b, w]`.
    """
    batch_size, width = prefix_log_probs.shape
    # Without the barrier, XLA recomputes the padded array for each consumer.
    blocks = jax.lax.optimization_barrier(split_into_blocks(log_probs))
    block_maxima = blocks.max(axis=-1)
    if rows is not None:
        block_maxima = gather_beams(block_maxima, rows)
    block_maxima = _add_prefix_log_probs(block_maxima, prefix_log_probs)
    _, top_blocks = select_top_k(block_maxima.reshape(batch_size, -1), width)
    top_blocks = _sort_distinct(top_blocks)  # breaks ties by the lowest parent, then token
    parents, block_indices = divmod(top_blocks, blocks.shape[2])

    parent_rows = parents if rows is None else gather_beams(rows, parents)
    candidates = blocks[jnp.arange(batch_size)[:, None], parent_rows, block_indices]
    candidates = _add_prefix_log_probs(candidates, gather_beams(prefix_log_probs, parents))
    top_log_probs, top_candidates = select_top_k(candidates.reshape(batch_size, -1), width)
    source_blocks, offsets = divmod(top_candidates, BLOCK_SIZE)
    tokens = gather_beams(block_indices, source_blocks) * BLOCK_SIZE + offsets
    tokens = jnp.minimum(tokens, log_probs.shape[-1] - 1)  # an empty slot may index the padding
    return Extensions(tokens, gather_beams(parents, source_blocks), top_log_probs)


def select_top_k(values: Float[Array, "batch size"], k: int) -> tuple[Array, Array]:
    """`lax.top_k`, with a reduction for `k == 1`, where a GPU would otherwise sort."""
    if k == 1:
        return values.max(axis=-1, keepdims=True), values.argmax(axis=-1, keepdims=True)
    top_values, indices = jax.lax.top_k(values, k)
    return top_values, indices


def split_into_blocks(logits: Logits) -> Float[Array, "batch width blocks block_size"]:
    """Pads the vocabulary axis with `-inf` and reshapes it into blocks of `BLOCK_SIZE`."""
    padding = ((0, 0), (0, 0), (0, -logits.shape[-1] % BLOCK_SIZE))
    padded = jnp.pad(logits, padding, constant_values=-jnp.inf)
    return padded.reshape(*logits.shape[:2], -1, BLOCK_SIZE)


def _sort_distinct(values: Int[Array, "batch size"]) -> Int[Array, "batch size"]:
    """Sorts short rows by counting comparisons, which XLA fuses; `sort` is a separate kernel."""
    if (size := values.shape[1]) > MAX_COUNTING_SORT_SIZE:
        return values.sort()
    ranks = (values[:, None] < values[..., None]).sum(axis=-1)
    return (values[:, None] * (ranks[:, None] == jnp.arange(size)[:, None])).sum(axis=-1)


def _add_prefix_log_probs(log_probs: Array, prefix_log_probs: Array) -> Array:
    """Maps non-finite sums to `-inf`: a model may return NaN logits for an empty slot."""
    sums = log_probs + prefix_log_probs[..., None]
    return jnp.where(jnp.isfinite(sums), sums, -jnp.inf)
