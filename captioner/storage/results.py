"""The data model of stored results. `find_runs` loads them.

A result is identified by its weights, images and search, and never by the directory that holds it.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from captioner.config.search import DEFAULT_OPTIONS, SWEPT_OPTIONS
from captioner.metrics import bootstrap
from captioner.settings import flatten
from captioner.storage.cells import Row
from captioner.storage.manifest import format_split_digest_key

FINAL_SWEEP_NAME = "sweep"
"""The directory of training's final sweep, which identifies each stage's best weights."""
SearchOverrides = tuple[tuple[str, Any], ...]
"""The search options that differ from their defaults, other than width and alpha."""
DEFAULT_SEARCH_OPTIONS = {
    name: value for name, value in flatten(DEFAULT_OPTIONS).items() if name not in SWEPT_OPTIONS
}
DEFAULT_SEARCH_OPTIONS["count"] = 0


class ImageSet(NamedTuple):
    """The images and references of a score. Only scores with equal image sets can be paired."""

    split: str
    references: str
    """The suffix of the score's signature: the references' checksum and the image count."""
    digest: str = ""
    """The split's digest if it is not the run's split: other images may share the references."""

    @classmethod
    def from_signature(cls, split: str, signature: str | None, digest: str = "") -> "ImageSet":
        return cls(split, (signature or "").rpartition("|df:")[2], digest)


class ResultKey(NamedTuple):
    stage: str
    weights: str
    """The weights' digest. An ensemble's digests are joined by +, as its stages are."""
    images: ImageSet
    search: SearchOverrides
    beam_size: float
    """Infinite for exact search."""
    alpha: float


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Result:
    """The scores of one checkpoint under one search."""

    key: ResultKey
    scores: Row
    """Its row of `sweep.csv`."""
    per_image: dict[str, np.ndarray]
    metrics: Mapping[str, Row]
    """Each metric's columns, statistics, direction and identity."""
    sweep: str = ""
    cell: Path | None = None
    """The directory with its captions. Published results have none."""


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Run:
    directory: Path
    data: str
    """The data set's name."""
    settings: Row
    results: list[Result]
    """Of every sweep in the workdir, for any weights. The final sweep's come first."""
    sources: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    curves: Sequence[Row] = ()
    errors: Sequence[Row] = ()
    """Summaries of the error analyses of this run's stages."""
    best: Row | None = None
    """The stage, width and alpha that training selected on validation."""
    study: Row | None = None
    """A study's record of its controls, if the run is part of a study."""

    @functools.cached_property
    def stages(self) -> dict[str, Result]:
        """One result of each stage's best checkpoint."""
        return index_by_stage(self.results)

    @functools.cached_property
    def table(self) -> dict[ResultKey, Result]:
        """Results by key. A search that occurs in several sweeps has the metrics of them all."""
        table: dict[ResultKey, Result] = {}
        for result in self.results:
            table[result.key] = _merge_results(table.get(result.key, result), result)
        return table

    def get_split_digest(self, split_name: str) -> str:
        return self.settings.get(format_split_digest_key(split_name), "")

    def is_best_checkpoint(self, key: ResultKey) -> bool:
        """Returns whether `key` has the best weights of one of this run's stages."""
        return key.stage in self.stages and self.stages[key.stage].key.weights == key.weights


@functools.lru_cache(1024)
def resample_result(result: Result, column: str) -> np.ndarray | None:
    """Returns the corpus score followed by its value on each bootstrap resample, or None if the
    per-image statistics of `column` were not stored."""
    names = [column]
    if column not in result.per_image:
        metrics = (metric for metric in result.metrics.values() if column in metric["columns"])
        names = next((metric["statistics"] for metric in metrics), names)
    statistics = {name: result.per_image.get(name, np.array(np.nan)) for name in names}
    if any(np.isnan(statistic).any() for statistic in statistics.values()):
        return None
    corpus_score = bootstrap.compute_corpus_scores(statistics)[column]
    return np.concatenate([[corpus_score], bootstrap.resample_scores(statistics)[column]])


def get_search_overrides(settings: Mapping[str, Any]) -> SearchOverrides:
    """Returns the non-default options. Exact search counts as a beam search of infinite width.

    >>> get_search_overrides({"strategy": "exact", "alpha": 0, "no_repeat": 2, "temperature": 1.0})
    (('no_repeat', 2),)
    """
    options = {
        name: settings[name] for name in DEFAULT_SEARCH_OPTIONS if settings.get(name) is not None
    }
    return tuple(
        (name, value)
        for name, value in options.items()
        if value != DEFAULT_SEARCH_OPTIONS[name] and (name, value) != ("strategy", "exact")
    )


def strip_metric_paths(settings: Row) -> Row:
    """Returns `settings` with the path of each file that a metric reads reduced to its name.

    >>> strip_metric_paths({"sweep.objects": "../objects.json", "sweep.judge": "me/siglip-1.5"})
    {'sweep.objects': 'objects.json', 'sweep.judge': 'me/siglip-1.5'}
    """
    file_names = {}
    for name, value in settings.items():
        if name.startswith("sweep.") and isinstance(value, str):
            path = Path(value)
            if path.is_absolute() or path.suffix[1:].isalpha():
                file_names[name] = path.name
    return settings | file_names


def index_by_stage(results: Iterable[Result]) -> dict[str, Result]:
    """Returns one result of the final sweep for each stage."""
    by_stage = {result.key.stage: result for result in results if result.sweep == FINAL_SWEEP_NAME}
    if not by_stage:
        raise ValueError(f"{FINAL_SWEEP_NAME}/sweep.csv has no rows")
    return by_stage


def _merge_results(first: Result, second: Result) -> Result:
    """Adds the metrics of `second` to `first`, unless their CIDEr differs: another precision can
    generate other captions."""
    if first is second or not math.isclose(first.scores["cider"], second.scores["cider"]):
        return first
    seconds = min(first.scores["seconds"], second.scores["seconds"])
    return dataclasses.replace(
        first,
        scores=second.scores | first.scores | {"seconds": seconds},
        per_image=second.per_image | first.per_image,
        metrics={**second.metrics, **first.metrics},
    )
