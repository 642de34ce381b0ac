"""Selects the packaged config for a user's data when `--config` is not given."""

from collections.abc import Collection, Sequence
from pathlib import Path

from captioner.config import PRETRAINED, Data
from captioner.data.dataset import open_dataset
from captioner.io.console import log_info
from captioner.storage.manifest import read_manifest

MIN_CAPTIONS_FROM_SCRATCH = 10_000
"""With fewer training captions, fine-tuning a pretrained model scores higher."""
MIN_DISTINCT_FRACTION = 0.9
"""Below this fraction of distinct captions, they follow templates, which few examples teach."""


def find_existing_recipe(data: Data, run_directory: Path | None) -> str | None:
    """Returns the recipe of the run in `run_directory` or, if that is None, of a run on `data` in a
    default workdir."""
    annotation_paths = (data.annotations, str(Path(data.annotations).absolute()))
    default_directories = [Path("runs", name) for name in ("small", PRETRAINED)]
    for directory in [run_directory] if run_directory else default_directories:
        model_kind = read_manifest(directory).settings.get("model.kind")
        annotations = read_manifest(directory).sources.get("data.annotations")
        if model_kind and (run_directory or annotations in annotation_paths):
            return PRETRAINED if model_kind == PRETRAINED else "small"
    return None


def has_too_few_captions(references: Collection[Sequence[str]]) -> bool:
    """Returns whether these images' captions are too few to train a decoder from scratch."""
    if sum(map(len, references)) >= MIN_CAPTIONS_FROM_SCRATCH:
        return False
    caption_sets = list(map(set, references))
    distinct_count = len(set().union(*caption_sets))
    return distinct_count >= MIN_DISTINCT_FRACTION * sum(map(len, caption_sets))


def prefers_pretrained(references: Collection[Sequence[str]]) -> bool:
    """The pretrained model is an English one, so it needs captions that are mostly ASCII."""
    captions = [text for image_references in references for text in image_references]
    is_mostly_ascii = 2 * sum(map(str.isascii, captions)) > len(captions)
    return is_mostly_ascii and has_too_few_captions(references)


def select_recipe(data: Data) -> str:
    references = open_dataset(data).get_references(["train"]).values()
    if not prefers_pretrained(references):
        return "small"
    log_info(
        f"{sum(map(len, references)):,} training captions are too few to train from scratch, so "
        "this run fine-tunes a pretrained model. --config=small trains from scratch anyway."
    )
    return PRETRAINED
