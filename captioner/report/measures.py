"""The score columns of a result: their titles, direction and precision."""

from typing import NamedTuple

from captioner.metrics.bootstrap import count_decimals
from captioner.storage.results import Result

COCO_METRIC_TITLES = {
    "bleu1": "BLEU-1",
    "bleu4": "BLEU-4",
    "meteor": "METEOR",
    "rouge_l": "ROUGE-L",
    "cider": "CIDEr",
}
"""The titles of the COCO metrics that papers report."""


class ScoreColumn(NamedTuple):
    """One score column of a metric."""

    column: str
    lower_is_better: bool = False
    identity: str = ""
    """A digest of the metric's code and settings."""
    decimals: int = 1

    @property
    def name(self) -> str:
        return COCO_METRIC_TITLES.get(self.column, self.column)

    @property
    def title(self) -> str:
        if self.column in COCO_METRIC_TITLES:
            return self.name
        return f"{self.name} {'↓' if self.lower_is_better else '↑'}"

    @property
    def comparison_key(self) -> tuple[str, str]:
        """Equal for scores that are comparable."""
        return self.column, self.identity

    @property
    def sign(self) -> int:
        return -1 if self.lower_is_better else 1

    def is_in(self, result: Result) -> bool:
        return any(
            measure.comparison_key == self.comparison_key for measure in list_score_columns(result)
        )


CIDER = ScoreColumn("cider")


def list_score_columns(result: Result) -> list[ScoreColumn]:
    """Returns the COCO metrics that `result` has, followed by its other score columns."""
    coco_measures = [
        ScoreColumn(column)
        for column in COCO_METRIC_TITLES
        if result.scores.get(column) is not None
    ]
    extra_measures = [
        ScoreColumn(
            column, metric["lower_is_better"], metric["identity"], count_decimals(column, score)
        )
        for metric in result.metrics.values()
        if COCO_METRIC_TITLES.keys().isdisjoint(metric["columns"])
        for column in metric["columns"]
        if (score := result.scores.get(column)) is not None
    ]
    return coco_measures + extra_measures
