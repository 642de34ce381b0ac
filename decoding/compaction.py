"""Batch compaction: a decoding loop that removes finished inputs from its batch."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

SHRINK_FACTOR = 3


def loop_while_active[Carry](
    is_active: Callable[[Carry], Bool[Array, " batch"]],
    body: Callable[[Carry], Carry],
    carry: Carry,
    compactions: int = 0,
) -> Carry:
    """Applies `body` to `carry` until no input is active. An inactive input must stay inactive.

    Up to `compactions` times, once the active inputs fit in a batch `SHRINK_FACTOR` times smaller,
    the loop continues on that batch. Each compaction compiles `body` again, and requires every leaf
    of `carry` to be a scalar or `[batch, ...]`.
    """
    batch_size = jax.eval_shape(is_active, carry).shape[0]
    next_batch_size = batch_size // SHRINK_FACTOR if compactions else 0
    carry = jax.lax.while_loop(lambda carry: is_active(carry).sum() > next_batch_size, body, carry)
    if not next_batch_size:
        return carry
    rows = jnp.argsort(~is_active(carry))[:next_batch_size]  # active inputs first
    subset = jax.tree.map(lambda leaf: leaf[rows] if leaf.ndim else leaf, carry)
    subset = loop_while_active(is_active, body, subset, compactions - 1)
    return jax.tree.map(lambda old, new: old.at[rows].set(new) if old.ndim else new, carry, subset)
