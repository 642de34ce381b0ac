"""Trials of the `score` job. Each times a subprocess, from interpreter start to printed scores."""

import json
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import Trial

REPOSITORY_ROOT = Path(__file__).parents[1]
METRICS = ("bleu1", "bleu2", "bleu3", "bleu4", "rouge_l", "cider")


def make_captioner_trial(results_path: Path, references_path: Path) -> Trial:
    flags = f"--results={results_path}", f"--references={references_path}"
    return _make_command_trial("eval.py", "score", *flags)


def make_pycocoevalcap_trial(results_path: Path, references_path: Path) -> Trial:
    paths = str(results_path), str(references_path)
    return _make_command_trial("-m", "benchmarks.peers.coco", *paths)


def _make_command_trial(*arguments: str) -> Trial:
    def run_command() -> list[float]:
        command = [sys.executable, *arguments]
        process = subprocess.run(command, cwd=REPOSITORY_ROOT, capture_output=True)
        if process.returncode:
            raise RuntimeError(process.stderr.decode())
        scores = json.loads(process.stdout)
        return [scores[metric] for metric in METRICS]

    return Trial(run_command)
