"""File system helpers: local paths, the cache directory, and atomic text, JSON and CSV output."""

import contextlib
import csv
import io
import json
import os
import re
from collections.abc import Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from captioner.errors import InputError
from captioner.io.console import log_info


def require_local_path(path: str | Path) -> Path:
    """Returns `path` as a `Path`. Rejects a URL, which some libraries would open as a bucket."""
    if re.match(r"[A-Za-z][\w+.-]+:/", str(path)):
        raise InputError(
            f"{path} is an address (URL), but a local path is required. Mount or copy it first."
        )
    return Path(path)


def get_cache_directory() -> Path:
    """Returns the directory of recomputable data, such as features and compiled programs."""
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return require_local_path(os.environ.get("CAPTIONER_CACHE") or cache_home / "captioner")


def walk_files(directory: Path) -> Iterator[Path]:
    """Yields all files below `directory`, following symlinks. Visits each real directory once."""

    def report_error(error: OSError) -> None:
        log_info(f"Cannot list directory {error.filename}: {error.strerror}.")

    visited = set()
    for parent, subdirectories, names in os.walk(directory, followlinks=True, onerror=report_error):
        subdirectories.sort()
        if (real_path := os.path.realpath(parent)) in visited:
            subdirectories.clear()
        else:
            visited.add(real_path)
            yield from (Path(parent, name) for name in names)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from error
    except RecursionError as error:
        raise InputError(f"{path} is nested too deeply to read.") from error


@contextlib.contextmanager
def report_write_errors(path: Path) -> Generator[None]:
    """Converts an `OSError` to an `InputError` that names `path`. ENOSPC alone names no file."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from error


def write_bytes(path: Path, content: bytes) -> None:
    """Writes `content` atomically: if the process is killed, `path` is unchanged."""
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}")
    with report_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary_path.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))


def write_json(path: Path, content: Any, indent: int | None = 1) -> None:
    write_text(path, json.dumps(content, indent=indent, ensure_ascii=False) + "\n")


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """Writes `rows` under a header of all their keys, in order of first appearance."""
    header = list(dict.fromkeys(name for row in rows for name in row))
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(map(_format_cell, header))
    writer.writerows([_format_cell(row.get(name)) for name in header] for row in rows)
    write_text(path, buffer.getvalue())


def _format_cell(value: Any) -> Any:
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return f"'{value}"  # prevents a spreadsheet from evaluating it as a formula
    return round(value, 4) if isinstance(value, float) else value
