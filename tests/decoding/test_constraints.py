import functools

import jax
import numpy as np
import pytest
from hypothesis import given

import decoding
from tests.decoding.toy_models import (
    GREEDY_SUBOPTIMAL,
    NON_MONOTONIC,
    SEEDS,
    assert_hypotheses_equal,
    decode_texts,
    make_random_toy,
    make_space,
    rank_sequences,
    run_reference_beam,
)


def has_unique_ngrams(n, text):
    ngrams = [text[start : start + n] for start in range(len(text) - n + 1)]
    return len(ngrams) == len(set(ngrams))


def fits_two_to_three_words(text):
    return len(text) > 2 if text.endswith("E") else len(text) < 4


# Each constraint is paired with a reference predicate: whether a prefix's last token is allowed.
CONSTRAINTS = {
    "ban": (decoding.ban([2]), lambda text: "b" not in text),
    "length": (decoding.words_between(2, 3, eos=0), fits_two_to_three_words),
    "unigram": (decoding.no_repeat(1), functools.partial(has_unique_ngrams, 1)),
    "bigram": (decoding.no_repeat(2), functools.partial(has_unique_ngrams, 2)),
    "trigram": (decoding.no_repeat(3), functools.partial(has_unique_ngrams, 3)),
    "ending": (decoding.no_ending_on([1, 3], eos=0), lambda text: text[-2:] not in ("aE", "cE")),
    "prefix": (decoding.start_with([2, 1]), lambda text: "ba".startswith(text[:2])),
    "combined": (
        decoding.all_of(
            decoding.words_between(2, 3, eos=0), decoding.no_ending_on([1], eos=0, max_words=3)
        ),
        lambda text: fits_two_to_three_words(text) and text[-2:] != "aE" and text[2:3] != "a",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CONSTRAINTS)
@given(seed=SEEDS)
def test_constrained_beam_matches_reference(name, seed):
    (constraint, is_allowed), toy = CONSTRAINTS[name], make_random_toy(seed, 5)
    actual = decoding.beam_search(**make_space(toy), width=4, max_length=5, constraint=constraint)
    assert_hypotheses_equal(actual, rank_sequences(run_reference_beam(toy, 4, 5, is_allowed))[:4])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "options"),
    [
        (decoding.sample, {"width": 50, "key": jax.random.key(0)}),
        (decoding.diverse_beam_search, {"width": 4, "groups": 2, "diversity": 1.0}),
        (decoding.exact_search, {"budget": 16}),
        (decoding.beam_search, {"width": 3, "rule": decoding.keep_live}),
    ],
)
def test_every_strategy_satisfies_constraints(strategy, options):
    toys = [make_random_toy(seed, 5) for seed in range(20)]
    constraint = decoding.all_of(CONSTRAINTS["combined"][0], decoding.no_repeat(1))
    hypotheses = strategy(**make_space(*toys), max_length=5, constraint=constraint, **options)
    texts = {text for row in range(20) for text in decode_texts(hypotheses, row)}
    assert len(texts) > 3
    assert texts <= {"abE", "acE", "bcE", "cbE", "abcE", "acbE", "bacE", "cabE"}


def test_no_repeat_blocks_the_first_repeated_bigram():
    toy = {"": {"a": 1}}
    toy |= {"ababab"[:length]: {"ab"[length % 2]: 0.9, "E": 0.1} for length in range(1, 6)}
    actual = decoding.greedy(**make_space(toy), max_length=6, constraint=decoding.no_repeat(2))
    assert decode_texts(actual) == ["abaE"]
    np.testing.assert_allclose(actual.log_probs, -2.5133, atol=1e-4)


def test_start_with_accepts_one_prefix_per_input():
    constraint = decoding.start_with(np.array([[2, 5], [3, -1]]))
    space = make_space(GREEDY_SUBOPTIMAL, NON_MONOTONIC)
    actual = decoding.greedy(**space, max_length=5, constraint=constraint)
    assert (decode_texts(actual, 0), decode_texts(actual, 1)) == (["beE"], ["cuE"])


def test_min_words_above_max_words_raises():
    with pytest.raises(ValueError, match="min_words=5 must not exceed max_words=4"):
        decoding.words_between(5, 4, eos=0)
