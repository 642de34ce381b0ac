"""Reads and writes one Orbax checkpoint directory, at any path that the file system allows."""

import contextlib
import json
import re
import secrets
import shutil
import tempfile
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from captioner.errors import InputError
from captioner.runtime import sharding

_MISREAD_PATH = re.compile(r"[^\w ./:-]|/\.\./|\.__lock|^/(gs|s3|az|hf)/", re.ASCII)
"""Orbax globs its path, and takes `/gs/` for a bucket. TensorStore needs UTF-8, treats a backslash
as a separator, and rejects `..` and `.__lock`."""
_SYSTEM_ERROR = re.compile(r"RESOURCE_EXHAUSTED|PERMISSION_DENIED|os_error_code='(?!2')")
"""TensorStore reports these as `ValueError`. Error code 2, a missing file, is corruption."""


class CorruptCheckpointError(Exception):
    """A checkpoint's files are missing or malformed, so a retry would fail too."""


def write_checkpoint(path: Path, arrays: dict[str, Any], metadata: dict[str, Any]) -> None:
    """Writes atomically. Raises `OSError` or `ValueError` if that fails."""
    from orbax.checkpoint import v1 as orbax  # slow to import, and a pretrained model needs none

    path.parent.mkdir(parents=True, exist_ok=True)
    # Orbax would report a full disk from a background thread, with pages of tracebacks.
    required_bytes = 2**20 + 2 * sum(leaf.nbytes for leaf in jax.tree.leaves(arrays))
    if shutil.disk_usage(path.parent).free < required_bytes:
        raise OSError("the disk is full.")
    # In a thread, so that Ctrl-C waits for the save to finish.
    with _alias_path(path, is_new=True) as alias, ThreadPoolExecutor(1) as pool:
        pool.submit(orbax.save_checkpointables, alias, arrays, custom_metadata=metadata).result()


def read_metadata(path: Path) -> dict[str, Any]:
    """Orbax's function for this opens every array too, and each save calls it for every step."""
    with classify_read_errors(path):
        return json.loads((path / "_CHECKPOINT_METADATA").read_bytes())["custom_metadata"]


def read_arrays(path: Path, names: Iterable[str]) -> dict[str, Any]:
    from orbax.checkpoint import v1 as orbax

    with _alias_path(path, is_new=False) as alias, classify_read_errors(path):
        return orbax.load_checkpointables(alias, dict.fromkeys(names))


def verify_checkpoint(path: Path, arrays: dict[str, Any]) -> None:
    """Raises `OSError` unless `path` reads back as `arrays`."""
    try:
        restored = read_arrays(path, arrays)
    except CorruptCheckpointError as error:
        raise OSError(f"it cannot be read back: {error.__cause__!r:.300}") from error
    pairs = zip(jax.tree.leaves(arrays), jax.tree.leaves(restored), strict=True)
    if any(expected.tobytes() != actual.tobytes() for expected, actual in pairs):
        raise OSError("the values that were read back differ from those that were written.")


def check_writable(directory: Path) -> None:
    """Raises `InputError` unless a checkpoint can be saved in `directory` and read back."""
    probe_directory, arrays = directory / ".checkpoint-probe", {"weights": {"probe": np.arange(8)}}

    def remove_probe() -> None:
        with sharding.acquire_write_access() as is_writer:
            if is_writer:
                shutil.rmtree(probe_directory, ignore_errors=True)

    remove_probe()  # a killed run may have left one
    try:
        write_checkpoint(probe_directory / "0", arrays, {})
        verify_checkpoint(probe_directory / "0", arrays)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot save a checkpoint in {directory}: {error}") from error
    finally:
        remove_probe()


@contextlib.contextmanager
def classify_read_errors(path: Path) -> Generator[None]:
    """Converts errors of malformed or missing files to `CorruptCheckpointError`, and I/O errors to
    `InputError`. Any other error, such as `MemoryError`, propagates unchanged."""
    try:
        yield
    except Exception as error:
        causes = list(_iterate_causes(error))  # Orbax wraps errors in `Exception` and others
        for cause in causes:
            if isinstance(cause, MemoryError):
                raise cause from None
            is_os_error = isinstance(cause, OSError) and cause.errno is not None
            if (is_os_error and not isinstance(cause, FileNotFoundError)) or (
                isinstance(cause, ValueError) and _SYSTEM_ERROR.search(str(cause))
            ):
                raise InputError(f"Cannot read {path}: {cause!s:.300}") from error
        if isinstance(causes[-1], FileNotFoundError | ValueError | LookupError):
            raise CorruptCheckpointError(path) from error
        raise


def _iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


@contextlib.contextmanager
def _alias_path(path: Path, *, is_new: bool) -> Generator[str]:
    """Yields a name for `path` that Orbax takes literally. If needed, it goes through a temporary
    symbolic link to `path` or, if `is_new`, to its parent."""
    path = path.absolute()
    if not _MISREAD_PATH.search(path.as_posix()):
        yield str(path)
        return
    # Orbax requires the same path on every host, and several hosts may be on one machine.
    token = sharding.broadcast_from_primary_host(np.frombuffer(secrets.token_bytes(16), np.uint32))
    link_directory = Path(tempfile.gettempdir(), f"captioner-{token.tobytes().hex()}")
    link = link_directory / "link"
    link_directory.mkdir(mode=0o700, exist_ok=True)
    try:
        with contextlib.suppress(FileExistsError):
            link.symlink_to(path.parent if is_new else path, target_is_directory=True)
        yield str(link / path.name if is_new else link)
    finally:
        sharding.synchronize_hosts()
        shutil.rmtree(link_directory, ignore_errors=True)
