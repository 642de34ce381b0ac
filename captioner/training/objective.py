"""The interface between the training loop and an objective."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, PRNGKeyArray, UInt32

from captioner.config import Stage
from captioner.data.dataset import Split
from captioner.errors import InputError
from captioner.models.interface import CaptionModel, LazyFeatures, Weights

Metrics = dict[str, Array]
Seed = UInt32[np.ndarray, "3"]
"""The run's seed, the stage's seed and the step number, which determine a step's randomness."""
LoadStep = Callable[[np.ndarray, np.ndarray, Seed], Any]
"""Runs on the host, and maps `(item_indices, example_mask, seed)` to a step's inputs: a pytree of
`[batch, ...]` arrays whose `images` field indexes the training features."""


class StageContext(NamedTuple):
    """A stage's config, model and training data."""

    stage: Any
    model: CaptionModel
    """Only its shapes and tokenizer are used: a step takes the parameters as arguments."""
    split: Split
    features: LazyFeatures
    metric_settings: Mapping[str, Any] = {}


class TrainStepFunctions(abc.ABC):
    """How one stage builds its batches and computes its loss."""

    item_count: int
    """The number of items in an epoch."""
    microbatch_count: int
    update_count: int = 1
    """The number of optimizer updates on each batch."""
    has_host_rewards: bool = False
    """Whether each batch must pass through `add_host_rewards`."""
    make_batch: Partial
    """Maps `(model, features, inputs, seed)` to a batch, under `jit`. The batch's `item_count` is
    the number of terms that its loss averages. As a `Partial`, it passes its arrays as arguments
    of the compiled step rather than as constants."""

    def __init__(self, context: StageContext, loss: Callable[..., Any]):
        self.task, self.stage, self._loss = context, context.stage, loss

    @abc.abstractmethod
    def make_loader(self, start_model: CaptionModel, stage_seed: tuple[int, int]) -> LoadStep:
        """`start_model` has the stage's initial parameters."""

    @abc.abstractmethod
    def loss_fn(
        self,
        start_model: CaptionModel,
        params: Weights,
        batch: Any,
        key: PRNGKeyArray,
        epoch: Array,
    ) -> tuple[Array, Metrics]:
        """Returns the batch's mean loss and the metrics to log."""

    def compute_gradients(
        self,
        start_model: CaptionModel,
        params: Weights,
        batch: Any,
        key: PRNGKeyArray,
        epoch: Array,
    ) -> tuple[Weights, Metrics]:
        differentiate = jax.grad(self.loss_fn, argnums=1, has_aux=True)
        return differentiate(start_model, params, batch, key, epoch)

    def add_host_rewards(self, batch: Any) -> Any:
        """Adds the reward terms that cannot be compiled."""
        return batch

    def _call_loss(self, inputs: Any, shape: tuple[int, ...], unit: str) -> tuple[Array, Metrics]:
        """Calls the objective's loss, which must return one value per `unit`, in `shape`."""
        result = self._loss(inputs, self.stage, **self.stage.plugin_settings)
        losses, metrics = result if isinstance(result, tuple) else (result, {})
        if jnp.shape(losses) != shape:
            raise InputError(
                f"The objective {self.stage.objective} must return a loss for each {unit}: "
                f"expected shape {shape}, got {jnp.shape(losses)}."
            )
        return losses, metrics


@dataclasses.dataclass
class Objective:
    """A loss function, as decorated by `on_references` or `on_candidates`."""

    loss: Callable[..., Any]
    """Its keyword-only parameters are additional settings of the stage."""
    stage_type: type[Stage]
    functions_type: type[TrainStepFunctions]

    def __post_init__(self) -> None:
        functools.update_wrapper(self, self.loss)

    def __call__(self, context: StageContext) -> TrainStepFunctions:
        return self.functions_type(context, self.loss)


def make_step_key(seed: Seed) -> PRNGKeyArray:
    stage_key = jax.random.fold_in(jax.random.key(seed[0]), seed[1])
    return jax.random.fold_in(stage_key, seed[2])
