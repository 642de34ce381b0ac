"""Loads objectives, metrics, networks and encoders by name.

A name is built in, an installed entry point, or `FILE.py:NAME`. A plugin's keyword-only parameters
are its settings.
"""

import functools
import hashlib
import inspect
import pkgutil
import sys
import traceback
import types
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from captioner.config.fingerprint import Dependency, compute_fingerprint, find_module_source
from captioner.errors import InputError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoints


def load_plugin(kind: str, name: str, built_in: Mapping[str, str]) -> Any:
    """Returns the plugin `name`. `built_in` maps each built-in name to its `module:attribute`."""
    if name in built_in:
        return pkgutil.resolve_name(built_in[name])
    if is_file_plugin(name):
        path, attribute = _split_name(name)
        module = _execute_file(path.absolute(), _read_source(path))
        if not callable(plugin := getattr(module, attribute, None)):
            raise InputError(f"{path} has no function or class {attribute}, for the {kind} {name}.")
        return plugin

    installed = _get_entry_points(*sys.path).select(group=f"captioner.{kind}s")
    if name not in installed.names:
        known = ", ".join([*built_in, *sorted(installed.names)])
        raise InputError(f"There is no {kind} {name!r}. It must be FILE.py:NAME or one of {known}.")
    return installed[name].load()


def is_file_plugin(name: str) -> bool:
    return name.rpartition(":")[0].endswith(".py")


def get_plugin_defaults(plugin: Any) -> dict[str, Any]:
    """Returns the plugin's keyword-only parameters, with their defaults."""
    signature = inspect.signature(plugin.__init__ if isinstance(plugin, type) else plugin)
    defaults = {
        name: parameter.default
        for name, parameter in signature.parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY
    }
    for name, default in defaults.items():
        if not isinstance(default, bool | int | float | str | tuple | None):
            raise InputError(
                f"The parameter {name} of {plugin.__name__} needs a default of type int, float, "
                "str or bool, or a tuple of them, so that it can be a flag."
            )
    return defaults


def strip_plugin_directory(name: str) -> str:
    """Returns `name` as it is stored, without its file's directory.

    >>> strip_plugin_directory("ideas/mine.py:Model"), strip_plugin_directory("transformer")
    ('mine.py:Model', 'transformer')
    """
    if not is_file_plugin(name):
        return name
    path, attribute = _split_name(name)
    return f"{path.name}:{attribute}"


def resolve_trusted_plugin(name: str, code: Sequence[str | Path], checkpoint_path: object) -> str:
    """Resolves a stored plugin name to the file of that name in `code`, which the user supplied.

    A checkpoint therefore never chooses which file is executed.
    """
    if not is_file_plugin(name):
        return name
    stored_path, attribute = _split_name(name)
    for path in code:
        if Path(path).name == stored_path.name:
            return f"{path}:{attribute}"
    raise InputError(
        f"{checkpoint_path} needs {attribute} from {stored_path.name}, and loading a checkpoint "
        f"executes no code by default. If you trust that file, pass --code={stored_path.name}, "
        "or code=[...] in Python."
    )


def get_plugin_files(*names: str) -> list[Path]:
    """Returns the path of each `FILE.py:NAME` in `names`."""
    return [_split_name(name)[0] for name in names if is_file_plugin(name)]


def fingerprint_plugin(name: str) -> str:
    """Returns a hash of the code that a plugin depends on, or "" for a built-in one."""
    if is_file_plugin(name):
        path, attribute = _split_name(name)
        _execute_file(path.absolute(), _read_source(path))  # it may extend `sys.path`
        return compute_fingerprint(Dependency("", path, frozenset([attribute])))
    fingerprints = []
    for entry_point in _get_entry_points(*sys.path).select(name=name):
        if module_path := find_module_source(entry_point.module):
            attributes = frozenset(entry_point.attr.split(".")[:1])
            dependency = Dependency(entry_point.module, module_path, attributes)
            fingerprints.append(compute_fingerprint(dependency))
    return "".join(sorted(fingerprints))


@functools.cache
def _get_entry_points(*search_path: str) -> "EntryPoints":
    """Returns the installed plugins. `search_path` is only the cache key."""
    from importlib.metadata import EntryPoints, entry_points  # slow to import

    return EntryPoints(entry for entry in entry_points() if entry.group.startswith("captioner."))


def _split_name(name: str) -> tuple[Path, str]:
    path, _, attribute = name.rpartition(":")
    return Path(path), attribute


def _read_source(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


@functools.cache
def _execute_file(path: Path, source: bytes) -> types.ModuleType:
    """Cached by `source`: the plugins of a file have one module, and a notebook sees edits."""
    module = types.ModuleType(f"captioner_plugin_{hashlib.sha256(source).hexdigest()[:12]}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    try:
        exec(compile(source, path, "exec"), vars(module))
    except Exception as error:
        raise InputError(f"Cannot load {path}: {format_plugin_error(error, path)}") from error
    return module


def format_plugin_error(error: Exception, path: Path) -> str:
    """Formats `error` with the last line number of `path` in its traceback."""
    frames = traceback.extract_tb(error.__traceback__)
    line_numbers = [frame.lineno for frame in frames if Path(frame.filename) == path.absolute()]
    location = f" (line {line_numbers[-1]})" if line_numbers else ""
    return f"{type(error).__name__}: {error}{location}"
