import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.tree_util import Partial
from scipy import special

import decoding

pytestmark = pytest.mark.slow

VOCAB_SIZE, MAX_LENGTH, STATE_COUNT = 4, 3, 7
BOS, END_TOKENS = 0, [0, 3]
LOGITS = np.random.default_rng(0).normal(size=(STATE_COUNT, 4 + MAX_LENGTH, VOCAB_SIZE))
LOGITS = LOGITS.astype(np.float32)


def step_automaton(state, tokens, position):
    """The logits depend on all previous tokens and on the position."""
    state = (3 * state + tokens) % STATE_COUNT
    return jnp.asarray(LOGITS)[state, position], state


def compute_reference_log_prob(prompt, continuation):
    """Returns the log-probability of `continuation` followed by any of `END_TOKENS`."""
    state, log_prob, tokens = 0, 0, [BOS, *prompt, *continuation]
    for position, token in enumerate(tokens):
        state = (3 * state + token) % STATE_COUNT
        if position >= len(prompt):
            targets = tokens[position + 1 : position + 2] or END_TOKENS
            log_prob += special.logsumexp(special.log_softmax(LOGITS[state, position])[targets])
    return log_prob


@given(st.lists(st.lists(st.integers(0, 3), max_size=3), min_size=3, max_size=3))
def test_prompted_search_with_two_end_tokens_matches_enumeration(prompts):
    eos, *other_eos_ids = END_TOKENS
    step = decoding.with_ends(Partial(step_automaton), eos, other_eos_ids)
    space = {"step": step, "state": jnp.zeros(3, int), "bos": BOS, "eos": eos}
    padded_prompts = [prompt + [-1] * (3 - len(prompt)) for prompt in prompts]
    space = decoding.with_prompts(space | {"max_length": MAX_LENGTH}, padded_prompts)
    hypotheses = decoding.beam_search(**space, width=16, constraint=decoding.no_repeat(1))
    hypotheses = jax.device_get(hypotheses)

    texts = [text for size in range(MAX_LENGTH) for text in itertools.permutations([1, 2], size)]
    for row, prompt in enumerate(prompts):
        lengths = hypotheses.lengths[row][hypotheses.finished[row]]
        actual = {
            tuple(hypotheses.tokens[row, slot, : length - 1]): hypotheses.log_probs[row, slot]
            for slot, length in enumerate(lengths)
        }
        expected = {text: compute_reference_log_prob(prompt, text) for text in texts}
        assert actual == pytest.approx(expected, abs=1e-4)
