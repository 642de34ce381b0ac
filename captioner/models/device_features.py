"""Image features that stay in an accelerator's memory, so that batches need no host transfer."""

import dataclasses
from typing import Any

import jax
import numpy as np

from captioner.models.interface import LazyFeatures
from captioner.runtime import sharding


@dataclasses.dataclass(frozen=True)
class DeviceFeatures:
    table: Any
    """`[images, regions, features]`, replicated on every device."""

    def __len__(self) -> int:
        return len(jax.tree.leaves(self.table)[0])

    def __getitem__(self, indices: np.ndarray | slice) -> Any:
        return gather_rows(self.table, np.arange(len(self))[indices])


@jax.jit
def gather_rows(table: Any, indices: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[indices], table)


def move_to_device(features: LazyFeatures) -> LazyFeatures:
    """Returns `features` as `DeviceFeatures` if they fit on this single host's accelerators."""
    if not sharding.has_accelerator() or jax.process_count() > 1:
        return features
    image_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(features[:1]))
    if image_bytes * len(features) > sharding.get_batch_memory_limit():
        return features
    return DeviceFeatures(jax.device_put(features[:], sharding.get_replicated_sharding()))
