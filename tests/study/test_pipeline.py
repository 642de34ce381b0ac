"""`captioner study` end to end, on a tiny model."""

import dataclasses
import re
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from captioner import checkpoints
from captioner.cli.main import main
from captioner.evaluation import attribution, multi_width
from captioner.models import kv_cache
from captioner.report import formats
from captioner.storage.manifest import read_manifest
from captioner.study import experiments, findings, runner
from tests.report import fake_runs
from tests.tiny import make_tiny_flags, read_directory

pytestmark = pytest.mark.slow

PLUGIN_METRIC = Path(__file__).parents[2] / "examples/metric.py:brevity"


def make_study_command(annotations, directory):
    return [
        "study",
        *make_tiny_flags(annotations),
        "--config.sweep.beam_sizes=1,2,3,5,10,20,50",
        f"--config.sweep.metrics={PLUGIN_METRIC}",
        "--seeds=1",
        "--others=",
        f"--workdir={directory / 'runs'}",
        f"--results={directory / 'results'}",
    ]


def format_tables(directory):
    tables = fake_runs.build_tables(directory, findings)
    return {name: formats.format_markdown_table(table) for name, table in tables.items()}


def get_result_mtimes(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("scores.json")}


@pytest.fixture(scope="module", autouse=True)
def minimal_compilation():
    """Disables two CPU optimizations that change no result and add programs to compile: bucketed
    KV cache reads, and slot sharing with a retry on overflow. Their modules' tests cover them."""
    with (
        mock.patch.object(kv_cache, "BUCKET_COUNT", 1),
        mock.patch.object(multi_width, "EXTRA_SLOT_COUNT", 1000),
    ):
        yield


@pytest.fixture(scope="module")
def study(scenes, tmp_path_factory):
    """A study that was interrupted in its error analysis, then resumed by the same command."""
    directory = tmp_path_factory.mktemp("study")
    command = make_study_command(scenes, directory)
    with (
        mock.patch.object(attribution, "iterate_error_analyses", side_effect=KeyboardInterrupt),
        pytest.raises(SystemExit, match="130"),
    ):
        main(command)
    mtimes_at_interrupt = get_result_mtimes(directory)
    main(command)
    return SimpleNamespace(directory=directory, mtimes_at_interrupt=mtimes_at_interrupt)


def read_report_table(study, name):
    return fake_runs.read_csv(study.directory / f"runs/report/tables/{name}.csv")


def test_resumed_study_reuses_results_and_reports_nothing_missing(study):
    assert get_result_mtimes(study.directory) == study.mtimes_at_interrupt
    report = (study.directory / "runs/report/report.md").read_text("utf-8")
    assert "not run" not in report.lower() and "Other searches" not in report
    assert not re.search(r"\bseeds?\b", report, re.IGNORECASE)
    assert len(read_report_table(study, "controls")) == 10


@pytest.mark.parametrize("stage", ["XE", "SCST"])
def test_report_has_every_length_rule_strategy_and_error_analysis_width(study, stage):
    def get_column(table_name, column):
        rows = read_report_table(study, table_name)
        return [row[column] for row in rows if row["Stage"].rstrip("†") == stage]

    assert set(get_column("length", "Rule")) == {"gnmt", "power", "word_reward", "bp_norm"}
    assert get_column("strategies", "Strategy") == [
        "greedy",
        "beam of 6",
        "diverse beam, 3 groups of 2",
        "6 samples",
        "MBR of 32 samples",
    ]
    assert get_column("errors", "Width") == ["1", "2", "5", "20"]


def test_noexact_skips_exact_search_and_report_lists_it_as_not_run(study, scenes, tmp_path):
    exact_patterns = ["exact", "worded", "unsmoothed-exact", "errors-*"]
    ignore = shutil.ignore_patterns(*exact_patterns)
    shutil.copytree(study.directory / "runs", tmp_path / "runs", ignore=ignore)
    with mock.patch.dict(experiments.CONTROL_SEARCHES, clear=True):
        main([*make_study_command(scenes, tmp_path), "--noexact"])
    assert not [path for pattern in exact_patterns for path in tmp_path.rglob(pattern)]
    report = (tmp_path / "runs/report/report.md").read_text("utf-8")
    _, _, not_run_section = report.partition(". Not run\n")
    assert "exact search" in not_run_section and "the error analysis" in not_run_section


def test_retrained_controls_change_only_the_controlled_setting(study):
    run_directory = study.directory / "runs/transformer-seed1"
    run_settings = read_manifest(run_directory).settings

    def find_changed_fields(control_name, stage):
        """Compares the control's XE settings with the run's settings for `stage`."""
        return {
            name.removeprefix("xe.")
            for name, value in read_manifest(run_directory / control_name).settings.items()
            if name.startswith("xe.")
            and run_settings.get(name.replace("xe", stage, 1), value) != value
        }

    assert find_changed_fields("matched-xe", "scst") == {"objective", "start_from", "keep_every"}
    assert find_changed_fields("unsmoothed-xe", "xe") == {"label_smoothing"}


def test_matching_temperature_is_half_for_doubled_logits(trained_stage, scenes):
    checkpoint = checkpoints.load(trained_stage)
    doubled = {name: 2 * checkpoint.weights[name] for name in ("norm.scale", "norm.bias", "bias")}
    target = dataclasses.replace(checkpoint, weights=checkpoint.weights | doubled)
    split = SimpleNamespace(paths=[scenes.parent / f"{index}.png" for index in range(23)])
    temperature = runner.find_matching_temperature(checkpoint, target, split)
    assert temperature == pytest.approx(0.5, rel=0.05)


def test_published_results_reproduce_the_tables_and_contain_no_paths(study):
    expected = format_tables(study.directory / "runs")
    assert format_tables(study.directory / "results") == expected
    assert "brevity ↑" in expected["scores"] and "BLEU-4" in expected["scores"]
    for content in read_directory(study.directory / "results").values():
        assert str(study.directory).encode() not in content
        assert str(PLUGIN_METRIC.parent).encode() not in content
