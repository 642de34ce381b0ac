"""Annotations grouped by image and split, and validated splits that are ready to encode."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from captioner.config import SPLITS, Data
from captioner.data.duplicates import group_duplicates
from captioner.data.readers import ImageId, apply_path_splits, locate_files, read_annotations
from captioner.data.readers.examples import Example, ValidationIssue, report_issues
from captioner.data.scenes import generate_scenes
from captioner.data.signatures import load_signatures, make_exact_signature, read_file_keys
from captioner.data.splits import assign_splits, group_identical_files
from captioner.errors import InputError, format_item_list
from captioner.io.console import log_info
from captioner.metrics.tokenizer import tokenize

if TYPE_CHECKING:  # imports JAX, which is slow
    from captioner.encoders.cache import FeatureCache

FORMAT_VERSION = 1
"""Of `split.json`."""
BYTE_RULES_VERSION, CONTENT_RULES_VERSION = 2, 3
"""The first `data.rules_version` whose splits group identical files, and duplicate images."""


class Split(NamedTuple):
    """Readable images that each have at least one caption."""

    ids: list[ImageId]
    paths: list[Path]
    references: list[list[str]]
    """Each image's raw captions, without those that have no words."""
    keys: list[bytes]
    """The SHA-256 of each image's file."""
    digest: str
    """Changes whenever an image or a caption does."""
    signatures: tuple[bytes, ...] = ()
    """Each image's perceptual signature. Empty if images are compared only by `keys`."""

    @classmethod
    def from_columns(
        cls,
        ids: list[ImageId],
        paths: list[Path],
        references: list[list[str]],
        keys: list[bytes],
        signatures: Iterable[bytes] = (),
    ) -> Split:
        content = json.dumps([ids, references]).encode() + b"".join(keys)
        digest = hashlib.sha256(content).hexdigest()[:16]
        return cls(ids, paths, references, keys, digest, tuple(signatures))

    def select_images(self, indices: Iterable[int]) -> Split:
        """Returns the images at `indices`, in that order, with a new digest."""
        indices = list(indices)

        def select[Item](column: Sequence[Item]) -> list[Item]:
            return [column[index] for index in indices]

        return Split.from_columns(
            select(self.ids),
            select(self.paths),
            select(self.references),
            select(self.keys),
            select(self.signatures) if self.signatures else (),
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dataset:
    """Annotations by image file, before the images are validated."""

    data: Data
    name: Path
    image_directory: Path
    examples: dict[Path, list[Example]]
    splits: dict[Path, str]
    """Each image's split name. Excluded images are absent."""
    drawn_splits: list[str]
    """Names of the splits that the annotations lack, and that `data.split_seed` determined."""
    problems: list[ValidationIssue]
    file_keys: dict[Path, bytes]
    """The SHA-256 of each file that was read to draw those splits."""

    def load(self, names: Sequence[str], cache: FeatureCache) -> dict[str, Split]:
        """Validates every image of the splits in `names`, before any image is encoded."""
        captions, caption_problems = self.collect_captions(names)
        report_issues(self.problems + caption_problems)
        if self.drawn_splits:
            counts = Counter(self.splits.values())
            log_info(
                f"{self.name} gives no {' or '.join(self.drawn_splits)} split, so the images "
                f"are split by data.split_seed={self.data.split_seed}: "
                f"{', '.join(f'{counts[name]:,} {name}' for name in SPLITS)}."
            )
        cache.add_file_keys(self.file_keys)
        if unreadable := cache.find_unreadable_images(list(captions)):
            self._report_unreadable_images(unreadable, len(captions))
        file_keys = {path: cache.get_file_key(path) for path in captions if path not in unreadable}
        signatures = load_signatures(file_keys) if compares_content(self.data) else {}
        report_issues(self.find_cross_split_duplicates(file_keys, signatures))

        splits = {}
        for name in names:
            paths = [path for path in file_keys if self.splits[path] == name]
            if len(paths) < 2:
                raise InputError(describe_small_split(self.name, name, len(paths)))
            # A resumed run must validate on the same images as the checkpoints that it has scored.
            is_frozen = name == "val" and self.data.rules_version < CONTENT_RULES_VERSION
            splits[name] = Split.from_columns(
                ids=[self.examples[path][0].id for path in paths],
                paths=paths,
                references=[captions[path] for path in paths],
                keys=[file_keys[path] for path in paths],
                signatures=[signatures[path] for path in paths if signatures and not is_frozen],
            )
        return splits

    def get_references(self, names: Collection[str]) -> dict[Path, list[str]]:
        """Returns the captions of the splits in `names`. Their images need not exist."""
        return self.collect_captions(names)[0]

    def collect_captions(
        self, names: Collection[str]
    ) -> tuple[dict[Path, list[str]], list[ValidationIssue]]:
        """Returns the usable captions of the splits in `names`, and a problem for each omission."""
        captions, problems = defaultdict(list), []
        for path, examples in self.examples.items():
            if self.splits.get(path) not in names:
                continue
            for example in examples:
                for text in example.captions:
                    if _has_words(text):
                        captions[path].append(text)
                    else:
                        message = f"{example.file} has the caption {text!r:.60}"
                        problems.append(ValidationIssue("empty_caption", example.location, message))
            if path not in captions:
                message = f"{examples[0].file} has no caption"
                problems.append(ValidationIssue("no_caption", examples[0].location, message))
        return dict(captions), problems

    def find_cross_split_duplicates(
        self, file_keys: dict[Path, bytes], signatures: dict[Path, bytes]
    ) -> list[ValidationIssue]:
        """Returns a problem for each image whose first duplicate is in another split.

        Images are compared by `signatures` or, if that is empty, by `file_keys`.
        """
        exact_signatures = {path: make_exact_signature(key) for path, key in file_keys.items()}
        problems = []
        for first, *duplicates in group_duplicates(exact_signatures | signatures):
            for path in duplicates:
                if (split := self.splits[path]) != (first_split := self.splits[first]):
                    message = f"{path} in {split} is a duplicate of {first} in {first_split}"
                    problems.append(
                        ValidationIssue("copied_image", self.examples[path][0].location, message)
                    )
        return problems

    def build_split_manifest(self) -> dict[str, Any]:
        """Returns the content of `split.json`: the image files of each split."""
        files = {name: [] for name in SPLITS}
        for path, split in self.splits.items():
            files[split].append(self.examples[path][0].file)
        header = {"format_version": FORMAT_VERSION, "seed": self.data.split_seed}
        return header | {"drawn": self.drawn_splits} | files

    def _report_unreadable_images(self, errors: dict[Path, str], image_count: int) -> None:
        lines = [f"{path}: {error}" for path, error in errors.items()]
        if len(errors) == image_count:
            raise InputError(
                f"No image can be read from {self.image_directory}. Set data.images to the image "
                f"directory:{format_item_list(lines, 3)}"
            )
        count = f"{len(errors):,} of {image_count:,} images"
        if not self.data.skip_bad_images:
            raise InputError(
                f"{count} cannot be read. Fix them, or train with --config.data.skip_bad_images:"
                + format_item_list(lines)
            )
        log_info(f"Skipping {count} that cannot be read:{format_item_list(lines)}")


def load_splits(data: Data, names: Sequence[str], cache: FeatureCache) -> dict[str, Split]:
    return open_dataset(data).load(names, cache)


def open_dataset(data: Data) -> Dataset:
    """Reads the annotations, locates each image's file, and assigns its split."""
    name = Path(data.annotations) if data.annotations else generate_scenes(data.scenes)
    is_legacy = data.rules_version < CONTENT_RULES_VERSION
    annotations = read_annotations(
        name, data.image_column, data.caption_column, data.sidecar_captions, legacy=is_legacy
    )
    image_directory, rows, problems = annotations
    if data.annotations and data.images:
        image_directory = Path(data.images)
    array_names = data.array_names if data.encoder == "precomputed" else None
    paths = locate_files(annotations, image_directory, array_names)
    has_split_column = any(row.split for row in rows)
    is_karpathy_format = has_split_column and all(row.location.list_key == "images" for row in rows)
    if not is_legacy:
        rows = apply_path_splits(rows, paths)
    examples = defaultdict(list)
    for row in rows:
        examples[paths[row.file]].append(row)

    if any(row.split for row in rows):
        splits, split_problems = _resolve_given_splits(examples)
    else:
        splits, split_problems = dict.fromkeys(examples, "train"), []
    captioned = [path for path in splits if any(any(row.captions) for row in examples[path])]
    file_keys = {}
    given_splits = {splits[path] for path in captioned}
    if missing_splits := _find_missing_splits(given_splits, is_karpathy_format):
        names = {path: examples[path][0].file for path in captioned if splits[path] == "train"}
        if compares_content(data) and not is_legacy:
            file_keys = read_file_keys(names)
            groups = group_duplicates(load_signatures(file_keys))
        else:
            groups = (
                group_identical_files(names) if data.rules_version >= BYTE_RULES_VERSION else []
            )
        splits |= assign_splits(names, missing_splits, data.split_seed, groups)

    for split, max_size in (("train", data.first_train), ("val", data.first_val)):
        if max_size:
            for path in [path for path in captioned if splits.get(path) == split][max_size:]:
                del splits[path]
    return Dataset(
        data=data,
        name=name,
        image_directory=image_directory,
        examples=dict(examples),
        splits=splits,
        drawn_splits=missing_splits,
        problems=problems + split_problems,
        file_keys=file_keys,
    )


def compares_content(data: Data) -> bool:
    """Returns whether duplicates in `data` are detected by their pixels, not only their bytes."""
    return data.near_duplicates and data.encoder != "precomputed"


def describe_small_split(annotations: Path, split: str, image_count: int) -> str:
    hint = " --config.sweep.split=val trains without it." if split == "test" else ""
    return (
        f"{annotations} has {image_count} usable images in its {split} split. "
        f"CIDEr needs at least 2.{hint}"
    )


def _has_words(text: str) -> bool:
    """Skips the tokenizer if `text` starts with an ASCII letter or digit, as most captions do."""
    return (text[:1].isalnum() and text[0].isascii()) or bool(tokenize(text))


def _resolve_given_splits(
    examples: dict[Path, list[Example]],
) -> tuple[dict[Path, str], list[ValidationIssue]]:
    """Returns each image's split, and a problem for each image that has none or several."""
    splits, problems = {}, []
    for path, rows in examples.items():
        first_locations = {row.split: row.location for row in reversed(rows) if row.split}
        if len(first_locations) == 1:
            (splits[path],) = first_locations
        elif first_locations:
            split_names = " and ".join(sorted(first_locations))
            message = f"an image is in more than one split, {path}: {split_names}"
            problems.append(ValidationIssue("shared_image", max(first_locations.values()), message))
        else:
            problems.append(
                ValidationIssue("no_split", rows[0].location, f"{rows[0].file} is in no split")
            )
    return splits, problems


def _find_missing_splits(given_splits: set[str], is_karpathy_format: bool) -> list[str]:
    """Returns the names of the splits to draw from the training images."""
    if "train" not in given_splits:
        return []
    missing_splits = [split for split in ("val", "test") if split not in given_splits]
    # A Karpathy file without a test split trains on all its training images, and sweeps `val`.
    if missing_splits == ["test"] and is_karpathy_format:
        return []
    return missing_splits
