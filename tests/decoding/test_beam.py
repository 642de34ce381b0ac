import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import decoding
from tests.decoding.toy_models import (
    EMPTY_MODE,
    GREEDY_SUBOPTIMAL,
    NON_MONOTONIC,
    NON_TERMINATING,
    SEEDS,
    assert_hypotheses_equal,
    decode_texts,
    enumerate_sequences,
    list_prefixes,
    make_random_toy,
    make_space,
    rank_sequences,
    run_reference_beam,
)

ALPHAS = st.sampled_from([0.0, 0.6, 1.0, 3.0, -0.5])


def run_beam_search(*toys, width, alpha=0.0, max_length=5, **options):
    options |= {"width": width, "max_length": max_length, "length_penalty": decoding.gnmt(alpha)}
    return jax.device_get(decoding.beam_search(**make_space(*toys), **options))


@given(SEEDS, st.sampled_from([1, 2, 3, 7]), ALPHAS)
def test_beam_search_matches_reference_without_early_stopping(seed, width, alpha):
    toys = [make_random_toy(seed + row, 5) for row in range(2)]
    actual = run_beam_search(*toys, width=width, alpha=alpha)
    for row, toy in enumerate(toys):
        expected = rank_sequences(run_reference_beam(toy, width, 5), alpha)[:width]
        assert_hypotheses_equal(actual, expected, row)


@given(SEEDS, ALPHAS)
def test_exhaustive_beam_matches_enumeration(seed, alpha):
    toy = make_random_toy(seed, 4)
    actual = run_beam_search(toy, width=121, alpha=alpha, max_length=4)
    assert_hypotheses_equal(actual, rank_sequences(enumerate_sequences(toy, 4), alpha))


@given(SEEDS)
def test_one_trellis_gives_the_best_hypothesis_for_every_alpha(seed):
    toy, alphas = make_random_toy(seed, 5), [0.0, 0.7, 3.0]
    penalties = [decoding.gnmt(alpha) for alpha in alphas]
    trellis = decoding.explore(
        **make_space(toy), width=3, max_length=5, count=1, length_penalties=penalties
    )
    for alpha, penalty in zip(alphas, penalties, strict=True):
        actual = decoding.rank(trellis, count=1, eos=0, length_penalty=penalty)
        assert_hypotheses_equal(actual, rank_sequences(run_reference_beam(toy, 3, 5), alpha)[:1])


def test_explore_stops_once_the_best_hypothesis_is_final():
    toy = NON_TERMINATING | {"": {"E": 0.9, "a": 0.1}}
    trellis = decoding.explore(
        **make_space(toy), width=2, max_length=9, count=1, length_penalties=[decoding.gnmt(0.6)]
    )
    assert np.isfinite(trellis.log_probs)[0].any(axis=-1).tolist() == [True] + [False] * 8


@pytest.mark.parametrize(
    ("toy", "width", "alpha", "expected_texts", "expected_scores"),
    [
        (GREEDY_SUBOPTIMAL, 1, 0.0, ["acxE"], [-1.8018]),
        (GREEDY_SUBOPTIMAL, 2, 0.0, ["aE", "acxE"], [-1.3093, -1.8018]),
        (EMPTY_MODE, 2, 0.0, ["E"], [-0.6539]),
        (EMPTY_MODE, 2, 0.6, ["abcdE"], [-0.5402]),
        (NON_MONOTONIC, 1, 0.0, ["apE"], [-2.1203]),
        (NON_MONOTONIC, 2, 0.0, ["bxiE"], [-2.6200]),
        (NON_MONOTONIC, 3, 0.0, ["apE"], [-2.1203]),
    ],
)
def test_beam_search_returns_expected_scores(toy, width, alpha, expected_texts, expected_scores):
    actual, count = run_beam_search(toy, width=width, alpha=alpha), len(expected_texts)
    assert decode_texts(actual)[:count] == expected_texts
    np.testing.assert_allclose(actual.scores[0, :count], expected_scores, atol=1e-4)


@pytest.mark.parametrize("alpha", [0.0, 0.6, 5.0])
def test_greedy_ignores_the_length_penalty(alpha):
    space = make_space(GREEDY_SUBOPTIMAL, EMPTY_MODE)
    actual = decoding.greedy(**space, max_length=5, length_penalty=decoding.gnmt(alpha))
    assert (decode_texts(actual, 0), decode_texts(actual, 1)) == (["acxE"], ["E"])


def test_length_includes_eos_and_excludes_bos():
    toy = {"a" * length: {"a": 1} for length in range(9)}
    toy[""] = {"a": np.exp(-6), "b": 1 - np.exp(-6)}
    actual = run_beam_search(toy, width=2, alpha=0.6, max_length=12)
    assert actual.lengths[0, 1] == 10
    assert actual.scores[0, 1] == pytest.approx(-3.4625, abs=1e-4)


def test_width_above_the_sequence_count_leaves_empty_slots():
    toy = {prefix: {"a": 0.5, "b": 0.3, "E": 0.2} for prefix in list_prefixes("ab", 3)}
    actual = run_beam_search(toy, width=50, max_length=3)
    texts = decode_texts(actual)
    assert actual.finished.sum() == 7
    assert (texts[0], texts[6], len(texts)) == ("E", "bbE", 15)
    np.testing.assert_allclose(actual.log_probs[0, [0, 6]], [-1.6094, -4.0174], atol=1e-4)
    assert (actual.scores[0, 15:] == -np.inf).all()


def test_truncated_hypothesis_is_marked_unfinished():
    assert_hypotheses_equal(run_beam_search(NON_TERMINATING, width=2), [("aaaaa", 0, 0)])


def test_zero_probability_hypotheses_are_excluded():
    assert_hypotheses_equal(run_beam_search({"": {"E": 1}}, width=3), [("E", 0, 0)])


def test_result_is_independent_of_the_batch_when_batch_size_equals_width():
    single = run_beam_search(GREEDY_SUBOPTIMAL, width=2)
    batched = run_beam_search(NON_TERMINATING, GREEDY_SUBOPTIMAL, width=2)
    for expected, actual in zip(single, batched, strict=True):
        np.testing.assert_array_equal(actual[1], expected[0])


def test_nan_logits_after_eos_are_ignored():
    def step(state, tokens, position):
        logits = jnp.log(jnp.array([0.4, 0.6]))
        return jnp.where((tokens == 0)[..., None], jnp.nan, logits), state

    actual = decoding.beam_search(step, jnp.zeros(1), width=3, max_length=3, bos=1, eos=0)
    assert decode_texts(actual) == ["E", "aE", "aaE"]


def test_bfloat16_logits_at_low_temperature_give_finite_float32_scores():
    def step(state, tokens, position):
        return jnp.broadcast_to(jnp.array([2, 1, 0], jnp.bfloat16), (1, 2, 3)), state

    scaled_step = decoding.with_temperature(step, 0.01)
    actual = decoding.beam_search(scaled_step, jnp.zeros(1), width=2, max_length=20, bos=0, eos=2)
    assert actual.scores.dtype == jnp.float32
    assert np.isfinite(actual.scores).all()


def test_changing_alpha_or_bound_arrays_does_not_retrace():
    traces = []

    def step(logits, state, tokens, position):
        traces.append(position)
        return logits[tokens], state

    for alpha in (0.0, 0.6, 1.0):
        bound_step = jax.tree_util.Partial(step, jnp.full((3, 3), alpha, jnp.float32))
        options = {"bos": 1, "eos": 0, "length_penalty": decoding.gnmt(alpha)}
        decoding.beam_search(bound_step, jnp.zeros(2), width=2, max_length=4, **options)
    assert len(traces) == 1


def test_zero_width_raises():
    with pytest.raises(ValueError, match="width must be at least 1"):
        run_beam_search(GREEDY_SUBOPTIMAL, width=0)
