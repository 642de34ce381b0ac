"""Times SmolVLM against `transformers`: a beam of 5 on cached features, and an end-to-end command.

uv run --group peers python -m benchmarks.pretrained --out=pretrained.json PHOTO...

Both use the beam rule of `transformers` with no length penalty, so their captions should match.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

import captioner
from benchmarks.harness import CAPTIONER
from captioner import runtime
from captioner.config import Model
from captioner.io.files import write_json

REPOSITORY_ROOT = Path(__file__).parents[1]
SEARCH_OPTIONS = {"beam_size": 5, "alpha": 0.0, "rule": "keep_live", "max_length": 48}


def time_command(*command: object) -> tuple[float, str]:
    """Returns the command's wall-clock seconds and its stdout."""
    start_time = time.perf_counter()
    output = subprocess.check_output(list(map(str, command)), text=True)
    return time.perf_counter() - start_time, output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", nargs="+", type=Path)
    parser.add_argument("--out", required=True, type=Path, help="Output JSON file.")
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float32"])
    parser.add_argument("--python", default=sys.executable, help="Interpreter with transformers.")
    flags = parser.parse_args()
    peer_script = REPOSITORY_ROOT / "benchmarks/peers/smolvlm.py"
    peer_command = [flags.python, peer_script, Model.base, Model.prompt]
    command = [sys.executable, REPOSITORY_ROOT / "eval.py", "caption", f"--checkpoint={Model.base}"]
    command += [f"--{name}={value}" for name, value in SEARCH_OPTIONS.items()]

    runtime.tune()
    model = captioner.load(Model.base)
    model.caption(flags.photos, **SEARCH_OPTIONS)  # warms the feature and compilation caches
    start_time = time.perf_counter()
    captions = [ranked[0].text for ranked in model.caption(flags.photos, **SEARCH_OPTIONS)]
    beam_seconds, equal_counts = {CAPTIONER: time.perf_counter() - start_time}, {}
    for dtype in flags.dtypes:
        _, peer_output = time_command(*peer_command, dtype, *flags.photos)
        peer_result = json.loads(peer_output)
        beam_seconds[dtype] = peer_result["seconds"]
        equal_counts[dtype] = sum(map(str.__eq__, captions, peer_result["captions"]))

    with tempfile.TemporaryDirectory() as directory:
        time_command(*command, flags.photos[0])  # warms the compilation cache
        # The same pixels with unique metadata, so that the feature cache misses.
        uncached_path = Path(directory, "new.tif")
        Image.open(flags.photos[0]).save(uncached_path, description=directory)
        fastest_dtype = min(flags.dtypes, key=beam_seconds.__getitem__)
        command_seconds = {
            CAPTIONER: time_command(*command, uncached_path)[0],
            fastest_dtype: time_command(*peer_command, fastest_dtype, uncached_path)[0],
        }
    report = {
        "format_version": 1,
        "photos": len(flags.photos),
        "beam5_seconds": beam_seconds,
        "equal_captions": equal_counts,
        "command_seconds": command_seconds,
    }
    write_json(flags.out, report)


if __name__ == "__main__":
    main()
