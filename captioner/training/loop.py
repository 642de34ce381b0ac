"""The training loop. The seed and the step number determine the data order and all randomness, so
a resumed run equals an uninterrupted one."""

import dataclasses
import itertools
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import numpy as np

from captioner import checkpoints
from captioner.checkpoints import Checkpoint, PluginFiles
from captioner.errors import InputError
from captioner.io.console import log_info, track_progress
from captioner.runtime import sharding
from captioner.training import preemption
from captioner.training.log import open_log
from captioner.training.objective import Metrics
from captioner.training.train_step import TrainState, TrainStep
from captioner.training.validation import ValidationResult, format_score

LOG_INTERVAL_STEPS = 25


def train_stage(
    name: str,
    start: Checkpoint,
    train_step: TrainStep,
    validate: Callable[[Checkpoint], ValidationResult],
    run_directory: Path,
    code: PluginFiles = (),
    on_first_dispatch: Callable[[], None] = lambda: None,
) -> None:
    """Trains the stage `name` to its last epoch, from its latest checkpoint or else `start`."""
    stage = start.config.stages[name]
    title, stage_directory = name.upper(), run_directory / name
    batch_size, steps_per_epoch = train_step.batch_size, train_step.steps_per_epoch
    shard_count = stage.accumulate * jax.device_count()
    if padding := -batch_size % shard_count:
        log_info(
            f"{title}: batch_size={batch_size} is not a multiple of accumulate times the device "
            f"count, {shard_count}, so each step has {padding} rows of padding. "
            f"batch_size={batch_size + padding} would take no longer."
        )
    total_steps = stage.epochs * steps_per_epoch

    def is_save_step(step: int) -> bool:
        return step % steps_per_epoch == 0 or step % stage.save_every == 0

    def is_log_step(step: int) -> bool:
        return is_save_step(step) or step % LOG_INTERVAL_STEPS == 0

    def save_checkpoint(step: int) -> None:
        if not all(np.isfinite(leaf).all() for leaf in jax.device_get(state.params).values()):
            raise _make_divergence_error(name, step)
        checkpoint = dataclasses.replace(
            start, weights=state.params, stage=name, step=step, score=None
        )
        if step % steps_per_epoch == 0:
            selection_score, scores = validate(checkpoint)
            checkpoint = dataclasses.replace(checkpoint, score=selection_score)
            log_metrics(step, {f"val_{column}": score for column, score in scores.items()})
            summary = ", ".join(itertools.starmap(format_score, scores.items()))
            log_info(
                f"{title} epoch {step // steps_per_epoch}/{stage.epochs}: validation {summary}"
            )
        keep_period = stage.keep_every * steps_per_epoch
        checkpoints.save(stage_directory, checkpoint, state.opt_state, keep_period)

    state, last_step = train_step.init_state(start.weights), 0
    if restored := checkpoints.restore_latest(stage_directory, state.opt_state, code):
        latest, opt_state = restored
        state, last_step = TrainState(latest.weights, opt_state), latest.step
        log_info(f"{title}: resuming at step {last_step:,} of {total_steps:,}.")
    state = sharding.replicate_tree(jax.tree.map(np.array, state))  # a copy, since steps donate it
    start_model = sharding.replicate_tree(start.model)
    dispatches = group_steps(
        range(last_step + 1, total_steps + 1), train_step.steps_per_dispatch, is_log_step
    )

    with (
        open_log(run_directory, name, last_step + 1 if restored else 0) as log_metrics,
        track_progress(None, title, "step", total=total_steps, initial=last_step) as progress_bar,
        preemption.defer_sigterm() as is_preempted,
    ):
        starts_trained = start.stage or start.config.model.is_pretrained
        if starts_trained and not restored:
            save_checkpoint(0)  # it remains the best checkpoint unless training improves on it
        pending_metrics, last_log_time = [], time.perf_counter()
        prefetched = train_step.make_input_pipeline(start_model).prefetch(dispatches)
        for steps, inputs in zip(dispatches, prefetched, strict=True):
            state, metrics = train_step(state, start_model, inputs)
            if steps is dispatches[0]:
                on_first_dispatch()
            if pending_metrics:  # keeps one dispatch queued, so that SIGTERM waits for at most two
                jax.block_until_ready(pending_metrics[-1][0])
            pending_metrics.append((metrics, len(steps)))
            step = steps[-1]
            if step == total_steps and stage.blend:  # as in WiSE-FT (Wortsman et al., 2022)
                averaged = jax.tree.map(
                    lambda initial, final: stage.blend * initial + (1 - stage.blend) * final,
                    sharding.replicate_tree(start.weights),
                    state.params,
                )
                state = state._replace(params=averaged)

            if is_log_step(step):  # only here does the host read from the device
                means, step_count = average_metrics(pending_metrics)
                if not np.isfinite(means["gradient_norm"]):
                    raise _make_divergence_error(name, step)
                throughput = step_count * batch_size / (time.perf_counter() - last_log_time)
                log_metrics(step, means | {"images_per_second": throughput})
                postfix = {key: means[key] for key in ("loss", "reward") if key in means}
                progress_bar.set_postfix(postfix, refresh=False)
                progress_bar.update(step_count)
                if is_save_step(step):
                    save_checkpoint(step)
                pending_metrics, last_log_time = [], time.perf_counter()
            # Hosts must stop at the same step, so they compare flags when they synchronize to log.
            can_stop = jax.process_count() == 1 or is_log_step(step)
            if can_stop and sharding.is_true_on_any_host(is_preempted()):
                if not is_save_step(step):
                    save_checkpoint(step)
                preemption.terminate_process()


def group_steps(steps: range, max_size: int, is_boundary: Callable[[int], bool]) -> list[range]:
    """Splits `steps` after each multiple of `max_size`, and after each boundary step.

    >>> group_steps(range(3, 13), 5, lambda step: step == 7)
    [range(3, 6), range(6, 8), range(8, 11), range(11, 13)]
    """
    stops = [
        step + 1 for step in steps if step % max_size == 0 or is_boundary(step) or step == steps[-1]
    ]
    return list(itertools.starmap(range, itertools.pairwise([steps.start, *stops])))


def average_metrics(dispatches: Sequence[tuple[Metrics, int]]) -> tuple[dict[str, float], int]:
    """Returns each metric's mean over the dispatches' steps, and the number of those steps."""
    valid_metrics = [
        {name: values[:step_count] for name, values in metrics.items()}
        for metrics, step_count in jax.device_get(dispatches)
    ]
    means = jax.tree.map(lambda *values: float(np.concatenate(values).mean()), *valid_metrics)
    return means, sum(step_count for _, step_count in dispatches)


def _make_divergence_error(stage_name: str, step: int) -> InputError:
    return InputError(
        f"{stage_name.upper()} diverged by step {step:,}: a gradient or parameter is not finite, "
        "so no checkpoint was saved for that step. Delete the stage's directory, and try a lower "
        f"--config.{stage_name}.learning_rate."
    )
