"""No model is scored on a training image, or on a duplicate of one."""

import csv
import dataclasses
import json

import numpy as np
import pytest
from PIL import Image

from captioner import checkpoints
from captioner.checkpoints.export import export_checkpoint
from captioner.cli.main import main
from captioner.config import Data
from captioner.data.dataset import load_splits
from captioner.data.scenes import generate_scenes
from captioner.encoders import patches
from captioner.encoders.cache import FeatureCache
from captioner.errors import InputError
from captioner.storage.training_digest import TrainingDataDigest
from captioner.training.run import train
from tests.pretrained.tiny import write_model
from tests.tiny import get_cli_error, make_tiny_config

SHORT_RUN_SETTINGS = {
    "scst.epochs": 0,
    "xe.epochs": 1,
    "sweep.beam_sizes": (1,),
    "sweep.alphas": (0.7,),
}


def run_sweep(output_directory, *flags):
    main(["eval", "sweep", "--beam_sizes=1", "--alphas=0.7", f"--out={output_directory}", *flags])
    rows = list(csv.DictReader((output_directory / "sweep.csv").read_text().splitlines()))
    results = [
        json.loads((output_directory / row["cell"] / "captions.json").read_text()) for row in rows
    ]
    return rows, [{entry["image_id"]: entry["caption"] for entry in cell} for cell in results]


def reassign_splits(splits):
    """Scenes 0, 10... are the default test images, 1, 11... are val, and the others train."""

    def edit_entries(images):
        for image in images:
            image["split"] = splits.get(image["imgid"] % 10, "train")

    return edit_entries


def load_scene_splits(annotations, **settings):
    data = Data(annotations=str(annotations), **settings)
    return load_splits(data, ["train", "test"], FeatureCache(patches.ENCODER, "float32"))


@pytest.fixture
def leaky_annotations(write_edited_scenes, scenes, tmp_path):
    """The scenes, with a JPEG copy of a training image as the first of the 6 test images."""
    Image.open(scenes.parent / "2.png").save(tmp_path / "copy.jpg", quality=90)
    return write_edited_scenes(lambda images: images[0].update(filename="copy.jpg"))


@pytest.mark.parametrize("near_duplicates", [True, False])
def test_written_history_recognises_the_same_images(leaky_annotations, tmp_path, near_duplicates):
    splits = load_scene_splits(leaky_annotations, near_duplicates=near_duplicates)
    (history := TrainingDataDigest.from_split(splits["train"])).write(tmp_path / "history.npz")
    restored = TrainingDataDigest.read(tmp_path / "history.npz")
    assert restored.has_images(splits["train"]).all()
    assert restored.has_images(splits["test"]).tolist() == [near_duplicates] + [False] * 5
    assert restored.mean_length == history.mean_length
    np.testing.assert_array_equal(restored.captions, history.captions)


def test_history_without_signatures_is_backfilled_from_its_data(leaky_annotations, scenes):
    splits = load_scene_splits(leaky_annotations)
    history = dataclasses.replace(TrainingDataDigest.from_split(splits["train"]), signatures=None)
    backfilled = history.backfill_signatures(Data(annotations=str(scenes)))
    assert backfilled.has_images(splits["test"]).tolist() == [True] + [False] * 5
    without_data = history.backfill_signatures(Data(annotations="missing.json"))
    assert without_data.has_images(splits["train"]).all()
    assert not without_data.has_images(splits["test"]).any()


def test_corrupt_or_pickled_history_is_refused(tmp_path):
    (tmp_path / "corrupt.npz").write_bytes(b"PK")
    np.savez(tmp_path / "pickled.npz", format_version=np.array([{}], object))
    for name in ("corrupt.npz", "pickled.npz"):
        with pytest.raises(InputError, match="Cannot read the training history"):
            TrainingDataDigest.read(tmp_path / name)


def test_resized_copies_of_training_images_are_excluded(trained_run, scenes, tmp_path, capsys):
    lines = ["image_id,image,split,caption"]
    for number in range(20):
        image = Image.open(scenes.parent / f"{number}.png").resize((160, 120))
        image.save(tmp_path / f"copy of {number}.jpg", quality=90)
        lines.append(f"{number},copy of {number}.jpg,test,a shape")
    (tmp_path / "other.csv").write_text("\n".join(lines))
    flags = [f"--checkpoint={trained_run}/xe", f"--annotations={tmp_path}/other.csv"]
    (row,), (captions,) = run_sweep(tmp_path / "out", *flags)
    assert (row["images"], set(captions)) == ("4", {0, 1, 10, 11})
    assert "Leaving out 16 of the 20 test images" in capsys.readouterr().err
    main(["eval", "errors", *flags, "--split=test", "--noexact", f"--out={tmp_path}/errors"])
    assert "on 4 images" in capsys.readouterr().out


def test_split_of_only_training_images_is_refused(trained_run, write_edited_scenes, tmp_path):
    flags = [
        f"--checkpoint={trained_run}/xe",
        f"--annotations={write_edited_scenes(reassign_splits({2: 'test', 3: 'val'}))}",
    ]
    for command in ("sweep", "errors"):
        assert "6 of the 6" in get_cli_error("eval", command, *flags, f"--out={tmp_path}/out")


def test_history_is_inherited_by_init_from_and_merged_across_a_sweep(
    trained_run, write_edited_scenes, tmp_path
):
    annotations = write_edited_scenes(reassign_splits({0: "test", 2: "test", 3: "val"}))
    with pytest.raises(SystemExit, match="6 of the 6 val images are training images"):
        main(["train", f"--init_from={trained_run}/xe", f"--config.data.annotations={annotations}",
              f"--workdir={tmp_path}/refused"])  # fmt: skip
    annotations = write_edited_scenes(reassign_splits({0: "val", 1: "test", 2: "test"}))
    (row,) = train(
        make_tiny_config(annotations, SHORT_RUN_SETTINGS),
        tmp_path / "next",
        init_from=trained_run / "xe",
    )
    assert row["images"] == 6

    annotations = write_edited_scenes(reassign_splits({0: "test", 2: "test", 3: "val"}))
    train(make_tiny_config(annotations, SHORT_RUN_SETTINGS), tmp_path / "apart")
    single_flags = [f"--checkpoint={tmp_path}/apart/xe", f"--annotations={annotations}"]
    assert len(run_sweep(tmp_path / "single_flags", *single_flags)[1][0]) == 12
    _, both = run_sweep(tmp_path / "both", *single_flags, f"--checkpoint={tmp_path}/next/xe")
    assert [set(captions) for captions in both] == [set(range(0, 60, 10))] * 2


@pytest.mark.slow
@pytest.mark.parametrize("start_flag", ["--init_from", "--config.model.base"])
def test_run_from_an_export_excludes_the_exports_training_images(tmp_path, start_flag, no_report):
    image_directory = generate_scenes(200).parent
    rows = [f"{image_directory}/{number}.png,a red circle\n" for number in range(200)]
    (annotations := tmp_path / "captions.csv").write_text("image,caption\n" + "".join(rows))
    first_training_split = load_scene_splits(annotations)["train"]
    (tmp_path / "base").mkdir()
    checkpoint = checkpoints.load(write_model(tmp_path / "base"))
    checkpoint = dataclasses.replace(
        checkpoint, history=TrainingDataDigest.from_split(first_training_split)
    )
    export_checkpoint(checkpoint, tmp_path / "export")

    settings = {"data.annotations": annotations, "data.split_seed": 1, "data.first_train": 8}
    settings |= {"data.max_length": 12, "xe.epochs": 1, "sweep.beam_sizes": 1, "sweep.alphas": 0}
    flags = [f"--config.{name}={value}" for name, value in settings.items()]
    flags += ["--config=pretrained", f"{start_flag}={tmp_path}/export"]
    main(["train", *flags, f"--workdir={tmp_path}/run"])
    splits = json.loads((tmp_path / "run/split.json").read_text())
    for split_name, sweep_name in [("test", "sweep"), ("val", "validation")]:
        results_path = next(tmp_path.glob(f"run/{sweep_name}/cells/*/captions.json"))
        scored_ids = {entry["image_id"] for entry in json.loads(results_path.read_text())}
        assert scored_ids == set(splits[split_name]) - set(first_training_split.ids)
        assert len(scored_ids) < len(splits[split_name])


def test_training_statistics_do_not_depend_on_evaluation_annotations(
    trained_stage, write_edited_scenes, tmp_path
):
    flags = [
        f"--checkpoint={trained_stage}",
        "--strategy=mbr_beam",
        "--mbr_samples=4",
        "--beam_sizes=3",
    ]
    flags += ["--length_rule=word_reward"]
    (expected_row,), (captions,) = run_sweep(
        tmp_path / "original", *flags, f"--annotations={write_edited_scenes(list)}"
    )

    def train_on_the_outputs(images):
        for image in images:
            if image["split"] == "train":
                image["sentences"] = [*captions.values(), "very long " * 40]

    other = write_edited_scenes(train_on_the_outputs)
    (row,), (actual_captions,) = run_sweep(tmp_path / "other", *flags, f"--annotations={other}")
    assert actual_captions == captions
    assert row["novel"] == expected_row["novel"] != "0.0"


def test_init_from_inherits_data_and_model_settings(trained_run, tmp_path, no_report, no_sweep):
    settings = ["xe.epochs=0", "polish.epochs=0", "scst.epochs=1", "scst.batch_size=11"]
    settings += ["scst.samples=2", "sweep.beam_sizes=1", "sweep.alphas=0.7", "sweep.split=val"]
    flags = [f"--config.{setting}" for setting in settings]
    main(["train", f"--init_from={trained_run}/xe", *flags, f"--workdir={tmp_path}"])
    before, after = checkpoints.load(trained_run / "xe"), checkpoints.load(tmp_path / "scst/0")
    assert (after.config.data, after.config.model) == (before.config.data, before.config.model)
    assert after.digest == before.digest
