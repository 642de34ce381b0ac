"""A KV cache for beam search that is indexed by ancestor, so that it is never reordered.

Every step appends one key and value per hypothesis. Reordering the beam gathers only a small table
of ancestor indices, and each hypothesis attends to the slots that its ancestors wrote.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from captioner.layers import Heads, dot_product_attention_with_logsumexp
from captioner.runtime import sharding
from decoding.types import gather_beams

MAX_MASKED_WIDTH = 48
"""The widest beam that selects its ancestors' slots with a mask. A wider one gathers them."""
BUCKET_THRESHOLD = 128
"""On a CPU, a cache with more slots per image than this is read at bucketed lengths."""
BUCKET_COUNT = 4

KeysAndValues = tuple[Heads, Heads]


class KVCache(NamedTuple):
    layers: list[KeysAndValues]
    """Hypothesis `i` writes slot `position * max_width + i` along the length axis."""
    ancestors: Int[Array, "batch width length"]
    """The index `i` of each hypothesis's ancestor at each position, or -1 at future positions."""

    @classmethod
    def create_empty(cls, template: list[KeysAndValues], width: int, max_length: int) -> "KVCache":
        """Returns a zeroed cache with the layer count, batch, heads and dtype of `template`."""

        def allocate_slots(x: Heads) -> Heads:
            batch_size, head_count, _, head_size = x.shape
            return jnp.zeros((batch_size, head_count, max_length * width, head_size), x.dtype)

        layers = jax.tree.map(allocate_slots, template)
        batch_size = len(template[0][0])
        return cls(layers, jnp.full((batch_size, width, max_length), -1))

    def write_keys_and_values(
        self, layer_cache: KeysAndValues, updates: Sequence[Heads], position: Array
    ) -> tuple:
        """Returns `layer_cache` with the keys and values in `updates` written at `position`."""
        first_slot = position * self._get_max_width(layer_cache[0])
        return tuple(
            jax.lax.dynamic_update_slice_in_dim(cached, update.astype(cached.dtype), first_slot, 2)
            for cached, update in zip(layer_cache, updates, strict=True)
        )

    def assign_slots(self, position: Array) -> "KVCache":
        """Assigns slot `i` at `position` to hypothesis `i`."""
        width = self.ancestors.shape[1]
        return self._replace(ancestors=self.ancestors.at[..., position].set(jnp.arange(width)))

    def reorder_ancestors(self, parents: Int[Array, "batch width"]) -> "KVCache":
        return self._replace(ancestors=gather_beams(self.ancestors, parents))

    def attend_to_cache(self, layer_cache: KeysAndValues, position: Array, queries: Heads) -> Heads:
        """Returns each hypothesis's attention output over its ancestors' slots."""
        output, _ = self.attend_with_logsumexp(layer_cache, position, queries)
        return output

    def attend_with_logsumexp(
        self,
        layer_cache: KeysAndValues,
        position: Array,
        queries: Heads,
        bucket_threshold: int = BUCKET_THRESHOLD,
    ) -> tuple[Heads, Array]:
        """Returns the attention output over the ancestors' slots, and its logits' logsumexp.

        On a CPU, a cache with more slots than the bucket threshold is read through `lax.switch`,
        at the shortest static length that includes `position`.
        """
        max_length, max_width = self.ancestors.shape[2], self._get_max_width(layer_cache[0])
        # On an accelerator, a branch synchronizes with the host and each bucket adds kernels.
        is_bucketed = max_width * max_length > bucket_threshold and not sharding.has_accelerator()
        stride = math.ceil(max_length / BUCKET_COUNT) if is_bucketed else max_length
        attend = (
            self._attend_with_mask if max_width <= MAX_MASKED_WIDTH else self._attend_with_gather
        )
        branches = [
            functools.partial(attend, min(length, max_length))
            for length in range(stride, max_length + stride, stride)
        ]
        return jax.lax.switch(position // stride, branches, queries, *layer_cache)

    def _get_max_width(self, keys: Heads) -> int:
        """Returns the allocated slots per position. A narrower search leaves the last unused."""
        return keys.shape[2] // self.ancestors.shape[2]

    def _attend_with_mask(
        self, length: int, queries: Heads, keys: Heads, values: Heads
    ) -> tuple[Heads, Array]:
        """Attends to all of an image's slots and masks non-ancestors. Cost is O(width ** 2)."""
        max_width = self._get_max_width(keys)
        is_ancestor = self.ancestors[..., :length, None] == jnp.arange(max_width)
        attention_mask = jax.lax.collapse(is_ancestor, 2)
        keys, values = (x[:, :, : length * max_width] for x in (keys, values))
        output, _, logsumexp = dot_product_attention_with_logsumexp(
            queries, keys, values, attention_mask, keys.dtype.name
        )
        return output, logsumexp

    def _attend_with_gather(
        self, length: int, queries: Heads, keys: Heads, values: Heads
    ) -> tuple[Heads, Array]:
        """Gathers each hypothesis's ancestor slots, and attends with one row per hypothesis."""
        batch_size, head_count, width, head_size = queries.shape
        ancestors = self.ancestors[..., :length]
        slots = jnp.arange(length) * self._get_max_width(keys) + jnp.maximum(ancestors, 0)
        slot_indices = slots[:, :, None]
        image_indices = jnp.arange(batch_size)[:, None, None, None]
        head_indices = jnp.arange(keys.shape[1])[:, None]
        keys, values = (
            jax.lax.collapse(x[image_indices, head_indices, slot_indices], 0, 2)
            for x in (keys, values)
        )
        queries = queries.swapaxes(1, 2).reshape(-1, head_count, 1, head_size)
        attention_mask = (ancestors >= 0).reshape(-1, 1, length)
        output, _, logsumexp = dot_product_attention_with_logsumexp(
            queries, keys, values, attention_mask, keys.dtype.name
        )

        def unflatten_hypotheses(x: Array) -> Array:
            return x.reshape(batch_size, width, head_count, -1).swapaxes(1, 2)

        return unflatten_hypotheses(output), unflatten_hypotheses(logsumexp)
