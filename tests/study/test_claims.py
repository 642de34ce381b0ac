"""Each claim's direction, on fake runs in which all claims hold, or all but one."""

import json
import math

import pytest

from captioner.report.estimates import Estimate
from captioner.study import claims, findings
from captioner.study.experiments import STRATEGIES
from tests.report import fake_runs

CLAIM_NAMES = ("H1", "H2", "H3", "H4", "H5, SCST", "H5b, SCST", "H6", "H7", "H8")
ALL_SUPPORTED = dict.fromkeys(CLAIM_NAMES, "supported")
XE_CIDER_BY_WIDTH = {1: 100, 2: 103, 3: 104, 5: 105, 10: 101, 20: 98, 50: 95}
STRATEGY_MEANS = {
    "sample": {"distinct2": 80, "mean_cider": 50},
    "diverse": {"distinct2": 50, "mean_cider": 90},
    "beam": {"distinct2": 30, "mean_cider": 105},
}


def compute_supporting_means(stage, width, alpha):
    """Returns per-image means that support every claim."""
    log_width = math.log(width) / math.log(50)  # from 0 to 1
    xe_cider = 105 if alpha and width < 5 else XE_CIDER_BY_WIDTH[width]
    return {
        "cider": xe_cider if stage == "xe" else 110 + 8 * log_width,
        "log_prob": -8 + 2 * log_width,
        "length": 10 - log_width * (0.5 if alpha else 3),
        "novel": 0.9 - 0.2 * log_width,
        "repeats": (0.1 if stage == "xe" else 0.4) + 0.05 * log_width,
    }


def write_study_run(directory, condition=(), overrides=()):
    """Writes a run that supports every claim, except that `overrides` replaces the means of the
    results that match `condition`."""

    def apply_overrides(means, **coordinates):
        matches = dict(condition).items() <= coordinates.items()
        return means | dict(overrides) if matches else means

    def compute_means(stage, width, alpha):
        means = compute_supporting_means(stage, width, alpha)
        return apply_overrides(means, stage=stage, width=width, alpha=alpha)

    weights = fake_runs.write_fake_run(directory, compute_means)
    (directory / "study.json").write_text(json.dumps({"controls": {}}))
    for name in STRATEGY_MEANS:
        means = apply_overrides(STRATEGY_MEANS[name], strategy=name)
        search = dict(STRATEGIES[name].search)
        sweep_directory = directory / name[::-1]  # the report must not depend on the name
        fake_runs.write_fake_sweep(
            sweep_directory, weights, lambda *_, means=means: means, widths=[6], **search
        )
    return weights


def get_verdicts(directory):
    table, _ = claims.make_claim_tables(fake_runs.load_groups(directory))
    return {row["Claim"].partition(":")[0]: row["toy, transformer"] for row in table.rows}


def test_all_claims_are_supported_when_all_hold(tmp_path):
    write_study_run(tmp_path)
    assert get_verdicts(tmp_path) == ALL_SUPPORTED


@pytest.mark.parametrize(
    ("violated_claims", "condition", "overrides"),
    [
        (["H1"], {"stage": "xe", "width": 1, "alpha": 0}, {"cider": 108}),  # greedy is the peak
        (["H1"], {"stage": "xe", "width": 20}, {"cider": 104}),  # the drop is only 1
        (["H2"], {"width": 50}, {"log_prob": -9}),
        (["H2"], {"stage": "xe", "width": 50}, {"cider": 107}),
        (["H3"], {"width": 1, "alpha": 0}, {"length": 7}),  # greedy captions are shorter
        (["H3"], {"width": 20, "alpha": 0.7}, {"length": 8.2}),  # alpha recovers a fifth
        (["H4"], {"width": 50}, {"novel": 0.99}),
        (["H5, SCST", "H5b, SCST"], {"stage": "scst", "width": 5}, {"cider": 108}),  # SCST loses
        (["H5, SCST", "H5b, SCST"], {"stage": "xe", "width": 1, "alpha": 0.7}, {"cider": 90}),
        (["H5, SCST"], {"stage": "xe", "width": 1, "alpha": 0.7}, {"cider": 103}),  # XE gains less
        (["H6"], {"stage": "xe", "width": 2, "alpha": 0}, {"cider": 120}),
        (["H7"], {"stage": "xe", "width": 50}, {"repeats": 0.9}),
        (["H7"], {"stage": "scst", "width": 1}, {"repeats": 0.99}),  # a decrease is an effect too
        (["H8"], {"strategy": "sample"}, {"distinct2": 40}),
        (["H8"], {"strategy": "beam"}, {"distinct2": 60}),
        (["H8"], {"strategy": "sample"}, {"mean_cider": 95}),
        (["H8"], {"strategy": "beam"}, {"mean_cider": 85}),
    ],
)
def test_only_violated_claims_are_contradicted(tmp_path, violated_claims, condition, overrides):
    write_study_run(tmp_path, condition, overrides)
    expected = ALL_SUPPORTED | dict.fromkeys(violated_claims, "contradicted")
    assert get_verdicts(tmp_path) == expected


def test_claim_is_undecided_without_effects_and_not_run_without_sweeps(tmp_path):
    fake_runs.write_fake_run(tmp_path)
    verdicts = get_verdicts(tmp_path)
    assert verdicts["H5b, SCST"] == verdicts["H6"] == "undecided"
    assert verdicts["H8"] == "not run"


def test_verdict_requires_every_seed_to_agree():
    assert claims.decide_verdict([Estimate(2, 1, 3, (4.5, -0.5))]) == "undecided"
    positive, negative = Estimate(2, 1, 3, (3, 1)), Estimate(-2, -3, -1, (-2, -2))
    assert claims.decide_verdict([positive, negative]) == "contradicted"


@pytest.mark.slow
def test_controls_are_identified_by_search_and_weights_not_directory_name(tmp_path):
    weights = write_study_run(tmp_path)
    controls = {"longer": ["continued"], "unsmoothed": ["no smoothing"], "temperature": 0.3}
    (tmp_path / "study.json").write_text(json.dumps({"controls": controls}))

    def write_sweep(name, weights, cider, **settings):
        fake_runs.write_fake_sweep(
            tmp_path / name, weights, lambda *_: {"cider": cider}, **settings
        )

    write_sweep("longer", [("xe", "unrelated")], 1)
    write_sweep("sharpened", weights, 2, temperature=2.0)
    write_sweep("keep_live", weights, 3, rule="keep_live", split="val")
    write_sweep("exact", weights, 4, split="val", widths=[math.inf])
    write_sweep("a", [("xe", "continued")], 55)
    write_sweep("b", [("xe", "no smoothing")], 44)
    write_sweep("nested/c", weights, 66, temperature=0.3)
    sections = findings.build_run_report(fake_runs.load_groups(tmp_path)).sections
    rows = {table.name: table.rows for section in sections for table in section.tables}
    assert {row["Checkpoint"]: round(row["Width 1"]) for row in rows["controls"]} == {
        "XE": 105,
        "XE, continued for SCST's epochs": 55,
        "XE without label smoothing": 44,
        "XE at SCST's entropy (temperature 0.3)": 66,
        "SCST": 110,
    }
    assert not rows["exact"]
    missing_controls, _, _ = sections[-1].paragraphs
    assert "beam rule" in missing_controls.text and "retrained" not in missing_controls.text


def test_claims_about_a_stage_that_kept_its_initial_weights_are_untested(tmp_path):
    fake_runs.write_fake_run(tmp_path, compute_supporting_means, steps={"scst": 0})
    verdicts = get_verdicts(tmp_path)
    untested = [name for name, verdict in verdicts.items() if verdict == "untested†"]
    assert untested == ["H5, SCST", "H5b, SCST", "H6", "H7"]
    assert verdicts["H1"] == "supported"
