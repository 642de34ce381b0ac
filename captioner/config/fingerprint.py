"""A hash of the source code that a plugin depends on, in its module and in the user's others."""

import ast
import functools
import hashlib
import importlib.util
import site
import sysconfig
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from typing import NamedTuple

from captioner.config.source_slice import slice_module

FINGERPRINT_LENGTH = 16


class Dependency(NamedTuple):
    module_name: str
    """Dotted; empty for a file that is loaded by path."""
    path: Path
    names: frozenset[str] | None
    """The attributes that are used, or None for all of them."""


def compute_fingerprint(plugin: Dependency) -> str:
    """Hashes the slice of `plugin`, and of each module it imports from outside installed libraries.

    Comments, formatting, file locations and unrelated definitions do not change the result.
    """
    digest, dependencies = hashlib.sha256(), [plugin]
    plugin_package = plugin.module_name.partition(".")[0]
    for dependency in dependencies:  # grows as imports are followed
        statements = _slice_cached(dependency.path.read_bytes(), dependency.names)
        for statement in statements:
            digest.update(f"{ast.unparse(statement)}\n".encode())
        for module_name, names in _find_imports(statements, dependency):
            package = module_name.partition(".")[0]
            path = find_module_source(module_name)
            if path and (package == plugin_package or not _is_library(package, path)):
                imported = Dependency(module_name, path, names)
                if imported not in dependencies:
                    dependencies.append(imported)
    return digest.hexdigest()[:FINGERPRINT_LENGTH]


_slice_cached = functools.cache(slice_module)


def find_module_source(module_name: str) -> Path | None:
    """Returns the `.py` file of a module, if it has one, without importing anything."""
    package, *submodules = module_name.split(".")
    try:
        spec = importlib.util.find_spec(package)
    except ValueError:  # a module such as `__main__`, which has no spec
        return None
    for submodule in submodules:
        locations = spec.submodule_search_locations if spec else None
        spec = PathFinder.find_spec(submodule, list(locations)) if locations else None
    return Path(spec.origin) if spec and spec.origin and spec.origin.endswith(".py") else None


def _is_library(package: str, path: Path) -> bool:
    if package in ("captioner", "decoding"):
        return True
    directories = [
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
    ]
    return any(path.is_relative_to(directory) for directory in directories)


def _find_imports(
    statements: list[ast.stmt], importer: Dependency
) -> Iterator[tuple[str, frozenset[str] | None]]:
    """Yields each module that `statements` import, with the attributes that they use of it."""
    nodes = [node for statement in statements for node in ast.walk(statement)]
    is_package = importer.path.name == "__init__.py"
    package = importer.module_name if is_package else importer.module_name.rpartition(".")[0]
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                variable = alias.asname or alias.name
                yield alias.name, _find_used_attributes(nodes, variable)
                if "." in variable:  # `import a.b` binds `a` too
                    root = variable.partition(".")[0]
                    yield root, _find_used_attributes(nodes, root)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            module_name = importlib.util.resolve_name(
                "." * node.level + (node.module or ""), package
            )
            for alias in node.names:
                yield module_name, None if alias.name == "*" else frozenset([alias.name])
                attributes = _find_used_attributes(nodes, alias.asname or alias.name)
                yield f"{module_name}.{alias.name}", attributes  # it may be a submodule


def _find_used_attributes(nodes: list[ast.AST], variable: str) -> frozenset[str] | None:
    """Returns each `x` of `variable.x`, or None if `variable` is also used in another way."""
    references = [
        node
        for node in nodes
        if isinstance(node, ast.Name | ast.Attribute) and ast.unparse(node) == variable
    ]
    attributes = [
        node.attr for node in nodes if isinstance(node, ast.Attribute) and node.value in references
    ]
    return frozenset(attributes) if len(attributes) == len(references) else None
