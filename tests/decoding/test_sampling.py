import math
from collections import Counter

import jax
import numpy as np
import pytest

import decoding
from decoding.sampling import sample_tokens
from tests.decoding.toy_models import (
    GREEDY_SUBOPTIMAL,
    LETTERS,
    NON_MONOTONIC,
    decode_texts,
    enumerate_sequences,
    make_random_toy,
    make_space,
    normalize_weights,
)


def truncate_distribution(probs, top_k=4, top_p=1.0):
    """Applies top-k and then nucleus truncation to one next-token distribution."""
    top_tokens = sorted(probs, key=lambda token: -probs[token])[:top_k]
    target_mass, nucleus = top_p * sum(probs[token] for token in top_tokens), {}
    for token in top_tokens:
        if sum(nucleus.values()) < target_mass:
            nucleus[token] = probs[token]
    return normalize_weights(nucleus)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("temperature", "truncation"),
    [(1, {}), (0.5, {}), (1, {"top_k": 2}), (1, {"top_p": 0.7}), (2, {"top_k": 3, "top_p": 0.6})],
)
def test_sample_frequencies_match_the_exact_distribution(seed, temperature, truncation):
    toy, sample_count = make_random_toy(seed, 3), 20_000
    space = make_space(toy) | {"max_length": 3}
    space["step"] = decoding.with_temperature(space["step"], float(temperature))
    samples = decoding.sample(**space, key=jax.random.key(seed), width=sample_count, **truncation)
    texts = decode_texts(samples)

    scaled_toy = {
        prefix: normalize_weights({token: p ** (1 / temperature) for token, p in probs.items()})
        for prefix, probs in toy.items()
    }
    log_probs = dict(enumerate_sequences(scaled_toy, 3))
    np.testing.assert_allclose(samples.log_probs, [[log_probs[text] for text in texts]], atol=1e-5)
    assert samples.finished.tolist() == [[text.endswith("E") for text in texts]]

    truncated_toy = {
        prefix: truncate_distribution(probs, **truncation) for prefix, probs in scaled_toy.items()
    }
    counts, truncated_log_probs = Counter(texts), dict(enumerate_sequences(truncated_toy, 3))
    assert counts.keys() <= truncated_log_probs.keys()
    for text, log_prob in truncated_log_probs.items():
        expected_count = sample_count * math.exp(log_prob)
        assert abs(counts[text] - expected_count) < 4.5 * math.sqrt(expected_count) + 1


@pytest.mark.slow
def test_per_input_keys_make_samples_independent_of_the_batch():
    keys, options = jax.random.split(jax.random.key(0), 2), {"width": 20, "max_length": 5}
    single = decoding.sample(**make_space(GREEDY_SUBOPTIMAL), key=keys[1:], **options)
    batched = decoding.sample(**make_space(NON_MONOTONIC, GREEDY_SUBOPTIMAL), key=keys, **options)
    assert decode_texts(single) == decode_texts(batched, 1)
    assert len(set(decode_texts(single))) > 2


def test_sample_with_all_tokens_banned_becomes_an_empty_slot():
    constraint = decoding.ban([LETTERS.index(letter) for letter in "cde"])
    options = {"key": jax.random.key(0), "width": 50, "max_length": 5, "constraint": constraint}
    samples = jax.device_get(decoding.sample(**make_space(GREEDY_SUBOPTIMAL), **options))
    assert set(decode_texts(samples)) == {"aE"}
    assert 0 < samples.finished.sum() < 50
    expected = np.where(samples.finished, math.log(0.6 * 0.45), -np.inf)
    np.testing.assert_allclose(samples.log_probs, expected, atol=1e-5)


@pytest.mark.slow
def test_two_level_sampling_matches_softmax_across_blocks():
    vocab_size, grid_size = 150, 300
    logits = np.random.default_rng(0).normal(size=vocab_size).astype(np.float32)
    logits[60:70] = -np.inf
    midpoints = (np.arange(grid_size) + 0.5) / grid_size
    uniforms = np.stack(np.meshgrid(midpoints, midpoints), axis=-1).reshape(1, -1, 2)
    tiled_logits = np.broadcast_to(logits, (1, grid_size**2, vocab_size))
    tokens = jax.jit(sample_tokens)(tiled_logits, uniforms)
    frequencies = np.bincount(np.ravel(tokens), minlength=vocab_size) / grid_size**2
    np.testing.assert_allclose(frequencies, np.exp(logits) / np.exp(logits).sum(), atol=1.5e-3)
    assert not frequencies[60:70].any()


def test_extreme_uniforms_never_select_a_zero_probability_token():
    logits = np.full((1, 2, 200), -np.inf, np.float32)
    logits[..., 70:73] = 0
    uniforms = np.float32([[[0, 0], [1 - 2**-24, 1 - 2**-24]]])
    assert jax.jit(sample_tokens)(logits, uniforms).tolist() == [[70, 72]]
