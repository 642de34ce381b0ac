"""The end of a run: sweeps every stage, and selects a stage and a search on validation."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from captioner import checkpoints
from captioner.config import Config, Sweep
from captioner.config.stages import LOSS
from captioner.data.dataset import Split
from captioner.evaluation.evaluated_models import ModelsByName
from captioner.evaluation.selection import select_from_sweep
from captioner.evaluation.sweep import run_sweep
from captioner.io.console import log_info
from captioner.io.files import write_json
from captioner.metrics.scorer import Scorer
from captioner.runtime import sharding
from captioner.storage.cells import Row

MAX_VALIDATION_BEAM_SIZE = 10


def sweep_stages(
    run_directory: Path,
    config: Config,
    models: ModelsByName,
    splits: Mapping[str, Split],
    scorer: Scorer,
) -> list[Row]:
    """Returns the rows of `config.sweep`, and writes the selection by `scorer.column`."""
    selectors = [stage.select_by for stage in config.enabled_stages.values()]
    selection_metrics = tuple(name for name in selectors if name not in ("cider", LOSS))
    grid = dataclasses.replace(config.sweep, metrics=(*config.sweep.metrics, *selection_metrics))
    validation_directory = run_directory / "sweep"
    rows = run_sweep(models, splits[grid.split], grid, validation_directory, replace=True)
    if grid.split != "val":
        max_width = max(MAX_VALIDATION_BEAM_SIZE, min(grid.beam_sizes))
        validation_grid = Sweep(
            split="val",
            beam_sizes=tuple(width for width in grid.beam_sizes if width <= max_width),
            alphas=grid.alphas,
            metrics=selection_metrics,
            plugin_settings=grid.plugin_settings,
        )
        validation_directory = run_directory / "validation"
        run_sweep(models, splits["val"], validation_grid, validation_directory, replace=True)
    if sharding.is_primary_host():
        best = select_from_sweep(validation_directory, scorer.column, scorer.sign)
        selection = {"stage": best.stage, "beam_size": best.beam_size, "alpha": best.alpha}
        content = {"format_version": 1, **selection, "select_by": scorer.column}
        write_json(run_directory / checkpoints.SELECTION_FILE_NAME, content)
        log_info(
            f"Selected on validation: stage {best.stage}, width {best.beam_size} and alpha "
            f"{best.alpha:g}. --checkpoint={run_directory} uses them."
        )
    return rows
