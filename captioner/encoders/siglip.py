"""SigLIP's vision tower (Zhai et al., 2023), with Google's pretrained weights."""

from collections.abc import Callable, Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, UInt8

from captioner.encoders import hub
from captioner.encoders.encoder import Encode, for_images
from captioner.layers import Attention, FeedForward, Linear, prepare_for_inference
from captioner.runtime import sharding
from captioner.runtime.compiler import get_transformer_encoder_options

REPOSITORY = "google/siglip-base-patch16-224"
REVISION = "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed"
LAYER_COUNT, HIDDEN_SIZE, HEAD_COUNT = 12, 768, 12
PATCH_SIZE, GRID_SIZE = 16, 14


class EncoderLayer(nnx.Module):
    def __init__(
        self,
        precision: str,
        rngs: nnx.Rngs,
        hidden_size: int = HIDDEN_SIZE,
        head_count: int = HEAD_COUNT,
        mlp_size: int = 4 * HIDDEN_SIZE,
    ):
        self.layer_norm1 = nnx.LayerNorm(hidden_size, rngs=rngs)
        self.self_attn = Attention(hidden_size, head_count, precision, rngs)
        self.layer_norm2 = nnx.LayerNorm(hidden_size, rngs=rngs)
        self.mlp = FeedForward(hidden_size, mlp_size, precision, rngs)

    def __call__(self, x: Float[Array, "batch length features"], query_start: int = 0) -> Array:
        """Returns the output at the positions from `query_start` on."""
        normed = self.layer_norm1(x)
        x = x[:, query_start:] + self.self_attn(
            normed[:, query_start:], *self.self_attn.project_keys_and_values(normed)
        )
        return x + self.mlp(self.layer_norm2(x))


class AttentionPoolingHead(nnx.Module):
    """Pools the patches by attention with one learned query."""

    def __init__(self, precision: str, rngs: nnx.Rngs):
        self.probe = nnx.Param(jnp.zeros((1, 1, HIDDEN_SIZE)))
        self.attention = Attention(HIDDEN_SIZE, HEAD_COUNT, precision, rngs)
        self.layernorm = nnx.LayerNorm(HIDDEN_SIZE, rngs=rngs)
        self.mlp = FeedForward(HIDDEN_SIZE, 4 * HIDDEN_SIZE, precision, rngs)

    def __call__(self, patches: Array) -> Float[Array, "batch 1 features"]:
        probe = self.probe[...].repeat(len(patches), axis=0)
        x = self.attention(probe, *self.attention.project_keys_and_values(patches))
        return x + self.mlp(self.layernorm(x))


class SiglipVisionTower(nnx.Module):
    """Attributes are named as in the published weights, where the shared layers allow."""

    def __init__(self, precision: str, rngs: nnx.Rngs):
        self.patch_embedding = Linear(3 * PATCH_SIZE**2, HIDDEN_SIZE, precision, rngs)
        self.position_embedding = nnx.Embed(GRID_SIZE**2, HIDDEN_SIZE, rngs=rngs)
        self.layers = nnx.List([EncoderLayer(precision, rngs) for _ in range(LAYER_COUNT)])
        self.post_layernorm = nnx.LayerNorm(HIDDEN_SIZE, rngs=rngs)
        self.head = AttentionPoolingHead(precision, rngs)

    def __call__(self, pixels: UInt8[Array, "batch side side 3"]) -> tuple[Array, Array]:
        """Returns the pooled vector and the 14 x 14 patches."""
        x = self.patch_embedding(extract_patches(pixels, PATCH_SIZE))
        x += self.position_embedding.embedding[...]
        for layer in self.layers:
            x = layer(x)
        patches = self.post_layernorm(x)
        return self.head(patches), patches


def extract_patches(
    pixels: UInt8[Array, "batch side side 3"],
    patch_size: int,
    mean: Sequence[float] = (0.5, 0.5, 0.5),
    std: Sequence[float] = (0.5, 0.5, 0.5),
) -> Float[Array, "batch patches features"]:
    """Returns flattened patches of `(pixels / 255 - mean) / std`. Partial patches are dropped."""
    grid_size = pixels.shape[1] // patch_size
    cropped = pixels[:, : grid_size * patch_size, : grid_size * patch_size]
    x = cropped / np.multiply(255, std) - np.divide(mean, std)
    x = x.reshape(-1, grid_size, patch_size, grid_size, patch_size, 3)
    return x.transpose(0, 1, 3, 5, 2, 4).reshape(len(pixels), grid_size**2, -1)


_PUBLISHED_NAMES = {
    "patch_embedding": "embeddings.patch_embedding",
    "position_embedding": "embeddings.position_embedding",
    "token_embedding": "embeddings.token_embedding",
    "layers": "encoder.layers",
    "query": "q_proj",
    "key": "k_proj",
    "value": "v_proj",
    "output": "out_proj",
    "expand": "fc1",
    "contract": "fc2",
    "kernel": "weight",
    "scale": "weight",
    "embedding": "weight",
}


def load_vision_tower(precision: str) -> SiglipVisionTower:
    weights = hub.download_tensors(REPOSITORY, REVISION, "vision_model.")
    for kind in ("weight", "bias"):  # the published head fuses its Q, K and V projections
        projections = np.split(weights[f"head.attention.in_proj_{kind}"], 3)
        for letter, projection in zip("qkv", projections, strict=True):
            weights[f"head.attention.{letter}_proj.{kind}"] = projection
    return build_tower(lambda: SiglipVisionTower(precision, nnx.Rngs(0)), weights)


def build_tower[Tower: nnx.Module](
    constructor: Callable[[], Tower], weights: Mapping[str, np.ndarray]
) -> Tower:
    """Builds a vision or text tower from published `weights`, prepared for inference."""

    def get_tensor(path: tuple) -> np.ndarray:
        value = weights[".".join(_PUBLISHED_NAMES.get(part, str(part)) for part in path)]
        is_kernel = path[-1] == "kernel"  # PyTorch stores a kernel's output axis first
        return value.reshape(len(value), -1).T if is_kernel else value

    model = hub.build_with_weights(constructor, get_tensor)
    prepare_for_inference(model)
    return model


def _load_encoder(precision: str) -> Encode:
    graph, weights = nnx.split(load_vision_tower(precision))

    def encode(weights: nnx.State, pixels: Array) -> Float[Array, "batch regions features"]:
        pooled, patches = nnx.merge(graph, weights)(pixels)
        windows = patches.reshape(-1, GRID_SIZE // 2, 2, GRID_SIZE // 2, 2, HIDDEN_SIZE)
        grid = windows.mean(axis=(2, 4))
        return jnp.concatenate([pooled, grid.reshape(len(pixels), -1, HIDDEN_SIZE)], axis=1)

    return sharding.jit_on_local_devices(
        encode, weights, get_transformer_encoder_options(precision)
    )


ENCODER = for_images(
    f"{REPOSITORY}@{REVISION[:7]}, bicubic {GRID_SIZE * PATCH_SIZE}, pooled + 7x7",
    side=GRID_SIZE * PATCH_SIZE,
    shape=(1 + (GRID_SIZE // 2) ** 2, HIDDEN_SIZE),
    load=_load_encoder,
    accelerator_batch_size=128,
)
