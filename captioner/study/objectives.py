"""Tables that compare the training objectives."""

import contextlib

from captioner.report import cells
from captioner.report.cells import build_estimate_cells, build_mean_cells, build_search_cells
from captioner.report.estimates import BootstrapSamples, Estimate, MissingResultError
from captioner.report.groups import ResultSelector, SeedGroup, SeedGroups
from captioner.report.measures import ScoreColumn
from captioner.report.recommendation import select_searches
from captioner.report.table import ScoreEstimate, Table
from captioner.study.experiments import ALPHA, EXACT, N_BEST, REQUIRED_STAGES

_VOCABULARY_SIZE = ScoreColumn("words_used")


def compute_width_gains(group: SeedGroup, selector: ResultSelector) -> dict[str, BootstrapSamples]:
    """Returns the CIDEr gains between widths, by column title, for the checkpoint and search of
    `selector`. Its width is ignored. Every gain but the first is omitted if it was not swept."""
    gains = {"1 to 5": group.compute_width_gain(selector._replace(beam_size=1), 5)}
    for title, start_width, end_width, alpha in (
        ("5 to 50", 5, 50, selector.alpha),
        ("1 to 5, alpha 0", 1, 5, 0),
        ("5 to 50, alpha 0", 5, 50, 0),
    ):
        start = selector._replace(beam_size=start_width, alpha=alpha)
        with contextlib.suppress(MissingResultError):
            gains[title] = group.compute_width_gain(start, end_width)
    return gains


def compute_means_by_width(
    group: SeedGroup, column: str, stage: str, alpha: float
) -> dict[str, float | None]:
    """Returns the mean of `column` at every width, and under exact search if that was run."""
    means_by_width = {
        cells.format_beam_width(width): group.compute_seed_mean(
            column, ResultSelector(stage, width, alpha)
        )
        for width in group.widths
    }
    with contextlib.suppress(MissingResultError):
        means_by_width["exact"] = group.compute_seed_mean(column, EXACT.make_selector(stage))
    return means_by_width


def make_width_gain_table(groups: SeedGroups) -> Table:
    caption = f"CIDEr gain from a wider beam, at alpha {ALPHA} and at 0: paired 95% intervals."
    table = Table("objectives", caption)
    for group in groups:
        for stage in group.stages:
            with table.add_row(group) as row:
                gains = compute_width_gains(group, ResultSelector(stage, 1, ALPHA))
                xe_gains = compute_width_gains(group, ResultSelector("xe", 1, ALPHA))
                row |= {"Stage": group.format_stage_title(stage)} | build_estimate_cells(gains)
                for span in ("1 to 5", "5 to 50"):
                    if stage != "xe" and span in gains:
                        row[f"{span}, minus XE"] = Estimate.from_samples(
                            gains[span] - xe_gains[span]
                        )
    return table


def make_selected_search_table(groups: SeedGroups) -> Table:
    caption = (
        "Each stage's CIDEr under greedy search, and under the search selected on validation. A "
        "large gain from a beam can reflect poor greedy search rather than a better system."
    )
    table = Table("apart", caption)
    for group in groups:
        if not group.validation:
            continue
        selected = select_searches(group)
        greedy = {stage: selector._replace(beam_size=1) for stage, selector in selected.items()}
        for stage in group.stages:
            with table.add_row(group) as row:
                row |= build_search_cells(group, selected[stage])
                for title, selectors in (("Greedy", greedy), ("Selected", selected)):
                    row[title] = group.compute_seed_mean("cider", selectors[stage])
                    cider = group.get_bootstrap_samples("cider", selectors[stage])
                    for baseline in (name for name in REQUIRED_STAGES if name != stage):
                        difference = cider - group.get_bootstrap_samples(
                            "cider", selectors[baseline]
                        )
                        row[f"{title}, minus {baseline.upper()}"] = Estimate.from_samples(
                            difference
                        )
    return table


def make_metrics_by_width_table(groups: SeedGroups) -> Table:
    caption = (
        f"Every metric by width at alpha {ALPHA}, under exact search at alpha 0, and its paired "
        "change from width 1 to 5. ‡ marks a metric in the stage's reward."
    )
    table = Table("measures", caption)
    for group in groups:
        for measure in [*group.measures, _VOCABULARY_SIZE]:
            title = "Vocabulary size" if measure is _VOCABULARY_SIZE else measure.title
            for stage in group.stages:
                with table.add_row(group) as row:
                    is_rewarded = measure.column in _get_reward_columns(group, stage)
                    row["Metric"] = f"{title}‡" if is_rewarded else title
                    row["Stage"] = group.format_stage_title(stage)
                    row |= compute_means_by_width(group, measure.column, stage, ALPHA)
                    with contextlib.suppress(MissingResultError):
                        gain = group.compute_width_gain(
                            ResultSelector(stage, 1, ALPHA), 5, measure.column
                        )
                        row["1 to 5"] = Estimate.from_samples(gain)
    return table


def _get_reward_columns(group: SeedGroup, stage: str) -> set[str]:
    """Returns the score columns of the metrics in the reward of `stage`."""
    run = group.runs[0]
    base_column = "rouge_l" if run.settings.get(f"{stage}.base_reward") == "rouge_l" else "cider"
    weight_settings = {base_column: f"{stage}.cider_weight", "bleu4": f"{stage}.bleu_weight"}
    columns = {column for column, setting in weight_settings.items() if run.settings.get(setting)}
    reward_names = {name.strip() for name in run.settings.get(f"{stage}.reward", "").split(",")}
    for metric_name, metric in run.stages[stage].metrics.items():
        if reward_names & {metric_name, *metric["columns"]}:
            columns.update(metric["columns"])
    return columns


def make_n_best_table(groups: SeedGroups) -> Table:
    caption = (
        "The 5-best list of a beam of 5: the percentage of pairs that the model's score ranks as "
        "CIDEr does, where chance is 50; the CIDEr gaps between the top-1 caption, the list's mean "
        "and its oracle; and the beam's gain."
    )
    table = Table("why", caption)
    for group in groups:
        for stage in group.stages:
            with table.add_row(group) as row:
                selector = N_BEST.make_selector(stage)
                top_cider = group.get_bootstrap_samples("cider", selector)
                row["Stage"] = group.format_stage_title(stage)
                row |= build_mean_cells(group, {"log p": "mean_log_prob"}, selector)
                row["% concordant pairs"] = ScoreEstimate.from_samples(
                    group.get_bootstrap_samples("ordered", selector)
                )
                row["Top-1 − mean"] = ScoreEstimate.from_samples(
                    top_cider - group.get_bootstrap_samples("mean_cider", selector)
                )
                row["Oracle − top-1"] = ScoreEstimate.from_samples(
                    group.get_bootstrap_samples("oracle_cider", selector) - top_cider
                )
                row["1 to 5"] = Estimate.from_samples(
                    group.compute_width_gain(ResultSelector(stage, 1, ALPHA), 5)
                )
    return table
