"""What is read from a repository, and what is rejected."""

import dataclasses
import hashlib
import json

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.numpy import load_file, save_file

from captioner import checkpoints
from captioner.checkpoints.base_model import pin_base_model
from captioner.config import Config, Model
from captioner.encoders.preprocessing import Preprocessing
from captioner.encoders.repository import Repository
from captioner.errors import InputError
from captioner.models.factory import get_feature_cache
from captioner.settings import override
from tests.encoders.reference import draw_test_image
from tests.pretrained import tiny


def edit_config(section=None, **changes):
    def edit(directory):
        config = json.loads((directory / "config.json").read_text())
        (config[section] if section else config).update(changes)
        (directory / "config.json").write_text(json.dumps(config))

    return edit


def write_file(file_name, content):
    return lambda directory: (directory / file_name).write_text(content)


def rename_file(old_name, new_name):
    return lambda directory: (directory / old_name).rename(directory / new_name)


def quantize_weights(directory):
    weights = load_file(directory / "model.safetensors")
    weights["lm_head.weight"] = weights["lm_head.weight"].astype(np.int8)
    save_file(weights, directory / "model.safetensors")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (edit_config(model_type="blip"), "architecture blip"),
        (edit_config("text_config", model_type="qwen2"), "model_type qwen2"),
        (edit_config("text_config", rope_parameters={"rope_type": "llama3"}), "rope_type llama3"),
        (edit_config("text_config", rope_theta="100000"), "rope_theta of .* must be a number"),
        (edit_config(quantization_config={"quant_method": "fp8"}), "has quantization_config"),
        (edit_config("text_config", quantization_config={"bits": 4}), "text_config.quantization"),
        (edit_config(quantization={"bits": 4}), "has quantization in"),
        (edit_config(captioner={"format_version": 99}), "needs a newer captioner"),
        (quantize_weights, "lm_head.weight in .* has dtype I8"),
        (write_file("adapter_config.json", "{}"), "has adapter_config.json"),
        (rename_file("config.json", "adapter_config.json"), "has adapter_config.json"),
        (rename_file("model.safetensors", "pytorch_model.bin"), "can run code"),
        (write_file("model.safetensors", "truncated"), "is corrupt"),
        (write_file("tokenizer.json", "{}"), "is corrupt"),
        (write_file("config.json", "[]"), "JSON object"),
        (write_file("preprocessor_config.json", '{"resample": 9}'), "9 is not a valid"),
        (write_file("preprocessor_config.json", '{"image_std": 0}'), "std .* positive"),
        (write_file("preprocessor_config.json", '{"image_mean": [1, 2]}'), "1 or 3 values"),
    ],
)
def test_unsupported_repository_is_rejected_by_name(base_copy, edit, message):
    edit(base_copy)
    with pytest.raises(InputError, match=message):
        _ = checkpoints.load(base_copy).model


def test_sharded_weights_equal_single_file(base, base_copy):
    tiny.shard_weights(base_copy)
    actual, expected = (checkpoints.load(path).model.base_weights for path in (base_copy, base))
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, "lanczos"),
        ({"resample": 3, "image_mean": 0.5, "image_std": None}, "bicubic"),
        ({"do_normalize": False, "image_mean": 0.3}, "lanczos mean=0 std=1"),
        ({"do_rescale": False, "image_mean": 51, "image_std": 102}, "lanczos mean=0.2 std=0.4"),
    ],
)
def test_preprocessor_config_is_read(base_copy, config, expected):
    (base_copy / "preprocessor_config.json").write_text(json.dumps(config))
    actual = Preprocessing.from_repository(Repository.open(str(base_copy)))
    assert actual == Preprocessing.from_spec(expected)


def test_nested_processor_config_takes_precedence(base_copy):
    (base_copy / "processor_config.json").write_text('{"image_processor": {"resample": 0}}')
    assert Preprocessing.from_repository(Repository.open(str(base_copy))).spec == "nearest"


channels = st.tuples(*[st.floats(1e-9, 300)] * 3)


@given(st.sampled_from(Image.Resampling), channels, channels)
def test_preprocessing_round_trips_through_its_spec(resample, mean, std):
    preprocessing = Preprocessing(resample, mean, std)
    assert Preprocessing.from_spec(preprocessing.spec) == preprocessing


@pytest.mark.parametrize("spec", ["cubic", "bicubic mean=a", "bicubic std=-1", "bicubic size=3"])
def test_invalid_preprocessing_spec_is_rejected(spec):
    with pytest.raises(InputError, match=r"model\.preprocessing"):
        Preprocessing.from_spec(spec)


def test_each_preprocessing_has_a_separate_feature_cache(base):
    specs = ["", "bicubic", "lanczos", "lanczos mean=0.4", "lanczos mean=-0.4", "lanczos std=0.4"]
    models = [Model(kind="pretrained", base=str(base), preprocessing=spec) for spec in specs]
    directories = {get_feature_cache(Config(model=model)).directory for model in models}
    assert len(directories) == len(specs)


def test_legacy_settings_keep_their_pixels_cache_tokens_and_digest(base, tmp_path):
    current = checkpoints.load(base)
    legacy_settings = {"model.preprocessing": "bicubic", "model.verbatim_captions": False}
    legacy = dataclasses.replace(current, config=override(current.config, legacy_settings))
    settings, model = legacy.config.model, legacy.model
    draw_test_image().save(tmp_path / "image.png")
    expected_pixels = draw_test_image().resize((24, 24), Image.Resampling.BICUBIC)
    np.testing.assert_array_equal(model.encoder.read(tmp_path / "image.png"), expected_pixels)
    assert model.encoder.identity == f"smolvlm@{settings.revision[:16]}, bicubic 24, mean + 3x3"
    assert model.tokenizer.encode("a\n\n red") == model.tokenizer.encode("a red")
    digest = hashlib.sha256(ascii((settings.revision, settings.prompt, 0, 48)).encode())
    assert legacy.digest == current.legacy_digest == digest.hexdigest()[:16] != current.digest


def test_resumed_run_keeps_its_preprocessing_and_revision(base_copy):
    model = Model(kind="pretrained", base=str(base_copy))
    pinned = pin_base_model(model, {})
    assert pinned.preprocessing == "bilinear mean=0.48,0.45,0.4 std=0.23,0.3,0.4"

    tiny.update_json(base_copy / "preprocessor_config.json", resample=0)
    (base_copy / "adapter_config.json").write_text("{}")
    recorded = {f"model.{name}": value for name, value in vars(pinned).items()}
    assert pin_base_model(model, recorded) == pinned
    with pytest.raises(InputError, match=r"adapter_config\.json"):
        pin_base_model(model, {})
