"""The public scoring API, `score` and `compare`, on plain strings."""

from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

from captioner.errors import InputError, format_item_list
from captioner.io.console import log_info
from captioner.metrics import bootstrap
from captioner.metrics.interface import Corpus
from captioner.metrics.scorer import DEFAULT_METRICS, Scorer, get_metric_defaults

Candidates = Sequence[str] | Mapping[Any, str]
References = Sequence[Sequence[str]] | Mapping[Any, Sequence[str]]
Images = Sequence[str | Path] | Mapping[Any, str | Path]


def score(
    candidates: Candidates,
    references: References,
    *,
    meteor: bool = False,
    metrics: Sequence[str] = (),
    images: Images | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Returns BLEU-1 to 4, ROUGE-L and CIDEr-D times 100, with 95% intervals and a signature.

    `candidates` has one caption per image, and `references` a list of captions per image. Both are
    lists, or both are dictionaries by image id. `metrics` names additional metrics, `settings` are
    their keyword arguments, and `images` has the image paths for metrics that require them.
    `meteor=True` adds METEOR, whose score is None without Java.

    >>> scores = score(["A red kite.", "Two cats"], [["a red kite"], ["two dogs", "some pets"]])
    >>> round(scores["bleu1"]), scores["images"]
    (80, 2)
    """
    corpus, (captions,) = align_captions(references, images, candidates)
    scorer = _build_scorer(corpus, meteor, metrics, settings)
    scores = scorer(captions)
    return scores.corpus | {
        "images": len(corpus.ids),
        "reference_images": len(references),
        "intervals": bootstrap.compute_confidence_intervals(scores.per_image),
        "signature": _get_signature(scorer),
    }


def compare(
    first: Candidates,
    second: Candidates,
    references: References,
    *,
    meteor: bool = False,
    metrics: Sequence[str] = (),
    images: Images | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Runs a paired bootstrap test on two systems' captions for the same images.

    Returns, per column, both scores, their `difference` (second minus first), its 95% `interval`
    and the two-sided `p` value. The other arguments are as in `score`.
    """
    corpus, systems = align_captions(references, images, first, second)
    scorer = _build_scorer(corpus, meteor, metrics, settings)
    first_scores, second_scores = map(scorer, systems)
    tests = dict.fromkeys(first_scores.corpus)  # unavailable metrics remain None
    tests |= bootstrap.run_paired_test(first_scores.per_image, second_scores.per_image)
    return tests | {"images": len(corpus.ids), "signature": _get_signature(scorer)}


def _build_scorer(corpus: Corpus, meteor: bool, metrics: Sequence[str], settings: dict) -> Scorer:
    names = [*DEFAULT_METRICS, "meteor"] if meteor else [*DEFAULT_METRICS]
    names += [metrics] if isinstance(metrics, str) else metrics
    if unknown := settings.keys() - get_metric_defaults(names).keys():
        raise InputError(f"Unknown setting {min(unknown)} for the metrics {', '.join(names)}.")
    return Scorer(corpus, names, settings)


def _get_signature(scorer: Scorer) -> str:
    return scorer.signature + ("|meteor:1.5" if "meteor" in scorer.metric_metadata else "")


def align_captions(
    references: References, images: Images | None, *systems: Candidates
) -> tuple[Corpus, list[list[str]]]:
    """Returns the corpus of scorable images, and each system's captions in corpus order."""
    for system in systems:
        if isinstance(system, Mapping) != isinstance(references, Mapping):
            raise InputError("Captions and references must both be lists or both be dictionaries.")
        if not isinstance(system, Mapping) and len(system) != len(references):
            raise InputError(
                f"Length mismatch: {len(system):,} captions, {len(references):,} reference sets."
            )
    references_by_id = _index_by_id(references)
    systems_by_id = list(map(_index_by_id, systems))
    first_system = systems_by_id[0]
    _require_ids(first_system, references_by_id, "references")
    for other_system in systems_by_id[1:]:
        if unpaired := sorted(first_system.keys() ^ other_system.keys(), key=str):
            raise InputError(
                f"These image ids occur in only one system:{format_item_list(unpaired)}"
            )
    paths_by_id = None if images is None else _index_by_id(images)
    if paths_by_id is not None:
        _require_ids(first_system, paths_by_id, "files")

    corpus = _build_corpus(list(first_system), references_by_id, paths_by_id)
    if not all(corpus.words):
        ids = [image for image, words in zip(corpus.ids, corpus.words, strict=True) if words]
        log_info(
            f"Images skipped because their references are empty: {len(corpus.ids) - len(ids):,}."
        )
        corpus = _build_corpus(ids, references_by_id, paths_by_id)
    scored_count, total_count = len(corpus.ids), len(references_by_id)
    if scored_count < total_count:
        log_info(f"Scoring {scored_count:,} of the {total_count:,} images that have references.")
    captions = [[system[image] for image in corpus.ids] for system in systems_by_id]
    return corpus, list(map(_validate_captions, captions))


def _build_corpus(ids: list, references_by_id: Mapping, paths_by_id: Mapping | None) -> Corpus:
    references = []
    for image in ids:
        texts = references_by_id[image]
        references.append(_validate_captions([texts] if isinstance(texts, str) else texts))
    paths = None if paths_by_id is None else [Path(paths_by_id[image]) for image in ids]
    return Corpus(ids, references, paths)


def _require_ids(required: Mapping, available: Mapping, description: str) -> None:
    if missing := [image for image in required if image not in available]:
        message = f"There are no {description} for these images:{format_item_list(missing, 10)}"
        if available:
            message += f"\nThe {description} have ids such as {next(iter(available))!r}."
        raise InputError(message)


def _index_by_id(items: Sequence | Mapping) -> Mapping[Hashable, Any]:
    if isinstance(items, str | Path):
        raise InputError(f"Expected a list or dictionary with one entry per image: {items!r:.60}.")
    return items if isinstance(items, Mapping) else dict(enumerate(items))


def _validate_captions(captions: Sequence) -> list[str]:
    for caption in captions:
        if not isinstance(caption, str):
            raise InputError(f"A caption must be a string, got {caption!r:.60}.")
    return list(captions)
