"""Plugins: an objective, a metric, a network or an encoder in a file outside the package."""

import csv
import json
import shutil
from pathlib import Path

import pytest

import captioner
from captioner import checkpoints
from captioner.cli.main import main
from captioner.config import plugins
from captioner.errors import InputError
from tests.tiny import get_cli_error, make_tiny_flags, read_directory, read_log_rows

EXAMPLES = Path(__file__).parents[1] / "examples"
MINIMAL_SWEEP_FLAGS = [
    "--config.sweep.beam_sizes=1",
    "--config.sweep.alphas=0.7",
    "--config.sweep.split=val",
]


def read_sweep_rows(directory):
    return list(csv.DictReader((directory / "sweep.csv").read_text().splitlines()))


def test_finished_run_accepts_a_plugin_stage_and_metric(trained_run, scenes, tmp_path):
    workdir = shutil.copytree(trained_run, tmp_path / "run")
    objective_path = Path(shutil.copy(EXAMPLES / "objective.py", tmp_path))
    before = read_directory(workdir / "xe") | read_directory(workdir / "scst")
    command = ["train", *make_tiny_flags(scenes), f"--workdir={workdir}"]
    command += [f"--config.best.objective={objective_path}:best_of", "--config.best.sharpness=3"]
    command += [
        "--config.best.epochs=1",
        "--config.best.samples=2",
        "--config.best.select_by=bleu1",
    ]
    command += [f"--config.sweep.metrics={EXAMPLES}/metric.py:brevity"]
    main(command)

    assert read_directory(workdir / "xe") | read_directory(workdir / "scst") == before
    assert (
        checkpoints.load(workdir / "best/0").digest == checkpoints.load(trained_run / "xe").digest
    )
    scores = [row["val_bleu1"] for row in read_log_rows(workdir) if "val_bleu1" in row]
    assert checkpoints.load(workdir / "best").score == max(scores)
    table = read_sweep_rows(workdir / "sweep")
    assert [row["stage"] for row in table] == ["xe"] * 4 + ["scst"] * 4 + ["best"] * 4
    assert all(float(r["brevity_low"]) <= float(r["brevity"]) for r in table)
    pairs = zip(read_sweep_rows(trained_run / "sweep"), table[:8], strict=True)
    assert all(
        old.items() < new.items() | {("checkpoint", old["checkpoint"])} for old, new in pairs
    )
    page = (workdir / "report/report.md").read_text().lower()
    assert "| best" in page
    assert "brevity" in page

    assert "best.sharpness is 3.0 there" in get_cli_error(*command, "--config.best.sharpness=4")
    assert "Did you mean --config.best.sharpness?" in get_cli_error(
        *command, "--config.best.sharpnes=4"
    )
    objective_path.write_text(objective_path.read_text().replace("-(shares", "(shares"))
    assert "best.code is" in get_cli_error(*command)


@pytest.mark.slow
def test_stages_form_a_graph_in_any_order(scenes, tmp_path, no_report):
    command = [
        "train",
        *make_tiny_flags(scenes),
        *MINIMAL_SWEEP_FLAGS,
        f"--workdir={tmp_path}",
        "--config.xe.epochs=1",
    ]
    main([*command, "--config.scst.epochs=0"])
    more = ["--config.more.objective=xe", "--config.more.epochs=1", "--config.more.batch_size=11"]
    more += ["--config.more.dropout=0.3", "--config.more.feature_dropout=0.5"]  # XE's program
    main([*command, "--config.scst.epochs=1", "--config.scst.start_from=more", *more])
    assert [row["stage"] for row in read_sweep_rows(tmp_path / "sweep")] == ["xe", "more", "scst"]
    for stage, parent in (("more", "xe"), ("scst", "more")):
        start, best = (checkpoints.load(tmp_path / name) for name in (f"{stage}/0", parent))
        assert start.digest == best.digest
    main([*command, "--config.scst.epochs=0"])  # a stage that the command omits is retained
    before = read_sweep_rows(tmp_path / "sweep")
    assert len(before) == 3

    shutil.rmtree(tmp_path / "more")
    retrain_command = [
        *command,
        "--config.scst.epochs=0",
        *more,
        "--config.more.learning_rate=0.05",
    ]
    assert "started from more, which is gone" in get_cli_error(*retrain_command)
    shutil.rmtree(tmp_path / "scst")
    main(retrain_command)
    xe, retrained = read_sweep_rows(tmp_path / "sweep")
    assert (xe, retrained["stage"]) == (before[0], "more")


@pytest.mark.slow
@pytest.mark.usefixtures("no_report")
def test_plugin_network_and_encoder_load_only_with_the_code_flag(scenes, tmp_path, capsys):
    code = [shutil.copy(EXAMPLES / name, tmp_path) for name in ("network.py", "encoder.py")]
    plugin_flags = [f"--config.model.kind={code[0]}:Model", "--config.model.depth=2"]
    plugin_flags += [f"--config.data.encoder={code[1]}:encoder", "--config.data.grid=2"]
    main(
        [
            "train",
            *make_tiny_flags(scenes),
            *plugin_flags,
            *MINIMAL_SWEEP_FLAGS,
            f"--workdir={tmp_path}/run",
        ]
    )
    capsys.readouterr()

    photo, marker_file = scenes.parent / "1.png", tmp_path / "ran"
    command = ["eval", "caption", f"--checkpoint={tmp_path}/run", str(photo)]
    main([*command, *(f"--code={file}" for file in code)])
    model = captioner.load(tmp_path / "run", code=code)
    assert capsys.readouterr().out == f"{photo}\t{model.caption(photo)[0].text}\n"
    assert "mixes.1.kernel" in model.checkpoint.weights
    assert model.checkpoint.weights["regions.mean"].shape == (5, 64)

    network = Path(code[0])
    network.write_text(f"{network.read_text()}\nopen({str(marker_file)!r}, 'w').close()\n")
    assert "--code=network.py" in get_cli_error(*command, f"--code={code[1]}")
    assert not marker_file.exists()
    network.write_text(network.read_text().replace("range(depth)", "range(3)"))
    assert "does not fit" in get_cli_error(*command, *(f"--code={file}" for file in code))


@pytest.mark.parametrize("name", ["os:system", "this", "../cli/main", "kinds.m2"])
def test_a_checkpoint_cannot_name_a_module_to_import(trained_run, tmp_path, name):
    metadata_path = shutil.copytree(trained_run / "xe/10", tmp_path / "10") / "_CHECKPOINT_METADATA"
    metadata_path.write_text(metadata_path.read_text().replace('"transformer"', json.dumps(name)))
    with pytest.raises(InputError, match="There is no model"):
        captioner.load(metadata_path.parent).caption([])


def test_entry_point_loads_by_name_and_is_fingerprinted(tmp_path, monkeypatch):
    (tmp_path / "lab-1.dist-info").mkdir()
    (tmp_path / "lab-1.dist-info/METADATA").write_text("Name: lab\nVersion: 1\n")
    (tmp_path / "lab-1.dist-info/entry_points.txt").write_text(
        "[captioner.metrics]\nlong = lab:f\n"
    )
    (tmp_path / "lab.py").write_text("def f(caption, references): return len(caption)")
    monkeypatch.syspath_prepend(tmp_path)
    assert plugins.load_plugin("metric", "long", {})("abc", []) == 3
    before = plugins.fingerprint_plugin("long")
    (tmp_path / "lab.py").write_text("def f(caption, references): return -len(caption)")
    assert plugins.fingerprint_plugin("long") != before


@pytest.mark.parametrize(
    ("source", "flag", "message"),
    [
        ("def f(c, s): ...", "new.objective", "needs @on_candidates or @on_references"),
        ("x = 1\n1 / 0", "new.objective", "ZeroDivisionError: division by zero (line 2)"),
        ("def g(): ...", "new.objective", "has no function or class f"),
        ("@on_candidates\ndef f(c, s, *, epochs=3): ...", "new.objective", "Rename the plugin's"),
        ("@on_candidates\ndef f(c, s, *, rate): ...", "new.objective", "needs a default"),
        ("@on_references\ndef f(r, s): return r.logits.sum()", "xe2.objective", "for each token"),
        ("class f: ...", "model.kind", "must be a subclass of Captioner"),
        ("def f(): return 3", "data.encoder", "must return an Encoder"),
        (
            "def f(): return for_images('x', 8, (2, 3), lambda p: abs)",
            "data.encoder",
            "features of",
        ),
    ],
)
def test_invalid_plugin_is_rejected(scenes, tmp_path, source, flag, message):
    imports = "from captioner.training.objectives import *; from captioner.encoders import *\n"
    (tmp_path / "plugin.py").write_text(imports * ("1 / 0" not in source) + source)
    flags = ["--config.xe.epochs=0", "--config.scst.epochs=0"] * flag.endswith("objective")
    flags += [f"--config.{flag}={tmp_path}/plugin.py:f", f"--workdir={tmp_path}/run"]
    assert message in get_cli_error("train", *make_tiny_flags(scenes), *flags)
