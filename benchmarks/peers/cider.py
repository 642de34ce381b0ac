"""CIDEr-D in plain Python, on token ids, with precomputed reference vectors."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks import synthetic
from benchmarks.harness import Trial
from benchmarks.workload import Caption, Workload

MAX_ORDER, LENGTH_SIGMA = 4, 6


class TfIdfVector(NamedTuple):
    weights: list[dict[tuple, float]]
    """For each n-gram order, the tf-idf weight of each n-gram."""
    norms: list[float]
    length: int


class CiderScorer:
    def __init__(self, references_by_image: Sequence[Sequence[Caption]]):
        document_counts = Counter()
        for references in references_by_image:
            ngram_counts = [counts for caption in references for counts in _count_ngrams(caption)]
            document_counts.update({ngram for counts in ngram_counts for ngram in counts})
        self.max_idf = math.log(len(references_by_image))
        self.idf = {
            ngram: self.max_idf - math.log(count) for ngram, count in document_counts.items()
        }
        self.reference_vectors = [
            list(map(self._vectorize_caption, references)) for references in references_by_image
        ]

    def __call__(
        self, image_indices: Sequence[int], samples_by_image: Sequence[Sequence[Caption]]
    ) -> list[list[float]]:
        return [
            [
                _compute_cider(self._vectorize_caption(sample), self.reference_vectors[index])
                for sample in samples
            ]
            for index, samples in zip(image_indices, samples_by_image, strict=True)
        ]

    def _vectorize_caption(self, caption: Caption) -> TfIdfVector:
        weights = [
            {ngram: count * self.idf.get(ngram, self.max_idf) for ngram, count in counts.items()}
            for counts in _count_ngrams(caption)
        ]
        norms = [math.hypot(*order_weights.values()) for order_weights in weights]
        return TfIdfVector(weights, norms, len(caption))


def _count_ngrams(caption: Caption) -> list[Counter]:
    shifted = [caption[start:] for start in range(MAX_ORDER)]
    return [Counter(zip(*shifted[:order], strict=False)) for order in range(1, MAX_ORDER + 1)]


def _compute_cider(candidate: TfIdfVector, references: Sequence[TfIdfVector]) -> float:
    total = 0.0
    for reference in references:
        penalty = math.exp(-((candidate.length - reference.length) ** 2) / (2 * LENGTH_SIGMA**2))
        for order in range(MAX_ORDER):
            weights, reference_weights = candidate.weights[order], reference.weights[order]
            overlap = sum(
                min(weights[ngram], reference_weights[ngram]) * reference_weights[ngram]
                for ngram in weights.keys() & reference_weights.keys()
            )
            if overlap:
                total += penalty * overlap / (candidate.norms[order] * reference.norms[order])
    return 10 * total / (MAX_ORDER * len(references))


def make_reward_trial(workload: Workload) -> Trial:
    scorer = CiderScorer(synthetic.generate_references(workload))
    samples = synthetic.generate_samples(workload)
    return Trial(lambda: scorer(range(workload.batch), samples))
