"""A paper's main table: a row for each system, a column for each score, and significance marks."""

import statistics
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from captioner.config import Scoring
from captioner.errors import InputError, format_item_list
from captioner.evaluation.result_files import ReferenceSource, read_result_captions
from captioner.io.files import write_csv, write_text
from captioner.metrics import api, bootstrap
from captioner.metrics.scorer import Scorer
from captioner.report.cells import build_search_cells
from captioner.report.estimates import MissingResultError, drop_seed_values, pool_samples
from captioner.report.formats import build_csv_rows
from captioner.report.groups import (
    SeedGroup,
    deduplicate,
    get_short_label,
    get_unique_suffix,
    group_runs_by_settings,
)
from captioner.report.measures import COCO_METRIC_TITLES, ScoreColumn, list_score_columns
from captioner.report.recommendation import select_searches
from captioner.report.rendering import render_template
from captioner.report.table import ComparedScore, Table, TableRow
from captioner.storage import cells, workdir
from captioner.storage.results import ImageSet, Result, ResultKey
from captioner.storage.runs import find_runs

OUTPUTS = ("table.md", "table.tex", "table.csv")


class SystemResults(NamedTuple):
    """One row of the table."""

    name: str
    labels: TableRow
    """Its stage, width and alpha, if it is from a run."""
    results: list[Result]
    """One for each seed."""
    images: ImageSet
    notes: Sequence[str] = ()


class Rescorer:
    """Scores results files. Files of the same images share one corpus, so they can be paired."""

    def __init__(self, truth: ReferenceSource, scoring: Scoring):
        self._truth, self._scoring = truth, scoring
        self._scorers: dict[frozenset, Scorer] = {}

    def __call__(self, path: Path, only: Collection = ()) -> Result:
        """Scores all images of the file, or `only` those with these ids."""
        captions: dict = read_result_captions(path)
        if missing_ids := [image_id for image_id in only if image_id not in captions]:
            raise InputError(
                f"{path} has no caption for these images:{format_item_list(missing_ids, 5)}"
            )
        captions = {image_id: captions[image_id] for image_id in only} or captions
        image_ids, metric_names = frozenset(captions), self._scoring.metrics
        if image_ids not in self._scorers:
            try:
                corpus, _ = api.align_captions(
                    *self._truth.read_references_and_images(captions, metric_names), captions
                )
                scorer = Scorer(
                    corpus, [*COCO_METRIC_TITLES, *metric_names], self._scoring.plugin_settings
                )
            except InputError as error:
                raise InputError(f"Cannot score {path}. {error}") from error
            self._scorers[image_ids] = scorer
        scorer = self._scorers[image_ids]
        scores = scorer([captions[image_id] for image_id in scorer.corpus.ids])
        corpus_name = f"corpus {list(self._scorers).index(image_ids)}"
        images = ImageSet.from_signature("", scorer.signature, corpus_name)
        return Result(
            key=ResultKey("", "", images, (), 0, 0),
            scores=scores.corpus | {"images": len(scorer.corpus.ids)},
            per_image=scores.per_image,
            metrics=scorer.metric_metadata,
        )


def load_systems(paths: Sequence[Path], rescorer: Rescorer | None) -> list[SystemResults]:
    """Returns the systems in the order of `paths`. Without `rescorer`, runs keep stored scores."""
    if missing_paths := [path for path in paths if not path.exists()]:
        raise InputError(f"File or directory not found: {missing_paths[0]}.")
    files = deduplicate(
        path for path in paths if path.is_file() or (path / cells.CAPTIONS_FILENAME).exists()
    )
    runs_by_path = {path: find_runs(path) for path in paths if path not in files}
    groups = group_runs_by_settings([run for runs in runs_by_path.values() for run in runs])
    unlisted_groups, systems = list(groups), []
    for path in deduplicate(paths):
        if path in runs_by_path:
            for group in list(unlisted_groups):
                if not set(group.runs).isdisjoint(runs_by_path[path]):
                    unlisted_groups.remove(group)
                    systems += _list_stage_systems(group, get_short_label(group, groups), rescorer)
        elif rescorer:
            name, result = get_unique_suffix(path, files).removesuffix(".json"), rescorer(path)
            systems.append(SystemResults(name, {}, [result], result.key.images))
        else:
            raise InputError(f"{path} is a results file, not a run, so it needs --references.")
    return systems


def build_comparison_table(systems: Sequence[SystemResults], against: int = 1) -> Table:
    """Tests each row against row number `against`. A row on other images is tested against the
    first row on those images."""
    if not 1 <= against <= len(systems):
        raise InputError(f"--against must be a row number from 1 to {len(systems)}, not {against}.")
    caption = "The COCO metrics are multiplied by 100; higher is better. The best score is bold."
    table = Table("table", caption)
    blocks: dict[ImageSet, list[SystemResults]] = defaultdict(list)
    for system in systems:
        blocks[system.images].append(system)
    if len(blocks) > 1:
        table.add_note(
            f"These rows were scored on {len(blocks)} different sets of images or references. "
            "Compare only rows of the same set."
        )
    measures = [ScoreColumn(column) for column in COCO_METRIC_TITLES]
    for system in systems:
        measures += [
            m for m in list_score_columns(system.results[0]) if m.column not in COCO_METRIC_TITLES
        ]
    for set_number, block in enumerate(blocks.values(), 1):
        baseline = systems[against - 1] if systems[against - 1] in block else block[0]
        _add_block(
            table, block, baseline, deduplicate(measures), set_number if len(blocks) > 1 else 0
        )
    for note in deduplicate(note for system in systems for note in system.notes):
        names = deduplicate(system.name for system in systems if note in system.notes)
        table.add_note(f"{note}: {'; '.join(names)}.")
    if not all(row["METEOR"] for row in table.rows):
        table.add_note("METEOR is empty where Java, the captions or --references were unavailable.")
    return table


def write_table(table: Table, output_directory: Path) -> Path:
    """Writes the table in every format, and returns the path of the Markdown file."""
    with workdir.acquire_directory(output_directory, {"table": True}, {}, {}, OUTPUTS):
        write_csv(output_directory / "table.csv", build_csv_rows(table))
        for name in ("table.md", "table.tex"):
            write_text(output_directory / name, render_template(name, table=table))
    return output_directory / "table.md"


def _list_stage_systems(
    group: SeedGroup, name: str, rescorer: Rescorer | None
) -> Iterator[SystemResults]:
    for stage, selector in select_searches(group).items():
        results, images = group.get_results(selector), group.corpus
        if rescorer and all(result.cell for result in results):
            results = [rescorer(result.cell) for result in results if result.cell]
            images = results[0].key.images
        has_other_references = images.references != group.images.references
        conditions = {
            "Width and alpha were selected on validation": bool(group.validation),
            "No validation sweep, so width and alpha are the defaults": not group.validation,
            f"The mean of {len(results)} seeds, tested over images": len(results) > 1,
            f"Scored on the {group.split} split, which is optimistic": group.split != "test",
            "Swept against other references than these": has_other_references,
            f"† {stage.upper()} never beat its initial weights": group.is_stalled(stage),
        }
        notes = [note for note, applies in conditions.items() if applies]
        yield SystemResults(name, build_search_cells(group, selector), results, images, notes)


def _add_block(
    table: Table,
    block: Sequence[SystemResults],
    baseline: SystemResults,
    measures: Sequence[ScoreColumn],
    set_number: int,
) -> None:
    """Adds the systems of one image set. `set_number` is 0 if the table has no other."""
    image_count = block[0].results[0].scores["images"]
    rows: list[TableRow] = [{"System": system.name, **system.labels} for system in block]
    for row in rows if set_number else ():
        row["Images"] = f"set {set_number}: {image_count:,}"
    for measure in measures:
        for row, score in zip(rows, _compare_scores(table, block, baseline, measure), strict=True):
            # Versions of a metric with different code or settings share a column.
            row[table.register_column(measure)] = row.get(measure.title) or score
    table.rows += rows
    note = f"Scored on {image_count:,} images."
    if set_number:
        note = f"Set {set_number} has {image_count:,} images."
    if len(block) > 1:
        baseline_name = f"{baseline.name} {baseline.labels.get('Stage', '')}".strip()
        note += (
            f" Marks are for a two-sided difference from {baseline_name}, by a paired bootstrap "
            "over images: * p < 0.05, ** p < 0.01, with no correction for multiple comparisons."
        )
    table.add_note(note)


def _compare_scores(
    table: Table, block: Sequence[SystemResults], baseline: SystemResults, measure: ScoreColumn
) -> Iterator[ComparedScore | None]:
    """Yields None for a system whose metric had other code or settings than `measure`."""

    def average_score(system: SystemResults) -> float | None:
        if not all(map(measure.is_in, system.results)):
            return None
        return statistics.fmean(result.scores[measure.column] for result in system.results)

    def compute_p_value(system: SystemResults) -> float | None:
        try:
            samples = drop_seed_values(pool_samples(system.results, measure.column))
            baseline_samples = drop_seed_values(pool_samples(baseline.results, measure.column))
        except MissingResultError:
            table.add_note("Scores without stored per-image statistics are not tested.")
            return None
        differences = (samples - baseline_samples)[1:]
        return bootstrap.compute_p_value(
            measure.column, baseline_samples[0], samples[0], differences
        )

    scores = list(map(average_score, block))
    known_scores = [score for score in scores if score is not None]
    best_score = max(known_scores, key=lambda score: measure.sign * score, default=0)
    for system, score in zip(block, scores, strict=True):
        if score is None:
            yield None
            continue
        is_tested = system is not baseline and average_score(baseline) is not None
        is_best = len(block) > 1 and bootstrap.is_negligible(measure.column, best_score, score)
        yield ComparedScore(score, compute_p_value(system) if is_tested else None, is_best)
