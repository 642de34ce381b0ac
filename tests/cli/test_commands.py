import csv
import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from filelock import FileLock
from pycocotools.coco import COCO

from captioner.cli.main import main
from captioner.data.readers import read_references
from captioner.evaluation.display import plot_sweep
from tests.tiny import get_cli_error, make_tiny_flags, read_directory

ROOT = Path(__file__).parents[2]


def read_sweep_rows(directory):
    return list(csv.DictReader((directory / "sweep.csv").read_text().splitlines()))


def test_training_ends_with_a_sweep_of_both_stages(trained_run):
    cells = [
        (row["stage"], row["beam_size"], row["alpha"])
        for row in read_sweep_rows(trained_run / "sweep")
    ]
    assert cells == [(s, w, a) for s in ("xe", "scst") for w in "13" for a in ("0.0", "0.7")]


def test_score_and_caption_agree_with_a_sweep(
    trained_run, write_edited_scenes, scenes, tmp_path, capsys
):
    # References keep their unknown words and their full length, in a sweep as in `score`.
    annotations = write_edited_scenes(
        lambda images: images[2]["sentences"].append("a red zebra " * 20)
    )
    flags = [f"--checkpoint={trained_run}/xe", "--alphas=0.7", "--beam_sizes=3", "--split=train"]
    main(["eval", "sweep", *flags, f"--annotations={annotations}", f"--out={tmp_path}/out"])
    (row,) = read_sweep_rows(tmp_path / "out")
    assert f"{float(row['cider']):.1f}" in capsys.readouterr().out

    results = tmp_path / "out" / row["cell"] / "captions.json"
    main(["eval", "score", f"--results={results}", f"--references={annotations}"])
    scores = json.loads(capsys.readouterr().out)
    for name in ("bleu1", "bleu4", "rouge_l", "cider"):
        assert scores[name] == pytest.approx(float(row[name]), abs=1e-4)

    main(["eval", "caption", f"--checkpoint={trained_run}/xe", "--beam_size=3", str(scenes.parent)])
    captions = dict(line.split("\t") for line in capsys.readouterr().out.splitlines())
    for result in json.loads(results.read_text()):
        assert captions[str(scenes.parent / f"{result['image_id']}.png")] == result["caption"]


def test_special_characters_in_a_checkpoint_name_are_escaped(
    trained_run, tmp_path, monkeypatch, capsys
):
    name = "=1+1 [bold]50% & $_x^$"
    shutil.copytree(trained_run / "xe", tmp_path / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("captioner.evaluation.sweep.plot_sweep", plot_sweep)
    main(["eval", "sweep", f"--checkpoint={name}", "--beam_sizes=1", "--alphas=0,0.7"])
    assert name in capsys.readouterr().out
    assert read_sweep_rows(next(tmp_path.glob("runs/sweep-*")))[0]["checkpoint"] == f"'{name}"


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.xe.epoch=3", "Did you mean --config.xe.epochs?"),
        ("--config.xe.epochs=three", "config.xe.epochs=three"),
        ("--config.xe.batch_size=0", "--config.xe.batch_size must be at least 1"),
        ("--config.xe.learning_rate=nan", "--config.xe.learning_rate must be"),
        ("--config.model.kind=lstm", "FILE.py:NAME or one of att2in, m2"),
        ("--config.model.heads=3", "multiple of --config.model.heads"),
        ("--config.scst.samples=1", "leave_one_out baseline needs"),
        ("--config.sweep.beam_sizes=", "one or more numbers"),
        ("--config=configs/smal.py", "configs/smal.py is neither a file"),
        ("--config.data.annotations=nowhere.json", "Cannot read nowhere.json"),
        (f"--config.data.annotations={__file__}", "is not valid JSON"),
        ("--config.data.images=nowhere", "nowhere does not exist"),
        (f"--config.data.images={ROOT / 'configs'}", "No image can be read"),
        ("--init_from=nowhere", "no checkpoint directory at nowhere"),
        ("--config.scst.reward=nowhere.py:f", "Cannot read nowhere.py"),
        ("--config.scst.cider_weight=0", "has no reward"),
        ("--config.xee.epochs=3", "Did you mean --config.xe.epochs?"),
        ("--config.scst.start_from=ex", "start_from=ex is none of xe, scst"),
        ("--config.xe.start_from=scst", "start from each other"),
        ("--config.scst.select_by=cidre", "There is no metric 'cidre'"),
        ("--config.more.objective=sct", "There is no objective 'sct'"),
        ("--config.report.objective=xe", "cannot be called 'report'"),
        ("--config.data.images=nowhere://a/b", "is an address"),
        ("--config.sweep.metrics=chair", "objects"),
        ("--hosts=2", "--host=0 to N-1 together"),
        ("stray", "Unexpected argument 'stray'"),
    ],
)
def test_invalid_training_flag_is_rejected_before_any_write(scenes, tmp_path, flag, message):
    assert message in get_cli_error(
        "train", *make_tiny_flags(scenes), f"--workdir={tmp_path}/run", flag
    )
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("sweep --checkpoint={run}/ex", "no checkpoint directory at {run}/ex"),
        ("sweep --checkpoint={run}/sweep", "holds no checkpoint"),
        ("sweep --checkpoint=nowhere://a/b", "nowhere://a/b is an address"),
        ("sweep --checkpoint={run}/xe --out nowhere://a/b", "is an address"),
        ("sweep --checkpoint={run}/xe --metrics=cidre", "There is no metric 'cidre'"),
        ("sweep --checkpoint={run}/xe --split=tset", "--split must be one of"),
        ("sweep --checkpoint={run}/xe --beam_sizes=0", "--beam_sizes must be from 1"),
        ("sweep --checkpoint={run}/xe --out={run}/sweep", "contains work with other settings"),
        ("sweep --checkpoint={run}/xe --out={run}", "contains other work"),
        ("sweep", "--checkpoint is required"),
        ("caption --checkpoint={run}/xe nowhere.jpg", "nowhere.jpg: No such file"),
        ("caption --checkpoint={run}/xe {run}/xe", "holds no images"),
        ("scor", "no command 'scor'"),
    ],
)
def test_invalid_evaluation_flag_is_rejected(trained_run, arguments, message):
    before = read_directory(trained_run)
    assert message.format(run=trained_run) in get_cli_error(
        "eval", *(argument.format(run=trained_run) for argument in arguments.split())
    )
    assert read_directory(trained_run) == before


def test_workdir_rejects_other_settings_other_data_and_a_concurrent_run(
    trained_run, scenes, write_edited_scenes
):
    before, command = (
        read_directory(trained_run),
        ["train", *make_tiny_flags(scenes), f"--workdir={trained_run}"],
    )
    assert "seed is 1 there and 2 here" in get_cli_error(*command, "--config.seed=2")
    changed = write_edited_scenes(lambda images: images[2]["sentences"].pop())
    assert "train split's digest" in get_cli_error(*command, f"--config.data.annotations={changed}")
    with FileLock(trained_run / ".lock"):
        assert "Another run is using" in get_cli_error(*command)
    assert read_directory(trained_run) == before


def test_init_from_names_the_settings_that_its_weights_need(trained_run, scenes, tmp_path):
    flags = [f"--init_from={trained_run}/xe", "--config.model.size=32", f"--workdir={tmp_path}"]
    assert "--config.model.size=16" in get_cli_error("train", *make_tiny_flags(scenes), *flags)


def test_a_sweep_resumes_cell_by_cell(trained_run, tmp_path):
    command = [
        "eval",
        "sweep",
        f"--checkpoint={trained_run}/xe",
        "--beam_sizes=1,3",
        "--alphas=0,0.7",
        f"--out={tmp_path}",
    ]
    main(command)
    before = read_sweep_rows(tmp_path)
    (tmp_path / "sweep.csv").unlink()
    (tmp_path / "cells/1-xe-beam3-alpha0.7/scores.json").unlink()
    completed = tmp_path / "cells/1-xe-beam1-alpha0.0/scores.json"
    written = completed.stat().st_mtime_ns
    main(command)
    assert [row | {"seconds": 0} for row in read_sweep_rows(tmp_path)] == [
        r | {"seconds": 0} for r in before
    ]
    assert completed.stat().st_mtime_ns == written


def test_cell_comparison_is_equal_with_and_without_their_references(trained_run, scenes, capsys):
    rows = read_sweep_rows(trained_run / "sweep")
    cells = [str(trained_run / "sweep" / row["cell"]) for row in (rows[0], rows[-1])]
    tests = []
    for flags in ([], [f"--references={scenes}"]):
        main(["eval", "compare", *cells, *flags])
        tests.append(json.loads(capsys.readouterr().out))
    assert tests[0] == tests[1]
    assert tests[0]["signature"] == rows[0]["signature"]
    difference = float(rows[-1]["rouge_l"]) - float(rows[0]["rouge_l"])
    assert tests[0]["rouge_l"]["difference"] == pytest.approx(difference, abs=1e-3)
    assert "requires --references" in get_cli_error(
        "eval", "compare", f"{cells[0]}/captions.json", cells[1]
    )


def test_cell_captions_load_in_pycocotools(trained_run, scenes):
    coco = COCO()
    coco.dataset = {"info": {}, "images": [{"id": image} for image in read_references(scenes)]}
    coco.createIndex()
    results = coco.loadRes(
        str(
            trained_run
            / "sweep"
            / read_sweep_rows(trained_run / "sweep")[0]["cell"]
            / "captions.json"
        )
    )
    assert len(results.getImgIds()) == 6


def test_sweep_scores_caption_sets(trained_stage, tmp_path):
    flags = [f"--checkpoint={trained_stage}", "--beam_sizes=1,3", "--alphas=0.7", "--count=3"]
    main(["eval", "sweep", *flags, f"--out={tmp_path}"])
    single_caption_row, three_caption_row = read_sweep_rows(tmp_path)
    assert single_caption_row["oracle_cider"] == ""
    assert (
        float(three_caption_row["oracle_cider"])
        > float(three_caption_row["cider"])
        > float(three_caption_row["cider_low"])
    )
    assert 0 < float(three_caption_row["self_bleu"]) < 100
    assert 0 <= float(three_caption_row["novel"]) <= 100


def test_version_flag_prints_the_project_version(capsys):
    main(["--version"])
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert capsys.readouterr().out == f"captioner {version}\n"


@pytest.mark.slow
def test_the_script_runs_the_demo_in_the_c_locale(scenes, tmp_path):
    flags = [flag for flag in make_tiny_flags(scenes) if "annotations" not in flag]
    command = [sys.executable, ROOT / "train.py", *flags, "--config.data.scenes=60"]
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    completed = subprocess.run(
        command, cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert completed.returncode == 0, completed.stderr
    assert "synthetic" in completed.stderr
    assert "python train.py --config.data.annotations=" in completed.stderr
    assert "CIDEr" in completed.stdout
    assert len(read_sweep_rows(tmp_path / "runs/demo/sweep")) == 8
    assert (tmp_path / "runs/demo/sweep/sweep.png").read_bytes().startswith(b"\x89PNG")
