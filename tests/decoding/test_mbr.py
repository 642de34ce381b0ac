import math

import jax
import numpy as np
import pytest

import decoding
from tests.decoding.toy_models import NON_MONOTONIC, decode_texts, enumerate_sequences, make_space

pytestmark = pytest.mark.slow


def match_first_tokens(candidates, samples):
    return candidates.tokens[:, :, None, 0] == samples.tokens[:, None, :, 0]


def test_mbr_ranks_by_expected_utility_with_empty_slots_last():
    first_token_probs = {"a": 0.5, "b": 0.2, "c": 0.3}
    toy = NON_MONOTONIC | {"": first_token_probs}
    space = make_space(toy) | {"max_length": 5}
    candidates = decoding.beam_search(**space, width=20)
    samples = decoding.sample(**space, key=jax.random.key(0), width=20_000)
    actual = jax.device_get(decoding.minimum_bayes_risk(candidates, samples, match_first_tokens))

    texts = decode_texts(actual)
    assert "".join(text[0] for text in texts) == "aaaacccbbbbbb"
    expected_scores = [first_token_probs[text[0]] for text in texts] + [-math.inf] * 7
    np.testing.assert_allclose(actual.scores[0], expected_scores, atol=0.015)
    log_probs = dict(enumerate_sequences(toy, 5))
    expected_log_probs = [log_probs[text] for text in texts]
    np.testing.assert_allclose(actual.log_probs[0, :13], expected_log_probs, atol=1e-5)
