"""Parsers for the values in a row: nested fields, file names, flags and captions."""

import ast
import functools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from captioner.io.images import IMAGE_SUFFIXES

MAX_CAPTION_CHARACTERS = 10_000
CAPTION_NAMES = ("caption", "text", "description", "sentence", "comment", "raw", "alttext")
"""In the form that `normalize_name` returns."""

_MISSING_VALUES = {"", "nan", "n/a", "#n/a", "na", "null", "none"}  # exported empty cells
_PRINTED_LIST = re.compile(
    r"""\[\s*(["'].*(["']|nan|None),?\s*)?\]|\((["']).*\3,(.*["'])?\)""", re.DOTALL
)
_STRING_LITERAL = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""", re.DOTALL)
_CHAT_KEYS = (("role", "content"), ("from", "value"))  # OpenAI's layout, and LLaVA's
_ASSISTANT_ROLES = {"assistant", "gpt", "model"}


@functools.lru_cache(1000)
def normalize_name(name: str) -> str:
    """Returns a column name without case, separators, trailing digits and plural.

    >>> normalize_name(" File Name"), normalize_name("Captions"), normalize_name("caption_2")
    ('filename', 'caption', 'caption')
    """
    return re.sub(r"[\s_./:*-]", "", name).lower().rstrip("0123456789").removesuffix("s")


def is_missing(value: object) -> bool:
    if isinstance(value, list):
        return not value
    return value is None or str(value).strip().lower() in _MISSING_VALUES


def is_true(value: object) -> bool:
    return bool(value) and str(value).strip().lower() in ("true", "1", "1.0")


def is_image_name(value: object) -> bool:
    return isinstance(value, str) and value.strip().lower().endswith(IMAGE_SUFFIXES)


def require_text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{value!r:.60} is not text")
    return value


def require_object(value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise TypeError(f"expected an object, got {value!r:.60}")
    return value


def get_nested(value: Any, path: str) -> Any:
    """Returns the field at a dotted `path`. Maps over lists, and decodes JSON held in a string.

    >>> get_nested({"en": [{"text": "A dog"}, {"id": 7}, {"text": "A cat"}]}, "en.text")
    ['A dog', 'A cat']
    """
    if isinstance(value, dict):
        if path in value:
            return value[path]
        key, _, rest = path.partition(".")
        if rest and key in value:
            return get_nested(value[key], rest)
        raise ValueError(f"{path!r} is missing among the keys {list(value)!r:.200}")
    if isinstance(value, list):
        key = path.partition(".")[0]
        items = (item for item in value if isinstance(item, dict) and (key in item or path in item))
        fields = (get_nested(item, path) for item in items)
        return [leaf for field in fields for leaf in _as_list(field) if leaf is not None]
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        return get_nested(json.loads(value), path)
    return None  # a null struct, or a chat message whose content is plain text


def iterate_leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the dotted path and the value of every non-null scalar in `value`."""
    if isinstance(value, dict):
        for key, child in value.items():
            yield from iterate_leaves(child, f"{path}.{key}" if path else key)
    elif isinstance(value, list):
        for item in value:
            yield from iterate_leaves(item, path)
    elif value is not None:
        yield path, value


def unwrap_image(value: Any) -> Any:
    """Returns the file name in a one-element list or in Hugging Face's `{"path": ...}`."""
    if isinstance(value, list) and len(value) > 1:
        raise ValueError(f"expected one image per row, got {len(value)}")
    if isinstance(value, list) and value:
        value = value[0]
    return value.get("path", value) if isinstance(value, dict) else value


def parse_captions(value: Any) -> list[str]:
    """Returns the captions in a string, a caption object, a conversation or a list of those."""
    if isinstance(value, list) and not any(isinstance(item, list) for item in value):
        return [caption for item in value for caption in parse_captions(item)]
    if isinstance(value, dict):
        return parse_captions(_get_caption_field(value))
    if len(require_text(value)) > MAX_CAPTION_CHARACTERS:
        raise ValueError(
            f"the caption has {len(value):,} characters, and the limit is "
            f"{MAX_CAPTION_CHARACTERS:,}"
        )
    return [value]


def parse_caption_cell(cell: Any) -> list[str]:
    """Like `parse_captions`, but strips whitespace, drops empty cells and parses printed lists."""
    if isinstance(cell, str) and cell.startswith(('[{"', "[{'")):  # a serialized conversation
        cell = json.loads(cell) if cell[2] == '"' else _parse_literal(cell)
    is_printed_list = isinstance(cell, str) and _PRINTED_LIST.fullmatch(cell.strip())
    items = _parse_printed_list(cell) if is_printed_list else _as_list(cell)
    present_items = [item for item in items if not is_missing(item)]
    return [caption.strip() for caption in parse_captions(present_items)]


def _as_list(value: Any) -> list:
    return value if isinstance(value, list) else [value]


def _get_caption_field(entry: Mapping[str, Any]) -> Any:
    if "raw" in entry:  # Karpathy's layout
        return entry["raw"]
    if isinstance(entry.get("tokens"), list):
        return " ".join(map(require_text, entry["tokens"]))
    if "caption" in entry:
        return entry["caption"]
    for role_key, content_key in _CHAT_KEYS:
        if role_key in entry and content_key in entry:
            is_assistant = str(entry[role_key]).lower() in _ASSISTANT_ROLES
            return _join_text_parts(entry[content_key]) if is_assistant else []
    keys = [key for key in entry if normalize_name(key) in (*CAPTION_NAMES, "assistant")]
    if len(keys) != 1:
        raise ValueError(
            f"the caption is an object with the keys {list(entry)!r:.200}: "
            "set caption_column to a dotted path, COLUMN.KEY"
        )
    return [] if entry[keys[0]] is None else entry[keys[0]]


def _join_text_parts(content: Any) -> str:
    """Returns a chat message's text. Its content is a string or a list of typed parts."""
    parts = (part.get("text") if isinstance(part, dict) else part for part in _as_list(content))
    return " ".join(require_text(part) for part in parts if part)


def _parse_printed_list(cell: str) -> list[str]:
    """Parses the `repr` of a list, a tuple or a NumPy array (no commas), as pandas saves them."""
    brackets = re.sub(r"nan|None|[\s,]", "", _STRING_LITERAL.sub("", cell))
    if brackets not in ("[]", "()"):
        raise ValueError(f"{cell!r:.60} is a malformed list of captions")
    return list(map(_parse_literal, _STRING_LITERAL.findall(cell)))


def _parse_literal(source: str) -> Any:
    try:
        return ast.literal_eval(source)
    except (SyntaxError, ValueError) as error:
        raise ValueError(f"{source!r:.60} is a malformed list of captions") from error
