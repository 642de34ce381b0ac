"""A minimal network that compiles quickly, for tests that do not depend on the architecture."""

import jax.numpy as jnp
from flax import nnx

from captioner.models.architecture import Captioner

KIND = f"{__file__}:Model"


class Model(Captioner):
    """The logits are a sum of terms for the image, the position and the previous token."""

    def __init__(self, architecture, rngs):
        super().__init__(architecture, rngs)
        vocab_size, feature_size = architecture.vocab, architecture.feature_shape[1]
        self.image = nnx.Param(0.3 * rngs.normal((feature_size, vocab_size)))
        self.places = nnx.Param(0.3 * rngs.normal((architecture.max_length, vocab_size)))
        self.words = nnx.Param(rngs.normal((vocab_size, vocab_size)))
        self.bias = nnx.Param(jnp.zeros(vocab_size))

    def encode(self, features, dropout=None):
        return features @ self.image[...]

    def __call__(self, memory, tokens, positions, dropout=None):
        logits = memory[:, :1] + self.places[positions] + self.words[tokens] + self.bias[...]
        return logits, jnp.zeros((*tokens.shape, memory.shape[1]))

    def start(self, memory, width):
        return memory

    def step(self, state, tokens, position):
        return *self(state, tokens, position), state

    def reorder(self, state, parents):
        return state
