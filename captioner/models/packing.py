"""Sequence packing: captions are concatenated into rows, to minimize padding.

A row holds captions of one image, whose features are then projected once for all of them.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

TokenIds = Sequence[int]

MAX_PACKING_FACTOR = 8
"""A training row is at most this many times as long as the longest caption."""


class PackedCaptions(NamedTuple):
    """Rows of concatenated captions, shifted for teacher forcing."""

    inputs: Int[Array, "batch length"]
    targets: Int[Array, "batch length"]
    positions: Int[Array, "batch length"]
    """Each token's position within its caption."""
    segment_ids: Int[Array, "batch length"]
    """Segment ids: the index, within the row, of each token's caption."""
    token_mask: Bool[Array, "batch length"]
    """False for the padding at the end of a row."""

    def sum_by_caption(self, values: Array, width: int) -> Array:
        """Sums over each caption's tokens: `[batch, length, ...]` to `[batch, width, ...]`."""
        segment_ids = jnp.where(
            self.token_mask, self.segment_ids, width
        )  # out of range, so dropped
        sum_segments = functools.partial(jax.ops.segment_sum, num_segments=width)
        return jax.vmap(sum_segments)(values, segment_ids)


def pack_captions(
    tokens: Int[Array, "batch width length"],
    lengths: Int[Array, "batch width"],
    packed_length: int,
    bos: int,
) -> PackedCaptions:
    """Concatenates each row's captions. A row's `lengths` must sum to at most `packed_length`."""
    rows, columns = jnp.arange(len(tokens))[:, None], jnp.arange(packed_length)
    ends = lengths.cumsum(axis=-1)
    token_mask = columns < ends[:, -1:]
    segment_ids = jnp.where(token_mask, (columns[:, None] >= ends[:, None]).sum(axis=-1), 0)
    starts = ends - lengths
    positions = jnp.where(token_mask, columns - starts[rows, segment_ids], 0)
    inputs = jnp.where(positions > 0, tokens[rows, segment_ids, positions - 1], bos)
    targets = tokens[rows, segment_ids, positions]
    return PackedCaptions(inputs, targets, positions, segment_ids, token_mask)


def make_ancestor_mask(positions: Int[Array, "batch length"]) -> Bool[Array, "batch length length"]:
    """Returns the causal attention mask, as `[batch, query, key]`, of packed rows or prefix trees.

    A token attends to itself, and to the most recent token at each lower position.
    """
    columns = jnp.arange(positions.shape[1])
    is_causal = columns <= columns[:, None]
    has_same_position = positions[:, None] == positions[..., None]
    is_later_duplicate = has_same_position & (columns > columns[:, None])
    next_duplicate_column = jnp.where(is_later_duplicate, columns, len(columns)).min(axis=-1)
    is_most_recent = next_duplicate_column[:, None] > columns[:, None]
    return is_causal & is_most_recent & (positions[:, None] <= positions[..., None])


class TrainingRows(NamedTuple):
    """A training set grouped into rows of one packed length, so that its step compiles once."""

    images: Int[np.ndarray, " rows"]
    """The index of each row's image."""
    tokens: Int[np.ndarray, "rows width length"]
    lengths: Int[np.ndarray, "rows width"]
    packed_length: int
    """The packed length: no row's `lengths` sum to more."""


def make_training_rows(
    captions_by_image: Sequence[Sequence[TokenIds]], image_cost: int
) -> TrainingRows:
    """Groups each image's captions into one or more rows, dropping none.

    The packed length minimizes the estimated cost of an epoch, in which each row's image costs as
    much as `image_cost` tokens.
    """
    max_length = max(len(caption) for captions in captions_by_image for caption in captions)
    token_counts = np.array([sum(map(len, captions)) for captions in captions_by_image])

    def estimate_cost(packed_length: int) -> float:
        row_count = np.ceil(token_counts / packed_length).sum()
        return row_count * (packed_length + image_cost)

    packed_length = min(range(max_length, MAX_PACKING_FACTOR * max_length + 1), key=estimate_cost)
    image_indices, rows = [], []
    for image_index, captions in enumerate(captions_by_image):
        for row in _split_into_rows(captions, packed_length):
            image_indices.append(image_index)
            rows.append(row)

    lengths = np.zeros((len(rows), max(map(len, rows))), np.int32)
    for row_index, row in enumerate(rows):
        lengths[row_index, : len(row)] = [len(caption) for caption in row]
    tokens = np.zeros((*lengths.shape, max_length), np.int32)
    token_mask = np.arange(max_length) < lengths[..., None]
    tokens[token_mask] = [token for row in rows for caption in row for token in caption]
    return TrainingRows(np.array(image_indices), tokens, lengths, packed_length)


def _split_into_rows(captions: Sequence[TokenIds], packed_length: int) -> Iterator[list[TokenIds]]:
    """Yields consecutive groups of `captions` with at most `packed_length` tokens each."""
    row, token_count = [], 0
    for caption in captions:
        if token_count + len(caption) > packed_length:
            yield row
            row, token_count = [], 0
        row.append(caption)
        token_count += len(caption)
    yield row
