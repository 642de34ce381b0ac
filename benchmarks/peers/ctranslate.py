"""CTranslate2's beam search, on a decoder with captioner's architecture.

Its `Translator` takes tokens, not vectors, and requires at least one encoder layer. Each image
region is therefore a source token whose embedding is its memory vector, and the encoder layer is a
stub with zero weights: one head of 16 features, and a feed-forward block of 16. At the default
shape that costs 0.2 GFLOP per batch. captioner pays more for the same memory: 1.3 GFLOP, to project
its features from 768 to 512.

The remaining computation is identical: project each layer's keys and values from the memory, then
step a pre-norm decoder with GELU, a KV cache and the full vocabulary.
"""

import functools
import math
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import ctranslate2
import numpy as np
from ctranslate2 import specs

from benchmarks import interchange, synthetic
from benchmarks.harness import Trial
from benchmarks.interchange import Hypothesis, Weights
from benchmarks.workload import REGION_COUNT, STAGES, Workload

STUB_SIZE = 16
LAYER_NORM_EPSILON = 1e-6
"""The value in captioner's Transformer."""


def make_decode_trial(workload: Workload, width: int, **settings: Any) -> Trial:
    search = _make_fixed_length_search(workload, **settings)
    return Trial(lambda: np.unique(search(width)))


def make_sweep_trial(workload: Workload, **settings: Any) -> Trial:
    """Times one batch, scaled to all images. One search per width serves every alpha."""
    search = _make_fixed_length_search(workload, **settings)
    search(1)  # otherwise the warm-up time would be scaled too
    return Trial(
        lambda: np.unique(list(map(search, workload.widths))),
        scale=workload.sweep_images / workload.batch,
    )


def make_trained_search_trial(
    workload: Workload,
    directory: Path,
    widths: Sequence[int],
    alphas: Sequence[float],
    rows: int,
    **settings: Any,
) -> Trial:
    """Times one search per width, in batches of `rows` hypotheses, reranked for each alpha."""
    vocabulary = synthetic.make_vocabulary(workload.decoder_vocab)
    token_ids = {word: token for token, word in enumerate(vocabulary)}
    searches = [
        _make_search(workload, *interchange.load_stage(directory, stage_name), **settings)
        for stage_name in STAGES
    ]

    def parse_hypotheses(result: Any) -> list[Hypothesis]:
        return [
            ([token_ids[word] for word in words], log_prob)
            for words, log_prob in zip(result.hypotheses, result.scores, strict=True)
        ]

    def run_searches() -> list[list[int]]:
        caption_hashes = []
        for search in searches:
            for width in widths:
                results = search(
                    beam_size=width,
                    num_hypotheses=width,
                    max_batch_size=max(1, rows // width),
                    length_penalty=0,
                    return_scores=True,
                    disable_unk=True,
                )
                hypotheses_by_image = list(map(parse_hypotheses, results))
                caption_hashes += interchange.hash_best_captions(hypotheses_by_image, alphas)
        return caption_hashes

    return Trial(run_searches)


def _make_fixed_length_search(workload: Workload, **settings: Any) -> Callable[[int], list[int]]:
    """Returns a function from a width to one batch's caption lengths, with random weights."""
    memory_shape = (workload.batch, REGION_COUNT, workload.decoder.size)
    memory = np.random.default_rng(0).normal(size=memory_shape).astype(np.float32)
    search = functools.partial(
        _make_search(workload, synthetic.generate_decoder_weights(workload), memory, **settings),
        max_batch_size=math.ceil(workload.batch / settings["inter_threads"]),
        min_decoding_length=workload.steps,
    )
    return lambda width: [len(result.hypotheses[0]) for result in search(beam_size=width)]


def _make_search(
    workload: Workload,
    weights: Weights,
    memory: np.ndarray,
    compute_type: str,
    **thread_counts: int,
) -> Callable[..., list]:
    image_count, region_count, _ = memory.shape
    sources = [
        [f"{image}.{region}" for region in range(region_count)] for image in range(image_count)
    ]
    spec = specs.TransformerSpec(_make_encoder_spec(memory), _make_decoder_spec(workload, weights))
    spec.register_source_vocabulary([*(token for source in sources for token in source), "<unk>"])
    spec.register_target_vocabulary(synthetic.make_vocabulary(workload.decoder_vocab))
    spec.config.bos_token = spec.config.eos_token = spec.config.decoder_start_token = "<eos>"
    spec.config.layer_norm_epsilon = LAYER_NORM_EPSILON
    spec.validate()
    spec.optimize(quantization=compute_type)
    with tempfile.TemporaryDirectory() as directory:
        spec.save(directory)
        translator = ctranslate2.Translator(
            directory, workload.device, compute_type=compute_type, **thread_counts
        )
    return functools.partial(
        translator.translate_batch, sources, max_decoding_length=workload.steps
    )


def _make_encoder_spec(memory: np.ndarray) -> specs.TransformerEncoderSpec:
    _, region_count, size = memory.shape
    spec = specs.TransformerEncoderSpec(1, num_heads=1, head_dim=STUB_SIZE, no_final_norm=True)
    spec.embeddings[0].weight = np.pad(memory.reshape(-1, size), ((0, 1), (0, 0)))
    spec.scale_embeddings = False
    spec.position_encodings.encodings = np.zeros((region_count, size), np.float32)
    attention, feed_forward = spec.layer[0].self_attention, spec.layer[0].ffn
    for norm in (attention.layer_norm, feed_forward.layer_norm):
        norm.gamma, norm.beta = np.zeros((2, size), np.float32)
    linears = [*attention.linear, feed_forward.linear_0, feed_forward.linear_1]
    shapes = [(3 * STUB_SIZE, size), (size, STUB_SIZE), (STUB_SIZE, size), (size, STUB_SIZE)]
    for linear, shape in zip(linears, shapes, strict=True):
        linear.weight = np.zeros(shape, np.float32)
    return spec


def _make_decoder_spec(workload: Workload, weights: Weights) -> specs.TransformerDecoderSpec:
    def set_norm(norm: Any, name: str) -> None:
        norm.gamma, norm.beta = weights[f"{name}.scale"], weights[f"{name}.bias"]

    def set_linears(linears: Sequence[Any], block: str, *projections: str) -> None:
        for linear, names in zip(linears, projections, strict=True):
            linear.weight, linear.bias = interchange.fuse_projections(weights, block, names)

    model, gelu = workload.decoder, specs.Activation.GELUTanh
    spec = specs.TransformerDecoderSpec(model.layers, model.heads, activation=gelu)
    for index, layer in enumerate(spec.layer):
        name = f"layers.{index}"
        self_attention, cross_attention, ffn = layer.self_attention, layer.attention, layer.ffn
        set_norm(self_attention.layer_norm, f"{name}.self_norm")
        set_linears(self_attention.linear, f"{name}.self_attention", "query key value", "output")
        set_norm(cross_attention.layer_norm, f"{name}.cross_norm")
        set_linears(
            cross_attention.linear, f"{name}.cross_attention", "query", "key value", "output"
        )
        set_norm(ffn.layer_norm, f"{name}.feed_norm")
        set_linears([ffn.linear_0, ffn.linear_1], f"{name}.feed_forward", "expand", "contract")
    set_norm(spec.layer_norm, "norm")
    spec.embeddings.weight = spec.projection.weight = weights["embedding"]
    spec.projection.bias = weights["bias"]
    spec.position_encodings.encodings = weights["places"] + weights["regions.summary_norm.bias"]
    return spec
