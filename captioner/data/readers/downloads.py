"""Downloads of data set archives, with a timeout and a checksum."""

import hashlib
import http.client
import urllib.request
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from captioner.errors import InputError
from captioner.io.console import track_progress

TIMEOUT_SECONDS = 60
"""For connecting, and for each read. A slow transfer continues for as long as data arrives."""
_CHUNK_BYTES = 2**20


class Archive(NamedTuple):
    url: str
    size: int
    sha256: str


def fetch_archive(archive: Archive, directory: Path) -> Path:
    """Returns a verified copy of `archive` below `directory`. Downloads it if there is none."""
    for path in directory.rglob("*"):
        if path.is_file() and path.stat().st_size == archive.size:
            with path.open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() == archive.sha256:
                    return path

    path = directory / PurePosixPath(archive.url).name
    partial_path = path.with_name(f"{path.name}.partial")
    try:
        _download_verified(archive, partial_path)
        return partial_path.replace(path)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise InputError(
            f"Cannot download {archive.url}: {error}.\nThe same command retries, and keeps "
            f"complete archives. Alternatively, download the file into {directory / 'manual'}."
        ) from error
    finally:
        partial_path.unlink(missing_ok=True)


def _download_verified(archive: Archive, path: Path) -> None:
    digest, size = hashlib.sha256(), 0
    with (
        urllib.request.urlopen(archive.url, timeout=TIMEOUT_SECONDS) as response,
        path.open("wb") as file,
        track_progress(
            None, f"Downloading {path.stem}", "B", total=archive.size, unit_scale=True
        ) as bar,
    ):
        while size <= archive.size and (chunk := response.read(_CHUNK_BYTES)):
            size += file.write(chunk)
            digest.update(chunk)
            bar.update(len(chunk))
    if size != archive.size:
        raise ValueError(f"expected {archive.size:,} bytes, got {size:,}")
    if digest.hexdigest() != archive.sha256:
        raise ValueError(f"expected the SHA-256 {archive.sha256}, got {digest.hexdigest()}")
