"""A Llama language model (Touvron et al., 2023), with LoRA (Hu et al., 2022) where its weights have
adapters. Weights keep their published names and layouts."""

import dataclasses
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from captioner.layers import Heads
from captioner.runtime.precision import (
    QuantizedMatrix,
    mixed_precision_einsum,
    multiply_quantized,
    quantize_rows,
)

EMBEDDING_WEIGHT, LM_HEAD_WEIGHT = "embed_tokens.weight", "lm_head.weight"
RotaryEmbedding = tuple[Array, Array]
"""The cosine and sine of each position's angles."""
AttentionFunction = Callable[[Heads, Heads, Heads], tuple[Heads, Any]]
"""Maps queries, keys and values to the attention output and auxiliary outputs, such as a cache."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class LlamaConfig:
    """The hyperparameters that the weights' shapes do not determine."""

    head_size: int
    rope_theta: float
    rms_norm_epsilon: float
    precision: str

    @classmethod
    def from_text_config(cls, text_config: Mapping[str, Any], precision: str) -> "LlamaConfig":
        default_head_size = text_config["hidden_size"] // text_config["num_attention_heads"]
        return cls(
            head_size=text_config.get("head_dim") or default_head_size,
            rope_theta=text_config["rope_theta"],
            rms_norm_epsilon=text_config["rms_norm_eps"],
            precision=precision,
        )


def init_adapters(weights: Mapping[str, Array], rank: int, key: Array) -> dict[str, Array]:
    """Returns a LoRA pair for every projection, initialized so that its product is zero."""
    names = sorted(name for name in weights if name.endswith("_proj.weight"))
    adapters = {}
    for name, adapter_key in zip(names, jax.random.split(key, len(names)), strict=True):
        out_features, in_features = weights[name].shape
        prefix, scale = name.removesuffix("weight"), (3 * in_features) ** -0.5
        adapters[f"{prefix}down.kernel"] = (
            jax.random.normal(adapter_key, (rank, in_features)) * scale
        )
        adapters[f"{prefix}up.kernel"] = jnp.zeros((out_features, rank))
    return adapters


def merge_adapters(weights: Mapping[str, Array]) -> dict[str, Array]:
    """Returns equivalent float32 weights without adapters."""
    merged = {
        name: w.astype(jnp.float32) for name, w in weights.items() if name.endswith(".weight")
    }
    prefixes = [name.removesuffix("up.kernel") for name in weights if name.endswith("up.kernel")]
    for prefix in prefixes:
        up, down = weights[f"{prefix}up.kernel"], weights[f"{prefix}down.kernel"]
        merged[f"{prefix}weight"] += mixed_precision_einsum("or,ri->oi", up, down, "float32")
    return merged


class LoRALinear(nnx.Module):
    """`W x + up(down(x))`, or `W x` if `weights` has no adapter for `name`."""

    def __init__(self, weights: Mapping[str, Array], name: str, precision: str):
        self.weight, self.precision = nnx.data(weights[f"{name}.weight"]), precision
        self.down = nnx.data(weights.get(f"{name}.down.kernel"))
        self.up = nnx.data(weights.get(f"{name}.up.kernel"))
        self.quantized_weight: QuantizedMatrix | None = nnx.data(None)

    def prepare_for_inference(self, quantize: bool) -> None:
        if quantize:
            self.quantized_weight = quantize_rows(self.weight)

    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... outputs"]:
        rows = jax.lax.collapse(x, 0, -1)
        if self.quantized_weight is None:
            y = self._apply_kernel(rows, self.weight)
        else:
            y = multiply_quantized(rows, self.quantized_weight)
        if self.up is not None and self.down is not None:
            y += self._apply_kernel(self._apply_kernel(rows, self.down), self.up)
        return y.reshape(*x.shape[:-1], -1)

    def _apply_kernel(self, rows: Array, kernel: Array) -> Array:
        return mixed_precision_einsum("ri,oi->ro", rows, kernel.astype(jnp.float32), self.precision)


class RMSNorm(nnx.Module):
    def __init__(self, weights: Mapping[str, Array], name: str, epsilon: float):
        self.weight, self.epsilon = nnx.data(weights[f"{name}.weight"]), epsilon

    def __call__(self, x: Array) -> Array:
        return x * jax.lax.rsqrt((x * x).mean(axis=-1, keepdims=True) + self.epsilon) * self.weight


class DecoderLayer(nnx.Module):
    def __init__(self, weights: Mapping[str, Array], name: str, config: LlamaConfig):
        def build_projections(block: str, *kinds: str) -> list[LoRALinear]:
            names = (f"{name}.{block}.{kind}_proj" for kind in kinds)
            return [LoRALinear(weights, projection, config.precision) for projection in names]

        epsilon, self.head_size = config.rms_norm_epsilon, config.head_size
        self.attention_norm = RMSNorm(weights, f"{name}.input_layernorm", epsilon)
        self.query, self.key, self.value, self.output = build_projections("self_attn", *"qkvo")
        self.mlp_norm = RMSNorm(weights, f"{name}.post_attention_layernorm", epsilon)
        self.gate, self.up, self.down = build_projections("mlp", "gate", "up", "down")

    @jax.jit  # traced once for all layers; `attend` must be a `Partial`
    def __call__(
        self,
        x: Float[Array, "batch length features"],
        rotary: RotaryEmbedding,
        attend: AttentionFunction,
    ) -> tuple[Float[Array, "batch length features"], Any]:
        """Returns the residual update of `x`, and the auxiliary outputs of `attend`."""
        normed = self.attention_norm(x)
        queries, keys, values = (
            projection(normed).reshape(*x.shape[:2], -1, self.head_size).swapaxes(1, 2)
            for projection in (self.query, self.key, self.value)
        )
        queries = _apply_rotary(queries, rotary) * self.head_size**-0.5
        heads, auxiliary = attend(queries, _apply_rotary(keys, rotary), values)
        attention_output = self.output(jax.lax.collapse(heads.swapaxes(1, 2), 2))
        normed = self.mlp_norm(x + attention_output)
        mlp_output = self.down(jax.nn.silu(self.gate(normed)) * self.up(normed))
        return attention_output + mlp_output, auxiliary


def _apply_rotary(x: Heads, rotary: RotaryEmbedding) -> Heads:
    (first, second), (cos, sin) = jnp.split(x, 2, axis=-1), rotary
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


class Llama(nnx.Module):
    def __init__(self, weights: Mapping[str, Array], config: LlamaConfig):
        layer_count = sum(name.endswith(".input_layernorm.weight") for name in weights)
        self.config = config
        self.embedding = nnx.data(weights[EMBEDDING_WEIGHT])
        self.layers = nnx.List(
            [DecoderLayer(weights, f"layers.{index}", config) for index in range(layer_count)]
        )
        self.norm = RMSNorm(weights, "norm", config.rms_norm_epsilon)
        head_name = "lm_head" if LM_HEAD_WEIGHT in weights else "embed_tokens"  # tied embeddings
        self.head = LoRALinear(weights, head_name, config.precision)

    def embed_tokens(self, tokens: Int[Array, "..."]) -> Float[Array, "... features"]:
        return self.embedding[tokens].astype(jnp.float32)

    def __call__(
        self,
        x: Float[Array, "batch length features"],
        positions: Int[Array, "#batch #length"],
        attention_functions: Sequence[AttentionFunction],
        dropout: Callable[[Array], Array] = lambda x: x,
        rematerialize: bool = False,
    ) -> tuple[Float[Array, "batch length features"], list]:
        """Returns the last hidden state, and each layer's auxiliary attention outputs.

        With `rematerialize`, the backward pass recomputes each layer's activations.
        """
        frequency_count = self.config.head_size // 2
        frequencies = self.config.rope_theta ** (-jnp.arange(frequency_count) / frequency_count)
        angles = positions[:, None, :, None] * frequencies
        rotary = jnp.cos(angles), jnp.sin(angles)
        apply_layer = jax.checkpoint(operator.call) if rematerialize else operator.call
        auxiliary_outputs = []
        for layer, attend in zip(self.layers, attention_functions, strict=True):
            residual, auxiliary = apply_layer(layer, x, rotary, attend)
            x += dropout(residual)
            auxiliary_outputs.append(auxiliary)
        return x, auxiliary_outputs

    def compute_logits(self, x: Float[Array, "... features"]) -> Float[Array, "... vocab"]:
        return self.head(self.norm(x))
