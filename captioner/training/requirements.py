"""Checks, before the first training step, what later stages and the final sweep require."""

import contextlib
from collections.abc import Mapping, Sequence

from captioner.config import Config, Stage
from captioner.config.stages import LOSS, OnCandidates
from captioner.data.dataset import Split
from captioner.errors import InputError
from captioner.metrics import Corpus
from captioner.metrics.interface import MetricUnavailableError
from captioner.metrics.scorer import DEFAULT_METRICS, Scorer


def check_metrics(config: Config, stages: Mapping[str, Stage], splits: Mapping[str, Split]) -> None:
    """Scores one caption with each metric, on the split that the run will use it on.

    An unavailable metric is an error if one of `stages` trains or selects by it. In the sweep, it
    only leaves a column empty.
    """

    def score_one_caption(metric_names: Sequence[str], split_name: str) -> None:
        split = splits[split_name]
        corpus = Corpus(split.ids, split.references, split.paths)
        Scorer(corpus, metric_names, config.sweep.plugin_settings).score_sentences(
            [0], split.references[0][:1]
        )

    for name, stage in stages.items():
        requirements = []
        if stage.select_by not in (LOSS, "cider"):
            requirements.append((f"{name}.select_by", [stage.select_by], "val"))
        if isinstance(stage, OnCandidates) and stage.reward_metrics:
            requirements.append((f"{name}.reward", stage.reward_metrics, "train"))
        for setting_name, metric_names, split_name in requirements:
            try:
                score_one_caption(metric_names, split_name)
            except MetricUnavailableError as error:
                flag = f"--config.{setting_name}={','.join(metric_names)}"
                raise InputError(f"Cannot train with {flag}. {error}") from error

    selectors = [stage.select_by for stage in stages.values()]
    sweep_metrics = [name for name in selectors if name not in (LOSS, "cider")]
    if sweep_metrics := [*sweep_metrics, *config.sweep.metrics]:
        with contextlib.suppress(MetricUnavailableError):
            score_one_caption([*DEFAULT_METRICS, *sweep_metrics], config.sweep.split)
