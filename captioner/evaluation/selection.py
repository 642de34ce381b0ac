"""Selects a stage, beam width and alpha from validation results.

Most searches of one checkpoint differ by less than the sampling error of a small validation set, so
the highest score is often a worse search than the default. Each stage therefore keeps the default
search unless another is significantly better.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from captioner.config.search import DEFAULT_OPTIONS
from captioner.metrics import bootstrap
from captioner.storage.results import Result, ResultKey, resample_result
from captioner.storage.runs import read_sweep

SIGNIFICANCE_LEVEL = 0.05
"""The probability of leaving the default search when no other is better."""

SeedResults = Sequence[Result]
"""The results of one stage and search, with one for each seed."""


class Selection(NamedTuple):
    best: ResultKey
    by_stage: dict[str, ResultKey]


def select_best(candidates: Iterable[SeedResults], column: str, sign: int = 1) -> Selection:
    """Selects a search for each stage, and then the stage with the best score under its search.

    `sign` is -1 if a lower `column` is better. Exact search is never selected. An earlier stage is
    preferred to one that is only negligibly better.
    """
    stage_candidates = defaultdict(list)
    for results in candidates:
        if results[0].key.beam_size < math.inf:
            stage_candidates[results[0].key.stage].append(results)
    selected = [_select_search(searches, column, sign) for searches in stage_candidates.values()]

    best = selected[0]
    for results in selected[1:]:
        best_score, score = (_average_score(seeds, column) for seeds in (best, results))
        if sign * score > sign * best_score and not bootstrap.is_negligible(
            column, best_score, score
        ):
            best = results
    return Selection(best[0].key, {results[0].key.stage: results[0].key for results in selected})


def select_from_sweep(directory: Path, column: str, sign: int = 1) -> ResultKey:
    """Returns the stage, width and alpha selected from the validation sweep in `directory`."""
    return select_best([[result] for result in read_sweep(directory)], column, sign).best


def measure_distance_from_default(beam_size: float, alpha: float) -> tuple[float, float]:
    """Returns a sort key whose minimum over a grid is that grid's default search."""
    return abs(math.log(beam_size / DEFAULT_OPTIONS.beam_size)), abs(alpha - DEFAULT_OPTIONS.alpha)


def select_candidate_index(
    samples: Float[np.ndarray, "candidates samples"], image_count: int, column: str
) -> int:
    """Returns the best candidate among those that significantly beat the first, or else 0.

    Each row of `samples` is a score, where higher is better, followed by its bootstrap resamples.
    The test is a one-sided paired t-test with the bootstrap's standard error, Bonferroni-corrected
    for the number of alternatives.
    """
    from scipy import special  # slow to import, and most commands select nothing

    if len(samples) < 2 or image_count < 2:
        return 0
    scores, differences = samples[:, 0], samples - samples[0]
    degrees_of_freedom = image_count - 1
    standard_errors = differences[:, 1:].std(axis=1) * math.sqrt(image_count / degrees_of_freedom)
    quantile = 1 - SIGNIFICANCE_LEVEL / (len(samples) - 1)
    margins = special.stdtrit(degrees_of_freedom, quantile) * standard_errors
    significant_indices = [
        int(index)
        for index in np.flatnonzero(differences[:, 0] > margins)
        if not bootstrap.is_negligible(column, scores[0], scores[index])
    ]
    return max(significant_indices, key=lambda index: scores[index].round(9), default=0)


def _select_search(candidates: Sequence[SeedResults], column: str, sign: int) -> SeedResults:
    """A candidate without per-image statistics is untestable, and never replaces the default."""

    def get_distance(results: SeedResults) -> tuple[float, float]:
        return measure_distance_from_default(results[0].key.beam_size, results[0].key.alpha)

    default, *alternatives = sorted(candidates, key=get_distance)
    testable, samples = [], []
    for results in [default, *alternatives]:
        seed_samples = [resample_result(result, column) for result in results]
        if all(seed is not None for seed in seed_samples):
            testable.append(results)
            samples.append(sign * np.array(seed_samples).mean(axis=0))
        elif results is default:
            return default
    return testable[select_candidate_index(np.array(samples), default[0].scores["images"], column)]


def _average_score(results: SeedResults, column: str) -> float:
    return statistics.fmean(result.scores[column] for result in results)
