import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from captioner import checkpoints
from captioner.cli.hosts import initialize_distributed
from captioner.errors import InputError
from tests import sharding_workers
from tests.tiny import TRAIN, make_tiny_flags, read_log_rows

TIMEOUT_SECONDS = 300


def start_process(command, device_count, **variables):
    variables |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(device_count)}
    return subprocess.Popen(
        command,
        env=os.environ | variables,
        cwd=Path(__file__).parents[1],
        stdout=subprocess.PIPE,
        text=True,
    )


def get_worker_command(function, *arguments):
    return [sys.executable, "-m", sharding_workers.__name__, function.__name__, *arguments]


def start_training(command, scenes, workdir, device_count, *flags):
    """The feature cache starts empty, so that feature extraction is sharded too."""
    command = [*command, *make_tiny_flags(scenes), f"--workdir={workdir}", *flags]
    return start_process(command, device_count, CAPTIONER_CACHE=str(workdir.with_name("cache")))


def wait_for_exit(*processes, expected_status=0):
    """Returns each process's standard output."""
    try:
        outputs = [process.communicate(timeout=TIMEOUT_SECONDS)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [expected_status] * len(processes)
    return outputs


def assert_runs_match(workdir, reference_workdir, *stages):
    expected_rows = [row for row in read_log_rows(reference_workdir) if row["stage"] in stages]
    for actual, expected in zip(read_log_rows(workdir), expected_rows, strict=True):
        stage = actual.pop("stage")
        assert stage == expected.pop("stage")
        # Rounding differences eventually change a sampled token, and so that step's metrics.
        may_diverge = stage == "scst" and actual["step"] > 5
        assert actual == pytest.approx(expected, rel=1e-2 if may_diverge else 1e-4)

    actual_params = checkpoints.load(workdir / stages[-1] / "10").weights
    expected_params = checkpoints.load(reference_workdir / stages[-1] / "10").weights
    assert actual_params.keys() == expected_params.keys()
    for name, expected in expected_params.items():
        # The key bias's gradient is pure rounding error, which Adam scales up to full steps.
        if "key.bias" not in name:
            np.testing.assert_allclose(actual_params[name], expected, atol=1e-3, err_msg=name)

    patterns = [f"sweep/cells/*-{stage}-*/captions.json" for stage in stages]
    expected_paths = [path for pattern in patterns for path in reference_workdir.glob(pattern)]
    assert len(expected_paths) == 4 * len(stages)
    for expected_path in expected_paths:
        actual_path = workdir / expected_path.relative_to(reference_workdir)
        assert json.loads(actual_path.read_text()) == json.loads(expected_path.read_text())


def test_xe_on_four_devices_matches_one_device(trained_run, scenes, tmp_path):
    """The two-host test covers SCST and the report, also on four devices."""
    command = get_worker_command(sharding_workers.train_without_report)
    wait_for_exit(start_training(command, scenes, tmp_path / "run", 4, "--config.scst.epochs=0"))
    assert_runs_match(tmp_path / "run", trained_run, "xe")


@pytest.mark.slow
def test_sharded_search_has_no_collectives_and_constant_per_device_memory():
    command = get_worker_command(sharding_workers.inspect_compiled_search)
    (output,) = wait_for_exit(start_process(command, device_count=8))
    collectives, per_device_bytes = json.loads(output)
    _, single_device_bytes = sharding_workers.inspect_compiled_search()
    assert collectives == []
    assert 0 < per_device_bytes < 1.2 * single_device_bytes


@pytest.fixture
def coordinator():
    # JAX's CPU collectives listen on the address that the hostname resolves to.
    if not socket.gethostbyname(socket.gethostname()).startswith("127."):
        pytest.skip("the hostname does not resolve to loopback")
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def test_hosts_with_differently_rounded_features_use_host_0_parameters(trained_run, coordinator):
    worker = sharding_workers.initialize_with_host_specific_features
    commands = [get_worker_command(worker, coordinator, host, trained_run / "xe") for host in "01"]
    outputs = wait_for_exit(*(start_process(command, device_count=1) for command in commands))
    assert [float(output.split()[-1]) for output in outputs] == [1, 1]


def test_two_hosts_resume_after_sigterm_and_match_one_device(
    trained_run, scenes, tmp_path, coordinator
):
    workdir, flags = tmp_path / "run", [f"--coordinator={coordinator}", "--hosts=2"]

    def start_hosts():
        return [start_training(TRAIN, scenes, workdir, 2, *flags, f"--host={i}") for i in (0, 1)]

    hosts, deadline = start_hosts(), time.monotonic() + TIMEOUT_SECONDS
    while hosts[1].poll() is None and time.monotonic() < deadline:
        if any(workdir.glob("xe/4*")):
            break
        time.sleep(0.002)
    hosts[1].terminate()
    wait_for_exit(*hosts, expected_status=-signal.SIGTERM)
    assert not (workdir / "scst").exists()

    primary_output, secondary_output = wait_for_exit(*start_hosts())
    assert "CIDEr" in primary_output
    assert "CIDEr" not in secondary_output
    assert_runs_match(workdir, trained_run, "xe", "scst")


@pytest.mark.parametrize(("task_count", "expected"), [("2", [0, 1, 2, 3]), ("8", None)])
def test_one_slurm_task_per_node_requests_all_local_gpus(monkeypatch, task_count, expected):
    for name, value in {"NTASKS": task_count, "JOB_NUM_NODES": "2", "GPUS_ON_NODE": "4"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    arguments = {}
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    monkeypatch.setattr(
        jax.distributed, "initialize", lambda *_, **options: arguments.update(options)
    )
    assert initialize_distributed(SimpleNamespace(coordinator="auto", host=None, hosts=None))
    assert arguments["local_device_ids"] == expected


@pytest.mark.parametrize(
    ("coordinator", "bind_variable", "expected"),
    [
        ("node0:1234", "", "resolves to 127.0.1.1"),
        ("node0:1234", "192.0.2.1:1234", "192.0.2.1:1234"),
        ("node1:1234", "", "node1:1234"),
        ("localhost:1234", "", "localhost:1234"),
        ("127.0.0.1:1234", "", "127.0.0.1:1234"),
    ],
)
def test_coordinator_rejects_a_hostname_that_resolves_to_loopback(
    coordinator, bind_variable, expected, monkeypatch
):
    addresses, arguments = {"node0": "127.0.1.1", "node1": "192.0.2.2"}, {}
    monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", bind_variable)
    monkeypatch.setattr(socket, "gethostbyname", lambda name: addresses.get(name, "127.0.0.1"))
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    monkeypatch.setattr(
        jax.distributed, "initialize", lambda *_, **options: arguments.update(options)
    )
    flags = SimpleNamespace(coordinator=coordinator, host=0, hosts=2)
    if expected.startswith("resolves"):
        with pytest.raises(InputError, match=expected):
            initialize_distributed(flags)
        assert not arguments
    else:
        initialize_distributed(flags)
        assert arguments["coordinator_bind_address"] == expected
