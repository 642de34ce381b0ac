"""Show, Attend and Tell, with soft attention (Xu et al., 2015)."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from captioner.layers import Linear
from captioner.models.architecture import Architecture
from captioner.models.recurrent import (
    Activations,
    AttentionWeights,
    Memory,
    Recurrent,
    apply_lstm_gates,
)


class Model(Recurrent):
    def __init__(self, architecture: Architecture, rngs: nnx.Rngs):
        super().__init__(architecture, rngs)
        size = architecture.config.size
        self.initial = Linear(size, 2 * size, self.precision, rngs)
        self.beta = Linear(size, 1, self.precision, rngs)  # a scalar gate on the context vector
        self.gates = Linear(3 * size, 4 * size, self.precision, rngs)
        self.deep_output = Linear(2 * size, size, self.precision, rngs)
        self.attention_penalty = architecture.config.attention_penalty

    def first(self, memory: Memory) -> tuple[Activations, Activations]:
        hidden, cell_state = jnp.split(jnp.tanh(self.initial(memory.summary)), 2, axis=-1)
        return hidden, cell_state

    def cell(
        self, memory: Memory, carry: tuple, embeddings: Activations
    ) -> tuple[tuple, Activations, AttentionWeights]:
        hidden, _ = carry
        context, attention = self.attend(memory, hidden)
        carry, output = self.step_lstm(carry, embeddings, context)
        return carry, output, attention

    def step_lstm(
        self, carry: tuple, embeddings: Activations, context: Activations
    ) -> tuple[tuple, Activations]:
        """Returns the next carry and the deep output, given the attention's `context` vector."""
        hidden, cell_state = carry
        context *= jax.nn.sigmoid(self.beta(hidden))
        logits = self.gates(jnp.concatenate([embeddings, hidden, context], axis=-1))
        candidate, gate_logits = jnp.split(logits, [hidden.shape[-1]], axis=-1)
        hidden, cell_state = apply_lstm_gates(gate_logits, jnp.tanh(candidate), cell_state)
        projected = self.deep_output(jnp.concatenate([hidden, context], axis=-1))
        return (hidden, cell_state), jnp.tanh(embeddings + projected)

    def penalty(self, memory: Memory, attention: Array) -> Array:
        """Returns the doubly stochastic penalty: each region's attention should sum to 1."""
        squared_errors = (1 - attention) ** 2
        return self.attention_penalty * squared_errors.sum(axis=-1, where=memory.region_mask)
