"""Image signatures: short descriptions of pixels that survive resizing and re-encoding.

A signature is a 256-bit perceptual hash, which describes structure, followed by a coarse grid of
mean colours, which the hash ignores. Signatures are cached by the SHA-256 of each file.
"""

import contextlib
import hashlib
import os
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from pathlib import Path

import numpy as np
from filelock import FileLock
from PIL import Image

from captioner.io.console import track_progress
from captioner.io.feature_arrays import compute_file_digest
from captioner.io.files import get_cache_directory
from captioner.io.images import DECODE_ERRORS, decode_image

FORMAT_VERSION = 1
IMAGE_SIZE, HASH_SIZE, GRID_SIZE = 64, 16, 4
"""Side lengths of the decoded image, of the hash's block of DCT coefficients, and of the grid."""
HASH_BYTES = HASH_SIZE**2 // 8
SIGNATURE_BYTES = HASH_BYTES + 3 * GRID_SIZE**2
MIN_CONTRAST = 1.0
"""Standard deviation of luminance, of 255, below which a perceptual hash describes only noise."""

_KEY_BYTES = 32
_RECORD_BYTES = _KEY_BYTES + SIGNATURE_BYTES
_BATCH_SIZE = 256
_MAX_WORKERS = 8


def compute_signature(path: Path) -> bytes:
    """Returns the signature of the image at `path`, decoded as it is for training."""
    import imagehash  # not needed when every signature is cached

    image = decode_image(path, min_size=4 * IMAGE_SIZE)
    image = image.resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BICUBIC)
    if np.asarray(image.convert("L")).std() < MIN_CONTRAST:
        return make_exact_signature(hashlib.sha256(image.tobytes()).digest())
    perceptual_hash = np.packbits(imagehash.phash(image, HASH_SIZE).hash)
    colour_grid = image.convert("YCbCr").reduce(IMAGE_SIZE // GRID_SIZE)
    return perceptual_hash.tobytes() + colour_grid.tobytes()


def make_exact_signature(digest: bytes) -> bytes:
    """Returns a signature that matches only that of an equal SHA-256 `digest`."""
    return digest.ljust(SIGNATURE_BYTES, b"\0")


def read_file_keys(paths: Iterable[Path]) -> dict[Path, bytes]:
    """Returns the SHA-256 of each readable file. Validation reports the other files."""
    file_keys = {}
    for path in track_progress(paths, "Reading images", "image"):
        with contextlib.suppress(OSError, ValueError):
            file_keys[path] = compute_file_digest(path)
    return file_keys


def load_signatures(file_keys: Mapping[Path, bytes]) -> dict[Path, bytes]:
    """Returns each file's signature, and decodes only those whose key is not in the cache.

    A file that is not a readable image gets an exact signature, which is not cached.
    """
    cache_path = get_cache_directory() / f"signatures-v{FORMAT_VERSION}" / "records"
    signatures = _read_cache(cache_path)
    missing = {key: path for path, key in file_keys.items() if key not in signatures}
    with (
        track_progress(None, "Hashing images", "image", total=len(missing)) as progress_bar,
        ThreadPoolExecutor(min(_MAX_WORKERS, os.cpu_count() or 1)) as pool,
    ):
        for keys in batched(missing, _BATCH_SIZE):
            results = zip(
                keys, pool.map(_try_compute_signature, map(missing.get, keys)), strict=True
            )
            computed = {key: signature for key, signature in results if signature}
            _append_to_cache(cache_path, computed)
            signatures |= computed
            progress_bar.update(len(keys))
    return {
        path: signatures.get(key) or make_exact_signature(key) for path, key in file_keys.items()
    }


def _try_compute_signature(path: Path) -> bytes | None:
    try:
        return compute_signature(path)
    except DECODE_ERRORS:
        return None  # the encoder's validation reports the file


def _read_cache(cache_path: Path) -> dict[bytes, bytes]:
    """Returns the signature of each file key, without any incomplete last record."""
    content = cache_path.read_bytes() if cache_path.exists() else b""
    offsets = range(0, len(content) - _RECORD_BYTES + 1, _RECORD_BYTES)
    records = (content[offset : offset + _RECORD_BYTES] for offset in offsets)
    return {record[:_KEY_BYTES]: record[_KEY_BYTES:] for record in records}


def _append_to_cache(cache_path: Path, signatures: Mapping[bytes, bytes]) -> None:
    """Appends records. If the cache is read-only or full, a later run computes them again."""
    with contextlib.suppress(OSError):
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(cache_path.with_name("lock")), cache_path.open("ab") as file:
            file.truncate(file.tell() // _RECORD_BYTES * _RECORD_BYTES)  # after a killed write
            file.write(b"".join(key + signature for key, signature in signatures.items()))
