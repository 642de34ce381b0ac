"""Times cold starts under each allocator and compiler setting, and the steady state after them.

python -m benchmarks.startup --out=startup.json

Each setting has a separate process and an empty compilation cache. The processes start together,
and run the steady-state timings one at a time.
"""

import argparse
import dataclasses
import functools
import multiprocessing
import os
import statistics
import tempfile
import time
import timeit
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from captioner.io.files import write_json

POLL_INTERVAL_SECONDS = 0.1
STEADY_STATE_DELAY_SECONDS = 60
"""How long finished settings wait for slower ones, whose autotuning would disturb their timings."""


class Setting(NamedTuple):
    environment: dict[str, str] = {}  # noqa: RUF012
    gpu_options: dict[str, Any] = {}  # noqa: RUF012
    """Overrides of `compiler.GPU_OPTIONS`."""


SINGLE_ARENA = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_MAX_": "0"}
TRITON_GEMM = {"xla_gpu_enable_triton_gemm": True}
AUTOTUNING = TRITON_GEMM | {
    "xla_gpu_autotune_level": 4,
    "xla_gpu_experimental_enable_fusion_autotuner": True,
}
GRAPH_COMMANDS = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,WHILE,CONDITIONAL"
SETTINGS = {
    "default": Setting(),
    "single_arena": Setting(SINGLE_ARENA),
    "autotuning": Setting(gpu_options=AUTOTUNING),
    "single_arena_and_autotuning": Setting(SINGLE_ARENA, AUTOTUNING),
    "triton_gemm": Setting(gpu_options=TRITON_GEMM),
    "loops_in_graphs": Setting(gpu_options={"xla_gpu_enable_command_buffer": GRAPH_COMMANDS}),
}


def measure_setting(
    name: str, is_quick: bool, start_time: float, started_count: Any, lock: Any, results: Any
) -> None:
    """Puts `(name, metric, value)` on `results`. A program's start-up is the process's imports and
    backend start, plus that program's initialisation, compilation and first call."""
    import jax

    from benchmarks import trials
    from benchmarks.workload import QUICK, Workload
    from captioner import runtime
    from captioner.runtime import compiler

    compiler.GPU_OPTIONS.update(SETTINGS[name].gpu_options)
    runtime.tune()
    jax.devices()
    import_seconds = time.time() - start_time
    workload = QUICK if is_quick else Workload(training_images=640, timed_steps=10)
    search_workload = dataclasses.replace(
        workload,
        decoder=workload.trainee,
        decoder_vocab=workload.trainee_vocab,
        batch=workload.training_images,
    )
    trial_factories = {
        "xe": functools.partial(trials.make_train_trial, workload, "xe", "auto"),
        "scst": functools.partial(trials.make_train_trial, workload, "scst", "auto"),
        "beam5": functools.partial(trials.make_decode_trial, search_workload, 5, "auto"),
    }
    trial_by_program = {}
    for program, make_trial in trial_factories.items():
        program_start_time = time.time()
        trial_by_program[program] = make_trial()
        trial_by_program[program].run()
        seconds = import_seconds + time.time() - program_start_time
        results.put((name, f"{program}_startup_seconds", round(seconds, 1)))

    started_count.release()
    deadline = start_time + STEADY_STATE_DELAY_SECONDS
    while started_count.get_value() < len(SETTINGS) and time.time() < deadline:
        time.sleep(POLL_INTERVAL_SECONDS)
    with lock:
        for program, trial in trial_by_program.items():
            seconds = statistics.median(timeit.repeat(trial.run, number=1, repeat=5)) * trial.scale
            results.put((name, f"{program}_milliseconds", round(1000 * seconds, 2)))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.startup", description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="Output JSON file.")
    parser.add_argument("--quick", action="store_true", help="Smoke test with tiny shapes.")
    flags = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    started_count, lock, results = context.Semaphore(0), context.Lock(), context.SimpleQueue()
    report: dict[str, dict[str, float]] = {name: {} for name in SETTINGS}
    with tempfile.TemporaryDirectory() as directory:
        processes = []
        for name, setting in SETTINGS.items():
            cache = {"CAPTIONER_CACHE": f"{directory}/{name}", "JAX_COMPILATION_CACHE_DIR": ""}
            arguments = (name, flags.quick, time.time(), started_count, lock, results)
            processes.append(context.Process(target=measure_setting, args=arguments))
            with mock.patch.dict(os.environ, setting.environment | cache):
                processes[-1].start()
        while any(process.is_alive() for process in processes) or not results.empty():
            if results.empty():
                time.sleep(POLL_INTERVAL_SECONDS)
                continue
            name, metric, value = results.get()
            report[name][metric] = value
            print(f"{name:30}{metric:24}{value:8}", flush=True)
            write_json(flags.out, {"settings": report})
    raise SystemExit(any(process.exitcode for process in processes))


if __name__ == "__main__":
    main()
