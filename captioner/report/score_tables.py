"""The tables of the final sweep's scores. Each includes the selected width and alpha."""

import contextlib
import itertools
import math
from collections import Counter

from captioner.report import cells
from captioner.report.estimates import Estimate, MissingResultError
from captioner.report.groups import ResultSelector, SeedGroup, SeedGroups, deduplicate
from captioner.report.recommendation import select_searches, select_stage
from captioner.report.table import ScoreEstimate, Table, TableRow

_REFERENCE_WIDTHS = (1, 5, 50)
_DIVERSITY_COLUMNS = {
    "Mean length": "mean_length",
    "Vocabulary size": "words_used",
    "% distinct": "distinct",
    "% novel": "novel",
    "% repeating": "repeats",
    "% dangling": "dangling",
    "Empty": "empty",
    "Unfinished": "unfinished",
}


def build_scores_table(groups: SeedGroups) -> Table:
    """Returns every score of each stage, at its selected search."""
    table = Table("scores", f"Each stage's {groups[0].split} scores, at its selected search.")
    for group in groups:
        for selector in select_searches(group).values():
            with table.add_row(group) as row:
                row |= cells.build_search_cells(group, selector)
                row |= cells.build_score_cells(table, group, selector, group.measures)
                row["Selection"] = "on validation" if group.validation else "default"
    _add_comparability_notes(table, groups)
    return table


def build_differences_table(groups: SeedGroups) -> Table:
    """Returns each stage's paired differences from its baseline."""
    caption = "Each stage minus the stage that it started from, with paired 95% intervals."
    table = Table("differences", caption)
    for group in groups:
        selectors = select_searches(group)
        for stage, baseline in group.stage_pairs:
            pair = selectors[stage], selectors[baseline]
            with table.add_row(group) as row:
                row["Stages"] = " − ".join(map(group.format_stage_title, (stage, baseline)))
                row["Width"] = " vs. ".join(deduplicate(str(side.beam_size) for side in pair))
                row["Alpha"] = " vs. ".join(deduplicate(f"{side.alpha:g}" for side in pair))
                for measure in cells.move_cider_first(group.measures):
                    with contextlib.suppress(MissingResultError):
                        samples, baseline_samples = (
                            group.get_bootstrap_samples(measure.column, side) for side in pair
                        )
                        row[table.register_column(measure)] = Estimate.from_samples(
                            samples - baseline_samples
                        )
    return table


def build_width_table(groups: SeedGroups) -> Table:
    """Returns CIDEr at every width, at the default alpha and at each stage's selected alpha."""
    has_seeds = any(len(group.runs) > 1 for group in groups)
    caption = f"CIDEr by beam width, on {groups[0].split} images"
    caption += ", averaged over seeds" if has_seeds else ""
    table = Table("width", f"{caption}, ± half its 95% interval over images.")
    for group in groups:
        for stage, selected in select_searches(group).items():
            for alpha in deduplicate([group.default_alpha, selected.alpha]):
                with table.add_row(group) as row:
                    row |= {"Seeds": len(group.runs)} if has_seeds else {}
                    row |= {"Alpha": f"{alpha:g}", "Stage": group.format_stage_title(stage)}
                    for width in group.widths:
                        samples = group.get_bootstrap_samples(
                            "cider", ResultSelector(stage, width, alpha)
                        )
                        row[cells.format_beam_width(width)] = ScoreEstimate.from_samples(samples)
                    if group.validation and alpha == selected.alpha:
                        row["Selected width"] = selected.beam_size
    _add_comparability_notes(table, groups)
    return table


def build_gains_table(groups: SeedGroups) -> Table:
    caption = "CIDEr gained by increasing the beam width, with paired 95% intervals over images."
    table = Table("gains", caption)
    for group in groups:
        best = select_stage(group)
        widths = sorted({*_get_reference_widths(group), best.beam_size})
        for alpha in deduplicate([best.alpha, group.default_alpha, 0.0]):
            for narrow, wide in itertools.pairwise(widths):
                with table.add_row(group) as row:
                    gains = {
                        stage: group.compute_width_gain(ResultSelector(stage, narrow, alpha), wide)
                        for stage in group.stages
                    }
                    row |= {"Alpha": f"{alpha:g}", "Widths": f"{narrow} to {wide}"}
                    for stage in group.stages:
                        row[group.format_stage_title(stage)] = Estimate.from_samples(gains[stage])
                    for stage, baseline in group.stage_pairs:
                        title = " − ".join(map(group.format_stage_title, (stage, baseline)))
                        row[title] = Estimate.from_samples(gains[stage] - gains[baseline])
    return table


def build_extra_metrics_table(groups: SeedGroups) -> Table:
    table = Table("metrics", "The other metrics by beam width, ± half their 95% intervals.")
    for group in groups:
        if group.extra_measures:
            for selector, labels in _label_searches(group, group.widths).items():
                with table.add_row(group) as row:
                    row |= labels
                    row |= cells.build_score_cells(table, group, selector, group.extra_measures)
    return table


def build_diversity_table(groups: SeedGroups) -> Table:
    """Returns the length, diversity and degeneration statistics of the captions."""
    caption = (
        "Mean caption length and vocabulary size, in words; the percentages of captions that are "
        "distinct, are absent from the training set, repeat a word or bigram, or end in a function "
        "word; and the counts of empty and unfinished captions."
    )
    table = Table("blandness", caption)
    for group in groups:
        for selector, labels in _label_searches(group, _get_reference_widths(group)).items():
            with table.add_row(group) as row:
                row |= labels | cells.build_mean_cells(group, _DIVERSITY_COLUMNS, selector)
    return table


def _label_searches(group: SeedGroup, widths: list[float]) -> dict[ResultSelector, TableRow]:
    """Returns the label cells of each stage at `widths`, and at its selected search."""
    labels: dict[ResultSelector, TableRow] = {}
    for stage, selected in select_searches(group).items():
        for selector in sorted(
            {selected, *(ResultSelector(stage, w, group.default_alpha) for w in widths)}
        ):
            labels[selector] = cells.build_search_cells(group, selector)
            if group.validation:
                labels[selector]["Selected"] = "yes" if selector == selected else ""
    return labels


def _get_reference_widths(group: SeedGroup) -> list[float]:
    """Returns the swept widths that are nearest to greedy search, a typical beam and a wide one."""
    return deduplicate(
        min(group.finite_widths, key=lambda width: abs(math.log(width / target)))
        for target in _REFERENCE_WIDTHS
    )


def _add_comparability_notes(table: Table, groups: SeedGroups) -> None:
    """Compares within each data set, since a metric's identity can cover the images or labels."""
    for data in deduplicate(group.data for group in groups):
        data_groups = [group for group in groups if group.data == data]
        if len({group.images for group in data_groups}) > 1:
            table.add_note(
                f"The runs on {data} were not all scored on the same images: do not compare them."
            )
        kinds = deduplicate(
            measure.comparison_key for group in data_groups for measure in group.measures
        )
        for column, count in Counter(column for column, _ in kinds).items():
            if count > 1:
                table.add_note(
                    f"The code or settings of {column} differ between runs: do not compare it."
                )
