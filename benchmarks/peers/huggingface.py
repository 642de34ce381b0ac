"""Decoding and encoding with `transformers`, with all weights cast to the trial's precision."""

import itertools
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.modeling_outputs import BaseModelOutput

from benchmarks import interchange, synthetic
from benchmarks.harness import Trial
from benchmarks.interchange import Weights
from benchmarks.workload import REGION_COUNT, STAGES, Workload
from captioner.models.vocabulary import EOS, UNK

SIGLIP = "google/siglip-base-patch16-224"
_LAYER_MODULE_NAMES = {
    "self_attn_layer_norm": "self_norm",
    "encoder_attn_layer_norm": "cross_norm",
    "final_layer_norm": "feed_norm",
    "fc1": "feed_forward.expand",
    "fc2": "feed_forward.contract",
} | {
    f"{mbart_block}_attn.{prefix}_proj": f"{block}_attention.{projection}"
    for mbart_block, block in {"self": "self", "encoder": "cross"}.items()
    for prefix, projection in {"q": "query", "k": "key", "v": "value", "out": "output"}.items()
}
"""Maps the module names in an mBART decoder layer to captioner's."""

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def make_decode_trial(workload: Workload, width: int, precision: str) -> Trial:
    model = _build_mbart(workload, synthetic.generate_decoder_weights(workload), precision)
    memory = torch.randn(workload.batch, REGION_COUNT, workload.decoder.size)
    memory = memory.to(model.device, model.dtype)
    lengths = {"min_new_tokens": workload.steps, "max_new_tokens": workload.steps}

    def run_search() -> list[int]:
        tokens = _generate_from_memory(model, memory, num_beams=width, **lengths).sequences
        return [tokens.cpu().shape[1] - 1]  # excluding BOS

    return Trial(run_search)


def make_trained_search_trial(
    workload: Workload,
    directory: Path,
    widths: Sequence[int],
    alphas: Sequence[float],
    precision: str,
    rows: int,
) -> Trial:
    """Times a quarter of the images, scaled to all, in batches of `rows` hypotheses."""
    (width,) = widths
    stages = [interchange.load_stage(directory, stage_name) for stage_name in STAGES]
    models = [_build_mbart(workload, weights, precision) for weights, _ in stages]
    image_count = len(stages[0][1])
    timed_image_count = math.ceil(image_count / 4)
    memories = [torch.from_numpy(memory[:timed_image_count]) for _, memory in stages]
    options = {"num_beams": width, "num_return_sequences": width, "max_new_tokens": workload.steps}
    options |= {"length_penalty": 0.0, "suppress_tokens": [UNK], "output_scores": True}

    def run_searches() -> list[list[int]]:
        caption_hashes = []
        for model, memory in zip(models, memories, strict=True):
            hypotheses = []
            for batch in memory.to(model.device, model.dtype).split(rows // width):
                output = _generate_from_memory(model, batch, **options)
                sequences = output.sequences.tolist()
                captions = [[token for token in row if token != EOS] for row in sequences]
                hypotheses += zip(captions, output.sequences_scores.tolist(), strict=True)
            hypotheses_by_image = list(map(list, itertools.batched(hypotheses, width)))
            caption_hashes += interchange.hash_best_captions(hypotheses_by_image, alphas)
        return caption_hashes

    return Trial(run_searches, scale=image_count / timed_image_count)


@torch.inference_mode()
def _generate_from_memory(model: Any, memory: torch.Tensor, **options: Any) -> Any:
    """`memory` is already on the device, so no encoder or feature projection runs."""
    outputs = BaseModelOutput(last_hidden_state=memory)
    return model.generate(encoder_outputs=outputs, return_dict_in_generate=True, **options)


def _build_mbart(workload: Workload, weights: Weights, precision: str) -> Any:
    """mBART's decoder is pre-norm like captioner's, and has a KV cache and SDPA."""
    config = transformers.MBartConfig(
        vocab_size=workload.decoder_vocab,
        d_model=workload.decoder.size,
        encoder_layers=0,
        decoder_layers=workload.decoder.layers,
        decoder_attention_heads=workload.decoder.heads,
        decoder_ffn_dim=workload.decoder.feed_forward,
        max_position_embeddings=workload.steps,
        activation_function="gelu_pytorch_tanh",
        scale_embedding=True,
        **dict.fromkeys(["decoder_start_token_id", "eos_token_id", "pad_token_id"], EOS),
        forced_eos_token_id=None,
        attn_implementation="sdpa",
    )
    model = transformers.MBartForConditionalGeneration(config)
    positions = weights["places"] + weights["regions.summary_norm.bias"]
    state = {"embed_tokens.weight": weights["embedding"]}
    state["embed_positions.weight"] = np.pad(positions, ((2, 0), (0, 0)))  # mBART's offset is 2
    module_names = {"layer_norm": "norm"}
    for index in range(workload.decoder.layers):
        for mbart_name, name in _LAYER_MODULE_NAMES.items():
            module_names[f"layers.{index}.{mbart_name}"] = f"layers.{index}.{name}"
    for mbart_name, name in module_names.items():
        weight = weights[f"{name}.scale" if name.endswith("norm") else f"{name}.kernel"]
        state |= {f"{mbart_name}.weight": weight.T, f"{mbart_name}.bias": weights[f"{name}.bias"]}
    decoder = model.model.decoder
    decoder.layernorm_embedding = torch.nn.Identity()
    decoder.load_state_dict({name: torch.tensor(array) for name, array in state.items()})
    model.final_logits_bias[:] = torch.from_numpy(weights["bias"])
    return model.to(workload.device, getattr(torch, precision)).eval()


def make_encode_trial(workload: Workload, image_paths: Sequence[Path], precision: str) -> Trial:
    """Times the features that captioner caches, with threaded prefetching and no disk writes."""
    dtype = getattr(torch, precision)
    batch_size = 8 if workload.device == "cpu" else workload.photos
    processor = transformers.SiglipImageProcessorPil.from_pretrained(SIGLIP)
    model = transformers.SiglipVisionModel.from_pretrained(
        SIGLIP, dtype=dtype, attn_implementation="sdpa"
    ).to(workload.device)

    def load_pixels(path: Path) -> torch.Tensor:
        with Image.open(path) as image:
            return processor(images=image, return_tensors="pt").pixel_values

    def compute_features(pixels: torch.Tensor) -> torch.Tensor:
        output = model(pixel_values=pixels.to(workload.device, dtype))
        patches = output.last_hidden_state.unflatten(1, (7, 2, 7, 2)).mean(dim=(2, 4))
        return torch.cat([output.pooler_output[:, None], patches.flatten(1, 2)], dim=1)

    @torch.inference_mode()
    def encode_images() -> np.ndarray:
        with ThreadPoolExecutor() as pool:
            batches = itertools.batched(pool.map(load_pixels, image_paths), batch_size)
            features = [compute_features(torch.cat(batch)) for batch in batches]
        return torch.cat(features).half().cpu().numpy()

    return Trial(encode_images)
