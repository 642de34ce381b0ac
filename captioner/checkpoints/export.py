"""Exports a fine-tuned captioner as a directory that `transformers` loads."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float
from safetensors.numpy import save_file

from captioner.checkpoints.checkpoint import Checkpoint
from captioner.encoders import smolvlm
from captioner.encoders.preprocessing import (
    PREPROCESSOR_CONFIG_FILE,
    PROCESSOR_CONFIG_FILE,
    resolve_preprocessing,
)
from captioner.encoders.repository import (
    CONFIG_FILE,
    EXPORT_FORMAT_VERSION,
    EXPORT_METADATA_KEY,
    WEIGHTS_FILE,
    Repository,
)
from captioner.errors import InputError
from captioner.io.files import report_write_errors, write_json
from captioner.models.caption_lengths import get_length_schedule
from captioner.models.pretrained import llama
from captioner.models.pretrained.model import TEXT_PREFIX, PretrainedModel
from captioner.models.pretrained.tokenizer import GENERATION_CONFIG_FILE
from captioner.storage.training_digest import EXPORT_FILE_NAME

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
_CHAT_TEMPLATE_FILES = ("chat_template.json", "chat_template.jinja")


def export_checkpoint(checkpoint: Checkpoint, output_directory: Path) -> None:
    """Writes `output_directory` atomically. `checkpoint` must be of a pretrained model."""
    if output_directory.exists():
        raise InputError(f"{output_directory} exists. Choose a new directory for the export.")
    model = checkpoint.model
    assert isinstance(model, PretrainedModel)
    repository = Repository.open(model.settings.base, model.settings.revision)
    tile = smolvlm.resolve_tile_size(repository, model.settings.tile)
    json_files = {
        CONFIG_FILE: _build_model_config(model, repository, tile, checkpoint.history is not None),
        GENERATION_CONFIG_FILE: _build_generation_config(model, repository),
        **_build_processor_configs(model, repository, tile),
    }
    copied_files = list(filter(repository.has_file, _TOKENIZER_FILES))
    copied_files += list(filter(repository.has_file, _CHAT_TEMPLATE_FILES))[:1]

    with report_write_errors(output_directory):
        output_directory.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=output_directory.parent) as temporary_directory:
            staging_directory = Path(temporary_directory, "export")
            staging_directory.mkdir()
            tensors = _build_tensors(model, repository, tile)
            save_file(tensors, staging_directory / WEIGHTS_FILE, {"format": "pt"})
            for file_name, content in json_files.items():
                write_json(staging_directory / file_name, content)
            for file_name in copied_files:
                shutil.copyfile(repository.fetch_file(file_name), staging_directory / file_name)
            if checkpoint.history:
                checkpoint.history.write(staging_directory / EXPORT_FILE_NAME)
            staging_directory.rename(output_directory)


def choose_position_stride(grid_side: int) -> int:
    """Returns the factor by which the exported position table is upsampled.

    `transformers` finds the position id of patch `i` by bucketing the float `i / grid_side`. That
    value lies on a bucket boundary, so unless `grid_side` is a power of two, rounding can select
    the previous bucket. With twice as many buckets, both candidates can hold the same embedding.
    """
    return 1 if grid_side.bit_count() == 1 else 2


def upsample_position_embeddings(
    grid: Float[np.ndarray, "side side features"], stride: int
) -> Float[np.ndarray, "positions features"]:
    """Returns a table whose buckets on both sides of boundary `i * stride` hold patch `i`."""
    buckets = np.arange(stride * len(grid))
    nearest_patch = np.minimum((buckets + stride // 2) // stride, len(grid) - 1)
    return grid[np.ix_(nearest_patch, nearest_patch)].reshape(-1, grid.shape[-1])


def _build_tensors(
    model: PretrainedModel, repository: Repository, tile: int
) -> dict[str, np.ndarray]:
    """Adapters are merged in float32, since bfloat16 would round away much of their update."""
    tensors = repository.read_tensors()
    for name, weight in llama.merge_adapters(model.base_weights | model.weights).items():
        tensors[name if name == llama.LM_HEAD_WEIGHT else TEXT_PREFIX + name] = np.asarray(weight)
    table_name = smolvlm.VISION_PREFIX + smolvlm.POSITION_EMBEDDING
    grid = smolvlm.resize_position_embeddings(repository, tensors[table_name], tile)
    tensors[table_name] = upsample_position_embeddings(grid, choose_position_stride(len(grid)))
    return {name: np.ascontiguousarray(tensor, np.float32) for name, tensor in tensors.items()}


def _build_model_config(
    model: PretrainedModel, repository: Repository, tile: int, has_history: bool
) -> dict[str, Any]:
    config = repository.read_json(CONFIG_FILE)
    for section in (config, config["text_config"], config["vision_config"]):
        section |= {key: "float32" for key in ("dtype", "torch_dtype") if key in section}
    patch_size = repository.config["vision_config"]["patch_size"]
    grid_side = tile // patch_size
    stride = choose_position_stride(grid_side)
    config["vision_config"]["image_size"] = stride * grid_side * patch_size
    config[EXPORT_METADATA_KEY] = {
        "format_version": EXPORT_FORMAT_VERSION,
        "prompt": model.settings.prompt,
        "max_length": model.max_length,
        "is_length_fixed": model.is_length_fixed,
        "tile": tile,
        "position_stride": stride,
        "has_history": has_history,
    }
    return config


def _build_generation_config(model: PretrainedModel, repository: Repository) -> dict[str, Any]:
    tokenizer = model.tokenizer
    return repository.read_json(GENERATION_CONFIG_FILE, optional=True) | {
        "eos_token_id": [tokenizer.eos, *tokenizer.extra_eos_tokens],
        "suppress_tokens": sorted({*tokenizer.barred} - {*tokenizer.extra_eos_tokens}),
        "max_new_tokens": get_length_schedule(model)[-1],
        "_from_model_config": False,
    }


def _build_processor_configs(
    model: PretrainedModel, repository: Repository, tile: int
) -> dict[str, dict[str, Any]]:
    """Makes `transformers` preprocess an image as in training: resized to one square tile."""
    preprocessing = resolve_preprocessing(repository, model.settings.preprocessing)
    overrides = preprocessing.to_processor_config() | {
        "do_resize": False,
        "do_image_splitting": False,
        "size": {"longest_edge": tile},
        "max_image_size": {"longest_edge": tile},
    }
    preprocessor_config = repository.read_json(PREPROCESSOR_CONFIG_FILE, optional=True) | overrides
    processor_config = repository.read_json(PROCESSOR_CONFIG_FILE, optional=True)
    processor_config["image_seq_len"] = model.encoder.shape[0] - 1
    if processor_config.get("image_processor"):  # nested since transformers 5
        processor_config["image_processor"] |= overrides
    return {PREPROCESSOR_CONFIG_FILE: preprocessor_config, PROCESSOR_CONFIG_FILE: processor_config}
