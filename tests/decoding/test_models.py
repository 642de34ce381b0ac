from hypothesis import given

import decoding
from tests.decoding.toy_models import (
    SEEDS,
    assert_hypotheses_equal,
    make_random_toy,
    make_space,
    normalize_weights,
    rank_sequences,
    run_reference_beam,
)


def make_smoothed_toy(seed):
    """A member must define every prefix that the other member can generate."""
    return {
        prefix: normalize_weights({token: probs.get(token, 0.01) for token in "Eabc"})
        for prefix, probs in make_random_toy(seed, 4).items()
    }


@given(SEEDS)
def test_ensemble_averages_member_probabilities(seed):
    first, second = make_smoothed_toy(seed), make_smoothed_toy(seed + 1)
    mean_toy = {
        prefix: {token: (first[prefix][token] + second[prefix][token]) / 2 for token in "Eabc"}
        for prefix in first
    }
    spaces = [make_space(first), make_space(second)]
    step, layout = decoding.ensemble([space["step"] for space in spaces])
    states = [space["state"] for space in spaces]
    actual = decoding.beam_search(step, states, width=3, max_length=4, bos=0, eos=0, layout=layout)
    assert_hypotheses_equal(actual, rank_sequences(run_reference_beam(mean_toy, 3, 4))[:3])
