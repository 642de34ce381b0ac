"""The reader of sidecar files: `1.txt` or `1.jpg.txt` holds the captions of `1.jpg`."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from captioner.data.readers.examples import (
    ReadOptions,
    Row,
    SourceLocation,
    ValidationIssue,
    read_text,
)
from captioner.data.readers.values import is_image_name
from captioner.io.console import log_info
from captioner.io.files import walk_files

_PARAGRAPH_BREAK = re.compile(r"\n\s*\n")
_MARKDOWN_OR_LEAD_IN = re.compile(r"^\s*(#{1,6} |\*\*|[-*•] )|:\s*$", re.MULTILINE)


def find_sidecar_files(directory: Path) -> set[Path]:
    if not any(path.suffix == ".txt" for path in walk_files(directory)):
        return set()  # avoids sorting and pairing a large image directory
    return set(filter(None, _pair_sidecars(_list_visible_files(directory)).values()))


def read_sidecars(directory: Path, options: ReadOptions) -> Iterator[Row | ValidationIssue]:
    files = _list_visible_files(directory)
    sidecars = _pair_sidecars(files)
    image_counts = Counter(sidecars.values())
    texts = {path: read_text(path) for path in image_counts if path}
    mode = resolve_sidecar_mode(list(texts.values()), directory, options)
    for image, sidecar in sidecars.items():
        location = SourceLocation(sidecar or image, 1)
        if sidecar and image_counts[sidecar] > 1:
            message = f"several images match this file: rename it to {image.name}.txt or the like"
            yield ValidationIssue("bad_entry", location, message)
        else:
            captions = split_sidecar(texts[sidecar], mode) if sidecar else []
            yield Row.from_fields(location, files[image], files[image], captions)
    for path in files:
        if path.suffix == ".txt" and path not in texts:
            yield ValidationIssue(
                "unlisted_image", SourceLocation(path, 1), "no image has this name"
            )


def resolve_sidecar_mode(texts: Sequence[str], source: Path, options: ReadOptions) -> str:
    """Returns "lines" or "file" for all of a data set's sidecars, and logs an automatic choice."""
    if options.sidecar_captions != "auto":
        return options.sidecar_captions
    multiline_texts = [text for text in map(str.strip, texts) if "\n" in text]
    if options.legacy or not multiline_texts:
        return "lines"
    formatted_count = sum(
        bool(_PARAGRAPH_BREAK.search(text) or _MARKDOWN_OR_LEAD_IN.search(text))
        for text in multiline_texts
    )
    mode, alternative = ("file", "lines")
    if 2 * formatted_count < len(multiline_texts):
        mode, alternative = alternative, mode
    log_info(
        f"{source} has {len(multiline_texts):,} text files with several lines, and "
        f"{formatted_count:,} of them have paragraphs or Markdown. Reading one caption per "
        f"{mode.removesuffix('s')}. For one per {alternative.removesuffix('s')}, pass "
        f"--sidecar_captions={alternative} or, for training, "
        f"--config.data.sidecar_captions={alternative}."
    )
    return mode


def split_sidecar(text: str, mode: str) -> list[str]:
    parts = text.split("\n") if mode == "lines" else [text.replace("\r\n", "\n")]
    return [caption for part in parts if (caption := part.strip())]


def _list_visible_files(directory: Path) -> dict[Path, str]:
    """Maps each non-hidden file below `directory`, in sorted order, to its relative name."""
    names = {path: path.relative_to(directory).as_posix() for path in sorted(walk_files(directory))}
    return {path: name for path, name in names.items() if "/." not in f"/{name}"}


def _pair_sidecars(files: Mapping[Path, str]) -> dict[Path, Path | None]:
    """Maps each image among `files` to its sidecar, or to None."""
    sidecars = {}
    for image in (path for path in files if is_image_name(path.name)):
        candidates = image.with_name(f"{image.name}.txt"), image.with_suffix(".txt")
        sidecars[image] = next((path for path in candidates if path in files), None)
    return sidecars
