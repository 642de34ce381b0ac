import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocoevalcap.bleu.bleu import Bleu

from captioner.metrics.diversity import (
    compute_degeneration_statistics,
    compute_diversity_statistics,
)


def split_words(*captions):
    return [caption.split() for caption in captions]


def test_degeneration_returns_expected_statistics():
    captions = split_words("a dog", "a dog", "a cat with a", "a cat and a cat", "dog dog", "")
    assert compute_degeneration_statistics(captions, {("a", "dog")}) == pytest.approx(
        {"mean_length": 2.5, "words_used": 5, "distinct": 500 / 6, "novel": 400 / 6}
        | {"repeats": 200 / 6, "dangling": 100 / 6, "empty": 1}
    )
    assert compute_degeneration_statistics(captions, None)["novel"] is None


def test_distinct_n_is_normalised_by_word_count_per_image():
    statistics = compute_diversity_statistics([split_words("a b c", "a b d"), split_words("a a")])
    assert statistics["distinct1"] == pytest.approx(50 * (4 / 6 + 1 / 2))
    assert statistics["distinct2"] == pytest.approx(50 * (3 / 6 + 1 / 2))
    assert compute_diversity_statistics([split_words("a b")])["self_bleu"] is None


CAPTIONS = st.lists(st.sampled_from("abc"), min_size=1, max_size=9)


@given(st.lists(st.lists(CAPTIONS, min_size=2, max_size=5), min_size=1, max_size=4))
def test_self_bleu_matches_leave_one_out_pycocoevalcap_bleu(caption_sets):
    candidates, references = {}, {}
    for image, captions in enumerate(caption_sets):
        texts = list(map(" ".join, captions))
        for index, text in enumerate(texts):
            candidates[image, index] = [text]
            references[image, index] = texts[:index] + texts[index + 1 :]
    expected, _ = Bleu().compute_score(references, candidates, verbose=0)
    assert compute_diversity_statistics(caption_sets)["self_bleu"] == pytest.approx(
        100 * expected[3], abs=1e-6
    )
