"""Resolves the image names in annotations to files on disk, and rejects ambiguous matches."""
# ruff: noqa: PTH114, PTH117

import functools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Mapping
from os.path import commonpath, exists, isabs, isfile, islink, split
from pathlib import Path, PurePosixPath

from captioner.data.readers.examples import ImageId, infer_image_id
from captioner.data.readers.values import is_image_name
from captioner.errors import InputError, format_item_list
from captioner.io import feature_arrays
from captioner.io.console import log_info

MAX_SEARCH_DEPTH = 3
NAMING_SCHEMES: dict[str, Callable[[PurePosixPath, ImageId], object]] = {
    "path": lambda file, id: file.parent / file.stem,
    "stem": lambda file, id: file.stem,
    "name": lambda file, id: file.name,
    "id": lambda file, id: id,
    "coco": lambda file, id: number if isinstance(number := infer_image_id(file), int) else "",
}
"""The stem that each kind of feature extractor gives an image's array."""

_ABSOLUTE_PATH_OR_URL = re.compile(r"/|\w+:/")


def locate_images(names: list[str], directory: Path) -> dict[str, Path]:
    """Returns the path of each image name. The file may not exist."""
    if not directory.is_dir():
        raise InputError(f"The image directory {directory} does not exist.")
    resolve_name = _create_resolver(directory)
    paths = {name: resolve_name(name) or (directory / name).absolute() for name in names}
    # If any image is at its stated path, a missing one must not match another file of its name.
    if any(map(isfile, paths.values())):
        return paths
    return paths | _search_subdirectories(names, directory)


def locate_arrays(
    ids: Mapping[str, ImageId], source: Path, scheme: str = "auto"
) -> dict[str, Path]:
    """Returns the path of each image's features in a directory or bundle, under one scheme."""
    if not source.is_dir() and not feature_arrays.find_bundles(source):
        reason = "is not a directory, HDF5 or TSV file" if source.exists() else "does not exist"
        raise InputError(f"The feature source {source} {reason}.")
    files = {name: PurePosixPath(name) for name in ids}
    stems_by_scheme = {
        candidate: {name: str(NAMING_SCHEMES[candidate](files[name], ids[name])) for name in ids}
        for candidate in (NAMING_SCHEMES if scheme == "auto" else [scheme])
    }
    all_stems = {stem for stems in stems_by_scheme.values() for stem in stems.values() if stem}
    existing = _find_array_files(all_stems, source) if source.is_dir() else {}
    existing = existing or _find_bundle_entries(all_stems, source)
    matches_by_scheme = {
        candidate: {name: existing[stem] for name, stem in stems.items() if stem in existing}
        for candidate, stems in stems_by_scheme.items()
    }
    scheme = _select_scheme(matches_by_scheme, len(ids), source)
    matches = matches_by_scheme[scheme]
    _reject_collisions(matches, lambda a, b: ids[a] != ids[b] and files[a] != files[b])
    suffix = feature_arrays.ARRAY_SUFFIXES[0] if source.is_dir() else ""
    return {
        name: matches.get(name) or (source / f"{stem or name}{suffix}").absolute()
        for name, stem in stems_by_scheme[scheme].items()
    }


def _select_scheme(matches: dict[str, dict[str, Path]], image_count: int, source: Path) -> str:
    """Returns the only scheme that matches all images or, failing that, the only one with any."""
    counts = {scheme: len(set(paths.values())) for scheme, paths in matches.items()}
    best = max(matches, key=lambda scheme: counts[scheme])
    conflicts = [s for s, paths in matches.items() if not paths.items() <= matches[best].items()]
    if counts[best] == image_count:
        conflicts = [scheme for scheme in conflicts if counts[scheme] == image_count]
    if not conflicts:
        return best
    name = next(x for x, path in matches[conflicts[0]].items() if path != matches[best].get(x))
    lines = [
        f"{scheme}: matches {counts[scheme]:,} of {image_count:,} images, and maps {name} to "
        f"{matches[scheme].get(name, 'no file')}"
        for scheme in (best, *conflicts)
    ]
    raise InputError(
        f"Several naming schemes match the features in {source}. Select one with "
        f"--config.data.array_names or, for check, --array_names:{format_item_list(lines)}"
    )


def _find_array_files(stems: set[str], directory: Path) -> dict[str, Path]:
    resolve_name = _create_resolver(directory)
    paths = {stem: resolve_name(f"{stem}.npz") or resolve_name(f"{stem}.npy") for stem in stems}
    return {stem: path for stem, path in paths.items() if path}


def _find_bundle_entries(stems: set[str], source: Path) -> dict[str, Path]:
    paths = {}
    for bundle in map(Path.absolute, feature_arrays.find_bundles(source)):
        for stem in stems & feature_arrays.load_bundle_index(bundle).keys():
            if (first_bundle := paths.setdefault(stem, bundle / stem).parent) != bundle:
                raise InputError(
                    f"Image {stem} is in both {first_bundle} and {bundle}. Remove one."
                )
    return paths


def _create_resolver(directory: Path) -> Callable[[str], Path | None]:
    """Returns a function from a name to its real path, or to None if no such file exists.

    `directory` may hold the images, hold `images/`, or be the first component of the names. The
    function works on strings, because constructing `Path` objects would dominate its run time.
    """
    resolve_directory = functools.cache(lambda parent: Path(parent).resolve())

    def resolve_name(name: str) -> Path | None:
        candidates = [f"{directory}/{name}", f"{directory}/images/{name}"]
        if name.removeprefix("./").startswith(f"{directory.name}/"):
            candidates.append(f"{directory.parent}/{name}")
        candidates = [name] if isabs(name) else candidates
        if not name.isascii():  # macOS stores accents decomposed, but spreadsheets compose them
            forms = [unicodedata.normalize(form, name) for form in ("NFC", "NFD")]
            candidates += [x.removesuffix(name) + form for x in candidates for form in forms]
        if not (path := next(filter(exists, candidates), None)):
            return None
        parent, file_name = split(path)
        return Path(path).resolve() if islink(path) else resolve_directory(parent) / file_name

    return resolve_name


def _search_subdirectories(names: list[str], directory: Path) -> dict[str, Path]:
    """Matches names regardless of case, suffix, COCO prefix and another machine's directories."""
    index = defaultdict(list)
    for depth in range(MAX_SEARCH_DEPTH):
        for path in directory.glob("[!.]*/" * depth + "[!.]*"):
            if is_image_name(path.name):
                *parents, file_name = path.relative_to(directory).as_posix().lower().split("/")
                number = path.stem.lstrip("0") or "0"
                for alias in {file_name, path.stem.lower(), number, str(infer_image_id(path))}:
                    index[alias].append((parents, path))

    paths, parents_by_name = {}, {}
    for name in names:
        posix_name = name.replace("\\", "/")
        *parents_by_name[name], file_name = posix_name.lower().split("/")
        candidates = index.get(file_name, [])
        matches = [
            path for parents, path in candidates if _have_same_tail(parents, parents_by_name[name])
        ]
        if not matches and _ABSOLUTE_PATH_OR_URL.match(posix_name):
            matches = [path for _, path in candidates]
        if len(matches) > 1:
            raise InputError(
                f"{name} matches several files. Set the image directory:{format_item_list(matches)}"
            )
        if matches:
            paths[name] = matches[0].resolve()
    _reject_collisions(
        paths, lambda a, b: not _have_same_tail(parents_by_name[a], parents_by_name[b])
    )
    if paths:
        log_info(f"Found the images in {commonpath([path.parent for path in paths.values()])}.")
    return paths


def _have_same_tail(first: list[str], second: list[str]) -> bool:
    """Returns whether the shorter list of directories is a suffix of the longer one."""
    return all(a == b for a, b in zip(first[::-1], second[::-1], strict=False))


def _reject_collisions(paths: Mapping[str, Path], are_distinct: Callable[[str, str], bool]) -> None:
    first_names: dict[Path, str] = {}
    for name, path in paths.items():
        if (first := first_names.setdefault(path, name)) != name and are_distinct(first, name):
            raise InputError(f"{first} and {name} are two images, but both resolve to {path}.")
