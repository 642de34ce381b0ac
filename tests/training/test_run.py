import json
import shutil
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

from captioner import checkpoints
from captioner.config import load
from captioner.errors import InputError
from captioner.metrics.interface import MetricUnavailableError
from captioner.models.vocabulary import UNK
from captioner.settings import override
from captioner.training.run import train
from tests.pretrained import tiny as tiny_pretrained
from tests.tiny import assert_same_run, make_tiny_config, read_directory, read_log_rows

pytestmark = pytest.mark.slow


def test_a_model_learns_to_condition_on_the_image(write_edited_scenes, tmp_path):
    def describe_background(images):
        for image in images:
            is_dark = np.median(Image.open(image["filename"])) < 50
            image["sentences"] = ["it is very dark" if is_dark else "a rather grey one"]

    changes = {"xe.batch_size": 1, "xe.save_every": 100, "xe.learning_rate": 0.01, "scst.epochs": 0}
    changes |= {"sweep.beam_sizes": (1,), "sweep.alphas": (0.7,)}
    rows = train(
        make_tiny_config(write_edited_scenes(describe_background), changes), tmp_path / "run"
    )
    assert rows[0]["cider"] == pytest.approx(1000)


def test_each_stage_keeps_its_best_and_latest_checkpoints(trained_run):
    for stage in ("xe", "scst"):
        rows = [
            row
            for row in read_log_rows(trained_run)
            if row["stage"] == stage and "val_cider" in row
        ]
        best_step = max(rows, key=lambda row: row["val_cider"])["step"]
        assert [row["step"] for row in rows] == {"xe": [5, 10], "scst": [0, 5, 10]}[stage]
        assert checkpoints.load(trained_run / stage).step == best_step
        assert {int(path.name) for path in (trained_run / stage).iterdir()} == {best_step, 8, 10}
        events = b"".join(read_directory(trained_run / "tensorboard" / stage).values())
        assert b"val_cider" in events and b"val_loss" in events


def test_keep_every_retains_intermediate_checkpoints(scenes, tmp_path, no_sweep):
    config = make_tiny_config(
        scenes, {"xe.select_by": "loss", "xe.keep_every": 1, "scst.epochs": 0}
    )
    train(config, tmp_path, init_from="")  # an empty path means no checkpoint
    assert {int(path.name) for path in (tmp_path / "xe").iterdir()} == {5, 8, 10}
    assert checkpoints.load(tmp_path / "xe").step == 10


def test_a_setting_missing_from_a_workdir_is_compared_with_its_default(
    trained_run, scenes, tmp_path
):
    workdir = shutil.copytree(trained_run, tmp_path / "older")
    record = json.loads((workdir / "settings.json").read_text())
    del record["settings"]["xe.keep_every"]
    (workdir / "settings.json").write_text(json.dumps(record))
    assert train(make_tiny_config(scenes), workdir)
    with pytest.raises(InputError, match=r"xe\.keep_every\b.*0.*1"):
        train(make_tiny_config(scenes, {"xe.keep_every": 1}), workdir)


@pytest.mark.parametrize("stage", ["xe", "scst"])
def test_a_run_killed_mid_epoch_resumes_bit_equal(
    trained_run, scenes, tmp_path, monkeypatch, capsys, no_sweep, stage
):
    save = checkpoints.save

    def interrupt_at_step_5(directory, checkpoint, *arguments):
        if (checkpoint.stage, checkpoint.step) == (stage, 5):
            (directory / "5.orbax-checkpoint-tmp").mkdir()
            raise KeyboardInterrupt
        save(directory, checkpoint, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoints, "save", interrupt_at_step_5)
        train(make_tiny_config(scenes), tmp_path)
    train(make_tiny_config(scenes), tmp_path)
    stderr = capsys.readouterr().err
    assert "interrupted; using the previous checkpoint" in stderr
    assert f"{stage.upper()}: resuming at step 4 of 10" in stderr
    assert_same_run(tmp_path, trained_run)


def test_a_corrupt_latest_checkpoint_falls_back_to_the_previous_one(
    trained_run, scenes, tmp_path, capsys, no_sweep
):
    workdir = shutil.copytree(trained_run, tmp_path / "moved")
    for path, content in read_directory(workdir / "scst/10/weights").items():
        path.write_bytes(content[: len(content) // 2])
    train(make_tiny_config(scenes), workdir)
    assert f"corrupt; using {workdir / 'scst/8'}" in capsys.readouterr().err
    assert_same_run(workdir, trained_run)


def test_init_from_keeps_the_vocabulary_and_resets_the_learning_rate(
    trained_run, write_edited_scenes, tmp_path, no_sweep
):
    def append_words(images):  # a rebuilt vocabulary would rank the words differently
        for sentence in (sentence for image in images for sentence in image["sentences"]):
            sentence["raw"] += " wedge wedge"

    changes = {"xe.epochs": 0, "xe.learning_rate": 4e-4, "scst.learning_rate": 5e-6}
    changes |= {"scst.epochs": 1, "scst.batch_size": 48}
    train(
        make_tiny_config(write_edited_scenes(append_words), changes),
        tmp_path / "run",
        init_from=trained_run / "xe",
    )
    before, after = checkpoints.load(trained_run / "xe"), checkpoints.load(tmp_path / "run/scst/1")
    assert after.vocabulary.words == before.vocabulary.words
    # Adam's first update changes each parameter by the learning rate.
    update_sizes = np.abs(after.weights["embedding"] - before.weights["embedding"])
    assert np.median(update_sizes) == pytest.approx(5e-6, rel=0.01)


def test_non_finite_params_are_never_saved(scenes, tmp_path):
    with pytest.raises(InputError, match=r"XE diverged.*xe\.learning_rate"):
        train(make_tiny_config(scenes, {"xe.learning_rate": 1e30}), tmp_path)
    assert not (tmp_path / "xe").exists()


def test_the_vocabulary_and_length_limit_come_from_the_training_split(
    write_edited_scenes, tmp_path, monkeypatch
):
    def replace_captions(images):
        for image in images:
            image["sentences"] = ["seen " * 30 if image["split"] == "train" else "unseen " * 40]

    train_stage = Mock(side_effect=KeyboardInterrupt)
    monkeypatch.setattr("captioner.training.run.train_stage", train_stage)
    with pytest.raises(KeyboardInterrupt):
        train(make_tiny_config(write_edited_scenes(replace_captions)), tmp_path / "run")
    _, initial, *_ = train_stage.call_args.args
    assert initial.vocabulary.words[UNK + 1 :] == ("seen",)
    assert initial.max_length == 31


def test_blend_averages_the_initial_and_final_params(trained_run, scenes, tmp_path, no_sweep):
    shutil.copytree(trained_run, workdir := tmp_path / "run", ignore=shutil.ignore_patterns("scst"))
    train(make_tiny_config(scenes, {"scst.blend": 0.25}), workdir)
    initial, final, blended = (
        checkpoints.load(path).weights
        for path in (trained_run / "xe", trained_run / "scst/10", workdir / "scst/10")
    )
    for name, param in blended.items():
        np.testing.assert_allclose(param, 0.25 * initial[name] + 0.75 * final[name], atol=1e-6)
    assert not np.allclose(blended["bias"], final["bias"], atol=1e-6)


def test_long_captions_select_by_loss_and_rouge_in_a_workdir_with_glob_characters(
    write_edited_scenes, tmp_path
):
    def join_captions(images):
        for image in images:
            words = " ".join(sentence["raw"] for sentence in image["sentences"]).split()
            image["sentences"] = [" ".join((words * 4)[:40])]

    workdir = tmp_path / "[2027] thesis" / "a\\b*"
    changes = {"xe.epochs": 3, "scst.epochs": 1, "sweep.split": "val", "sweep.beam_sizes": (1,)}
    train(make_tiny_config(write_edited_scenes(join_captions), changes), workdir)
    assert {path.name for path in workdir.parent.iterdir()} == {workdir.name}

    def get_curve(stage, name):
        return [
            row[name] for row in read_log_rows(workdir) if row["stage"] == stage and name in row
        ]

    losses = get_curve("xe", "val_loss")
    assert losses[-1] < losses[0]
    assert checkpoints.load(workdir / "xe").score == -min(losses)
    assert checkpoints.load(workdir / "scst").score == max(get_curve("scst", "val_rouge_l"))
    assert min(get_curve("scst", "reward")) > 100  # ROUGE-L above 0.1
    assert json.loads((workdir / "best.json").read_text())["select_by"] == "rouge_l"


def test_fine_tuning_keeps_the_base_model_if_training_makes_it_worse(
    write_edited_scenes, tmp_path, no_sweep
):
    def mismatch_splits(images):
        for image in images:
            image["sentences"] = [
                "red " * 8 if image["split"] == "train" else "a small blue circle"
            ]

    changes = {"model.base": str(tiny_pretrained.write_model(tmp_path / "base")), "model.tile": 16}
    changes |= {"data.annotations": str(write_edited_scenes(mismatch_splits)), "data.max_length": 6}
    changes |= {"model.lora_rank": 4, "xe.epochs": 1, "xe.select_by": "loss"}
    changes |= {"xe.learning_rate": 0.05, "xe.batch_size": 2, "precision": "float32"}
    train(override(load("pretrained"), changes), tmp_path / "run")
    losses = {
        row["step"]: row["val_loss"] for row in read_log_rows(tmp_path / "run") if "val_loss" in row
    }
    assert losses[0] < losses[max(losses)]
    best = checkpoints.load(tmp_path / "run")
    assert best.step == 0
    lora_outputs = [param for name, param in best.weights.items() if name.endswith(".up.kernel")]
    assert lora_outputs and not any(param.any() for param in lora_outputs)


FAULTY_PLUGINS = """
from captioner.training.objectives import on_candidates

@on_candidates
def scalar_loss(candidates, stage):
    return candidates.log_probs.sum()

def text_metric(caption, references):
    return caption
"""


@pytest.mark.parametrize(
    ("setting", "value", "message"),
    [
        ("scst.reward", "meteor", r"--config\.scst\.reward=meteor.*Java"),
        ("scst.select_by", "meteor", r"--config\.scst\.select_by=meteor.*Java"),
        ("scst.reward", "{plugins}:text_metric", "text_metric"),
        ("sweep.metrics", "{plugins}:text_metric", "text_metric"),
        ("custom.objective", "{plugins}:scalar_loss", "for each image"),
    ],
)
def test_a_fault_in_a_later_stage_is_raised_before_xe(
    scenes, tmp_path, monkeypatch, setting, value, message
):
    (plugins := tmp_path / "plugins.py").write_text(FAULTY_PLUGINS)
    without_java = Mock(side_effect=MetricUnavailableError("METEOR needs Java."))
    monkeypatch.setattr("captioner.metrics.meteor.Meteor.__init__", without_java)
    value = value.format(plugins=plugins)
    config = make_tiny_config(scenes, {setting: (value,) if setting == "sweep.metrics" else value})
    with pytest.raises(InputError, match=message):
        train(config, tmp_path / "run")
    assert not (tmp_path / "run/xe").exists()
