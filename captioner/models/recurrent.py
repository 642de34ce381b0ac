"""The base class of RNN decoders with attention. A subclass defines its initial carry and cell."""

import abc
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from captioner.layers import Linear
from captioner.models.architecture import Architecture, Captioner
from captioner.models.dropout import NO_DROPOUT, Dropout
from captioner.models.regions import get_region_mask
from captioner.runtime.precision import mixed_precision_einsum
from decoding.types import gather_beams

Activations = Float[Array, "batch width size"]
AttentionWeights = Float[Array, "batch width regions"]


class Memory(NamedTuple):
    """The encoded image."""

    summary: Float[Array, "batch 1 size"]
    """The global image embedding."""
    regions: Float[Array, "batch regions size"]
    keys: Float[Array, "batch regions attention_size"]
    region_mask: Bool[Array, "batch 1 regions"]


class Recurrent(Captioner):
    """Implements teacher forcing and incremental decoding in terms of `first` and `cell`."""

    def __init__(self, architecture: Architecture, rngs: nnx.Rngs):
        super().__init__(architecture, rngs)
        size, self.precision = architecture.config.size, architecture.precision
        # Additive attention is elementwise, and would be slow at the full hidden size.
        attention_size = math.ceil(size / 2)
        self.embedding = nnx.Param(0.5 * rngs.normal((architecture.vocab, size)))
        self.key = Linear(size, attention_size, self.precision, rngs)
        self.query = Linear(size, attention_size, self.precision, rngs)
        self.score = nnx.Param(rngs.normal((attention_size,)) * attention_size**-0.5)
        self.output = Linear(size, architecture.vocab, self.precision, rngs)

    @abc.abstractmethod
    def first(self, memory: Memory) -> Any:
        """Returns the initial carry. Each leaf is `[batch, 1, size]`."""

    @abc.abstractmethod
    def cell(
        self, memory: Memory, carry: Any, embeddings: Activations, /
    ) -> tuple[Any, Activations, AttentionWeights]:
        """Returns the next carry, the input to the output layer, and the attention weights."""

    def attend(self, memory: Memory, hidden: Activations) -> tuple[Activations, AttentionWeights]:
        """Returns the context vector and weights of additive attention (Bahdanau et al., 2015)."""
        weights = self.compute_attention_weights(memory, hidden)
        return self.compute_context(memory, weights), weights

    def compute_attention_weights(self, memory: Memory, hidden: Activations) -> AttentionWeights:
        activations = jnp.tanh(memory.keys[:, None] + self.query(hidden)[:, :, None])
        logits = (activations * self.score[...]).sum(axis=-1)
        return jax.nn.softmax(logits, where=memory.region_mask)

    def compute_context(self, memory: Memory, weights: AttentionWeights) -> Activations:
        return mixed_precision_einsum("bwr,brs->bws", weights, memory.regions, self.precision)

    def encode(self, features: Array, dropout: Dropout = NO_DROPOUT) -> Memory:
        summary, regions = self.regions(features, dropout)
        return Memory(summary, regions, self.key(regions), get_region_mask(features)[:, None])

    def __call__(
        self, memory: Memory, tokens: Array, positions: Array, dropout: Dropout = NO_DROPOUT
    ) -> tuple[Array, Array]:
        return self.unroll_cell(self.cell, memory, tokens, positions, dropout)

    def unroll_cell(
        self,
        cell: Callable[..., tuple[Any, Activations, AttentionWeights]],
        memory: Memory,
        tokens: Array,
        positions: Array,
        dropout: Dropout,
        *extra_inputs: Float[Array, "batch length any"],
    ) -> tuple[Array, Array]:
        """Returns the logits and attention weights of scanning `cell` over packed `tokens`.

        The carry is reset at the start of each caption. `cell` receives each step's slice of
        `extra_inputs` after the token embeddings.
        """
        initial_carry = self.first(memory)

        def run_step(carry: Any, step_inputs: list[Array]) -> tuple[Any, tuple[Array, Array]]:
            is_start, *cell_inputs = step_inputs
            carry = jax.tree.map(
                lambda initial, current: jnp.where(is_start, initial, current), initial_carry, carry
            )
            carry, output, attention = cell(memory, carry, *cell_inputs)
            return carry, (output[:, 0], attention[:, 0])

        start_mask = jnp.broadcast_to(positions == 0, tokens.shape)[..., None]
        inputs = (start_mask, dropout(self.embedding[tokens]), *extra_inputs)
        time_major_inputs = [x.swapaxes(0, 1)[:, :, None] for x in inputs]
        _, (outputs, attention) = jax.lax.scan(run_step, initial_carry, time_major_inputs)
        return self.output(dropout(outputs.swapaxes(0, 1))), attention.swapaxes(0, 1)

    def start(self, memory: Memory, width: int) -> tuple[Memory, Any]:
        return memory, jax.tree.map(lambda x: x.repeat(width, axis=1), self.first(memory))

    def step(self, state: tuple[Memory, Any], tokens: Array, position: Array) -> tuple:
        memory, carry = state
        carry, output, attention = self.cell(memory, carry, self.embedding[tokens])
        return self.output(output), attention, (memory, carry)

    def reorder(self, state: tuple[Memory, Any], parents: Array) -> tuple[Memory, Any]:
        memory, carry = state
        return memory, jax.tree.map(lambda x: gather_beams(x, parents), carry)


def apply_lstm_gates(
    gate_logits: Array, candidate: Activations, cell_state: Activations
) -> tuple[Activations, Activations]:
    """Returns an LSTM's next hidden state and cell state."""
    input_gate, forget_gate, output_gate = jnp.split(jax.nn.sigmoid(gate_logits), 3, axis=-1)
    cell_state = forget_gate * cell_state + input_gate * candidate
    return output_gate * jnp.tanh(cell_state), cell_state
