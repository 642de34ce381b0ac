import itertools

import pytest

from captioner.evaluation import cell_scores
from captioner.metrics import Corpus
from captioner.metrics.scorer import DEFAULT_METRICS, Scorer
from captioner.storage import cells

REFERENCES = [["a dog runs on grass"], ["two cats sleep on a bed"], ["the bus waits"]]
CAPTION_SETS = [
    ["a dog runs", "a dog runs on grass", "cats", "a dog"],
    ["two cats sleep", "two cats", "grass"],
    ["dog", "bed"],
]


def test_caption_set_scores_aggregate_the_per_caption_ciders():
    corpus = Corpus([1, 2, 3], REFERENCES)
    actual = cell_scores.score_cell(
        cells.SweepCell({}, {}), CAPTION_SETS, Scorer(corpus, DEFAULT_METRICS), None
    ).corpus
    cider_scorer = Scorer(corpus, ["cider"])
    ciders_by_image = [
        100 * cider_scorer.score_sentences([image_index] * len(captions), captions)[0]
        for image_index, captions in enumerate(CAPTION_SETS)
    ]
    is_ordered = [
        first > second
        for ciders in ciders_by_image
        for first, second in itertools.combinations(ciders, 2)
        if first != second
    ]
    assert (sum(is_ordered), len(is_ordered)) == (7, 9)
    assert actual["ordered"] == pytest.approx(100 * 7 / 9)
    assert actual["oracle_cider"] == pytest.approx(sum(x.max() for x in ciders_by_image) / 3)
    assert actual["mean_cider"] == pytest.approx(sum(x.mean() for x in ciders_by_image) / 3)
