"""BLEU (Papineni et al., 2002), with the conventions of pycocoevalcap."""

import numpy as np

from captioner.metrics.ngrams import MAX_ORDER, Array, Matches, ReferenceIndex

STATISTIC_COUNT = 2 * MAX_ORDER + 1
"""The sufficient statistics of a candidate: its clipped matches per order, its n-gram counts per
order, and the closest reference length."""


def count_clipped_matches(matches: list[Matches]) -> Array:
    """Returns `[batch, width, orders]`: n-gram counts, clipped to the maximum in one reference."""
    xp = matches[0].counts.__array_namespace__()
    # Each of an n-gram's `counts` occurrences contributes an equal fraction of its clipped count.
    contributions = [
        xp.minimum(order.counts, order.reference_counts.max(axis=-1)) / xp.maximum(order.counts, 1)
        for order in matches
    ]
    return xp.stack(contributions, axis=-1).sum(axis=-2)


def stack_statistics(
    match_counts: np.ndarray, lengths: np.ndarray, reference_lengths: np.ndarray
) -> np.ndarray:
    """Returns the sufficient statistics as `[candidates, STATISTIC_COUNT]`."""
    closest_lengths = _find_closest_lengths(reference_lengths, lengths)
    return np.column_stack([match_counts, _count_ngrams(lengths), closest_lengths])


def compute_corpus_bleu(totals: np.ndarray) -> np.ndarray:
    """Returns BLEU-1 to BLEU-4 on the last axis, from statistics summed over the corpus."""
    match_counts, ngram_counts, reference_length = np.split(totals, [MAX_ORDER, 2 * MAX_ORDER], -1)
    # pycocoevalcap's epsilons, which determine the score when an order has no n-grams.
    precisions = (match_counts + 1e-15) / (ngram_counts + 1e-9)
    return _combine_precisions(precisions, ngram_counts[..., 0], reference_length[..., 0])


def compute_smoothed_bleu(statistics: np.ndarray) -> np.ndarray:
    """Returns smoothed sentence-level BLEU-1 to BLEU-4 for each row of `statistics`."""
    match_counts, lengths = statistics[:, :MAX_ORDER], statistics[:, MAX_ORDER]
    return _smooth_and_combine(match_counts, lengths, statistics[:, -1])


def compute_sentence_bleu(
    references: ReferenceIndex, images: Array, matches: list[Matches], lengths: Array
) -> Array:
    """Returns smoothed sentence-level BLEU-4 as `[batch, width]`, in NumPy or JAX."""
    reference_lengths = get_reference_lengths(references, images)[:, None]
    closest_lengths = _find_closest_lengths(reference_lengths, lengths)
    return _smooth_and_combine(count_clipped_matches(matches), lengths, closest_lengths)[..., -1]


def get_reference_lengths(references: ReferenceIndex, images: Array) -> Array:
    """Returns `[batch, references]`, padded with infinity."""
    reference_ids = references.ids_by_image[images]
    xp = reference_ids.__array_namespace__()
    return xp.where(reference_ids >= 0, references.lengths[reference_ids], np.inf)


def _smooth_and_combine(match_counts: Array, lengths: Array, closest_lengths: Array) -> Array:
    """Applies add-one smoothing to orders 2 to 4 (Lin & Och, 2004)."""
    smoothing = np.arange(MAX_ORDER) > 0
    precisions = (match_counts + smoothing) / (_count_ngrams(lengths) + smoothing + 1e-9)
    return _combine_precisions(precisions, lengths, closest_lengths)


def _count_ngrams(lengths: Array) -> Array:
    return (lengths[..., None] - np.arange(MAX_ORDER)).clip(0)


def _find_closest_lengths(reference_lengths: Array, lengths: Array) -> Array:
    """Returns the reference length closest to each candidate's; the shorter one breaks a tie."""
    xp = lengths.__array_namespace__()
    distances = abs(reference_lengths - lengths[..., None])
    is_closest = distances == distances.min(axis=-1, keepdims=True)
    return xp.where(is_closest, reference_lengths, xp.inf).min(axis=-1)


def _combine_precisions(precisions: Array, lengths: Array, closest_lengths: Array) -> Array:
    """BLEU-n is the brevity penalty times the geometric mean of the first n precisions."""
    xp = lengths.__array_namespace__()
    brevity_penalty = xp.exp(xp.minimum(0, 1 - closest_lengths / (lengths + 1e-15)))
    exponents = 1 / np.arange(1, MAX_ORDER + 1)
    return brevity_penalty[..., None] * precisions.cumprod(axis=-1) ** exponents
