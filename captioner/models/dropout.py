"""Dropout with hash-based masks, which are cheaper than `jax.random`'s."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, UInt32


class Dropout:
    """The randomness of one forward pass. Each call draws a new mask; with no `key` it is a no-op.

    A mask is a hash of each element's index and a seed, which XLA fuses with the neighboring
    operations. On a CPU, `jax.random.bernoulli` would cost more than the layer's matmul.
    """

    def __init__(
        self,
        key: PRNGKeyArray | None = None,
        rate: float = 0,
        feature_rate: float = 0,
        latent_key: PRNGKeyArray | None = None,
    ):
        self.latent_key = latent_key
        """For sampling latent variables, such as hard attention's regions. It is set only in a
        pass whose loss includes the network's penalties, which train those variables."""
        self._seeds = None if key is None else jax.random.bits(key, (2,), jnp.uint32)
        self._rate, self._feature_rate = rate, feature_rate

    def __call__(self, x: Array) -> Array:
        return self._apply_mask(x, self._rate)

    def drop_features(self, x: Array) -> Array:
        """Applies dropout at `feature_rate`, which is the rate for the encoder's features."""
        return self._apply_mask(x, self._feature_rate)

    def _apply_mask(self, x: Array, rate: float) -> Array:
        if self._seeds is None or rate == 0:
            return x
        self._seeds = _hash_uint32(self._seeds + 1)
        indices = jnp.arange(x.size, dtype=jnp.uint32).reshape(x.shape)
        random_bits = _hash_uint32(indices * (self._seeds[0] | 1) + self._seeds[1])
        keep_mask = random_bits >= jnp.uint32(rate * 2**32)
        return jnp.where(keep_mask, x / (1 - rate), 0)


def _hash_uint32(x: UInt32[Array, "..."]) -> UInt32[Array, "..."]:
    """Applies MurmurHash3's finalizer: each input bit flips about half of the output bits."""
    x = (x ^ x >> 16) * jnp.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * jnp.uint32(0xC2B2AE35)
    return x ^ x >> 16


NO_DROPOUT = Dropout()
