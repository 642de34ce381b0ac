import tracemalloc
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge

from captioner.errors import InputError
from captioner.metrics import Corpus, bleu, ngrams
from captioner.metrics.scorer import Scorer

KITE = "red kite above green hills"
CATS = "two cats under one blanket"
BOAT = "red boat near wooden pier"


def make_scorer(references, *names):
    return Scorer(Corpus(range(len(references)), references), *names)


@pytest.mark.parametrize(
    ("candidate", "references", "other_images", "expected"),
    [
        (KITE, [KITE], [CATS], 1000),
        ("red kite", [KITE], [CATS], 249.85),
        ("red kite", [KITE], [CATS, BOAT], 225.95),
        ("red kite", ["red kite"], [CATS], 500),
        ("", [KITE], [CATS], 0),
        (KITE, [KITE, "small toy in windy sky"], [CATS], 500),
    ],
)
def test_cider_returns_expected_score(candidate, references, other_images, expected):
    scores = make_scorer([references, *([text] for text in other_images)])(
        [candidate, *other_images]
    )
    assert scores.per_image["cider"][0] == pytest.approx(expected, abs=0.01)
    assert scores.per_image["cider"][1] == pytest.approx(1000)


def test_cider_on_a_single_image_raises():
    with pytest.raises(InputError, match="at least 2 images"):
        make_scorer([[KITE]])


def make_text_strategy(letters, min_length):
    return st.lists(st.sampled_from(letters), min_size=min_length, max_size=12).map(" ".join)


EXAMPLES = st.tuples(
    make_text_strategy("abcdxy", 0),
    st.lists(make_text_strategy("abcde", 1), min_size=1, max_size=7),
)


@pytest.mark.slow
@settings(max_examples=200)
@given(st.lists(EXAMPLES, min_size=2, max_size=6))
def test_bleu_rouge_and_cider_match_pycocoevalcap(corpus):
    candidates, references = zip(*corpus, strict=True)
    actual = make_scorer(references)(candidates)
    peer_inputs = (
        dict(enumerate(references)),
        {image: [text] for image, text in enumerate(candidates)},
    )
    for name, peer in (("cider", Cider()), ("rouge_l", Rouge())):
        np.testing.assert_allclose(
            actual.per_image[name], 100 * peer.compute_score(*peer_inputs)[1], atol=1e-9
        )
    for order, expected in enumerate(Bleu().compute_score(*peer_inputs, verbose=0)[0], 1):
        assert actual.corpus[f"bleu{order}"] == pytest.approx(100 * expected, abs=1e-6)


def test_human_score_is_leave_one_out_cider():
    # "red kite" scores 249.85 against KITE and vice versa. CATS has no n-gram in common with them.
    scorer = make_scorer([[KITE, "red kite", CATS], ["lone word"]])
    np.testing.assert_allclose(scorer.compute_human_cider(), [2 * 249.85 / 6, np.inf], atol=0.01)


@given(st.lists(EXAMPLES, min_size=2, max_size=6), st.data())
def test_sentence_score_is_independent_of_the_batch(corpus, data):
    candidates, references = zip(*corpus, strict=True)
    scorer = make_scorer(references, ["cider", "rouge_l"])
    per_image = scorer(candidates).per_image
    images = data.draw(st.lists(st.integers(0, len(corpus) - 1), min_size=1, max_size=9))
    scores = scorer.score_sentences(images, [candidates[image] for image in images])
    np.testing.assert_allclose(
        100 * scores, [per_image["cider"][images], per_image["rouge_l"][images]]
    )


def test_sentence_bleu_is_smoothed_as_in_the_jitted_reward():
    # The smoothed precisions are 4/5, (2+1)/(4+1), (1+1)/(3+1) and (0+1)/(2+1).
    scores = make_scorer([[KITE], [CATS]], ["bleu", "bleu1"]).score_sentences(
        [0], ["red kite above blue hills"]
    )
    np.testing.assert_allclose(scores[:, 0], [(4 / 5 * 3 / 5 * 2 / 4 / 3) ** 0.25, 4 / 5])
    index, images, lengths = (
        ngrams.build_ngram_index([[[0, 1, 2, 3, 4]]]),
        np.array([0]),
        np.array([[5]]),
    )
    matches = ngrams.match_ngrams(index, images, np.array([[[0, 1, 2, 9, 4]]]), lengths)
    assert bleu.compute_sentence_bleu(index, images, matches, lengths) == pytest.approx(
        scores[0, 0]
    )


@pytest.mark.parametrize(
    ("name", "column"), [("bleu", "bleu4"), ("bleu2", "bleu2"), ("cider",) * 2]
)
def test_first_name_determines_the_column(name, column):
    scorer = make_scorer([[KITE], [CATS]], [name, "rouge_l"])
    assert (scorer.column, scorer.sign) == (column, 1)


def test_default_metrics_index_and_match_only_once(monkeypatch):
    monkeypatch.setattr(
        ngrams, "build_ngram_index", index_mock := Mock(wraps=ngrams.build_ngram_index)
    )
    monkeypatch.setattr(ngrams, "match_ngrams", match_mock := Mock(wraps=ngrams.match_ngrams))
    make_scorer([[KITE], [CATS]])([KITE, CATS])
    assert (index_mock.call_count, match_mock.call_count) == (1, 1)


def test_one_image_with_many_references_does_not_pad_the_others():
    def measure_peak_bytes(first_references):
        scorer = make_scorer([first_references, *[[KITE, CATS, BOAT]] * 2000])
        tracemalloc.start()
        scorer([KITE] * 2001)
        scorer.compute_human_cider()
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_bytes([KITE] * 100) < 3 * measure_peak_bytes([KITE])


def test_unknown_metric_error_lists_the_available_metrics():
    with pytest.raises(InputError, match=r"'spice'.*meteor, chair"):
        make_scorer([[KITE], [CATS]], ["spice"])
