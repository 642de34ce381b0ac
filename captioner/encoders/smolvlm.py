"""SmolVLM's image tokens (Marafioti et al., 2025): a SigLIP tower, a pixel shuffle that merges
neighboring patches, and a projection to the language model's size. An image is one square tile."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, UInt8

from captioner.config import Model
from captioner.encoders import siglip
from captioner.encoders.encoder import Encode, Encoder, for_images
from captioner.encoders.preprocessing import Preprocessing, resolve_preprocessing
from captioner.encoders.repository import Repository
from captioner.errors import InputError
from captioner.layers import Linear
from captioner.runtime import sharding
from captioner.runtime.compiler import get_transformer_encoder_options

VISION_PREFIX = "model.vision_model."
CONNECTOR_PREFIX = "model.connector.modality_projection.proj."
POSITION_EMBEDDING = "embeddings.position_embedding.weight"


def resolve_tile_size(repository: Repository, tile: int) -> int:
    """Validates `tile`, in pixels. 0 selects the model's native size."""
    vision_config = repository.config["vision_config"]
    native_size = vision_config["image_size"]
    pixels_per_token = vision_config["patch_size"] * repository.config["scale_factor"]
    if tile not in (0, native_size) and (tile % pixels_per_token or tile > native_size):
        raise InputError(
            f"The tile of {repository.name} must be a multiple of {pixels_per_token} and at most "
            f"{native_size}, not {tile}."
        )
    return tile or native_size


def get_encoder(repository: Repository, settings: Model) -> Encoder:
    tile = resolve_tile_size(repository, settings.tile)
    preprocessing = resolve_preprocessing(repository, settings.preprocessing)
    config = repository.config
    side = tile // (config["vision_config"]["patch_size"] * config["scale_factor"])
    return for_images(
        f"smolvlm@{repository.revision[:16]}, {preprocessing.cache_key} {tile}, "
        f"mean + {side}x{side}",
        side=tile,
        shape=(1 + side**2, config["text_config"]["hidden_size"]),
        load=functools.partial(_load_encoder, repository, tile, preprocessing),
        batch_size=1,  # one tile saturates a CPU
        accelerator_batch_size=32,
        resample=preprocessing.resample,
    )


def resize_position_embeddings(
    repository: Repository, table: Float[np.ndarray, "positions features"], tile: int
) -> Float[np.ndarray, "grid grid features"]:
    """Interpolates the repository's position embedding `table` to the patch grid of `tile`."""
    table_side = math.isqrt(len(table))
    stride = repository.export_metadata.get("position_stride", 1)  # undoes an export's upsampling
    grid = table.astype(np.float32).reshape(table_side, table_side, -1)[::stride, ::stride]
    side = tile // repository.config["vision_config"]["patch_size"]
    if len(grid) == side:
        return grid
    return np.asarray(jax.image.resize(grid, (side, side, grid.shape[-1]), "linear"))


class VisionTower(nnx.Module):
    def __init__(
        self,
        weight_shapes: dict[str, tuple],
        config: dict,
        preprocessing: Preprocessing,
        precision: str,
        rngs: nnx.Rngs,
    ):
        self.patch_size = config["vision_config"]["patch_size"]
        self.scale_factor, self.preprocessing = config["scale_factor"], preprocessing
        head_count = config["vision_config"]["num_attention_heads"]
        patch_count, hidden_size = weight_shapes[POSITION_EMBEDDING]
        (text_size,) = weight_shapes["connector.bias"]
        mlp_sizes = [shape[0] for name, shape in weight_shapes.items() if name.endswith("fc1.bias")]

        self.patch_embedding = Linear(3 * self.patch_size**2, hidden_size, precision, rngs)
        self.position_embedding = nnx.Embed(patch_count, hidden_size, rngs=rngs)
        self.layers = nnx.List(
            [siglip.EncoderLayer(precision, rngs, hidden_size, head_count, n) for n in mlp_sizes]
        )
        self.post_layernorm = nnx.LayerNorm(hidden_size, rngs=rngs)
        self.connector = Linear(hidden_size * self.scale_factor**2, text_size, precision, rngs)

    def __call__(
        self, pixels: UInt8[Array, "batch side side 3"]
    ) -> Float[Array, "batch regions features"]:
        """Returns the mean image token, followed by the image tokens."""
        mean, std = self.preprocessing.mean, self.preprocessing.std
        x = self.patch_embedding(siglip.extract_patches(pixels, self.patch_size, mean, std))
        x += self.position_embedding.embedding[...]
        for layer in self.layers:
            x = _apply_layer(layer, x)
        batch_size, scale = len(x), self.scale_factor
        side = math.isqrt(x.shape[1]) // scale
        x = self.post_layernorm(x).reshape(batch_size, side, scale, side, scale, -1)
        tokens = self.connector(x.swapaxes(2, 3).reshape(batch_size, side**2, -1))
        return jnp.concatenate([tokens.mean(axis=1, keepdims=True), tokens], axis=1)


@jax.jit  # traced once for all layers
def _apply_layer(layer: siglip.EncoderLayer, x: Array) -> Array:
    return layer(x)


def _load_encoder(
    repository: Repository, tile: int, preprocessing: Preprocessing, precision: str
) -> Encode:
    weights = repository.read_tensors(VISION_PREFIX)
    positions = resize_position_embeddings(repository, weights[POSITION_EMBEDDING], tile)
    weights[POSITION_EMBEDDING] = positions.reshape(-1, positions.shape[-1])
    weights["connector.weight"] = repository.read_tensors(CONNECTOR_PREFIX)["weight"]
    weights["connector.bias"] = np.zeros(len(weights["connector.weight"]), np.float32)
    shapes = {name: weight.shape for name, weight in weights.items()}
    tower = siglip.build_tower(
        lambda: VisionTower(shapes, repository.config, preprocessing, precision, nnx.Rngs(0)),
        weights,
    )
    return sharding.jit_on_local_devices(
        VisionTower.__call__, tower, get_transformer_encoder_options(precision)
    )
