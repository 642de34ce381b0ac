"""Conversion of high-bit-depth images, as from microscopes and satellites, to 8 bits."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageFile

if TYPE_CHECKING:  # jaxtyping is slow to import, and scoring imports this module
    from jaxtyping import Shaped, UInt8

_SAMPLE_FORMAT_TAG = 339  # of TIFF
_UNSIGNED, _SIGNED = (1,), (2,)
_NON_NATIVE_ORDER = "B" if sys.byteorder == "little" else "L"
_LOW_BYTE_RAW_MODES = {
    f"{channels};16{order}": f"{channels};16{swapped_order}"
    for channels in ("RGB", "RGBA", "RGBX")
    for order, swapped_order in (("B", "L"), ("L", "B"), ("N", _NON_NATIVE_ORDER))
}
"""Pillow keeps the high byte of a 16-bit color sample. With the byte order swapped, it keeps the
low byte."""


def is_high_depth_gray(image: Image.Image) -> bool:
    """Returns whether `image` has one channel whose samples are not unsigned bytes."""
    return image.mode[0] in "IF" or (image.mode == "L" and _get_sample_format(image) == _SIGNED)


def is_high_depth_color(image: ImageFile.ImageFile) -> bool:
    """Returns whether `image`, which must not be loaded yet, has 16-bit color samples."""
    raw_modes = {_get_raw_mode(tile.args) for tile in image.tile}
    return bool(raw_modes) and raw_modes <= _LOW_BYTE_RAW_MODES.keys()


def select_low_bytes(image: ImageFile.ImageFile) -> None:
    """Makes a 16-bit color `image` that is not loaded yet decode each sample's low byte."""
    tiles = []
    for tile in image.tile:
        raw_mode = _LOW_BYTE_RAW_MODES[_get_raw_mode(tile.args)]
        arguments = (raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode
        tiles.append(tile._replace(args=arguments))
    image.tile = tiles


def rescale_gray(image: Image.Image) -> Image.Image:
    """Returns an 8-bit copy of a high-bit-depth grayscale `image`."""
    # Pillow has no mode for a TIFF's int8 or uint32 samples, and reads them with the wrong sign.
    true_dtypes = {("L", _SIGNED): np.int8, ("I", _UNSIGNED): np.uint32}
    samples = np.asarray(image)
    dtype = true_dtypes.get((image.mode, _get_sample_format(image)), samples.dtype)
    return Image.fromarray(_rescale_samples(samples.view(dtype)))


def rescale_color(high_bytes: Image.Image, low_bytes: Image.Image) -> Image.Image:
    """Returns an 8-bit copy of a 16-bit color image. All color channels share one range."""
    pixels = np.array(high_bytes)
    samples = pixels[..., :3].astype(np.uint16) << 8 | np.asarray(low_bytes)[..., :3]
    pixels[..., :3] = _rescale_samples(samples)
    return Image.fromarray(pixels)


def _get_raw_mode(decoder_arguments: object) -> str:
    is_tuple = isinstance(decoder_arguments, tuple) and decoder_arguments
    return str(decoder_arguments[0] if is_tuple else decoder_arguments)


def _get_sample_format(image: Image.Image) -> tuple[int, ...]:
    return getattr(image, "tag_v2", {_SAMPLE_FORMAT_TAG: ()}).get(_SAMPLE_FORMAT_TAG, _UNSIGNED)


def _rescale_samples(samples: Shaped[np.ndarray, "*shape"]) -> UInt8[np.ndarray, "*shape"]:
    black_level, white_level = _infer_range(samples[np.isfinite(samples)])
    scaled = (samples.astype(np.float32) - black_level) * (256 / (white_level - black_level))
    return np.nan_to_num(scaled).clip(0, 255).astype(np.uint8)


def _infer_range(samples: Shaped[np.ndarray, " samples"]) -> tuple[float, float]:
    """Returns the black and white levels.

    Files do not record how many bits are significant, so this is the smallest standard range that
    contains `samples` or, if no standard range fits, their minimum and maximum.
    """
    if not samples.any():
        return 0, 1
    minimum, maximum = float(samples.min()), float(samples.max())
    magnitude, is_float = max(-minimum, maximum), samples.dtype.kind == "f"
    is_signed = minimum < -0.05 * maximum  # resampling can undershoot zero slightly
    if is_float and 1 / 16 < magnitude < 1.05:
        return -1 if is_signed else 0, 1
    if is_signed:
        half_range = 2 ** int(max(-minimum - 1, maximum, 0)).bit_length()
        is_standard = half_range in (2**7, 2**11, 2**15, 2**31) or minimum == maximum
        return (-half_range, half_range) if is_standard else (minimum, maximum)
    if is_float and maximum < 32:
        return 0, maximum
    if maximum < 2**16 and not (samples.astype(np.int32) % 257).any():  # 8 bits widened to 16
        return 0, 2**16
    bit_count = int(maximum).bit_length()
    if bit_count <= 16:
        bit_count = max(8, bit_count + bit_count % 2)
    return 0, 2**bit_count
