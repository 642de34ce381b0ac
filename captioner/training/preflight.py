"""Statistics and problems of a data set, before training. Problems are listed, not raised."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from captioner.config import PRETRAINED, SPLITS, Data, Model
from captioner.data.dataset import Dataset, compares_content, describe_small_split, open_dataset
from captioner.data.readers.examples import ValidationIssue
from captioner.data.signatures import load_signatures
from captioner.encoders import load_encoder
from captioner.encoders.cache import FeatureCache
from captioner.errors import InputError
from captioner.io.console import log_info
from captioner.metrics.tokenizer import tokenize
from captioner.models.caption_lengths import choose_max_length, count_subwords
from captioner.models.vocabulary import Vocabulary
from captioner.runtime import precision
from captioner.training.recipe import prefers_pretrained

Report = dict[str, Any]


def build_report(data: Data, model: Model | None = None) -> Report:
    """Returns the output of `check`, for `model` or else the model that training would select.

    `images` and `captions` count the annotations; `splits` counts what training would use.
    """
    dataset = open_dataset(data)
    references, problems = _validate_examples(dataset)
    image_counts = Counter(dataset.splits[path] for path in references)
    captions: dict[str, list[list[str]]] = {name: [] for name in SPLITS}
    for path, texts in references.items():
        captions[dataset.splits[path]] += map(tokenize, texts)
    vocabulary = Vocabulary.from_captions(captions["train"], data.min_word_count)
    training_references = [
        texts for path, texts in references.items() if dataset.splits[path] == "train"
    ]
    model, token_counts = _count_tokens(training_references, model)
    max_length = data.max_length or choose_max_length(model, token_counts)

    problems.sort(key=lambda problem: (not problem.is_fatal, problem.location))
    entries = [_describe_problem(problem) for problem in problems]
    fatal_entry = {"file": str(dataset.name), "line": None, "fatal": True}
    for name in SPLITS:
        if image_counts[name] < 2:
            message = describe_small_split(dataset.name, name, image_counts[name])
            entries.append(fatal_entry | {"kind": "small_split", "message": message})
    if captions["train"] and not vocabulary.regular_words and not model.is_pretrained:
        message = f"No word occurs {data.min_word_count} times. Lower data.min_word_count."
        entries.append(fatal_entry | {"kind": "no_words", "message": message})

    rows = [row for examples in dataset.examples.values() for row in examples]
    word_counts = [len(words) for name in SPLITS for words in captions[name]]
    return {
        "images": len(dataset.examples),
        "captions": sum(bool(text) for row in rows for text in row.captions),
        "splits": {
            name: {
                "images": image_counts[name],
                "captions": len(captions[name]),
                "drawn": name in dataset.drawn_splits,
            }
            for name in SPLITS
        },
        "captions_per_image": _summarize_counts([len(texts) for texts in references.values()]),
        "caption_lengths": _summarize_counts(word_counts),
        "length_unit": "subwords" if model.is_pretrained else "words",
        "max_length": max_length,
        "captions_over_max_length": sum(count > max_length for count in token_counts),
        "vocabulary": {
            "words": len(vocabulary.regular_words),
            "training_words": len({word for words in captions["train"] for word in words}),
            "coverage": {name: _compute_coverage(vocabulary, captions[name]) for name in SPLITS},
        },
        "problem_counts": dict(Counter(entry["kind"] for entry in entries)),
        "problems": entries,
    }


def _validate_examples(dataset: Dataset) -> tuple[dict[Path, list[str]], list[ValidationIssue]]:
    """Returns the captions of each usable image, and every problem that has a location."""
    data = dataset.data
    references, problems = dataset.collect_captions(SPLITS)
    cache = FeatureCache(load_encoder(data), precision.resolve_precision("auto"))
    cache.add_file_keys(dataset.file_keys)
    kind = "skipped_image" if data.skip_bad_images else "bad_image"
    for path, error in cache.find_unreadable_images(list(references)).items():
        problems.append(
            ValidationIssue(kind, dataset.examples[path][0].location, f"{path}: {error}")
        )
        del references[path]
    file_keys = {path: cache.get_file_key(path) for path in references}
    signatures = load_signatures(file_keys) if compares_content(data) else {}
    duplicates = dataset.find_cross_split_duplicates(file_keys, signatures)
    return references, [*problems, *dataset.problems, *duplicates]


def _count_tokens(references: list[list[str]], model: Model | None) -> tuple[Model, list[int]]:
    """Returns the model that is counted for, and each caption's token count, including EOS."""
    texts = [text for image_references in references for text in image_references]
    if model and model.is_pretrained:
        return model, count_subwords(model, texts)
    if not model and prefers_pretrained(references):
        pretrained_model = Model(kind=PRETRAINED)
        try:
            return pretrained_model, count_subwords(pretrained_model, texts)
        except InputError as error:
            log_info(
                f"Counting words, since the pretrained model's tokenizer is unavailable: {error}"
            )
    return model or Model(), [len(tokenize(text)) + 1 for text in texts]


def _describe_problem(problem: ValidationIssue) -> Report:
    file, number, list_key = problem.location
    location = {"line": number} if list_key is None else {"line": None, "entry": number}
    details = {"kind": problem.kind, "fatal": problem.is_fatal, "message": problem.message}
    return {"file": str(file), **location, **details}


def _summarize_counts(counts: Sequence[int]) -> dict[str, float]:
    if not counts:
        return {}
    median, mean = float(np.median(counts)), round(float(np.mean(counts)), 2)
    return {"min": min(counts), "median": median, "mean": mean, "max": max(counts)}


def _compute_coverage(vocabulary: Vocabulary, captions: list[list[str]]) -> float | None:
    """Returns the percentage of the word tokens in `captions` that are in `vocabulary`."""
    word_counts = Counter(word for words in captions for word in words)
    known_count = sum(word_counts[word] for word in vocabulary.regular_words)
    return round(100 * known_count / word_counts.total(), 2) if word_counts else None
