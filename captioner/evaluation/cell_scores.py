"""Computes the search statistics and caption scores of a sweep cell."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from captioner.metrics import bootstrap, diversity
from captioner.metrics.scorer import DEFAULT_METRICS, Scorer
from captioner.metrics.tokenizer import tokenize
from captioner.storage.cells import CaptionSets, Row, SweepCell

if TYPE_CHECKING:  # `compare` reads cells without importing JAX
    from captioner.storage.training_digest import TrainingDataDigest
    from decoding import Hypotheses


def summarize_search(hypotheses: "Hypotheses", unpruned: "Hypotheses", seconds: float) -> SweepCell:
    """Returns a cell with the search statistics, which cannot be recomputed from the captions.

    `unpruned` is the result of the same search without pruning.
    """

    def get_top_values(values: Any) -> list[float | None]:
        """Returns the value of each image's first hypothesis, or None if it is not finite."""
        return [value if math.isfinite(value) else None for value in values[:, 0].tolist()]

    def average_top_values(values: Any) -> float | None:
        finite_values = [value for value in get_top_values(values) if value is not None]
        return float(np.mean(finite_values)) if finite_values else None

    corpus = {
        "mean_log_prob": average_top_values(hypotheses.log_probs),
        "mean_score": average_top_values(hypotheses.scores),
        "unfinished": int((~hypotheses.finished[:, 0]).sum()),
        "certified": int(hypotheses.certified[:, 0].sum()),
        "candidates": average_top_values(hypotheses.expansions),
        "candidates_saved": average_top_values(unpruned.expansions - hypotheses.expansions),
        "seconds": round(seconds, 3),  # so that the CSV and JSON files hold the same value
    }
    per_image = {
        "log_prob": get_top_values(hypotheses.log_probs),
        "certified": hypotheses.certified[:, 0].tolist(),
    }
    return SweepCell(corpus, per_image)


def has_current_scores(cell: SweepCell, scorer: Scorer) -> bool:
    """Returns whether `cell` has every metric of `scorer`, from its current code and settings."""
    return cell.corpus.get("signature") == scorer.signature and all(
        cell.metrics.get(name) == description
        for name, description in scorer.metric_metadata.items()
    )


def score_cell(
    cell: SweepCell,
    caption_sets: CaptionSets,
    scorer: Scorer,
    training_data: "TrainingDataDigest | None",
) -> SweepCell:
    """Returns `cell` with the scores and statistics that are computed from the captions' text.

    Without `training_data`, the column `novel` keeps its stored value.
    """
    captions = [caption_set[0] for caption_set in caption_sets]
    tokenized = list(map(tokenize, captions))
    scores = scorer(captions)
    is_novel = (~training_data.has_captions(tokenized)).tolist() if training_data else None
    interval_columns = _compute_interval_columns(scores.per_image, scorer)
    corpus = {
        **scores.corpus,
        **interval_columns,
        **diversity.compute_degeneration_statistics(tokenized, None),
        "novel": 100 * sum(is_novel) / len(is_novel) if is_novel else cell.corpus.get("novel"),
        "images": len(captions),
        "signature": scorer.signature,
    }
    per_image = {
        "image_id": list(scorer.corpus.ids),
        **{name: statistics.tolist() for name, statistics in scores.per_image.items()},
        "length": list(map(len, tokenized)),
        "repeats": list(map(diversity.has_repetition, tokenized)),
        "novel": is_novel or cell.per_image.get("novel", [None] * len(captions)),
    }
    has_sets = max(map(len, caption_sets)) > 1
    set_scores = _score_caption_sets(caption_sets, scorer) if has_sets else SweepCell({}, {})
    leading_columns = dict.fromkeys([*scores.corpus, *interval_columns])  # fixes the CSV order
    return SweepCell(
        leading_columns | cell.corpus | corpus | set_scores.corpus,
        cell.per_image | per_image | set_scores.per_image,
        {**cell.metrics, **scorer.metric_metadata},
    )


def _compute_interval_columns(per_image: Mapping[str, np.ndarray], scorer: Scorer) -> Row:
    """Returns the bootstrap's `NAME_low` and `NAME_high`, for CIDEr and non-default metrics."""
    default_names = {
        name for metric in DEFAULT_METRICS for name in scorer.metric_metadata[metric]["statistics"]
    }
    selected_statistics = {
        name: statistics
        for name, statistics in per_image.items()
        if name == "cider" or name not in default_names
    }
    columns = {}
    for name, (low, high) in bootstrap.compute_confidence_intervals(selected_statistics).items():
        columns |= {f"{name}_low": low, f"{name}_high": high}
    return columns


def _score_caption_sets(caption_sets: CaptionSets, scorer: Scorer) -> SweepCell:
    """Returns the quality and diversity statistics of each image's set of captions."""
    image_indices = [index for index, captions in enumerate(caption_sets) for _ in captions]
    all_captions = [caption for captions in caption_sets for caption in captions]
    all_ciders = (
        100 * Scorer(scorer.corpus, ["cider"]).score_sentences(image_indices, all_captions)[0]
    )
    ciders_by_image = np.split(all_ciders, np.flatnonzero(np.diff(image_indices)) + 1)
    tokenized_sets = [list(map(tokenize, captions)) for captions in caption_sets]
    quality = {
        "mean_cider": np.array([ciders.mean() for ciders in ciders_by_image]),
        "oracle_cider": np.array([ciders.max() for ciders in ciders_by_image]),
        "ordered": np.array([count_ordered_pairs(ciders) for ciders in ciders_by_image]),
    }
    per_image = {name: values.tolist() for name, values in quality.items()}
    per_image["distinct2"] = [
        diversity.compute_distinct_n(captions, 2) for captions in tokenized_sets
    ]
    return SweepCell(
        bootstrap.compute_corpus_scores(quality)
        | diversity.compute_diversity_statistics(tokenized_sets),
        per_image,
    )


def count_ordered_pairs(scores: np.ndarray) -> tuple[int, int]:
    """Returns the numerator and denominator of the percentage of pairs in descending order.

    Tied pairs are excluded.

    >>> count_ordered_pairs(np.array([3, 1, 2, 2]))
    (300, 5)
    """
    differences = np.triu(scores[:, None] - scores).round(6)
    return 100 * int((differences > 0).sum()), int((differences != 0).sum())
