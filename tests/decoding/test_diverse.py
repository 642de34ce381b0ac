from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import decoding
from tests.decoding.toy_models import (
    GREEDY_SUBOPTIMAL,
    SEEDS,
    assert_hypotheses_equal,
    extend_prefixes,
    make_random_toy,
    make_space,
    rank_sequences,
    split_finished,
)

pytestmark = pytest.mark.slow


def run_reference_diverse_beam(toy, groups, group_width, diversity, alpha):
    live, finished = [[("", 0.0)] for _ in range(groups)], [[] for _ in range(groups)]
    for _ in range(5):
        token_counts = Counter()
        for group in range(groups):
            candidates = extend_prefixes(toy, live[group])
            candidates.sort(key=lambda pair: diversity * token_counts[pair[0][-1]] - pair[1])
            selected = candidates[:group_width]
            token_counts.update(text[-1] for text, _ in selected)
            newly_finished, live[group] = split_finished(selected)
            finished[group] += newly_finished
    group_results = [
        (text, log_prob)
        for group in range(groups)
        for text, log_prob, _ in rank_sequences(finished[group] + live[group], alpha)[:group_width]
    ]
    return rank_sequences(group_results, alpha)


@given(SEEDS, st.sampled_from([(1, 3), (3, 1), (3, 2)]), st.sampled_from([0.0, 0.8, 5.0]))
def test_diverse_beam_search_matches_reference(seed, shape, diversity):
    (groups, group_width), toys = shape, [make_random_toy(seed + row, 5) for row in range(2)]
    actual = decoding.diverse_beam_search(
        **make_space(*toys),
        width=groups * group_width,
        groups=groups,
        diversity=diversity,
        max_length=5,
        length_penalty=decoding.gnmt(0.6),
    )
    for row, toy in enumerate(toys):
        expected = run_reference_diverse_beam(toy, groups, group_width, diversity, 0.6)
        assert_hypotheses_equal(actual, expected, row)


def test_diversity_penalty_separates_groups_without_changing_scores():
    actual = decoding.diverse_beam_search(
        **make_space(GREEDY_SUBOPTIMAL), width=2, groups=2, diversity=100, max_length=5
    )
    assert_hypotheses_equal(actual, [("bdE", -1.427116, -1.427116), ("acxE", -1.801810, -1.801810)])


def test_width_not_divisible_by_groups_raises():
    space = make_space(GREEDY_SUBOPTIMAL)
    with pytest.raises(ValueError, match="width=5 must be divisible by groups=2"):
        decoding.diverse_beam_search(**space, width=5, groups=2, diversity=1, max_length=5)
