"""Defines, trains and scores the captioner systems in a paper's table."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from captioner.config import Config
from captioner.data.dataset import open_dataset
from captioner.evaluation.result_files import ReferenceSource
from captioner.report.cells import build_search_cells
from captioner.report.estimates import pool_samples
from captioner.report.groups import SeedGroup, group_runs_by_settings
from captioner.report.recommendation import select_searches
from captioner.report.table import CellValue, ScoreEstimate, Table, format_stall_note
from captioner.storage.results import Result
from captioner.storage.runs import find_runs

_SWEEP_GRID = {"sweep.beam_sizes": (1, 2, 3, 5, 10), "sweep.alphas": (0.0, 0.7)}


class System(NamedTuple):
    title: str
    config_name: str
    """The name of a packaged config."""
    overrides: Mapping[str, Any] = {}

    @property
    def presets(self) -> dict[str, Any]:
        return _SWEEP_GRID | dict(self.overrides)


SMALL = System("Our Transformer", "small")
PRETRAINED = System(
    "SmolVLM-256M, fine-tuned",
    "pretrained",
    {
        "data.first_train": 500,
        "data.first_val": 200,
        "sweep.beam_sizes": (3,),
        "sweep.alphas": (0.0,),
    },
)
PRETRAINED_NOTE = (
    "SmolVLM's width and alpha are fixed, not selected. Its pretraining data probably includes "
    "these images, test split included."
)


class TrainedSystem(NamedTuple):
    title: str
    group: SeedGroup
    training_image_count: int


def train_system(system: System, config: Config, workdir: Path) -> TrainedSystem:
    """Trains `config` in `workdir`, or resumes the run there."""
    from captioner.training.run import train  # imports JAX, which `--help` does not need

    train(config, workdir)
    (group,) = group_runs_by_settings(find_runs(workdir))
    training_image_count = len(open_dataset(config.data).get_references(["train"]))
    return TrainedSystem(system.title, group, training_image_count)


def get_reference_source(config: Config) -> ReferenceSource:
    data = config.data
    images_path = Path(data.images) if data.images else None
    return ReferenceSource(
        Path(data.annotations),
        images_path,
        data.image_column,
        data.caption_column,
        data.sidecar_captions,
    )


def iterate_selected_results(
    systems: Sequence[TrainedSystem], table: Table
) -> Iterator[tuple[dict[str, CellValue], Path]]:
    """Yields, for each stage's selected search, the row's label cells and the directory of its
    sweep result. Adds each system's notes to `table`."""
    for title, group, training_image_count in systems:
        system_labels: dict[str, CellValue] = {
            "System": title,
            "Training images": training_image_count,
        }
        for stage, selector in select_searches(group).items():
            (result,) = group.get_results(selector)
            assert result.cell
            yield system_labels | build_search_cells(group, selector), result.cell
            if group.is_stalled(stage):
                table.add_note(format_stall_note(group, stage))
        table.add_note(describe_evaluation(group))
        if title == PRETRAINED.title:
            table.add_note(PRETRAINED_NOTE)


def describe_evaluation(group: SeedGroup) -> str:
    return (
        f"Our results are from one seed, on {group.image_count:,} {group.split} images, at the "
        "width and alpha selected on validation; ± is the half-width of a 95% interval over images."
    )


def estimate_scores(result: Result, titles: Mapping[str, str]) -> dict[str, CellValue]:
    """Returns a cell for each column in `titles`, by title. METEOR's is empty without Java."""
    return {
        title: None
        if result.scores[column] is None
        else ScoreEstimate.from_samples(pool_samples([result], column))
        for column, title in titles.items()
    }
