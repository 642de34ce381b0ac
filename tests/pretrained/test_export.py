import dataclasses
import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from captioner import checkpoints
from captioner.checkpoints import export
from captioner.checkpoints.base_model import load_base_history
from captioner.checkpoints.pretrained import override_inference_settings
from captioner.encoders import smolvlm
from captioner.encoders.preprocessing import Preprocessing
from captioner.encoders.repository import Repository
from captioner.errors import InputError
from captioner.storage.training_digest import TrainingDataDigest
from tests.pretrained import tiny
from tests.pretrained.reference import GRID_SIDES, REFERENCE_DIRECTORY

POSITION_TABLE = smolvlm.VISION_PREFIX + smolvlm.POSITION_EMBEDDING


def load_position_ids(grid_side, table_side):
    return np.load(REFERENCE_DIRECTORY / "position_ids.npz")[f"{grid_side}_of_{table_side}"]


@pytest.mark.parametrize("side", GRID_SIDES)
def test_transformers_selects_each_patchs_position_embedding(side):
    patch_indices = np.arange(side**2)
    stride = export.choose_position_stride(side)
    table = export.upsample_position_embeddings(patch_indices.reshape(side, side, 1), stride)
    np.testing.assert_array_equal(table[load_position_ids(side, stride * side), 0], patch_indices)


def test_transformers_misplaces_patches_without_upsampling():
    assert (load_position_ids(20, 20) != np.arange(400)).sum() == 39


def test_export_round_trips_position_embeddings_and_preprocessing(base, tmp_path):
    export.export_checkpoint(checkpoints.load(base), tmp_path / "first")
    export.export_checkpoint(checkpoints.load(tmp_path / "first"), tmp_path / "second")
    expected = load_file(base / "model.safetensors")[POSITION_TABLE]
    for directory in (tmp_path / "first", tmp_path / "second"):
        vision_config = json.loads((directory / "config.json").read_text())["vision_config"]
        table = load_file(directory / "model.safetensors")[POSITION_TABLE]
        position_ids = load_position_ids(6, vision_config["image_size"] // 4)
        np.testing.assert_array_equal(table[position_ids], expected)
        repository = Repository.open(str(directory))
        assert smolvlm.resolve_tile_size(repository, 0) == 24
        preprocessing = Preprocessing.from_repository(repository)
        assert preprocessing == Preprocessing.from_repository(Repository.open(str(base)))


@pytest.mark.parametrize(("max_length", "expected"), [(0, (48, True)), (9, (9, False))])
def test_export_keeps_its_length_limit(base, tmp_path, max_length, expected):
    checkpoint = override_inference_settings(checkpoints.load(base), max_length=max_length)
    export.export_checkpoint(checkpoint, tmp_path / "export")
    model = checkpoints.load(tmp_path / "export").model
    assert (model.max_length, model.can_exceed_max_length) == expected


def test_export_keeps_its_training_history(base, tmp_path):
    hashes = np.array([3, 2**63], np.uint64)
    history = TrainingDataDigest(images=hashes, captions=hashes[:1], mean_length=4.5)
    checkpoint = dataclasses.replace(checkpoints.load(base), history=history)
    export.export_checkpoint(checkpoint, tmp_path / "export")
    exported = checkpoints.load(tmp_path / "export")
    for actual in (exported.history, load_base_history(exported.config.model)):
        np.testing.assert_array_equal(actual.images, hashes)
    assert checkpoints.load(base).history is None

    (tmp_path / "export" / export.EXPORT_FILE_NAME).unlink()
    with pytest.raises(InputError, match=f"has no {export.EXPORT_FILE_NAME}"):
        checkpoints.load(tmp_path / "export")


def test_format_1_export_keeps_its_training_preprocessing(base_copy):
    metadata = {"format_version": 1, "prompt": "What?", "max_length": 20}
    tiny.update_json(base_copy / "config.json", captioner=metadata)
    model = checkpoints.load(base_copy).model
    assert (model.settings.prompt, model.max_length) == ("What?", 20)
    assert model.encoder.identity.endswith("bicubic 24, mean + 3x3")
