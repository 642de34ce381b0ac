import dataclasses
import json

import jax
import numpy as np
import pytest
from huggingface_hub import try_to_load_from_cache

import decoding
from captioner import checkpoints
from captioner.checkpoints.pretrained import override_inference_settings
from captioner.evaluation.decoder import Decoder
from captioner.models import prefix_tree
from captioner.models.kv_cache import MAX_MASKED_WIDTH
from captioner.models.packing import pack_captions
from captioner.settings import override
from tests.encoders.reference import draw_test_image
from tests.pretrained import tiny
from tests.pretrained.reference import (
    BEAM_WIDTH,
    CAPTION,
    MAX_LENGTH,
    PROMPT,
    REAL_MODEL,
    REFERENCE_DIRECTORY,
)


def load_model(name, max_length=MAX_LENGTH):
    checkpoint = override_inference_settings(checkpoints.load(name), max_length=max_length)
    config = override(checkpoint.config, {"precision": "float32"})
    return dataclasses.replace(checkpoint, config=config).model


def pack_caption(tokenizer):
    tokens = np.array([[tokenizer.encode(CAPTION)]])
    return pack_captions(tokens, np.array([[tokens.size]]), tokens.size, tokenizer.bos)


def add_random_adapters(model, rng):
    adapters = model.init_params(0, None)
    return model.with_weights({n: 0.1 * rng.normal(size=w.shape) for n, w in adapters.items()})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tiny", "real"])
def test_prompt_features_logits_and_beam_match_transformers(base, tmp_path, name):
    if name == "real" and not try_to_load_from_cache(REAL_MODEL, "model.safetensors"):
        pytest.skip(f"{REAL_MODEL} is not in the Hugging Face cache")
    model = load_model(base if name == "tiny" else REAL_MODEL)
    expected = np.load(REFERENCE_DIRECTORY / f"{name}.npz")
    tokenizer, encoder = model.tokenizer, model.encoder
    draw_test_image().save(tmp_path / "image.png")
    features = encoder.load("float32")(encoder.read(tmp_path / "image.png")[None])

    @jax.jit
    def run_model(model, features, packed):
        options = {"rule": decoding.keep_live, "constraint": decoding.ban(tokenizer.barred)}
        beams = decoding.beam_search(
            **model.build_search_space(features), width=BEAM_WIDTH, **options
        )
        return model.run_teacher_forcing(features, packed, 1).logits[0], beams

    logits, beams = run_model(model, features, pack_caption(tokenizer))
    prefix, suffix = tokenizer.encode_prompt(PROMPT)
    image_tokens = [expected["prompt"][len(prefix)]] * (encoder.shape[0] - 1)
    assert expected["prompt"].tolist() == [*prefix, *image_tokens, *suffix, tokenizer.bos]
    np.testing.assert_allclose(features[0, 1:, ::8], expected["features"], atol=5e-3, rtol=1e-3)
    vocab_stride = 1 if name == "tiny" else 64
    np.testing.assert_allclose(logits[:, ::vocab_stride], expected["logits"], atol=2e-3)
    assert beams.tokens[0, 0, : beams.lengths[0, 0]].tolist() == expected["beam"].tolist()


@pytest.mark.slow
def test_int8_logits_are_close_to_float32(base):
    model = load_model(base)
    features = np.random.default_rng(0).normal(size=(1, *model.encoder.shape)).astype(np.float16)
    packed = pack_caption(model.tokenizer)
    compute_logits = jax.jit(lambda model: model.run_teacher_forcing(features, packed, 1).logits)
    expected = compute_logits(model)
    actual = compute_logits(dataclasses.replace(model, is_quantized=True))
    assert 1e-4 < np.linalg.norm(actual - expected) / np.linalg.norm(expected) < 0.1


@pytest.mark.slow
def test_rematerialization_preserves_gradients(base, monkeypatch):
    rng = np.random.default_rng(0)
    model = add_random_adapters(load_model(base), rng)
    features, packed = rng.normal(size=(1, *model.encoder.shape)), pack_caption(model.tokenizer)

    def compute_gradients():
        def compute_loss(weights):
            return (
                model.with_weights(weights).run_teacher_forcing(features, packed, 1).log_probs.sum()
            )

        return jax.jit(jax.grad(compute_loss))(model.weights)

    expected = compute_gradients()
    monkeypatch.setattr("captioner.models.pretrained.model.MIN_REMATERIALIZED_LENGTH", 1)
    for name, gradient in compute_gradients().items():
        np.testing.assert_allclose(gradient, expected[name], atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("width", [3, MAX_MASKED_WIDTH + 1])
def test_search_matches_teacher_forcing_with_adapters_and_two_eos_tokens(base_copy, width):
    generation_config = base_copy / "generation_config.json"
    eos = json.loads(generation_config.read_text())["eos_token_id"]
    tiny.update_json(generation_config, eos_token_id=[eos - 4, eos])
    rng = np.random.default_rng(0)
    model = add_random_adapters(load_model(base_copy, max_length=12), rng)
    features = rng.normal(size=(2, *model.encoder.shape)).astype(np.float16)

    @jax.jit
    def search_and_rescore(model):
        beams = decoding.beam_search(**model.build_search_space(features), width=width)
        layout = beams.tokens, beams.lengths, 12 * width, model.tokenizer.bos
        tree, nodes = prefix_tree.build_prefix_tree(*layout, True)
        paths = prefix_tree.PrefixTreeOutputs.from_tree(
            model.run_teacher_forcing(features, tree, 1), nodes, pack_captions(*layout)
        )
        return beams, paths.log_probs

    beams, teacher_forced_log_probs = search_and_rescore(model)
    np.testing.assert_allclose(beams.log_probs, teacher_forced_log_probs, atol=1e-3)
    assert beams.lengths.max() > 2
    assert model.tokenizer.extra_eos_tokens == (eos - 4,)


def test_tokenizer_round_trips_newlines_and_special_token_text(base):
    tokenizer, text = load_model(base).tokenizer, "A café:\n\n- <end_of_utterance>\n  - <image> 猫"
    *tokens, last_token = tokenizer.encode(f" {text}\n")
    assert last_token == tokenizer.eos
    assert {tokenizer.eos, *tokenizer.barred}.isdisjoint(tokens)
    assert tokenizer.decode([*tokens, tokenizer.eos, tokenizer.eos]) == text
    assert b"".join(tokenizer.token_bytes[token] for token in tokens) == f" {text}".encode()


@pytest.mark.parametrize(("overrides", "expected"), [({}, 64), ({"budget": 4096}, 4096)])
def test_exact_search_has_a_small_default_budget(base, overrides, expected):
    assert Decoder.of(checkpoints.load(base)).with_options(**overrides).budget == expected
