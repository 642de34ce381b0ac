"""The exception for invalid user input, and helpers that format its messages."""

import importlib
from collections.abc import Sequence
from typing import Any


class InputError(Exception):
    """A bad file, flag or setting. Commands print its message and exit, with no traceback."""


def format_item_list(items: Sequence[object], limit: int = 50) -> str:
    """Formats at most `limit` items as indented lines, to append to a message."""
    lines = [f"\n  {item}" for item in items[:limit]]
    if len(items) > limit:
        lines.append(f"\n  and {len(items) - limit:,} more")
    return "".join(lines)


def format_missing_extra(extra: str) -> str:
    return f'needs the {extra} extra: pip install -e ".[{extra}]"'


def import_optional(module: str, extra: str, source: object) -> Any:
    """Imports an optional dependency, or raises an error that names `source` and `extra`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"{source} {format_missing_extra(extra)}") from error
