"""The metric registry, and `Scorer`, which applies named metrics to one corpus."""

import functools
import hashlib
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from captioner.config import plugins
from captioner.errors import InputError
from captioner.io.console import log_info
from captioner.metrics import plugin_metric, tokenizer
from captioner.metrics.bootstrap import compute_corpus_scores
from captioner.metrics.coco_metrics import CiderD
from captioner.metrics.interface import Corpus, Metric, MetricUnavailableError

DEFAULT_METRICS = ("bleu", "rouge_l", "cider")
BUILT_IN = {
    "bleu": "captioner.metrics.coco_metrics:Bleu",
    "rouge_l": "captioner.metrics.coco_metrics:RougeL",
    "cider": "captioner.metrics.coco_metrics:CiderD",
    "meteor": "captioner.metrics.meteor:Meteor",
    "chair": "captioner.metrics.chair:Chair",
    "image_text": "captioner.metrics.image_text:ImageText",
    "unsupported": "captioner.metrics.unsupported_words:UnsupportedWords",
}
COCO_VERSION = "coco-1.2"
"""The pycocoevalcap version that BLEU, ROUGE-L and CIDEr-D reproduce."""


class Scores(NamedTuple):
    corpus: dict[str, Any]
    """Corpus-level scores by column; None for an unavailable metric."""
    per_image: dict[str, np.ndarray]
    """The sufficient statistics of those scores."""


def get_metric_defaults(names: Sequence[str]) -> dict[str, Any]:
    """Returns the default value of every setting of the metrics `names`."""
    defaults: dict[str, Any] = {}
    for name in names:
        for setting, default in plugins.get_plugin_defaults(
            _load_metric(_resolve_name(name))
        ).items():
            if defaults.setdefault(setting, default) != default:
                raise InputError(
                    f"Setting {setting} has conflicting defaults among the metrics "
                    f"{', '.join(names)}: {defaults[setting]!r} and {default!r}. Rename one."
                )
    return defaults


def get_metric_columns(name: str) -> tuple[str, ...]:
    """Returns all columns of the metric that `name` refers to."""
    return plugin_metric.get_columns(name, _load_metric(_resolve_name(name)))


def may_require_images(names: Sequence[str]) -> bool:
    """Whether any of the metrics `names` may require image paths, which are slow to resolve."""
    return any(name == "image_text" or name not in BUILT_IN for name in map(_resolve_name, names))


class Scorer:
    """Applies metrics to one corpus, whose references are preprocessed only once.

    Each of `names` is a metric, a built-in column (`bleu1`, `chair_i`), or `FILE.py:NAME`. Each
    metric receives the entries of `settings` that match its keyword-only parameters.

    >>> scorer = Scorer(Corpus([7, 8], [["A red kite."], ["Two cats."]]), ["rouge_l"])
    >>> scorer(["a red kite", "a dog"]).corpus
    {'rouge_l': 50.0}
    >>> scorer.score_sentences([1, 1], ["two cats", "two dogs"]).tolist()
    [[1.0, 0.5]]
    """

    def __init__(
        self,
        corpus: Corpus,
        names: Sequence[str] = DEFAULT_METRICS,
        settings: Mapping[str, Any] = {},
    ):
        self.corpus, self._names = corpus, tuple(names)
        self._metrics: dict[str, Metric] = {}
        self._unavailable_errors: dict[str, MetricUnavailableError] = {}
        self.metric_metadata: dict[str, dict[str, Any]] = {}
        """Per metric, the metadata that is stored with a result to interpret its statistics."""
        for name in dict.fromkeys(map(_resolve_name, names)):
            try:
                self._add_metric(name, settings)
            except MetricUnavailableError as error:
                log_info(str(error))
                self._unavailable_errors[name] = error

    def __call__(self, captions: Sequence[str]) -> Scores:
        """Scores one caption per corpus image, in corpus order."""
        if len(captions) != len(self.corpus.ids):
            raise ValueError(
                f"Expected {len(self.corpus.ids)} captions, one per image, got {len(captions)}."
            )
        per_image = {}
        for metric in self._metrics.values():
            per_image |= dict(metric(range(len(captions)), captions))
        unavailable = [
            column for name in self._unavailable_errors for column in get_metric_columns(name)
        ]
        return Scores(compute_corpus_scores(per_image) | dict.fromkeys(unavailable), per_image)

    @property
    def column(self) -> str:
        """The column that `names[0]` refers to."""
        return self._resolve_column(self._names[0])[1]

    @property
    def sign(self) -> int:
        """-1 if lower values of `column` are better, otherwise 1."""
        return _get_sign(self._resolve_column(self._names[0])[0])

    def score_sentences(self, images: Sequence[int], captions: Sequence[str]) -> np.ndarray:
        """Returns sentence-level scores as `[names, captions]`, for use as rewards or utilities.

        Scores are divided by the metric's `scale`, and negated if lower is better.
        """
        images, rows = np.asarray(images, int).tolist(), []
        for metric, column in map(self._resolve_column, self._names):
            rows.append(_get_sign(metric) * metric.each(images, captions, column) / metric.scale)
        return np.array(rows)

    def compute_human_cider(self) -> np.ndarray:
        """Returns each image's leave-one-out reference CIDEr-D; `inf` if it has one reference."""
        cider = self._metrics.get("cider")
        if not isinstance(cider, CiderD):
            cider = CiderD(self.corpus)
        return cider.score_leave_one_out()

    @functools.cached_property
    def signature(self) -> str:
        """Scores are comparable only if their signatures are equal. `df` is an order-independent
        checksum of the references, which determine CIDEr's document frequencies."""
        documents = ["\n".join(sorted(map(" ".join, captions))) for captions in self.corpus.words]
        checksum = sum(zlib.crc32(text.encode(errors="replace")) for text in documents) % 2**32
        return (
            f"tok:{tokenizer.get_signature(''.join(documents))}|metrics:{COCO_VERSION}"
            f"|df:refs-{checksum:08x}|images:{len(documents)}"
        )

    def _add_metric(self, name: str, settings: Mapping[str, Any]) -> None:
        factory = _load_metric(name)
        defaults = plugins.get_plugin_defaults(factory)
        metric_settings = {key: settings.get(key, default) for key, default in defaults.items()}
        if name in BUILT_IN:
            metric = factory(self.corpus, **metric_settings)
        else:
            metric = plugin_metric.PluginMetric(name, factory, self.corpus, metric_settings)
        for other_name, other_metric in self._metrics.items():
            if duplicates := set(other_metric.columns) & set(metric.columns):
                raise InputError(
                    f"Metrics {other_name} and {name} both define the column {min(duplicates)}."
                )
        source = (
            plugins.strip_plugin_directory(name),
            "" if name in BUILT_IN else plugins.fingerprint_plugin(name),
            metric.identity or metric_settings,
        )
        self._metrics[name] = metric
        self.metric_metadata[name if name in BUILT_IN else metric.columns[0]] = {
            "identity": hashlib.sha256(ascii(source).encode()).hexdigest()[:12],
            "statistics": list(metric.statistics),
            "columns": list(metric.columns),
            "lower_is_better": metric.lower_is_better,
        }

    def _resolve_column(self, name: str) -> tuple[Metric, str]:
        metric_name = _resolve_name(name)
        if metric_name in self._unavailable_errors:
            raise self._unavailable_errors[metric_name]
        metric = self._metrics[metric_name]
        return metric, metric.columns[0] if name == metric_name else name


def _resolve_name(name: str) -> str:
    """Maps a built-in column name to its metric's name. Any other `name` is returned unchanged."""
    if name in BUILT_IN:
        return name
    return next((metric for metric in BUILT_IN if name in _load_metric(metric).columns), name)


def _load_metric(name: str) -> Any:
    """Returns the class or function of the metric `name`."""
    factory = plugins.load_plugin("metric", name, BUILT_IN)
    if name not in BUILT_IN:
        plugin_metric.validate_plugin(name, factory)
    return factory


def _get_sign(metric: Metric) -> int:
    return -1 if metric.lower_is_better else 1
