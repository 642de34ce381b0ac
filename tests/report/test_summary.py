"""The summary that a report opens with, on fake runs with known effects."""

import json
import math

import pytest

from captioner.evaluation.selection import select_from_sweep
from captioner.report import charts
from tests.report.fake_runs import (
    build_tables,
    get_no_effect,
    get_summary_text,
    load_groups,
    write_fake_run,
    write_fake_sweep,
)


def make_peak_effect(best_stage, best_width, column="cider", sign=1):
    def get_effect(stage, width, alpha):
        return {column: 100 + sign * (9 * (stage == best_stage) + 5 * (width == best_width))}

    return get_effect


def write_log(directory, ciders_by_stage):
    rows = [
        {"stage": stage, "step": step, "val_cider": cider}
        for stage, ciders in ciders_by_stage.items()
        for step, cider in ciders.items()
    ]
    (directory / "metrics.jsonl").write_text("\n".join(map(json.dumps, rows)))


def test_selection_uses_validation_and_ignores_test_scores(tmp_path):
    write_fake_run(tmp_path, make_peak_effect("scst", 10), val=make_peak_effect("xe", 3))
    summary = get_summary_text(tmp_path)
    assert "Use XE at width 3, alpha 0.7." in summary and "it scores 100.0" in summary
    assert "next stage, SCST at width 3, alpha 0.7, it is +9.0" in summary
    assert "Widths 1, 2, 5 and 10 are significantly worse" in summary
    assert "paired difference in test CIDEr is +9.0" in summary and "seed" not in summary
    best = select_from_sweep(tmp_path / "validation", "cider")
    assert (best.stage, best.beam_size, best.alpha) == ("xe", 3, 0.7)


def test_selection_by_a_lower_is_better_metric_takes_the_lowest(tmp_path):
    effect = make_peak_effect("scst", 2, "slips", -1)
    for seed in (1, 2):
        write_fake_run(tmp_path / str(seed), effect, val=effect, changes={"seed": seed})
        best = {"stage": "scst", "beam_size": 2, "alpha": 0.7, "select_by": "slips"}
        (tmp_path / f"{seed}/best.json").write_text(json.dumps(best))
    summary = get_summary_text(tmp_path)
    assert "Use SCST at width 2" in summary and "slips (lower is better)" in summary
    assert "test slips is -9.0" in summary and "averaged over 2 seeds" in summary
    assert ": significantly worse" not in summary


def test_an_insignificant_gain_keeps_the_default_search(tmp_path):
    write_fake_run(tmp_path, val=lambda stage, width, alpha: {"cider": 100 + 0.1 * (width == 2)})
    summary = get_summary_text(tmp_path)
    assert "Use XE at width 5, alpha 0.7" in summary
    assert "Widths 1, 2, 3 and 10 are not significantly different" in summary


def test_a_width_that_fails_only_the_correction_is_not_called_worse(tmp_path):
    write_fake_run(
        tmp_path,
        val=lambda stage, width, alpha: {"cider": 100 + 0.29 * (width == 2)},
        stages=["xe"],
    )
    summary = get_summary_text(tmp_path)
    assert "Use XE at width 5" in summary and "Width 2 is better, but not" in summary


def test_a_different_selection_in_best_json_is_reported(tmp_path):
    write_fake_run(tmp_path, val=get_no_effect)
    best = {"stage": "xe", "beam_size": 5, "alpha": 0.7, "select_by": "cider"}
    (tmp_path / "best.json").write_text(json.dumps(best))
    assert "best.json" not in get_summary_text(tmp_path)
    (tmp_path / "best.json").write_text(json.dumps(best | {"beam_size": 2}))
    assert "best.json has XE at width 2, alpha 0.7" in get_summary_text(tmp_path)


def test_a_negligible_difference_is_not_significant(tmp_path):
    def get_effect(stage, width, alpha):
        return {"cider": 100 + 0.01 * (stage == "scst")}

    weights = write_fake_run(tmp_path, get_effect, widths=[5], alphas=[0.7])
    # Equal digests give equal noise, so every image differs by exactly 0.01.
    shared_weights = [(stage, weights[0][1]) for stage, _ in weights]
    write_fake_sweep(tmp_path / "sweep", shared_weights, get_effect, widths=[5], alphas=[0.7])
    record = json.loads((tmp_path / "sweep/settings.json").read_text())
    record["settings"]["the weights' digests"] = [[digest] for _, digest in weights]
    (tmp_path / "sweep/settings.json").write_text(json.dumps(record))
    assert "+0.0 (+0.0 to +0.0): not significant" in get_summary_text(tmp_path)


def test_a_stage_that_got_worse_is_described_and_not_compared_with_itself(tmp_path):
    changes = {"scst.start_from": "xe", "scst.select_beam_size": 5}
    write_fake_run(tmp_path, val=get_no_effect, steps={"scst": 0}, changes=changes)
    write_log(tmp_path, {"xe": {10: 115.0}, "scst": {0: 116.5, 10: 114.0, 20: 113.7}})
    summary, by_name = get_summary_text(tmp_path), build_tables(tmp_path)
    assert "CIDEr at width 5 went from 116.5 at step 0 to 113.7 at step 20" in summary
    assert "Use XE" in summary and "against" not in summary.lower()
    assert "differences" not in by_name
    assert not any("−" in column for column in by_name["gains"].header)


def test_training_time_scores_state_their_beam_width(tmp_path):
    write_fake_run(tmp_path, changes={"scst.select_beam_size": 5})
    write_log(tmp_path, {"xe": {10: 100.0}, "scst": {10: 101.0}})
    assert "100.0 for XE at width 1 and 101.0 for SCST at width 5" in get_summary_text(tmp_path)
    table = build_tables(tmp_path)["validation"]
    assert [row["Training-time width"] for row in table.rows] == [1, 5]
    assert "equal width" in table.notes[0]
    titles = [panel.title for panel in charts.build_learning_curves(load_groups(tmp_path)).panels]
    assert titles == ["XE, validated at width 1", "SCST, validated at width 5"]


def test_the_best_of_several_runs_on_validation_is_recommended(tmp_path):
    write_fake_run(tmp_path / "a", lambda *_: {"cider": 200}, val=lambda *_: {"cider": 100})
    write_fake_run(
        tmp_path / "b", lambda *_: {"cider": 100}, val=lambda *_: {"cider": 104}, edit="b"
    )
    write_fake_run(tmp_path / "0", lambda *_: {"cider": 300}, stages=("xe", "scst", "mine"))
    summary = get_summary_text(tmp_path)
    assert "of toy, transformer (b) at" in summary and "(a), it is +4.0" in summary
    assert "not compared with runs validated differently: toy, transformer (0)." in summary
    differing = [row["Setting"] for row in build_tables(tmp_path)["settings"].rows]
    assert [name for name in differing if "mine" in name] == ["mine.objective", "mine weights"]


@pytest.mark.parametrize(("widths", "expected_width"), [((1, 5, 10), "5"), ((1, 3, 10), "3")])
def test_without_a_validation_sweep_the_default_search_is_shown(tmp_path, widths, expected_width):
    write_fake_run(tmp_path, make_peak_effect("scst", 10), widths=widths)
    summary = get_summary_text(tmp_path)
    assert "There is no validation sweep" in summary and "--split=val" in summary
    assert "Use " not in summary
    searches = {(row["Width"], row["Alpha"]) for row in build_tables(tmp_path)["scores"].rows}
    assert searches == {(expected_width, "0.7")}


def test_exact_search_alone_on_validation_selects_nothing(tmp_path):
    write_fake_sweep(
        tmp_path / "exact",
        write_fake_run(tmp_path, widths=[1, math.inf]),
        split="val",
        widths=[math.inf],
    )
    assert "There is no validation sweep" in get_summary_text(tmp_path)
