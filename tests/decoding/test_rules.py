import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from jax.tree_util import Partial

import decoding
from tests.decoding import transformers_reference as reference
from tests.decoding.toy_models import (
    GREEDY_SUBOPTIMAL,
    LETTERS,
    SEEDS,
    assert_hypotheses_equal,
    decode_texts,
    extend_prefixes,
    make_random_toy,
    make_space,
    rank_sequences,
    sort_by_log_prob,
    split_finished,
)


def test_keep_live_finds_a_hypothesis_that_the_default_rule_prunes():
    space = make_space(GREEDY_SUBOPTIMAL)
    actual = decoding.beam_search(**space, width=2, max_length=5, rule=decoding.keep_live)
    assert decode_texts(actual) == ["aE", "bdE"]
    np.testing.assert_allclose(actual.log_probs, [[-1.3093, -1.4271]], atol=1e-4)


@pytest.mark.slow
def test_keep_live_matches_transformers_generate():
    def step(transition_logits, state, tokens, position):
        return transition_logits[position, tokens], state

    records = json.loads(reference.RECORDING_PATH.read_text())
    for (seed, width, alpha), (tokens, scores) in zip(reference.CASES, records, strict=True):
        actual = decoding.beam_search(
            Partial(step, reference.make_transition_logits(seed)),
            jnp.zeros(1),
            width=width,
            max_length=reference.MAX_LENGTH,
            bos=reference.BOS,
            eos=reference.EOS,
            length_penalty=decoding.power(alpha),
            rule=decoding.keep_live,
        )
        assert decode_texts(actual) == ["".join(LETTERS[token] for token in row) for row in tokens]
        np.testing.assert_allclose(actual.scores, [scores], atol=1e-4)


def run_reference_pruned_beam(
    toy, width, ratio=0.0, difference=math.inf, word_ratio=0.0, children=math.inf
):
    """Returns the hypotheses of a pruned beam, and the number of prefixes that it expanded."""
    live, finished, expansion_count = [("", 0.0)], [], 0
    for _ in range(5):
        expansion_count += len(live)
        candidates = sort_by_log_prob(extend_prefixes(toy, live))[:width]
        token_probs = {text: toy[text[:-1]][text[-1]] for text, _ in candidates}
        selected = candidates[:1] + [
            (text, log_prob)
            for rank, (text, log_prob) in enumerate(candidates[1:], 1)
            if math.exp(log_prob) >= ratio * math.exp(candidates[0][1])
            and log_prob >= candidates[0][1] - difference
            and token_probs[text] >= word_ratio * max(token_probs.values())
            and sum(other[:-1] == text[:-1] for other, _ in candidates[:rank]) < children
        ]
        newly_finished, live = split_finished(selected)
        finished += newly_finished
    return finished + live, expansion_count


@pytest.mark.slow
@pytest.mark.parametrize(
    "thresholds", [{}, {"ratio": 0.4}, {"difference": 1.5}, {"word_ratio": 0.5}, {"children": 2}]
)
@given(seed=SEEDS)
def test_pruned_beam_matches_reference_hypotheses_and_expansion_count(thresholds, seed):
    toy, rule = make_random_toy(seed, 5), decoding.pruned(**thresholds)
    trellis = decoding.explore(**make_space(toy), width=5, max_length=5, rule=rule)
    actual = jax.device_get(decoding.rank(trellis, count=5, eos=0))
    expected, expansion_count = run_reference_pruned_beam(toy, 5, **thresholds)
    assert_hypotheses_equal(actual, rank_sequences(expected)[:5])
    assert actual.expansions[0, 0] == expansion_count


def test_only_the_default_rule_supports_exact_pruning():
    rules = [decoding.likeliest, Partial(decoding.likeliest), decoding.keep_live, decoding.pruned()]
    assert list(map(decoding.supports_exact_pruning, rules)) == [True, True, False, False]
