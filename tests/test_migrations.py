"""Runs that earlier releases stored still load, resume, sweep and report.

Each archive in `stored/` contains a finished run, the same run stopped midway, its data and flags.

`workdirs-1.tar.xz` (format 1, commit ec313fd) stopped in SCST. Its drawn test split contains a copy
of a training image, and its captions contain guillemets, which the tokenizer `ptb-1` kept as words.

`workdirs-3.tar.xz` (manifest format 3, commit e91c732) stopped at step 4 of 12 of XE. Its split was
drawn although its images are in `train/` and `test/`, and resized copies of training images are in
both its validation and its test split.

`workdirs-3-plugins.tar.xz` (commit e91c732) is a finished run of a plugin encoder, network and
objective.
"""

import csv
import json
import shutil
import tarfile
from pathlib import Path

import jax
import numpy as np
import pytest

import captioner
from captioner import checkpoints
from captioner.cli.main import main
from captioner.config import Config, Model
from captioner.errors import InputError
from captioner.settings import flatten, override
from captioner.storage import migrations
from captioner.storage.runs import find_runs
from captioner.training import run_manifest
from tests.report import fake_runs
from tests.tiny import get_cli_error, read_directory, read_log_rows

ARCHIVE_DIRECTORY = Path(__file__).with_name("stored")


def extract_workdirs(version, directory, monkeypatch):
    """Extracts an archive into the working directory, and returns its training command."""
    with tarfile.open(ARCHIVE_DIRECTORY / f"workdirs-{version}.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    monkeypatch.chdir(directory)
    flags = json.loads(Path("flags.json").read_text())
    return ["train", *flags, "--config.data.annotations=data/captions.csv"]


@pytest.fixture
def v1_command(tmp_path, monkeypatch):
    return extract_workdirs(1, tmp_path, monkeypatch)


@pytest.fixture
def v3_command(tmp_path, monkeypatch):
    return extract_workdirs(3, tmp_path, monkeypatch)


def read_rows(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


@pytest.mark.slow
def test_stopped_v1_run_resumes_to_the_stored_weights(v1_command, no_report):
    main([*v1_command, "--workdir=stopped", "--config.polish.epochs=0"])
    last = checkpoints.get_latest_path(Path("finished/scst")).name
    actual, expected = (checkpoints.load(f"{run}/scst/{last}") for run in ("stopped", "finished"))
    # Softmax ignores the key bias, so its gradient is rounding noise, which Adam amplifies.
    compared = [
        {k: v for k, v in x.weights.items() if "key.bias" not in k} for x in (actual, expected)
    ]
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=2e-4), *compared)
    stopped = checkpoints.load("stopped/xe").weights
    assert abs(actual.weights["embedding"] - stopped["embedding"]).mean() > 1e-3
    assert actual.vocabulary.encode("«red»") == expected.vocabulary.encode("«red»")
    assert len(actual.vocabulary.encode("«red»")) == 4


@pytest.mark.slow
def test_finished_v1_run_reports_and_accepts_a_new_stage(v1_command, capsys):
    before, old = read_directory(Path("finished/xe")), read_rows("finished/sweep/sweep.csv")
    main(["eval", "report", "finished", "--out=finished/report"])
    assert f"{float(old[0]['cider']):.1f}" in Path("finished/report/report.md").read_text()
    assert captioner.load("finished").caption("data/0.png")

    assert "seed is 1 there" in get_cli_error(*v1_command, "--workdir=finished", "--config.seed=2")
    more = ["--config.more.objective=xe", "--config.more.epochs=1", "--config.polish.epochs=0"]
    main([*v1_command, "--workdir=finished", *more])
    new = read_rows("finished/sweep/sweep.csv")
    assert read_directory(Path("finished/xe")) == before
    assert [row["stage"] for row in new] == [row["stage"] for row in old] + ["more"] * 2
    assert old[0].keys() <= new[0].keys()
    assert {int(row["images"]) for row in new} == {int(old[0]["images"]) - 1}
    assert "Leaving out 1 of" in capsys.readouterr().err


@pytest.mark.slow
def test_v1_checkpoint_recovers_its_history_from_moved_data(v1_command, capsys):
    flags = ["--checkpoint=finished/xe", "--annotations=data/captions.csv", "--alphas=0.7"]
    flags += ["--beam_sizes=2", "--strategy=mbr_beam", "--mbr_samples=2"]
    main(["eval", "sweep", *flags, "--out=out"])
    assert read_rows("out/sweep.csv")[0]["novel"]
    assert "does not record its training images" not in capsys.readouterr().err


@pytest.mark.slow
def test_stopped_v3_run_resumes_with_its_optimizer_state_and_split(v3_command, no_report):
    main([*v3_command, "--workdir=stopped"])
    actual_rows, expected_rows = read_log_rows(Path("stopped")), read_log_rows(Path("finished"))
    assert [row["step"] for row in actual_rows] == [row["step"] for row in expected_rows]
    for actual, expected in zip(actual_rows, expected_rows, strict=True):
        assert actual["stage"] == expected.pop("stage")
        assert {name: actual[name] for name in expected} == pytest.approx(expected, rel=1e-3)
    assert Path("stopped/split.json").read_text() == Path("finished/split.json").read_text()
    assert checkpoints.load("stopped/scst").config.data.rules_version == 2
    assert {row["images"] for row in read_rows("stopped/sweep/sweep.csv")} == {"3"}


@pytest.mark.slow
def test_finished_v3_run_loads_reports_and_sweeps(v3_command):
    checkpoint = checkpoints.load("finished")
    assert (checkpoint.stage, checkpoint.step, len(checkpoint.history.images)) == ("scst", 4, 33)
    stored_results = json.loads(
        next(Path().glob("finished/sweep/*/2-*beam1*/captions.json")).read_text()
    )
    manifest = json.loads(Path("finished/settings.json").read_text())
    manifest["sources"]["data.annotations"] = "data/captions.csv"  # the gallery reads the images
    Path("finished/settings.json").write_text(json.dumps(manifest))
    main(["eval", "report", "finished", "--out=report"])
    assert "data:image/jpeg" in Path("report/index.html").read_text()

    flags = ["--checkpoint=finished/scst", "--beam_sizes=1", "--alphas=0.7"]
    main(["eval", "sweep", *flags, "--annotations=data/captions.csv", "--out=out"])
    results = json.loads(next(Path().glob("out/cells/*/captions.json")).read_text())
    assert results == stored_results[2:]  # the first two are resized training images


@pytest.mark.slow
def test_finished_v3_stages_are_kept_and_a_renamed_one_is_swept(v3_command, capsys):
    Path("finished/scst").rename("finished/scst-old")
    before = read_directory(Path("finished/xe")) | read_directory(Path("finished/scst-old"))
    for _ in range(2):
        main([*v3_command, "--workdir=finished", "--config.scst.epochs=0"])
        rows = read_rows("finished/sweep/sweep.csv")
        assert [row["stage"] for row in rows] == ["xe", "xe", "scst-old", "scst-old"]
    assert capsys.readouterr().err.count("is swept as scst-old") == 1
    assert read_directory(Path("finished/xe")) | read_directory(Path("finished/scst-old")) == before
    assert "scst-old" in Path("finished/report/report.md").read_text().lower()
    assert checkpoints.load("finished").digest == checkpoints.load("finished/scst-old").digest


def test_renamed_stages_are_distinguished_from_copies_and_deletions(v3_command):
    directory = Path("finished")
    shutil.copytree(directory / "xe", directory / "backup")
    assert run_manifest.list_finished_stages(directory) == ["xe", "scst"]
    (directory / "scst").rename(directory / "tuned")
    assert run_manifest.list_finished_stages(directory) == ["xe", "tuned"]
    (directory / "tuned").rename(directory / "scst.bak")
    with pytest.raises(InputError, match=r"scst\.bak contains the stage scst"):
        run_manifest.list_finished_stages(directory)
    shutil.rmtree(directory / "scst.bak")
    assert run_manifest.list_finished_stages(directory) == ["xe"]


def test_stored_pretrained_run_keeps_its_former_defaults():
    config = Config(model=Model(kind="pretrained"))
    legacy = {"data.rules_version": 2, "model.preprocessing": "bicubic"}
    legacy["model.verbatim_captions"] = False
    for removed_names, changes in [(legacy, legacy), ((), {})]:
        settings = {n: value for n, value in flatten(config).items() if n not in removed_names}
        manifest = migrations.migrate_manifest({"format_version": 3, "settings": settings})
        restored = migrations.restore_legacy_settings(config, manifest["settings"])
        assert restored == override(config, changes)


@pytest.mark.parametrize(
    ("version", "stored", "search"),
    [(2, 4096, ()), (2, 9, (("budget", 9),)), (3, 0, ()), (3, 4096, (("budget", 4096),))],
)
def test_former_default_budget_is_reported_as_the_default_search(tmp_path, version, stored, search):
    fake_runs.write_fake_run(tmp_path, budget=stored)
    path = tmp_path / "sweep/settings.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": version}))
    (run,) = find_runs(tmp_path)
    assert {key.search for key in run.table} == {search}


@pytest.mark.slow
def test_run_with_v1_plugin_fingerprints_resumes_and_then_detects_edits(
    tmp_path, monkeypatch, no_report, capsys
):
    command = [*extract_workdirs("3-plugins", tmp_path, monkeypatch), "--workdir=finished"]
    before, stored_rows = read_directory(Path("finished/xe")), read_rows("finished/sweep/sweep.csv")
    main(command)
    assert read_directory(Path("finished/xe")) == before
    assert read_rows("finished/sweep/sweep.csv")[0].items() >= stored_rows[0].items()
    assert "has changed since" not in capsys.readouterr().err

    source = Path("plugins.py").read_text()
    Path("plugins.py").write_text(f"{source}\nimport math\ndef other(x): return math.exp(x)\n")
    main(command)
    Path("plugins.py").write_text(f"{source}\nSCALE['loss'] = 1000\n")
    assert "xe.code is" in get_cli_error(*command)


def test_rows_without_a_weights_digest_get_it_from_the_grid():
    rows = [{"beam_size": width, "alpha": 0.7} for width in (1, 5, 1, 5)]
    migrated = migrations.backfill_weights_digests(rows, [["a"], ["b", "c"]])
    assert [row["weights_digest"] for row in migrated] == ["a", "a", "b+c", "b+c"]
    assert migrations.backfill_weights_digests(migrated[::-1], []) == migrated[::-1]
