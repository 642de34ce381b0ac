"""Facts about this host that are available without importing JAX."""

import functools
import importlib.util
import os
import sys
from pathlib import Path


def get_core_count() -> int:
    """Returns the number of CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


@functools.cache
def get_cpu_flags() -> frozenset[str]:
    """Returns the words of `/proc/cpuinfo`, which include the vendor and the instruction sets."""
    cpuinfo = Path("/proc/cpuinfo")
    return frozenset(cpuinfo.read_text().split() if cpuinfo.exists() else ())


def has_amx() -> bool:
    """Returns whether the CPU has Intel's bfloat16 matrix instructions."""
    return "amx_bf16" in get_cpu_flags()


def has_fast_bfloat16() -> bool:
    """Returns whether XLA multiplies bfloat16 faster than float32 on this CPU.

    AVX-512 BF16 gives that speedup on AMD's cores only. Intel's need AMX.
    """
    return has_amx() or {"avx512_bf16", "AuthenticAMD"} <= get_cpu_flags()


def expects_accelerator() -> bool:
    """Predicts whether JAX will use a GPU or TPU, for settings that must precede its start."""
    if platforms := os.environ.get("JAX_PLATFORMS"):
        return not platforms.startswith("cpu")
    return any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))
