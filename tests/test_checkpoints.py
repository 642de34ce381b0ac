import dataclasses
import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from captioner import checkpoints
from captioner.checkpoints import orbax_io
from captioner.config import PRETRAINED_MODEL_FIELDS
from captioner.errors import InputError
from captioner.evaluation.decoder import Decoder
from captioner.evaluation.predict import caption
from tests.test_sharding import coordinator  # noqa: F401
from tests.tiny import read_directory

OPT_STATE = [np.zeros(1)]


@pytest.fixture(scope="module")
def checkpoint():
    """A checkpoint that needs no training run."""
    stored = checkpoints.load(Path(__file__).with_name("stored") / "format-1")
    return dataclasses.replace(stored, weights={"bias": np.random.default_rng(0).random(999, "f")})


def save_steps(directory, checkpoint, scores):
    for step, score in scores.items():
        checkpoints.save(
            directory, dataclasses.replace(checkpoint, step=step, score=score), OPT_STATE
        )


def list_names(directory):
    return {path.name for path in directory.iterdir()}


@pytest.mark.parametrize(
    "name", ["[2027] thesis", "a\\b", "**", "é猫", os.fsdecode(b"\xff"), "a.__lock"], ids=ascii
)
def test_checkpoints_round_trip_in_any_directory(checkpoint, tmp_path, name):
    save_steps(tmp_path / name / "xe", checkpoint, {1: 1.0})
    assert list_names(tmp_path) == {name}
    assert checkpoints.load(tmp_path / name / "xe").digest == checkpoint.digest
    moved = (tmp_path / name / "xe/1").rename(tmp_path / f"{name}-step")
    assert checkpoints.load(moved).digest == checkpoint.digest


@pytest.mark.slow
def test_two_hosts_save_in_a_directory_with_glob_characters(coordinator, tmp_path):  # noqa: F811
    script = """
import pathlib, sys, jax
address, host, directory = sys.argv[1:]
options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
jax.distributed.initialize(address, 2, int(host), **options)
from captioner import checkpoints
checkpoints.check_writable(pathlib.Path(directory))
"""
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    commands = [
        [sys.executable, "-c", script, coordinator, host, tmp_path / "[a]"] for host in "01"
    ]
    hosts = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        assert [host.wait(timeout=120) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()


def test_a_directory_that_loses_writes_is_detected(checkpoint, tmp_path, monkeypatch):
    write_checkpoint = orbax_io.write_checkpoint

    def write_without_manifest(path, *arguments):
        write_checkpoint(path, *arguments)
        (path / "weights/manifest.ocdbt").unlink()

    monkeypatch.setattr(orbax_io, "write_checkpoint", write_without_manifest)
    with pytest.raises(InputError, match="cannot be read back"):
        checkpoints.check_writable(tmp_path)
    assert not list_names(tmp_path)
    with pytest.raises(InputError, match="cannot be read back"):
        save_steps(tmp_path, checkpoint, {1: 1.0})


@pytest.mark.parametrize("failure", [MemoryError(), RuntimeError(), OSError(errno.EIO, "I/O")])
def test_resume_does_not_take_a_system_error_for_corruption(
    checkpoint, tmp_path, monkeypatch, failure
):
    save_steps(tmp_path, checkpoint, {1: 1.0, 2: 2.0})
    wrapped = KeyError("Orbax wraps the errors of its handlers")
    wrapped.__cause__ = failure
    monkeypatch.setattr("orbax.checkpoint.v1.load_checkpointables", Mock(side_effect=wrapped))
    expected = {MemoryError: MemoryError, RuntimeError: KeyError, OSError: InputError}
    with pytest.raises(expected[type(failure)]) as raised:
        checkpoints.restore_latest(tmp_path, OPT_STATE)
    assert "corrupt" not in str(raised.value)
    assert list_names(tmp_path) == {"1", "2"}


def test_resume_does_not_take_a_tensorstore_io_error_for_corruption(checkpoint, tmp_path):
    save_steps(tmp_path, checkpoint, {1: 1.0, 2: 2.0})
    (manifest := tmp_path / "2/weights/manifest.ocdbt").unlink()
    manifest.symlink_to(manifest.name)  # opening it fails with ELOOP, even for root
    with pytest.raises(InputError, match="Cannot read"):
        checkpoints.restore_latest(tmp_path, OPT_STATE)
    assert list_names(tmp_path) == {"1", "2"}


def test_resume_keeps_every_corrupt_copy_of_a_step(checkpoint, tmp_path):
    save_steps(tmp_path, checkpoint, {1: 1.0})
    for file_name in ("_CHECKPOINT_METADATA", "weights/manifest.ocdbt"):
        save_steps(tmp_path, checkpoint, {2: 2.0})
        (tmp_path / "2" / file_name).write_bytes(b"corrupt")
        restored, _ = checkpoints.restore_latest(tmp_path, OPT_STATE)
        assert restored.step == 1
    assert list_names(tmp_path) == {"1", "damaged-2", "damaged-2-2"}
    assert (tmp_path / "damaged-2/_CHECKPOINT_METADATA").read_bytes() == b"corrupt"


def test_a_transient_read_error_never_deletes_the_best_checkpoint(
    checkpoint, tmp_path, monkeypatch
):
    read_bytes = Path.read_bytes

    def fail_for_step_1(path):
        if path.parent.name == "1":
            raise OSError(errno.EIO, "Input/output error")
        return read_bytes(path)

    save_steps(tmp_path, checkpoint, {1: 9.0, 2: 1.0, 3: 2.0})
    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", fail_for_step_1)
        save_steps(tmp_path, checkpoint, {4: 3.0})
        with pytest.raises(InputError, match="Input/output error"):
            checkpoints.load(tmp_path)
    save_steps(tmp_path, checkpoint, {5: 4.0})
    assert list_names(tmp_path) == {"1", "4", "5"}


@pytest.mark.parametrize("when", ["before", "during"])
def test_a_full_disk_preserves_the_previous_checkpoint(checkpoint, tmp_path, monkeypatch, when):
    save_steps(directory := tmp_path / "xe", checkpoint, {1: 1.0})
    before = read_directory(directory)

    def raise_disk_full(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("orbax.checkpoint.v1.save_checkpointables", raise_disk_full)
    if when == "before":
        usage = shutil.disk_usage(directory)._replace(free=1000)
        monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    cause = {"before": "the disk is full", "during": "No space left"}[when]
    with pytest.raises(InputError, match=rf"(?s){cause}.*previous checkpoint"):
        save_steps(directory, checkpoint, {2: 2.0})
    assert read_directory(directory) == before


def test_a_checkpoint_saved_on_four_devices_loads_on_one_after_a_move(trained_run, tmp_path):
    script = """
import dataclasses, pathlib, sys, jax
from captioner import checkpoints
checkpoint = checkpoints.load(sys.argv[1])
replicated = jax.NamedSharding(jax.make_mesh((4,), ("data",)), jax.P())
weights = jax.device_put(checkpoint.weights, replicated)
checkpoint = dataclasses.replace(checkpoint, weights=weights)
checkpoints.save(pathlib.Path(sys.argv[2]), checkpoint, weights)
"""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", script, trained_run / "xe", tmp_path / "saved"]
    subprocess.run(command, env=environment, check=True)
    moved = (tmp_path / "saved").rename(tmp_path / "moved")
    assert checkpoints.load(moved).digest == checkpoints.load(trained_run / "xe").digest


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"format_version": 4', b'"format_version": 5', "needs a newer captioner"),
        (b"thumbnail", b"other", "trained on another encoder"),
        (b'"words"', b"", "corrupt"),
    ],
)
def test_incompatible_metadata_is_rejected(trained_run, tmp_path, old, new, message):
    copy = shutil.copytree(trained_run / "xe/10", tmp_path / "10")
    metadata_path = copy / "_CHECKPOINT_METADATA"
    metadata_path.write_bytes(metadata_path.read_bytes().replace(old, new))
    with pytest.raises(InputError, match=message):
        checkpoints.load(copy)


def test_a_checkpoint_of_format_2_has_the_defaults_of_newer_settings(trained_run, tmp_path):
    path = shutil.copytree(trained_run / "xe/10", tmp_path / "10") / "_CHECKPOINT_METADATA"
    content, newer_fields = (
        json.loads(path.read_text()),
        (*PRETRAINED_MODEL_FIELDS, "blend", "cut_regions"),
    )
    record = content["custom_metadata"]
    kept = {
        name: value for name, value in record["config"].items() if not name.endswith(newer_fields)
    }
    assert len(kept) < len(record["config"])
    kept["validation.budget"] = 4096
    record |= {"format_version": 2, "config": {n: v for n, v in kept.items() if "polish" not in n}}
    path.write_text(json.dumps(content))
    old, new = checkpoints.load(path.parent), checkpoints.load(trained_run / "xe/10")
    assert old.digest == new.digest
    for section in ("model", "xe", "validation"):
        assert getattr(old.config, section) == getattr(new.config, section)


@pytest.mark.slow
def test_a_checkpoint_of_format_1_loads_with_the_same_captions():
    directory = Path(__file__).with_name("stored")
    expected = json.loads((directory / "captions.json").read_text())
    decoder = Decoder.of(checkpoints.load(directory / "format-1"))
    assert caption(decoder, [directory / name for name in expected], count=2) == list(
        expected.values()
    )
