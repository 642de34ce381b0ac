"""The standard COCO table, on the Karpathy test split, compared with PureT (Wang et al., 2022)."""

from collections.abc import Sequence
from pathlib import Path

from captioner.config import Config
from captioner.evaluation.result_files import read_result_captions
from captioner.papers import self_critical
from captioner.papers.systems import (
    PRETRAINED,
    SMALL,
    TrainedSystem,
    estimate_scores,
    get_reference_source,
    iterate_selected_results,
)
from captioner.report.comparison import Rescorer
from captioner.report.estimates import Estimate, pool_samples
from captioner.report.measures import list_score_columns
from captioner.report.table import CellValue, Table
from captioner.storage.results import Result

DATASET_NAME = self_critical.DATASET_NAME
SYSTEMS = self_critical.SYSTEMS | {"small": SMALL, "pretrained": PRETRAINED}
_PURET_LABELS = {"Training images": 113_287, "Stage": "SCST"}
_PURET_PUBLISHED_SCORES = {"BLEU-4": 40.9, "CIDEr": 138.2}
_NOTES = (
    "PureT's captions are those that its authors released, scored on the same images as our "
    "systems. Its encoder is a Swin Transformer with trainable refinement layers. Our encoders are "
    "frozen: ResNet-50 for Att2in, and SigLIP otherwise.",
)


def make_table(systems: Sequence[TrainedSystem], config: Config, puret: Path) -> Table:
    caption = "COCO, on the Karpathy test split. Differences are paired, with 95% intervals."
    table, rescore = Table("table", caption), Rescorer(get_reference_source(config), config.sweep)
    selected_results = list(iterate_selected_results(systems, table))
    _, first_directory = selected_results[0]
    puret_result = rescore(puret, only=read_result_captions(first_directory))

    def estimate_all_scores(result: Result) -> dict[str, CellValue]:
        titles = {
            measure.column: table.register_column(measure) for measure in list_score_columns(result)
        }
        return estimate_scores(result, titles)

    table.rows += [
        {"System": "PureT", **_PURET_LABELS, **estimate_all_scores(puret_result)},
        {"System": "PureT, as reported on all 5,000", **_PURET_LABELS, **_PURET_PUBLISHED_SCORES},
    ]
    for labels, result_directory in selected_results:
        result = rescore(result_directory)
        difference = Estimate.from_samples(
            pool_samples([result], "cider") - pool_samples([puret_result], "cider")
        )
        table.rows.append(labels | estimate_all_scores(result) | {"CIDEr − PureT": difference})
    table.notes += _NOTES
    return table
