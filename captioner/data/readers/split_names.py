"""The split resolver: assigns examples to the splits that a data set's author chose.

In order of precedence, a split comes from a split column, the name of an annotation file, sheet or
shard, Flickr's split lists, or the images' paths. `captioner.data.splits` draws the missing ones.
"""

import functools
import os.path
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from captioner.data.readers.examples import Example, ValidationIssue, read_text
from captioner.errors import InputError

# Karpathy's "restval" is the part of COCO's validation set that is used for training.
SPLIT_ALIASES = {
    **dict.fromkeys(["train", "training", "restval"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}

_GENERIC_WORD = r"(?:images?|imgs?|photos?|data|set|split)"
_SPLIT_NAME = re.compile(
    rf"(?:{_GENERIC_WORD}[ _-]?)?({'|'.join(SPLIT_ALIASES)})(?:[ _-]?(?:\d{{4}}|{_GENERIC_WORD}))?"
)
_FLICKR_LIST_NAME = re.compile(r"[^.].*\.(train|dev|test)Images\.txt")


@functools.lru_cache(1000)
def parse_split_name(name: str) -> str:
    """Returns the split that `name` denotes as a whole, or "".

    >>> [parse_split_name(name) for name in ("Validation", "train2017", "test_images", "test_tube")]
    ['val', 'train', 'test', '']
    """
    match = _SPLIT_NAME.fullmatch(unicodedata.normalize("NFKC", name).strip().rstrip(".").lower())
    return SPLIT_ALIASES[match[1]] if match else ""


def normalize_split(name: str) -> str:
    """Returns train, val or test for an alias of one, and any other `name` unchanged."""
    return parse_split_name(name) or name.strip()


def find_split_word(name: str) -> str:
    """Returns the split that a word of `name` denotes, or "" if there is none or more than one.

    >>> find_split_word("captions_val2017.json"), find_split_word("contest.csv")
    ('val', '')
    """
    words = re.findall("[a-z]+", name.lower())
    splits = {SPLIT_ALIASES[word] for word in words if word in SPLIT_ALIASES}
    return splits.pop() if len(splits) == 1 else ""


def drop_unknown_splits(examples: Sequence[Example]) -> tuple[list[Example], list[ValidationIssue]]:
    """Removes the examples of splits such as `qual_dev`, and reports each as a problem."""
    kept, problems, unknown_counts = [], [], Counter()
    for example in examples:
        if example.split in ("", "train", "val", "test"):
            kept.append(example)
        else:
            unknown_counts[example.split] += 1
            message = f"{example.file} is in the split {example.split!r:.60}"
            problems.append(ValidationIssue("unknown_split", example.location, message))
    if problems and not any(example.split for example in kept):
        raise InputError(
            f"{problems[0].location.file}: the split column has the values "
            f"{list(unknown_counts)!r:.200}, but none is train, val or test. "
            "Rename the values, or rename the column to ignore it."
        )
    return kept, problems


def apply_flickr_lists(examples: list[Example], directory: Path) -> list[Example]:
    """Gives examples without splits those of the lists, such as `Flickr_8k.trainImages.txt`."""
    if any(example.split for example in examples):
        return examples
    splits_by_name = defaultdict(set)
    for path in directory.glob("*Images.txt"):
        if match := _FLICKR_LIST_NAME.fullmatch(path.name):
            for line in read_text(path).splitlines():
                splits_by_name[line.strip()].add(SPLIT_ALIASES[match[1]])
    if not splits_by_name:
        return examples
    return [
        example._replace(split=split)
        for example in examples
        for split in sorted(splits_by_name.get(example.file.rpartition("/")[2], [""]))
    ]


def apply_top_level_splits(examples: list[Example], allow_partial: bool) -> list[Example]:
    """Applies ImageFolder's convention, in which a top-level directory is a split, even if alone.

    Unless `allow_partial`, it applies only if no example remains without a split.
    """
    splits = [
        example.split or SPLIT_ALIASES.get(example.file.partition("/")[0].lower(), "")
        for example in examples
    ]
    if not allow_partial and not all(splits):
        return examples
    return [example._replace(split=split) for example, split in zip(examples, splits, strict=True)]


def apply_path_splits(examples: list[Example], paths: Mapping[str, Path]) -> list[Example]:
    """Gives examples without splits those in their paths, such as `images/train/` or `val2017/`.

    `paths` maps each `Example.file` to its location on disk.
    """
    if any(example.split for example in examples):
        return examples
    candidates = (
        {example.file: example.file for example in examples},
        {file: path.as_posix() for file, path in paths.items()},
        {example.file: str(example.id) for example in examples},  # an unpacked image's name
    )
    for names in candidates:
        if splits := _infer_path_splits(names):
            return [example._replace(split=splits[example.file]) for example in examples]
    return examples


def _infer_path_splits(names: Mapping[str, str]) -> dict[str, str]:
    """Returns the split of each key of `names`, or {} unless the paths define at least two.

    Only a directory with a split's exact name can define the splits of some images alone. Names
    that merely contain a split word count only if every image has one, so `test_tube/` does not.
    """
    # The directories that all images share, such as /home/test/, distinguish nothing.
    common_prefix = os.path.commonprefix(list(names.values()))  # noqa: RUF071
    prefix_length = common_prefix.rfind("/") + 1
    components = {key: name[prefix_length:].split("/") for key, name in names.items()}
    exact_splits = {
        key: next(filter(None, map(parse_split_name, parts[:-1])), "")
        for key, parts in components.items()
    }
    splits = {}
    for key, parts in components.items():
        splits[key] = exact_splits[key] or next(filter(None, map(find_split_word, parts)), "")
        if not splits[key]:
            remainder = "" if "train" in exact_splits.values() else "train"
            splits = {key: split or remainder for key, split in exact_splits.items()}
            break
    return splits if len(set(splits.values()) - {""}) > 1 else {}
