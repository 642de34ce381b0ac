"""Times `train.py --config=small` on 10,000 synthetic images whose features are already cached.

python -m benchmarks.whole_run --out=whole_run.json

The compilation cache starts empty. The JSON has the time at which each line was printed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import synthetic
from benchmarks.harness import make_process_executor
from benchmarks.workload import FEATURE_SIZE, REGION_COUNT
from captioner.io.files import write_json

REPOSITORY_ROOT = Path(__file__).parents[1]
IMAGE_COUNT, VOCAB_SIZE = 10_000, 3000
SPLIT_CYCLE = ("train",) * 6 + ("val", "test")
"""The proportions of coco10k's Karpathy split."""


def write_dataset(directory: Path, image_count: int) -> dict[str, object]:
    """Writes captions, and features that encode the words of each image's first caption, so that
    the task is learnable. Returns the settings that read them."""
    rng, words, images = np.random.default_rng(0), synthetic.make_vocabulary(VOCAB_SIZE), []
    embeddings = rng.standard_normal((VOCAB_SIZE, FEATURE_SIZE), np.float32).astype(np.float16)
    for index, captions in enumerate(synthetic.generate_captions(image_count, VOCAB_SIZE)):
        padding = rng.integers(VOCAB_SIZE, size=REGION_COUNT)
        tokens = np.concatenate([captions[0], padding])[: REGION_COUNT - 1]
        np.save(directory / f"{index}.npy", embeddings[tokens])
        texts = [" ".join(words[token] for token in caption[:-1]) for caption in captions]
        split = SPLIT_CYCLE[index % len(SPLIT_CYCLE)]
        sentences = [{"raw": text} for text in texts]
        images.append({"filename": f"{index}.npy", "split": split, "sentences": sentences})
    (directory / "dataset.json").write_text(json.dumps({"images": images}))
    return {
        "data.annotations": str(directory / "dataset.json"),
        "data.encoder": "precomputed",
        "data.regions": REGION_COUNT - 1,
        "data.features": FEATURE_SIZE,
    }


def fill_feature_cache(directory: Path) -> None:
    with make_process_executor() as executor:  # so that JAX releases the device
        executor.submit(_encode_arrays, directory).result()


def _encode_arrays(directory: Path) -> None:
    from captioner.encoders import precomputed
    from captioner.encoders.cache import FeatureCache
    from captioner.runtime import precision

    encoder = precomputed.encoder(REGION_COUNT - 1, FEATURE_SIZE)
    FeatureCache(encoder, precision.resolve_precision("auto")).load_features(
        sorted(directory.glob("*.npy"))
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.whole_run", description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="Output JSON file.")
    parser.add_argument("--quick", action="store_true", help="Smoke test with 16 images.")
    flags = parser.parse_args()
    image_count = 16 if flags.quick else IMAGE_COUNT
    with tempfile.TemporaryDirectory() as directory:
        os.environ.update(CAPTIONER_CACHE=f"{directory}/cache", JAX_COMPILATION_CACHE_DIR="")
        settings = write_dataset(Path(directory), image_count)
        if flags.quick:
            settings |= {"xe.epochs": 1, "scst.epochs": 1, "polish.epochs": 1}
        fill_feature_cache(Path(directory))
        command = [sys.executable, "-u", "train.py", "--config=small", f"--workdir={directory}/run"]
        command += [f"--config.{name}={value}" for name, value in settings.items()]
        report, start_time = {"images": image_count, "timeline": []}, time.monotonic()
        with subprocess.Popen(
            command,
            cwd=REPOSITORY_ROOT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as process:
            for line in process.stdout:
                seconds = round(time.monotonic() - start_time, 1)
                report["timeline"].append(f"{seconds} {line.rstrip().replace(directory, '.')}")
                print(report["timeline"][-1], flush=True)
                write_json(flags.out, report)
        if process.returncode:
            sys.exit(f"error: train.py exited with status {process.returncode}.")
        write_json(flags.out, report | {"run_seconds": round(time.monotonic() - start_time, 1)})


if __name__ == "__main__":
    main()
