"""Builds the study's report. The primary group has the most seeds, and one has the controls."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable

from captioner.report import charts, score_tables, sections, summary
from captioner.report.drawing import Chart
from captioner.report.estimates import Estimate, MissingResultError, drop_seed_values
from captioner.report.groups import ResultSelector, SeedGroup, SeedGroups, deduplicate
from captioner.report.sections import Report, Section
from captioner.report.summary import Paragraph, join_with_and
from captioner.report.table import format_cell_value
from captioner.study import claims, controls, exact_search, objectives
from captioner.study.experiments import (
    ALPHA,
    CONTROL_SEARCHES,
    EXACT,
    EXACT_NONEMPTY,
    N_BEST,
    REQUIRED_STAGES,
    Experiment,
)

TITLE = "Beam width and the training objective"
_EXPECTED_WIDTHS = (1, 2, 3, 5, 10, 20, 50)


def is_study(group: SeedGroup) -> bool:
    return group.runs[0].study is not None and _has_required_stages(group)


def _has_required_stages(group: SeedGroup) -> bool:
    return set(REQUIRED_STAGES) <= set(group.stages)


def build_run_report(groups: SeedGroups) -> Report:
    groups = _sort_groups(groups)
    experiments = [N_BEST, EXACT, EXACT_NONEMPTY, *CONTROL_SEARCHES.values()]
    experiments += filter(None, map(controls.get_temperature_control, groups))
    reported_searches = {
        (experiment.search, width) for experiment in experiments for width in experiment.widths
    }
    contents = [
        *sections.build_sections_by_split(groups, _make_sections),
        *sections.build_additional_sweep_sections(groups, reported_searches),
        sections.build_error_section(groups),
        sections.build_training_section(groups),
        Section("Not run", [], paragraphs=_describe_missing_experiments(groups)),
    ]
    main_result, advice = _describe_main_result(groups[0]), summary.build_summary(groups)
    opening = [*advice, *main_result] if groups[0].validation else [*main_result, *advice]
    return Report(TITLE, groups, opening, contents)


def _sort_groups(groups: SeedGroups) -> list[SeedGroup]:
    """Sorts study runs first. Data sets, and groups within each, follow by priority: most seeds,
    then having the controls."""

    def get_priority(group: SeedGroup) -> tuple[int, bool]:
        return -len(group.runs), not group.runs[0].study

    def get_sort_key(group: SeedGroup) -> tuple:
        dataset_priority = min(get_priority(other) for other in groups if other.data == group.data)
        model_key = group.model != "transformer", group.model
        return not is_study(group), dataset_priority, group.data, get_priority(group), model_key

    return sorted(groups, key=get_sort_key)


def _describe_main_result(group: SeedGroup) -> list[Paragraph]:
    gain_texts = []
    for stage in group.stages:
        try:
            gain = drop_seed_values(group.compute_width_gain(ResultSelector(stage, 1, ALPHA), 5))
        except MissingResultError:
            return []
        gain_text = format_cell_value(Estimate.from_samples(gain))
        gain_texts.append(f"{gain_text} after {group.format_stage_title(stage)}")
    sentence = (
        f"For {group.label}, the CIDEr gain from width 1 to 5 is {join_with_and(gain_texts)}."
    )
    return [Paragraph(sentence, lead="Do larger beams help only after sequence-level training?")]


def _make_sections(groups: SeedGroups) -> list[Section]:
    primary = groups[0]
    control_seed = controls.select_control_seed(primary)
    study_groups = list(filter(_has_required_stages, groups))
    primary_metric_groups, *other_metric_groups = map(_split_by_metrics, groups)
    metric_groups = list(itertools.chain(primary_metric_groups, *other_metric_groups))
    return [
        Section(
            "Width by objective",
            [
                score_tables.build_width_table(groups),
                objectives.make_width_gain_table(study_groups),
                objectives.make_selected_search_table(study_groups),
            ],
            [charts.build_width_chart(primary), charts.build_model_gains_chart(groups)],
        ),
        Section(
            "N-best lists and controls",
            [
                objectives.make_n_best_table(_select_seeds_with_experiment(groups, N_BEST)),
                controls.make_controls_table(control_seed),
            ],
            [controls.make_scst_progress_chart(control_seed)],
        ),
        Section(
            "Log-probability against CIDEr",
            [
                exact_search.make_log_prob_table(groups),
                exact_search.make_exact_search_table(_select_seeds_with_experiment(groups, EXACT)),
                exact_search.make_empty_caption_table(study_groups),
            ],
            [_make_log_prob_chart(primary)],
        ),
        Section(
            "Length and quality",
            [controls.make_length_rule_table(control_seed)],
            [charts.build_length_chart(primary)],
        ),
        Section(
            "Diversity and repetition",
            [score_tables.build_diversity_table(groups)],
            [charts.build_diversity_chart(primary)],
        ),
        Section("Strategies", [controls.make_strategy_table(control_seed)]),
        Section("Claims", claims.make_claim_tables(study_groups) if study_groups else []),
        Section(
            "All metrics",
            [
                score_tables.build_scores_table(metric_groups),
                score_tables.build_differences_table(metric_groups),
                objectives.make_metrics_by_width_table(metric_groups),
            ],
            [charts.build_extra_metrics_chart(primary_metric_groups)],
        ),
    ]


def _make_log_prob_chart(group: SeedGroup) -> Chart:
    titles = {"mean_log_prob": "mean log-probability", "cider": "CIDEr"}
    panels = charts.build_score_panels(group, titles, 0) if 0 in group.alphas else []
    return Chart("own_score", "The search objective and the evaluation metric, by width.", panels)


def _find_seed_subgroups(
    group: SeedGroup, get_items: Callable[[SeedGroup], Iterable]
) -> list[SeedGroup]:
    """Returns a subgroup, labelled by its seeds, for each set of items that some seeds have and
    that is a strict superset of the items of `group`."""
    common_items = frozenset(get_items(group))
    items_by_run = {
        seed_group.runs[0]: frozenset(get_items(seed_group)) for seed_group in group.split_by_seed()
    }

    def make_subgroup(items: frozenset) -> SeedGroup:
        runs = tuple(run for run in group.runs if items_by_run[run] >= items)
        noun = "seeds" if len(runs) > 1 else "seed"
        seeds = join_with_and([run.settings["seed"] for run in runs])
        return dataclasses.replace(group, model=f"{group.model}, {noun} {seeds}", runs=runs)

    item_sets = deduplicate(items_by_run.values())
    return [make_subgroup(items) for items in item_sets if items > common_items]


def _split_by_metrics(group: SeedGroup) -> list[SeedGroup]:
    """Returns `group`, followed by any subgroups of seeds that have additional metrics."""

    def get_metrics(subgroup: SeedGroup) -> list[tuple[str, str]]:
        return [measure.comparison_key for measure in subgroup.measures]

    return [group, *_find_seed_subgroups(group, get_metrics)]


def _select_seeds_with_experiment(groups: SeedGroups, experiment: Experiment) -> list[SeedGroup]:
    """Returns each group or, if only some of its seeds ran `experiment`, those seeds."""

    def get_stages(group: SeedGroup) -> list[str]:
        return [
            stage for stage in group.stages if experiment.make_selector(stage) in group.selectors
        ]

    return [
        subgroup
        for group in groups
        for subgroup in _find_seed_subgroups(group, get_stages) or [group]
    ]


def _describe_missing_experiments(groups: SeedGroups) -> list[Paragraph]:
    """Returns a paragraph for missing controls, and one for each sweep that some groups lack."""
    control_seed, paragraphs = controls.select_control_seed(groups[0]), []
    was_run = {
        experiment.title: experiment.make_selector("xe") in control_seed.selectors
        for experiment in CONTROL_SEARCHES.values()
    } | {
        "retrained XE": bool(controls.get_retrained_digests(control_seed)),
        "XE at SCST's entropy": bool(controls.get_temperature_control(control_seed)),
        "intermediate SCST checkpoints": bool(controls.find_scst_checkpoints(control_seed)),
        "the error analysis": bool(control_seed.runs[0].errors),
    }
    if missing_titles := [title for title in was_run if not was_run[title]]:
        body = f"{'; '.join(missing_titles)}. A study without --nocontrols or --noexact adds them."
        paragraphs.append(Paragraph(body, lead=f"Not run for {control_seed.label}:"))

    expected_selectors = {
        EXACT.title: {EXACT.make_selector("xe")},
        N_BEST.title: {N_BEST.make_selector("xe")},
        "some of the default widths and alphas": {
            ResultSelector("xe", width, alpha) for width in _EXPECTED_WIDTHS for alpha in (0, ALPHA)
        },
    }
    for title, selectors in expected_selectors.items():
        if labels := [group.label for group in groups if not selectors <= set(group.selectors)]:
            body = f"{title}, so some rows are omitted or have fewer seeds."
            paragraphs.append(Paragraph(body, lead=f"Not run for {'; '.join(labels)}:"))
    return paragraphs
