"""Correlation of metrics with the human ratings of Flickr8k-Expert (Hodosh et al., 2013)."""

from collections.abc import Sequence
from pathlib import Path

from captioner.config import Config
from captioner.evaluation.agreement import compute_human_agreement
from captioner.papers.systems import System, TrainedSystem, get_reference_source
from captioner.report.measures import COCO_METRIC_TITLES
from captioner.report.table import ScoreEstimate, Table
from captioner.settings import override

DATASET_NAME = "flickr8k"
SYSTEMS: dict[str, System] = {}
_PUBLISHED_CORRELATIONS = {
    "bleu1": 32.3,
    "bleu4": 30.8,
    "rouge_l": 32.3,
    "meteor": 41.8,
    "cider": 43.9,
    "image_text": 51.2,
    "ref_image_text": 53.0,
}
_OMITTED_COLUMNS = ("bleu2", "bleu3", "retrieval")
_NOTES = (
    "Published figures are those of Hessel et al. (2021). For image_text and ref_image_text they "
    "are CLIPScore's and RefCLIPScore's, whose CLIP we replace with SigLIP.",
)


def make_table(systems: Sequence[TrainedSystem], config: Config, ratings: Path) -> Table:
    extra_metrics = config.sweep.metrics or ("image_text",)
    scoring = override(config.sweep, {"metrics": ("meteor", *extra_metrics)})
    correlations = compute_human_agreement(ratings, get_reference_source(config), scoring)
    caption = (
        f"Kendall's tau-c with {correlations['ratings']:,} ratings, times 100; ± is the half-width "
        "of a 95% interval over images."
    )
    table = Table("table", caption)
    for column, (low, high) in correlations["intervals"].items():
        if column not in _OMITTED_COLUMNS:
            table.rows.append(
                {
                    "Metric": COCO_METRIC_TITLES.get(column, column),
                    "Measured": ScoreEstimate(correlations[column], low, high),
                    "Published": _PUBLISHED_CORRELATIONS.get(column),
                }
            )
    table.notes += _NOTES
    return table
