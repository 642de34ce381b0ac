"""Times captioner and its fastest peers, and writes the timings and their ratios as JSON.

The peers are a dependency group: `uv run --group peers python -m benchmarks --out=FILE`.
"""

import argparse
import dataclasses
import os
import sys
import tempfile
from pathlib import Path

from benchmarks import machine
from benchmarks.harness import Record, compute_ratios, make_process_executor, measure_job
from benchmarks.jobs import JOBS
from benchmarks.workload import QUICK, Workload
from captioner.errors import InputError
from captioner.io.console import log_info
from captioner.io.files import write_json


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="Output JSON file.")
    parser.add_argument(
        "--checkpoint", default="", help="Workdir with XE and SCST stages, for the `real_` jobs."
    )
    parser.add_argument("--only", help=f"Comma-separated subset of {', '.join(JOBS)}.")
    parser.add_argument(
        "--rounds", type=int, default=3, help="Timed rounds per implementation. Sweeps run once."
    )
    parser.add_argument("--alone", action="store_true", help="Time captioner's default only.")
    parser.add_argument(
        "--default_precision_only", action="store_true", help="Skip the extra float32 variants."
    )
    parser.add_argument("--quick", action="store_true", help="Smoke test with tiny shapes.")
    flags = parser.parse_args()
    runnable_jobs = [name for name in JOBS if flags.checkpoint or not name.startswith("real")]
    flags.only = flags.only.split(",") if flags.only else runnable_jobs
    if unknown_jobs := [name for name in flags.only if name not in JOBS]:
        parser.error(f"Unknown job in --only: {', '.join(unknown_jobs)}. Jobs: {', '.join(JOBS)}.")
    if unrunnable_jobs := [name for name in flags.only if name not in runnable_jobs]:
        parser.error(f"Job {unrunnable_jobs[0]} requires --checkpoint.")
    if flags.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {flags.rounds}.")
    return flags


def make_workload(flags: argparse.Namespace, hardware: Record) -> Workload:
    has_accelerator = hardware["backend"] != "cpu"
    # Peers use bfloat16 wherever the hardware supports it, even where it is not our default.
    has_bfloat16 = has_accelerator or "avx512_bf16" in hardware["matmul_instructions"]
    precisions = ("bfloat16", "float32") if has_bfloat16 else ("float32",)
    workload = dataclasses.replace(
        QUICK if flags.quick else Workload(),
        device="cuda" if hardware["backend"] == "gpu" else "cpu",
        precisions=precisions[:1] if flags.default_precision_only else precisions,
        checkpoint=flags.checkpoint,
    )
    if has_accelerator and not flags.quick:
        return dataclasses.replace(workload, search_images=5000, timed_steps=20)
    return workload


def log_job_record(job_record: Record) -> None:
    for record in job_record["contestants"]:
        # Upper-case settings are environment variables.
        settings = " ".join(
            f"{name}={value}" for name, value in record["settings"].items() if name.islower()
        )
        line = (
            f"  {record['side']:20}{1000 * record['median']:12,.1f} ms"
            f"  spread {record['spread']:4.0%}{record['peak_host_megabytes']:7,} MB  {settings}"
        )
        if record["disagreement"]:
            line += f"  output differs by {record['disagreement']:.1%}"
        log_info(line)
    for name, dependencies in job_record["missing"].items():
        log_info(f"  {name:20}skipped: requires {', '.join(dependencies)}")
    for name, error in job_record["failed"].items():
        log_info(f"  {name:20}failed: {error}")


def compute_peak_gflops(job_record: Record) -> dict[str, float]:
    return {
        record["settings"]["precision"]: job_record["flops"] / min(record["seconds"]) / 1e9
        for record in job_record["contestants"]
    }


def main() -> None:
    flags = parse_flags()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the workers share one GPU's memory
    with make_process_executor() as executor:
        hardware = executor.submit(machine.describe_hardware).result()
    workload = make_workload(flags, hardware)
    job_records: dict[str, Record] = {}
    report = {
        "ratios": {},
        "peak_gflops": {},
        "hardware": hardware,
        "versions": machine.get_versions(),
        "quick": flags.quick,
        "workload": dataclasses.asdict(workload) | {"checkpoint": Path(flags.checkpoint).name},
        "jobs": job_records,
    }
    for name in flags.only:
        with tempfile.TemporaryDirectory() as directory:
            job = JOBS[name](workload, Path(directory))
            if flags.alone:
                job = dataclasses.replace(job, implementations=job.implementations[:1])
            log_info(f"{name}: {job.description}")
            job_records[name] = measure_job(job, flags.rounds)
        log_job_record(job_records[name])
        report["ratios"] = compute_ratios(job_records)
        if name == "peak":
            report["peak_gflops"] = compute_peak_gflops(job_records[name])
        write_json(flags.out, report)  # after every job, so a failure keeps the earlier results
    for name, ratio in report["ratios"].items():
        print(f"{name:34}{ratio:7.2f}")


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        sys.exit(f"error: {error}")
