"""ResNet-50 (He et al., 2016), with Microsoft's ImageNet weights. It always runs in float32."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, UInt8

from captioner.encoders import hub
from captioner.encoders.encoder import Encode, for_images
from captioner.runtime import sharding
from captioner.runtime.compiler import get_compiler_options

REPOSITORY = "microsoft/resnet-50"
REVISION = "34c2154c194f829b11125337b98c8f5f9965ff19"
STAGE_DEPTHS = (3, 4, 6, 3)
IMAGENET_MEAN, IMAGENET_STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
_PUBLISHED_NAMES = {
    "kernel": "weight",
    "scale": "weight",
    "mean": "running_mean",
    "var": "running_var",
}


class ConvBatchNorm(nnx.Module):
    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int, stride: int, rngs: nnx.Rngs
    ):
        self.convolution = nnx.Conv(
            in_channels,
            out_channels,
            (kernel_size, kernel_size),
            stride,
            padding=kernel_size // 2,
            use_bias=False,
            precision="highest",
            rngs=rngs,
        )
        self.normalization = nnx.BatchNorm(out_channels, use_running_average=True, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        return self.normalization(self.convolution(x))


class Bottleneck(nnx.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int, rngs: nnx.Rngs):
        hidden = out_channels // 4
        shapes = [
            (in_channels, hidden, 1, 1),
            (hidden, hidden, 3, stride),
            (hidden, out_channels, 1, 1),
        ]
        self.layer = nnx.List([ConvBatchNorm(*shape, rngs) for shape in shapes])
        is_identity = in_channels == out_channels
        projection_shape = in_channels, out_channels, 1, stride
        self.shortcut = None if is_identity else ConvBatchNorm(*projection_shape, rngs)

    def __call__(self, x: Array) -> Array:
        y = self.layer[2](jax.nn.relu(self.layer[1](jax.nn.relu(self.layer[0](x)))))
        return jax.nn.relu(y + (self.shortcut(x) if self.shortcut else x))


class ResNet(nnx.Module):
    def __init__(self, rngs: nnx.Rngs):
        self.embedder = ConvBatchNorm(3, 64, 7, 2, rngs)
        self.stages = nnx.List()
        for stage, depth in enumerate(STAGE_DEPTHS):
            channels = 256 << stage
            in_channels, stride = (channels // 2, 2) if stage else (64, 1)
            blocks = [Bottleneck(in_channels, channels, stride, rngs)]
            blocks += [Bottleneck(channels, channels, 1, rngs) for _ in range(depth - 1)]
            self.stages.append(nnx.List(blocks))

    def __call__(
        self, pixels: UInt8[Array, "batch side side 3"]
    ) -> Float[Array, "batch regions features"]:
        """Returns the mean of the final 7 x 7 feature map, followed by that map."""
        x = jax.nn.relu(self.embedder((pixels / 255 - IMAGENET_MEAN) / IMAGENET_STD))
        x = nnx.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for block in (block for stage in self.stages for block in stage):
            x = block(x)
        grid = jax.lax.collapse(x, 1, 3)
        return jnp.concatenate([grid.mean(axis=1, keepdims=True), grid], axis=1)


def _load_encoder(precision: str) -> Encode:
    weights = hub.download_tensors(REPOSITORY, REVISION, "resnet.")

    def get_tensor(path: tuple) -> np.ndarray:
        published_path = (
            ("embedder", *path)
            if path[0] == "embedder"
            else ("encoder", *path[:2], "layers", *path[2:])
        )
        value = weights[".".join(_PUBLISHED_NAMES.get(part, str(part)) for part in published_path)]
        return value.transpose(2, 3, 1, 0) if path[-1] == "kernel" else value

    graph, state = nnx.split(hub.build_with_weights(lambda: ResNet(nnx.Rngs(0)), get_tensor))
    return sharding.jit_on_local_devices(
        lambda state, pixels: nnx.merge(graph, state)(pixels),
        state,
        get_compiler_options("float32"),
    )


ENCODER = for_images(
    f"{REPOSITORY}@{REVISION[:7]}, bicubic 224, mean + 7x7",
    224,
    (50, 2048),
    _load_encoder,
    accelerator_batch_size=128,
)
