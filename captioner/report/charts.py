"""The data of a report's charts. A chart that has no results has no panels.

Where a function takes `alpha`, None means the default alpha.
"""

from collections.abc import Iterator, Mapping, Sequence

from captioner.report import training_log
from captioner.report.drawing import Chart, Line, Panel
from captioner.report.estimates import Estimate
from captioner.report.groups import (
    ResultSelector,
    SeedGroup,
    SeedGroups,
    deduplicate,
    get_short_label,
)
from captioner.report.measures import COCO_METRIC_TITLES
from captioner.report.recommendation import select_searches

_ALPHA_LINE_STYLES = (":", "-.", "-", "--")
_MAX_MARKED_POINTS = 30


def build_width_chart(group: SeedGroup, alpha: float | None = None) -> Chart:
    """Returns CIDEr against beam width, and its paired gain over the narrowest beam."""
    alpha = _resolve_alpha(group, alpha)
    score_panel = _build_score_panel(group, "cider", f"{group.split} CIDEr", alpha)
    caption = "CIDEr against beam width, and the gain over the narrowest beam."
    lines = list(score_panel.lines)
    if group.validation:
        caption += " A ring marks a stage's width if it was selected at this alpha."
        lines = [
            line._replace(highlighted_x=selector.beam_size if selector.alpha == alpha else None)
            for line, selector in zip(lines, select_searches(group).values(), strict=True)
        ]
    title = score_panel.title
    if len(group.runs) > 1:
        title += f": {len(group.runs)} seeds and mean"
        lines += [
            _build_score_line(seed, "cider", stage, alpha)._replace(label="", is_faint=True)
            for seed in group.split_by_seed()
            for stage in group.stages
        ]
    gain_panel = _build_gain_panel(group, group.stages, alpha)
    panels = [
        score_panel._replace(title=title, lines=lines),
        gain_panel._replace(title=f"Paired 95% intervals, at α = {alpha:g}"),
    ]
    return Chart("headline", caption, panels)


def build_model_gains_chart(groups: SeedGroups, alpha: float | None = None) -> Chart:
    """Returns each group's gain over the narrowest beam, if there are several groups."""
    caption = "The gain over the narrowest beam for every model, with paired 95% intervals."
    stages = deduplicate(stage for group in groups for stage in group.stages)
    panels = []
    if len(groups) > 1:
        panels = [
            _build_gain_panel(group, stages, _resolve_alpha(group, alpha)) for group in groups
        ]
    return Chart("models", caption, panels)


def build_extra_metrics_chart(groups: SeedGroups, alpha: float | None = None) -> Chart:
    """Returns each additional metric against beam width."""
    panels = [
        _build_score_panel(group, measure.column, measure.title, _resolve_alpha(group, alpha))
        for group in groups
        for measure in group.extra_measures
    ]
    return Chart("metrics", "The other metrics against beam width.", panels)


def build_length_chart(group: SeedGroup) -> Chart:
    """Returns mean length and CIDEr against beam width, for up to four alphas."""
    panels = []
    for stage, selected in select_searches(group).items():
        by_relevance = sorted(group.alphas, key=lambda a: (a != 0, abs(a - selected.alpha)))
        alphas = sorted(by_relevance[: len(_ALPHA_LINE_STYLES)])
        for column, y_label in (("mean_length", "mean length"), ("cider", "CIDEr")):
            lines = [
                _build_score_line(group, column, stage, alpha)._replace(
                    label=f"α = {alpha:g}", style_index=index, line_style=_ALPHA_LINE_STYLES[index]
                )
                for index, alpha in enumerate(alphas)
            ]
            panels.append(
                _build_panel(f"{group.label}: {group.format_stage_title(stage)}", y_label, lines)
            )
    return Chart("length", "Mean caption length and CIDEr at each alpha.", panels)


def build_diversity_chart(group: SeedGroup, alpha: float | None = None) -> Chart:
    """Returns the captions' diversity against beam width."""
    y_labels = {"words_used": "vocabulary size", "novel": "% novel", "repeats": "% repeating"}
    caption = "Vocabulary size, novelty and repetition against beam width."
    return Chart(
        "blandness", caption, build_score_panels(group, y_labels, _resolve_alpha(group, alpha))
    )


def build_score_panels(group: SeedGroup, y_labels: Mapping[str, str], alpha: float) -> list[Panel]:
    """Returns a panel of scores against beam width for each column in `y_labels`."""
    return [_build_score_panel(group, column, label, alpha) for column, label in y_labels.items()]


def build_learning_curves(groups: SeedGroups) -> Chart:
    """Returns each stage's validation scores, and its training reward or loss."""
    stages = deduplicate(stage for group in groups for stage in group.stages)
    panels = [panel for stage in stages for panel in _build_curve_panels(groups, stage)]
    return Chart("curves", "Learning curves of each stage.", panels)


def _build_curve_panels(groups: SeedGroups, stage: str) -> Iterator[Panel]:
    logs = {
        (group_index, run): [row for row in run.curves if row["stage"] == stage]
        for group_index, group in enumerate(groups)
        for run in group.runs
    }
    keys = deduplicate(key for rows in logs.values() for row in rows for key in row)
    columns = [key.removeprefix("val_") for key in keys if key.startswith("val_")]
    y_labels = {
        f"val_{column}": f"validation {COCO_METRIC_TITLES.get(column, column)}"
        for column in columns
    }
    y_labels |= {"reward": "training reward"} if "reward" in keys else {"loss": "training loss"}
    widths = {
        run: training_log.get_validation_width(run, stage)
        for (_, run), rows in logs.items()
        if rows
    }
    shared_widths = set(widths.values())
    for key, y_label in y_labels.items():
        is_decoded = key.startswith("val_") and key != "val_loss"
        lines = []
        for (group_index, run), rows in logs.items():
            if points := [(row["step"], row[key]) for row in rows if key in row]:
                group, label = groups[group_index], ""
                if len(groups) > 1 and run is group.runs[0]:
                    label = get_short_label(group, groups)
                    if is_decoded and len(shared_widths) > 1:
                        label += f", width {widths[run]}"
                steps, values = map(list, zip(*points, strict=True))
                has_markers = len(points) < _MAX_MARKED_POINTS
                lines.append(Line(label, group_index, steps, values, has_markers=has_markers))
        title = stage.upper()
        if is_decoded and len(shared_widths) == 1:
            title += f", validated at width {min(shared_widths)}"
        if lines:
            yield Panel(title, "step", y_label, lines)


def _resolve_alpha(group: SeedGroup, alpha: float | None) -> float:
    return alpha if alpha is not None and alpha in group.alphas else group.default_alpha


def _build_score_panel(group: SeedGroup, column: str, y_label: str, alpha: float) -> Panel:
    lines = [_build_score_line(group, column, stage, alpha) for stage in group.stages]
    return _build_panel(f"{group.label}, at α = {alpha:g}", y_label, lines)


def _build_score_line(group: SeedGroup, column: str, stage: str, alpha: float) -> Line:
    values = [
        group.compute_seed_mean(column, ResultSelector(stage, width, alpha))
        for width in group.finite_widths
    ]
    return Line(
        group.format_stage_title(stage), group.stages.index(stage), group.finite_widths, values
    )


def _build_gain_panel(group: SeedGroup, all_stages: Sequence[str], alpha: float) -> Panel:
    """A stage's index in `all_stages` sets its style, so that it is the same in every panel."""
    widths, lines = group.finite_widths, []
    for stage in group.stages:
        narrowest = ResultSelector(stage, widths[0], alpha)
        gains = [
            Estimate.from_samples(group.compute_width_gain(narrowest, width)) for width in widths
        ]
        lines.append(Line(group.format_stage_title(stage), all_stages.index(stage), widths, gains))
    title = f"{group.label}, at α = {alpha:g}"
    return _build_panel(title, f"CIDEr gained over width {widths[0]}", lines)


def _build_panel(title: str, y_label: str, lines: list[Line]) -> Panel:
    return Panel(title, "beam width", y_label, lines, has_log_x=True)
