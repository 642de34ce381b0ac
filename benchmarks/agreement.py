"""Checks training and search on JAX's default device against the CPU.

python -m benchmarks.agreement --out=agreement.json

It downloads nothing. The exit status is 1 if the two disagree.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from captioner.io.files import read_json, write_json
from captioner.storage.workdir import read_log

REPOSITORY_ROOT = Path(__file__).parents[1]
TRAIN_SETTINGS = {
    "precision": "float32",
    "data.scenes": 600,
    "xe.epochs": 8,
    "xe.batch_size": 8,
    "scst.epochs": 1,
    "polish.epochs": 0,
    "sweep.split": "val",
    "sweep.beam_sizes": 1,
}
SWEEP_FLAGS = ["--split=test", "--beam_sizes=1,5,50", "--alphas=0.7", "--exact", "--budget=64"]
METRIC_BY_STAGE = {"xe": "loss", "scst": "reward"}
RELATIVE_TOLERANCE, MIN_EQUAL_FRACTION = 0.05, 0.98
"""Rounding error accumulates during training, and can flip a near tie between two tokens."""


def run_on_cpu_and_device(directory: Path, command: Sequence[str], output_flag: str) -> None:
    """Runs `command` on both concurrently. `output_flag` is formatted with each one's directory."""
    environments = {"cpu": {"JAX_PLATFORMS": "cpu"}, "device": {}}
    processes = {
        name: subprocess.Popen(
            [sys.executable, *command, output_flag.format(directory / name)],
            env=os.environ | environment,
            cwd=REPOSITORY_ROOT,
        )
        for name, environment in environments.items()
    }
    exit_statuses = {name: process.wait() for name, process in processes.items()}
    if any(exit_statuses.values()):
        sys.exit(f"error: {command[0]} exited with statuses {exit_statuses}.")


def compare_runs(cpu_workdir: Path, device_workdir: Path) -> dict[str, Any]:
    """Compares two runs' learning curves, and the captions in their `searched` directories."""
    max_differences = dict.fromkeys(METRIC_BY_STAGE, 0.0)
    for expected, actual in zip(read_log(cpu_workdir), read_log(device_workdir), strict=True):
        stage = expected["stage"]
        if (metric := METRIC_BY_STAGE[stage]) in expected:
            relative_difference = abs(actual[metric] / expected[metric] - 1)
            max_differences[stage] = max(max_differences[stage], relative_difference)

    caption_pairs = []
    for cpu_path in cpu_workdir.glob("searched/cells/*/captions.json"):
        device_path = device_workdir / cpu_path.relative_to(cpu_workdir)
        caption_pairs += zip(read_json(cpu_path), read_json(device_path), strict=True)
    equal_count = sum(expected == actual for expected, actual in caption_pairs)
    equal_fraction = equal_count / len(caption_pairs)

    curves_agree = max(max_differences.values()) <= RELATIVE_TOLERANCE
    return {
        "agree": curves_agree and equal_fraction >= MIN_EQUAL_FRACTION,
        "largest_differences": max_differences,
        "equal_captions": equal_fraction,
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.agreement", description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="Output JSON file.")
    parser.add_argument("--quick", action="store_true", help="Smoke test with one XE epoch.")
    flags = parser.parse_args()
    settings = TRAIN_SETTINGS | ({"xe.epochs": 1} if flags.quick else {})
    config_flags = [f"--config.{name}={value}" for name, value in settings.items()]
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        run_on_cpu_and_device(directory, ["train.py", *config_flags], "--workdir={}")
        sweep_command = ["eval.py", "sweep", *SWEEP_FLAGS, f"--checkpoint={directory / 'cpu/xe'}"]
        run_on_cpu_and_device(directory, sweep_command, "--out={}/searched")
        report = compare_runs(directory / "cpu", directory / "device")
        write_json(flags.out, report)
    if not report["agree"]:
        sys.exit(f"error: The device's results differ from the CPU's. See {flags.out}.")


if __name__ == "__main__":
    main()
