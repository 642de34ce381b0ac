"""An encoder plugin: a color histogram for each cell of a grid.

captioner train --config.data.encoder=examples/encoder.py:encoder --config.data.grid=6
captioner eval caption --checkpoint=runs/demo --code=examples/encoder.py photo.jpg
"""

import numpy as np

from captioner.encoders import Encoder, for_images

CELL, LEVELS = 16, 4  # pixels per cell side, and quantization levels per color channel


def encoder(*, grid: int = 4) -> Encoder:
    def encode(pixels: np.ndarray) -> np.ndarray:
        """From `[batch, side, side, 3]` bytes to `[batch, regions, features]`."""
        colours = (pixels // (256 // LEVELS)) @ LEVELS ** np.arange(3)
        counts = np.eye(LEVELS**3)[colours].reshape(len(pixels), grid, CELL, grid, CELL, -1)
        cells = counts.mean(axis=(2, 4)).reshape(len(pixels), grid**2, -1)
        # Region 0 is the global image feature.
        return np.concatenate([cells.mean(axis=1, keepdims=True), cells], axis=1)

    shape = (1 + grid**2, LEVELS**3)
    return for_images("colour histograms", grid * CELL, shape, load=lambda precision: encode)
