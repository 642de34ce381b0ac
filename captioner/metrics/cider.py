"""CIDEr-D (Vedantam et al., 2015) in NumPy or JAX, for both evaluation and the SCST reward."""

from typing import NamedTuple

import numpy as np

from captioner.metrics.ngrams import Array, Matches, ReferenceIndex

SIGMA = 6
"""The standard deviation of the Gaussian length penalty, in tokens."""


class Cider(NamedTuple):
    """CIDEr-D for one corpus. All references of an image form one document."""

    references: ReferenceIndex
    idf: tuple[Array, ...]
    """Per order, `ln(image_count / document_frequency)` by n-gram id; last, for unseen n-grams."""
    norms: tuple[Array, ...]
    """Per order, the L2 norm of each reference's tf-idf vector."""

    @classmethod
    def from_references(cls, references: ReferenceIndex) -> "Cider":
        image_by_reference, _ = np.nonzero(references.ids_by_image >= 0)
        image_count, reference_count = len(references.ids_by_image), len(image_by_reference)
        idf_by_order, norms_by_order = [], []
        for order in references.orders:
            # One entry per distinct (reference, n-gram) pair, without the table's sentinel.
            reference_ids = np.repeat(np.arange(reference_count), np.diff(order.occurrences.starts))
            ngram_ids, counts = order.occurrences.keys[:-1], order.counts[:-1]
            ngram_count = len(order.ngrams.keys)
            image_ngram_pairs = np.sort(image_by_reference[reference_ids] * ngram_count + ngram_ids)
            distinct_pairs = image_ngram_pairs[np.diff(image_ngram_pairs, prepend=-1) > 0]
            document_frequencies = np.bincount(distinct_pairs % ngram_count, minlength=ngram_count)
            idf = np.log(image_count / np.maximum(document_frequencies, 1))
            squared_weights = (counts * idf[ngram_ids]) ** 2
            idf_by_order.append(idf)
            norms_by_order.append(
                np.bincount(reference_ids, squared_weights, reference_count) ** 0.5
            )
        return cls(references, tuple(idf_by_order), tuple(norms_by_order))

    def __call__(self, images: Array, matches: list[Matches], lengths: Array) -> Array:
        """Returns `[batch, width]` scores from 0 to 10: the mean over each image's references."""
        reference_counts = (self.references.ids_by_image[images] >= 0).sum(axis=-1, keepdims=True)
        return self.score_per_reference(images, matches, lengths).sum(axis=-1) / reference_counts

    def score_per_reference(self, images: Array, matches: list[Matches], lengths: Array) -> Array:
        """Returns `[batch, width, references]`: the score against each single reference."""
        reference_ids = self.references.ids_by_image[images]
        reference_norms = [norms[reference_ids] for norms in self.norms]
        reference_lengths = self.references.lengths[reference_ids]
        return self.compute_similarity(matches, lengths, reference_norms, reference_lengths)

    def compute_similarity(
        self,
        matches: list[Matches],
        lengths: Array,
        reference_norms: list[Array],
        reference_lengths: Array,
    ) -> Array:
        """Scores against arbitrary references, whose norms and lengths are `[batch, references]`.

        With `h` and `r` the tf-idf vectors of a candidate and a reference, the score is 10 times
        the mean over orders of

            sum(min(h, r) * r) / (|h| |r|) * exp(-length_difference**2 / (2 * SIGMA**2))
        """
        xp, cosine_sum = lengths.__array_namespace__(), 0
        for order, idf, candidate_norm, reference_norm in zip(
            matches, self.idf, self.compute_norms(matches), reference_norms, strict=True
        ):
            # The sum runs over positions, so an n-gram's term is divided among its occurrences.
            weights = idf[order.ngram_ids] ** 2 / xp.maximum(order.counts, 1)
            clipped_counts = xp.minimum(order.counts[..., None], order.reference_counts)
            dot_product = (weights[..., None] * clipped_counts * order.reference_counts).sum(-2)
            norm_product = candidate_norm[..., None] * reference_norm[:, None]
            cosine_sum += dot_product / xp.where(norm_product > 0, norm_product, 1)
        length_difference = lengths[..., None] - reference_lengths[:, None]
        return 10 * cosine_sum / len(matches) * xp.exp(-(length_difference**2) / (2 * SIGMA**2))

    def compute_norms(self, matches: list[Matches]) -> list[Array]:
        """Returns, per order, the L2 norm of each candidate's tf-idf vector."""
        return [
            (idf[order.ngram_ids] ** 2 * order.counts).sum(axis=-1) ** 0.5
            for order, idf in zip(matches, self.idf, strict=True)
        ]
