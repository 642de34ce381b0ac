"""Measures start-up time and memory by data set size, up to COCO's. It requires Linux.

    python benchmarks/scale.py

It generates small images with five captions each from a Zipf distribution over 10,000 words, and
times `train.py` up to the first step of each stage.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

TRAIN_SCRIPT = Path(__file__).parents[1] / "train.py"
IMAGE_COUNTS = (12_300, 123_000)
VOCAB_SIZE = 10_000
POLL_INTERVAL_SECONDS = 0.02


def write_dataset(directory: Path, image_count: int) -> None:
    rng, images = np.random.default_rng(0), []
    weights = 1 / np.arange(1, VOCAB_SIZE + 1)
    tokens = rng.choice(VOCAB_SIZE, (image_count, 5, 14), p=weights / weights.sum())
    for index, image_tokens in enumerate(tokens):
        Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).save(directory / f"{index}.bmp")
        captions = [row[: rng.integers(7, 15)] for row in image_tokens]
        texts = [" ".join(f"w{token}" for token in caption) for caption in captions]
        split = {0: "val", 1: "test"}.get(index % 25, "train")
        images.append({"filename": f"{index}.bmp", "split": split, "sentences": texts})
    (directory / "dataset.json").write_text(json.dumps({"images": images}))


def measure_startup(directory: Path, run_name: str, stage: str, *flags: str) -> str:
    """Returns the seconds until `stage` saves its first step, and the peak anonymous RSS."""
    workdir = directory / run_name
    command = [sys.executable, TRAIN_SCRIPT, f"--config.data.annotations={directory}/dataset.json"]
    command += ["--config.data.encoder=patches", f"--config.{stage}.save_every=1", *flags]
    environment = os.environ | {"CAPTIONER_CACHE": str(directory / "cache")}
    start_time, peak_kilobytes = time.perf_counter(), 0
    with subprocess.Popen([*command, f"--workdir={workdir}"], env=environment) as process:
        while not (workdir / stage / "1").exists():
            if process.poll() is not None:
                raise SystemExit(f"error: train.py exited with status {process.returncode}.")
            status = Path(f"/proc/{process.pid}/status").read_text()
            kilobytes = map(int, re.findall(r"RssAnon:\s*(\d+)", status))
            peak_kilobytes = max([peak_kilobytes, *kilobytes])
            time.sleep(POLL_INTERVAL_SECONDS)
        process.kill()
    return f"{time.perf_counter() - start_time:.0f} s, {peak_kilobytes / 1e6:.1f} GB"


def main() -> None:
    print("| Images | XE, empty cache | XE, full cache | SCST, full cache |\n|---|---|---|---|")
    for image_count in IMAGE_COUNTS:
        with tempfile.TemporaryDirectory() as directory_name:
            directory = Path(directory_name)
            write_dataset(directory, image_count)
            cells = [measure_startup(directory, name, "xe") for name in ("cold", "warm")]
            scst_flags = ("--config.xe.epochs=0", f"--init_from={directory}/warm/xe")
            cells.append(measure_startup(directory, "scst", "scst", *scst_flags))
            print(f"| {image_count:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
