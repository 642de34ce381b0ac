"""An n-gram index of reference captions, and lookup of candidates in it.

Lookup works on token ids in NumPy or JAX arrays, so evaluation and the jitted reward use the same
code. It is exact: there is no hashing, and every value fits in 32 bits.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

MAX_ORDER = 4
Array = Any
"""A NumPy or a JAX array."""


class SparseTable(NamedTuple):
    """A set of (row, key) pairs in compressed sparse row (CSR) format."""

    starts: Array
    """The entries of row `r` are `starts[r]:starts[r + 1]`."""
    keys: Array
    """Sorted within each row, and followed by one sentinel."""
    strides: Array
    """The binary search steps: descending powers of two that span the longest row."""

    def find_entries(self, rows: Array, keys: Array) -> Array:
        """Returns the entry index of each pair, or -1 if it is absent or its row is negative."""
        xp = keys.__array_namespace__()
        entries, last_entries = self.starts[rows], self.starts[rows + 1] - 1
        entries = xp.minimum(entries, len(self.keys) - 1)
        for stride in self.strides:
            probes = xp.minimum(entries + stride, last_entries)
            entries = xp.where(self.keys[probes] <= keys, probes, entries)
        has_entries = (rows >= 0) & (self.starts[rows] <= last_entries)
        return xp.where(has_entries & (self.keys[entries] == keys), entries, -1)


def _build_table(
    rows: np.ndarray, keys: np.ndarray, row_count: int
) -> tuple[SparseTable, np.ndarray]:
    """Returns the table of distinct (row, key) pairs, and the entry index of each input pair."""
    radix = int(np.max(keys, initial=0)) + 1
    pairs, entries = np.unique(rows.astype(np.int64) * radix + keys, return_inverse=True)
    starts = np.searchsorted(pairs, np.arange(row_count + 1) * radix)
    max_row_length = int(np.max(np.diff(starts), initial=0))
    strides = 2 ** np.arange(max_row_length.bit_length())[::-1]
    keys = np.pad(pairs % radix, (0, 1))  # the sentinel keeps the array non-empty
    return SparseTable(*(array.astype(np.int32) for array in (starts, keys, strides))), entries


class OrderIndex(NamedTuple):
    """The reference n-grams of one order."""

    ngrams: SparseTable
    """One trie level: the entry index of ((n - 1)-gram id, token) is the n-gram's id."""
    occurrences: SparseTable
    """The (reference id, n-gram id) pairs."""
    counts: Array
    """The term frequency of each entry of `occurrences`."""


class ReferenceIndex(NamedTuple):
    """The n-gram index of all references of a corpus."""

    orders: tuple[OrderIndex, ...]
    lengths: Array
    """The token count of each reference."""
    ids_by_image: Array
    """`[images, references]`: each image's reference ids, padded with -1."""


class Matches(NamedTuple):
    """For one order, the n-gram that starts at each position of each candidate."""

    ngram_ids: Array
    """`[batch, width, length]`: its id, or -1 if no reference in the corpus contains it."""
    counts: Array
    """`[batch, width, length]`: its count in the candidate; 0 past the candidate's end."""
    reference_counts: Array
    """`[batch, width, length, references]`: its count in each reference of the image."""


def build_ngram_index(references: Sequence[Sequence[Sequence[int]]]) -> ReferenceIndex:
    """Indexes each image's references, given as token ids. Every image needs at least one."""
    captions = [caption for image_references in references for caption in image_references]
    lengths = np.array([len(caption) for caption in captions], np.int32)
    tokens = np.array([token for caption in captions for token in caption], np.int64)
    reference_ids = np.repeat(np.arange(len(captions)), lengths)
    caption_ends = lengths.cumsum()[reference_ids]

    orders = []
    positions = np.arange(len(tokens))
    ngram_ids, ngram_count = np.zeros_like(tokens), 1  # order 0 has only the empty n-gram
    for offset in range(MAX_ORDER):
        is_in_caption = positions + offset < caption_ends[positions]
        positions, prefix_ids = positions[is_in_caption], ngram_ids[is_in_caption]
        ngram_table, ngram_ids = _build_table(prefix_ids, tokens[positions + offset], ngram_count)
        occurrences, entries = _build_table(reference_ids[positions], ngram_ids, len(captions))
        counts = np.bincount(entries, minlength=len(occurrences.keys)).astype(np.int32)
        orders.append(OrderIndex(ngram_table, occurrences, counts))
        ngram_count = len(ngram_table.keys)

    reference_counts = np.array([len(image_references) for image_references in references])
    reference_mask = np.arange(reference_counts.max()) < reference_counts[:, None]
    ids_by_image = np.full(reference_mask.shape, -1, np.int32)
    ids_by_image[reference_mask] = np.arange(len(captions))
    return ReferenceIndex(tuple(orders), lengths, ids_by_image)


def match_ngrams(
    references: ReferenceIndex, images: Array, tokens: Array, lengths: Array
) -> list[Matches]:
    """Looks up the candidates `tokens`, `[batch, width, length]`, in the references of `images`.

    Returns one `Matches` per order.
    """
    xp = tokens.__array_namespace__()
    reference_ids = references.ids_by_image[images][:, None, None]
    singletons = (tokens[..., None, :], lengths[..., None])  # compares a candidate with itself
    candidate_counts = count_pairwise_ngrams(*singletons, *singletons)
    matches, ngram_ids = [], xp.zeros_like(tokens)
    for offset, (order, counts) in enumerate(zip(references.orders, candidate_counts, strict=True)):
        last_tokens, is_in_caption = _shift_tokens(tokens, lengths, offset)
        ngram_ids = xp.where(is_in_caption, order.ngrams.find_entries(ngram_ids, last_tokens), -1)
        entries = order.occurrences.find_entries(reference_ids, ngram_ids[..., None])
        # Entry -1 is the sentinel, whose count is 0.
        matches.append(Matches(ngram_ids, counts[..., 0, :, 0], order.counts[entries]))
    return matches


def count_pairwise_ngrams(
    tokens: Array, lengths: Array, other_tokens: Array, other_lengths: Array
) -> list[Array]:
    """Counts the n-gram at each position of `tokens` in each caption of `other_tokens`.

    Returns `[..., width, length, other_width]` per order. It compares tokens without an index.
    """
    counts, is_equal = [], True
    for offset in range(MAX_ORDER):
        last, mask = (array[..., None, None] for array in _shift_tokens(tokens, lengths, offset))
        other_last, other_mask = (
            array[..., None, None, :, :]
            for array in _shift_tokens(other_tokens, other_lengths, offset)
        )
        is_equal = is_equal & (last == other_last) & mask & other_mask
        counts.append(is_equal.sum(axis=-1))
    return counts


def _shift_tokens(tokens: Array, lengths: Array, offset: int) -> tuple[Array, Array]:
    """Returns the token `offset` after each position, and whether it is within the caption."""
    xp = tokens.__array_namespace__()
    is_in_caption = xp.arange(tokens.shape[-1]) + offset < lengths[..., None]
    return xp.roll(tokens, -offset, axis=-1), is_in_caption
