"""Tables and charts of the control experiments, which only one run has."""

import contextlib

from captioner.report.cells import build_estimate_cells, build_mean_cells
from captioner.report.drawing import Chart, Line, Panel
from captioner.report.estimates import Estimate, MissingResultError
from captioner.report.groups import ResultSelector, SeedGroup
from captioner.report.table import Table
from captioner.study import experiments
from captioner.study.experiments import ALPHA, CONTROL, KEEP_LIVE, REQUIRED_STAGES, Experiment
from captioner.study.objectives import compute_width_gains

RETRAINED_TITLES = {
    "longer": "XE, continued for SCST's epochs",
    "unsmoothed": "XE without label smoothing",
}
"""The retrained XE controls, by their keys in `study.json`."""


def select_control_seed(group: SeedGroup) -> SeedGroup:
    """Returns the single-run group that has the controls, or else the first seed's."""
    return min(group.split_by_seed(), key=lambda seed_group: not seed_group.runs[0].study)


def get_retrained_digests(group: SeedGroup) -> dict[str, str]:
    """Returns the weight digest of each retrained XE control, by title."""
    return {
        title: digest
        for key, title in RETRAINED_TITLES.items()
        for digest in _get_control_digests(group, key)
    }


def get_temperature_control(group: SeedGroup) -> Experiment | None:
    temperature = (select_control_seed(group).runs[0].study or {}).get("temperature")
    return experiments.make_temperature_control(temperature) if temperature else None


def find_scst_checkpoints(group: SeedGroup) -> dict[int, ResultSelector]:
    """Returns a greedy selector for each fully swept intermediate SCST checkpoint, by step."""
    selectors = {}
    for digest in _get_control_digests(group, "along"):
        selector = ResultSelector("scst", 1, ALPHA, weights=digest)
        with contextlib.suppress(MissingResultError):
            (result,) = group.get_results(selector)
            group.get_results(
                selector._replace(beam_size=max(CONTROL.grid.beam_sizes))
            )  # or `MissingResultError`
            selectors[int(result.scores["step"])] = selector
    return selectors


def make_controls_table(group: SeedGroup) -> Table:
    caption = f"Controls, on one run: greedy CIDEr, and the gains at alpha {ALPHA} and at 0."
    table = Table("controls", caption)
    selectors = {"XE": ResultSelector("xe", 1, ALPHA)}
    for title, digest in get_retrained_digests(group).items():
        selectors[title] = ResultSelector("xe", 1, ALPHA, weights=digest)
    if temperature_control := get_temperature_control(group):
        selectors[temperature_control.title] = temperature_control.make_selector("xe")
    selectors[f"XE, {KEEP_LIVE.title}"] = KEEP_LIVE.make_selector("xe")
    for step, selector in find_scst_checkpoints(group).items():
        selectors[f"SCST at step {step:,}"] = selector
    selectors["SCST"] = ResultSelector("scst", 1, ALPHA)
    selectors[f"SCST, {KEEP_LIVE.title}"] = KEEP_LIVE.make_selector("scst")
    for title, selector in selectors.items():
        with table.add_row(group) as row:
            row |= {"Checkpoint": title, "Width 1": group.compute_seed_mean("cider", selector)}
            row |= build_estimate_cells(compute_width_gains(group, selector))
    return table


def make_scst_progress_chart(group: SeedGroup) -> Chart:
    selector_by_step = find_scst_checkpoints(group)
    steps, selectors = list(selector_by_step), list(selector_by_step.values())
    score_lines = []
    for width, line_style in zip(CONTROL.grid.beam_sizes, ("-", "--", ":"), strict=True):
        scores = [
            group.compute_seed_mean("cider", selector._replace(beam_size=width))
            for selector in selectors
        ]
        score_lines.append(Line(f"width {width}", 1, steps, scores, line_style))
    gain_line = Line(
        "",
        1,
        steps,
        [Estimate.from_samples(group.compute_width_gain(selector, 5)) for selector in selectors],
    )
    panels = [
        Panel(group.label, "SCST step", f"{group.split} CIDEr", score_lines),
        Panel("Paired 95% intervals", "SCST step", "CIDEr gain from width 1 to 5", [gain_line]),
    ]
    return Chart("along", "Intermediate SCST checkpoints.", panels if steps else [])


def make_length_rule_table(group: SeedGroup) -> Table:
    caption = "CIDEr and mean length by length rule, on one run. Alpha is an exponent or a reward."
    table = Table("length", caption)
    for stage in REQUIRED_STAGES:
        selectors = [("gnmt", ResultSelector(stage, 5, alpha)) for alpha in group.alphas]
        for rule, experiment in experiments.LENGTH_RULES.items():
            selectors.append((rule, experiment.make_selector(stage)))
        for rule, selector in selectors:
            with table.add_row(group) as row:
                row |= {"Stage": group.format_stage_title(stage), "Rule": rule}
                row["Alpha"] = "" if rule == "bp_norm" else f"{selector.alpha:g}"
                for width in (5, 50):
                    columns = {f"CIDEr at {width}": "cider", f"Length at {width}": "mean_length"}
                    row |= build_mean_cells(group, columns, selector._replace(beam_size=width))
    return table


def make_strategy_table(group: SeedGroup) -> Table:
    caption = (
        "Decoding strategies, on one run: the top-1, mean and oracle CIDEr of each image's "
        "captions; their diversity; and decoding seconds, including any compilation. The diverse "
        "beam's penalty applies for one step, so published values of lambda do not transfer."
    )
    table = Table("strategies", caption)
    columns = {"Top-1": "cider", "Mean": "mean_cider", "Oracle": "oracle_cider"}
    columns |= {"% distinct bigrams": "distinct2", "Self-BLEU": "self_bleu", "Seconds": "seconds"}
    for stage in REQUIRED_STAGES:
        for experiment in experiments.STRATEGIES.values():
            with table.add_row(group) as row:
                row |= {"Stage": group.format_stage_title(stage), "Strategy": experiment.title}
                row |= build_mean_cells(group, columns, experiment.make_selector(stage))
    return table


def _get_control_digests(group: SeedGroup, key: str) -> list[str]:
    return (group.runs[0].study or {}).get(key, [])
