"""Confidence intervals and paired tests, by the percentile bootstrap over images.

The resamples depend only on the image count, so results are reproducible and the resampled scores
of different systems are paired. Every function takes per-image statistics, and needs no metric.
"""

import functools
import math

import numpy as np

from captioner.metrics import bleu, meteor
from captioner.metrics.interface import PerImageStatistics, safe_divide

RESAMPLE_COUNT = 2000
_RESAMPLES_PER_CHUNK = 20
_ONE_DECIMAL_COLUMNS = ("bleu1", "bleu2", "bleu3", "bleu4", "meteor", "rouge_l", "cider")
_MAX_DECIMALS = 6


def compute_corpus_scores(per_image: PerImageStatistics) -> dict[str, float]:
    """Returns each score over all images."""
    totals = {name: np.sum(statistic, axis=0)[None] for name, statistic in per_image.items()}
    scores = _compute_scores(totals, _count_images(per_image))
    return {column: score.item() for column, score in scores.items()}


def compute_caption_scores(per_image: PerImageStatistics) -> dict[str, np.ndarray]:
    """Returns each score of each caption, treated as a corpus of one image."""
    return _compute_scores(per_image, image_count=1)


def resample_scores(per_image: PerImageStatistics) -> dict[str, np.ndarray]:
    """Returns each corpus score on each of the `RESAMPLE_COUNT` resamples."""
    image_count = _count_images(per_image)
    statistics = {name: np.asarray(statistic, float) for name, statistic in per_image.items()}
    chunk_totals: dict[str, list[np.ndarray]] = {name: [] for name in statistics}
    for counts in get_resample_counts(image_count):
        weights = counts.astype(float)
        for name, statistic in statistics.items():
            chunk_totals[name].append(weights @ statistic)
    totals = {name: np.concatenate(chunks) for name, chunks in chunk_totals.items()}
    return _compute_scores(totals, image_count)


def compute_percentile_interval(scores: np.ndarray) -> list[float]:
    """Returns the 2.5th and 97.5th percentiles of the resampled `scores`."""
    return np.quantile(scores, [0.025, 0.975]).tolist()


def compute_confidence_intervals(per_image: PerImageStatistics) -> dict[str, list[float]]:
    """Returns the 95% confidence interval of each corpus score."""
    return {
        column: compute_percentile_interval(scores)
        for column, scores in resample_scores(per_image).items()
    }


def count_decimals(column: str, score: float) -> int:
    """Returns the decimals that a score is reported with: one for the COCO metrics, which are
    multiplied by 100, and enough for three significant figures for any other.

    >>> count_decimals("bleu4", 1e-11), count_decimals("chair_s", 6.46), count_decimals("x", 0.05)
    (1, 2, 4)
    """
    if column in _ONE_DECIMAL_COLUMNS or not math.isfinite(score):
        return 1
    exponent = math.floor(math.log10(abs(score) or 1))
    return min(max(2 - exponent, 1), _MAX_DECIMALS)


def is_negligible(column: str, first: float, second: float) -> bool:
    """Returns whether two scores' difference rounds to zero at the reported precision.

    Such a difference can have the same sign in every resample. For example, BLEU-4 with no matching
    4-gram consists only of the COCO scorer's smoothing constant.
    """
    decimals = count_decimals(column, max(abs(first), abs(second)))
    return round(float(second - first), decimals) == 0


def compute_p_value(
    column: str, first: float, second: float, resampled_differences: np.ndarray
) -> float:
    """Returns the two-sided p-value of no difference, which is 1 for a negligible difference."""
    if is_negligible(column, first, second):
        return 1.0
    tail_count = min((resampled_differences <= 0).sum(), (resampled_differences >= 0).sum())
    return min(1.0, 2 * (int(tail_count) + 1) / (len(resampled_differences) + 1))


def run_paired_test(first: PerImageStatistics, second: PerImageStatistics) -> dict[str, dict]:
    """Compares two systems on the same images, by every score that both have (Koehn, 2004).

    Returns both scores, `second` minus `first`, its 95% interval and its two-sided p-value.
    """
    shared_names = [name for name in first if name in second]
    systems = [{name: system[name] for name in shared_names} for system in (first, second)]
    first_scores, second_scores = map(compute_corpus_scores, systems)
    first_resampled, second_resampled = map(resample_scores, systems)
    tests = {}
    for column, first_score in first_scores.items():
        second_score = second_scores[column]
        differences = second_resampled[column] - first_resampled[column]
        tests[column] = {
            "first": first_score,
            "second": second_score,
            "difference": second_score - first_score,
            "interval": compute_percentile_interval(differences),
            "p": compute_p_value(column, first_score, second_score, differences),
        }
    return tests


@functools.lru_cache(2)
def get_resample_counts(image_count: int) -> list[np.ndarray]:
    """Returns how often each resample draws each image, in chunks that fit the CPU's cache."""
    generator = np.random.default_rng(0)
    counts = np.empty((RESAMPLE_COUNT, image_count), np.uint8)
    for row in counts:
        indices = generator.integers(image_count, size=image_count)
        row[:] = np.bincount(indices, minlength=image_count)
    return np.split(counts, RESAMPLE_COUNT // _RESAMPLES_PER_CHUNK)


def _count_images(per_image: PerImageStatistics) -> int:
    return len(next(iter(per_image.values()), ()))


def _compute_scores(totals: PerImageStatistics, image_count: int) -> dict[str, np.ndarray]:
    """`totals` holds each statistic's sum over images, with a row for each resample."""
    scores = {}
    for name, total in totals.items():
        if total.ndim == 1:
            scores[name] = total / image_count
        elif name == "bleu":
            for order, score in enumerate(bleu.compute_corpus_bleu(total).T, 1):
                scores[f"bleu{order}"] = 100 * score
        elif name == "meteor":
            scores[name] = 100 * meteor.compute_corpus_meteor(total)
        else:
            scores[name] = safe_divide(*total.T)
    return scores
