"""Runs the study's experiments on one trained run, in addition to its final sweep."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from captioner import checkpoints
from captioner.checkpoints import Checkpoint
from captioner.checkpoints.backfill import backfill_training_digest
from captioner.config import Config, plugins
from captioner.config.search import Options
from captioner.data.dataset import Split
from captioner.evaluation.attribution import run_error_analysis
from captioner.evaluation.decoder import Decoder
from captioner.evaluation.predict import predict
from captioner.evaluation.sweep import run_sweep
from captioner.io.files import write_json
from captioner.models.factory import get_feature_cache
from captioner.settings import override
from captioner.storage.cells import Row
from captioner.storage.manifest import read_manifest
from captioner.storage.runs import STUDY_FILE_NAME, find_runs, read_study_record
from captioner.study import experiments
from captioner.study.experiments import ALPHA, REQUIRED_STAGES, Experiment
from captioner.training import run_manifest
from captioner.training.resolution import resolve_config
from captioner.training.run import train

SCST_PROGRESS_FRACTIONS = (0, 0.1, 0.2, 0.5, 1)
"""The points of SCST whose checkpoints are swept, each rounded to an epoch."""
MIN_TEMPERATURE, MAX_TEMPERATURE, BISECTION_STEPS = 0.05, 2.0, 7
_SCHEDULE_FIELDS = ("epochs", "batch_size", "learning_rate", "warmup")
_SCHEDULE_FIELDS += ("decay", "decay_rate", "decay_every")
_REGULARIZATION_FIELDS = ("dropout", "feature_dropout", "weight_decay", "clip_norm")


class ExperimentRunner:
    """Sweeps one run's checkpoints, which are named by their paths relative to `directory`."""

    def __init__(self, config: Config, directory: Path):
        self.config, self.directory = resolve_config(config, directory), directory
        self.controls = read_study_record(directory) or {}
        """The contents of `study.json`: the controls' weight digests and temperature."""
        dataset = run_manifest.open_run_dataset(directory, self.config)
        split_names = list({"val", self.config.sweep.split})
        self.splits = dataset.load(split_names, get_feature_cache(self.config))
        self.record_controls()  # the file marks the run as part of a study, even with no controls

    def record_controls(self, **controls: Any) -> None:
        self.controls |= controls
        write_json(
            self.directory / STUDY_FILE_NAME, {"format_version": 1, "controls": self.controls}
        )

    def load_checkpoint(self, name: str | Path) -> Checkpoint:
        """Replaces the stored config with `self.config`, since the data may have moved."""
        plugin_paths = plugins.get_plugin_files(self.config.model.kind, self.config.data.encoder)
        checkpoint = checkpoints.load(self.directory / name, plugin_paths)
        return backfill_training_digest(dataclasses.replace(checkpoint, config=self.config))

    def load_models(self, names: Sequence[str | Path]) -> dict[str, list[Checkpoint]]:
        return {str(self.directory / name): [self.load_checkpoint(name)] for name in names}

    def run_sweep(
        self,
        output_name: str,
        checkpoint_names: Sequence[str | Path],
        experiment: Experiment,
        **grid_overrides: Any,
    ) -> list[Row]:
        split_name = self.config.sweep.split
        grid = dataclasses.replace(experiment.grid, split=split_name, **grid_overrides)
        models, split = self.load_models(checkpoint_names), self.splits[split_name]
        output_directory = self.directory / output_name
        return run_sweep(models, split, grid, output_directory, experiment.options, replace=True)

    def run_control(
        self, key: str, output_name: str, checkpoint_names: Sequence[str | Path]
    ) -> None:
        """Sweeps the checkpoints on the controls' grid, and records their digests under `key`."""
        self.run_sweep(output_name, checkpoint_names, experiments.CONTROL)
        digests = [self.load_checkpoint(name).digest for name in checkpoint_names]
        self.record_controls(**{key: digests})


def run_experiments(
    config: Config, directory: Path, *, include_controls: bool, include_exact_search: bool
) -> None:
    runner, stages = ExperimentRunner(config, directory), list(config.enabled_stages)
    runner.run_sweep("candidates", stages, experiments.N_BEST)
    if include_controls:
        _run_controls(runner)
    if include_exact_search:
        _run_exact_searches(runner, stages, include_controls)


def _run_exact_searches(
    runner: ExperimentRunner, stages: Sequence[str], include_controls: bool
) -> None:
    grid = runner.config.sweep
    rows = runner.run_sweep(
        "exact",
        stages,
        experiments.EXACT,
        metrics=grid.metrics,
        plugin_settings=grid.plugin_settings,
    )
    if stages_with_empty_captions := [row["stage"] for row in rows if row["empty"]]:
        runner.run_sweep("worded", stages_with_empty_captions, experiments.EXACT_NONEMPTY)
    if include_controls:
        if runner.config.xe.label_smoothing:
            runner.run_sweep("unsmoothed-exact", ["unsmoothed-xe/xe"], experiments.EXACT)
        _run_error_analysis(runner, stages)


def _run_controls(runner: ExperimentRunner) -> None:
    config, directory = runner.config, runner.directory
    settings = read_manifest(directory).settings
    for output_name, experiment in experiments.CONTROL_SEARCHES.items():
        runner.run_sweep(output_name, REQUIRED_STAGES, experiment)

    epoch_count = settings["scst.epochs"]
    steps_per_epoch = int(checkpoints.get_latest_path(directory / "scst").name) // epoch_count
    epochs = sorted({round(fraction * epoch_count) for fraction in SCST_PROGRESS_FRACTIONS})
    runner.run_control("along", "along", [f"scst/{epoch * steps_per_epoch}" for epoch in epochs])

    # Continues XE with SCST's hyperparameters, so that only the objective differs.
    matched_fields = (*_SCHEDULE_FIELDS, *_REGULARIZATION_FIELDS)
    matched_settings = {name: settings[f"scst.{name}"] for name in matched_fields}
    matched_config = _make_xe_only_config(config, matched_settings)
    train(matched_config, directory / "matched-xe", init_from=directory / "xe")
    last_checkpoint = checkpoints.get_latest_path(directory / "matched-xe/xe")
    runner.run_control("longer", "matched", [last_checkpoint.relative_to(directory)])

    if config.xe.label_smoothing:
        train(_make_xe_only_config(config, {"label_smoothing": 0.0}), directory / "unsmoothed-xe")
        runner.run_control("unsmoothed", "unsmoothed", ["unsmoothed-xe/xe"])

    if "temperature" not in runner.controls:
        xe, scst = runner.load_checkpoint("xe"), runner.load_checkpoint("scst")
        temperature = find_matching_temperature(xe, scst, runner.splits["val"])
        runner.record_controls(temperature=temperature)
    experiment = experiments.make_temperature_control(runner.controls["temperature"])
    runner.run_sweep("sharpened", ["xe"], experiment)


def _run_error_analysis(runner: ExperimentRunner, stages: Sequence[str]) -> None:
    split_name = runner.config.sweep.split
    grid = dataclasses.replace(experiments.ERROR_ANALYSIS_GRID, split=split_name)
    (run,) = find_runs(runner.directory)
    finished = {(row["stage"], row["split"], row["beam_size"]) for row in run.errors}
    for stage in stages:
        if any((stage, split_name, width) not in finished for width in grid.beam_sizes):
            output_directory = runner.directory / f"errors-{stage}"
            run_error_analysis(
                runner.load_models([stage]), runner.splits[split_name], grid, output_directory
            )


def _make_xe_only_config(config: Config, xe_settings: dict[str, Any]) -> Config:
    overrides = {f"xe.{name}": value for name, value in xe_settings.items()}
    overrides |= {f"{stage}.epochs": 0 for stage in config.stages if stage != "xe"}
    return override(config, overrides | {"sweep.beam_sizes": (1,), "sweep.alphas": (ALPHA,)})


def find_matching_temperature(checkpoint: Checkpoint, target: Checkpoint, split: Split) -> float:
    """Returns the temperature at which `checkpoint` has the entropy of `target`, within about 2%.
    It bisects on a log scale."""
    target_entropy = estimate_entropy(target, split, temperature=1)
    low, high = MIN_TEMPERATURE, MAX_TEMPERATURE
    for _ in range(BISECTION_STEPS):
        midpoint = math.sqrt(low * high)
        if estimate_entropy(checkpoint, split, midpoint) < target_entropy:
            low = midpoint
        else:
            high = midpoint
    return round(math.sqrt(low * high), 3)


def estimate_entropy(checkpoint: Checkpoint, split: Split, temperature: float) -> float:
    """Returns nats per token: the mean negative log-probability of two samples per image."""
    options = Options(strategy="sample", temperature=temperature, allow_unknown=True)
    decoder = Decoder.of(checkpoint, options=options)
    (samples,) = predict(decoder, decoder.load_features(split.paths), 2, [0], count=2)
    return float(-np.sum(samples.log_probs) / np.sum(samples.lengths))
