"""Loads the checkpoints, images and captions of a workdir's final sweep."""

import contextlib
import io
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from captioner import checkpoints
from captioner.checkpoints import Checkpoint
from captioner.data.dataset import Split, open_dataset
from captioner.errors import InputError
from captioner.io.files import read_json
from captioner.io.images import load_image
from captioner.models.factory import get_feature_cache
from captioner.settings import override
from captioner.storage import cells, migrations, workdir
from captioner.storage.cells import Row
from captioner.storage.results import Result, Run

_THUMBNAIL_SIZE = 224


def load_swept_checkpoint(run: Run, stage: str, code: Sequence[str]) -> Checkpoint:
    checkpoint = checkpoints.load(run.directory / stage, code)
    if checkpoint.digest != run.stages[stage].key.weights:
        raise InputError(
            f"The weights in {run.directory / stage} differ from those that were swept."
        )
    return checkpoint


def load_swept_split(run: Run, checkpoint: Checkpoint) -> Split:
    """Returns the final sweep's images, from the location that the run last recorded."""
    result = run.results[0]
    name = result.key.images.split
    config = override(checkpoint.config, {"data.images": "", **run.sources})
    config = migrations.restore_legacy_settings(config, run.settings)
    with contextlib.redirect_stderr(io.StringIO()):  # training has already printed these warnings
        dataset = open_dataset(config.data)
        split = dataset.load([name], get_feature_cache(config))[name]
    if not workdir.matches_split_digest(run.get_split_digest(name), split):
        raise InputError(f"The {name} split of {run.directory} has changed since it was swept.")
    indices = {image_id: index for index, image_id in enumerate(split.ids)}
    return split.select_images([indices[entry["image_id"]] for entry in read_captions(result)])


def read_captions(result: Result) -> list[Row]:
    assert result.cell
    return read_json(result.cell / cells.CAPTIONS_FILENAME)


def encode_thumbnail(path: Path) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(load_image(path, _THUMBNAIL_SIZE)).save(buffer, "JPEG", quality=80)
    return buffer.getvalue()
