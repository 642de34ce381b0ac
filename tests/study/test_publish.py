"""Publishing a run's results, on fake runs that need no training."""

import json
import math
import shutil

import pytest

from captioner.errors import InputError
from captioner.storage.manifest import read_manifest
from captioner.storage.runs import find_runs, read_study_record
from captioner.study import findings
from captioner.study.publish import publish_run
from tests.report import fake_runs
from tests.tiny import get_cli_error, make_tiny_flags


def publish_directory(run_directory, output_directory):
    (run,) = find_runs(run_directory)
    publish_run(run, output_directory)


def get_study_error(annotations, study_directory, results_directory):
    flags = f"--workdir={study_directory}", f"--results={results_directory}"
    return get_cli_error("study", *make_tiny_flags(annotations), "--seeds=1", "--others=", *flags)


def test_report_rejects_corrupt_published_results(tmp_path):
    fake_runs.write_fake_run(tmp_path / "run")
    publish_directory(tmp_path / "run", tmp_path / "results")
    (tmp_path / "results/sweep.npz").write_bytes(b"truncated")
    assert "are corrupt" in get_cli_error("eval", "report", tmp_path / "results")


@pytest.mark.parametrize("results_path", ["runs", "runs/../runs/transformer-seed1", ".", "link"])
def test_results_overlapping_the_workdir_are_rejected_before_training(
    scenes, tmp_path, results_path
):
    (tmp_path / "link").symlink_to(tmp_path / "runs")
    assert "overlap" in get_study_error(scenes, tmp_path / "runs", tmp_path / results_path)
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("filename", ["settings.json", "sweep.csv", "exact.npz", ""])
def test_publishing_never_overwrites_user_files(scenes, tmp_path, filename):
    user_path = tmp_path / "results/transformer-seed1" / filename
    user_path.parent.mkdir(parents=True)
    user_path.write_text(json.dumps({"user": 1}))
    error = get_study_error(scenes, tmp_path / "runs", tmp_path / "results")
    assert str(user_path.parent) in error
    assert json.loads(user_path.read_text()) == {"user": 1}
    assert not (tmp_path / "runs").exists()


def test_publishing_replaces_only_earlier_results_of_the_same_run(tmp_path):
    weights = fake_runs.write_fake_run(tmp_path / "a")
    fake_runs.write_fake_run(tmp_path / "b", edit="other weights")
    fake_runs.write_fake_sweep(tmp_path / "a/nested/sweep", weights, no_repeat=2, widths=[1])
    publish_directory(tmp_path / "a", tmp_path / "out")
    original, published = (find_runs(tmp_path / name)[0] for name in ("a", "out"))
    assert published.table.keys() == original.table.keys()

    (tmp_path / "out/notes.txt").write_text("user notes")
    shutil.rmtree(tmp_path / "a/nested")
    publish_directory(tmp_path / "a", tmp_path / "out")
    filenames = {path.name for path in (tmp_path / "out").iterdir()}
    assert filenames == {"notes.txt", "settings.json", "sweep.csv", "sweep.npz"}

    with pytest.raises(InputError, match="different weights"):
        publish_directory(tmp_path / "b", tmp_path / "out")
    with pytest.raises(InputError, match="not a published result"):
        publish_directory(tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize("path", ["/home/me/objects.json", "../me/objects.json"])
def test_metric_paths_are_published_as_filenames_without_duplicating_the_run(tmp_path, path):
    fake_runs.write_fake_run(tmp_path / "a", changes={"sweep.objects": path})
    publish_directory(tmp_path / "a", tmp_path / "out")
    assert read_manifest(tmp_path / "out").settings["sweep.objects"] == "objects.json"
    assert [len(group.runs) for group in fake_runs.load_groups(tmp_path)] == [1]


def test_format_1_study_keeps_its_controls(tmp_path):
    weights = fake_runs.write_fake_run(tmp_path, changes={"scst.keep_every": 1})
    assert not findings.is_study(*fake_runs.load_groups(tmp_path))
    fake_runs.write_fake_sweep(tmp_path / "exact", weights, widths=[math.inf])
    fake_runs.write_fake_sweep(tmp_path / "longer", [("xe", "more")], widths=[1, 5, 50])
    fake_runs.write_fake_sweep(
        tmp_path / "sharpened", weights[:1], widths=[1, 5, 50], temperature=0.4
    )
    assert not findings.is_study(*fake_runs.load_groups(tmp_path))
    for path in tmp_path.rglob("settings.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 1}))
    assert read_study_record(tmp_path) == {"longer": ["more"], "temperature": 0.4}
    assert len(fake_runs.build_tables(tmp_path, findings)["controls"].rows) == 4
