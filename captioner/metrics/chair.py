"""CHAIR (Rohrbach et al., 2018): the rate of object hallucination in captions."""

import csv
import re
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from captioner.errors import InputError, format_item_list
from captioner.io.files import read_json
from captioner.metrics.interface import Corpus, Metric, PerImageStatistics, tokenize_captions
from captioner.metrics.tokenizer import Words, tokenize

Phrase = tuple[str, ...]

ANIMALS = {"bird", "cat", "dog", "horse", "sheep", "cow", "elephant", "bear", "zebra", "giraffe"}
VEHICLES = {"bicycle", "car", "motorcycle", "airplane", "bus", "train", "truck", "boat"}
_ANIMAL_NOUNS = ANIMALS | {"animal", "animals", "cub", "cubs"}
NOUNS_BY_MODIFIER = {"baby": _ANIMAL_NOUNS, "adult": _ANIMAL_NOUNS, "passenger": VEHICLES}
"""Synonyms of "person" that are modifiers, not mentions, directly before one of these nouns."""
NON_OBJECT_PHRASES = ("train track",)
_PLURAL_SUFFIXES = {"y": "ies", "f": "ves", "fe": "ves", "man": "men", "child": "children"}
_PLURAL_SUFFIXES |= {"person": "people", "mouse": "mice", "goose": "geese", "foot": "feet"}


class Chair(Metric):
    """`chair_s` is the percentage of captions with a hallucinated object, and `chair_i` is the
    percentage of object mentions that are hallucinated. An image's ground-truth objects are its
    labels plus the objects that its references mention."""

    columns = ("chair_s", "chair_i")
    lower_is_better = True
    scale = 100

    def __init__(self, corpus: Corpus, *, objects: str = "", synonyms: str = ""):
        if not objects or not synonyms:
            raise InputError(
                "CHAIR requires --objects (a COCO instances file, or a JSON map from image id to "
                "object labels) and --synonyms (a file with one line of synonyms per object)."
            )
        super().__init__(corpus)
        self.lexicon = Lexicon(Path(synonyms))
        labels_by_image = read_object_labels(objects, corpus.ids)
        object_by_label = {
            label: self.lexicon.get_object(label) for label in set().union(*labels_by_image)
        }
        if unknown_labels := sorted(label for label, name in object_by_label.items() if not name):
            raise InputError(
                f"The synonyms file {synonyms} has no entry for these labels in {objects}:"
                f"{format_item_list(unknown_labels, 10)}"
            )
        self.objects_by_image = [
            {object_by_label[label] for label in labels}.union(
                *map(self.lexicon.find_mentions, references)
            )
            for labels, references in zip(labels_by_image, corpus.words, strict=True)
        ]
        sorted_objects = [sorted(map(str, names)) for names in self.objects_by_image]
        self.identity = repr((sorted_objects, sorted(self.lexicon.object_by_phrase.items())))

    def __call__(self, images: Sequence[int], captions: Sequence[str]) -> PerImageStatistics:
        counts = np.zeros((len(captions), 2))  # hallucinated mentions, all mentions
        for row, image, words in zip(counts, images, tokenize_captions(captions), strict=True):
            mentions = self.lexicon.find_mentions(words)
            hallucinated_count = sum(name not in self.objects_by_image[image] for name in mentions)
            row[:] = hallucinated_count, len(mentions)
        return {"chair_s": 100.0 * (counts[:, 0] > 0), "chair_i": counts * [100, 1]}


class Lexicon:
    """Maps phrases to objects. Each line of the file is a canonical name and its synonyms."""

    def __init__(self, path: Path):
        listed_objects: dict[Phrase, str] = {}
        for synonyms in _read_synonym_lines(path):
            for phrase in synonyms:
                canonical_name = " ".join(synonyms[0])
                if listed_objects.setdefault(phrase, canonical_name) != canonical_name:
                    raise InputError(
                        f"{path} lists {' '.join(phrase)!r} as a synonym of both "
                        f"{listed_objects[phrase]!r} and {canonical_name!r}."
                    )
        if not listed_objects:
            raise InputError(f"The synonyms file {path} contains no object names.")
        listed_objects = {tuple(text.split()): "" for text in NON_OBJECT_PHRASES} | listed_objects
        plural_objects = {
            plural: name
            for phrase, name in listed_objects.items()
            for plural in _generate_plurals(phrase)
        }
        self.object_by_phrase = plural_objects | listed_objects
        self._max_phrase_length = max(map(len, self.object_by_phrase))

    def get_object(self, label: str) -> str | None:
        """Returns the canonical name for an annotation label, or None if it is not listed."""
        return self.object_by_phrase.get(tuple(tokenize(label.replace("_", " "))))

    def find_mentions(self, words: Words) -> list[str]:
        """Returns the canonical name of each object that `words` mention, in order."""
        phrases = self._segment_phrases(words)
        if {"toilet", "toilets"} & set(words):
            phrases = [phrase for phrase in phrases if phrase not in (("seat",), ("seats",))]

        mentions = []
        for phrase, next_phrase in zip(phrases, [*phrases[1:], ("",)], strict=False):
            next_noun = self.object_by_phrase.get(next_phrase, next_phrase[0])
            is_modifier = next_noun in NOUNS_BY_MODIFIER.get(" ".join(phrase), ())
            if self.object_by_phrase.get(phrase) and not is_modifier:
                mentions.append(self.object_by_phrase[phrase])
        return mentions

    def _segment_phrases(self, words: Words) -> list[Phrase]:
        """Segments by longest match, so "hot dog" is not a mention of "dog"."""
        phrases, start = [], 0
        while start < len(words):
            phrase = tuple(words[start : start + self._max_phrase_length])
            while len(phrase) > 1 and phrase not in self.object_by_phrase:
                phrase = phrase[:-1]
            phrases.append(phrase)
            start += len(phrase)
        return phrases


def _read_synonym_lines(path: Path) -> list[list[Phrase]]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        rows = list(csv.reader(re.sub("[;\t]", ",", text).splitlines(), skipinitialspace=True))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (UnicodeError, csv.Error) as error:
        raise InputError(f"Cannot parse {path} as comma-separated UTF-8 text: {error}.") from error
    return [[tuple(words) for words in map(tokenize, row) if words] for row in rows]


def _generate_plurals(phrase: Phrase) -> Iterator[Phrase]:
    """Yields candidate English plurals. Invalid forms are harmless, since they never match."""
    *modifiers, noun = phrase
    yield (*modifiers, f"{noun}s")
    if noun.endswith(("s", "x", "z", "ch", "sh", "o")):
        yield (*modifiers, f"{noun}es")
        yield (*modifiers, f"{noun}{noun[-1]}es")  # busses
    for suffix, plural_suffix in _PLURAL_SUFFIXES.items():
        if noun.endswith(suffix):
            yield (*modifiers, noun.removesuffix(suffix) + plural_suffix)


def read_object_labels(files: str | Path, image_ids: Sequence[Hashable]) -> list[set[str]]:
    """Returns the labels of `image_ids`. `files` is one path, or several separated by commas."""
    paths = [files] if Path(files).exists() else str(files).split(",")
    labels = {}
    for path in map(Path, paths):
        try:
            labels |= _parse_labels(read_json(path))
        except (AttributeError, KeyError, TypeError) as error:
            raise InputError(
                f'{path} must be a COCO instances file, or a map such as {{"42": ["dog", "bed"]}}.'
            ) from error
    # One key scheme must match every image. Mixing schemes could pair an image with wrong labels.
    key_schemes = list(map(str, image_ids)), list(map(_extract_coco_id, image_ids))
    keys = max(key_schemes, key=lambda keys: sum(key in labels for key in keys))
    if missing := [image for image, key in zip(image_ids, keys, strict=True) if key not in labels]:
        raise InputError(
            f"{files} has no labels for {len(missing):,} of {len(image_ids):,} images:"
            f"{format_item_list(missing, 10)}\n"
            f"Example id in the file: {next(iter(labels), None)!r}."
        )
    return [labels[key] for key in keys]


def _parse_labels(content: Any) -> dict[str, set[str]]:
    """Returns labels by image id and, for a COCO instances file, also by file name."""
    if "categories" in content:
        category_names = {category["id"]: category["name"] for category in content["categories"]}
        labels_by_id = {image["id"]: [] for image in content["images"]}
        for instance in content["annotations"]:
            labels_by_id[instance["image_id"]].append(category_names[instance["category_id"]])
        content = labels_by_id | {
            image["file_name"]: labels_by_id[image["id"]]
            for image in content["images"]
            if "file_name" in image
        }
    for labels in content.values():
        if not isinstance(labels, list) or not all(isinstance(label, str) for label in labels):
            raise TypeError(f"Expected a list of strings, got {labels!r:.60}.")
    return {str(image).removesuffix(".0"): set(labels) for image, labels in content.items()}


def _extract_coco_id(image_id: Hashable) -> str:
    """Returns the numeric id in a COCO file name. Any other id is returned as a string.

    >>> _extract_coco_id("val2014/COCO_val2014_000000000042.jpg")
    '42'
    """
    match = re.search(r"(?<!\d)(\d{12})(\.\w+)?$", str(image_id))
    return str(int(match[1])) if match else str(image_id)
