"""Measures duplicate detection on directories of images: matches, recall and time.

python -m benchmarks.duplicates DIRECTORY...
"""

import random
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from captioner.data.duplicates import group_duplicates, is_match, stack_signatures
from captioner.data.signatures import compute_signature
from captioner.io.images import decode_image, find_images

SAMPLE_SIZE = 300
COPY_SETTINGS = {
    "JPEG 90": (1, "jpg", 90),
    "JPEG 50": (1, "jpg", 50),
    "WebP 75": (1, "webp", 75),
    "half size, lossless": (0.5, "bmp", 100),
    "half size, JPEG 75": (0.5, "jpg", 75),
    "triple size, JPEG 75": (3, "jpg", 75),
}
"""The scale, file suffix and quality of each kind of copy."""


def measure_recall(signatures: dict[Path, bytes], scale: float, suffix: str, quality: int) -> float:
    """Returns the percentage of sampled images that match a copy with these settings."""
    paths = random.Random(1).sample(list(signatures), min(SAMPLE_SIZE, len(signatures)))
    copies = []
    with tempfile.TemporaryDirectory() as directory:
        copy_path = Path(directory, f"copy.{suffix}")
        for path in paths:
            image = decode_image(path)
            size = round(image.width * scale), round(image.height * scale)
            image.resize(size, Image.Resampling.BICUBIC).save(copy_path, quality=quality)
            copies.append(compute_signature(copy_path))
    originals = stack_signatures(signatures[path] for path in paths)
    return 100 * float(np.mean(is_match(originals, stack_signatures(copies))))


def print_measurements(directory: Path) -> None:
    start = time.process_time()
    signatures = {path: compute_signature(path) for path in find_images(directory)}
    hashing_seconds = time.process_time() - start
    groups = group_duplicates(signatures)
    search_seconds = time.process_time() - start - hashing_seconds
    print(f"{directory}: {len(signatures):,} images, {len(groups)} groups of duplicates")
    print(f"  CPU seconds: {hashing_seconds:.1f} to hash, {search_seconds:.2f} to search")
    for group in groups:
        print("  duplicates:", *(path.name for path in group))
    for name, settings in COPY_SETTINGS.items():
        print(f"  recall, {name}: {measure_recall(signatures, *settings):.1f}%")


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        print_measurements(Path(argument))
