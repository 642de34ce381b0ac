"""A sweep cell: the captions and scores of one checkpoint, width and alpha, and their files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from captioner.errors import InputError
from captioner.io.files import read_json, write_json

FORMAT_VERSION = 1
CAPTIONS_FILENAME, SCORES_FILENAME = "captions.json", "scores.json"
Row = dict[str, Any]
CaptionSets = list[list[str]]
"""Each image's captions, in rank order. The main metrics score only the first."""


class SweepCell(NamedTuple):
    """The content of `scores.json`. The field names are its keys."""

    corpus: Row
    """Corpus-level scores and statistics, by column name."""
    per_image: dict[str, list]
    metrics: Mapping[str, Row] = {}
    """The scorer's description of each metric, from which stale scores are detected."""

    def get_per_image_arrays(self, *names: str) -> dict[str, np.ndarray]:
        """Returns the per-image columns `names` as float arrays."""
        return {name: np.array(self.per_image[name], float) for name in names}


class UnsupportedFormatError(InputError):
    """A newer release wrote the cell, so this one must neither read nor overwrite it."""


def write_cell(directory: Path, cell: SweepCell, caption_sets: CaptionSets) -> None:
    image_ids = cell.per_image["image_id"]
    results = [
        {"image_id": image_id, "caption": first} | ({"others": others} if others else {})
        for image_id, (first, *others) in zip(image_ids, caption_sets, strict=True)
    ]
    write_json(directory / CAPTIONS_FILENAME, results)
    record = {"format_version": FORMAT_VERSION, **cell._asdict()}
    write_json(directory / SCORES_FILENAME, record, indent=None)


def read_cell(directory: Path) -> SweepCell:
    path = directory / SCORES_FILENAME
    match record := read_json(path):
        case {"format_version": int(version)} if version > FORMAT_VERSION:
            raise UnsupportedFormatError(
                f"{path} needs a newer captioner: its format_version is {version}, and this "
                f"release supports up to {FORMAT_VERSION}."
            )
        case {"format_version": _, "corpus": dict(corpus), "per_image": dict(per_image)}:
            return SweepCell(corpus, per_image, record.get("metrics", {}))
    raise InputError(
        f"{path} is not a captioner scores file: expected the keys format_version, corpus and "
        "per_image."
    )


def load_cell_if_valid(directory: Path, image_ids: list) -> tuple[SweepCell, CaptionSets] | None:
    """Returns the stored cell and captions, or None if either is missing, corrupt, or for other
    images than `image_ids`."""
    try:
        cell, results = read_cell(directory), read_json(directory / CAPTIONS_FILENAME)
        caption_sets = [[result["caption"], *result.get("others", [])] for result in results]
        captioned_ids = [result["image_id"] for result in results]
        is_valid = cell.per_image["image_id"] == captioned_ids == image_ids
    except UnsupportedFormatError:
        raise
    except (InputError, KeyError, TypeError):
        return None
    return (cell, caption_sets) if is_valid else None
