"""Linear, feed-forward and attention layers, shared by encoders and decoders.

Attribute names that hold parameters are checkpoint keys, so they must not be renamed.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from captioner.runtime.precision import (
    QuantizedMatrix,
    mixed_precision_einsum,
    multiply_quantized,
    quantize_rows,
)

Heads = Float[Array, "batch heads length head_size"]
"""Queries, keys or values, split into attention heads."""


class Linear(nnx.Module):
    """An affine layer whose matmul operands are rounded to `precision`."""

    def __init__(self, in_features: int, out_features: int, precision: str, rngs: nnx.Rngs):
        init_scale = (3 * in_features) ** -0.5
        self.kernel = nnx.Param(rngs.normal((in_features, out_features)) * init_scale)
        self.bias = nnx.Param(jnp.zeros(out_features))
        self.precision = precision
        self.quantized_kernel: QuantizedMatrix | None = nnx.data(None)

    def __call__(self, x: Float[Array, "... in_features"]) -> Float[Array, "... out_features"]:
        rows = x.reshape(-1, x.shape[-1])
        if self.quantized_kernel is None:
            y = mixed_precision_einsum("ri,io->ro", rows, self.kernel[...], self.precision)
        else:
            y = multiply_quantized(rows, self.quantized_kernel)
        return (y + self.bias[...]).reshape(*x.shape[:-1], -1)

    def prepare_for_inference(self, quantize: bool) -> None:
        if quantize:
            self.quantized_kernel = quantize_rows(self.kernel[...].T)
        self.kernel = nnx.Param(self.kernel[...].astype(self.precision))


def fuse_linears(linears: Sequence[Linear]) -> Linear:
    """Returns one layer whose output is the concatenation of the outputs of `linears`."""
    fused = nnx.clone(linears[0])
    fused.kernel = nnx.Param(jnp.concatenate([linear.kernel[...] for linear in linears], axis=1))
    fused.bias = nnx.Param(jnp.concatenate([linear.bias[...] for linear in linears]))
    return fused


class FeedForward(nnx.Module):
    """A Transformer's two-layer MLP, with GELU."""

    def __init__(self, size: int, hidden_size: int, precision: str, rngs: nnx.Rngs):
        self.expand = Linear(size, hidden_size, precision, rngs)
        self.contract = Linear(hidden_size, size, precision, rngs)

    def __call__(self, x: Float[Array, "... features"]) -> Float[Array, "... features"]:
        return self.contract(jax.nn.gelu(self.expand(x)))


class Attention(nnx.Module):
    """Multi-head attention. Keys and values are projected in a separate call, for caching."""

    def __init__(self, size: int, head_count: int, precision: str, rngs: nnx.Rngs):
        self.query = Linear(size, size, precision, rngs)
        self.key = Linear(size, size, precision, rngs)
        self.value = Linear(size, size, precision, rngs)
        self.output = Linear(size, size, precision, rngs)
        self.head_count = head_count
        self.precision = precision

    def project_keys_and_values(
        self, x: Float[Array, "batch length features"]
    ) -> tuple[Heads, Heads]:
        return self._split_heads(self.key(x)), self._split_heads(self.value(x))

    def __call__(self, x: Array, keys: Heads, values: Heads) -> Array:
        output, _ = self.attend(x, keys, values)
        return output

    def attend(
        self,
        x: Float[Array, "batch queries features"],
        keys: Heads,
        values: Heads,
        attention_mask: Bool[Array, "batch queries length"] | None = None,
    ) -> tuple[Float[Array, "batch queries features"], Float[Array, "batch heads queries length"]]:
        """Returns the output and the attention weights."""
        queries = self._scale_queries(self._split_heads(self.query(x)))
        head_outputs, weights = dot_product_attention(
            queries, keys, values, attention_mask, self.precision
        )
        return self.project_output(head_outputs), weights

    def project_output(self, head_outputs: Heads) -> Float[Array, "batch queries features"]:
        """Concatenates the heads and applies the output projection."""
        return self.output(jax.lax.collapse(head_outputs.swapaxes(1, 2), 2))

    def _split_heads(self, x: Float[Array, "batch length features"]) -> Heads:
        return x.reshape(*x.shape[:2], self.head_count, -1).swapaxes(1, 2)

    def _scale_queries(self, queries: Heads) -> Heads:
        return queries * queries.shape[-1] ** -0.5


class SelfAttention(Attention):
    """Projects queries, keys and values in one matmul. Their parameters are stored separately."""

    def __init__(self, size: int, head_count: int, precision: str, rngs: nnx.Rngs):
        super().__init__(size, head_count, precision, rngs)
        self.fused_qkv: Linear | None = nnx.data(None)

    def project_qkv(self, x: Float[Array, "batch length features"]) -> tuple[Heads, Heads, Heads]:
        projection = self._fuse_qkv() if self.fused_qkv is None else self.fused_qkv
        queries, keys, values = map(self._split_heads, jnp.split(projection(x), 3, axis=-1))
        return self._scale_queries(queries), keys, values

    def prepare_for_inference(self, quantize: bool) -> None:
        self.fused_qkv = self._fuse_qkv()
        self.fused_qkv.prepare_for_inference(quantize)

    def _fuse_qkv(self) -> Linear:
        return fuse_linears([self.query, self.key, self.value])


def dot_product_attention(
    queries: Heads,
    keys: Heads,
    values: Heads,
    attention_mask: Bool[Array, "batch queries length"] | None,
    precision: str,
) -> tuple[Heads, Float[Array, "batch heads queries length"]]:
    """Returns the output and weights of dot-product attention. `queries` are already scaled."""
    output, weights, _ = dot_product_attention_with_logsumexp(
        queries, keys, values, attention_mask, precision
    )
    return output, weights


def dot_product_attention_with_logsumexp(
    queries: Heads,
    keys: Heads,
    values: Heads,
    attention_mask: Bool[Array, "batch queries length"] | None,
    precision: str,
) -> tuple[
    Heads, Float[Array, "batch heads queries length"], Float[Array, "batch heads queries 1"]
]:
    """Returns the output and weights of dot-product attention, and the logsumexp of its logits.

    The logsumexp lets a caller merge this output with attention over other keys. If `keys` has
    fewer heads than `queries`, this is grouped-query attention.
    """

    def multiply_grouped(subscripts: str, x: Array, keys_or_values: Heads) -> Array:
        grouped = x.reshape(*keys_or_values.shape[:2], -1, x.shape[-1])
        return mixed_precision_einsum(subscripts, grouped, keys_or_values, precision).reshape(
            *x.shape[:-1], -1
        )

    logits = multiply_grouped("bhqs,bhks->bhqk", queries, keys)
    if attention_mask is not None:
        logits = jnp.where(attention_mask[:, None], logits, -jnp.inf)
    weights = jax.nn.softmax(logits)
    logsumexp = jax.nn.logsumexp(logits, axis=-1, keepdims=True)
    return multiply_grouped("bhqk,bhks->bhqs", weights, values), weights, logsumexp


def prepare_for_inference(network: nnx.Module, quantize: bool = False) -> None:
    """Rounds, fuses and optionally quantizes kernels once, instead of in every decoding step.

    It calls `prepare_for_inference` on each module that has one.
    """
    for _, module in list(nnx.iter_modules(network)):
        if prepare := getattr(module, "prepare_for_inference", None):
            prepare(quantize)
