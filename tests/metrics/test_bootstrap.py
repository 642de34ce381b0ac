import numpy as np
import pytest
from scipy import stats

from captioner import metrics
from captioner.metrics import Corpus, bootstrap
from captioner.metrics.scorer import Scorer


def test_the_interval_matches_scipy():
    scores = np.random.default_rng(1).exponential(100, 300)
    expected = stats.bootstrap([scores], np.mean, method="percentile", rng=2).confidence_interval
    np.testing.assert_allclose(
        bootstrap.compute_confidence_intervals({"cider": scores})["cider"], expected, atol=1
    )


def test_bleu_is_resampled_as_a_corpus_score():
    generator = np.random.default_rng(0)
    sentences = [" ".join(generator.choice([*"abc"], generator.integers(3, 9))) for _ in range(80)]
    candidates, references = sentences[:40], [[sentence] for sentence in sentences[40:]]

    def score_images(indices):
        corpus = Corpus(indices, [references[index] for index in indices])
        return Scorer(corpus, ["bleu"])([candidates[index] for index in indices])

    resampled = [score_images(generator.integers(40, size=40)).corpus["bleu2"] for _ in range(300)]
    actual = bootstrap.compute_confidence_intervals(score_images(range(40)).per_image)["bleu2"]
    np.testing.assert_allclose(actual, np.quantile(resampled, [0.025, 0.975]), atol=1.5)


@pytest.mark.parametrize("true_difference", [0, 1, -1.5])
def test_the_paired_test_matches_students_t_test(true_difference):
    generator = np.random.default_rng(3)
    first = generator.normal(100, 500, 400)  # only a paired test can detect the difference
    second = first + generator.normal(true_difference, 10, 400)
    actual = bootstrap.run_paired_test({"x": first}, {"x": second})["x"]
    expected = stats.ttest_rel(second, first)
    assert actual["p"] == pytest.approx(expected.pvalue, abs=0.03)
    np.testing.assert_allclose(actual["interval"], expected.confidence_interval(), atol=0.15)


def test_a_system_does_not_differ_from_itself():
    scores = {"x": np.arange(5.0)}
    test = bootstrap.run_paired_test(scores, scores)["x"]
    assert (test["difference"], test["interval"], test["p"]) == (0, [0, 0], 1)


def test_bleu_without_any_matching_ngram_is_never_significant():
    references = [[f"a{index} b c d e f"] for index in range(30)]
    test = metrics.compare(["b x x x x x"] * 30, ["b x d x f x"] * 30, references)
    assert 0 < test["bleu4"]["first"] < test["bleu4"]["second"] < 1e-9
    assert test["bleu4"]["p"] == 1 and test["bleu1"]["p"] < 0.01


@pytest.mark.parametrize(
    ("column", "score", "difference", "is_significant"),
    [
        ("cider", 5e-5, 5e-5, False),
        ("cider", 100, 0.04, False),
        ("cider", 100, 0.06, True),
        ("custom", 0.002, 1e-4, True),
        ("custom", 0.002, 1e-9, False),
    ],
)
def test_a_difference_that_rounds_to_zero_is_not_significant(
    column, score, difference, is_significant
):
    first = np.full(50, float(score))
    test = bootstrap.run_paired_test({column: first}, {column: first + difference})[column]
    assert (test["p"] < 0.05) == is_significant


def test_a_two_column_statistic_is_a_ratio_of_sums():
    denominators = np.random.default_rng(0).integers(0, 9, 200)
    numerators = np.random.default_rng(1).binomial(denominators, denominators / 9)
    per_image = {"ratio": np.stack([numerators, denominators], axis=1), "zero": np.zeros((200, 2))}
    expected_ratio = numerators.sum() / denominators.sum()
    assert bootstrap.compute_corpus_scores(per_image) == {"ratio": expected_ratio, "zero": 0}
    expected = stats.bootstrap(
        [numerators, denominators],
        lambda numerator, denominator: numerator.sum() / denominator.sum(),
        paired=True,
        method="percentile",
        rng=2,
    )
    actual = bootstrap.compute_confidence_intervals(per_image)["ratio"]
    np.testing.assert_allclose(actual, expected.confidence_interval, atol=0.005)
