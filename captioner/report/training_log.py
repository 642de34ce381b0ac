"""Reads the validation scores that training logged for a group's stages."""

import statistics

from captioner.report.groups import SeedGroup
from captioner.storage.results import Run


def get_validation_width(run: Run, stage: str) -> int:
    """Returns the beam width at which training validated the stage's checkpoints."""
    return run.settings.get(f"{stage}.select_beam_size") or run.settings["validation.beam_size"]


def get_validation_curve(run: Run, stage: str, column: str) -> dict[int, float]:
    """Returns the logged validation scores by step."""
    key = f"val_{column}"
    return {row["step"]: row[key] for row in run.curves if row["stage"] == stage and key in row}


def get_logged_cider(group: SeedGroup, stage: str) -> float | None:
    """Returns the validation CIDEr that was logged for the best checkpoint, averaged over seeds."""
    scores = []
    for run in group.runs:
        best_step = int(run.stages[stage].scores["step"])
        curve = get_validation_curve(run, stage, "cider")
        if best_step not in curve:
            return None
        scores.append(curve[best_step])
    return statistics.fmean(scores)


def get_checkpoint_column(run: Run, stage: str) -> str:
    """Returns the logged column that selected the stage's best checkpoint."""
    select_by = run.settings.get(f"{stage}.select_by", "cider")
    if get_validation_curve(run, stage, select_by):
        return select_by
    # `select_by` names a metric, which is logged under its first column.
    logged_columns = (
        key.removeprefix("val_")
        for row in run.curves
        if row["stage"] == stage
        for key in row
        if key.startswith("val_")
    )
    return next((column for column in logged_columns if column not in ("cider", "loss")), "cider")
