"""Rank correlation between caption metrics and human ratings."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from captioner.config import Scoring
from captioner.data import readers
from captioner.data.readers import ImageId
from captioner.data.readers.examples import read_text
from captioner.errors import InputError
from captioner.evaluation.result_files import ReferenceSource
from captioner.metrics import Corpus, bootstrap, scorer
from captioner.metrics.interface import safe_divide


class _RatedCaption(NamedTuple):
    image_id: ImageId
    caption: str
    rating: float


def compute_human_agreement(
    ratings_path: Path, reference_source: ReferenceSource, scoring: Scoring
) -> dict[str, Any]:
    """Returns each metric's Kendall tau-c with human ratings, times 100 (Hessel et al., 2021).

    Each rating is a separate observation, also in CIDEr's document frequencies. Captions that are
    among their image's references are excluded. The bootstrap resamples images, each with all of
    its ratings.
    """
    references, paths_by_id = reference_source.read_references_and_images((), scoring.metrics)
    observations = [
        rated
        for rated in _read_ratings(ratings_path, references)
        if rated.caption not in references[rated.image_id]
    ]
    if len({rated.rating for rated in observations}) < 2:
        raise InputError(
            f"{ratings_path} must contain at least two ratings that differ, excluding captions "
            "that are references of the rated image."
        )
    image_ids, captions, ratings = zip(*observations, strict=True)
    image_paths = [paths_by_id[image_id] for image_id in image_ids] if paths_by_id else None
    corpus = Corpus(image_ids, [references[image_id] for image_id in image_ids], image_paths)
    scores = scorer.Scorer(
        corpus, [*scorer.DEFAULT_METRICS, *scoring.metrics], scoring.plugin_settings
    )(captions)

    # Row 0 of the counts is the observed sample. The other rows are bootstrap resamples.
    unique_ids, image_indices = np.unique(np.array(image_ids, str), return_inverse=True)
    observed_counts = np.ones((1, len(unique_ids)), np.uint8)
    image_counts = np.concatenate(
        [observed_counts, *bootstrap.get_resample_counts(len(unique_ids))]
    )
    observation_counts = image_counts[:, image_indices]
    taus_by_column = {
        column: 100 * compute_kendall_tau_c(column_scores, np.array(ratings), observation_counts)
        for column, column_scores in bootstrap.compute_caption_scores(scores.per_image).items()
        if np.ptp(column_scores)  # a constant column has no correlation
    }
    intervals = {
        column: bootstrap.compute_percentile_interval(taus[1:])
        for column, taus in taus_by_column.items()
    }
    return {
        **dict.fromkeys(scores.corpus),
        **{column: float(taus[0]) for column, taus in taus_by_column.items()},
        "ratings": len(ratings),
        "intervals": intervals,
    }


def compute_kendall_tau_c(
    scores: np.ndarray, ratings: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """Returns Kendall's tau-c for each row of `counts`, the multiplicity of each observation.

    The observations are sorted once, whereas SciPy would sort every resample. Time is proportional
    to the number of distinct scores times the number of distinct ratings.
    """
    unique_scores, score_ranks = np.unique(scores, return_inverse=True)
    unique_ratings, rating_ranks = np.unique(ratings, return_inverse=True)
    table_shape = (len(unique_ratings), len(unique_scores))
    flat_indices = np.ravel_multi_index((rating_ranks, score_ranks), table_shape)

    def compute_tau(weights: np.ndarray) -> np.ndarray:
        contingency = np.bincount(flat_indices, weights, np.prod(table_shape)).reshape(table_shape)
        lower_rated = contingency.cumsum(axis=0) - contingency
        # Of the observations with a lower rating: those with a lower score minus those with a
        # higher one.
        net_concordant = (
            2 * lower_rated.cumsum(axis=1) - lower_rated - lower_rated.sum(axis=1, keepdims=True)
        )
        level_count = min(contingency.any(axis=axis).sum() for axis in (0, 1))
        return safe_divide(
            2 * (contingency * net_concordant).sum() * level_count,
            contingency.sum() ** 2 * (level_count - 1),
        )

    return np.array([compute_tau(weights) for weights in counts])


def _read_ratings(
    path: Path, references: Mapping[ImageId, Sequence[str]]
) -> Iterator[_RatedCaption]:
    """Parses lines of `IMAGE  CAPTION_IMAGE#CAPTION_INDEX  RATING...`, yielding each rating."""
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        if not line.strip():
            continue
        location = f"{path}, line {line_number}"
        try:
            image_name, caption_id, *rating_fields = line.split()
            caption_image_name, caption_index = caption_id.rsplit("#", 1)
            ratings = [float(field) for field in rating_fields]
            if not (ratings and caption_index.isdecimal() and np.isfinite(ratings).all()):
                raise ValueError
            image_id = readers.parse_image_id(image_name)
            caption = references[readers.parse_image_id(caption_image_name)][int(caption_index)]
            if image_id not in references:
                raise KeyError(image_id)
        except (ValueError, TypeError) as error:
            raise InputError(
                f"{location}: it must be an image name, a caption id such as a.jpg#2, and one or "
                f"more finite ratings; got {line!r:.100}."
            ) from error
        except LookupError as error:
            raise InputError(
                f"{location}: the --references lack {image_name} or {caption_id}."
            ) from error
        for rating in ratings:
            yield _RatedCaption(image_id, caption, rating)
