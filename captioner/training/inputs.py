"""The input pipeline: shuffles the data, and prefetches each dispatch's inputs to the device."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike

from captioner.models.interface import LazyFeatures
from captioner.runtime import sharding
from captioner.training.objective import LoadStep, Seed


class DispatchInputs(NamedTuple):
    """The inputs of consecutive steps. Arrays are `[batch, steps_per_dispatch, ...]`."""

    steps: Any
    features: Any
    """None if the features are already on the device."""
    first_seed: Seed
    step_count: np.int32

    def get_seed(self, index: ArrayLike) -> Any:
        return jnp.asarray(self.first_seed).at[2].add(jnp.uint32(index))


@dataclasses.dataclass(frozen=True, kw_only=True)
class InputPipeline:
    """The inputs of a step depend only on `seed` and the step's number, which starts at 1."""

    load_step: LoadStep
    item_count: int
    batch_size: int
    batch_multiple: int
    """Each batch is padded to a multiple of this, to divide among devices and microbatches."""
    steps_per_dispatch: int
    features: LazyFeatures | None
    seed: tuple[int, int]

    def prefetch(self, dispatches: Sequence[range]) -> Iterator[DispatchInputs]:
        """Yields each dispatch's inputs, while a thread loads those of the next."""
        if not dispatches:
            return
        # The first load may precompute rollouts, which Ctrl-C must be able to interrupt.
        inputs = self.load_dispatch(dispatches[0])
        with ThreadPoolExecutor(1) as loader:
            for steps in dispatches[1:]:
                next_inputs = loader.submit(self.load_dispatch, steps)
                yield inputs
                inputs = next_inputs.result()
        yield inputs

    def load_dispatch(self, steps: range) -> DispatchInputs:
        loaded = [self._load_inputs(step) for step in steps]
        loaded += loaded[-1:] * (self.steps_per_dispatch - len(steps))
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves, axis=1), *loaded)

        def gather_rows(rows: np.ndarray) -> tuple:
            local_inputs = jax.tree.map(lambda leaf: leaf[rows], stacked)
            features = None if self.features is None else self.features[local_inputs.images]
            return local_inputs, features

        step_inputs, features = sharding.shard_batch(gather_rows, np.arange(len(stacked.images)))
        return DispatchInputs(step_inputs, features, self._get_seed(steps[0]), np.int32(len(steps)))

    def _load_inputs(self, step: int) -> Any:
        epoch, index = divmod(step - 1, -(-self.item_count // self.batch_size))
        items, example_mask = _shuffle_into_batches(
            (*self.seed, epoch), self.item_count, self.batch_size, self.batch_multiple
        )
        return self.load_step(items[index], example_mask[index], self._get_seed(step))

    def _get_seed(self, step: int) -> Seed:
        return np.array([*self.seed, step], np.uint32)


@functools.lru_cache(4)
def _shuffle_into_batches(
    seed: tuple[int, ...], item_count: int, batch_size: int, batch_multiple: int
) -> tuple[np.ndarray, np.ndarray]:
    order = np.random.default_rng(seed).permutation(item_count)
    return sharding.make_padded_batches(order, batch_size, batch_multiple)
