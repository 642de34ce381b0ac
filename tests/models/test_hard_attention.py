"""Checks hard attention's sampling and gradient by enumerating every sequence of regions."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from captioner.config import CrossEntropy
from captioner.models.dropout import NO_DROPOUT, Dropout
from captioner.models.packing import pack_captions
from captioner.training.optimizer import make_optimizer
from captioner.training.stage_graph import load_objective
from tests.tiny import make_batch, make_random_model, make_stage_context

pytestmark = pytest.mark.slow

BASELINE_NAME, INITIAL_BASELINE = "baseline_moving_average", -1.5
ENTROPY_WEIGHT, SOFT_PROBABILITY = 0.3, 0.25
REGION_SEQUENCES = np.eye(3, dtype=np.float32)[list(itertools.product(range(3), repeat=3))]
"""All 27 sequences of 3 regions, one-hot."""


@pytest.fixture(scope="module")
def packed():
    return jax.jit(pack_captions, static_argnums=2)(np.array([[[2, 3, 0]]]), np.array([[3]]), 3, 0)


def make_model(soft_probability=SOFT_PROBABILITY):
    """Replaces the config after initialization, whose program other tests then share."""
    model, features = make_random_model(kind="show_attend_tell_hard", layers=1, images=1)
    config = dataclasses.replace(
        model.architecture.config,
        place_weight=1.0,
        place_entropy=ENTROPY_WEIGHT,
        soft_share=soft_probability,
    )
    architecture = dataclasses.replace(model.architecture, config=config)
    params = model.weights | {BASELINE_NAME: jnp.float32(INITIAL_BASELINE)}
    return dataclasses.replace(model, architecture=architecture, weights=params), features


def score_region_sequence(network, memory, packed, regions):
    """Returns log p(regions), log p(caption | regions), and the attention's summed entropy."""

    def run_step(carry, inputs):
        token, target, region = inputs
        weights = network.compute_attention_weights(memory, carry[0])[0, 0]
        embeddings, context = network.embedding[token[None, None]], (region @ memory.regions)[None]
        carry, output = network.step_lstm(carry, embeddings, context)
        token_log_prob = jax.nn.log_softmax(network.output(output))[0, 0, target]
        return carry, (jnp.log(weights @ region), token_log_prob, -weights @ jnp.log(weights))

    inputs = packed.inputs[0], packed.targets[0], regions
    _, step_values = jax.lax.scan(run_step, network.first(memory), inputs)
    return tuple(values.sum() for values in step_values)


def test_expected_reinforce_gradient_equals_the_exact_gradient(packed):
    model, features = make_model()

    def compute_expected_loss(params, use_estimator):
        network = model.architecture.build_network(params)
        memory = network.encode(features)

        def compute_weighted_loss(regions):
            region_log_prob, caption_log_prob, entropy = score_region_sequence(
                network, memory, packed, regions
            )
            probability = jax.lax.stop_gradient(jnp.exp(region_log_prob))
            if not use_estimator:
                entropy_bonus = ENTROPY_WEIGHT * probability * entropy
                return -jnp.exp(region_log_prob) * caption_log_prob - entropy_bonus
            forcing_noise, is_soft = 1e3 * regions[None], jnp.zeros((1, 1), bool)
            outputs = network.unroll_with_sampling(
                memory, packed, 1, NO_DROPOUT, forcing_noise, is_soft
            )
            return probability * (outputs.penalties - outputs.log_probs).sum()

        return jax.vmap(compute_weighted_loss)(REGION_SEQUENCES).sum()

    compute_gradients = jax.jit(jax.grad(compute_expected_loss), static_argnums=1)
    actual, expected = (compute_gradients(model.weights, flag) for flag in (True, False))
    assert np.abs(expected["score"]).max() > 1e-3
    for name in expected.keys() - {BASELINE_NAME}:
        np.testing.assert_allclose(actual[name], expected[name], atol=2e-5, err_msg=name)


def test_region_sequences_are_sampled_with_their_probability(packed):
    model, features = make_model()
    network = model.architecture.build_network(model.weights)

    def score_regions(regions):
        return score_region_sequence(network, network.encode(features), packed, regions)

    def sample_log_prob(key):
        return model.run_teacher_forcing(features, packed, 1, Dropout(latent_key=key)).log_probs

    region_log_probs, caption_log_probs, _ = jax.jit(jax.vmap(score_regions))(REGION_SEQUENCES)
    samples = jax.jit(jax.vmap(sample_log_prob))(jax.random.split(jax.random.key(0), 4000))
    # A sample's log-probability identifies its regions. Soft attention's matches no sequence.
    is_match = np.abs(np.asarray(samples)[:, 0] - np.asarray(caption_log_probs)) < 1e-5
    frequencies, hard_probability = is_match.mean(axis=0), 1 - SOFT_PROBABILITY
    np.testing.assert_allclose(frequencies, hard_probability * np.exp(region_log_probs), atol=0.015)
    assert frequencies.sum() == pytest.approx(hard_probability, abs=0.02)


def test_xe_step_updates_the_baseline_average_and_the_attention_parameters():
    (model, features), stage = make_model(soft_probability=0.0), CrossEntropy(epochs=1)
    functions = load_objective(stage)(make_stage_context(stage, model, features, [["a b c", "d"]]))
    batch = make_batch(functions, model, model.weights, features, [True])
    transform = make_optimizer(stage, 10)

    @jax.jit
    def run_train_step(params):
        gradients, metrics = functions.compute_gradients(model, params, batch, jax.random.key(0), 0)
        updates, _ = transform.update(gradients, transform.init(params), params)
        return optax.apply_updates(params, updates), metrics

    params, metrics = jax.device_get(run_train_step(model.weights))
    expected_baseline = 0.9 * INITIAL_BASELINE - 0.1 * metrics["cross_entropy"]
    np.testing.assert_allclose(params[BASELINE_NAME], expected_baseline, rtol=1e-5)
    assert (params["score"] != np.asarray(model.weights["score"])).all()
