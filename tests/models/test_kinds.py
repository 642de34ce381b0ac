"""Properties that every built-in network must have."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

import decoding
from captioner.config import MODEL_KINDS
from captioner.models.ensemble import make_ensemble
from captioner.models.kv_cache import MAX_MASKED_WIDTH
from captioner.models.packing import pack_captions
from captioner.models.vocabulary import UNK
from tests.tiny import make_random_model

pytestmark = pytest.mark.slow

STRATEGIES = {
    "greedy": decoding.greedy,
    "beam": functools.partial(decoding.beam_search, width=7, length_penalty=decoding.gnmt(0.7)),
    "wide beam": functools.partial(decoding.beam_search, width=MAX_MASKED_WIDTH + 1),
    "keep live": functools.partial(decoding.beam_search, width=3, rule=decoding.keep_live),
    "diverse": functools.partial(decoding.diverse_beam_search, width=6, groups=3, diversity=1.0),
    "exact": functools.partial(
        decoding.exact_search, budget=64, length_penalty=decoding.word_reward(3.0, 4)
    ),
    "nucleus": functools.partial(decoding.sample, width=4, key=jax.random.key(0), top_p=0.8),
}


def make_model(kind, layers=1, has_encoder=False):
    """Tests share these few architectures, so that each initialization compiles once."""
    encoder_layers = 2 if kind == "m2" else int(has_encoder and kind == "transformer")
    return make_random_model(kind=kind, layers=layers, encoder_layers=encoder_layers)


def compute_log_probs(model, features, hypotheses):
    """Returns the log-probabilities of `hypotheses` under teacher forcing."""
    tokens, lengths = hypotheses.tokens, hypotheses.lengths
    packed = pack_captions(tokens, lengths, tokens[0].size, model.tokenizer.bos)
    return model.run_teacher_forcing(features, packed, lengths.shape[1]).log_probs


def search_and_rescore(strategy, model, features):
    @jax.jit
    def run_search(model, features):
        space = model.build_search_space(features)
        hypotheses = STRATEGIES[strategy](**space, constraint=decoding.ban([UNK]))
        return hypotheses, compute_log_probs(model, features, hypotheses)

    return jax.device_get(run_search(model, features))


@pytest.mark.parametrize(
    ("kind", "strategy"),
    [("transformer", strategy) for strategy in STRATEGIES]
    + [(kind, "beam") for kind in MODEL_KINDS if kind != "transformer"]
    + [("att2in", "exact")],  # m2 has the Transformer's cache, and the LSTMs share one state type
)
def test_cached_decoding_equals_teacher_forcing_on_packed_captions(kind, strategy):
    model, features = make_model(kind, 2 if (kind, strategy) == ("transformer", "beam") else 1)
    features[::2, -1] = np.nan  # pads the last region of every other image

    hypotheses, log_probs = search_and_rescore(strategy, model, features)
    np.testing.assert_allclose(hypotheses.log_probs, log_probs, atol=1e-4)
    assert hypotheses.lengths.max() > 1
    assert (hypotheses.tokens != UNK).all()


@pytest.mark.parametrize("kind", ["m2", "att2in", "show_attend_tell"])
def test_bfloat16_with_xla_optimizations_is_close_to_float32(kind):
    float32_model, features = make_random_model(
        kind=kind, layers=1, encoder_layers=int(kind == "m2")
    )
    architecture = dataclasses.replace(float32_model.architecture, precision="bfloat16")
    bfloat16_model = dataclasses.replace(float32_model, architecture=architecture)
    jax.config.update("jax_disable_most_optimizations", False)
    try:
        hypotheses, rescored_log_probs = search_and_rescore("beam", bfloat16_model, features)
    finally:
        jax.config.update("jax_disable_most_optimizations", True)
    expected = np.asarray(jax.jit(compute_log_probs)(float32_model, features, hypotheses))
    for actual in (hypotheses.log_probs, rescored_log_probs):
        np.testing.assert_allclose(actual, expected, rtol=0.03, atol=0.03)
        assert (actual != expected).any()


def test_ensemble_decoding_equals_teacher_forcing_and_differs_from_a_member():
    (first, features), (second, _) = make_model("transformer"), make_model("att2in")
    hypotheses, log_probs = search_and_rescore(
        "beam", make_ensemble([first, second]), [features] * 2
    )
    np.testing.assert_allclose(hypotheses.log_probs, log_probs, atol=1e-4)
    member_log_probs = jax.jit(compute_log_probs)(first, features, hypotheses)
    assert not np.allclose(log_probs, member_log_probs, atol=0.01)


@pytest.mark.parametrize("kind", ["transformer", "att2in"])
def test_cumulative_attention_sums_to_the_length_and_is_reordered_with_the_beam(kind):
    @jax.jit
    def run_search(model, features):
        space = model.build_search_space(features)

        def rescore_with(state_penalty):
            tokens, lengths = hypotheses.tokens, hypotheses.lengths
            return decoding.rescore(
                **space, state_penalty=state_penalty, tokens=tokens, lengths=lengths
            )[0]

        def sum_attention(state):
            return model.get_cumulative_attention(state).sum(axis=-1)

        coverage = decoding.coverage(0.5, model.get_cumulative_attention)
        hypotheses = decoding.beam_search(**space, width=4, state_penalty=coverage)
        return hypotheses, rescore_with(coverage), rescore_with(sum_attention)

    hypotheses, with_coverage, with_sum = jax.device_get(run_search(*make_model(kind)))
    np.testing.assert_allclose(hypotheses.scores, with_coverage.scores, atol=1e-4)
    np.testing.assert_allclose(with_sum.log_probs - with_sum.scores, hypotheses.lengths, atol=1e-4)


@pytest.mark.parametrize("kind", MODEL_KINDS)
def test_padded_regions_affect_neither_logits_nor_coverage(kind):
    model, features = make_model(kind, has_encoder=True)
    features[:, -1], features[:, -1, 0] = 1e4, np.nan
    region_count = features.shape[1]
    unpadded_params = {
        name: param[:-1] if name.startswith("regions.") and len(param) == region_count else param
        for name, param in jax.device_get(model.weights).items()
    }
    tokens = np.random.default_rng(0).integers(7, size=(4, len(features), 3))

    @jax.jit
    def decode_tokens(params, features):
        space = model.with_weights(params).build_search_space(features)

        def run_step(state, inputs):
            logits, state = space["step"](state, *inputs)
            return state, (logits, decoding.coverage(1, model.get_cumulative_attention)(state))

        state = space["layout"].tile(space["state"], tokens.shape[-1])
        return jax.lax.scan(run_step, state, (tokens, np.arange(len(tokens))))[1]

    actual = decode_tokens(model.weights, features)
    expected = decode_tokens(unpadded_params, features[:, :-1])
    for actual_values, expected_values in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_values, expected_values, atol=1e-4, equal_nan=False)


@pytest.mark.parametrize("kind", MODEL_KINDS)
def test_every_trainable_parameter_gets_a_gradient(kind):
    model, features = make_model(kind, has_encoder=True)
    tokens, positions = np.array([[0, 2, 3]] * len(features)), np.arange(3)[None]

    def compute_loss(params):
        network = model.architecture.build_network(params)
        logits, _ = network(network.encode(features), tokens, positions)
        return jax.nn.logsumexp(logits, axis=-1).sum()

    gradients = jax.device_get(jax.jit(jax.grad(compute_loss))(model.weights))
    # Softmax is invariant to the key bias, and the feature statistics are frozen.
    exempt_patterns = ["key.bias", "mean", "deviation"]
    if kind == "att2in":  # its LSTM starts from zeros, not from the summary
        exempt_patterns += ["summar"]
    if kind == "show_attend_tell_hard":  # only REINFORCE trains its attention
        exempt_patterns += ["key", "query", "score", "baseline"]
    untrained_names = {name for name, gradient in gradients.items() if not gradient.any()}
    assert not {name for name in untrained_names if not any(p in name for p in exempt_patterns)}
