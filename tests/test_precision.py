import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import captioner
import decoding
from captioner.encoders import patches
from captioner.encoders.cache import FeatureCache
from captioner.errors import InputError
from captioner.models.packing import pack_captions
from captioner.runtime import compiler, hardware, precision, sharding
from captioner.runtime.precision import mixed_precision_einsum
from tests.tiny import get_cli_error, make_random_model, make_tiny_flags

AMX = "GenuineIntel avx512_bf16 amx_bf16"


@pytest.fixture
def fake_cpu(monkeypatch):
    def set_flags(flags):
        monkeypatch.setattr(hardware, "get_cpu_flags", lambda: frozenset(flags.split()))

    return set_flags


@pytest.mark.parametrize("cpu_flags", ["", AMX])
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.1)])
def test_mixed_precision_einsum_and_its_gradients_match_jnp_einsum(
    precision, tolerance, cpu_flags, fake_cpu
):
    fake_cpu(cpu_flags)
    subscripts, rng = "bhqk,bhks->bhqs", np.random.default_rng(0)
    left, right, cotangent = (
        rng.normal(size=(2, 3, *shape)).astype("f") for shape in ((4, 5), (5, 6), (4, 6))
    )
    actual, actual_vjp = jax.vjp(
        lambda *x: mixed_precision_einsum(subscripts, *x, precision), left, right
    )
    expected, expected_vjp = jax.vjp(
        lambda *x: jnp.einsum(subscripts, *x, precision="highest"), left, right
    )
    actual_arrays = actual, *actual_vjp(cotangent)
    expected_arrays = expected, *expected_vjp(cotangent)
    for actual_array, expected_array in zip(actual_arrays, expected_arrays, strict=True):
        assert actual_array.dtype == jnp.float32
        np.testing.assert_allclose(actual_array, expected_array, atol=tolerance)


@pytest.mark.parametrize(
    ("cpu_flags", "expected_precision", "uses_onednn"),
    [
        (AMX, "bfloat16", True),
        ("GenuineIntel avx512_bf16", "float32", False),
        ("AuthenticAMD avx512_bf16", "bfloat16", False),
        ("AuthenticAMD avx2", "float32", False),
    ],
)
def test_auto_is_bfloat16_only_where_that_is_faster(
    cpu_flags, expected_precision, uses_onednn, fake_cpu
):
    fake_cpu(cpu_flags)
    assert precision.resolve_precision("auto") == expected_precision
    options = compiler.get_compiler_options(expected_precision)
    assert options == (compiler.AMX_OPTIONS if uses_onednn else {})
    assert compiler.get_compiler_options("float32") == {}
    assert compiler.get_compiler_options("int8") == {}


@pytest.mark.parametrize("cpu_flags", ["AuthenticAMD avx2", AMX])
def test_cpu_flags_are_ignored_on_an_accelerator(cpu_flags, fake_cpu, monkeypatch):
    fake_cpu(cpu_flags)
    monkeypatch.setattr(sharding, "has_accelerator", lambda: True)
    assert precision.resolve_precision("auto") == "bfloat16"
    assert not precision.uses_amx("bfloat16")
    assert compiler.get_transformer_encoder_options("float32") == {}


@pytest.mark.parametrize(
    ("cpu_flags", "expected"),
    [("avx2", compiler.EIGEN_OPTIONS), ("avx2 avx512f", {}), ("", {}), (AMX, compiler.AMX_OPTIONS)],
)
def test_encoder_compiler_options_depend_on_the_cpu_flags(cpu_flags, expected, fake_cpu):
    fake_cpu(cpu_flags)
    assert compiler.get_transformer_encoder_options(precision.resolve_precision("auto")) == expected


def test_amx_matmul_equals_the_exact_product_rounded_to_bfloat16(fake_cpu):
    fake_cpu(AMX)
    left, right = np.random.default_rng(0).normal(size=(2, 64, 64)).astype(jnp.bfloat16)
    multiply = compiler.jit_by_precision(
        lambda *x: mixed_precision_einsum("ri,io->ro", *x, "bfloat16")
    )
    assert (
        "tensor<64x64xbf16>) -> tensor<64x64xbf16>"
        in multiply("bfloat16").lower(left, right).as_text()
    )
    expected = left.astype(float) @ right.astype(float)
    np.testing.assert_allclose(multiply("bfloat16")(left, right), expected, rtol=2**-8, atol=1e-5)


def test_feature_cache_directory_depends_on_the_matmul_rounding(fake_cpu):
    directories = set()
    for cpu_flags in ("AuthenticAMD avx512_bf16", AMX):
        fake_cpu(cpu_flags)
        directories |= {FeatureCache(patches.ENCODER, p).directory for p in ("float32", "bfloat16")}
    assert len(directories) == 3


def test_xla_accepts_every_gpu_option():
    """An unknown option is an error on any backend."""
    assert jax.jit(lambda x: x + 1, compiler_options=compiler.GPU_OPTIONS)(1) == 2


@given(seed=st.integers(0, 10**6))
def test_an_int8_matmul_is_within_its_rounding_bound(seed):
    rng = np.random.default_rng(seed)
    rows, kernel = (rng.normal(size=(n, 24)) * 10 ** rng.uniform(-3, 3, (n, 1)) for n in (5, 7))
    rows[0] = 0
    actual = precision.multiply_quantized(rows, precision.quantize_rows(kernel))
    row_error, kernel_error = (abs(x).max(axis=1, keepdims=True) / 254 for x in (rows, kernel))
    bound = (abs(rows) + row_error) @ (abs(kernel) + kernel_error).T - abs(rows) @ abs(kernel).T
    assert (abs(actual - rows @ kernel.T) <= 1.001 * bound).all()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["transformer", "att2in"])
def test_int8_teacher_forcing_matches_int8_decoding_and_is_close_to_float32(kind):
    float_model, features = make_random_model(kind=kind, layers=1)
    model = dataclasses.replace(float_model, is_quantized=True)
    hypotheses = jax.jit(lambda m: decoding.beam_search(**m.build_search_space(features), width=2))(
        model
    )
    packed = pack_captions(
        hypotheses.tokens, hypotheses.lengths, 2 * model.max_length, model.tokenizer.bos
    )
    int8, float32 = map(
        jax.jit(lambda m: m.run_teacher_forcing(features, packed, 2).log_probs),
        (model, float_model),
    )
    np.testing.assert_allclose(int8, hypotheses.log_probs, atol=1e-3)
    assert 1e-3 < abs(int8 - float32).max() < 0.5


def test_int8_is_for_inference_only(trained_stage, scenes):
    image = scenes.parent / "0.png"
    int8, float32 = (
        captioner.load(trained_stage, precision=p).caption(image)[0] for p in ("int8", None)
    )
    assert int8.log_prob != float32.log_prob
    assert int8.log_prob == pytest.approx(float32.log_prob, abs=0.3)
    assert "int8" in get_cli_error("train", *make_tiny_flags(scenes), "--config.precision=int8")
    with pytest.raises(InputError, match="precision must be one of"):
        captioner.load(trained_stage, precision="int4")
