"""Assembles a report's sections. The first group is the subject of the summary and the gallery."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from captioner.report import cells, charts, run_tables, score_tables, summary
from captioner.report.drawing import Chart
from captioner.report.estimates import Estimate
from captioner.report.groups import SeedGroup, SeedGroups, deduplicate
from captioner.report.recommendation import move_best_first, select_stage
from captioner.report.summary import Paragraph
from captioner.report.table import ScoreEstimate, Table, TableRow
from captioner.storage.cells import Row
from captioner.storage.results import ImageSet, SearchOverrides


class Section(NamedTuple):
    title: str
    tables: Sequence[Table]
    charts: Sequence[Chart] = ()
    paragraphs: Sequence[Paragraph] = ()


class Report(NamedTuple):
    title: str
    groups: SeedGroups
    summary: Sequence[Paragraph]
    sections: Sequence[Section]


def build_run_report(groups: SeedGroups) -> Report:
    """Returns the report of runs that are not part of a study."""
    groups = move_best_first(groups)
    subject = groups[0].label if len(groups) == 1 else f"{len(groups)} models compared"
    sections = [
        *build_sections_by_split(groups, _build_score_sections),
        *build_additional_sweep_sections(groups),
        build_error_section(groups),
        build_training_section(groups),
    ]
    return Report(f"Captioning report: {subject}", groups, summary.build_summary(groups), sections)


def build_sections_by_split(
    groups: SeedGroups, build_sections: Callable[[SeedGroups], list[Section]]
) -> list[Section]:
    """Builds separate sections for the groups of each split, starting with the test split."""
    first_split, *other_splits = sorted({group.split for group in groups})
    sections = build_sections([group for group in groups if group.split == first_split])
    for split in other_splits:
        for section in build_sections([group for group in groups if group.split == split]):
            tables = [
                dataclasses.replace(table, name=f"{table.name}_{split}") for table in section.tables
            ]
            figures = [chart._replace(name=f"{chart.name}_{split}") for chart in section.charts]
            sections.append(Section(f"{section.title}, on {split}", tables, figures))
    return sections


def build_additional_sweep_sections(
    groups: SeedGroups, excluded: Collection[tuple[SearchOverrides, float]] = ()
) -> list[Section]:
    """Returns the section of additional sweeps, with a table for each image set. `excluded` lists
    the searches and widths that other sections show."""
    tables: dict[ImageSet, Table] = {}
    for seed in (seed for group in groups for seed in group.split_by_seed()):
        main_image_sets = (seed.images, (seed.validation or seed).images)
        for images in deduplicate(key.images for key in seed.runs[0].table):
            swept = seed.with_images(images)
            source = "another data set" if images.digest else seed.data
            for selector in swept.selectors:
                is_shown = (
                    selector in seed.grid or (selector.search, selector.beam_size) in excluded
                )
                if is_shown and images in main_image_sets:
                    continue
                caption = (
                    f"Additional sweeps, on {swept.image_count:,} {swept.split} images of {source}."
                )
                table = tables.setdefault(images, Table(f"sweeps{len(tables) + 1}", caption))
                with table.add_row(seed) as row:
                    row |= cells.build_search_cells(seed, selector)
                    row["Search"] = cells.format_search_flags(selector.search)
                    row |= _build_seed_cell(seed, groups)
                    row |= cells.build_score_cells(table, swept, selector, swept.measures)
    return [Section("Other searches", list(tables.values()))]


def build_error_section(groups: SeedGroups) -> Section:
    """Returns the section of stored error analyses, or the command that adds one."""
    caption = (
        "Of the {} images: the correct captions, which equal a reference or reach the CIDEr "
        "threshold; the errors that the reference test attributes to the search and to the model; "
        "the percentage of all images where exact search finds a higher-scoring caption; and the "
        "CIDEr gained by using those captions."
    )
    tables: dict[str, Table] = {}
    for seed in (seed for group in groups for seed in group.split_by_seed()):
        summaries = seed.runs[0].errors
        for errors in (row for stage in seed.stages for row in summaries if row["stage"] == stage):
            split = errors["split"]
            name = "errors" if split == groups[0].split else f"errors_{split}"
            with tables.setdefault(split, Table(name, caption.format(split))).add_row(seed) as row:
                row |= _build_seed_cell(seed, groups) | _build_error_cells(seed, errors)
    if tables:
        return Section("Error analysis", list(tables.values()))
    best = select_stage(groups[0])
    flags = f"--beam_size={best.beam_size} --alpha={best.alpha:g}"
    suggestion = Paragraph(
        "Not run: the error analysis with exact search, which measures whether a better search "
        "would raise CIDEr.",
        summary.format_command("errors", groups[0], groups[0].stages, flags, "errors"),
    )
    return Section("Error analysis", [], paragraphs=[suggestion])


def build_training_section(groups: SeedGroups) -> Section:
    """Returns the section of learning curves, validation scores and settings."""
    tables = [
        run_tables.build_validation_table(groups),
        run_tables.build_settings_table(groups),
        run_tables.build_runs_table(groups),
    ]
    return Section("Training", tables, [charts.build_learning_curves(groups)])


def _build_score_sections(groups: SeedGroups) -> list[Section]:
    first = groups[0]
    alpha = select_stage(first).alpha
    return [
        Section(
            "Scores",
            [score_tables.build_scores_table(groups), score_tables.build_differences_table(groups)],
        ),
        Section(
            "Beam width",
            [
                score_tables.build_width_table(groups),
                score_tables.build_gains_table(groups),
                score_tables.build_extra_metrics_table(groups),
            ],
            [
                charts.build_width_chart(first, alpha),
                charts.build_model_gains_chart(groups, alpha),
                charts.build_extra_metrics_chart(groups, alpha),
            ],
        ),
        Section(
            "Length and diversity",
            [score_tables.build_diversity_table(groups)],
            [charts.build_length_chart(first), charts.build_diversity_chart(first, alpha)],
        ),
    ]


def _build_seed_cell(seed: SeedGroup, groups: SeedGroups) -> TableRow:
    """Identifies a single run's row, if any group has several."""
    has_seeds = any(len(group.runs) > 1 for group in groups)
    return {"Seed": str(seed.runs[0].settings["seed"])} if has_seeds else {}


def _build_error_cells(group: SeedGroup, summary: Row) -> TableRow:
    row: TableRow = {
        "Stage": group.format_stage_title(summary["stage"]),
        "Alpha": f"{summary['alpha']:g}",
    }
    if summary.get("options"):
        row["Search"] = cells.format_search_flags(summary["options"])
    row |= {
        "Width": summary["beam_size"],
        "Correct": summary["correct"],
        "Search errors": summary["search"]["count"],
        "Model errors": summary["model"]["count"],
    }
    if rate := summary.get("true_search_errors"):
        row["% true search errors"] = ScoreEstimate(rate["value"], rate["low"], rate["high"])
        row["CIDEr gain if fixed"] = Estimate(**summary["cider_change"])
    return row
