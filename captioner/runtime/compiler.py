"""`jax.jit` with the XLA options that suit the backend and the program's precision."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from captioner.runtime import hardware, sharding
from captioner.runtime.precision import uses_amx

CompilerOptions = dict[str, Any]

GPU_OPTIONS: CompilerOptions = {
    # Autotuning compiles and times many kernels for each distinct matmul and fusion. cuBLAS's
    # heuristics need no compilation.
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_experimental_enable_fusion_autotuner": False,
    # Captures a decoding step in a CUDA graph, however few kernels lie between its branches.
    "xla_gpu_graph_min_graph_size": 1,
}
EIGEN_OPTIONS: CompilerOptions = {"xla_cpu_experimental_ynn_fusion_type": ""}
AMX_OPTIONS = EIGEN_OPTIONS | {"xla_cpu_experimental_onednn_custom_call": True}
"""Only oneDNN uses AMX. It is slower than the default library in float32 and int8."""


def get_compiler_options(precision: str) -> CompilerOptions:
    """Returns the options for a program whose weight matmuls have this resolved `precision`."""
    if jax.default_backend() == "gpu":
        return GPU_OPTIONS
    return AMX_OPTIONS if uses_amx(precision) else {}


def get_transformer_encoder_options(precision: str) -> CompilerOptions:
    """Returns the options for a Transformer encoder.

    With AVX2 and no AVX-512, Eigen is faster for an encoder's large matmuls. It is not for a
    decoder's small ones.
    """
    flags = hardware.get_cpu_flags()
    is_avx2_cpu = not sharding.has_accelerator() and "avx2" in flags and "avx512f" not in flags
    if is_avx2_cpu and precision == "float32":
        return EIGEN_OPTIONS
    return get_compiler_options(precision)


def jit_by_precision(function: Callable, **jit_options: Any) -> Callable[[str], Any]:
    """Returns a cached function from a precision to `jax.jit(function, **jit_options)`.

    JAX allows compiler options only on the outermost `jit`, so the result cannot be nested.
    """

    @functools.cache
    def get_jitted_function(precision: str) -> Any:
        return jax.jit(function, compiler_options=get_compiler_options(precision), **jit_options)

    return get_jitted_function
