import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
from jax._src.compilation_cache import compress_executable

from captioner import runtime
from captioner.runtime import compilation_cache, hardware


@pytest.mark.parametrize(
    ("platforms", "installed", "core_count", "expected_parameters"),
    [
        ("", "", 2, {-8, -4, -1}),
        ("", "", 64, {-4, -1}),
        ("", "jax_plugins", 2, set()),
        ("", "libtpu", 2, set()),
        ("cuda,cpu", "", 2, set()),
        ("cpu", "jax_plugins", 2, {-8, -4, -1}),
    ],
)
def test_the_allocator_is_tuned_only_for_a_cpu_and_has_one_arena_only_on_few_cores(
    platforms, installed, core_count, expected_parameters, monkeypatch
):
    monkeypatch.setenv("JAX_PLATFORMS", platforms)
    monkeypatch.setattr(hardware, "get_core_count", lambda: core_count)
    monkeypatch.setattr(
        hardware, "importlib", Mock(util=Mock(find_spec=lambda name: name == installed))
    )
    monkeypatch.setattr(runtime, "platform", Mock(libc_ver=lambda: ("glibc", "2.36")))
    monkeypatch.setattr(runtime, "ctypes", ctypes := Mock())
    runtime.configure_allocator()
    calls = ctypes.CDLL.return_value.mallopt.call_args_list
    assert {call.args[0] for call in calls} == expected_parameters


@pytest.mark.parametrize(("given", "expected"), [(None, "false"), ("true", "true")])
def test_gpu_preallocation_is_off_unless_the_user_sets_it(given, expected, monkeypatch):
    name = "XLA_PYTHON_CLIENT_PREALLOCATE"
    monkeypatch.setattr(os, "environ", {name: given} if given else {})
    runtime.disable_gpu_preallocation()
    assert os.environ[name] == expected


@pytest.mark.slow
def test_a_truncated_compilation_cache_entry_is_replaced_without_a_warning(tmp_path):
    script = (
        "from captioner import runtime; runtime.tune(); import jax; jax.jit(lambda x: x + 1)(1)"
    )
    environment = os.environ | {"CAPTIONER_CACHE": str(tmp_path), "JAX_COMPILATION_CACHE_DIR": ""}

    def run_script():
        command, root = [sys.executable, "-W", "error::UserWarning", "-c", script], Path(__file__)
        subprocess.run(command, env=environment, cwd=root.parents[1], check=True)

    run_script()
    (entry,) = tmp_path.glob("compiled/*lambda*-cache")
    compilation_cache.prune_cache(entry.parent)
    entry.write_bytes(truncated := entry.read_bytes()[:100])
    run_script()
    compilation_cache.prune_cache(entry.parent)
    assert entry.stat().st_size > len(truncated)


def test_the_compilation_cache_keeps_the_most_recently_used_entries_that_fit(tmp_path):
    content = compress_executable(b"program")
    for name, (accessed, modified) in {"a": (9, 1), "b": (2, 2), "c": (3, 3)}.items():
        (tmp_path / f"{name}-cache").write_bytes(content)
        os.utime(tmp_path / f"{name}-cache", (accessed, modified))
    (tmp_path / "empty-cache").touch()
    compilation_cache.prune_cache(tmp_path, max_bytes=2 * len(content))
    assert {path.name for path in tmp_path.glob("*-cache")} == {"a-cache", "c-cache"}
