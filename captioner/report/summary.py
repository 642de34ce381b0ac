"""The summary that a report opens with: the recommended stage and search, and their margins."""

import shlex
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from captioner.config import plugins
from captioner.metrics.bootstrap import count_decimals, is_negligible
from captioner.report import training_log
from captioner.report.estimates import (
    BootstrapSamples,
    Estimate,
    MissingResultError,
    drop_seed_values,
)
from captioner.report.groups import ResultSelector, SeedGroup, SeedGroups, deduplicate
from captioner.report.measures import CIDER, COCO_METRIC_TITLES, ScoreColumn
from captioner.report.recommendation import (
    get_default_search,
    get_selection_measure,
    list_comparable_groups,
    move_best_first,
    select_searches,
    select_stage,
)
from captioner.report.table import ScoreEstimate, format_cell_value, format_stall_note

_COMPARISON_LABELS = {1: "significantly better", 0: "not significant", -1: "significantly worse"}


class Paragraph(NamedTuple):
    text: str
    command: str = ""
    lead: str = ""
    """A bold phrase before the text."""


def build_summary(groups: SeedGroups) -> list[Paragraph]:
    """Returns the summary of the first group."""
    group = groups[0]
    qualifier = f" of {group.label}" if len(groups) > 1 else ""
    if group.validation:
        paragraphs = [_describe_selection(group, qualifier), *_describe_margins(group, groups)]
    else:
        paragraphs = [_describe_missing_validation(group, qualifier)]
    paragraphs += _compare_stages(group)
    paragraphs += [
        _describe_stall(group, stage) for stage in group.stages if group.is_stalled(stage)
    ]
    return paragraphs


def join_with_and(items: Sequence[object]) -> str:
    """Joins `items` as an English list.

    >>> join_with_and([1]), join_with_and([1, 2, 3])
    ('1', '1, 2 and 3')
    """
    *leading, last = map(str, items)
    return f"{', '.join(leading)} and {last}" if leading else last


def format_search(selector: ResultSelector) -> str:
    return f"width {selector.beam_size}, alpha {selector.alpha:g}"


def format_command(
    name: str, group: SeedGroup, stages: Sequence[str], flags: str, output_name: str = ""
) -> str:
    """Returns a command for these stages of the group's first run, or an empty string for published
    results, which have no weights. `output_name` is a directory inside the workdir."""
    run = group.runs[0]
    if not run.results[0].cell:
        return ""
    plugin_files = plugins.get_plugin_files(
        run.settings["model.kind"], run.settings["data.encoder"]
    )
    arguments = [f"--checkpoint={run.directory / stage}" for stage in stages]
    arguments += [f"--code={path}" for path in deduplicate(plugin_files)]
    arguments += flags.split()
    if output_name:
        arguments.append(f"--out={run.directory / output_name}")
    return f"captioner eval {name} {shlex.join(arguments)}"


def _describe_selection(group: SeedGroup, qualifier: str) -> Paragraph:
    validation, best, measure = group.validation, select_stage(group), get_selection_measure(group)
    assert validation
    sentences = [
        f"It was selected by {measure.name}{' (lower is better)' * measure.lower_is_better} on "
        f"{validation.image_count:,} validation images. Each stage keeps "
        f"{format_search(get_default_search(validation, best.stage))} unless another search is "
        "significantly better."
    ]
    if _has_samples(group, measure):
        score = format_cell_value(
            ScoreEstimate.from_samples(group.get_bootstrap_samples(measure.column, best)),
            measure.decimals,
        )
        score += f", averaged over {len(group.runs)} seeds" * (len(group.runs) > 1)
        if group.split == "val":
            sentences.append(f"It scores {score} on them, which the selection makes optimistic.")
        else:
            sentences.append(
                f"On the {group.image_count:,} {group.split} images it scores {score}."
            )
    run = group.runs[0]
    if run.best and run.results[0].cell and len(group.runs) == 1:
        stored = ResultSelector(run.best["stage"], run.best["beam_size"], run.best["alpha"])
        if stored != best:
            sentences.append(
                f"The workdir's best.json has {stored.stage.upper()} at {format_search(stored)}, "
                "so pass these flags:"
            )
    flags = f"--beam_size={best.beam_size} --alpha={best.alpha:g} PHOTO"
    return Paragraph(
        " ".join(sentences),
        format_command("caption", group, [best.stage], flags),
        lead=f"Use {group.format_stage_title(best.stage)}{qualifier} at {format_search(best)}.",
    )


def _describe_margins(group: SeedGroup, groups: SeedGroups) -> Iterator[Paragraph]:
    """Compares the selection with the next stage, the next run and other widths, on validation."""
    validation, best, measure = group.validation, select_stage(group), get_selection_measure(group)
    assert validation
    best_samples = drop_seed_values(validation.get_bootstrap_samples(measure.column, best))

    def format_margin(other: SeedGroup, selector: ResultSelector) -> str:
        assert other.validation
        other_samples = drop_seed_values(
            other.validation.get_bootstrap_samples(measure.column, selector)
        )
        return _format_difference(best_samples, other_samples, measure)

    sentences = []
    best_digests = group.get_digests(best.stage)
    if other_stages := [name for name in group.stages if group.get_digests(name) != best_digests]:
        runner_up = select_stage(group, other_stages)
        sentences.append(
            f"Against the next stage, {group.format_stage_title(runner_up.stage)} at "
            f"{format_search(runner_up)}, it is {format_margin(group, runner_up)}."
        )
    comparable_groups = list_comparable_groups(group, groups)
    if other_groups := [other for other in comparable_groups if other is not group]:
        next_group = move_best_first(other_groups)[0]
        margin = format_margin(next_group, select_stage(next_group))
        sentences.append(f"Against the next run, {next_group.label}, it is {margin}.")
    sentences += _compare_widths(validation, best, measure)
    if labels := [other.label for other in groups if other not in comparable_groups]:
        sentences.append(
            f"It was not compared with runs validated differently: {'; '.join(labels)}."
        )
    if sentences:
        yield Paragraph(" ".join(sentences), lead="Margins on validation.")


def _compare_widths(
    validation: SeedGroup, best: ResultSelector, measure: ScoreColumn
) -> Iterator[str]:
    best_samples = validation.get_bootstrap_samples(measure.column, best)
    widths_by_outcome = defaultdict(list)
    for width in validation.finite_widths:
        if width != best.beam_size:
            samples = validation.get_bootstrap_samples(
                measure.column, best._replace(beam_size=width)
            )
            widths_by_outcome[_compare_samples(samples, best_samples, measure)].append(width)
    descriptions = {
        1: "better, but not significantly after correcting for the number of searches",
        0: "not significantly different",
        -1: "significantly worse",
    }
    for outcome, description in descriptions.items():
        if widths := widths_by_outcome[outcome]:
            subject = (
                f"Widths {join_with_and(widths)} are"
                if len(widths) > 1
                else f"Width {widths[0]} is"
            )
            yield f"{subject} {description}."


def _describe_missing_validation(group: SeedGroup, qualifier: str) -> Paragraph:
    sentences = ["Selecting by the test scores below would bias them."]
    logged_scores = [
        f"{score:.1f} for {group.format_stage_title(stage)} at width "
        f"{training_log.get_validation_width(group.runs[0], stage)}"
        for stage in group.stages
        if (score := training_log.get_logged_cider(group, stage)) is not None
    ]
    if logged_scores:
        sentences.append(f"In training, validation CIDEr was {join_with_and(logged_scores)}.")
    widths = ",".join(f"{width:g}" for width in group.finite_widths)
    alphas = ",".join(f"{alpha:g}" for alpha in group.alphas)
    flags = f"--split=val --beam_sizes={widths} --alphas={alphas}"
    if command := format_command("sweep", group, group.stages, flags, "val-sweep"):
        scope = " for each seed" if len(group.runs) > 1 else ""
        sentences.append(f"To select, run this{scope} and write the report again:")
    lead = f"There is no validation sweep{qualifier}, so no stage or search is selected."
    return Paragraph(" ".join(sentences), command, lead)


def _compare_stages(group: SeedGroup) -> Iterator[Paragraph]:
    measure, selectors = get_selection_measure(group), select_searches(group)
    if not _has_samples(group, measure):
        measure = CIDER
    for stage, baseline in group.stage_pairs:
        stage_search, baseline_search = (
            format_search(selectors[name]) for name in (stage, baseline)
        )
        searches = f"With both at {stage_search}"
        if stage_search != baseline_search:
            searches = (
                f"With {group.format_stage_title(stage)} at {stage_search} and "
                f"{group.format_stage_title(baseline)} at {baseline_search}"
            )
        difference = _format_difference(
            group.get_bootstrap_samples(measure.column, selectors[stage]),
            group.get_bootstrap_samples(measure.column, selectors[baseline]),
            measure,
        )
        yield Paragraph(
            f"{searches}, the paired difference in {group.split} {measure.name} is {difference}.",
            lead=f"{group.format_stage_title(stage)} against {group.format_stage_title(baseline)}.",
        )


def _describe_stall(group: SeedGroup, stage: str) -> Paragraph:
    """Reports where training took a stage whose best checkpoint is step 0."""
    runs = [seed.runs[0] for seed in group.split_by_seed() if seed.is_stalled(stage)]
    column = training_log.get_checkpoint_column(runs[0], stage)
    curves = [training_log.get_validation_curve(run, stage, column) for run in runs]
    if not all(0 in curve and len(curve) > 1 for curve in curves):
        return Paragraph(format_stall_note(group, stage))
    initial = statistics.fmean(curve[0] for curve in curves)
    final = statistics.fmean(curve[max(curve)] for curve in curves)
    decimals = count_decimals(column, initial)
    name = COCO_METRIC_TITLES.get(column, column)
    if column != "loss":
        name += f" at width {training_log.get_validation_width(runs[0], stage)}"
    return Paragraph(
        f"{format_stall_note(group, stage)} In training, its validation {name} went from "
        f"{initial:.{decimals}f} at step 0 to {final:.{decimals}f} at step {max(curves[0]):,}."
    )


def _has_samples(group: SeedGroup, measure: ScoreColumn) -> bool:
    """Returns whether every stage's search has per-image statistics of `measure`."""
    try:
        for selector in select_searches(group).values():
            group.get_bootstrap_samples(measure.column, selector)
    except MissingResultError:
        return False
    return True


def _compare_samples(
    samples: BootstrapSamples, baseline: BootstrapSamples, measure: ScoreColumn
) -> int:
    """Returns 1 if `samples` is significantly better than `baseline`, -1 if worse, and else 0."""
    difference = Estimate.from_samples(samples - baseline)
    includes_zero = difference.low <= 0 <= difference.high
    if includes_zero or is_negligible(measure.column, baseline[0], samples[0]):
        return 0
    return 1 if measure.sign * difference.value > 0 else -1


def _format_difference(
    samples: BootstrapSamples, baseline: BootstrapSamples, measure: ScoreColumn
) -> str:
    label = _COMPARISON_LABELS[_compare_samples(samples, baseline, measure)]
    return (
        f"{format_cell_value(Estimate.from_samples(samples - baseline), measure.decimals)}: {label}"
    )
