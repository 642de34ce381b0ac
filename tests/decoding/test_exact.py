import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import decoding
from tests.decoding.toy_models import (
    LETTERS,
    NON_MONOTONIC,
    NON_TERMINATING,
    SEEDS,
    decode_texts,
    enumerate_sequences,
    make_random_toy,
    make_space,
    normalize_weights,
    rank_sequences,
)

pytestmark = pytest.mark.slow


@given(SEEDS, st.sampled_from([1, 2, 4, 256]), st.sampled_from([0.0, 0.7, 4.0]))
def test_certified_hypothesis_is_the_global_optimum(seed, budget, alpha):
    toys = [make_random_toy(seed + row, 5) for row in range(8)]
    options = {"budget": budget, "max_length": 5, "length_penalty": decoding.gnmt(alpha)}
    actual = jax.device_get(decoding.exact_search(**make_space(*toys), **options))
    for row, toy in enumerate(toys):
        best_text, _, best_score = rank_sequences(enumerate_sequences(toy, 5), alpha)[0]
        if budget == 256:  # exceeds the number of prefixes of any length
            assert actual.certified[row, 0] == best_text.endswith("E")
        if actual.certified[row, 0]:
            assert decode_texts(actual, row) == [best_text]
            np.testing.assert_allclose(actual.scores[row, 0], best_score, atol=1e-5)


def test_insufficient_budget_is_not_certified():
    space = make_space(NON_MONOTONIC) | {"max_length": 5}
    narrow, wide = (decoding.exact_search(**space, budget=budget) for budget in (2, 16))
    assert (decode_texts(narrow), narrow.certified.item()) == (["bxiE"], False)
    assert (decode_texts(wide), wide.certified.item()) == (["apE"], True)


def test_exact_search_widens_beyond_the_initial_width():
    # The 20 most probable first tokens each have two continuations; only the 21st emits EOS next.
    first_tokens = LETTERS[1:22]
    toy = {"": normalize_weights({token: 100 - rank for rank, token in enumerate(first_tokens)})}
    toy |= {token: {"a": 0.5, "b": 0.5} for token in first_tokens[:-1]}
    space = make_space(toy, NON_MONOTONIC, NON_TERMINATING)
    actual = decoding.exact_search(**space, budget=64, max_length=5)
    assert [decode_texts(actual, row) for row in range(3)] == [["uE"], ["apE"], ["aaaaa"]]
    assert actual.certified.tolist() == [[True], [True], [False]]
