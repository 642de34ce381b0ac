"""The tables that describe training: validation scores, settings and data."""

from typing import Any

from captioner.report import cells, training_log
from captioner.report.groups import SeedGroup, SeedGroups, deduplicate, get_comparable_settings
from captioner.report.recommendation import select_searches
from captioner.report.table import Table


def build_validation_table(groups: SeedGroups) -> Table:
    caption = (
        "Validation scores: the step of each stage's best checkpoint, the width and CIDEr of its "
        "validation during training, and its scores at its selected search."
    )
    table = Table("validation", caption)
    for group in groups:
        training_widths = set()
        for stage, selector in select_searches(group).items():
            logged_cider = training_log.get_logged_cider(group, stage)
            if logged_cider is None and not group.validation:
                continue
            training_width = training_log.get_validation_width(group.runs[0], stage)
            training_widths.add(training_width)
            with table.add_row(group) as row:
                row |= {
                    "Stage": group.format_stage_title(stage),
                    "Step": ", ".join(run.stages[stage].scores["step"] for run in group.runs),
                    "Training-time width": training_width,
                    "Training-time CIDEr": logged_cider,
                }
                if validation := group.validation:
                    row |= cells.build_search_cells(group, selector)
                    row |= cells.build_score_cells(table, validation, selector, validation.measures)
        if len(training_widths) > 1:
            table.add_note("Training-time CIDEr is comparable only between stages of equal width.")
    return table


def build_settings_table(groups: SeedGroups) -> Table:
    table = Table("settings", "The settings in which the runs differ, and their weights' digests.")
    settings_by_label = {group.label: _collect_settings(group) for group in groups}
    for name in deduplicate(name for settings in settings_by_label.values() for name in settings):
        values = {
            label: _format_setting(settings.get(name, ""))
            for label, settings in settings_by_label.items()
        }
        # A stage that only some runs have gets one row, for its objective.
        objective_name = f"{name.partition('.')[0]}.objective"
        labels_with_stage = [
            label
            for label, settings in settings_by_label.items()
            if objective_name in settings and name != objective_name
        ]
        if len({values[label] for label in labels_with_stage or values}) > 1:
            table.rows.append({"Setting": name, **values})
    return table


def build_runs_table(groups: SeedGroups) -> Table:
    table = Table("runs", "The runs. Scores are comparable only if their signatures are equal.")
    has_seeds = any(len(group.runs) > 1 for group in groups)
    for group in groups:
        with table.add_row(group) as row:
            if has_seeds:
                row["Seed values"] = ", ".join(str(run.settings["seed"]) for run in group.runs)
            row |= {
                "Encoder": group.runs[0].settings["data.encoder"],
                "Split": group.split,
                "Images": group.image_count,
                "Signature": group.runs[0].results[0].scores.get("signature"),
            }
    table.notes.clear()  # the notes are about scores, and this table has none
    return table


def _collect_settings(group: SeedGroup) -> dict[str, Any]:
    settings = get_comparable_settings(group.runs[0])
    settings["seed"] = [run.settings["seed"] for run in group.runs]
    for stage in group.stages:
        settings[f"{stage} weights"] = [digest[:8] for digest in group.get_digests(stage)]
    return settings


def _format_setting(value: object) -> str:
    return ", ".join(map(str, value)) if isinstance(value, list) else str(value)
