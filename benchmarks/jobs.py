"""The benchmark jobs: each one's implementations, their settings, and its FLOP count."""

import dataclasses
import functools
import pkgutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from benchmarks import synthetic
from benchmarks.harness import (
    CAPTIONER,
    CAPTIONER_FLOAT32,
    CAPTIONER_INT8,
    Implementation,
    Job,
    make_process_executor,
)
from benchmarks.workload import (
    CAPTIONS_PER_IMAGE,
    FEATURE_SIZE,
    MEAN_LENGTH,
    REGION_COUNT,
    Workload,
)
from captioner.config import Model, Options
from captioner.runtime.hardware import get_core_count

PEER_ALLOCATOR_ENVIRONMENT = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
"""captioner's allocator settings, for the peers: glibc retains freed memory, saving page faults."""
SMALL_BATCH_ROWS, LARGE_BATCH_ROWS = 256, 1024
"""Hypotheses per batch for a peer."""
CAPTION_MISMATCH_TOLERANCE = 0.2
"""The peers' beam searches retain different hypotheses, and int8 quantization changes scores."""


def make_peak_job(workload: Workload, directory: Path) -> Job:
    return Job(
        description=f"One matmul of square matrices of size {workload.matrix_side:,}",
        implementations=[
            _define_captioner(f"{CAPTIONER}_{precision}", "matmul", precision=precision)
            for precision in workload.precisions
        ],
        arguments=(workload,),
        flops=2 * workload.matrix_side**3,
    )


def make_decode_job(width: int, workload: Workload, directory: Path) -> Job:
    workload = dataclasses.replace(workload, batch=workload.search_images)
    compute_types = ["float32", "int8"] if workload.device == "cpu" else ["float16"]
    implementations = [
        *_list_captioner_variants(workload, "decode"),
        *_list_ctranslate_variants(workload, "decode", *compute_types),
    ]
    if width <= 5:  # at larger widths `generate` is by far the slowest, and dominates the run time
        implementations += _list_transformers_variants(workload, "decode")
    return Job(
        description=f"Decode {workload.batch} images for {workload.steps} steps at width {width}",
        implementations=implementations,
        arguments=(workload, width),
        flops=_count_search_flops(workload, workload.batch, [width]),
    )


def make_sweep_job(workload: Workload, directory: Path) -> Job:
    """Captions have a forced length, so no search stops early. Trials time a subset of images."""
    timed_image_count = max(workload.batch, workload.sweep_images // 5)
    return Job(
        description=f"Decode {workload.sweep_images:,} images at widths {workload.widths} by "
        f"alphas {workload.alphas}, for {workload.steps} steps, from an empty compilation cache",
        implementations=[
            *_list_captioner_variants(
                workload, "sweep", is_cold_start=True, images=timed_image_count
            ),
            *_list_ctranslate_variants(workload, "sweep", "int8"),
        ],
        arguments=(workload,),
        flops=_count_search_flops(workload, workload.sweep_images, workload.widths),
        is_single_round=True,
    )


def make_scaling_job(workload: Workload, directory: Path) -> Job:
    defaults = {"width": 5, "vocab": workload.decoder_vocab, "images": workload.batch}
    variants = [{"width": width} for width in (1, 5, 20, 50, 100)]
    variants += [{"vocab": int(workload.decoder_vocab * factor)} for factor in (0.3, 3, 10)]
    variants += [{"images": workload.batch * factor} for factor in (4, 16)]
    return Job(
        description="Decode while varying the width, vocabulary size or image count",
        implementations=[
            _define_captioner(CAPTIONER, "scaling", **defaults | variant) for variant in variants
        ],
        arguments=(workload,),
    )


def make_train_job(stage_name: str, workload: Workload, directory: Path) -> Job:
    model, token_count = workload.trainee, CAPTIONS_PER_IMAGE * MEAN_LENGTH
    decoder_flops = token_count * _count_token_flops(model, workload.trainee_vocab)
    forward_flops = _count_memory_flops(model) + decoder_flops
    # The backward pass costs two forward passes, minus the gradient of the input features.
    gradient_flops = 3 * forward_flops - 2 * REGION_COUNT * FEATURE_SIZE * model.size
    rollout_flops = decoder_flops if stage_name == "scst" else 0
    return Job(
        description=f"One {stage_name.upper()} step of {workload.batch} images by "
        f"{CAPTIONS_PER_IMAGE} captions",
        implementations=[
            *_list_captioner_variants(workload, "train"),
            *_list_pytorch_variants(workload, "train"),
        ],
        arguments=(workload, stage_name),
        flops=workload.batch * (gradient_flops + rollout_flops),
        tolerance=0.15,  # random weights and samples differ between implementations
    )


def make_reward_job(workload: Workload, directory: Path) -> Job:
    sample_count = workload.batch * CAPTIONS_PER_IMAGE
    return Job(
        description=f"CIDEr-D of {sample_count} samples, with cached references",
        implementations=[
            _define_captioner(CAPTIONER, "reward"),
            Implementation("python", "benchmarks.peers.cider:make_reward_trial"),
        ],
        arguments=(workload,),
        tolerance=1e-5,
    )


def make_score_job(workload: Workload, directory: Path) -> Job:
    return Job(
        description=f"Tokenize and score {workload.scored_images:,} images, as a subprocess",
        implementations=[
            Implementation(CAPTIONER, "benchmarks.scoring:make_captioner_trial"),
            Implementation(
                "pycocoevalcap",
                "benchmarks.scoring:make_pycocoevalcap_trial",
                required_modules=["pycocoevalcap"],
                required_programs=["java"],
            ),
        ],
        arguments=synthetic.write_coco_files(directory, workload),
        tolerance=1e-6,
    )


def make_encode_job(workload: Workload, directory: Path) -> Job:
    layer_count, patch_count = 12, 14 * 14
    # The 3 matrices outside the layers: the patch embedding, and the pooling head's key and value.
    weight_multiply_adds = (12 * layer_count + 3) * FEATURE_SIZE**2
    attention_multiply_adds = 2 * layer_count * patch_count * FEATURE_SIZE
    return Job(
        description=f"SigLIP features of {workload.photos} JPEG files",
        implementations=[
            *_list_captioner_variants(workload, "encode"),
            *_list_transformers_variants(workload, "encode"),
        ],
        arguments=(workload, synthetic.write_jpeg_images(directory, workload.photos)),
        flops=2 * workload.photos * patch_count * (weight_multiply_adds + attention_multiply_adds),
        tolerance=0.05,  # bfloat16 rounding error, accumulated over twelve layers
    )


def make_trained_beam_job(workload: Workload, directory: Path) -> Job:
    workload = _call_in_subprocess("match_workload_to_run", workload)
    image_count = _call_in_subprocess("export_search_inputs", workload, directory)
    trial = "trained_search"
    return Job(
        description=f"Decode {image_count:,} images at width 5, with the trained XE and SCST "
        "weights",
        implementations=[
            *_list_captioner_variants(workload, trial),
            _define_captioner(CAPTIONER_INT8, trial, precision="int8"),
            _list_ctranslate_variants(workload, trial, "float32", rows=SMALL_BATCH_ROWS)[0],
            _list_ctranslate_variants(workload, trial, "int8", rows=SMALL_BATCH_ROWS)[0],
            *_list_ctranslate_variants(workload, trial, "int8", rows=LARGE_BATCH_ROWS),
            *_list_transformers_variants(workload, trial, rows=SMALL_BATCH_ROWS),
            *_list_transformers_variants(workload, trial, rows=LARGE_BATCH_ROWS),
        ],
        arguments=(workload, directory, [5], [Options().alpha]),
        tolerance=CAPTION_MISMATCH_TOLERANCE,
        has_categorical_output=True,
    )


def make_trained_sweep_job(workload: Workload, directory: Path) -> Job:
    workload = _call_in_subprocess("match_workload_to_run", workload)
    image_count = _call_in_subprocess("export_search_inputs", workload, directory)
    trial = "trained_search"
    return Job(
        description=f"Decode {image_count:,} images at widths {workload.widths} by alphas "
        f"{workload.alphas}, with the trained XE and SCST weights, from an empty compilation cache",
        implementations=[
            _define_captioner(CAPTIONER, trial, is_cold_start=True, precision="auto"),
            _define_captioner(CAPTIONER_INT8, trial, is_cold_start=True, precision="int8"),
            # CTranslate2's fastest variant in `real_beam5`.
            _list_ctranslate_variants(workload, trial, "int8", rows=SMALL_BATCH_ROWS)[0],
        ],
        arguments=(workload, directory, workload.widths, workload.alphas),
        tolerance=CAPTION_MISMATCH_TOLERANCE,
        has_categorical_output=True,
        is_single_round=True,
    )


def make_trained_scst_job(workload: Workload, directory: Path) -> Job:
    workload = _call_in_subprocess("match_workload_to_run", workload)
    workload = dataclasses.replace(workload, training_images=10 * workload.batch)
    _call_in_subprocess("export_policy", workload, directory)
    return Job(
        description=f"Ten SCST steps of {workload.batch} images, from a policy one epoch into SCST",
        implementations=[
            *_list_captioner_variants(workload, "trained_scst"),
            *_list_pytorch_variants(workload, "trained_scst"),
        ],
        arguments=(workload, directory),
        tolerance=0.05,  # samples differ between implementations
    )


JOBS: dict[str, Callable[[Workload, Path], Job]] = {
    "peak": make_peak_job,
    "greedy": functools.partial(make_decode_job, 1),
    "beam5": functools.partial(make_decode_job, 5),
    "beam20": functools.partial(make_decode_job, 20),
    "sweep": make_sweep_job,
    "growth": make_scaling_job,
    "xe": functools.partial(make_train_job, "xe"),
    "scst": functools.partial(make_train_job, "scst"),
    "reward": make_reward_job,
    "score": make_score_job,
    "encode": make_encode_job,
    "real_beam5": make_trained_beam_job,
    "real_sweep": make_trained_sweep_job,
    "real_scst": make_trained_scst_job,
}
"""Job factories, which take the workload and a temporary directory. `real_` jobs need a run."""


def _call_in_subprocess(function_name: str, *arguments: Any) -> Any:
    """Calls a function of `trained_run` in a subprocess, so that JAX releases the device."""
    with make_process_executor() as executor:
        return executor.submit(_import_and_call, function_name, *arguments).result()


def _import_and_call(function_name: str, *arguments: Any) -> Any:
    return pkgutil.resolve_name(f"benchmarks.trained_run:{function_name}")(*arguments)


# Below, `trial` names the function `make_{trial}_trial` in the implementation's module.


def _define_captioner(
    name: str, trial: str, is_cold_start: bool = False, **settings: Any
) -> Implementation:
    trial_factory = f"benchmarks.trials:make_{trial}_trial"
    return Implementation(name, trial_factory, settings, is_cold_start=is_cold_start)


def _define_peer(
    name: str, module: str, trial: str, required_modules: Sequence[str], **settings: Any
) -> Implementation:
    trial_factory = f"benchmarks.peers.{module}:make_{trial}_trial"
    return Implementation(
        name, trial_factory, settings, required_modules, environment=PEER_ALLOCATOR_ENVIRONMENT
    )


def _list_captioner_variants(
    workload: Workload, trial: str, **settings: Any
) -> list[Implementation]:
    """Returns the default precision, and float32 if the workload has a second precision."""
    variants = [
        _define_captioner(CAPTIONER, trial, precision="auto", **settings),
        _define_captioner(CAPTIONER_FLOAT32, trial, precision="float32", **settings),
    ]
    return variants[: len(workload.precisions)]


def _list_transformers_variants(
    workload: Workload, trial: str, **settings: Any
) -> list[Implementation]:
    modules = ["torch", "transformers"]
    return [
        _define_peer("transformers", "huggingface", trial, modules, precision=precision, **settings)
        for precision in workload.precisions
    ]


def _list_pytorch_variants(workload: Workload, trial: str) -> list[Implementation]:
    return [
        _define_peer("pytorch", "pytorch", trial, ["torch"], precision=precision, compiled=compiled)
        for compiled in (False, True)
        for precision in workload.precisions
    ]


def _list_ctranslate_variants(
    workload: Workload, trial: str, *compute_types: str, **settings: Any
) -> list[Implementation]:
    """Returns, for each compute type, one batch per core and then all cores on one batch."""
    core_count = get_core_count()
    is_cpu = workload.device == "cpu"
    thread_layouts = [(core_count, 1), (1, core_count)] if is_cpu else [(2, 1), (1, 1)]
    return [
        _define_peer(
            f"ctranslate2_{compute_type}",
            "ctranslate",
            trial,
            ["ctranslate2"],
            compute_type=compute_type,
            inter_threads=inter_threads,
            intra_threads=intra_threads,
            **settings,
        )
        for compute_type in compute_types
        for inter_threads, intra_threads in thread_layouts
    ]


def _count_memory_flops(model: Model) -> int:
    """Returns the FLOPs to project one image's features, then each layer's keys and values."""
    return 2 * REGION_COUNT * model.size * (FEATURE_SIZE + 2 * model.layers * model.size)


def _count_token_flops(model: Model, vocab_size: int) -> int:
    """Returns the FLOPs of one token's weight matmuls. Attention scores add about 1%."""
    return 2 * model.size * (model.layers * (6 * model.size + 2 * model.feed_forward) + vocab_size)


def _count_search_flops(workload: Workload, image_count: int, widths: Sequence[int]) -> int:
    """Counts one encoder memory per image, and one search per width."""
    token_flops = _count_token_flops(workload.decoder, workload.decoder_vocab)
    decoder_flops = sum(widths) * workload.steps * token_flops
    return image_count * (_count_memory_flops(workload.decoder) + decoder_flops)
