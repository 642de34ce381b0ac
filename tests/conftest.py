import gc
import json
import os
import time
from pathlib import Path
from unittest.mock import Mock

import hypothesis
import jax
import pytest
from filelock import FileLock

from captioner import runtime
from captioner.cli.main import main
from captioner.data.scenes import generate_scenes
from captioner.metrics.interface import MetricUnavailableError
from captioner.report.drawing import RenderedChart
from captioner.training.run import train
from tests.tiny import make_tiny_config, make_tiny_flags

_MIN_COMPILE_TIME_OPTION = "persistent_cache_min_compile_time_secs"

hypothesis.settings.register_profile("quick", deadline=None, derandomize=True, max_examples=30)
hypothesis.settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)  # before `-m` deselects
def pytest_collection_modifyitems(items):
    for item in items:
        if {"trained_run", "trained_stage"} & set(getattr(item, "fixturenames", ())):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def shared_directory(tmp_path_factory):
    """A temporary directory that is common to all workers of this test run."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


def create_once(directory, create):
    """Calls `create(directory)` in the first worker that needs it, while the others wait."""
    marker = directory.with_suffix(".complete")
    with FileLock(directory.with_suffix(".lock")):
        if not marker.exists():
            create(directory)
            marker.touch()
    return directory


@pytest.fixture(scope="session", autouse=True)
def private_cache(shared_directory, pytestconfig):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CAPTIONER_CACHE", str(shared_directory / "cache"))
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        # Tiny models spend their time compiling. The variable applies to subprocesses.
        patch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
        jax.config.update("jax_disable_most_optimizations", True)
        # Workers, subprocesses and later test runs share one compilation cache.
        cache_directory = str(pytestconfig.cache.mkdir("compiled"))
        for name, value in [
            ("compilation_cache_dir", cache_directory),
            (_MIN_COMPILE_TIME_OPTION, 0),
        ]:
            patch.setenv(f"JAX_{name.upper()}", str(value))
            jax.config.update(f"jax_{name}", value)
        runtime.tune()
        gc.set_threshold(200_000)  # tracing makes many objects, and little garbage
        yield
        gc.freeze()  # or pytest would walk them all as it ends


@pytest.fixture(autouse=True)
def limit_memory_maps():
    """Each compiled program maps some memory, and Linux fails a process at 65,530 maps."""
    maps, start = Path("/proc/self/maps"), time.monotonic()
    yield
    is_slow = (
        time.monotonic() - start > 0.5
    )  # a quick test compiles little, and counting takes time
    if is_slow and maps.exists() and maps.read_bytes().count(b"\n") > 35_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="session", autouse=True)
def no_figures():
    """Rendering takes longer than a tiny run. Tests of figures restore these functions, and
    subprocesses render every figure."""

    def render_empty_chart(chart):
        return RenderedChart(b"", b"", [b""] * len(chart.panels))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("captioner.evaluation.sweep.plot_sweep", lambda rows, path: None)
        patch.setattr("captioner.report.writer.render_chart", render_empty_chart)
        yield


@pytest.fixture
def no_report(monkeypatch):
    """For tests of `train` that do not read its report."""
    monkeypatch.setattr("captioner.cli.train.generate_report", lambda *arguments: None)


@pytest.fixture
def no_sweep(monkeypatch):
    """For tests of `train` that do not read its final sweeps."""
    monkeypatch.setattr("captioner.training.run.sweep_stages", lambda *arguments: [])


@pytest.fixture
def no_java(monkeypatch, request):
    """Java takes ten seconds to start, so only tests with METEOR in their name can use it."""
    if "meteor" not in request.node.name:
        raise_unavailable = Mock(side_effect=MetricUnavailableError("METEOR needs Java."))
        monkeypatch.setattr("captioner.metrics.meteor.Meteor.__init__", raise_unavailable)


@pytest.fixture(scope="session")
def real_data():
    """Returns a function that locates a real data set, or skips the test if it is absent."""
    root = Path(os.environ.get("CAPTIONER_TEST_DATA", Path(__file__).parents[2] / "shared/data"))

    def find_dataset(name):
        if not (root / name).is_dir():
            pytest.skip(f"needs {name}/ in the directory that CAPTIONER_TEST_DATA names")
        return root / name

    return find_dataset


@pytest.fixture(scope="session")
def scenes(private_cache, shared_directory):
    """The annotation file of 60 scenes: 48 to train on, 6 to validate and 6 to test."""
    with FileLock(shared_directory / "scenes.lock"):
        return generate_scenes(60)


@pytest.fixture
def write_edited_scenes(scenes, tmp_path):
    """Returns a function that writes a copy of the annotations, with an edited image list."""

    def write_annotations(edit_images):
        content = json.loads(scenes.read_text())
        for image in content["images"]:
            image["filename"] = str(scenes.parent / image["filename"])
        edit_images(content["images"])
        (tmp_path / "edited.json").write_text(json.dumps(content))
        return tmp_path / "edited.json"

    return write_annotations


@pytest.fixture(scope="session")
def trained_run(scenes, shared_directory):
    """The workdir of a finished tiny run. Tests copy it before they change it."""
    command = ["train", *make_tiny_flags(scenes)]
    return create_once(
        shared_directory / "trained_run", lambda workdir: main([*command, f"--workdir={workdir}"])
    )


@pytest.fixture(scope="session")
def trained_stage(private_cache, shared_directory):
    """The directory of a stage that has trained for long enough to generate sentences."""
    changes = {"model.size": 32, "xe.learning_rate": 0.005}
    changes |= {"xe.dropout": 0.0, "xe.feature_dropout": 0.0, "xe.label_smoothing": 0.0}
    changes |= {"xe.epochs": 3, "xe.batch_size": 3, "xe.save_every": 999, "scst.epochs": 0}

    def train_stage(workdir):
        train(make_tiny_config(generate_scenes(600), changes), workdir)

    return create_once(shared_directory / "trained_stage", train_stage) / "xe"
