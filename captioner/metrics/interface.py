"""The metric interface, used by scoring, sweeps, checkpoint selection, rewards and MBR."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from captioner.errors import InputError, format_item_list
from captioner.metrics.tokenizer import Words, tokenize

PerImageStatistics = Mapping[str, np.ndarray]
"""Sufficient statistics by name, with one row per caption. They can be stored and resampled without
the metric's code. For shape `[captions]` the corpus score is the mean; for `[captions, 2]` it is
the sum of column 0 divided by the sum of column 1."""


class MetricUnavailableError(InputError):
    """A metric's external dependency is missing. Its scores are None; other metrics still run."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Corpus:
    """The images to score captions for. Metrics identify an image by its index in `ids`."""

    ids: Sequence[Hashable]
    references: Sequence[Sequence[str]]
    """Each image's reference captions, untokenized."""
    paths: Sequence[Path] | None = None
    _cache: dict[Callable, Any] = dataclasses.field(default_factory=dict, init=False)

    @functools.cached_property
    def words(self) -> list[list[Words]]:
        """Each image's tokenized references, excluding those with no tokens."""
        return [[words for words in map(tokenize, texts) if words] for texts in self.references]

    def image_paths(self, metric: str) -> Sequence[Path]:
        """Returns `paths`, or raises an `InputError` that names `metric` if any file is missing."""
        requirement = f"Metric {metric} requires the image files"
        if self.paths is None:
            raise InputError(f"{requirement}: pass --images=DIRECTORY, or images=[...] in Python.")
        if missing := [path for path in dict.fromkeys(self.paths) if not path.is_file()]:
            raise InputError(
                f"{requirement}. Pass their directory with --images. Not found:"
                f"{format_item_list(missing, 10)}"
            )
        return self.paths

    def shared[Value](self, factory: Callable[["Corpus"], Value]) -> Value:
        """Returns `factory(self)`, cached so that several metrics can reuse it."""
        if factory not in self._cache:
            self._cache[factory] = factory(self)
        return self._cache[factory]


class Metric:
    """Constructed as `Metric(corpus, **settings)`. Its keyword-only parameters are its settings."""

    columns: tuple[str, ...] = ()
    """The names of its scores, with the primary one first. Defaults to the class name."""
    lower_is_better: bool = False
    scale: float = 1
    """The factor already applied to its scores for reporting. Rewards are divided by it."""
    identity: str = ""
    """Any input other than code that affects its scores, such as a file's content. Defaults to its
    settings. Stored scores are compared only if their identities are equal."""

    def __init__(self, corpus: Corpus):
        self.corpus = corpus

    @property
    def statistics(self) -> tuple[str, ...]:
        """The keys of the result of `__call__`."""
        return self.columns

    def __call__(self, images: Sequence[int], captions: Sequence[str]) -> PerImageStatistics:
        """Returns the statistics of `captions`. `images` are corpus indices, and may repeat."""
        raise NotImplementedError

    def each(self, images: Sequence[int], captions: Sequence[str], column: str) -> np.ndarray:
        """Returns the sentence-level score `column` of every caption, for rewards and MBR."""
        statistics = np.asarray(self(images, captions)[column], float)
        return statistics if statistics.ndim == 1 else safe_divide(*statistics.T)


def safe_divide(numerator: np.ndarray | float, denominator: np.ndarray | float) -> np.ndarray:
    """Returns `numerator / denominator`, or 0 where `denominator` is 0."""
    is_nonzero = denominator != 0
    return np.where(is_nonzero, numerator / np.where(is_nonzero, denominator, 1), 0)


def tokenize_captions(captions: Sequence[str]) -> list[Words]:
    """Caches the last result, because consecutive metrics receive the same `captions`."""
    return _tokenize_cached(tuple(captions))


@functools.lru_cache(1)
def _tokenize_cached(captions: tuple[str, ...]) -> list[Words]:
    return list(map(tokenize, captions))
