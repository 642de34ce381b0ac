"""Measures JAX's default device within eight minutes, and downloads nothing.

python -m benchmarks.accelerator --out=accelerator.json

It times start-up under each setting, the peers and an end-to-end run, then checks the device's
results against the CPU's. The JSON is rewritten after every step. The exit status is 1 if a step
fails or the results disagree. A timeout is recorded, and is not a failure.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from captioner.io.files import read_json, write_json

REPOSITORY_ROOT = Path(__file__).parents[1]
TOTAL_SECONDS = 470
PEER_OPTIONS = ("--rounds=3", "--default_precision_only")
STEPS = {
    "startup": (90, ["benchmarks.startup"]),
    "search": (70, ["benchmarks", "--only=beam5", *PEER_OPTIONS]),
    "training": (150, ["benchmarks", "--only=xe,scst", *PEER_OPTIONS]),
    "whole_run": (200, ["benchmarks.whole_run"]),
    "agreement": (120, ["benchmarks.agreement"]),
}
"""Each step's timeout in seconds, and its module and flags. It writes JSON to `--out`."""


def run_step(arguments: Sequence[str], timeout_seconds: float) -> dict[str, Any]:
    """Runs Python with `arguments`, and returns its status with any JSON that it wrote."""
    start_time = time.monotonic()
    with tempfile.TemporaryDirectory() as directory:
        output_path = Path(directory, "step.json")
        process = subprocess.Popen(
            [sys.executable, "-u", *arguments, f"--out={output_path}"],
            cwd=REPOSITORY_ROOT,
            env=os.environ | {"TMPDIR": directory},  # so that a killed step leaves no files
            process_group=0,
        )
        try:
            status = "failed" if process.wait(timeout_seconds) else "finished"
        except subprocess.TimeoutExpired:
            status = "timed out"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        results = read_json(output_path) if output_path.exists() else {}
    return {"status": status, "seconds": round(time.monotonic() - start_time, 1), **results}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.accelerator", description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="Output JSON file.")
    parser.add_argument("--only", nargs="+", choices=STEPS, default=STEPS, help="Steps to run.")
    parser.add_argument("--quick", action="store_true", help="Smoke test with tiny shapes.")
    flags = parser.parse_args()
    deadline, steps = time.monotonic() + TOTAL_SECONDS, {}
    quick_flags = ["--quick"] if flags.quick else []
    for name in flags.only:
        timeout_seconds, arguments = STEPS[name]
        print(f"== {name}", flush=True)
        remaining_seconds = deadline - time.monotonic()
        command = ["-m", *arguments, *quick_flags]
        steps[name] = run_step(command, min(timeout_seconds, remaining_seconds))
        print(f"== {name} {steps[name]['status']} after {steps[name]['seconds']} s", flush=True)
        write_json(flags.out, {"format_version": 2, "steps": steps})
    if failed_steps := [name for name, step in steps.items() if step["status"] == "failed"]:
        sys.exit(f"error: Failed steps: {', '.join(failed_steps)}. See {flags.out}.")


if __name__ == "__main__":
    main()
