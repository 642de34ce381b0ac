import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from captioner.config import CrossEntropy
from captioner.models.vocabulary import EOS
from captioner.training.objectives import xe
from captioner.training.references import (
    Batch,
    encode_references,
    get_sampling_probability,
    mix_in_samples,
)
from captioner.training.train_step import accumulate_gradients
from captioner.training.validation import compute_mean_loss
from tests.tiny import make_random_model, make_stage_context

KEY = jax.random.key(0)


def make_loss_fn(model, **settings):
    """Returns the XE loss for rows of up to 6 tokens."""
    stage = CrossEntropy(dropout=0, feature_dropout=0, **settings)
    functions = xe.objective(make_stage_context(stage, model, None, [["a b c d e"]]))
    return jax.jit(functools.partial(functions.loss_fn, model))


def compute_unpacked_losses(model, features, captions, label_smoothing):
    """Returns Optax's loss for each token of `(image, tokens)` pairs, one caption at a time."""
    network, losses = model.architecture.build_network(model.weights), []

    @jax.jit
    def compute_logits(image_features, inputs):
        return network(network.encode(image_features), inputs, np.arange(3)[None])[0][0]

    for image, caption in captions:
        padded = [*caption, EOS, EOS][:3]
        logits = compute_logits(features[image : image + 1], np.array([[EOS, *padded[:-1]]]))
        targets = optax.smooth_labels(np.eye(7)[padded], label_smoothing)
        losses += optax.softmax_cross_entropy(logits, targets)[: len(caption)].tolist()
    return losses


@pytest.mark.slow
def test_packed_loss_equals_smoothed_cross_entropy_of_separate_captions():
    model, features = make_random_model(images=2)
    tokens = np.array([[[2, 3, EOS], [4, EOS, EOS]], [[5, 6, 2], [3, 3, 3]]])
    batch = Batch(features, tokens, lengths=np.array([[3, 2], [3, 0]]))
    actual, _ = make_loss_fn(model, label_smoothing=0.2)(model.weights, batch, KEY, 0)
    captions = [(0, [2, 3, EOS]), (0, [4, EOS]), (1, [5, 6, 2])]
    expected = np.mean(compute_unpacked_losses(model, features, captions, label_smoothing=0.2))
    assert actual == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_validation_loss_is_the_mean_over_all_tokens_despite_batch_padding():
    model, features = make_random_model(images=3, layers=1)
    references = [["a b", "c"], ["d e"], ["b"]]
    rows = encode_references(model, references)
    actual = compute_mean_loss(model, features, rows, batch_size=len(rows.images) - 1)
    captions = [(0, [2, 3, EOS]), (0, [4, EOS]), (1, [5, 6, EOS]), (2, [3, EOS])]
    expected = np.mean(compute_unpacked_losses(model, features, captions, label_smoothing=0))
    assert actual == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_doubly_stochastic_penalty_is_added_for_each_caption():
    tokens, lengths = np.array([[[2, 3, EOS], [4, EOS, EOS], [5, 5, 5]]]), np.array([[3, 2, 0]])
    losses = []
    for weight in (0.0, 0.5):
        model, features = make_random_model(
            images=1, kind="show_attend_tell", attention_penalty=weight
        )
        loss, _ = make_loss_fn(model)(model.weights, Batch(features, tokens, lengths), KEY, 0)
        losses.append(loss)
    network, expected = model.architecture.build_network(model.weights), 0
    for inputs in ([EOS, 2, 3], [EOS, 4]):
        positions = np.arange(len(inputs))[None]
        _, attention = network(network.encode(features), np.array([inputs]), positions)
        expected += 0.5 * ((1 - attention[0].sum(axis=0)) ** 2).sum()
    assert losses[1] - losses[0] == pytest.approx(float(expected) / 5, abs=1e-5)


@pytest.mark.slow
def test_accumulated_microbatches_give_the_full_batch_gradient():
    model, features = make_random_model(images=6, layers=1)
    tokens = np.random.default_rng(0).integers(0, 7, (6, 2, 3))
    batch = Batch(features, tokens, np.array([[3, 2], [1, 0], [0, 0], [3, 3], [2, 1], [0, 0]]))
    differentiate = jax.grad(make_loss_fn(model), has_aux=True)
    compute_gradients = functools.partial(differentiate, model.weights, epoch=0)
    accumulate = jax.jit(accumulate_gradients, static_argnums=(0, 3))
    expected = accumulate(compute_gradients, batch, KEY, 1)
    actual = accumulate(compute_gradients, batch, KEY, 3)  # the third microbatch is all padding
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), actual, expected)


def test_sampling_probability_increases_in_steps_up_to_its_maximum():
    stage = CrossEntropy(sampling_max=0.25)
    probabilities = [get_sampling_probability(stage, epoch) for epoch in (0, 4, 5, 14, 99)]
    np.testing.assert_allclose(probabilities, [0, 0, 0.05, 0.1, 0.25])


def test_a_sampled_input_is_conditioned_on_the_mixed_prefix():
    def predict_successor(state, tokens, position):
        return 100 * jax.nn.one_hot(tokens + 1, 64), state

    space = {"step": predict_successor, "state": jnp.zeros(200), "bos": 0, "eos": 0}
    references = jnp.broadcast_to(jnp.array([10, 20, 30, 40]), (200, 5, 4))
    mixed = np.asarray(mix_in_samples(space, references, 0.3, jax.random.key(0)))
    is_sampled = mixed != references
    previous = np.pad(mixed[..., :-1], ((0, 0), (0, 0), (1, 0)))
    assert is_sampled.mean() == pytest.approx(0.3, abs=0.03)
    np.testing.assert_array_equal(mixed[is_sampled], previous[is_sampled] + 1)
