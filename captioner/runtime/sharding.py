"""Data parallelism with `jax.sharding`: batches are sharded, and everything else is replicated.

With several hosts, each runs the same command on a shared workdir, and only host 0 writes.
"""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Generator, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Bool, Int

from captioner.errors import InputError
from captioner.runtime import hardware

MAX_CPU_WORKERS = 4
CPU_BATCH_MEMORY_BYTES = 2**30
_SHARDED, _REPLICATED = PartitionSpec("batch"), PartitionSpec()


def _make_mesh(devices: Sequence) -> Mesh:
    """Returns a mesh with one `batch` axis, along which each host's devices are contiguous."""
    return Mesh(sorted(devices, key=lambda device: (device.process_index, device.id)), "batch")


def has_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def is_primary_host() -> bool:
    """Returns whether this is host 0, which writes files and prints results."""
    return jax.process_index() == 0


def get_worker_count() -> int:
    """Returns the number of batches to decode concurrently.

    A decoding step's matmuls are too small to parallelize well across a CPU's cores, so each
    worker thread decodes a separate batch.
    """
    if has_accelerator() or jax.device_count() > 1:
        return 1
    return min(hardware.get_core_count(), MAX_CPU_WORKERS)


def get_batch_memory_limit() -> int:
    """Returns the device memory, in bytes, allowed for one batch or one feature table.

    On a GPU this is a quarter of JAX's limit, so that two runs with both can share the device.
    """
    if megabytes := os.environ.get("CAPTIONER_BATCH_MB"):
        if not megabytes.isdecimal():
            raise InputError(
                f"CAPTIONER_BATCH_MB must be a non-negative integer, got {megabytes!r}."
            )
        return int(megabytes) * 2**20
    stats = jax.local_devices()[0].memory_stats()
    return stats["bytes_limit"] // 4 if stats else CPU_BATCH_MEMORY_BYTES


def synchronize_hosts() -> None:
    """Blocks until every host has reached this barrier."""
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("captioner")


@contextlib.contextmanager
def acquire_write_access() -> Generator[bool]:
    """Yields whether this host may write, between two barriers that keep other hosts' reads out."""
    synchronize_hosts()
    yield is_primary_host()
    synchronize_hosts()


def get_replicated_sharding() -> NamedSharding:
    """Returns the sharding that replicates an array on every device."""
    return NamedSharding(_make_mesh(jax.devices()), _REPLICATED)


def get_batch_sharding() -> NamedSharding:
    """Returns the sharding that splits an array's first axis across all devices."""
    return NamedSharding(_make_mesh(jax.devices()), _SHARDED)


def replicate_tree(tree: Any) -> Any:
    """Copies `tree` to every device. Every host must pass the same values."""

    def to_array(leaf: Any) -> Any:  # `jnp.asarray` would compile a program for each shape
        if isinstance(leaf, jax.Array):
            return leaf
        return np.asarray(leaf, jax.dtypes.result_type(leaf))

    return jax.device_put(jax.tree.map(to_array, tree), get_replicated_sharding())


def make_padded_batches(
    indices: Int[np.ndarray, " examples"], batch_size: int, multiple: int = 1
) -> tuple[Int[np.ndarray, "batches batch"], Bool[np.ndarray, "batches batch"]]:
    """Returns `indices` in batches of one shape, and a mask that is false for padding.

    Repeated indices pad the last batch, and pad every batch to a multiple of `multiple` so that
    devices can split it evenly. A single shape avoids recompilation.
    """
    example_count = len(indices)
    batch_count = math.ceil(example_count / batch_size)
    positions = np.arange(batch_count * batch_size).reshape(-1, batch_size)
    padding = ((0, 0), (0, -batch_size % multiple))
    positions = np.pad(positions, padding, constant_values=example_count)
    return indices[positions % example_count], positions < example_count


def shard_batch(load_rows: Callable[..., Any], *arrays: np.ndarray) -> Any:
    """Returns `load_rows(*arrays)`, sharded across all devices. Each host loads only its rows."""
    local_arrays = (np.split(array, jax.process_count())[jax.process_index()] for array in arrays)
    return jax.make_array_from_process_local_data(get_batch_sharding(), load_rows(*local_arrays))


def map_over_shards(
    function: Callable[..., Any], replicated_args: tuple, *sharded_args: Any
) -> Any:
    """Calls `function(*replicated_args, *sharded_args)` on each device's shard, inside a `jit`.

    Without `shard_map`, XLA would all-gather a search's hypotheses at every decoding step.
    """
    if jax.device_count() > 1:
        function = jax.shard_map(
            function,
            mesh=_make_mesh(jax.devices()),
            in_specs=(_REPLICATED,) * len(replicated_args) + (_SHARDED,) * len(sharded_args),
            out_specs=_SHARDED,
            check_vma=False,
        )
    return function(*replicated_args, *sharded_args)


def broadcast_from_primary_host(tree: Any) -> Any:
    """Broadcasts host 0's value of `tree` to every host."""
    return multihost_utils.broadcast_one_to_all(tree) if jax.process_count() > 1 else tree


def is_true_on_any_host(flag: bool) -> bool:
    """Returns whether `flag` is true on any host."""
    if jax.process_count() > 1:
        return bool(multihost_utils.process_allgather(np.array(flag)).any())
    return flag


def gather_to_host(tree: Any) -> Any:
    """Gathers a tree of sharded arrays into complete NumPy arrays on every host."""
    if jax.process_count() > 1:
        return multihost_utils.process_allgather(tree, tiled=True)
    return jax.device_get(tree)


def jit_on_local_devices(
    function: Callable, params: Any, compiler_options: dict[str, Any]
) -> Callable[[np.ndarray], jax.Array]:
    """Compiles `lambda batch: function(params, batch)`, sharded across this host's devices."""
    mesh = _make_mesh(jax.local_devices())
    replicated, sharded = NamedSharding(mesh, _REPLICATED), NamedSharding(mesh, _SHARDED)
    program = jax.jit(
        function, in_shardings=(replicated, sharded), compiler_options=compiler_options
    )
    return functools.partial(program, jax.device_put(params, replicated))
