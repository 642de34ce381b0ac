"""The Meshed-Memory Transformer (Cornia et al., 2020), in pre-norm form."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from captioner.layers import Heads, Linear
from captioner.models.architecture import Architecture
from captioner.models.kinds import transformer
from captioner.models.kv_cache import KeysAndValues


class MemoryAugmentedEncoderLayer(transformer.EncoderLayer):
    """Self-attention over the regions plus `memory_slots` learned keys and values."""

    def __init__(self, architecture: Architecture, rngs: nnx.Rngs):
        super().__init__(architecture, rngs)
        config = architecture.config
        shape = (2, 1, config.heads, config.memory_slots, config.size // config.heads)
        self.slots = nnx.Param(0.2 * rngs.normal(shape))  # keys, then values

    def get_attention_inputs(self, x: Array, region_mask: Array) -> tuple[Heads, Heads, Array]:
        batch_size, slot_count = len(x), self.slots.shape[3]
        projections = self.self_attention.project_keys_and_values(x)
        keys, values = (
            jnp.concatenate([projection, slots.repeat(batch_size, axis=0)], axis=2)
            for projection, slots in zip(projections, self.slots[...], strict=True)
        )
        padding = ((0, 0), (0, 0), (0, slot_count))
        return keys, values, jnp.pad(region_mask, padding, constant_values=True)


class MeshedDecoderLayer(transformer.DecoderLayer):
    """Cross-attends to every encoder layer's output with shared projections, and gates each:

    sum_i sigmoid(W_i [x, context_i]) * context_i / sqrt(encoder_layers)
    """

    def __init__(self, architecture: Architecture, rngs: nnx.Rngs):
        super().__init__(architecture, rngs)
        config, precision = architecture.config, architecture.precision
        self.gates = nnx.List(
            [
                Linear(2 * config.size, config.size, precision, rngs)
                for _ in range(config.encoder_layers)
            ]
        )

    def cross_attend(
        self, x: Array, encoder_kvs: list[KeysAndValues], region_mask: Array
    ) -> tuple[Array, Array]:
        output_sum = weight_sum = jnp.zeros(())
        for gate, (keys, values) in zip(self.gates, encoder_kvs, strict=True):
            context, weights = self.cross_attention.attend(x, keys, values, region_mask)
            output_sum += jax.nn.sigmoid(gate(jnp.concatenate([x, context], axis=-1))) * context
            weight_sum += weights
        return output_sum / len(encoder_kvs) ** 0.5, weight_sum / len(encoder_kvs)


class Model(transformer.Model):
    """With `encoder_layers=0`, the encoder is as deep as the decoder."""

    encoder_layer_class = MemoryAugmentedEncoderLayer
    decoder_layer_class = MeshedDecoderLayer

    def __init__(self, architecture: Architecture, rngs: nnx.Rngs):
        config = architecture.config
        config = dataclasses.replace(config, encoder_layers=config.encoder_layers or config.layers)
        super().__init__(dataclasses.replace(architecture, config=config), rngs)

    def select_encoder_outputs(self, encoder_outputs: list[Array]) -> list[Array]:
        return encoder_outputs
