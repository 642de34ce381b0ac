"""A stage's compiled training step: rollout, reward, gradients and optimizer update."""

import functools
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial
from jaxtyping import Array, PRNGKeyArray

from captioner.models.device_features import DeviceFeatures, gather_rows
from captioner.models.interface import CaptionModel, Weights
from captioner.runtime import sharding
from captioner.runtime.compiler import jit_by_precision
from captioner.training.inputs import DispatchInputs, InputPipeline
from captioner.training.objective import (
    Metrics,
    Seed,
    StageContext,
    TrainStepFunctions,
    make_step_key,
)
from captioner.training.optimizer import make_optimizer

ACCELERATOR_STEPS_PER_DISPATCH = 5
"""Enough to hide the host's cost of a dispatch, and few enough to react to SIGTERM promptly."""


class TrainState(NamedTuple):
    params: Weights
    opt_state: Any


class TrainStep:
    """Its programs depend only on the shapes of `context.model`, so it can be built and compiled
    before the stage's starting weights exist."""

    def __init__(
        self, name: str, context: StageContext, functions: TrainStepFunctions, run_seed: int
    ):
        self._stage, self._features, self._functions = context.stage, context.features, functions
        self._seed = (run_seed, zlib.crc32(name.upper().encode()))
        self.batch_size = min(context.stage.batch_size, functions.item_count)
        self.steps_per_epoch = -(-functions.item_count // self.batch_size)
        self.optimizer = make_optimizer(
            context.stage, self.steps_per_epoch * functions.update_count
        )
        is_batched = sharding.has_accelerator() and not functions.has_host_rewards
        self.steps_per_dispatch = ACCELERATOR_STEPS_PER_DISPATCH if is_batched else 1

        table = context.features.table if isinstance(context.features, DeviceFeatures) else None
        self._constants = sharding.replicate_tree((functions.make_batch, table))

        def jit_step(function: Callable, **options: Any) -> Any:
            return jit_by_precision(function, **options)(context.model.precision)

        state_options = {"donate_argnums": 0, "out_shardings": sharding.get_replicated_sharding()}
        self._run_fused_steps = jit_step(self._run_steps, **state_options)
        # A reward on the host splits the step into these two programs.
        self._run_rollout = jit_step(self._make_batch, out_shardings=sharding.get_batch_sharding())
        self._run_updates = jit_step(self._apply_updates, **state_options)

    def init_state(self, params: Weights) -> TrainState:
        """Returns the state before the first step, in host memory."""
        shapes = jax.eval_shape(self.optimizer.init, params)
        # AdamW's moments and step counts all start at zero.
        return TrainState(params, jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes))

    def make_input_pipeline(self, start_model: CaptionModel) -> InputPipeline:
        return InputPipeline(
            load_step=self._functions.make_loader(start_model, self._seed),
            item_count=self._functions.item_count,
            batch_size=self.batch_size,
            batch_multiple=self._stage.accumulate * jax.device_count(),
            steps_per_dispatch=self.steps_per_dispatch,
            features=None if isinstance(self._features, DeviceFeatures) else self._features,
            seed=self._seed,
        )

    def __call__(
        self, state: TrainState, start_model: CaptionModel, inputs: DispatchInputs
    ) -> tuple[TrainState, Metrics]:
        """Runs `inputs.step_count` steps and donates `state`. Each metric has one value for each
        of `steps_per_dispatch` steps, of which the first `inputs.step_count` are valid."""
        if not self._functions.has_host_rewards:
            return self._run_fused_steps(state, start_model, self._constants, inputs)
        batch = self._run_rollout(state.params, start_model, self._constants, inputs)
        batch = self._functions.add_host_rewards(batch)
        return self._run_updates(state, start_model, batch, inputs.first_seed)

    def precompile_step(self, model: CaptionModel, params: Weights) -> None:
        """Compiles the step's programs without running them. Only the arguments' shapes matter."""

        def make_abstract(tree: Any, placement: jax.sharding.Sharding) -> Any:
            return jax.tree.map(
                lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placement), tree
            )

        state, model = make_abstract(
            (self.init_state(params), model), sharding.get_replicated_sharding()
        )
        inputs = self.make_input_pipeline(model).load_dispatch(range(1, 2))
        if not self._functions.has_host_rewards:
            self._run_fused_steps.lower(state, model, self._constants, inputs).compile()
            return
        rollout = self._run_rollout.lower(state.params, model, self._constants, inputs)
        batch = make_abstract(rollout.out_info, sharding.get_batch_sharding())
        rollout.compile()
        self._run_updates.lower(state, model, batch, inputs.first_seed).compile()

    def trace_step(self, model: CaptionModel, params: Weights) -> None:
        """Traces one step without compiling it, which raises any error in the objective's code."""
        inputs = self.make_input_pipeline(model).load_dispatch(range(1, 2))
        state = self.init_state(params)
        jax.eval_shape(self._run_steps, state, model, self._constants, inputs)

    def _run_steps(
        self,
        state: TrainState,
        start_model: CaptionModel,
        constants: tuple[Partial, Any],
        inputs: DispatchInputs,
    ) -> tuple[TrainState, Metrics]:
        @jax.jit  # so that `eval_shape` and the loop share one trace
        def run_step(state: TrainState, index: Array) -> tuple[TrainState, Metrics]:
            batch = self._make_batch(state.params, start_model, constants, inputs, index)
            return self._apply_updates(state, start_model, batch, inputs.get_seed(index))

        def run_and_record(index: Array, carry: tuple[TrainState, Metrics]) -> tuple:
            state, history = carry
            state, metrics = run_step(state, index)
            return state, {name: history[name].at[index].set(metrics[name][0]) for name in metrics}

        # The trip count is dynamic, so a run is bit-equal however its steps are grouped.
        first_index = jnp.zeros_like(inputs.step_count)
        names = run_step.eval_shape(state, first_index)[1]
        metrics = dict.fromkeys(names, jnp.zeros(self.steps_per_dispatch))
        return jax.lax.fori_loop(first_index, inputs.step_count, run_and_record, (state, metrics))

    def _make_batch(
        self,
        params: Weights,
        start_model: CaptionModel,
        constants: tuple[Partial, Any],
        inputs: DispatchInputs,
        index: Array | int = 0,
    ) -> Any:
        make_batch, table = constants
        step_inputs, features = jax.tree.map(lambda x: x[:, index], (inputs.steps, inputs.features))
        if features is None:
            features = gather_rows(table, step_inputs.images)
        model = start_model.with_weights(params)
        return make_batch(model, features, step_inputs, inputs.get_seed(index))

    def _apply_updates(
        self, state: TrainState, start_model: CaptionModel, batch: Any, seed: Seed
    ) -> tuple[TrainState, Metrics]:
        """Returns the new state, and the last update's metrics as arrays of length 1."""
        epoch = (seed[2] - 1) // self.steps_per_epoch

        def apply_update(state: TrainState, _: None) -> tuple[TrainState, Metrics]:
            compute_gradients = functools.partial(
                self._functions.compute_gradients, start_model, state.params, epoch=epoch
            )
            gradients, metrics = accumulate_gradients(
                compute_gradients, batch, make_step_key(seed), self._functions.microbatch_count
            )
            updates, opt_state = self.optimizer.update(gradients, state.opt_state, state.params)
            metrics["gradient_norm"] = optax.tree.norm(gradients)
            params: Any = optax.apply_updates(state.params, updates)
            return TrainState(params, opt_state), metrics

        state, metrics = jax.lax.scan(apply_update, state, length=self._functions.update_count)
        return state, {name: values[-1:] for name, values in metrics.items()}


def accumulate_gradients(
    compute_gradients: Callable, batch: Any, key: PRNGKeyArray, microbatch_count: int
) -> tuple[Weights, Metrics]:
    """Averages `compute_gradients(microbatch, key)` over microbatches, by `item_count`.

    Row `r` belongs to microbatch `r % microbatch_count`, so that each spans all the devices.
    """
    if microbatch_count == 1:
        return compute_gradients(batch, key)

    @jax.jit  # so that `eval_shape` and the scan share one trace
    def compute_contribution(microbatch: Any, key: PRNGKeyArray) -> Any:
        fraction = microbatch.item_count / batch.item_count
        means = compute_gradients(microbatch, key)
        # The means of a microbatch that is all padding are NaN.
        return jax.tree.map(lambda x: jnp.where(fraction > 0, fraction * x, 0), means)

    def add_contribution(totals: Any, inputs: tuple[Any, PRNGKeyArray]) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, totals, compute_contribution(*inputs)), None

    microbatches = jax.tree.map(
        lambda x: x.reshape(-1, microbatch_count, *x.shape[1:]).swapaxes(0, 1), batch
    )
    inputs = (microbatches, jax.random.split(key, microbatch_count))
    shapes = compute_contribution.eval_shape(*jax.tree.map(lambda x: x[0], inputs))
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
    return jax.lax.scan(add_contribution, zeros, inputs)[0]
