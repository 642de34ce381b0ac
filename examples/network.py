"""A network plugin: a stacked tanh RNN with attention.

captioner train --config.model.kind=examples/network.py:Model --config.model.depth=2
captioner eval caption --checkpoint=runs/demo --code=examples/network.py photo.jpg
"""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from captioner.layers import Linear
from captioner.models.architecture import Architecture
from captioner.models.recurrent import Memory, Recurrent


class Model(Recurrent):
    def __init__(self, architecture: Architecture, rngs: nnx.Rngs, *, depth: int = 1):
        super().__init__(architecture, rngs)
        size = architecture.config.size
        # One transition per layer, from its hidden state, its input and the context vector.
        self.mixes = nnx.List([Linear(3 * size, size, self.precision, rngs) for _ in range(depth)])

    def first(self, memory: Memory) -> list[Array]:
        return [memory.summary for _ in self.mixes]

    def cell(self, memory: Memory, carry: list[Array], words: Array) -> tuple[list, Array, Array]:
        seen, attention = self.attend(memory, carry[-1])  # the context vector and its weights
        layers = [words]
        for mix, hidden in zip(self.mixes, carry, strict=True):
            layers.append(jnp.tanh(mix(jnp.concatenate([hidden, layers[-1], seen], axis=-1))))
        return layers[1:], layers[-1], attention
