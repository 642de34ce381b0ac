"""Table 1 of Show, Attend and Tell (Xu et al., 2015), on Flickr8k's official split."""

import dataclasses
from collections.abc import Sequence

from captioner.config import Config
from captioner.papers.systems import (
    PRETRAINED,
    SMALL,
    System,
    TrainedSystem,
    estimate_scores,
    get_reference_source,
    iterate_selected_results,
)
from captioner.report.comparison import Rescorer
from captioner.report.table import CellValue, Table
from captioner.storage.results import Result

DATASET_NAME = "flickr8k"
SYSTEMS = {
    "soft": System("Soft attention", "flickr8k_show_attend_tell"),
    "hard": System(
        "Hard attention", "flickr8k_show_attend_tell", {"model.kind": "show_attend_tell_hard"}
    ),
    "small": SMALL,
    "pretrained": PRETRAINED,
}
_BLEU_TITLES = {f"bleu{order}": f"BLEU-{order}" for order in (1, 2, 3, 4)}
_PUBLISHED_TITLES = (*_BLEU_TITLES.values(), "METEOR")
_PUBLISHED_SCORES = {
    "Soft attention (Xu et al.)": (67.0, 44.8, 29.9, 19.5, 18.93),
    "Hard attention (Xu et al.)": (67.0, 45.7, 31.4, 21.3, 20.30),
}
_NOTES = (
    "The paper's encoder is VGG-19 on a 14 by 14 grid. Our attention models use ResNet-50 on 7 by "
    "7 and a pooled vector; our Transformer uses SigLIP. The paper crops images, and we resize "
    "them without cropping.",
    "Our attention models are smaller, and train with AdamW instead of RMSProp. Our hard attention "
    "decodes at the most probable region, and has a baseline per token, not per caption.",
    "The published scores are from a secondary source. Their BLEU may omit the brevity penalty, so "
    "we report both variants. Their tokenizer and scorer may differ from ours, which match "
    "pycocoevalcap's.",
)


def make_table(systems: Sequence[TrainedSystem], config: Config) -> Table:
    caption = "Show, Attend and Tell, Table 1, on Flickr8k. BP is BLEU's brevity penalty."
    table, rescore = Table("table", caption), Rescorer(get_reference_source(config), config.sweep)
    for title, scores in _PUBLISHED_SCORES.items():
        labels: dict[str, CellValue] = {"System": title, "Training images": 6000}
        table.rows.append(labels | dict(zip(_PUBLISHED_TITLES, scores, strict=True)))
    for labels, result_directory in iterate_selected_results(systems, table):
        result = rescore(result_directory)
        all_scores = estimate_scores(result, _BLEU_TITLES | {"meteor": "METEOR", "cider": "CIDEr"})
        unpenalized_scores = estimate_scores(_remove_brevity_penalty(result), _BLEU_TITLES)
        table.rows.append(labels | {"BP": "yes"} | all_scores)
        table.rows.append(labels | {"BP": "no"} | unpenalized_scores)
    table.notes += _NOTES
    return table


def _remove_brevity_penalty(result: Result) -> Result:
    statistics = result.per_image["bleu"].copy()
    statistics[:, -1] = 0  # the reference length: no caption is shorter than 0
    return dataclasses.replace(result, per_image={"bleu": statistics})
