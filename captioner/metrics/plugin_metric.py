"""Adapts a plugin function or class to `Metric`, and validates its results."""

import contextlib
import inspect
import re
from collections.abc import Callable, Generator, Sequence
from typing import Any

import numpy as np

from captioner.config import plugins
from captioner.errors import InputError
from captioner.metrics.interface import Corpus, Metric, PerImageStatistics, tokenize_captions

RESERVED_COLUMNS = re.compile(
    r"""
      run | seed | model | data | checkpoint | weights | stage | step | split | cell | seconds
    | strategy | beam_size | alpha | image_id | images | reference_images | signature | intervals
    | caption | length | log_prob | mean_(length|log_prob|score|cider) | oracle_cider
    | words_used | distinct[12]? | self_bleu | novel | repeats | dangling | empty | unfinished
    | certified | candidates(_saved)? | metrics | ratings | .+_(low|high)
    | bleu[1-4]? | rouge_l | cider | meteor | chair(_[si])? | (ref_)?image_text | retrieval
    | unsupported | weights_digest
    """,
    re.VERBOSE,
)
"""The built-in column names of scores, sweeps and reports."""


def validate_plugin(name: str, plugin: Any) -> None:
    """Checks the signature and the column names of `plugin` without running it."""
    if not _has_metric_signature(plugin):
        raise InputError(
            f"Metric {name} must be a function (caption, references) or a subclass of "
            "captioner.metrics.Metric. Settings must be keyword-only parameters with defaults."
        )
    _validate_columns(name, get_columns(name, plugin))


def get_columns(name: str, metric: Any) -> tuple[str, ...]:
    """Returns `metric.columns`, or by default the `NAME` of `FILE.py:NAME`."""
    columns = getattr(metric, "columns", ()) or name.rpartition(":")[2]
    return (columns,) if isinstance(columns, str) else tuple(columns)


class PluginMetric(Metric):
    """Wraps a `Metric` subclass, or a function `(caption, references[, image])`."""

    def __init__(self, name: str, plugin: Any, corpus: Corpus, settings: dict[str, Any]):
        self._name = name
        with self._wrap_errors():
            if inspect.isclass(plugin):
                self._metric = plugin(corpus, **settings)
            else:
                self._metric = _FunctionMetric(name, plugin, corpus, settings)
        self.columns = get_columns(name, self._metric)
        _validate_columns(name, self.columns)
        self.lower_is_better = bool(getattr(plugin, "lower_is_better", False))
        self.lower_is_better |= bool(self._metric.lower_is_better)
        self.scale, self.identity = self._metric.scale, str(self._metric.identity)

    def __call__(self, images: Sequence[int], captions: Sequence[str]) -> PerImageStatistics:
        with self._wrap_errors():
            result: Any = self._metric(images, captions)
        if not hasattr(result, "keys") or set(result) != set(self.columns):
            raise InputError(
                f"Metric {self._name} must return a dictionary with the keys "
                f"{', '.join(self.columns)}, got {result!r:.60}."
            )
        return {column: self._validate_values(result[column], captions) for column in self.columns}

    def each(self, images: Sequence[int], captions: Sequence[str], column: str) -> np.ndarray:
        if type(self._metric).each is Metric.each:
            return super().each(images, captions, column)
        with self._wrap_errors():
            values = self._metric.each(images, captions, column)
        return self._validate_values(values, captions)

    def _validate_values(self, values: Any, captions: Sequence[str]) -> np.ndarray:
        """Returns `values` as a finite float array of shape `[captions]` or `[captions, 2]`."""
        valid_shapes = (len(captions),), (len(captions), 2)
        with contextlib.suppress(ValueError):  # ragged rows
            array = np.asarray(values)
            if array.shape in valid_shapes and _is_finite_array(array):
                return array.astype(float)
        if isinstance(values, list | np.ndarray) and np.iterable(values):
            for value, caption in zip(values, captions, strict=False):
                if not _is_finite_number(value) and not _is_finite_pair(value):
                    raise _make_value_error(self._name, value, caption)
        raise InputError(
            f"Metric {self._name} must return a number or a (numerator, denominator) pair for each "
            f"of {len(captions):,} captions, got {values!r:.60}."
        )

    @contextlib.contextmanager
    def _wrap_errors(self) -> Generator[None]:
        """Re-raises a plugin's exception as an `InputError` with its line number."""
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            paths = plugins.get_plugin_files(self._name)
            reason = plugins.format_plugin_error(error, paths[0]) if paths else repr(error)
            raise InputError(f"Metric {self._name} failed: {reason}") from error


class _FunctionMetric(Metric):
    def __init__(self, name: str, function: Callable, corpus: Corpus, settings: dict[str, Any]):
        super().__init__(corpus)
        self._name, self._function, self._settings = name, function, settings
        self._paths = corpus.image_paths(name) if _has_image_parameter(function) else None
        self.columns = get_columns(name, function)

    def __call__(self, images: Sequence[int], captions: Sequence[str]) -> PerImageStatistics:
        scores = []
        for image, words in zip(images, tokenize_captions(captions), strict=True):
            caption, *references = map(" ".join, (words, *self.corpus.words[image]))
            image_argument = {} if self._paths is None else {"image": self._paths[image]}
            score = self._function(caption, references, **image_argument, **self._settings)
            if not _is_finite_number(score):
                raise _make_value_error(self._name, score, caption)
            scores.append(float(score))
        return {self.columns[0]: np.array(scores)}


def _has_metric_signature(plugin: Any) -> bool:
    if inspect.isclass(plugin):
        return issubclass(plugin, Metric)
    try:
        image_argument = {"image": None} if _has_image_parameter(plugin) else {}
        inspect.signature(plugin).bind("", [], **image_argument)
    except TypeError:
        return False
    return True


def _has_image_parameter(function: Callable) -> bool:
    parameter = inspect.signature(function).parameters.get("image")
    return parameter is not None and parameter.kind is parameter.POSITIONAL_OR_KEYWORD


def _validate_columns(name: str, columns: Sequence[str]) -> None:
    for column in columns:
        if not (isinstance(column, str) and column.isidentifier()):
            raise InputError(f"Column {column!r} of metric {name} is not a valid identifier.")
        if RESERVED_COLUMNS.fullmatch(column):
            raise InputError(f"Column {column!r} of metric {name} is a reserved name. Rename it.")


def _is_finite_array(array: np.ndarray) -> bool:
    return array.dtype.kind in "biuf" and bool(np.isfinite(array).all())


def _is_finite_number(value: Any) -> bool:
    return not np.iterable(value) and _is_finite_array(np.asarray(value))


def _is_finite_pair(value: Any) -> bool:
    return np.iterable(value) and len(value) == 2 and all(map(_is_finite_number, value))


def _make_value_error(name: str, value: Any, caption: str) -> InputError:
    value = value.item() if isinstance(value, np.generic) else value
    return InputError(
        f"Metric {name} returned {value!r:.60} for {caption!r:.100}; expected a finite number."
    )
