import pytest

from captioner.metrics import Corpus
from captioner.metrics.scorer import Scorer

REFERENCES = [["A bus.", "Two horses."], ["A can."], ["A giraffe and a can."], ["A cat."]]


@pytest.mark.parametrize(
    ("caption", "expected_cost"),
    [
        ("a horse", 0),
        ("two buses", 0),
        ("a giraffe", 1),
        ("a can can", 0.5),
        ("a cane", 1),
        ("giraffes and cans", 2.5),
    ],
)
def test_unsupported_word_costs_its_normalised_idf(caption, expected_cost):
    scorer = Scorer(Corpus(range(4), REFERENCES), ["unsupported"])
    assert scorer.score_sentences([0], [caption]).item() == pytest.approx(-expected_cost)
