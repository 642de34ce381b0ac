"""Tables of searches at alpha 0, which maximize the model's log-probability."""

import contextlib
import math

import numpy as np

from captioner.metrics import bootstrap
from captioner.report.cells import build_estimate_cells, build_mean_cells
from captioner.report.estimates import Estimate, MissingResultError
from captioner.report.groups import ResultSelector, SeedGroup, SeedGroups
from captioner.report.table import Table
from captioner.study.controls import get_retrained_digests, select_control_seed
from captioner.study.experiments import EXACT, EXACT_NONEMPTY
from captioner.study.objectives import compute_means_by_width

LOG_PROB_TOLERANCE = 0.01
"""The maximum difference between two searches' log-probabilities of one caption, in bfloat16."""


def make_log_prob_table(groups: SeedGroups) -> Table:
    caption = "Mean log-probability and CIDEr by width. At alpha 0 the search maximizes the former."
    table = Table("own_score", caption)
    for group in groups:
        for stage in group.stages:
            for title, column in (("log p", "mean_log_prob"), ("CIDEr", "cider")):
                with table.add_row(group) as row:
                    row |= {"Stage": group.format_stage_title(stage), "Metric": title}
                    row |= compute_means_by_width(group, column, stage, alpha=0)
    return table


def make_exact_search_table(groups: SeedGroups) -> Table:
    caption = (
        "Exact search at alpha 0: the model's most probable caption, proven optimal where "
        f"certified, and how often a beam of 5 falls over {LOG_PROB_TOLERANCE} below its "
        "log-probability. The CIDEr gain over that beam is repeated with the empty caption "
        "disallowed, if any caption was empty."
    )
    table = Table("exact", caption)
    for group in groups:
        for stage in group.stages:
            _add_exact_search_row(
                table, group, group.format_stage_title(stage), EXACT.make_selector(stage)
            )
        control_seed = select_control_seed(group)
        for title, digest in get_retrained_digests(control_seed).items():
            selector = EXACT.make_selector("xe")._replace(weights=digest)
            _add_exact_search_row(table, control_seed, title, selector)
    return table


def _add_exact_search_row(
    table: Table, group: SeedGroup, title: str, exact: ResultSelector
) -> None:
    columns = {"CIDEr": "cider", "Mean length": "mean_length", "Images": "images"}
    columns |= {"Certified": "certified", "Empty": "empty"}
    with table.add_row(group) as row:
        row |= {"Stage": title} | build_mean_cells(group, columns, exact)
        with contextlib.suppress(MissingResultError):
            beam = exact._replace(beam_size=5)
            row["% missed by width 5"] = _compute_search_error_percent(group, beam, exact)
            row["5 to exact"] = Estimate.from_samples(group.compute_width_gain(beam, math.inf))
            nonempty_cider = group.get_bootstrap_samples(
                "cider", exact._replace(search=EXACT_NONEMPTY.search)
            )
            row["5 to exact, non-empty"] = Estimate.from_samples(
                nonempty_cider - group.get_bootstrap_samples("cider", beam)
            )


def _compute_search_error_percent(
    group: SeedGroup, beam: ResultSelector, exact: ResultSelector
) -> float:
    beam_log_probs = [result.per_image["log_prob"] for result in group.get_results(beam)]
    exact_log_probs = [result.per_image["log_prob"] for result in group.get_results(exact)]
    is_search_error = np.subtract(exact_log_probs, beam_log_probs) > LOG_PROB_TOLERANCE
    return 100 * float(np.mean(is_search_error))


def make_empty_caption_table(groups: SeedGroups) -> Table:
    caption = (
        "XE at alpha 0: CIDEr gain from width 5 to exact search, on all images, and excluding "
        "those whose most probable caption is empty."
    )
    table, beam = Table("empty", caption), ResultSelector("xe", 5, 0)
    has_several_seeds = any(len(group.runs) > 1 for group in groups)
    for seed_group in (seed_group for group in groups for seed_group in group.split_by_seed()):
        with table.add_row(seed_group) as row:
            (beam_result,) = seed_group.get_results(beam)
            (exact_result,) = seed_group.get_results(EXACT.make_selector("xe"))
            is_nonempty = exact_result.per_image["length"] > 0
            gains = exact_result.per_image["cider"] - beam_result.per_image["cider"]
            if has_several_seeds:
                row["Seed"] = seed_group.runs[0].settings["seed"]
            row["Empty"] = int((~is_nonempty).sum())
            row |= build_estimate_cells(
                {"All images": seed_group.compute_width_gain(beam, math.inf)}
            )
            row["Excluding empty"] = _estimate_masked_mean(gains, is_nonempty)
    return table


def _estimate_masked_mean(values: np.ndarray, mask: np.ndarray) -> Estimate | None:
    if not mask.any():
        return None
    statistics = {"mean": np.stack([mask * values, mask], axis=1)}  # numerator and denominator
    low, high = bootstrap.compute_confidence_intervals(statistics)["mean"]
    return Estimate(bootstrap.compute_corpus_scores(statistics)["mean"], low, high)
