import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import decoding
from tests.decoding.toy_models import SEEDS

pytestmark = pytest.mark.slow

BATCH_SIZE, VOCAB_SIZE, MAX_LENGTH = 18, 5, 8
OPTIONS = {"max_length": MAX_LENGTH, "bos": 1, "eos": 0}


def step_bigram(transitions, tokens, position):
    return jnp.take_along_axis(transitions, tokens[..., None, None], axis=2)[:, :, 0], transitions


def make_transitions(seed):
    """Returns one bigram model per input, with widely varying EOS probabilities."""
    rng = np.random.default_rng(seed)
    transitions = rng.normal(size=(BATCH_SIZE, VOCAB_SIZE, VOCAB_SIZE)).astype(np.float32)
    transitions[..., 0] += rng.normal(size=(BATCH_SIZE, 1))
    return transitions


def assert_same_hypotheses(actual, expected):
    jax.tree.map(np.testing.assert_allclose, jax.device_get(actual), jax.device_get(expected))


@pytest.mark.parametrize("compactions", [1, 2])
@given(seed=SEEDS, alpha=st.sampled_from([0.0, 0.7, 2.0]))
def test_compaction_leaves_beam_search_unchanged(compactions, seed, alpha):
    arguments = step_bigram, make_transitions(seed)
    options = OPTIONS | {"width": 2, "length_penalty": decoding.gnmt(alpha)}
    assert_same_hypotheses(
        decoding.beam_search(*arguments, **options, compactions=compactions),
        decoding.beam_search(*arguments, **options),
    )


@given(seed=SEEDS)
def test_compaction_leaves_samples_unchanged(seed):
    arguments = step_bigram, make_transitions(seed)
    options = OPTIONS | {"width": 2, "key": jax.random.key(seed)}
    assert_same_hypotheses(
        decoding.sample(*arguments, **options, compactions=2),
        decoding.sample(*arguments, **options),
    )


def test_batch_shrinks_once_most_inputs_have_finished():
    batch_sizes = []

    def step(lengths, tokens, position):
        jax.debug.callback(lambda tokens: batch_sizes.append(len(tokens)), tokens, ordered=True)
        return 9 * jax.nn.one_hot((position + 1 < lengths).astype(int), 2), lengths

    lengths = np.array([2, 5, 2, 1, 4, 2])
    hypotheses = decoding.greedy(step, lengths, **OPTIONS, compactions=1)
    assert hypotheses.lengths[:, 0].tolist() == lengths.tolist()
    jax.effects_barrier()
    assert batch_sizes == [6, 6, 2, 2, 2]
