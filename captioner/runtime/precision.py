"""Matmuls with bfloat16 or int8 operands. Everything between matmuls is float32."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int8

from captioner.runtime import hardware, sharding

INT8 = "int8"
INT8_MAX = 127


def resolve_precision(precision: str) -> str:
    """Returns the floating-point type of matmul operands under a `precision` setting.

    "auto" is bfloat16 where that is faster than float32. So is "int8", for the matmuls that are
    not quantized.
    """
    if precision not in ("auto", INT8):
        return precision
    is_faster = sharding.has_accelerator() or hardware.has_fast_bfloat16()
    return "bfloat16" if is_faster else "float32"


def uses_amx(precision: str) -> bool:
    return precision == "bfloat16" and hardware.has_amx() and not sharding.has_accelerator()


def get_arithmetic_name(precision: str) -> str:
    """Returns a name that differs between configurations whose matmuls round differently."""
    return f"{precision}-amx" if uses_amx(precision) else precision


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 3))
def mixed_precision_einsum(subscripts: str, left: Array, right: Array, precision: str) -> Array:
    """Returns the `einsum` of two arrays rounded to `precision`, with a float32 result.

    XLA uses AMX only for a bfloat16 result, so there the result is rounded too. The VJP is custom
    because JAX's default would multiply a float32 cotangent by a bfloat16 operand, which runs at
    float32 speed.
    """
    return jnp.einsum(
        subscripts,
        left.astype(precision),
        right.astype(precision),
        precision="highest" if precision == "float32" else None,
        preferred_element_type=jnp.bfloat16 if uses_amx(precision) else jnp.float32,
    ).astype(jnp.float32)


def _compute_einsum_forward(
    subscripts: str, left: Array, right: Array, precision: str
) -> tuple[Array, tuple[Array, Array]]:
    left, right = left.astype(precision), right.astype(precision)
    return mixed_precision_einsum(subscripts, left, right, precision), (left, right)


def _compute_einsum_backward(
    subscripts: str, precision: str, residuals: tuple[Array, Array], cotangent: Array
) -> tuple[Array, Array]:
    left, right = residuals
    left_axes, right_axes, output_axes = subscripts.replace("->", ",").split(",")
    return (
        mixed_precision_einsum(
            f"{output_axes},{right_axes}->{left_axes}", cotangent, right, precision
        ),
        mixed_precision_einsum(
            f"{left_axes},{output_axes}->{right_axes}", left, cotangent, precision
        ),
    )


mixed_precision_einsum.defvjp(_compute_einsum_forward, _compute_einsum_backward)


class QuantizedMatrix(NamedTuple):
    """A matrix in symmetric int8, with one scale for each row: `values * scales[:, None]`."""

    values: Int8[Array, "rows in_features"]
    scales: Float[Array, " rows"]


def quantize_rows(matrix: Float[Array, "rows in_features"]) -> QuantizedMatrix:
    matrix = matrix.astype(jnp.float32)
    scales = jnp.maximum(jnp.abs(matrix).max(axis=-1), 1e-30) / INT8_MAX
    return QuantizedMatrix(jnp.rint(matrix / scales[:, None]).astype(jnp.int8), scales)


def multiply_quantized(
    rows: Float[Array, "rows in_features"], kernel: QuantizedMatrix
) -> Float[Array, "rows out_features"]:
    """Returns `rows @ kernel.T`, with `rows` quantized dynamically and sums exact in int32."""
    values, scales = quantize_rows(rows)
    sums = jnp.einsum("ri,oi->ro", values, kernel.values, preferred_element_type=jnp.int32)
    return sums * scales[:, None] * kernel.scales
