"""Precomputed region features: one NumPy file per image, or a *bundle* that holds all images.

A bundle is an HDF5 file in the Meshed-Memory Transformer's layout, or a TSV file in bottom-up
attention's. It is addressed like a directory: image 42 has the path `coco_detections.hdf5/42`.
"""

import base64
import functools
import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from captioner.errors import InputError, import_optional
from captioner.io.console import track_progress
from captioner.io.files import get_cache_directory, read_json, walk_files, write_json

INDEX_FORMAT_VERSION = 1
MAX_FILE_BYTES = 2**30
ARRAY_SUFFIXES = (".npz", ".npy")

_NPZ_KEYS = ("feat", "features", "x")  # used by the common feature extractors
_BUNDLE_NAME = re.compile(r".*\.(h5|hdf5|tsv(\.\d+)?)", re.IGNORECASE)
_HDF5_KEY_SUFFIX = "_features"  # ID_features, beside ID_boxes and ID_cls_prob
# The columns before the features: id, image width, image height, region count and boxes.
_TSV_ROW_PREFIX = re.compile(rb"([^\t\n/]+)\t[\d.]+\t[\d.]+\t(\d+)\t[^\t\n]*\t")


def read_array(path: Path) -> np.ndarray:
    """Returns an image's region features. Raises `ValueError` or `OSError` if it cannot."""
    if is_bundle_entry(path):
        offset, _ = _get_index_entry(path)
        return (
            _read_tsv_row(path.parent, offset) if _is_tsv(path.parent) else _read_hdf5_array(path)
        )
    array = np.load(path)
    if not isinstance(array, np.lib.npyio.NpzFile):
        return array
    with array as archive:
        keys = [key for key in _NPZ_KEYS if key in archive] or archive.files
        if len(keys) != 1:
            raise ValueError(f"of its arrays {archive.files}, one must be named features")
        return archive[keys[0]]


def find_arrays(path: Path) -> list[Path]:
    """Returns the path of each image in a directory or bundle, or `[path]` for any other file."""
    bundles = find_bundles(path)
    if not path.is_dir() and not bundles:
        return [path]
    files = walk_files(path) if path.is_dir() else ()
    array_paths = sorted(
        file for file in files if file.suffix in ARRAY_SUFFIXES and not file.name.startswith(".")
    )
    if not array_paths:
        array_paths = [bundle / name for bundle in bundles for name in load_bundle_index(bundle)]
    if not array_paths:
        raise InputError(f"{path} contains no feature arrays.")
    return array_paths


def find_bundles(path: Path) -> list[Path]:
    """Returns `[path]` for a bundle, or the bundles in a directory. Ignores other TSV files."""
    files = sorted(path.glob("[!.]*")) if path.is_dir() else [path]
    candidates = [file for file in files if _BUNDLE_NAME.fullmatch(file.name) and file.is_file()]
    return [file for file in candidates if not _is_tsv(file) or _has_feature_rows(file)]


def is_bundle_entry(path: Path) -> bool:
    return bool(_BUNDLE_NAME.fullmatch(path.parent.name)) and path.parent.is_file()


def compute_file_digest(path: Path) -> bytes:
    """Returns the SHA-256 of an image's file, or of its entry in a bundle."""
    if is_bundle_entry(path):
        _, digest = _get_index_entry(path)
        return bytes.fromhex(digest)
    with path.open("rb", buffering=0) as file:
        if (size := os.fstat(file.fileno()).st_size) > MAX_FILE_BYTES:
            raise ValueError(f"the file has {size:,} bytes, and the limit is {MAX_FILE_BYTES:,}")
        return hashlib.sha256(file.read()).digest()


def load_bundle_index(bundle: Path) -> dict[str, tuple[int, str]]:
    """Returns each image's byte offset and SHA-256. Computed in one pass, then cached on disk."""
    stat = bundle.stat()
    return _load_or_build_index(bundle.absolute(), stat.st_size, stat.st_mtime_ns)


@functools.lru_cache(64)
def _load_or_build_index(bundle: Path, size: int, mtime_ns: int) -> dict[str, tuple[int, str]]:
    cache_key = hashlib.sha256(repr((bundle.resolve(), size, mtime_ns)).encode()).hexdigest()[:16]
    index_path = get_cache_directory() / f"bundles-v{INDEX_FORMAT_VERSION}" / f"{cache_key}.json"
    if not index_path.exists():
        index = {}
        try:
            entries = _scan_tsv(bundle) if _is_tsv(bundle) else _scan_hdf5(bundle)
            for name, offset, content in track_progress(
                entries, f"Indexing {bundle.name}", "image"
            ):
                index.setdefault(name, (offset, hashlib.sha256(content).hexdigest()))
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read {bundle}: {error}.") from error
        write_json(index_path, index, indent=None)
    return read_json(index_path)


def _get_index_entry(path: Path) -> tuple[int, str]:
    if not (entry := load_bundle_index(path.parent).get(path.name)):
        raise ValueError(f"{path.parent.name} has no entry for image {path.name}")
    return entry


def _is_tsv(bundle: Path) -> bool:
    return bundle.suffix.lower() not in (".h5", ".hdf5")


def _has_feature_rows(path: Path) -> bool:
    with path.open("rb") as file:
        first_lines = file.read(2**16).split(b"\n")[:2]  # the first may be a header
    return any(map(_TSV_ROW_PREFIX.match, first_lines))


def _scan_tsv(bundle: Path) -> Iterator[tuple[str, int, bytes]]:
    offset = 0
    with bundle.open("rb", buffering=2**22) as file:
        for line in file:
            if prefix := _TSV_ROW_PREFIX.match(line):
                yield prefix[1].decode("utf-8-sig").strip(), offset, line[prefix.end() :].strip()
            offset += len(line)


def _read_tsv_row(bundle: Path, offset: int) -> np.ndarray:
    with bundle.open("rb", buffering=2**20) as file:
        file.seek(offset)
        region_count, _, features = file.readline().rstrip(b" \r\n").split(b"\t")[3:6]
    try:
        # Python 3 ports of the extractor write b'...' around the base64 text.
        content = base64.b64decode(features.removeprefix(b"b'").rstrip(b"'"), validate=True)
        return np.frombuffer(content, "<f4").reshape(int(region_count), -1)
    except ValueError as error:
        raise ValueError(f"the row does not decode to {int(region_count)} regions") from error


def _scan_hdf5(bundle: Path) -> Iterator[tuple[str, int, bytes]]:
    h5py = import_optional("h5py", "hdf5", bundle)
    with h5py.File(bundle, "r") as file:
        for key in [key for key in file if key.endswith(_HDF5_KEY_SUFFIX)] or list(file):
            if isinstance(array := file.get(key), h5py.Dataset):
                yield key.removesuffix(_HDF5_KEY_SUFFIX), 0, np.asarray(array).tobytes()


def _read_hdf5_array(path: Path) -> np.ndarray:
    with import_optional("h5py", "hdf5", path.parent).File(path.parent, "r") as file:
        key = path.name + _HDF5_KEY_SUFFIX
        return np.asarray(file[key if key in file else path.name])
