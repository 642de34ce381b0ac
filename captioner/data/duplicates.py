"""Finds matching image signatures by multi-index hashing, in linear time and memory.

Each index sorts the signatures by three bytes of their perceptual hash. Only neighbours that agree
on those bytes are compared in full.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from jaxtyping import Bool, Int, UInt8

from captioner.data.signatures import HASH_BYTES, SIGNATURE_BYTES

MAX_HASH_DISTANCE = 15
"""Most bits, of 256, in which the perceptual hashes of duplicates differ."""
MAX_COLOUR_DISTANCE = 6
"""Largest difference, of 255, in any channel of any cell of the colour grids of duplicates."""
MAX_NEIGHBOURS = 32
"""Comparisons per signature, index and direction. It bounds the cost of very similar images."""

# The hash is divided into 8 blocks of 4 bytes. With at most 15 differing bits, some block has at
# most 1, so 3 of its bytes are equal. Striding mixes low and high frequencies in each block.
_BLOCK_COUNT = 8
_INDEX_COLUMNS = [
    list(columns)
    for block in range(_BLOCK_COUNT)
    for columns in itertools.combinations(range(block, HASH_BYTES, _BLOCK_COUNT), 3)
]
_BUCKET_SPAN = 2**16  # exceeds any sum of a colour grid
_BUCKET_WEIGHTS = _BUCKET_SPAN * 256 ** np.arange(3)

Signatures = UInt8[np.ndarray, "images bytes"]
Indices = Int[np.ndarray, " indices"]


def stack_signatures(signatures: Iterable[bytes]) -> Signatures:
    return np.frombuffer(b"".join(signatures), np.uint8).reshape(-1, SIGNATURE_BYTES)


def has_duplicate(queries: Signatures, references: Signatures) -> Bool[np.ndarray, " queries"]:
    """Returns whether each of `queries` matches any of `references`."""
    is_matched = np.zeros(len(queries), bool)
    for query_indices, _ in _find_matches(queries, np.unique(references, axis=0)):
        is_matched[query_indices] = True
    return is_matched


def group_duplicates[Key](signatures: Mapping[Key, bytes]) -> list[list[Key]]:
    """Returns groups of two or more keys whose signatures are connected by a chain of matches."""
    distinct, rows = np.unique(stack_signatures(signatures.values()), axis=0, return_inverse=True)
    labels = np.arange(len(distinct))
    for query_indices, reference_indices in _find_matches(distinct, distinct):
        if (labels[query_indices] != labels[reference_indices]).any():
            labels = _merge_labels(labels, query_indices, reference_indices)
    groups = defaultdict(list)
    for key, label in zip(signatures, labels[rows].tolist(), strict=True):
        groups[label].append(key)
    return [group for group in groups.values() if len(group) > 1]


def is_match(first: Signatures, second: Signatures) -> Bool[np.ndarray, " pairs"]:
    """Returns whether each row of `first` is a duplicate of the same row of `second`."""
    differing_bits = np.bitwise_count(first[:, :HASH_BYTES] ^ second[:, :HASH_BYTES]).sum(axis=1)
    matches = differing_bits <= MAX_HASH_DISTANCE
    differences = first[matches, HASH_BYTES:].astype(np.int16) - second[matches, HASH_BYTES:]
    matches[matches] = np.abs(differences).max(axis=1) <= MAX_COLOUR_DISTANCE
    return matches


def _find_matches(queries: Signatures, references: Signatures) -> Iterator[tuple[Indices, Indices]]:
    """Yields batches of matching query and reference indices. A pair may be yielded repeatedly."""
    query_sums, reference_sums = (
        signatures[:, HASH_BYTES:].sum(axis=1, dtype=np.int64)
        for signatures in (queries, references)
    )
    for columns in _INDEX_COLUMNS:
        # Within a bucket, the order is by total colour, so that duplicates are neighbours.
        query_buckets = queries[:, columns] @ _BUCKET_WEIGHTS
        reference_keys = references[:, columns] @ _BUCKET_WEIGHTS + reference_sums
        order = np.argsort(reference_keys, kind="stable")
        bounds = [query_buckets, query_buckets + query_sums, query_buckets + _BUCKET_SPAN]
        starts, positions, stops = np.searchsorted(reference_keys[order], bounds)
        starts = np.maximum(starts, positions - MAX_NEIGHBOURS)
        stops = np.minimum(stops, positions + MAX_NEIGHBOURS)
        for offset in range((stops - starts).max(initial=0)):
            query_indices = np.flatnonzero(starts + offset < stops)
            reference_indices = order[starts[query_indices] + offset]
            matches = is_match(queries[query_indices], references[reference_indices])
            yield query_indices[matches], reference_indices[matches]


def _merge_labels(labels: Indices, first_indices: Indices, second_indices: Indices) -> Indices:
    """Returns `labels`, merged so that each pair of indices has one label."""
    from scipy.sparse import coo_array, csgraph  # slow to import

    edges = labels[first_indices], labels[second_indices]
    graph = coo_array((np.ones(len(first_indices)), edges), shape=(len(labels), len(labels)))
    _, components = csgraph.connected_components(graph, directed=False)
    return components[labels]
