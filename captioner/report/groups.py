"""Seed groups: runs that differ only in their seed, whose results are averaged."""

import dataclasses
import functools
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from captioner.config import Config
from captioner.config.search import DEFAULT_OPTIONS
from captioner.report.estimates import BootstrapSamples, MissingResultError, pool_samples
from captioner.report.measures import COCO_METRIC_TITLES, ScoreColumn, list_score_columns
from captioner.settings import flatten, override
from captioner.storage.results import (
    FINAL_SWEEP_NAME,
    ImageSet,
    Result,
    ResultKey,
    Run,
    SearchOverrides,
    strip_metric_paths,
)

_COUNT_COLUMNS = ("words_used", "empty", "unfinished", "certified", "images")
_POOLED_SETTINGS = ("seed", "sweep.metrics")
"""The settings in which the runs of a group may differ."""
_SPLIT_RULE_SETTINGS = ("copies share a split", "data.rules_version")
"""Ignored when runs are compared: if they have any effect, the splits' digests differ."""


class ResultSelector(NamedTuple):
    """Selects one result from each run of a group."""

    stage: str
    beam_size: float
    alpha: float
    search: SearchOverrides = ()
    weights: str = ""
    """A weights digest. Empty means the stage's best checkpoint."""

    @classmethod
    def from_key(cls, key: ResultKey) -> "ResultSelector":
        return cls(key.stage, key.beam_size, key.alpha, key.search)


@dataclasses.dataclass(frozen=True, eq=False)
class SeedGroup:
    """The results of one or more seeds, on one image set."""

    data: str
    model: str
    runs: tuple[Run, ...]
    images: ImageSet
    """Initially that of the final sweep."""

    @property
    def label(self) -> str:
        return f"{self.data}, {self.model}"

    @property
    def split(self) -> str:
        return self.images.split

    @property
    def corpus(self) -> ImageSet:
        """`images` with the split's digest, which covers their order. Scores of two groups can be
        paired only if this is equal."""
        run_digest = self.runs[0].get_split_digest(self.split)
        return self.images._replace(digest=self.images.digest or run_digest)

    @functools.cached_property
    def selectors(self) -> list[ResultSelector]:
        """The selectors for which every run has a result of its best weights, on these images."""
        first, *others = (
            [
                ResultSelector.from_key(key)
                for key in run.table
                if key.images == self.images and run.is_best_checkpoint(key)
            ]
            for run in self.runs
        )
        return [selector for selector in first if all(selector in other for other in others)]

    @functools.cached_property
    def grid(self) -> list[ResultSelector]:
        """The final sweep's selectors that have results on these images."""
        keys = (result.key for result in self.runs[0].results if result.sweep == FINAL_SWEEP_NAME)
        return [
            selector
            for selector in map(ResultSelector.from_key, keys)
            if selector in self.selectors
        ]

    @property
    def stages(self) -> list[str]:
        return deduplicate(selector.stage for selector in self.grid)

    @property
    def widths(self) -> list[float]:
        return deduplicate(selector.beam_size for selector in self.grid)

    @property
    def finite_widths(self) -> list[float]:
        """`widths` without exact search."""
        return [width for width in self.widths if width < math.inf]

    @property
    def alphas(self) -> list[float]:
        return deduplicate(selector.alpha for selector in self.grid)

    @property
    def default_alpha(self) -> float:
        """The swept alpha that is nearest to the default."""
        return min(self.alphas, key=lambda alpha: abs(alpha - DEFAULT_OPTIONS.alpha))

    @property
    def image_count(self) -> int:
        """The number of images."""
        return self.get_results(self.selectors[0])[0].scores["images"]

    @property
    def stage_pairs(self) -> list[tuple[str, str]]:
        """Each later stage with its baseline: the stage that it started from, or else the first.
        A stage whose best weights are its baseline's has nothing to be compared with."""
        first_stage, *later_stages = self.stages
        pairs = []
        for stage in later_stages:
            parent = self.runs[0].settings.get(f"{stage}.start_from")
            baseline = parent if parent in self.stages else first_stage
            if self.get_digests(stage) != self.get_digests(baseline):
                pairs.append((stage, baseline))
        return pairs

    @functools.cached_property
    def measures(self) -> list[ScoreColumn]:
        """The score columns that at least one selector has in every run."""
        by_column: dict[str, ScoreColumn] = {}
        for first, *others in map(self.get_results, self.selectors):
            for measure in list_score_columns(first):
                if all(measure.is_in(result) for result in others):
                    by_column.setdefault(measure.column, measure)
        return list(by_column.values())

    @property
    def extra_measures(self) -> list[ScoreColumn]:
        """`measures` without those that every sweep computes."""
        return [
            measure
            for measure in self.measures
            if measure.column == "meteor" or measure.column not in COCO_METRIC_TITLES
        ]

    @functools.cached_property
    def validation(self) -> "SeedGroup | None":
        """The same runs on the validation split, if every stage has a beam search there."""
        image_sets = deduplicate(key.images for key in self.runs[0].table)
        for images in image_sets:
            if images.split == "val" and not images.digest:
                group = self.with_images(images)
                beams = (selector for selector in group.grid if selector.beam_size < math.inf)
                if deduplicate(selector.stage for selector in beams) == self.stages:
                    return group
        return None

    def with_images(self, images: ImageSet) -> "SeedGroup":
        return dataclasses.replace(self, images=images)

    def split_by_seed(self) -> list["SeedGroup"]:
        """Returns a group for each run."""
        return [dataclasses.replace(self, runs=(run,)) for run in self.runs]

    def get_digests(self, stage: str) -> list[str]:
        """Returns the digest of the stage's best weights in each run."""
        return [run.stages[stage].key.weights for run in self.runs]

    def is_stalled(self, stage: str) -> bool:
        """Returns whether the stage's best checkpoint is step 0 in any run."""
        return any(run.stages[stage].scores["step"] == "0" for run in self.runs)

    def format_stage_title(self, stage: str) -> str:
        return stage.upper() + "†" * self.is_stalled(stage)

    def get_results(self, selector: ResultSelector) -> list[Result]:
        """Returns the selected result of each run."""
        stage, beam_size, alpha, search, weights = selector
        try:
            digests = [weights] * len(self.runs) if weights else self.get_digests(stage)
            return [
                run.table[ResultKey(stage, digest, self.images, search, beam_size, alpha)]
                for run, digest in zip(self.runs, digests, strict=True)
            ]
        except KeyError as error:
            raise MissingResultError(selector) from error

    def compute_seed_mean(self, column: str, selector: ResultSelector) -> float | None:
        """Returns the mean over seeds, or None if a run lacks `column`."""
        values = [result.scores.get(column) for result in self.get_results(selector)]
        if None in values:
            return None
        mean = float(np.array(values, float).round(4).mean())  # published files have 4 decimals
        return round(mean) if column in _COUNT_COLUMNS else mean

    def get_bootstrap_samples(self, column: str, selector: ResultSelector) -> BootstrapSamples:
        """Returns the bootstrap samples of the mean over seeds."""
        return pool_samples(self.get_results(selector), column)

    def compute_width_gain(
        self, selector: ResultSelector, beam_size: float, column: str = "cider"
    ) -> BootstrapSamples:
        """Returns the score at `beam_size` minus the score at the selector's width."""
        wider = selector._replace(beam_size=beam_size)
        return self.get_bootstrap_samples(column, wider) - self.get_bootstrap_samples(
            column, selector
        )


SeedGroups = Sequence[SeedGroup]


def deduplicate[Item](items: Iterable[Item]) -> list[Item]:
    """Returns `items` without duplicates, in order."""
    return list(dict.fromkeys(items))


def get_short_label(group: SeedGroup, groups: SeedGroups) -> str:
    """Returns the model's name, with the data set only if `groups` have several."""
    return group.label if len({other.data for other in groups}) > 1 else group.model


def get_comparable_settings(run: Run) -> dict[str, Any]:
    """Returns the non-empty settings, with defaults for those that are newer than the run."""
    objectives = {
        name: value for name, value in run.settings.items() if name.endswith(".objective")
    }
    defaults = flatten(override(Config(), objectives))
    settings = json.loads(json.dumps(defaults | strip_metric_paths(run.settings)))
    return {
        name: value
        for name, value in settings.items()
        if value not in ("", None, []) and name not in _SPLIT_RULE_SETTINGS
    }


def group_runs_by_settings(runs: Sequence[Run]) -> list[SeedGroup]:
    """Pools runs that differ only in their seed, keeping their order.

    A run that occurs twice counts once, and its workdir is preferred to a published copy. If equal
    settings and seed gave different weights, something unrecorded changed, and no run with those
    settings is pooled.
    """
    runs_by_settings: dict[tuple, dict[tuple, Run]] = defaultdict(dict)
    for run in runs:
        settings = get_comparable_settings(run) | dict.fromkeys(_POOLED_SETTINGS)
        matches = runs_by_settings[json.dumps(settings, sort_keys=True), run.results[0].key.images]
        identity = (run.settings["seed"], *(result.key.weights for result in run.stages.values()))
        if identity not in matches or not matches[identity].results[0].cell:
            matches[identity] = run
    pools = []
    for matches in runs_by_settings.values():
        if len({seed for seed, *_ in matches}) == len(matches):
            pools.append(tuple(matches[identity] for identity in sorted(matches)))
        else:
            pools += [(run,) for run in matches.values()]
    return [
        SeedGroup(pool[0].data, _get_model_name(pool, pools), pool, pool[0].results[0].key.images)
        for pool in pools
    ]


def _get_model_name(pool: Sequence[Run], pools: Sequence[Sequence[Run]]) -> str:
    """Returns `model.kind` and, if another pool on this data has it too, every seed's directory."""
    data, kind = pool[0].data, pool[0].settings["model.kind"]
    directories = [
        run.directory
        for other in pools
        for run in other
        if (run.data, run.settings["model.kind"]) == (data, kind)
    ]
    if len(directories) == len(pool):
        return kind
    return f"{kind} ({', '.join(get_unique_suffix(run.directory, directories) for run in pool)})"


def get_unique_suffix(path: Path, paths: Sequence[Path]) -> str:
    """Returns the shortest suffix of `path` that no other of `paths` has.

    >>> get_unique_suffix(Path("old/runs/a"), [Path("new/runs/a"), Path("old/runs/b")])
    'old/runs/a'
    """
    parts = path.resolve().parts
    other_parts = {other.resolve().parts for other in paths} - {parts}
    length = 1
    while any(other[-length:] == parts[-length:] for other in other_parts):
        length += 1
    return "/".join(parts[-length:])
