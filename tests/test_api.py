import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import captioner
from captioner.errors import InputError
from captioner.training.run import train
from tests.tiny import make_tiny_config


@pytest.fixture(scope="module")
def trained_model(trained_stage):
    return captioner.load(trained_stage)


def test_paths_pil_images_and_arrays_give_the_same_captions(trained_model, scenes):
    path = scenes.parent / "0.png"
    image = Image.open(path)
    rotated = image.transpose(Image.Transpose.ROTATE_90)
    rotated.getexif()[0x0112] = 6  # EXIF orientation: rotated by 90 degrees
    pixels = np.asarray(image)
    images = [path, str(path), image, rotated, pixels, pixels / 255, pixels.astype(int)]
    expected, *results = trained_model.caption(images, beam_size=5, count=3)
    assert len({caption.text for caption in expected}) == 3
    results += [trained_model.caption(path, count=3), *trained_model.caption(pixels[None], count=3)]
    expected_texts, expected_log_probs, _ = zip(*expected, strict=True)
    for captions in results:
        texts, log_probs, _ = zip(*captions, strict=True)
        assert texts == expected_texts
        assert log_probs == pytest.approx(expected_log_probs, abs=1e-4)
    for caption in expected:
        assert trained_model.log_prob(image, caption.text) == pytest.approx(
            caption.log_prob, abs=1e-4
        )
    assert all(caption.finished for caption in expected)
    assert trained_model.caption([]) == []
    assert len(repr(trained_model)) < 200


@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        ([None], {}, "a path, a PIL image or an array"),
        (np.zeros((3, 8, 8)), {}, "height, width, 3"),
        (np.full((8, 8, 3), -1.0), {}, "from 0 to 255"),
        ("nowhere.jpg", {}, "No such file"),
        ([], {"beams": 3}, "There is no option beams"),
        ([], {"beam_size": 0}, "beam_size must be from 1"),
    ],
)
def test_invalid_input_raises_input_error(trained_model, images, options, message):
    with pytest.raises(InputError, match=message):
        trained_model.caption(images, **options)


def test_workdir_loads_the_selected_stage_width_and_alpha(trained_stage):
    selection = json.loads((trained_stage.parent / "best.json").read_text())
    trained = captioner.load(trained_stage.parent)
    assert trained.best == {key: selection[key] for key in ("stage", "beam_size", "alpha")}
    assert trained.checkpoint.stage == selection["stage"]


def test_library_calls_do_not_configure_the_allocator(trained_run, scenes, tmp_path, monkeypatch):
    monkeypatch.setattr("ctypes.CDLL", None)
    captioner.load(trained_run).caption(scenes.parent / "0.png")
    train(make_tiny_config(scenes), shutil.copytree(trained_run, tmp_path / "run"))


def test_import_and_help_do_not_import_jax():
    script = "import atexit, sys; atexit.register(lambda: print('jax' in sys.modules))\n"
    script += "from captioner.cli.main import main; main(['train', '--help'])"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "--config.xe.epochs" in process.stdout
    assert process.stdout.endswith("False\n")
