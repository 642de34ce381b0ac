"""The records that reading produces: rows, examples, and problems with their source location."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any, Literal, NamedTuple

from captioner.errors import InputError, format_item_list
from captioner.io.console import log_info
from captioner.io.feature_arrays import MAX_FILE_BYTES

ImageId = int | str

WARNING_LABELS = {
    "empty_caption": "Captions skipped for having no words",
    "flagged_caption": "Captions skipped for being flagged as precanned or rejected",
    "no_caption": "Images skipped for having no caption",
    "no_split": "Images skipped for being in no split",
    "unknown_split": "Rows skipped because their split is not train, val or test",
    "unlisted_image": "Captions skipped because their image is not listed",
    "skipped_image": "Unreadable images skipped",
    "copied_image": "Images with a duplicate in another split",
}
"""The non-fatal kinds of `ValidationIssue`, each with the label under which it is counted."""

_COCO_NAME = re.compile(r"(?:COCO_[a-z-]+\d{4}_)?(\d{12})(?:\.\w+)*", re.IGNORECASE)


class ReadOptions(NamedTuple):
    image_column: str = ""
    """A column name or dotted path. Empty selects it by its conventional names."""
    caption_column: str = ""
    sidecar_captions: str = "auto"
    purpose: Literal["dataset", "references", "results"] = "dataset"
    """References and results need only ids and captions."""
    legacy: bool = False
    """Applies the rules of `data.rules_version` 1 and 2, on which stored runs' digests depend."""


class SourceLocation(NamedTuple):
    """The source location of a row."""

    file: Path
    number: int
    """The line number or, if `list_key` is set, the entry number. Both start at 1."""
    list_key: str | None = None
    """The key of the list that contains the entry. Empty for a top-level list."""

    def __str__(self) -> str:
        return f"{self.file}, {'line' if self.list_key is None else 'entry'} {self.number}"


class Row(NamedTuple):
    """One record of an annotation file, before its columns are interpreted."""

    location: SourceLocation
    values: Mapping[str, Any]
    default_split: str = ""
    """The split of the enclosing sheet or list."""
    has_schema: bool = False
    """True if the format defines the columns. Their values are then used verbatim."""

    @classmethod
    def from_fields(
        cls,
        location: SourceLocation,
        id: Any,
        file: Any,
        captions: Any,
        split: Any = None,
        flag: bool = False,
    ) -> "Row":
        """Creates a row of a format with a fixed schema, such as COCO's."""
        values = {"id": id, "file": file, "captions": captions, "split": split, "flag": flag}
        return cls(location, values, "", True)


class EmbeddedSample(NamedTuple):
    """A row whose image was extracted from its shard."""

    row: Row
    original_name: str | None
    stored_file: str


class Example(NamedTuple):
    """The captions that one row gives an image. An image may have several examples."""

    id: ImageId
    file: str
    """Relative to the image directory."""
    split: str
    """Empty if the annotations give none."""
    captions: tuple[str, ...]
    location: SourceLocation
    is_flagged: bool = False
    """True if the annotations mark these captions as unusable."""


class ValidationIssue(NamedTuple):
    kind: str
    location: SourceLocation
    message: str

    @property
    def is_fatal(self) -> bool:
        return self.kind not in WARNING_LABELS

    def __str__(self) -> str:
        return f"{self.location}: {self.message}."


def parse_entries[Parsed](
    entries: Iterable[tuple[SourceLocation, Any] | ValidationIssue],
    parse: Callable[[SourceLocation, Any], Parsed],
) -> Iterator[Parsed | ValidationIssue]:
    """Applies `parse` to each entry. Failures become issues, so that all are reported."""
    for entry in entries:
        if isinstance(entry, ValidationIssue):
            yield entry
            continue
        location, content = entry
        try:
            yield parse(location, content)
        except KeyError as error:
            yield ValidationIssue("bad_entry", location, f"{error} is missing")
        except (TypeError, ValueError) as error:
            yield ValidationIssue("bad_entry", location, str(error))


def report_issues(items: Iterable[Any]) -> list[Any]:
    """Raises `InputError` for fatal problems, logs the other problems, and returns the rest."""
    errors, warnings, valid_items = [], defaultdict(list), []
    for item in items:
        if not isinstance(item, ValidationIssue):
            valid_items.append(item)
        elif item.is_fatal:
            errors.append(item)
        else:
            warnings[item.kind].append(item)
    if len(errors) == 1:
        raise InputError(str(errors[0]))
    if errors:
        raise InputError(
            f"Found {len(errors):,} errors in the annotations:{format_item_list(errors)}"
        )
    for kind, problems in warnings.items():
        log_info(f"{WARNING_LABELS[kind]}: {len(problems):,}.{format_item_list(problems, 3)}")
    return valid_items


def read_text(path: Path) -> str:
    """Returns the content of a UTF-8 file, without a byte-order mark and with `\\n` newlines."""
    try:
        if (size := path.stat().st_size) > MAX_FILE_BYTES:
            raise InputError(f"{path} has {size:,} bytes, and the limit is {MAX_FILE_BYTES:,}.")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line_number}: invalid UTF-8. Convert the file to UTF-8; in a "
            'spreadsheet, save it as "CSV UTF-8".'
        ) from error


def parse_image_id(value: object) -> ImageId:
    """Returns the canonical form of an id: 7, 7.0, "7" and "7.0" are all 7."""
    if type(value) is int:
        return value
    if isinstance(value, str) and (name := value.strip()):
        return int(digits) if (digits := name.removesuffix(".0")).isdecimal() else name
    if isinstance(value, float) and value.is_integer():
        return int(value)
    raise TypeError(f"expected an image id, got {value!r:.60}")


def infer_image_id(path: PurePath) -> ImageId:
    """Returns the id of a file without annotations: the number in a COCO name, or the file name.

    >>> [infer_image_id(Path(name)) for name in ("a/COCO_test2014_000000000001.jpg", "a/1.jpg")]
    [1, '1.jpg']
    """
    match = _COCO_NAME.fullmatch(path.name)
    return parse_image_id(match[1] if match else path.name or ".")
