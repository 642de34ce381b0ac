"""The image loader that validation, training and captioning share."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import struct
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin

from captioner.errors import InputError, format_item_list, format_missing_extra
from captioner.io import bit_depth
from captioner.io.console import log_info
from captioner.io.files import walk_files

if TYPE_CHECKING:  # jaxtyping is slow to import, and scoring imports this module
    from jaxtyping import UInt8

_HEIF_SUFFIXES = (".heic", ".heif", ".hif")
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif"),
    *(".jp2", ".j2k", ".pbm", ".pgm", ".ppm", ".pnm", ".pfm", ".tga", ".pcx", ".qoi"),
    *_HEIF_SUFFIXES,
)
_UNSUPPORTED_SUFFIXES = (
    *(".jxl", ".svg", ".psd", ".ico", ".exr", ".hdr", ".dcm", ".fits", ".raw", ".dng", ".cr2"),
    *(".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2", ".pef", ".srw"),
)
"""Image formats that Pillow may not decode. `find_images` lists them so that they are reported."""
MAX_PIXELS = 250_000_000
"""Phone cameras produce up to 200 million."""
DECODE_ERRORS = (
    *(OSError, EOFError, RuntimeError, SyntaxError, TypeError, ValueError, struct.error),
    Image.DecompressionBombError,
)
"""The exceptions that Pillow raises for a file that it cannot decode."""

_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Pillow warns above its pixel limit, and raises an error above twice that limit.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2
warnings.simplefilter("ignore", Image.DecompressionBombWarning)
# The default of 1 MiB per metadata chunk rejects printers' ICC profiles and large XMP packets.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # ty: ignore[invalid-assignment]


def load_image(
    path: Path, size: int, resample: int = Image.Resampling.BICUBIC
) -> UInt8[np.ndarray, "side side 3"]:
    """Returns the pixels of `decode_image(path)`, resized to `size` x `size` without cropping."""
    return np.asarray(decode_image(path).resize((size, size), resample))


def decode_image(path: Path, min_size: int | None = None) -> Image.Image:
    """Returns an upright 8-bit RGB image. Raises one of `DECODE_ERRORS` for an unreadable file.

    With `min_size`, a JPEG is decoded at the smallest scale that keeps both sides that long.
    """
    _register_heif_opener()
    with Image.open(path) as source:
        if min_size:
            source.draft(None, (min_size, min_size))
        has_16_bit_color = bit_depth.is_high_depth_color(source)
        source.load()
        transpose = _get_exif_transpose(source)
    image: Image.Image = source
    if has_16_bit_color:
        with Image.open(path) as low_bytes:
            bit_depth.select_low_bytes(low_bytes)
            image = bit_depth.rescale_color(source, low_bytes)
    image = convert_to_rgb(image)
    return image if transpose is None else image.transpose(transpose)


def apply_exif_orientation(image: Image.Image) -> Image.Image:
    """Returns an upright version of an image that is already open."""
    image.load()  # Pillow rotates a TIFF while loading it
    transpose = _get_exif_transpose(image)
    return image if transpose is None else image.transpose(transpose)


def convert_to_rgb(image: Image.Image) -> Image.Image:
    """Returns `image` as 8-bit RGB, with transparent pixels composited on white."""
    if bit_depth.is_high_depth_gray(image):  # `convert` would clip its samples, not rescale them
        image = bit_depth.rescale_gray(image)
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")  # `convert` always copies


def diagnose_image(path: Path) -> str | None:
    """Returns the reason why `load_image` fails on `path`, or None if it succeeds."""
    try:
        decode_image(path, min_size=1)  # a JPEG is still decoded to its last byte
    except Image.UnidentifiedImageError:
        suffix = path.suffix.lower()
        if suffix in _HEIF_SUFFIXES and not _register_heif_opener():
            return f"decoding {suffix} {format_missing_extra('heic')}"
        if suffix in _UNSUPPORTED_SUFFIXES:
            return f"unsupported image format {suffix}: convert it to PNG"
        return "not an image"
    except Image.DecompressionBombError:
        return f"the pixel count exceeds the limit of {MAX_PIXELS:,}"
    except DECODE_ERRORS as error:
        return getattr(error, "strerror", None) or str(error)
    return None


def find_images(path: Path) -> list[Path]:
    """Returns `[path]` for a file, or a directory's files that have an image suffix or header."""
    if not path.is_dir():
        return [path]
    image_paths, hidden_paths = [], []
    for file in sorted(walk_files(path)):
        if file.name.startswith("."):
            if _has_image_header(file):
                hidden_paths.append(file)
        elif file.suffix.lower() in IMAGE_SUFFIXES + _UNSUPPORTED_SUFFIXES or _has_image_header(
            file
        ):
            image_paths.append(file)
    if hidden_paths:
        log_info(
            f"Hidden images skipped: {len(hidden_paths):,}.{format_item_list(hidden_paths, 3)}"
        )
    if not image_paths:
        raise InputError(f"Directory {path} holds no images.")
    return image_paths


def has_high_bit_depth(path: Path) -> bool:
    """Returns whether `decode_image` rescales the file's samples. Reads only the header."""
    try:
        with Image.open(path, formats=["PNG", "TIFF", "PPM", "JPEG2000", "FITS"]) as image:
            return bit_depth.is_high_depth_gray(image) or bit_depth.is_high_depth_color(image)
    except DECODE_ERRORS:
        return False


def _get_exif_transpose(image: Image.Image) -> Image.Transpose | None:
    """Returns the operation that makes `image` upright, if its EXIF orientation requires one.

    `ImageOps.exif_transpose` also serializes every other tag, and fails on one of the wrong type.
    """
    with contextlib.suppress(*DECODE_ERRORS):  # corrupt metadata leaves the pixels usable
        return _TRANSPOSE_BY_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _has_image_header(path: Path) -> bool:
    if not path.is_file():  # opening a named pipe would block
        return False
    formats = ["JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP"]
    if _register_heif_opener():
        formats.append("HEIF")
    try:
        with Image.open(path, formats=formats):
            return True
    except Image.DecompressionBombError:
        return True
    except DECODE_ERRORS:
        return False


@functools.cache
def _register_heif_opener() -> bool:
    """Registers the HEIF decoder with Pillow. Returns False if the `heic` extra is missing."""
    if importlib.util.find_spec("pillow_heif") is None:
        return False
    importlib.import_module("pillow_heif").register_heif_opener()
    return True
