"""Interruptions, corrupt files and name conflicts lose no results, and overwrite no user files."""

import errno
import io
import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest

from captioner import checkpoints
from captioner.cli.main import main
from captioner.data.dataset import load_splits
from captioner.errors import InputError
from captioner.evaluation import attribution
from captioner.evaluation.multi_width import predict_widths
from captioner.evaluation.sweep import run_sweep
from captioner.io import files
from captioner.models.factory import get_feature_cache
from captioner.storage.cells import load_cell_if_valid
from captioner.training.run import train
from tests.tiny import (
    assert_same_run,
    get_cli_error,
    make_tiny_config,
    make_tiny_flags,
    read_directory,
)


def test_an_interrupted_error_analysis_can_be_rerun(trained_run, tmp_path, monkeypatch):
    command = ["eval", "errors", f"--checkpoint={trained_run}/xe", "--noexact", f"--out={tmp_path}"]
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(attribution, "iterate_error_analyses", Mock(side_effect=KeyboardInterrupt))
        main(command)
    main(command)
    assert (tmp_path / "summary.json").exists()


def test_a_run_resumes_after_its_data_moves(trained_run, scenes, tmp_path, monkeypatch, no_sweep):
    old_directory = shutil.copytree(scenes.parent, tmp_path / "before")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            "captioner.training.candidate_step.generate_rollout",
            Mock(side_effect=KeyboardInterrupt),
        )
        train(make_tiny_config(old_directory / scenes.name), tmp_path / "run")
    new_directory = old_directory.rename(tmp_path / "after")
    train(make_tiny_config(new_directory / scenes.name), tmp_path / "run")
    assert_same_run(tmp_path / "run", trained_run)
    flags = ["--beam_sizes=1", "--alphas=0,0.7", f"--out={tmp_path}/out"]
    main(["eval", "sweep", f"--checkpoint={tmp_path}/run/xe", *flags])


@pytest.mark.parametrize(
    "name", ["split.json", "best.json", "settings.json", "sweep", "validation"]
)
def test_training_never_overwrites_a_user_file(write_edited_scenes, tmp_path, name):
    unsplit = write_edited_scenes(lambda images: [image.pop("split") for image in images])
    (tmp_path / name).write_text('{"mine": 1}')
    before = read_directory(tmp_path)
    assert name in get_cli_error("train", *make_tiny_flags(unsplit), f"--workdir={tmp_path}")
    assert read_directory(tmp_path) == before


def test_resume_recomputes_corrupt_results(trained_run, scenes, tmp_path):
    workdir = shutil.copytree(trained_run, tmp_path / "run")
    cells = sorted(workdir.glob("sweep/cells/*"))
    truncated_paths = [
        cells[0] / "scores.json",
        cells[2] / "captions.json",
        workdir / "sweep/sweep.csv",
    ]
    for path in truncated_paths:
        path.write_bytes(path.read_bytes()[:100])
    for path in (cells[4] / "scores.json", workdir / "best.json"):
        path.write_bytes(b"\0" * 100)
    log = workdir / "metrics.jsonl"
    log.write_bytes(b"\0\0\xff\n" + log.read_bytes().replace(b"\n", b"\n\0\0\0", 1) + b'{"sta')
    train(make_tiny_config(scenes), workdir)
    assert_same_run(workdir, trained_run)
    for path in [*trained_run.glob("sweep/cells/*/captions.json"), trained_run / "best.json"]:
        assert (workdir / path.relative_to(trained_run)).read_bytes() == path.read_bytes()


def test_sweep_with_replace_recomputes_only_changed_checkpoints(trained_run, tmp_path):
    config = checkpoints.load(trained_run / "xe").config
    split = load_splits(config.data, ["test"], get_feature_cache(config))["test"]
    grid = replace(config.sweep, beam_sizes=(1,))

    def sweep_into(directory_name, second_checkpoint, **options):
        models = {
            name: [checkpoints.load(trained_run / name)] for name in ("xe/8", second_checkpoint)
        }
        return run_sweep(models, split, grid, tmp_path / directory_name, **options)

    before, expected = sweep_into("reused", "scst/8"), sweep_into("separate", "scst/10")
    with pytest.raises(InputError, match="weights' digests"):
        sweep_into("reused", "scst/10")
    after = sweep_into("reused", "scst/10", replace=True)
    assert after[0] == before[0]  # including the elapsed time
    assert (
        after[-1]["mean_log_prob"] == expected[-1]["mean_log_prob"] != before[-1]["mean_log_prob"]
    )


def test_sweep_decodes_a_duplicate_model_once(trained_run, tmp_path, monkeypatch):
    xe, later = checkpoints.load(trained_run / "xe/8"), checkpoints.load(trained_run / "scst/10")
    split = load_splits(xe.config.data, ["test"], get_feature_cache(xe.config))["test"]
    models = {"xe": [xe], "later": [later], "stalled": [replace(xe, stage="scst", step=0)]}
    spy = Mock(wraps=predict_widths)
    monkeypatch.setattr("captioner.evaluation.sweep.predict_widths", spy)
    grid = replace(xe.config.sweep, beam_sizes=(1,), alphas=(0,))
    rows = run_sweep(models, split, grid, tmp_path)
    assert spy.call_count == 2
    assert [row["stage"] for row in rows] == ["xe", "scst", "scst"]
    first, second, duplicate = (
        load_cell_if_valid(tmp_path / row["cell"], split.ids) for row in rows
    )
    assert first == duplicate != second
    modification_times = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("scores.json")}
    assert run_sweep(models, split, grid, tmp_path) == rows
    assert modification_times == {path: path.stat().st_mtime_ns for path in modification_times}


def test_an_unreadable_image_does_not_prevent_other_captions(
    trained_run, scenes, tmp_path, monkeypatch
):
    for name in ("COCO_test2014_000000000007.png", "a\tb\nc.png", "猫.png"):
        shutil.copy(scenes.parent / "0.png", tmp_path / name)
    (tmp_path / "empty.jpg").touch()
    monkeypatch.setattr(sys, "stdout", stdout := io.TextIOWrapper(io.BytesIO(), "ascii"))
    command = [
        "eval",
        "caption",
        f"--checkpoint={trained_run}",
        f"--results={tmp_path}/r.json",
        tmp_path,
    ]
    assert "empty.jpg" in get_cli_error(*command)
    stdout.seek(0)
    paths, captions = zip(*(line.split("\t") for line in stdout.read().splitlines()), strict=True)
    assert [Path(path).name for path in paths[1:]] == [r"a\tb\nc.png", r"\u732b.png"]
    results = json.loads((tmp_path / "r.json").read_bytes())
    assert results[0] == {"image_id": 7, "caption": captions[0]}
    assert len(results) == 3
    assert "r.json exists" in get_cli_error(*command)


def test_a_submission_takes_its_ids_from_an_image_info_file(trained_run, scenes, tmp_path):
    images = [{"id": 500 + number, "file_name": f"{number}.png"} for number in (3, 1)]
    (tmp_path / "info.json").write_text(json.dumps({"images": images}))
    flags = [
        f"--checkpoint={trained_run}",
        f"--images={scenes.parent}",
        f"--results={tmp_path}/r.json",
    ]
    main(["eval", "caption", *flags, str(tmp_path / "info.json")])
    assert [row["image_id"] for row in json.loads((tmp_path / "r.json").read_text())] == [503, 501]


def test_a_remote_url_is_rejected_before_anything_is_written(scenes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "is an address" in get_cli_error(
        "train", *make_tiny_flags(scenes), "--workdir=nowhere://a/b"
    )
    with pytest.raises(InputError, match="is an address"):
        train(make_tiny_config(scenes), Path("nowhere://a/b"))
    assert not list(tmp_path.iterdir())


def test_a_full_disk_error_names_the_path_and_preserves_the_file(tmp_path, monkeypatch):
    files.write_text(tmp_path / "a.txt", "before")
    monkeypatch.setattr("os.fsync", Mock(side_effect=OSError(errno.ENOSPC, "No space left")))
    with pytest.raises(InputError, match=r"a\.txt: No space left"):
        files.write_text(tmp_path / "a.txt", "after")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a.txt": "before"}


def test_csv_formulas_are_escaped_and_deeply_nested_json_is_rejected(tmp_path):
    files.write_csv(tmp_path / "a.csv", [{"=1+1": "@x", "b": -1.0}])
    assert (tmp_path / "a.csv").read_text() == "'=1+1,b\n'@x,-1.0\n"
    (tmp_path / "deep.json").write_text("[" * 100_000)
    with pytest.raises(InputError, match="nested too deeply"):
        files.read_json(tmp_path / "deep.json")
