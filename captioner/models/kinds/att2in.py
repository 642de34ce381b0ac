"""Att2in (Rennie et al., 2017): the context vector feeds the LSTM's cell input, not its gates."""

import jax.numpy as jnp
from flax import nnx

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
        self.gates = Linear(2 * size, 3 * size, self.precision, rngs)
        self.candidates = Linear(3 * size, 2 * size, self.precision, rngs)

    def first(self, memory: Memory) -> tuple[Activations, Activations]:
        return jnp.zeros_like(memory.summary), jnp.zeros_like(memory.summary)

    def cell(
        self, memory: Memory, carry: tuple, embeddings: Activations
    ) -> tuple[tuple, Activations, AttentionWeights]:
        hidden, cell_state = carry
        context, attention = self.attend(memory, hidden)
        candidates = self.candidates(jnp.concatenate([embeddings, hidden, context], axis=-1))
        maxout = jnp.maximum(*jnp.split(candidates, 2, axis=-1))
        gate_logits = self.gates(jnp.concatenate([embeddings, hidden], axis=-1))
        hidden, cell_state = apply_lstm_gates(gate_logits, maxout, cell_state)
        return (hidden, cell_state), hidden, attention
