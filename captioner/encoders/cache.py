"""The feature cache: each image is encoded once, for every run on this machine.

An encoder's directory contains two append-only files: `rows`, the float16 features, and `keys`, the
SHA-256 of each row's image file. So an edited image gets a new row, and a moved one keeps its row.
A key is written after its row, so a killed process loses only the batches in progress.
Concurrent runs and hosts divide the work: each locks a batch, and skips those that others hold.
"""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import math
import os
import re
import threading
import time
from collections.abc import Generator, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
from filelock import FileLock, Timeout
from jaxtyping import Float16, Int

from captioner.encoders.encoder import Encode, Encoder
from captioner.io.console import log_info, track_progress
from captioner.io.feature_arrays import compute_file_digest
from captioner.io.files import get_cache_directory, report_write_errors
from captioner.io.images import has_high_bit_depth
from captioner.runtime import sharding
from captioner.runtime.precision import get_arithmetic_name

FORMAT_VERSION = 1
KEY_BYTES = 32
CONCURRENT_BATCHES = 2
"""One batch is read while another is encoded."""
POLL_INTERVAL_SECONDS = 0.1
"""Between attempts to lock the batches that other runs hold."""
POLLS_BEFORE_MESSAGE = 300


@dataclasses.dataclass(frozen=True)
class Features:
    """The features of a list of images. They stay on disk until indexed."""

    table: Float16[np.ndarray, "rows regions features"]
    rows: Int[np.ndarray, " images"]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(
        self, indices: np.ndarray | slice
    ) -> Float16[np.ndarray, "batch regions features"]:
        return self.table[self.rows[indices]]


class FeatureCache:
    def __init__(self, encoder: Encoder, precision: str):
        name = re.sub(r"\W+", "-", f"{encoder.identity} {get_arithmetic_name(precision)}")
        self.directory = get_cache_directory() / f"features-v{FORMAT_VERSION}" / name
        self.encoder = encoder
        self.precision = precision
        self._row_bytes = 2 * math.prod(encoder.shape)
        self._file_keys: dict[Path, bytes] = {}
        self._row_index: dict[bytes, int] = {}
        self._indexed_count, self._last_key = 0, b""
        self._index_lock = threading.Lock()

    def find_unreadable_images(self, paths: Iterable[Path]) -> dict[Path, str]:
        """Returns an error message for each file that cannot be encoded. Cached files are valid."""
        row_index, errors = self._refresh_index(), {}
        for path in track_progress(paths, "Checking images", "image"):
            try:
                message = (
                    None if self.get_file_key(path) in row_index else self.encoder.problem(path)
                )
            except (OSError, ValueError) as error:
                message = getattr(error, "strerror", None) or str(error)
            if message:
                errors[path] = message
        return errors

    def get_file_key(self, path: Path) -> bytes:
        """Returns the SHA-256 of the file at `path`, which is read only once."""
        if path not in self._file_keys:
            self._file_keys[path] = compute_file_digest(path)
        return self._file_keys[path]

    def add_file_keys(self, file_keys: Mapping[Path, bytes]) -> None:
        """Stores keys that the caller has computed, so that those files are not hashed again."""
        self._file_keys.update(file_keys)

    def load_features(self, paths: Sequence[Path]) -> Features:
        """Encodes the images that are not cached yet, and memory-maps the features of `paths`."""
        if not paths:
            return Features(np.empty((0, *self.encoder.shape), np.float16), np.empty(0, int))
        keys = [self._compute_row_key(path) for path in paths]
        self._encode_missing(dict(zip(keys, paths, strict=True)))
        row_index = self._refresh_index()
        shape = (self._indexed_count, *self.encoder.shape)
        table = np.memmap(self.directory / "rows", np.float16, "r", shape=shape)
        return Features(table, np.array([row_index[key] for key in keys]))

    def _compute_row_key(self, path: Path) -> bytes:
        """The features of a high-bit-depth image depend on its scaling, so its key does too."""
        key = self.get_file_key(path)
        return (
            hashlib.sha256(key + b"scaled by its values").digest()
            if has_high_bit_depth(path)
            else key
        )

    def _count_complete_rows(self) -> int:
        """Returns the number of rows whose features and key are both fully written."""
        record_sizes = {
            self.directory / "keys": KEY_BYTES,
            self.directory / "rows": self._row_bytes,
        }
        return min(
            path.stat().st_size // record_size if path.exists() else 0
            for path, record_size in record_sizes.items()
        )

    def _refresh_index(self) -> dict[bytes, int]:
        """Returns each key's row. Reads only the keys that are new since the last call."""
        with self._index_lock:
            row_count, start = self._count_complete_rows(), max(0, self._indexed_count - 1)
            keys = self._read_keys(start, row_count)
            if self._indexed_count and keys[:1] != [self._last_key]:  # the cache was deleted
                self._row_index, start, keys = {}, 0, self._read_keys(0, row_count)
            self._row_index.update(zip(keys, itertools.count(start)))
            self._indexed_count, self._last_key = row_count, b"".join(keys[-1:])
            return self._row_index

    def _read_keys(self, start: int, stop: int) -> list[bytes]:
        if stop <= start:
            return []
        with (self.directory / "keys").open("rb") as file:
            file.seek(start * KEY_BYTES)
            return [file.read(KEY_BYTES) for _ in range(start, stop)]

    def _encode_missing(self, paths_by_key: Mapping[bytes, Path]) -> None:
        row_index = self._refresh_index()
        if not (missing_keys := [key for key in paths_by_key if key not in row_index]):
            return
        device_batch_size = self.encoder.batch_size
        if sharding.has_accelerator():
            device_batch_size = self.encoder.accelerator_batch_size or device_batch_size
        encode, batch_size = self._encode, device_batch_size * jax.local_device_count()

        def encode_batch(batch: Sequence[bytes]) -> None:
            row_index = self._refresh_index()
            if keys := [key for key in batch if key not in row_index]:
                paths = [paths_by_key[key] for key in keys]
                inputs = np.stack(list(read_pool.map(self.encoder.read, paths)))
                # Padding to a full batch gives one compilation, and the same rounding for all.
                features = encode(np.resize(inputs, (batch_size, *inputs.shape[1:])))
                self._append_rows(keys, np.asarray(features, np.float16)[: len(keys)])
            progress_bar.update(len(batch))

        def encode_if_unlocked(batch: Sequence[bytes]) -> bool:
            """Returns False if another run holds the batch's lock."""
            with self._try_lock_batch(batch[0]) as is_acquired:
                if is_acquired:
                    encode_batch(batch)
                return is_acquired

        with (
            track_progress(
                None, "Encoding images", "image", total=len(missing_keys)
            ) as progress_bar,
            ThreadPoolExecutor() as read_pool,
            ThreadPoolExecutor(CONCURRENT_BATCHES) as batch_pool,
        ):
            pending_batches = list(itertools.batched(missing_keys, batch_size))
            for poll_count in itertools.count():
                results = batch_pool.map(encode_if_unlocked, pending_batches)
                is_pending = [not is_done for is_done in results]
                if not (pending_batches := list(itertools.compress(pending_batches, is_pending))):
                    break
                if poll_count == POLLS_BEFORE_MESSAGE:
                    log_info(
                        f"Waiting for another run, which is encoding images into {self.directory}."
                    )
                time.sleep(POLL_INTERVAL_SECONDS)

    @contextlib.contextmanager
    def _try_lock_batch(self, first_key: bytes) -> Generator[bool]:
        """Yields whether the lock of the batch that starts with `first_key` was acquired."""
        lock_path = self.directory / "claims" / first_key.hex()
        lock = FileLock(lock_path, blocking=False)
        with contextlib.ExitStack() as exit_stack:
            with report_write_errors(self.directory), contextlib.suppress(Timeout):
                exit_stack.enter_context(lock)
            yield (is_acquired := lock.is_locked)
        if is_acquired:  # a run that locks the batch later finds its rows in the index
            lock_path.unlink(missing_ok=True)

    def _append_rows(self, keys: Sequence[bytes], rows: np.ndarray) -> None:
        with (
            report_write_errors(self.directory),
            FileLock(self.directory / "lock"),
            (self.directory / "keys").open("ab") as key_file,
            (self.directory / "rows").open("ab") as row_file,
        ):
            row_count = self._count_complete_rows()
            key_file.truncate(row_count * KEY_BYTES)
            row_file.truncate(row_count * self._row_bytes)
            row_file.write(rows.tobytes())
            row_file.flush()
            os.fsync(row_file.fileno())
            key_file.write(b"".join(keys))

    @functools.cached_property
    def _encode(self) -> Encode:
        return self.encoder.load(self.precision)
