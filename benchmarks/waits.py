"""Times end-to-end commands and each objective on finished runs, and prints a Markdown table.

    python -m benchmarks.waits photo.jpg runs/a runs/b

The compilation cache starts empty, except in timings marked warm. Image features must be cached.
"""

import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from captioner.config.stages import OBJECTIVES
from captioner.storage import workdir
from captioner.storage.manifest import read_manifest

REPOSITORY_ROOT = Path(__file__).parents[1]
API_SCRIPT = "import captioner, sys; captioner.load(sys.argv[1]).caption(sys.argv[2])"
_SPLIT_FLAGS = "--checkpoint={run}/xe --split=val --out={out}"
_SWEEP_COMMAND = f"{{eval}} sweep {_SPLIT_FLAGS} --alphas=0.7"
COLD_AND_WARM_COMMANDS = {
    "`caption`, one photo: cold / warm": "{eval} caption --checkpoint={run}/xe {photo}",
    "The same from Python": "-c {api} {run}/xe {photo}",
}
COLD_COMMANDS = {
    "`sweep`, beam of 5": f"{_SWEEP_COMMAND} --beam_sizes=5",
    "`sweep`, diverse beam of 6": f"{_SWEEP_COMMAND} --beam_sizes=6 --strategy=diverse",
    "`sweep`, 5 samples": f"{_SWEEP_COMMAND} --beam_sizes=5 --strategy=sample",
    "`sweep`, MBR of 16 samples": f"{_SWEEP_COMMAND} --beam_sizes=16 --strategy=mbr",
    "`sweep`, exact at alpha 0": f"{_SWEEP_COMMAND} --strategy=exact --alphas=0",
    "`errors --noexact`": f"{{eval}} errors {_SPLIT_FLAGS} --noexact",
    "`report`": "{eval} report {run} --out={out}",
    "`table`": "{eval} table {run} --out={out}",
}


def time_command(template: str, directory: str, **placeholders: str) -> str:
    """Returns the command's seconds. Its compilation cache and its output go in `directory`."""
    placeholders |= {name: str(REPOSITORY_ROOT / f"{name}.py") for name in ("eval", "train")}
    placeholders |= {"api": API_SCRIPT, "out": f"{directory}/out"}
    arguments = [argument.format(**placeholders) for argument in template.split()]
    environment = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": f"{directory}/compiled",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    start_time = time.perf_counter()
    subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, check=True)
    return f"{time.perf_counter() - start_time:.1f}"


def time_objectives(run: str) -> Iterator[tuple[str, str]]:
    """Trains two short epochs of each objective from the run's XE checkpoint, and yields the
    throughput of the second."""
    settings = read_manifest(Path(run)).settings
    is_pretrained = settings["model.kind"] == "pretrained"
    image_count = settings["xe.batch_size"] * (1 if is_pretrained else 3)
    overrides = {"data.first_train": image_count, "data.first_val": 8}
    overrides |= {} if is_pretrained else {"polish.epochs": 0}
    overrides |= {"sweep.split": "val", "sweep.beam_sizes": 1, "sweep.alphas": 0.7}
    overrides |= {f"{name}.epochs": 2 for name in OBJECTIVES}
    flags = " ".join(f"--config.{name}={value}" for name, value in overrides.items())
    with tempfile.TemporaryDirectory() as directory:
        template = "{train} --init_from={run}/xe --workdir={out} " + flags
        seconds = time_command(template, directory, run=run)
        log = workdir.read_log(Path(directory, "out"))
    yield "`train.py`, a few steps of all five objectives", seconds
    speeds = {row["stage"]: row["images_per_second"] for row in log if "images_per_second" in row}
    for stage, images_per_second in speeds.items():
        yield f"`{stage}`, images per second", f"{images_per_second:.1f}"


def time_run(run: str, image_path: str) -> Iterator[tuple[str, str]]:
    """Yields the title and the value of each row in the run's table column."""
    for title, template in (COLD_AND_WARM_COMMANDS | COLD_COMMANDS).items():
        with tempfile.TemporaryDirectory() as directory:
            measure = functools.partial(
                time_command, template, directory, run=run, photo=image_path
            )
            call_count = 2 if title in COLD_AND_WARM_COMMANDS else 1
            yield title, " / ".join(measure() for _ in range(call_count))
    yield from time_objectives(run)


def main() -> None:
    if len(sys.argv) < 3 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    image_path, *runs = sys.argv[1:]
    print(f"| Command | {' | '.join(runs)} |\n|---|{'--:|' * len(runs)}")
    for cells in zip(*(time_run(run, image_path) for run in runs), strict=True):
        titles, values = zip(*cells, strict=True)
        print(f"| {titles[0]} | {' | '.join(values)} |", flush=True)


if __name__ == "__main__":
    main()
