"""A pre-norm Transformer with tied input and output embeddings (Vaswani et al., 2017)."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from captioner.layers import Attention, FeedForward, Heads, SelfAttention, dot_product_attention
from captioner.models.architecture import Architecture, Captioner
from captioner.models.dropout import NO_DROPOUT, Dropout
from captioner.models.kv_cache import KeysAndValues, KVCache
from captioner.models.packing import make_ancestor_mask
from captioner.models.regions import get_region_mask
from captioner.runtime.precision import (
    QuantizedMatrix,
    mixed_precision_einsum,
    multiply_quantized,
    quantize_rows,
)


class Memory(NamedTuple):
    """The encoded image."""

    summary: Float[Array, "batch 1 features"]
    """The global image embedding, which is added to every token embedding."""
    region_mask: Bool[Array, "batch 1 regions"]
    cross_attention_kvs: list[list[KeysAndValues]]
    """For each decoder layer, the keys and values of each encoder output that it attends to."""


class EncoderLayer(nnx.Module):
    def __init__(self, architecture: Architecture, rngs: nnx.Rngs):
        config, precision = architecture.config, architecture.precision
        self.self_norm = nnx.LayerNorm(config.size, rngs=rngs)
        self.self_attention = Attention(config.size, config.heads, precision, rngs)
        self.feed_norm = nnx.LayerNorm(config.size, rngs=rngs)
        self.feed_forward = FeedForward(config.size, config.feed_forward, precision, rngs)
        self.output_norm = nnx.LayerNorm(config.size, rngs=rngs)

    def get_attention_inputs(self, x: Array, region_mask: Array) -> tuple[Heads, Heads, Array]:
        """Returns the keys, values and mask of self-attention."""
        keys, values = self.self_attention.project_keys_and_values(x)
        return keys, values, region_mask

    def __call__(
        self, x: Float[Array, "batch regions features"], region_mask: Array, dropout: Dropout
    ) -> Array:
        normalized = self.self_norm(x)
        keys, values, attention_mask = self.get_attention_inputs(normalized, region_mask)
        attended, _ = self.self_attention.attend(normalized, keys, values, attention_mask)
        x += dropout(attended)
        return x + dropout(self.feed_forward(self.feed_norm(x)))


class DecoderLayer(nnx.Module):
    def __init__(self, architecture: Architecture, rngs: nnx.Rngs):
        config, precision = architecture.config, architecture.precision
        self.self_norm = nnx.LayerNorm(config.size, rngs=rngs)
        self.self_attention = SelfAttention(config.size, config.heads, precision, rngs)
        self.cross_norm = nnx.LayerNorm(config.size, rngs=rngs)
        self.cross_attention = Attention(config.size, config.heads, precision, rngs)
        self.feed_norm = nnx.LayerNorm(config.size, rngs=rngs)
        self.feed_forward = FeedForward(config.size, config.feed_forward, precision, rngs)

    def cross_attend(
        self, x: Array, encoder_kvs: list[KeysAndValues], region_mask: Array
    ) -> tuple[Array, Array]:
        """Returns the cross-attention output, and each head's weights over regions."""
        keys, values = encoder_kvs[-1]
        return self.cross_attention.attend(x, keys, values, region_mask)

    def __call__(
        self,
        x: Float[Array, "batch length features"],
        attend_to_prefix: Callable[[Heads, Heads, Heads], tuple[Heads, Any]],
        encoder_kvs: list[KeysAndValues],
        region_mask: Bool[Array, "batch 1 regions"],
        dropout: Dropout,
    ) -> tuple[Float[Array, "batch length features"], Float[Array, "batch length regions"], Any]:
        """Returns the output, the attention over regions, and the layer's updated KV cache.

        `attend_to_prefix` maps the queries, keys and values of `x` to the self-attention output
        and that cache.
        """
        queries, keys, values = self.self_attention.project_qkv(self.self_norm(x))
        head_outputs, layer_cache = attend_to_prefix(queries, keys, values)
        x += dropout(self.self_attention.project_output(head_outputs))
        context, attention = self.cross_attend(self.cross_norm(x), encoder_kvs, region_mask)
        x += dropout(context)
        x += dropout(self.feed_forward(self.feed_norm(x)))
        return x, attention.mean(axis=1), layer_cache


class Model(Captioner):
    """It returns the last layer's cross-attention weights, averaged over heads."""

    encoder_layer_class = EncoderLayer
    decoder_layer_class = DecoderLayer

    def __init__(self, architecture: Architecture, rngs: nnx.Rngs):
        super().__init__(architecture, rngs)
        config = architecture.config
        self.embedding = nnx.Param(0.02 * rngs.normal((architecture.vocab, config.size)))
        # Position embeddings. Like every parameter's name, `places` is a checkpoint key.
        self.places = nnx.Param(0.2 * rngs.normal((architecture.max_length, config.size)))
        self.layers = nnx.List(
            [self.decoder_layer_class(architecture, rngs) for _ in range(config.layers)]
        )
        self.encoder = nnx.List(
            [self.encoder_layer_class(architecture, rngs) for _ in range(config.encoder_layers)]
        )
        self.norm = nnx.LayerNorm(config.size, rngs=rngs)
        self.bias = nnx.Param(jnp.zeros(architecture.vocab))
        self.precision = architecture.precision
        self.quantized_embedding: QuantizedMatrix | None = nnx.data(None)

    def prepare_for_inference(self, quantize: bool) -> None:
        if quantize:
            self.quantized_embedding = quantize_rows(self.embedding[...])

    def encode(self, features: Array, dropout: Dropout = NO_DROPOUT) -> Memory:
        summary, regions = self.regions(features, dropout)
        region_mask = get_region_mask(features)[:, None]
        x, encoder_outputs = regions, []
        for layer in self.encoder:
            x = layer(x, region_mask, dropout)
            encoder_outputs.append(layer.output_norm(x))
        selected_outputs = self.select_encoder_outputs(encoder_outputs or [regions])
        cross_attention_kvs = [
            [layer.cross_attention.project_keys_and_values(output) for output in selected_outputs]
            for layer in self.layers
        ]
        return Memory(summary, region_mask, cross_attention_kvs)

    def select_encoder_outputs(self, encoder_outputs: list[Array]) -> list[Array]:
        """Returns the encoder layers' outputs that the decoder cross-attends to."""
        return encoder_outputs[-1:]

    def __call__(
        self, memory: Memory, tokens: Array, positions: Array, dropout: Dropout = NO_DROPOUT
    ) -> tuple[Array, Array]:
        attention_mask = make_ancestor_mask(positions)
        x = dropout(self._embed_tokens(memory, tokens, positions))

        def attend_to_prefix(queries: Heads, keys: Heads, values: Heads) -> tuple[Heads, None]:
            head_outputs, _ = dot_product_attention(
                queries, keys, values, attention_mask, self.precision
            )
            return head_outputs, None

        for layer, encoder_kvs in zip(self.layers, memory.cross_attention_kvs, strict=True):
            x, attention, _ = layer(x, attend_to_prefix, encoder_kvs, memory.region_mask, dropout)
        return self._compute_logits(x), attention

    def start(self, memory: Memory, width: int) -> tuple[Memory, KVCache]:
        rounded_kvs = jax.tree.map(lambda x: x.astype(self.precision), memory.cross_attention_kvs)
        template = [encoder_kvs[0] for encoder_kvs in rounded_kvs]
        max_length = self.places.shape[0]
        cache = KVCache.create_empty(template, width, max_length)
        return memory._replace(cross_attention_kvs=rounded_kvs), cache

    def step(self, state: tuple[Memory, KVCache], tokens: Array, position: Array) -> tuple:
        """Hypotheses lie along the query axis, so an image's keys and values are never tiled."""
        memory, cache = state
        cache = cache.assign_slots(position)
        x = self._embed_tokens(memory, tokens, position)

        def append_and_attend(
            layer_cache: KeysAndValues, queries: Heads, keys: Heads, values: Heads
        ) -> tuple[Heads, KeysAndValues]:
            layer_cache = cache.write_keys_and_values(layer_cache, (keys, values), position)
            return cache.attend_to_cache(layer_cache, position, queries), layer_cache

        updated_caches = []
        for layer, encoder_kvs, layer_cache in zip(
            self.layers, memory.cross_attention_kvs, cache.layers, strict=True
        ):
            attend_to_prefix = functools.partial(append_and_attend, layer_cache)
            x, attention, updated_cache = layer(
                x, attend_to_prefix, encoder_kvs, memory.region_mask, NO_DROPOUT
            )
            updated_caches.append(updated_cache)
        return self._compute_logits(x), attention, (memory, cache._replace(layers=updated_caches))

    def reorder(self, state: tuple[Memory, KVCache], parents: Array) -> tuple[Memory, KVCache]:
        memory, cache = state
        return memory, cache.reorder_ancestors(parents)

    def _embed_tokens(self, memory: Memory, tokens: Array, positions: Array) -> Array:
        token_embeddings = self.embedding[tokens] * self.embedding.shape[1] ** 0.5
        return token_embeddings + self.places[positions] + memory.summary

    def _compute_logits(self, x: Float[Array, "batch length features"]) -> Array:
        rows = self.norm(x).reshape(-1, x.shape[-1])
        if self.quantized_embedding is None:
            logits = mixed_precision_einsum("rf,vf->rv", rows, self.embedding[...], self.precision)
        else:
            logits = multiply_quantized(rows, self.quantized_embedding)
        return (logits + self.bias[...]).reshape(*x.shape[:-1], -1)
