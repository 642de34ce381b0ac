"""Compiles each model program of a `small` run for an H100, on a machine that has no GPU.

    uv pip install "jax[cuda13]"    # into a scratch environment
    python -m benchmarks.gpu_compile --out=gpu_compile.json

A short CPU run follows the accelerator code paths, and each program that it calls is also passed
through XLA's GPU compiler. Batches are smaller than a real run's, and autotuning, which the
project turns off, cannot run without a device.
"""

import argparse
import collections
import functools
import os
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies

from benchmarks import machine, whole_run
from captioner.cli.main import main as run_command
from captioner.io.files import write_json
from captioner.runtime import compiler, sharding
from captioner.training.precompilation import TrainStepBuilder

H100_TARGET_CONFIG = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_core: 233472
  shared_memory_per_block_optin: 232448 core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: 84942979072
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
  dnn_version: "9.10.0" cub_version: "3.1.2"
}
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
"""
IMAGE_COUNT = 48


def compile_for_gpu(function: Callable, jit_options: dict, args: tuple, kwargs: dict) -> dict:
    """Returns the compilation time, temporary memory and operation counts of one call."""
    topology = topologies.get_topology_desc(
        "", "cuda", target_config=H100_TARGET_CONFIG, topology="1x1x1"
    )
    gpu = jax.sharding.make_single_device_sharding(topology.devices[0])

    def make_abstract_array(leaf: Any) -> Any:
        is_array = isinstance(leaf, jax.Array | np.ndarray)
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=gpu) if is_array else leaf

    args, kwargs = jax.tree.map(make_abstract_array, (args, kwargs))
    options = {name: value for name, value in jit_options.items() if "shardings" not in name}
    program = jax.jit(function, **options | {"compiler_options": compiler.GPU_OPTIONS})
    lowered, start_time = program.lower(*args, **kwargs), time.process_time()
    compiled = lowered.compile()
    cpu_seconds, text = time.process_time() - start_time, compiled.as_text()
    return {
        "program": f"{function.__module__}.{function.__name__}".removeprefix("captioner."),
        "cpu_seconds": round(cpu_seconds, 1),
        "temporary_megabytes": round(compiled.memory_analysis().temp_size_in_bytes / 1e6),
        **collections.Counter(re.findall(r" (fusion|custom-call|sort|conditional|while)\(", text)),
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_compile", description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="Output JSON file.")
    output_path = parser.parse_args().out
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)
    report = {"versions": machine.get_versions(), "programs": []}

    def jit_and_record(function: Callable, **jit_options: Any) -> Callable:
        program, traces = jax.jit(function, **jit_options), []

        @functools.wraps(function)
        def record_and_call(*args: Any, **kwargs: Any) -> Any:
            if (jaxpr := program.trace(*args, **kwargs).jaxpr) not in traces:
                traces.append(jaxpr)
                report["programs"].append(compile_for_gpu(function, jit_options, args, kwargs))
                print(report["programs"][-1], flush=True)
                write_json(output_path, report)
            return program(*args, **kwargs)

        return record_and_call

    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch.dict(os.environ, CAPTIONER_CACHE=f"{directory}/cache"),
        mock.patch.object(sharding, "has_accelerator", lambda: True),
        mock.patch.object(TrainStepBuilder, "precompile_remaining"),
        mock.patch.object(
            compiler, "jax", SimpleNamespace(jit=jit_and_record, default_backend=lambda: "cpu")
        ),
    ):
        settings = whole_run.write_dataset(Path(directory), IMAGE_COUNT)
        settings |= {"precision": "bfloat16", "data.min_word_count": 1}
        settings |= {f"{stage}.epochs": 1 for stage in ("xe", "scst", "polish")}
        flags = [f"--config.{name}={value}" for name, value in settings.items()]
        run_command(["train", "--config=small", f"--workdir={directory}/run", *flags])


if __name__ == "__main__":
    main()
