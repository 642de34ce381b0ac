import contextlib
import functools
import logging

import jax
import numpy as np
import optax
import pytest
from jax._src.array import ArrayImpl
from jax.flatten_util import ravel_pytree

from captioner.config import CrossEntropy, Ranking, SelfCritical
from captioner.models import prefix_tree
from captioner.models.device_features import DeviceFeatures, move_to_device
from captioner.runtime import sharding
from captioner.training import buckets, loop
from captioner.training.optimizer import make_optimizer
from captioner.training.run import train
from captioner.training.stage_graph import load_objective
from captioner.training.train_step import TrainStep, accumulate_gradients
from tests import bigram
from tests.tiny import (
    make_batch,
    make_random_model,
    make_stage_context,
    make_tiny_config,
    read_log_rows,
)

REFERENCES = [["a b"], ["b", "c a"]] * 8


@pytest.fixture
def fake_accelerator(monkeypatch):
    """Selects the GPU's code paths, while computing on the CPU."""
    monkeypatch.setattr(sharding, "has_accelerator", lambda: True)


@contextlib.contextmanager
def record_host_reads(events):
    """`jax.transfer_guard` ignores a CPU's arrays, so this wraps each way of reading one."""

    def wrap_read(read):
        def record_read(*arguments, **options):
            events.append("read")
            return read(*arguments, **options)

        return record_read

    def reject_buffer(array, flags):  # NumPy then falls back on `__array__`
        raise BufferError

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ArrayImpl, "_value", property(wrap_read(ArrayImpl._value.fget)))
        patch.setattr(ArrayImpl, "__array__", wrap_read(ArrayImpl.__array__))
        patch.setattr(ArrayImpl, "__buffer__", reject_buffer, raising=False)
        yield


@pytest.mark.parametrize("read", [np.asarray, jax.device_get, float, bool, lambda x: x.item()])
def test_the_probe_detects_each_way_of_reading_an_array(read):
    array, events = jax.numpy.ones(()) + 1, []
    with record_host_reads(events):
        read(array)
    assert events


@pytest.mark.parametrize(
    ("stage", "changes", "reads_between_logs"),
    [
        ("xe", {}, False),
        ("scst", {}, False),
        ("scst", {"scst.reward": "unsupported"}, True),
    ],
)
def test_the_host_reads_no_device_array_between_logging_steps(
    stage, changes, reads_between_logs, trained_run, scenes, tmp_path, monkeypatch, no_sweep
):
    events, call, average = [], TrainStep.__call__, loop.average_metrics

    def record_step(*arguments):
        events.append("step")
        return call(*arguments)

    def record_log(*arguments):
        events.append("log")
        return average(*arguments)

    monkeypatch.setattr(TrainStep, "__call__", record_step)
    monkeypatch.setattr(loop, "average_metrics", record_log)
    settings = {"xe.epochs": 0, "scst.epochs": 0, f"{stage}.epochs": 1, f"{stage}.batch_size": 11}
    with record_host_reads(events):
        train(make_tiny_config(scenes, settings | changes), tmp_path, init_from=trained_run / "xe")
    # The first step compiles, which reads constants.
    second_step = events.index("step", events.index("step") + 1)
    interval = events[second_step : events.index("log")]
    assert interval.count("step") >= 3
    assert ("read" in interval) == reads_between_logs


def test_the_accelerator_code_path_matches_the_cpu_path(
    trained_run, scenes, tmp_path, fake_accelerator
):
    """It has resident features, several steps in a dispatch, precompilation and one sweep pass."""
    rows = train(make_tiny_config(scenes), tmp_path)
    for actual, expected in zip(read_log_rows(tmp_path), read_log_rows(trained_run), strict=True):
        assert actual.pop("stage") == expected.pop("stage")
        assert actual == pytest.approx(expected, rel=1e-3)
    for row in rows:
        captions = f"sweep/{row['cell']}/captions.json"
        assert (tmp_path / captions).read_text() == (trained_run / captions).read_text()


def test_optimized_bfloat16_training_tracks_float32(trained_run, scenes, tmp_path, no_sweep):
    """Other tests disable XLA's optimizations, which select the bfloat16 kernels."""
    was_disabled = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    try:
        train(make_tiny_config(scenes, {"precision": "bfloat16"}), tmp_path)
    finally:
        jax.config.update("jax_disable_most_optimizations", was_disabled)
    actual, expected = (
        [row["val_loss"] for row in read_log_rows(directory) if "val_loss" in row]
        for directory in (tmp_path, trained_run)
    )
    assert actual != expected
    assert actual == pytest.approx(expected, rel=0.03)


def build_train_step(stage, model, features):
    stage_context = make_stage_context(stage, model, move_to_device(features), REFERENCES)
    return TrainStep("stage", stage_context, load_objective(stage)(stage_context), run_seed=0)


def run_steps(train_step, model, dispatches):
    state = sharding.replicate_tree(jax.tree.map(np.array, train_step.init_state(model.weights)))
    model = sharding.replicate_tree(model)
    for inputs in train_step.make_input_pipeline(model).prefetch(dispatches):
        state, _ = train_step(state, model, inputs)
    return ravel_pytree(state)[0]


@pytest.fixture(scope="module")
def policy():
    return make_random_model(vocab=5, max_length=3, images=16, kind=bigram.KIND)


@pytest.mark.slow
@pytest.mark.parametrize("batch_megabytes", ["0", "1"])
def test_steps_are_bit_equal_for_any_grouping_into_dispatches(
    policy, batch_megabytes, fake_accelerator, monkeypatch
):
    monkeypatch.setenv("CAPTIONER_BATCH_MB", batch_megabytes)
    model, features = policy
    assert isinstance(move_to_device(features), DeviceFeatures) == (batch_megabytes == "1")
    train_step = build_train_step(SelfCritical(batch_size=4), model, features)
    expected = run_steps(train_step, model, [range(step, step + 1) for step in range(1, 8)])
    np.testing.assert_array_equal(
        run_steps(train_step, model, [range(1, 6), range(6, 8)]), expected
    )
    assert not np.array_equal(run_steps(train_step, model, [range(1, 6), range(6, 7)]), expected)


@pytest.mark.slow
@pytest.mark.parametrize("stage", [Ranking(samples=2), Ranking(samples=2, reward="unsupported")])
def test_a_precompiled_step_compiles_nothing_when_it_runs(policy, stage, fake_accelerator, caplog):
    model, features = policy
    train_step = build_train_step(stage, model, features)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        train_step.precompile_step(model, model.weights)
        precompiled = [m for m in caplog.messages if "Finished XLA compilation of jit(_" in m]
        caplog.clear()
        run_steps(train_step, model, [range(1, 2), range(2, 3)])
    assert len(precompiled) >= 1 + bool(stage.reward)
    names = ("_run_steps", "_make_batch", "_apply_updates")
    compiled = [message for message in caplog.messages if "Finished XLA compilation" in message]
    assert not [message for message in compiled if any(name in message for name in names)]


def test_the_initial_optimizer_state_equals_optax_init(policy):
    model, stage = policy[0], CrossEntropy()
    actual = build_train_step(stage, *policy).init_state(model.weights).opt_state
    expected = make_optimizer(stage, 1).init(model.weights)
    jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), actual, expected)


@pytest.mark.slow
def test_bucketed_microbatches_give_the_full_batch_gradient(
    monkeypatch,
):
    model, features = make_random_model(vocab=5, max_length=4, layers=1, images=16)
    params = model.weights | {"bias": model.weights["bias"].at[0].set(1.0)}
    stage_context = make_stage_context(
        SelfCritical(epochs=1000, batch_size=16), model, features, REFERENCES
    )

    def compute_gradients():
        functions = load_objective(stage_context.stage)(stage_context)
        batch = make_batch(functions, model, params, features, np.arange(16) < 13)
        compute = functools.partial(functions.compute_gradients, model, params, epoch=0)
        accumulate = jax.jit(accumulate_gradients, static_argnums=(0, 3))
        return batch, accumulate(compute, batch, jax.random.key(0), functions.microbatch_count)

    _, expected = compute_gradients()
    monkeypatch.setattr(buckets, "MIN_BUCKETED_FLOPS", 0)
    monkeypatch.setattr(buckets, "TREE_FRACTIONS", (0.22, 1))  # each one compiles
    batch, actual = compute_gradients()
    sizes = (
        np.asarray(prefix_tree.count_tree_nodes(batch.tokens, batch.lengths, True)).reshape(-1, 2).T
    )
    assert sizes[0].max() <= sizes[1].min()
    first, second = np.searchsorted(
        buckets.plan_buckets(stage_context).packed_lengths, sizes.max(axis=1)
    )
    assert first < second
    assert optax.tree.norm(expected[0]) > 0.01
    for name in ("loss", "entropy"):
        assert actual[1][name] == pytest.approx(float(expected[1][name]), abs=1e-4)
    np.testing.assert_allclose(ravel_pytree(actual[0])[0], ravel_pytree(expected[0])[0], atol=1e-4)
