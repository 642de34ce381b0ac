import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from jax.tree_util import Partial

import decoding
from tests.decoding.toy_models import (
    LETTERS,
    SEEDS,
    assert_hypotheses_equal,
    compute_gnmt_score,
    make_random_toy,
    make_space,
    rank_sequences,
    run_reference_beam,
)

# Each length penalty is paired with its reference formula.
PENALTIES = {
    "power": (decoding.power(0.8), lambda text, log_prob: log_prob / len(text) ** 0.8),
    "word_reward": (
        decoding.word_reward(1.5, 3.5),
        lambda text, log_prob: log_prob + 1.5 * min(len(text), 3.5),
    ),
    "bp_norm": (
        decoding.bp_norm(4),
        lambda text, log_prob: log_prob / len(text) + min(1 - 4 / len(text), 0),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PENALTIES)
@given(seed=SEEDS)
def test_early_stopping_matches_a_full_length_search(name, seed):
    (penalty, compute_score), toy = PENALTIES[name], make_random_toy(seed, 5)
    actual = decoding.beam_search(**make_space(toy), width=3, max_length=5, length_penalty=penalty)
    expected = rank_sequences(run_reference_beam(toy, 3, 5), compute_score=compute_score)[:3]
    assert_hypotheses_equal(actual, expected)


def step_with_attention(toy_step, attention_by_token, state, tokens, position):
    nodes, cumulative_attention = state
    logits, nodes = toy_step(nodes, tokens, position)
    return logits, (nodes, cumulative_attention + attention_by_token[tokens % 4])


def get_cumulative_attention(state):
    return state[1]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_coverage_penalty_uses_the_attention_of_each_hypothesis(seed):
    toy = make_random_toy(seed, 5)
    space, attention_by_token = make_space(toy), np.random.default_rng(seed).dirichlet([1, 1, 1], 4)

    def compute_score(text, log_prob):
        attention = sum(attention_by_token[LETTERS.index(token)] for token in "E" + text[:-1])
        coverage = np.log(np.minimum(attention, 1)).sum()
        return compute_gnmt_score(text, log_prob, 0.6) + 0.4 * coverage

    actual = decoding.beam_search(
        Partial(step_with_attention, space["step"], attention_by_token),
        (space["state"], jnp.zeros((1, 3))),
        width=3,
        max_length=5,
        bos=0,
        eos=0,
        length_penalty=decoding.gnmt(0.6),
        state_penalty=decoding.coverage(0.4, get_cumulative_attention),
    )
    expected = rank_sequences(run_reference_beam(toy, 3, 5), compute_score=compute_score)[:3]
    assert_hypotheses_equal(actual, expected)
