"""Seeded splits for annotations that lack a validation or test split."""

import contextlib
import hashlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath

from captioner.io.feature_arrays import compute_file_digest, is_bundle_entry

HELD_OUT_FRACTION = 0.1
MIN_SPLIT_SIZE, MAX_SPLIT_SIZE = 2, 5000
"""Bounds on a drawn split. CIDEr needs two images, and the Karpathy test split has 5,000."""
_SAMPLE_BYTES = 256


def assign_splits(
    names: Mapping[Path, str],
    split_names: Sequence[str],
    seed: int,
    duplicate_groups: Iterable[Sequence[Path]] = (),
) -> dict[Path, str]:
    """Assigns about a tenth of the images to each of `split_names`, and omits the other images.

    An image's rank depends only on its name and `seed`. So it keeps its split when rows are sorted,
    added or removed, and a training image does not move into a later test split. All images of one
    of `duplicate_groups` follow the one with the shortest name.
    """
    originals = {}
    for group in duplicate_groups:
        original = min(group, key=lambda path: (len(names[path]), names[path]))
        originals |= {path: original for path in group if path != original}

    ranks = {path: _hash_name(name, seed) for path, name in names.items() if path not in originals}
    ascending = sorted(ranks, key=lambda path: (ranks[path], names[path]))
    max_size = min(MAX_SPLIT_SIZE, max(MIN_SPLIT_SIZE, len(ranks) // 4))
    splits = {}
    for split_name in split_names:
        # The two splits take opposite ends of the ranking, so that neither affects the other.
        if split_name == "test":
            candidates, size = ascending, sum(rank < HELD_OUT_FRACTION for rank in ranks.values())
        else:
            candidates = ascending[::-1]
            size = sum(rank > 1 - HELD_OUT_FRACTION for rank in ranks.values())
        splits |= dict.fromkeys(candidates[: min(max_size, max(MIN_SPLIT_SIZE, size))], split_name)
    return splits | {
        path: splits[original] for path, original in originals.items() if original in splits
    }


def group_identical_files(paths: Iterable[Path]) -> list[list[Path]]:
    """Returns groups of two or more files with equal bytes, and reads few other files in full."""
    paths = list(paths)
    has_indexed_keys = bool(paths) and is_bundle_entry(paths[0])
    key_functions = (
        [compute_file_digest]
        if has_indexed_keys
        else [_get_size, _read_sample, compute_file_digest]
    )
    groups = [paths]
    for key_function in key_functions:
        groups = [subgroup for group in groups for subgroup in _group_by(group, key_function)]
    return groups


def _group_by(paths: Iterable[Path], key_function: Callable[[Path], Hashable]) -> list[list[Path]]:
    """Returns groups of two or more files with equal keys. Empty files are in no group."""
    groups = defaultdict(list)
    for path in paths:
        with contextlib.suppress(OSError, ValueError):  # validation reports unreadable files
            groups[key_function(path)].append(path)
    return [group for key, group in groups.items() if key and len(group) > 1]


def _get_size(path: Path) -> int:
    return path.stat().st_size


def _read_sample(path: Path) -> bytes:
    """Reads from the middle of the file, since headers are often equal."""
    with path.open("rb", buffering=0) as file:
        file.seek(_get_size(path) // 2)
        return file.read(_SAMPLE_BYTES)


def _hash_name(name: str, seed: int) -> float:
    """Returns a value in [0, 1). Of an absolute path only the file name counts, so it may move."""
    name = PurePosixPath(name).name if name.startswith("/") else name
    return int.from_bytes(hashlib.sha256(f"{seed} {name}".encode()).digest()[:6]) / 2**48
