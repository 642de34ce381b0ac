"""Applies `select_best` to seed groups. Only validation scores select; test scores never do."""

import math
from collections.abc import Collection

from captioner.evaluation.selection import Selection, measure_distance_from_default, select_best
from captioner.report.groups import ResultSelector, SeedGroup, SeedGroups
from captioner.report.measures import CIDER, ScoreColumn


def get_selection_measure(group: SeedGroup) -> ScoreColumn:
    """Returns the score that selects among the group's stages and searches."""
    column = (group.runs[0].best or {}).get("select_by", "")
    validation = group.validation or group
    for measure in validation.measures:
        if measure.column == column:
            return measure
    # Sweeps have columns that reports do not list, such as BLEU-2.
    return (
        CIDER
        if validation.compute_seed_mean(column, validation.grid[0]) is None
        else ScoreColumn(column)
    )


def get_default_search(group: SeedGroup, stage: str, min_beam_size: int = 1) -> ResultSelector:
    """Returns the swept search that is nearest to the default width and alpha."""
    return min(
        _list_candidates(group, [stage], min_beam_size),
        key=lambda selector: measure_distance_from_default(selector.beam_size, selector.alpha),
    )


def select_searches(group: SeedGroup, min_beam_size: int = 1) -> dict[str, ResultSelector]:
    """Returns each stage's search. Without a validation sweep, that is the default search."""
    if not group.validation:
        return {stage: get_default_search(group, stage, min_beam_size) for stage in group.stages}
    selection = _select_result(group, group.stages, min_beam_size)
    return {stage: ResultSelector.from_key(key) for stage, key in selection.by_stage.items()}


def select_stage(group: SeedGroup, stages: Collection[str] = ()) -> ResultSelector:
    """Returns the best of `stages`, by default of all, with its search. Without a validation sweep,
    it returns the last stage with the default search."""
    if not group.validation:
        return get_default_search(group, group.stages[-1])
    return ResultSelector.from_key(_select_result(group, stages or group.stages).best)


def list_comparable_groups(group: SeedGroup, groups: SeedGroups) -> list[SeedGroup]:
    """Returns the groups that were validated on the same images, by the same score, as `group`."""
    if not group.validation:
        return []
    return [
        other
        for other in groups
        if other.validation
        and other.validation.corpus == group.validation.corpus
        and get_selection_measure(other).comparison_key
        == get_selection_measure(group).comparison_key
    ]


def move_best_first(groups: SeedGroups) -> list[SeedGroup]:
    """Moves to the front the best group that is comparable with the first validated group."""
    first = next((group for group in groups if group.validation), groups[0])
    measure = get_selection_measure(first)

    def get_selection_score(group: SeedGroup) -> float:
        assert group.validation
        return measure.sign * (
            group.validation.compute_seed_mean(measure.column, select_stage(group)) or 0
        )

    best = max(list_comparable_groups(first, groups), key=get_selection_score, default=first)
    return sorted(groups, key=lambda group: group is not best)


def _list_candidates(
    group: SeedGroup, stages: Collection[str], min_beam_size: int
) -> list[ResultSelector]:
    return [
        selector
        for selector in group.grid
        if selector.stage in stages and min_beam_size <= selector.beam_size < math.inf
    ]


def _select_result(group: SeedGroup, stages: Collection[str], min_beam_size: int = 1) -> Selection:
    validation, measure = group.validation, get_selection_measure(group)
    assert validation
    candidates = [
        validation.get_results(selector)
        for selector in _list_candidates(validation, stages, min_beam_size)
        if validation.compute_seed_mean(measure.column, selector) is not None
    ]
    return select_best(candidates, measure.column, measure.sign)
