"""Greedy against beam search, after XE and after SCST (Rennie et al., 2017)."""

from collections.abc import Sequence

from captioner.config import Config
from captioner.errors import InputError
from captioner.papers.systems import System, TrainedSystem, describe_evaluation
from captioner.report.cells import build_search_cells
from captioner.report.estimates import Estimate
from captioner.report.groups import ResultSelector, SeedGroup
from captioner.report.recommendation import select_searches
from captioner.report.table import ScoreEstimate, Table

DATASET_NAME = "coco"
SYSTEMS = {"att2in": System("Att2in", "small_att2in")}
_PUBLISHED_CIDER = {
    "FC-2K": {"XE": (90.9, 94.0), "SCST": (106.3, 106.3)},
    "Att2in": {"XE": (99.0, 101.3), "SCST": (111.3, 111.4)},
    "Att2all": {"XE": (97.9, 99.4), "SCST": (113.7, 114.0)},
    "4 x Att2in": {"XE": (102.8, 106.5), "SCST": (114.7, 115.2)},
}
"""Greedy and beam search scores, by model and stage."""
_NOTES = (
    "The published scores are on all 5,000 Karpathy test images, at width 3 for FC-2K and usually "
    "2 for the other models. The gains are more comparable than the scores.",
    "The paper's encoder is ResNet-101, and we use ResNet-50. We follow its recipe: step decay, "
    "scheduled sampling, and SCST with a greedy baseline and EOS in the reward. Our model is "
    "smaller, with a shorter schedule and a higher learning rate.",
)


def make_table(systems: Sequence[TrainedSystem], config: Config) -> Table:
    table = Table("table", "CIDEr of greedy and of beam search on COCO, and the beam's gain.")
    for model, scores_by_stage in _PUBLISHED_CIDER.items():
        labels = {"System": f"{model} (Rennie et al.)", "Training images": 113_287}
        for stage, (greedy, beam) in scores_by_stage.items():
            scores = {"Greedy": greedy, "Beam": beam, "Gain": beam - greedy}
            table.rows.append({**labels, "Stage": stage, **scores})
    for title, group, training_image_count in systems:
        labels = {"System": title, "Training images": training_image_count}
        for selector in _select_beam_searches(group).values():
            beam = group.get_bootstrap_samples("cider", selector)
            greedy = group.get_bootstrap_samples("cider", selector._replace(beam_size=1))
            scores = {
                "Greedy": ScoreEstimate.from_samples(greedy),
                "Beam": ScoreEstimate.from_samples(beam),
            }
            gain = Estimate.from_samples(beam - greedy)
            table.rows.append(
                {**labels, **build_search_cells(group, selector), **scores, "Gain": gain}
            )
        table.add_note(describe_evaluation(group))
    table.notes += _NOTES
    return table


def _select_beam_searches(group: SeedGroup) -> dict[str, ResultSelector]:
    if 1 not in group.widths or max(group.finite_widths) < 2:
        raise InputError(
            "The self_critical table requires --config.sweep.beam_sizes to include 1 and a larger "
            f"width, got {group.widths}."
        )
    return select_searches(group, min_beam_size=2)
