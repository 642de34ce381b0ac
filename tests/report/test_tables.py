"""The rows and statistics of a report's tables, on fake runs with known effects."""

import json
import math
import shutil

import numpy as np
import pytest
from scipy import stats

from captioner.errors import InputError
from captioner.report import charts
from captioner.report.groups import ResultSelector
from captioner.storage.runs import find_runs
from tests.report.fake_runs import (
    build_tables,
    get_summary_text,
    load_groups,
    write_fake_run,
    write_fake_sweep,
)


def make_constant_effect(cider):
    return lambda stage, width, alpha: {"cider": cider}


def get_values(table, column):
    return [round(row[column].value, 3) for row in table.rows]


def test_gains_are_paired_over_images_and_averaged_over_seeds(tmp_path):
    def get_effect(stage, width, alpha):
        return {"cider": 100 + math.log(width) * (stage == "xe")}

    for seed in (1, 2, 3):
        write_fake_run(tmp_path / str(seed), get_effect, changes={"seed": seed})
    actual, (group,) = build_tables(tmp_path)["gains"].rows[0]["SCST − XE"], load_groups(tmp_path)

    def get_ciders(stage, width):
        return np.array(
            [row.per_image["cider"] for row in group.get_results(ResultSelector(stage, width, 0.7))]
        )

    expected = (
        get_ciders("scst", 5) - get_ciders("scst", 1) - get_ciders("xe", 5) + get_ciders("xe", 1)
    )
    assert actual.value == pytest.approx(-math.log(5))
    assert actual.seeds == pytest.approx(expected.mean(axis=1))
    interval = stats.ttest_1samp(expected.mean(axis=0), 0).confidence_interval()
    assert (actual.low, actual.high) == pytest.approx(interval, abs=0.03)


def test_runs_that_differ_only_in_seed_are_pooled_under_every_seeds_name(tmp_path):
    write_fake_run(tmp_path / "a", make_constant_effect(10), changes={"seed": 1})
    write_fake_run(tmp_path / "b", make_constant_effect(20), changes={"seed": 2})
    write_fake_run(tmp_path / "c", make_constant_effect(40), changes={"seed": 3, "xe.epochs": 99})
    shutil.copytree(tmp_path / "a", tmp_path / "copy of a")
    by_name = build_tables(tmp_path)
    rows = [(row["Model"], row["Seeds"], round(row["1"].value)) for row in by_name["width"].rows]
    assert rows[::2] == [("transformer (a, b)", 2, 15), ("transformer (c)", 1, 40)]
    differing = {row["Setting"]: list(row.values())[1:] for row in by_name["settings"].rows}
    assert differing.keys() == {"seed", "xe.epochs", "xe weights", "scst weights"}
    assert differing["xe.epochs"] == ["8", "99"]


def test_equal_settings_and_seed_with_different_weights_are_not_pooled(tmp_path):
    write_fake_run(tmp_path / "before/run", make_constant_effect(10))
    write_fake_run(tmp_path / "after/run", make_constant_effect(20), edit="the loss")
    by_name = build_tables(tmp_path)
    assert {row["Model"]: round(row["1"].value) for row in by_name["width"].rows} == {
        "transformer (before/run)": 10,
        "transformer (after/run)": 20,
    }
    assert [row["Setting"] for row in by_name["settings"].rows] == ["xe weights", "scst weights"]


def test_validation_scores_never_share_a_table_with_test_scores(tmp_path):
    weights = write_fake_run(tmp_path / "a", make_constant_effect(100))
    write_fake_sweep(
        tmp_path / "a/exact", weights, make_constant_effect(500), split="val", widths=[math.inf]
    )
    write_fake_sweep(tmp_path / "a/any name", weights, make_constant_effect(101), widths=[math.inf])
    write_fake_run(tmp_path / "b", make_constant_effect(500), edit="b", split="val")
    magnitudes = {}
    for name, table in build_tables(tmp_path).items():
        estimates = [cell for row in table.rows for cell in row.values() if isinstance(cell, tuple)]
        magnitudes[name] = {round(estimate.value, -2) for estimate in estimates} - {0}
        assert "another data set" not in table.caption
    assert magnitudes["width"] == {100} and magnitudes["width_val"] == {500}
    assert all(len(values) <= 1 for values in magnitudes.values())
    assert sorted(map(tuple, (magnitudes["sweeps1"], magnitudes["sweeps2"]))) == [(100,), (500,)]


def test_sweeps_of_other_weights_or_images_do_not_change_a_runs_tables(tmp_path, capsys):
    weights, low_effect = (
        write_fake_run(tmp_path, make_constant_effect(100)),
        make_constant_effect(7),
    )
    before = build_tables(tmp_path)
    write_fake_sweep(
        tmp_path / "ensemble", [("xe+scst", "1+2")], low_effect, steps={"xe+scst": "10+10"}
    )
    write_fake_sweep(tmp_path / "foreign", [("xe", "3")], low_effect, no_repeat=2)
    write_fake_sweep(tmp_path / "truncated", weights, low_effect, no_repeat=3)
    (tmp_path / "truncated/cells/0/scores.json").write_text('{"corp')
    assert build_tables(tmp_path) == before
    assert f"Skipping {tmp_path / 'truncated'}" in capsys.readouterr().err

    write_fake_sweep(
        tmp_path / "blurred", weights, low_effect, digest="other images", widths=[1], alphas=[0]
    )
    after = build_tables(tmp_path)
    added = after.pop("sweeps1")
    assert "another data set" in added.caption and get_values(added, "CIDEr") == [7, 7]
    assert after == before


def test_a_corrupt_final_sweep_is_rejected(tmp_path):
    write_fake_run(tmp_path, widths=[1])
    (tmp_path / "sweep/sweep.csv").write_text("stage\nxe")
    with pytest.raises(InputError, match="corrupt"):
        find_runs(tmp_path)


def test_a_stalled_stage_is_marked_in_every_table_of_scores(tmp_path):
    write_fake_run(tmp_path, steps={"scst": 0})
    by_name = build_tables(tmp_path)
    assert [row["Stage"] for row in by_name["width"].rows] == ["XE", "SCST†"]
    for name in by_name.keys() - {"runs"}:
        assert "SCST of toy, transformer never beat" in by_name[name].notes[0]
    assert "never beat" in get_summary_text(tmp_path)


def test_custom_stages_and_metrics_appear_with_their_direction(tmp_path):
    stages = ("warm", "rank", *(f"more{index}" for index in range(8)))

    def get_effect(stage, width, alpha):
        return {"slips": 0.05 if stage == "rank" else 0.25}

    write_fake_run(
        tmp_path, get_effect, stages=stages, changes={"more0.start_from": "rank"}, widths=[1, 5]
    )
    by_name = build_tables(tmp_path)
    scores = by_name["scores"]
    assert [row["Stage"] for row in scores.rows] == [stage.upper() for stage in stages]
    assert scores.format_cell(scores.rows[1], "slips ↓").startswith("0.050 ± ")
    differences = {row["Stages"]: row["slips ↓"].value for row in by_name["differences"].rows}
    assert differences["RANK − WARM"] == pytest.approx(-0.2) == -differences["MORE0 − RANK"]
    (panel,) = charts.build_extra_metrics_chart(load_groups(tmp_path)).panels
    assert (panel.y_label, len(panel.lines)) == ("slips ↓", 10)
    assert panel.lines[1].y[0] == pytest.approx(0.05)


def test_a_later_sweeps_metric_is_merged_into_the_same_search(tmp_path):
    weights = write_fake_run(tmp_path)
    write_fake_sweep(tmp_path / "later", weights, lambda *_: {"slips": 3}, widths=[5], alphas=[0.7])
    by_name = build_tables(tmp_path)
    assert get_values(by_name["scores"], "slips ↓") == [3, 3] and "sweeps1" not in by_name


def test_runs_with_different_images_or_metric_code_get_a_footnote(tmp_path):
    write_fake_run(tmp_path / "a", lambda *_: {"slips": 1})
    write_fake_run(
        tmp_path / "b", lambda *_: {"slips": 1}, edit="b", references="other", identity="2"
    )
    notes = " ".join(build_tables(tmp_path)["scores"].notes)
    assert "not all scored on the same images" in notes and "settings of slips differ" in notes


def test_a_metric_whose_identity_differs_between_data_sets_gets_no_footnote(tmp_path):
    write_fake_run(tmp_path / "a", lambda *_: {"slips": 1})
    write_fake_run(
        tmp_path / "b", lambda *_: {"slips": 1}, edit="b", references="other", identity="2"
    )
    record = tmp_path / "b/settings.json"
    record.write_text(record.read_text().replace("toy.json", "birds.json"))
    scores = build_tables(tmp_path)["scores"]
    assert get_values(scores, "slips ↓") == [1] * 4
    assert "do not compare" not in " ".join(scores.notes)


def test_the_selected_search_appears_in_every_table_by_width(tmp_path):
    def get_effect(stage, width, alpha):
        return {"cider": 100 + 9 * ((stage, width, alpha) == ("scst", 3, 0)), "slips": 1}

    write_fake_run(tmp_path, get_effect, val=get_effect)
    by_name = build_tables(tmp_path)
    width_rows = [(r["Stage"], r["Alpha"], r.get("Selected width")) for r in by_name["width"].rows]
    assert width_rows == [("XE", "0.7", 5), ("SCST", "0.7", None), ("SCST", "0", 3)]
    for name in ("blandness", "metrics"):
        selected = [
            (r["Stage"], r["Width"], r["Alpha"]) for r in by_name[name].rows if r["Selected"]
        ]
        assert selected == [("XE", "5", "0.7"), ("SCST", "3", "0")]
    first_gain, (difference,) = by_name["gains"].rows[0], by_name["differences"].rows
    assert (first_gain["Alpha"], first_gain["Widths"]) == ("0", "1 to 3")
    assert (difference["Width"], difference["Alpha"]) == ("3 vs. 5", "0 vs. 0.7")


def test_curves_and_validation_scores_skip_corrupt_log_lines(tmp_path):
    for name, peak in (("a", 50.0), ("b", 70.0)):
        write_fake_run(tmp_path / name, edit=name, widths=[1, 5])
        rows = [
            {"stage": "xe", "step": step, "val_cider": peak - abs(step - 10), "val_slips": 1}
            for step in (5, 10, 15)
        ]
        text = "\n".join(map(json.dumps, rows)).replace("\n", "\n\0\0\n", 1)
        (tmp_path / name / "metrics.jsonl").write_text(text + '\n{"stage": "x')
    assert [row["Training-time CIDEr"] for row in build_tables(tmp_path)["validation"].rows] == [
        50,
        70,
    ]
    cider_panel, other_panel = charts.build_learning_curves(load_groups(tmp_path)).panels
    assert (cider_panel.y_label, other_panel.y_label) == ("validation CIDEr", "validation slips")
    assert [(line.label[-3:], line.y) for line in cider_panel.lines] == [
        ("(a)", [45, 50, 45]),
        ("(b)", [65, 70, 65]),
    ]
