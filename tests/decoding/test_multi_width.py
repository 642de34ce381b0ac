import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import decoding
from tests.decoding.toy_models import NON_MONOTONIC, SEEDS, add_ties, make_random_toy, make_space

pytestmark = pytest.mark.slow

WIDTHS, MAX_LENGTH = (1, 2, 4), 4
ALPHAS = st.sampled_from([0.0, 0.7, 2.0])
OPTIONS = {
    "default": {},
    "constrained": {"constraint": decoding.no_repeat(1), "count": 1},
    "keep_live": {"rule": decoding.keep_live},
}


@functools.cache
def make_random_space(seed):
    """Returns a batch of 8 toys, of which the last 4 have many ties."""
    toys = [make_random_toy(seed + row, MAX_LENGTH) for row in range(8)]
    return make_space(*toys[:4], *map(add_ties, toys[4:])) | {"max_length": MAX_LENGTH}


@pytest.mark.parametrize("slots", [4, 7])
@pytest.mark.parametrize("name", OPTIONS)
@given(seed=SEEDS, alpha=ALPHAS)
def test_complete_trellises_match_explore(name, slots, seed, alpha):
    space = make_random_space(seed) | OPTIONS[name] | {"length_penalties": [decoding.gnmt(alpha)]}
    beams = jax.device_get(decoding.explore_widths(**space, widths=WIDTHS, slots=slots))
    for width, (actual, is_complete) in zip(WIDTHS, beams, strict=True):
        expected = jax.device_get(decoding.explore(**space, width=width))
        assert is_complete.all() or (slots < sum(WIDTHS) and width < max(WIDTHS))
        np.testing.assert_array_equal(
            actual.log_probs[is_complete], expected.log_probs[is_complete]
        )
        node_mask = is_complete[:, None, None] & np.isfinite(expected.log_probs)
        np.testing.assert_array_equal(actual.tokens[node_mask], expected.tokens[node_mask])
        np.testing.assert_array_equal(actual.parents[node_mask], expected.parents[node_mask])


@pytest.mark.parametrize(("slots", "expected"), [(2, [False, True]), (3, [True, True])])
def test_greedy_prefix_outside_the_wider_beam_requires_an_extra_slot(slots, expected):
    space = make_space(NON_MONOTONIC) | {"max_length": MAX_LENGTH}
    beams = decoding.explore_widths(**space, widths=(1, 2), slots=slots)
    assert [is_complete.item() for _, is_complete in beams] == expected


@given(seed=SEEDS, alpha=ALPHAS)
def test_wider_beams_return_a_hypothesis_that_exceeds_best_dropped(seed, alpha):
    space, penalty = make_random_space(seed), decoding.gnmt(alpha)
    trellis = decoding.explore(**space, width=2, length_penalties=[penalty])
    best = jax.device_get(decoding.rank(trellis, count=1, eos=0, length_penalty=penalty))
    pruned_bound = np.asarray(jax.jit(decoding.best_dropped)(trellis, penalty))
    is_optimal = best.finished[:, 0] & (best.scores[:, 0] > pruned_bound)
    for width in (3, 4, 16):
        wider = jax.device_get(decoding.beam_search(**space, width=width, length_penalty=penalty))
        np.testing.assert_array_equal(wider.tokens[is_optimal, 0], best.tokens[is_optimal, 0])


@pytest.mark.parametrize("narrow_slots", [None, 2])
@given(seed=SEEDS, alphas=st.sampled_from([(0.0, 0.0), (0.7, 0.0), (2.0, 0.7)]))
def test_pruning_leaves_each_beams_best_hypothesis_unchanged(narrow_slots, seed, alphas):
    space, penalties = make_random_space(seed), list(map(decoding.gnmt, alphas))
    options = {"widths": WIDTHS, "slots": 7, "prune": True, "narrow_slots": narrow_slots}
    beams = decoding.explore_widths(**space, **options, length_penalties=penalties)
    for width, (trellis, _) in zip(WIDTHS, beams, strict=True):
        for penalty in penalties:
            actual = decoding.rank(trellis, count=1, eos=0, length_penalty=penalty)
            expected = decoding.beam_search(**space, width=width, length_penalty=penalty)
            expected = jax.device_get(expected)
            np.testing.assert_array_equal(actual.tokens, expected.tokens[:, :1])
            np.testing.assert_allclose(actual.scores, expected.scores[:, :1], rtol=1e-6)


def test_pruning_does_not_extend_a_hypothesis_that_cannot_win():
    toy = {"": {"a": 0.6, "E": 0.3, "b": 0.1}, "a": {"x": 0.9, "y": 0.1}}
    space = make_space(toy) | {"max_length": MAX_LENGTH, "widths": (3,), "slots": 3}

    def get_second_step_parents(prune):
        beams = decoding.explore_widths(**space, length_penalties=[decoding.gnmt(0.0)], prune=prune)
        ((trellis, _),) = jax.device_get(beams)
        return set(trellis.parents[0, 1][np.isfinite(trellis.log_probs[0, 1])].tolist())

    assert get_second_step_parents(prune=False) == {0, 2}  # "a" and "b"
    assert get_second_step_parents(prune=True) == {0}


def test_pruning_with_count_above_one_raises():
    options = {"widths": WIDTHS, "slots": 7, "length_penalties": [decoding.gnmt(0.0)]}
    with pytest.raises(ValueError, match="prune=True requires count=1"):
        decoding.explore_widths(**make_random_space(0), **options, prune=True, count=2)
