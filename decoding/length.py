"""Length penalties, which make hypotheses of different lengths comparable.

In the formulas, `S` is the sequence log-probability and `n` is the length including EOS. Any
function that is non-decreasing in `S` is valid: the early-stopping bound is derived from it.
"""

import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Float

from decoding.types import LengthPenalty


def gnmt(alpha: ArrayLike) -> LengthPenalty:
    """`S / ((5 + n) / 6) ** alpha` (Wu et al., 2016). `alpha=0` disables the penalty.

    >>> round(gnmt(0.6)(-6.0, 10), 4)
    -3.4625
    """
    return Partial(_normalize_by_length, 5, alpha)


def power(alpha: ArrayLike) -> LengthPenalty:
    """`S / n ** alpha`, as `length_penalty` in `transformers`. `alpha=1` is the per-token mean."""
    return Partial(_normalize_by_length, 0, alpha)


def word_reward(reward: ArrayLike, expected_length: ArrayLike) -> LengthPenalty:
    """`S + reward * min(n, expected_length)`: the bounded word reward (Yang et al., 2018)."""
    return Partial(_add_word_reward, reward, expected_length)


def bp_norm(expected_length: ArrayLike) -> LengthPenalty:
    """`S / n + min(1 - expected_length / n, 0)`: BLEU's brevity penalty (Yang et al., 2018)."""
    return Partial(_add_brevity_penalty, expected_length)


def _normalize_by_length(offset: int, alpha: ArrayLike, log_probs: Array, lengths: Array) -> Array:
    return log_probs / ((offset + lengths) / (offset + 1)) ** alpha


def _add_word_reward(
    reward: ArrayLike, expected_length: ArrayLike, log_probs: Array, lengths: Array
) -> Array:
    return log_probs + reward * jnp.minimum(lengths, expected_length)


def _add_brevity_penalty(expected_length: ArrayLike, log_probs: Array, lengths: Array) -> Array:
    return log_probs / lengths + jnp.minimum(1 - expected_length / lengths, 0)


NO_PENALTY = gnmt(0.0)


def compute_score_upper_bound(
    length_penalty: LengthPenalty,
    log_probs: Float[Array, "..."],
    min_length: Array,
    max_length: int,
) -> Float[Array, "..."]:
    """Bounds the score of any completion with a length from `min_length` to `max_length`.

    Appending tokens cannot raise a prefix's log-probability, so the bound is the maximum of
    `length_penalty(log_probs, n)` over those lengths.
    """
    lengths = jnp.arange(1, max_length + 1)
    scores = length_penalty(log_probs[..., None], lengths)
    return jnp.where(lengths >= min_length[..., None], scores, -jnp.inf).max(axis=-1)
