"""Raw pixels as features: enough for the demo's synthetic scenes, with no weights to download."""

import numpy as np
from jaxtyping import Float, UInt8

from captioner.encoders.encoder import for_images

GRID_SIZE, PATCH_SIZE = 4, 12


def encode_patches(
    pixels: UInt8[np.ndarray, "batch side side 3"],
) -> Float[np.ndarray, "batch regions features"]:
    """Returns a thumbnail of the image, followed by its patches in row-major order."""
    batch_size = len(pixels)
    thumbnail = pixels.reshape(batch_size, PATCH_SIZE, GRID_SIZE, PATCH_SIZE, GRID_SIZE, 3).mean(
        axis=(2, 4)
    )
    patches = pixels.reshape(batch_size, GRID_SIZE, PATCH_SIZE, GRID_SIZE, PATCH_SIZE, 3).swapaxes(
        2, 3
    )
    regions = [thumbnail.reshape(batch_size, 1, -1), patches.reshape(batch_size, GRID_SIZE**2, -1)]
    return np.concatenate(regions, axis=1) / 255


ENCODER = for_images(
    f"patches, bicubic {GRID_SIZE * PATCH_SIZE}, thumbnail + {GRID_SIZE}x{GRID_SIZE}",
    side=GRID_SIZE * PATCH_SIZE,
    shape=(1 + GRID_SIZE**2, PATCH_SIZE * PATCH_SIZE * 3),
    load=lambda precision: encode_patches,
)
