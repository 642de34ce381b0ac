import pytest
from hypothesis import given
from hypothesis import strategies as st

import decoding
from tests.decoding.toy_models import (
    NON_MONOTONIC,
    NON_TERMINATING,
    SEEDS,
    add_ties,
    decode_texts,
    enumerate_sequences,
    make_random_toy,
    make_space,
)

pytestmark = pytest.mark.slow

MAX_LENGTH = 5


def prove_from_greedy(toy, budget, **options):
    space = make_space(toy) | {"max_length": MAX_LENGTH} | options
    return decoding.prove(**space, incumbent=decoding.greedy(**space), budget=budget)


@pytest.mark.parametrize("budget", [2, 256])
@pytest.mark.parametrize(
    ("make_penalty", "bans_repeats"), [(decoding.gnmt, True), (decoding.bp_norm, False)]
)
@given(seed=SEEDS, penalty_parameter=st.sampled_from([0.0, 0.7, 4.0]), has_ties=st.booleans())
def test_prove_certifies_only_the_optimum_and_whenever_exact_search_does(
    budget, make_penalty, bans_repeats, seed, penalty_parameter, has_ties
):
    toy = make_random_toy(seed, MAX_LENGTH)
    toy = add_ties(toy) if has_ties else toy
    options = {
        "length_penalty": (penalty := make_penalty(penalty_parameter)),
        "constraint": decoding.no_repeat(1) if bans_repeats else None,
    }
    actual = prove_from_greedy(toy, budget, **options)
    log_probs = {
        text: log_prob
        for text, log_prob in enumerate_sequences(toy, MAX_LENGTH)
        if text.endswith("E") and not (bans_repeats and len(set(text)) < len(text))
    }
    if budget == 256:  # exceeds the number of prefixes of any length
        assert actual.certified == bool(log_probs)
    else:
        space = make_space(toy) | options | {"max_length": MAX_LENGTH}
        assert actual.certified >= decoding.exact_search(**space, budget=budget).certified.item()
    if actual.certified:
        scores = {text: float(penalty(log_probs[text], len(text))) for text in log_probs}
        (text,) = decode_texts(actual)
        assert scores[text] == pytest.approx(max(scores.values()), abs=1e-5)
        assert actual.scores.item() == pytest.approx(scores[text], abs=1e-5)
        assert actual.log_probs.item() == pytest.approx(log_probs[text], abs=1e-5)


def test_prove_expands_only_prefixes_that_can_beat_the_incumbent():
    actual = prove_from_greedy(NON_MONOTONIC, 16)
    assert (decode_texts(actual), actual.certified.item()) == (["apE"], True)
    greedy = decoding.greedy(**make_space(NON_MONOTONIC), max_length=MAX_LENGTH)
    # Only "", a, b, c, ap, bx and by reach the greedy output's probability of 0.12.
    assert actual.expansions.item() - greedy.expansions.item() == 1 + 3 + 3


def test_over_budget_or_unfinished_result_is_not_certified():
    assert not prove_from_greedy(NON_MONOTONIC, 2).certified
    unfinished = prove_from_greedy(NON_TERMINATING, 16)
    assert (decode_texts(unfinished), unfinished.certified.item()) == (["aaaaa"], False)


def test_prove_does_not_donate_the_callers_state():
    space, default_layout = (
        make_space(NON_MONOTONIC) | {"max_length": MAX_LENGTH},
        decoding.Layout(),
    )

    def step(state, tokens, position):
        logits, nodes = space["step"](state[1], tokens, position)
        return logits, (state[0], nodes)

    # This layout keeps the caller's array inside the tiled state.
    layout = decoding.Layout(
        tile=lambda initial, width: (initial, default_layout.tile(initial, width)),
        reorder=lambda state, parents: (state[0], default_layout.reorder(state[1], parents)),
    )
    aliasing_space = space | {"step": step, "layout": layout}
    actual = decoding.prove(**aliasing_space, incumbent=decoding.greedy(**space), budget=16)
    assert decode_texts(actual) == ["apE"]
    assert not space["state"].is_deleted()


def test_batch_size_above_one_raises():
    space = make_space(NON_MONOTONIC, NON_MONOTONIC) | {"max_length": MAX_LENGTH}
    with pytest.raises(ValueError, match="batch size of 1, got 2"):
        decoding.prove(**space, incumbent=decoding.greedy(**space), budget=4)
