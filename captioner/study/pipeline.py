"""Runs the study on one data set: trains, evaluates and publishes every seed and model kind."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from captioner.config import Config
from captioner.errors import InputError
from captioner.io.console import log_info
from captioner.settings import override
from captioner.storage.runs import find_runs
from captioner.study import publish
from captioner.study.experiments import REQUIRED_STAGES
from captioner.study.runner import run_experiments
from captioner.training.resolution import resolve_config
from captioner.training.run import train


def run_study(
    config: Config,
    study_directory: Path,
    *,
    seeds: Sequence[int],
    other_kinds: Sequence[str],
    include_controls: bool = True,
    include_exact_search: bool = True,
    results_directory: Path | None = None,
) -> list[Path]:
    """Trains `config` with each of `seeds`, and each of `other_kinds` with the first seed.

    Finished stages and sweeps are reused. Only the first run has the controls. Each run's scores
    are published in `results_directory` when it finishes. Returns the runs' workdirs.
    """
    for stage in REQUIRED_STAGES:
        if stage not in config.enabled_stages:
            raise InputError(f"The study compares XE with SCST, so {stage}.epochs cannot be 0.")
    variants = [(config.model.kind, seed) for seed in seeds]
    variants += [(kind, seeds[0]) for kind in other_kinds]
    run_configs = {}
    for kind, seed in variants:  # validates every config before any training
        run_name = f"{kind.rpartition(':')[2]}-seed{seed}"
        run_config = _make_run_config(config, kind, seed)
        run_configs[run_name] = resolve_config(run_config, study_directory / run_name)
    if results_directory:
        publish.check_no_overlap(results_directory, study_directory)
        for run_name in run_configs:
            publish.check_overwritable(results_directory / run_name, study_directory / run_name)

    for index, (run_name, run_config) in enumerate(run_configs.items()):
        run_directory = study_directory / run_name
        log_info(f"Run {index + 1} of {len(run_configs)}: {run_directory}")
        train(run_config, run_directory)
        run_experiments(
            run_config,
            run_directory,
            include_controls=include_controls and index == 0,
            include_exact_search=include_exact_search,
        )
        if results_directory:
            (run,) = find_runs(run_directory)
            publish.publish_run(run, results_directory / run_name)
    return [study_directory / run_name for run_name in run_configs]


def _make_run_config(config: Config, kind: str, seed: int) -> Config:
    overrides: dict[str, Any] = {"model.kind": kind, "seed": seed, "scst.keep_every": 1}
    if kind != config.model.kind:
        overrides["model.plugin_settings"] = {}
    if kind.startswith("show_attend_tell") and config.data.encoder == "siglip":
        overrides["data.encoder"] = "resnet"  # it attends to a convolutional grid, as in its paper
    return override(config, overrides)
