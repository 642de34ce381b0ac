"""The tables that compare objectives, on fake runs whose true effects are known."""

import json
import math

import pytest

from captioner.study import findings
from tests.report import fake_runs

CIDER_BY_STAGE = {"xe": (100, 106), "scst": (115, 116), "rank": (95, 114)}
"""Under greedy search, and under any beam."""
EXACT_GRID = {"widths": [math.inf], "alphas": [0.0]}


def compute_means(stage, width, alpha):
    greedy_cider, beam_cider = CIDER_BY_STAGE[stage]
    cider = greedy_cider if width == 1 else beam_cider
    if stage == "xe" and width == 50:
        cider -= 4
    if stage == "rank" and alpha == 0 and width > 1:
        cider -= 2
    return {"cider": cider, "slips": 3}


def write_study_run(directory, *arguments, **options):
    weights = fake_runs.write_fake_run(directory, *arguments, **options)
    (directory / "study.json").write_text(json.dumps({"controls": {}}))
    return weights


def write_sweep(directory, weights, means, **options):
    fake_runs.write_fake_sweep(directory, weights, lambda *_: means, **options)


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    weights = write_study_run(
        directory,
        compute_means,
        compute_means,
        stages=CIDER_BY_STAGE,
        changes={"rank.reward": "slips"},
    )
    write_sweep(directory / "a", weights, {"cider": 90}, **EXACT_GRID)
    write_sweep(directory / "b", weights[:1], {"cider": 104}, min_words=1, **EXACT_GRID)
    n_best_means = {"cider": 110, "mean_cider": 107, "oracle_cider": 140, "ordered": 55}
    write_sweep(directory / "c", weights, n_best_means, widths=[5], count=5)
    return fake_runs.build_tables(directory, findings)


def get_estimates(table, stage, *columns):
    row = next(row for row in table.rows if row["Stage"] == stage)
    return [round(row[column].value) if column in row else None for column in columns]


def test_tables_distinguish_poor_greedy_search_from_a_better_system(tables):
    assert get_estimates(tables["objectives"], "RANK", "1 to 5", "1 to 5, minus XE") == [19, 13]
    columns = ("Greedy, minus XE", "Selected, minus XE", "Selected, minus SCST")
    assert get_estimates(tables["apart"], "RANK", *columns) == [-5, 8, -2]


def test_gains_cover_both_alphas_and_widths_above_5(tables):
    columns = ("1 to 5, alpha 0", "5 to 50", "5 to 50, minus XE")
    assert get_estimates(tables["objectives"], "RANK", *columns) == [17, 0, 4]


def test_exact_search_gain_is_reported_with_and_without_the_empty_caption(tables):
    columns = ("5 to exact", "5 to exact, non-empty")
    assert get_estimates(tables["exact"], "XE", *columns) == [-16, -2]
    assert get_estimates(tables["exact"], "SCST", *columns) == [-26, None]


def test_n_best_table_reports_gaps_to_mean_and_oracle(tables):
    columns = ("% concordant pairs", "Top-1 − mean", "Oracle − top-1", "1 to 5")
    assert get_estimates(tables["why"], "XE", *columns) == [55, 3, 30, 6]


def test_only_reward_metrics_are_marked(tables):
    rows = tables["measures"].rows
    marked = {(row["Stage"], row["Metric"]) for row in rows if "‡" in row["Metric"]}
    assert marked == {("SCST", "CIDEr‡"), ("RANK", "slips ↓‡")}


def test_rouge_l_base_reward_is_marked_instead_of_cider(tmp_path):
    means = {"rouge_l": 50}
    write_study_run(tmp_path, lambda *_: means, changes={"scst.base_reward": "rouge_l"})
    rows = fake_runs.build_tables(tmp_path, findings)["measures"].rows
    assert {row["Metric"] for row in rows if "‡" in row["Metric"]} == {"ROUGE-L‡"}


def test_h5_has_a_verdict_for_each_objective(tables):
    rows = tables["claims"].rows
    verdicts = {row["Claim"].partition(":")[0]: row["toy, transformer"] for row in rows}
    assert verdicts["H5, SCST"] == verdicts["H5, RANK"] == verdicts["H5b, SCST"] == "contradicted"
    assert verdicts["H5b, RANK"] == "supported"


def test_seed_with_fewer_metrics_is_averaged_and_hides_no_results(tmp_path):
    settings = {"seed": 1, "sweep.metrics": ["slips"]}
    weights = write_study_run(tmp_path / "a", compute_means, changes=settings)
    write_sweep(tmp_path / "a/b", weights, {"cider": 90}, **EXACT_GRID)
    fake_runs.write_fake_run(
        tmp_path / "b", lambda _, width, __: {"cider": 100 + 2 * (width > 1)}, changes={"seed": 2}
    )
    tables = fake_runs.build_tables(tmp_path, findings)
    assert get_estimates(tables["objectives"], "XE", "1 to 5") == [(6 + 2) / 2]
    assert get_estimates(tables["exact"], "XE", "5 to exact") == [90 - 106]
    plugin_rows = [row for row in tables["measures"].rows if row["Metric"] == "slips ↓"]
    assert {row["Model"] for row in [*plugin_rows, *tables["exact"].rows]} == {
        "transformer, seed 1"
    }
    assert plugin_rows[0]["5"] == pytest.approx(3)


def test_exact_search_averages_only_the_seeds_that_ran_it(tmp_path):
    for seed, exact_cider in ((1, 90), (2, None), (3, 96)):
        directory = tmp_path / str(seed)
        weights = write_study_run(directory, changes={"seed": seed})
        if exact_cider:
            write_sweep(directory / "b", weights, {"cider": exact_cider}, **EXACT_GRID)
    table = fake_runs.build_tables(tmp_path, findings)["exact"]
    assert get_estimates(table, "XE", "5 to exact") == [93 - 100]
    assert {row["Model"] for row in table.rows} == {"transformer, seeds 1 and 3"}
