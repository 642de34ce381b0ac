import math

import numpy as np
import pytest
from scipy import stats

from captioner.evaluation.selection import select_best, select_candidate_index
from captioner.metrics import bootstrap
from captioner.storage.results import ImageSet, Result, ResultKey


def make_candidate(ciders, stage="xe", beam_size=5, alpha=0.7):
    key = ResultKey(stage, stage, ImageSet("val", ""), (), beam_size, alpha)
    scores = {"cider": np.nanmean(ciders), "images": len(ciders)}
    return [Result(key=key, scores=scores, per_image={"cider": np.array(ciders)}, metrics={})]


def resample_means(ciders):
    image_count = ciders.shape[1]
    counts = np.concatenate(
        [np.ones((1, image_count)), *bootstrap.get_resample_counts(image_count)]
    )
    return ciders @ counts.T / image_count


@pytest.mark.parametrize("image_count", [10, 40])
def test_the_decision_is_that_of_a_bonferroni_corrected_t_test(image_count):
    generator, decisions = np.random.default_rng(0), []
    for _ in range(60):
        ciders = generator.normal(100, 10, (4, image_count))
        ciders[1:] += generator.uniform(0, 40 / math.sqrt(image_count), (3, 1))
        p_values = 3 * stats.ttest_rel(ciders[1:], ciders[:1], axis=1, alternative="greater").pvalue
        if not np.any((p_values > 0.04) & (p_values < 0.06)):  # the bootstrap has sampling error
            significant = np.flatnonzero(p_values < 0.05) + 1
            expected = max(significant, key=lambda index: ciders[index].mean(), default=0)
            assert select_candidate_index(resample_means(ciders), image_count, "cider") == expected
            decisions.append(expected)
    assert set(decisions) == {0, 1, 2, 3}


def test_equally_good_searches_rarely_replace_the_default():
    trials = np.random.default_rng(0).exponential(100, (300, 15, 10))
    selected = [select_candidate_index(resample_means(ciders), 10, "cider") for ciders in trials]
    assert np.count_nonzero(selected) <= 0.05 * len(trials)


@pytest.mark.parametrize(
    ("gain", "sign", "expected"), [(3, 1, 2), (0.01, 1, 5), (3, -1, 5), (-3, -1, 2)]
)
def test_a_consistent_gain_replaces_the_default_unless_it_is_negligible(gain, sign, expected):
    ciders = np.arange(20.0)
    candidates = [make_candidate(ciders + gain, beam_size=2), make_candidate(ciders)]
    assert select_best(candidates, "cider", sign).best.beam_size == expected


def test_exact_search_and_searches_without_statistics_are_never_selected():
    ciders = np.arange(20.0)
    candidates = [
        make_candidate(ciders + 50, beam_size=math.inf),
        make_candidate([np.nan, *ciders[1:] + 50], beam_size=1),
        make_candidate(ciders, beam_size=3, alpha=0.0),
        make_candidate(ciders, beam_size=3, alpha=0.6),
    ]
    best = select_best(candidates, "cider").best
    assert (best.beam_size, best.alpha) == (3, 0.6)


def test_a_single_validation_image_keeps_the_default():
    candidates = [make_candidate([900.0], beam_size=1), make_candidate([0.0])]
    assert select_best(candidates, "cider").best.beam_size == 5


def test_stages_compete_at_their_selected_searches_and_ties_go_to_the_earlier():
    ciders = np.arange(20.0)
    one_outlier = ciders + 100 * (ciders == 0)
    candidates = [
        make_candidate(ciders, "xe"),
        make_candidate(one_outlier, "xe", beam_size=1),
        make_candidate(ciders + 1, "scst"),
        make_candidate(ciders + 1.01, "polish"),
    ]
    selection = select_best(candidates, "cider")
    assert (selection.best.stage, selection.by_stage["xe"].beam_size) == ("scst", 5)
