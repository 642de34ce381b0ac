"""Heatmaps of a model's attention over the image, one for each token of a caption."""

import math
from pathlib import Path

import jax.numpy as jnp
import matplotlib
import numpy as np
from jaxtyping import Array, Float
from matplotlib.figure import Figure

from captioner.errors import InputError
from captioner.evaluation.decoder import Decoder
from captioner.io.files import report_write_errors
from captioner.io.images import load_image
from captioner.models.interface import CaptionModel
from captioner.models.packing import pack_captions
from captioner.runtime.compiler import jit_by_precision

PANELS_PER_ROW = 6
IMAGE_SIZE_PIXELS = 224


def get_figure_paths(
    decoder: Decoder, image_paths: list[Path], output_directory: Path
) -> list[Path]:
    """Returns the output path of each image's figure.

    Raises `InputError` if one exists already, or if the model's regions are not a square grid.
    """
    encoder, *other_encoders = (cache.encoder for cache in decoder.model.get_feature_caches())
    grid_region_count = encoder.shape[0] - 1
    is_square_grid = math.isqrt(grid_region_count) ** 2 == grid_region_count
    if other_encoders or encoder.identity.startswith("precomputed") or not is_square_grid:
        raise InputError(
            "--draw requires a single --checkpoint whose encoder maps pixels to a square grid of "
            "regions. Ensembles and precomputed features are not supported."
        )
    output_paths = [
        output_directory / f"{number}-{image_path.stem}.png"
        for number, image_path in enumerate(image_paths, 1)
    ]
    if existing_paths := [path for path in output_paths if path.exists()]:
        raise InputError(f"{existing_paths[0]} exists. Pass another output directory to --draw.")
    return output_paths


def compute_attention_maps(
    decoder: Decoder, image_path: Path, tokens: list[int]
) -> Float[np.ndarray, "tokens side side"]:
    """Returns the attention over the grid at the step that predicts each of `tokens`.

    Region 0, the global image feature, is excluded.
    """
    padded_tokens = np.zeros((1, 1, decoder.model.max_length), np.int32)
    padded_tokens[..., : len(tokens)] = tokens
    program = _compute_attention(decoder.model.precision)
    features = decoder.load_features([image_path])[:]
    attention = np.asarray(program(decoder.model, features, padded_tokens))
    grid_size = math.isqrt(attention.shape[-1] - 1)
    return attention[0, : len(tokens), 1:].reshape(-1, grid_size, grid_size)


@jit_by_precision
def _compute_attention(model: CaptionModel, features: Array, tokens: Array) -> Array:
    lengths = jnp.full((1, 1), model.max_length)
    packed = pack_captions(tokens, lengths, model.max_length, model.tokenizer.bos)
    return model.run_teacher_forcing(features, packed, 1).attention


@matplotlib.rc_context({"text.parse_math": False})
def draw_attention(decoder: Decoder, image_path: Path, caption: str, output_path: Path) -> None:
    """Saves a figure of the image, followed by an attention heatmap for each token of `caption`."""
    tokenizer = decoder.model.tokenizer
    pixels = load_image(image_path, IMAGE_SIZE_PIXELS)
    tokens = tokenizer.encode(caption)[:-1]
    attention_maps = compute_attention_maps(decoder, image_path, tokens)

    row_count = len(tokens) // PANELS_PER_ROW + 1
    figure = Figure(figsize=(2 * PANELS_PER_ROW, 2.2 * row_count), layout="constrained")
    panels = figure.subplots(row_count, PANELS_PER_ROW, squeeze=False).ravel()
    panels[0].imshow(pixels)
    for panel, token, heatmap in zip(panels[1:], tokens, attention_maps, strict=False):
        extent = panel.imshow(pixels).get_extent()
        panel.imshow(heatmap, "inferno", vmin=0, alpha=0.6, extent=extent, interpolation="bicubic")
        panel.set_title(tokenizer.format_token(token))
    for panel in panels:
        panel.axis("off")
    with report_write_errors(output_path):
        output_path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(output_path, dpi=100)
