"""Describes the hardware and package versions of a benchmark run."""

import contextlib
import os
import platform
import re
from importlib import metadata
from pathlib import Path
from typing import Any

from captioner.runtime.hardware import get_core_count, get_cpu_flags

MATMUL_INSTRUCTIONS = {"avx2", "avx512f", "avx512_vnni", "avx_vnni", "avx512_bf16", "amx_bf16"}
PACKAGES = "captioner jax jaxlib flax numpy pillow ctranslate2 torch transformers pycocoevalcap"


def get_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in PACKAGES.split():
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def describe_hardware() -> dict[str, Any]:
    """Initializes JAX, which holds the device until exit, so call this in a subprocess."""
    import jax

    from captioner.runtime.precision import resolve_precision

    cpuinfo_path = Path("/proc/cpuinfo")
    cpuinfo = cpuinfo_path.read_text() if cpuinfo_path.exists() else ""
    model_name = re.search(r"model name\s*: (.*)", cpuinfo)
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "processor": model_name[1] if model_name else platform.processor(),
        "cores": get_core_count(),
        "matmul_instructions": sorted(get_cpu_flags() & MATMUL_INSTRUCTIONS),
        "load_before": os.getloadavg()[0],  # contention slows spinning thread pools most
        "memory_gigabytes": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 1e9),
        "backend": jax.default_backend(),
        "devices": [device.device_kind for device in jax.devices()],
        "default_precision": resolve_precision("auto"),
    }
