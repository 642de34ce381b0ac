"""The reader of WebDataset shards: tar files in which the members `KEY.*` form one sample."""

import dataclasses
import json
import lzma
import tarfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from captioner.data.readers.examples import EmbeddedSample, ReadOptions, Row, SourceLocation
from captioner.data.readers.sidecars import resolve_sidecar_mode, split_sidecar
from captioner.data.readers.values import (
    CAPTION_NAMES,
    is_image_name,
    normalize_name,
    require_object,
)
from captioner.errors import InputError
from captioner.io.console import track_progress
from captioner.io.feature_arrays import MAX_FILE_BYTES

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")

_TEXT_SUFFIXES = (".txt", ".text", ".caption")
_READ_ERRORS = (
    OSError,
    EOFError,
    TypeError,
    ValueError,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
)


@dataclasses.dataclass
class MemberGroup:
    """The members of one key. A member's extension is all that follows its first dot."""

    key: str
    extensions: set[str] = dataclasses.field(default_factory=set)
    fields: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The content of `KEY.json`, and that of each `KEY.NAME.json` under NAME."""
    texts: dict[str, str] = dataclasses.field(default_factory=dict)
    """By extension."""
    image_name: str = ""
    image_file: str = ""
    """Where the image was stored. Empty if the sample has none."""


def read_samples(
    paths: Sequence[Path], options: ReadOptions, store_image: Callable[[bytes], str]
) -> Iterator[tuple[list[EmbeddedSample], str]]:
    """Yields each shard's samples and caption column. Passes the images to `store_image`."""
    shards = {path: _read_shard(path, options.image_column, store_image) for path in paths}
    extensions = {
        path: _select_text_extension(shards[path], options.caption_column, path) for path in paths
    }
    texts = [group.texts.get(extensions[path], "") for path in paths for group in shards[path]]
    mode = resolve_sidecar_mode(texts, paths[0].parent, options)
    for path, extension in extensions.items():
        samples = []
        for number, group in enumerate(shards[path], 1):
            if extension:
                group.fields["txt"] = split_sidecar(group.texts.get(extension, ""), mode)
            # A sample without an image gets an empty file, which is later reported as unreadable.
            stored_file = group.image_file or store_image(b"")
            row = Row(SourceLocation(path, number, ""), group.fields)
            samples.append(EmbeddedSample(row, group.image_name or group.key, stored_file))
        yield samples, "txt" if extension else options.caption_column


def _read_shard(
    path: Path, image_extension: str, store_image: Callable[[bytes], str]
) -> list[MemberGroup]:
    """Reads a shard in one pass. A sample's members need not be adjacent."""
    groups, groups_by_key = [], {}
    try:
        for key, extension, content in track_progress(_read_members(path), path.name, "file"):
            group = groups_by_key.get(key)
            if group is None or extension in group.extensions:  # concatenated shards reuse keys
                groups.append(group := MemberGroup(key))
                groups_by_key[key] = group
            group.extensions.add(extension)
            if extension == image_extension or (
                not image_extension and is_image_name(f".{extension}")
            ):
                if group.image_file:
                    raise ValueError(
                        f"{group.image_name} and {key}.{extension} are both images: "
                        "set image_column to the extension of one"
                    )
                group.image_name, group.image_file = f"{key}.{extension}", store_image(content)
            elif extension == "json":
                group.fields |= require_object(json.loads(content))
            elif extension.endswith(".json"):
                group.fields.setdefault(extension.removesuffix(".json"), json.loads(content))
            elif f".{extension}".endswith(_TEXT_SUFFIXES):
                is_sidecar = is_image_name(f".{extension.removesuffix('.txt')}")  # KEY.jpg.txt
                group.texts["txt" if is_sidecar else extension] = content.decode("utf-8-sig")
    except _READ_ERRORS as error:
        raise InputError(f"Cannot read {path}: {error}.") from error
    return groups


def _select_text_extension(groups: Sequence[MemberGroup], caption_column: str, path: Path) -> str:
    """Returns the extension of the members that hold the captions, or "" if the JSON does."""
    extensions = sorted({extension for group in groups for extension in group.texts})
    if caption_column:
        return next((x for x in extensions if caption_column in (x, x.removesuffix(".txt"))), "")
    if "txt" in extensions:
        return "txt"
    candidates = [x for x in extensions if normalize_name(x.partition(".")[0]) in CAPTION_NAMES]
    if not candidates and not any(group.fields for group in groups):
        candidates = extensions
    if len(candidates) > 1:
        raise InputError(
            f"{path}: ambiguous caption column: set caption_column to {' or '.join(candidates)}."
        )
    return "".join(candidates)


def _read_members(path: Path) -> Iterator[tuple[str, str, bytes]]:
    """Yields the key, lowercase extension and content of each regular, non-hidden member."""
    with tarfile.open(path) as archive:
        for member in archive:
            directory, slash, name = member.name.removeprefix("./").rpartition("/")
            stem, _, extension = name.partition(".")
            if member.size > MAX_FILE_BYTES:
                raise ValueError(f"{member.name} exceeds the limit of {MAX_FILE_BYTES:,} bytes")
            if stem and member.isfile() and (file := archive.extractfile(member)):
                yield directory + slash + stem, extension.lower(), file.read()
        # A complete archive ends with a block of zeros. `tarfile` also stops at any invalid block.
        if (file := archive.fileobj) and file.seek(archive.offset) and file.read(512) != bytes(512):
            raise ValueError("the archive is truncated or corrupt")
