"""Times several implementations of one job, and checks that their outputs agree.

Each implementation runs in a separate process, which isolates its threads, allocator and peak
memory. Rounds are interleaved, so that drift in the machine's speed affects all of them equally.
"""

import contextlib
import dataclasses
import importlib.util
import multiprocessing
import os
import pkgutil
import resource
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from numpy.typing import ArrayLike

CAPTIONER, CAPTIONER_INT8, CAPTIONER_FLOAT32 = "ours", "ours_int8", "ours_float32"
"""The names of captioner's implementations in the JSON. Every other name is a peer's."""
COOLDOWN_SECONDS = 0.05
"""Delay before a measurement, in which the previous implementation's threads stop spinning."""
MIN_MEASUREMENT_SECONDS = 0.25
"""A faster trial is repeated for this long, and its mean time is recorded."""

Record = dict[str, Any]


class Trial(NamedTuple):
    """A prepared computation to time."""

    run: Callable[[], ArrayLike]
    """Blocks until the device finishes, and returns an output to compare across implementations."""
    scale: float = 1
    """The size of the full job divided by the size of the part that `run` computes."""


@dataclasses.dataclass(frozen=True)
class Implementation:
    name: str
    """Implementations with one name differ only in `settings`. Ratios use the fastest."""
    trial_factory: str
    """`module:function`, called with the job's arguments and `settings`. Returns a `Trial`."""
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    required_modules: Sequence[str] = ()
    required_programs: Sequence[str] = ()
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)
    is_cold_start: bool = False
    """Whether the measurement is of the first call, which includes compilation."""

    def find_missing_dependencies(self) -> list[str]:
        modules = [name for name in self.required_modules if not importlib.util.find_spec(name)]
        programs = [name for name in self.required_programs if not shutil.which(name)]
        return modules + programs


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    description: str
    implementations: Sequence[Implementation]
    arguments: tuple = ()
    flops: float | None = None
    """FLOPs of the job's unavoidable matmuls, for the roofline."""
    tolerance: float = 0
    """Maximum distance between an output and the first implementation's output."""
    has_categorical_output: bool = False
    """If true, the distance is the fraction of mismatched elements, not the relative L2 error."""
    is_single_round: bool = False
    """Whether the job is too long for a warm-up call or a second round."""


class _Measurement(NamedTuple):
    seconds: float
    scale: float
    output: np.ndarray
    peak_bytes: int


def measure_job(job: Job, round_count: int) -> Record:
    """Returns each implementation's timings, and the reason for any that could not run."""
    missing_dependencies, startup_errors, workers = {}, {}, []
    with contextlib.ExitStack() as stack:
        starting_workers = []
        for implementation in job.implementations:
            if dependencies := implementation.find_missing_dependencies():
                missing_dependencies[implementation.name] = dependencies
                continue
            cache_directory = stack.enter_context(tempfile.TemporaryDirectory())
            executor = stack.enter_context(make_process_executor())
            environment = {**implementation.environment, "CAPTIONER_CACHE": cache_directory}
            with mock.patch.dict(os.environ, environment):
                os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)  # defaults to `cache_directory`
                startup = executor.submit(_initialize_worker, implementation, job)
            starting_workers.append((implementation, executor, startup))

        for implementation, executor, startup in starting_workers:
            if (error := startup.exception()) is None:
                workers.append((implementation, executor))
            elif implementation.name.startswith(CAPTIONER):
                raise error
            else:  # for example, a peer built for another CUDA release
                startup_errors[implementation.name] = repr(error)[:300]

        rounds = [
            [executor.submit(_measure_round).result() for _, executor in workers]
            for _ in range(1 if job.is_single_round else round_count)
        ]

    compute_distance = (
        _compute_mismatch_fraction if job.has_categorical_output else _compute_relative_error
    )
    records = []
    for (implementation, _), measurements in zip(workers, zip(*rounds, strict=True), strict=True):
        output, expected = measurements[0].output, rounds[0][0].output
        distance = compute_distance(output, expected)
        if not distance <= job.tolerance:  # also true for NaN
            raise AssertionError(
                f"Output mismatch in {job.description!r}: {implementation.name} returned {output} "
                f"and {workers[0][0].name} returned {expected}. The distance {distance:.2g} "
                f"exceeds tolerance={job.tolerance}."
            )
        records.append(_make_record(implementation, measurements) | {"disagreement": distance})
    return {
        "work": job.description,
        "flops": job.flops,
        "contestants": records,
        "missing": missing_dependencies,
        "failed": startup_errors,
    }


def compute_ratios(job_records: Mapping[str, Record]) -> dict[str, float]:
    """Returns each peer's best median time divided by captioner's. An int8 peer is also compared
    with captioner's int8."""
    ratios = {}
    for job_name, job_record in job_records.items():
        medians = get_best_medians(job_record)
        peers = [name for name in medians if not name.startswith(CAPTIONER)]
        for peer in peers:
            ratios[f"{job_name}_vs_{peer}"] = medians[peer] / medians[CAPTIONER]
        for peer in peers:
            if peer.endswith("int8") and CAPTIONER_INT8 in medians:
                ratios[f"{job_name}_int8_vs_{peer}"] = medians[peer] / medians[CAPTIONER_INT8]
    return ratios


def get_best_medians(job_record: Record) -> dict[str, float]:
    """Returns each implementation's median seconds at its fastest settings, by name."""
    medians: dict[str, float] = {}
    for record in job_record["contestants"]:
        medians[record["side"]] = min(record["median"], medians.get(record["side"], np.inf))
    return medians


def make_process_executor() -> ProcessPoolExecutor:
    """Returns an executor with one new interpreter, which is spawned by the first task."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _compute_relative_error(output: np.ndarray, expected: np.ndarray) -> float:
    if output.shape != expected.shape:
        return np.inf
    return float(np.linalg.norm(output - expected) / np.linalg.norm(expected))


def _compute_mismatch_fraction(output: np.ndarray, expected: np.ndarray) -> float:
    """`output` may cover only a prefix of the images, which are on the last axis."""
    return float(np.mean(output != expected[..., : output.shape[-1]]))


def _make_record(implementation: Implementation, measurements: Sequence[_Measurement]) -> Record:
    seconds = [measurement.seconds for measurement in measurements]
    median = statistics.median(seconds)
    return {
        "side": implementation.name,
        "settings": {**implementation.settings, **implementation.environment},
        "seconds": seconds,
        "median": median,
        "spread": (max(seconds) - min(seconds)) / median,
        "scaled_by": measurements[0].scale,
        "peak_host_megabytes": round(measurements[-1].peak_bytes / 1e6),
    }


# The rest of this module runs in the worker processes.
_worker_state: tuple[Implementation, Trial, ArrayLike | None]


def _initialize_worker(implementation: Implementation, job: Job) -> None:
    global _worker_state
    if "torch" not in implementation.required_modules:
        sys.modules["torch"] = None  # an optional import by any library would add 600 MB
    make_trial = pkgutil.resolve_name(implementation.trial_factory)
    trial = make_trial(*job.arguments, **implementation.settings)
    warmup_output = None if job.is_single_round else trial.run()
    _worker_state = implementation, trial, warmup_output


def _measure_round() -> _Measurement:
    implementation, trial, warmup_output = _worker_state
    time.sleep(COOLDOWN_SECONDS)
    min_seconds = 0 if implementation.is_cold_start else MIN_MEASUREMENT_SECONDS
    seconds, output = _time_calls(trial.run, min_seconds)
    warm_seconds = seconds
    if implementation.is_cold_start and trial.scale > 1:  # only the first part compiles
        warm_seconds, _ = _time_calls(trial.run, MIN_MEASUREMENT_SECONDS)
    scopes = resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN
    peak_rss = max(resource.getrusage(scope).ru_maxrss for scope in scopes)
    return _Measurement(
        seconds=seconds + (trial.scale - 1) * warm_seconds,
        scale=trial.scale,
        # Training updates the parameters, so only first calls are comparable.
        output=np.asarray(output if warmup_output is None else warmup_output, float),
        peak_bytes=peak_rss * (1 if sys.platform == "darwin" else 1024),
    )


def _time_calls(function: Callable[[], ArrayLike], min_seconds: float) -> tuple[float, ArrayLike]:
    """Calls `function` until `min_seconds` have elapsed. Returns mean seconds and last output."""
    start_time, call_count = time.perf_counter(), 0
    while True:
        output = function()
        call_count += 1
        if (elapsed_seconds := time.perf_counter() - start_time) >= min_seconds:
            return elapsed_seconds / call_count, output
