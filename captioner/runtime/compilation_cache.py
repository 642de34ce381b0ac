"""JAX's persistent compilation cache, with a size limit and with removal of corrupt entries."""

import contextlib
import json
from pathlib import Path

import jax
from jax._src.compilation_cache import decompress_executable

from captioner.io.files import get_cache_directory

MAX_CACHE_BYTES = 2**29
_VERIFIED_SIZES = "verified.json"


def enable_compilation_cache() -> None:
    """Stores compiled programs between commands, unless JAX already has a cache directory."""
    if jax.config.values["jax_compilation_cache_dir"]:
        return
    directory = get_cache_directory() / "compiled"
    # The directory may be absent or read-only, and another run may be pruning it too.
    with contextlib.suppress(OSError):
        prune_cache(directory)
    jax.config.update("jax_compilation_cache_dir", str(directory))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def prune_cache(directory: Path, max_bytes: int = MAX_CACHE_BYTES) -> None:
    """Deletes corrupt entries, and the least recently used ones beyond `max_bytes`.

    JAX does not write entries atomically and never overwrites one, so an entry truncated by a kill
    or a full disk would otherwise cause a warning and a recompilation in every later run. JAX's
    own size limit is not used, since it locks and lists the directory for every program.
    """
    try:
        verified_sizes = json.loads((directory / _VERIFIED_SIZES).read_bytes())
    except (OSError, ValueError):
        verified_sizes = {}
    stats = {path: path.stat() for path in directory.glob("*-cache")}
    newest_first = sorted(stats, key=lambda path: -max(stats[path].st_atime, stats[path].st_mtime))
    retained_sizes, total_bytes = {}, 0
    for path in newest_first:
        size = stats[path].st_size
        total_bytes += size
        if total_bytes <= max_bytes and (verified_sizes.get(path.name) == size or _is_valid(path)):
            retained_sizes[path.name] = size
        else:
            path.unlink()
    if retained_sizes != verified_sizes:
        (directory / _VERIFIED_SIZES).write_text(json.dumps(retained_sizes))


def _is_valid(path: Path) -> bool:
    content = path.read_bytes()
    try:
        return bool(decompress_executable(content))
    except Exception:  # each compression library has its own exception type
        return False
