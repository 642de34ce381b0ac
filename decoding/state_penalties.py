"""Score penalties that are computed from the model state."""

from collections.abc import Callable

import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Float

from decoding.compilation import wrap_callables
from decoding.types import State, StatePenalty


def coverage(
    beta: ArrayLike, attention: Callable[[State], Float[Array, "batch width regions"]]
) -> StatePenalty:
    """The GNMT coverage penalty, `-beta * sum_i log min(a_i, 1)` (Wu et al., 2016).

    `attention(state)` returns `a`, the cumulative attention on each input region, with 1 for
    padding. `beta` must be non-negative.
    """
    return Partial(_compute_coverage_penalty, beta, wrap_callables(attention))


def _compute_coverage_penalty(beta: ArrayLike, get_attention: Callable, state: State) -> Array:
    attention = get_attention(state).astype(jnp.float32)
    clipped_attention = jnp.clip(attention, jnp.finfo(jnp.float32).tiny, 1)
    return -jnp.log(clipped_attention).sum(axis=-1) * beta
