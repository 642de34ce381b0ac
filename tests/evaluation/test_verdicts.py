import itertools

import pytest

from captioner.evaluation.verdicts import summarize_verdicts


def make_rows(search_count, model_count, exact_gains=()):
    verdicts = ["search"] * search_count + ["model"] * model_count + ["correct", "unreachable"]
    rows = [{"verdict": verdict, "reason": "too long", "cider": 50} for verdict in verdicts]
    for row, gain in zip(rows, itertools.cycle(exact_gains)):
        row |= {
            "exact": "",
            "exact_cider": 50 + gain,
            "search_error": gain != 0,
            "certified": False,
        }
    return rows


def test_percentages_are_of_all_errors_with_wilson_intervals():
    summary = summarize_verdicts(make_rows(2, 8))
    assert summary["search"] == pytest.approx(
        {"count": 2, "value": 20, "low": 5.668, "high": 50.984}, abs=1e-3
    )
    assert (summary["correct"], summary["unreachable"]) == (1, {"too long": 1})


def test_an_image_is_undecided_without_a_certificate_or_a_better_caption():
    summary = summarize_verdicts(make_rows(2, 8, [0, 0, 6]))
    assert (summary["true_search_errors"]["count"], summary["undecided"]) == (4, 8)
    assert summary["cider_change"]["value"] == 2


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (make_rows(90, 10), "Increase the beam width"),
        (make_rows(10, 90), "Improve the model"),
        (make_rows(0, 0), "Neither"),
        (make_rows(10, 90, [0, 5]), "Increase the beam width"),
        (make_rows(90, 10, [0, -5]), "lowers CIDEr"),
        (make_rows(90, 10, [5, -5]), "does not change CIDEr"),
        (make_rows(90, 10, [1e-6]), "does not change CIDEr"),
    ],
)
def test_the_recommendation_follows_the_confidence_intervals(rows, expected):
    assert expected in summarize_verdicts(rows)["recommendation"]
