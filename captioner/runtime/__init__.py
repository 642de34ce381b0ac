"""Process-wide settings: the host's allocator, GPU memory and the compilation cache."""

import ctypes
import os
import platform

from captioner.runtime import hardware

MAX_CORES_FOR_ONE_ARENA = 4
"""With more cores, XLA's threads would contend for a single arena's lock."""
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # from glibc's malloc.h


def tune() -> None:
    """Applies every setting that the commands use. Call it before the first JAX operation."""
    configure_allocator()
    configure_jax()


def configure_jax() -> None:
    """Applies the settings that affect JAX alone, and that the Python API therefore applies too."""
    from captioner.runtime import compilation_cache  # it imports JAX, which is slow

    disable_gpu_preallocation()
    compilation_cache.enable_compilation_cache()


def disable_gpu_preallocation() -> None:
    """Lets runs share a GPU: by default, the first one reserves 75% of its memory."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def configure_allocator() -> None:
    """Makes glibc retain freed memory, if JAX will compute on the CPU.

    XLA allocates a step's scratch memory on every call. By default glibc returns it to the kernel
    each time, and the page faults then take nearly half of a training step.
    """
    if platform.libc_ver()[0] != "glibc" or hardware.expects_accelerator():
        return
    mallopt = ctypes.CDLL(None).mallopt
    if hardware.get_core_count() <= MAX_CORES_FOR_ONE_ARENA:
        mallopt(_M_ARENA_MAX, 1)  # other arenas cannot hold blocks of over 64 MB
    mallopt(_M_MMAP_MAX, 0)
    mallopt(_M_TRIM_THRESHOLD, -1)  # never trim
