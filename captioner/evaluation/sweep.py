"""Decodes and scores one split for every combination of checkpoint, beam width and alpha."""

import dataclasses
import math
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from captioner.config.search import DEFAULT_OPTIONS, Options, Sweep
from captioner.data.dataset import Split
from captioner.evaluation import cell_scores
from captioner.evaluation.decoder import Decoder
from captioner.evaluation.display import plot_sweep
from captioner.evaluation.evaluated_models import (
    ModelsByName,
    acquire_results_directory,
    backfill_training_digests,
    exclude_training_images,
    find_first_identical_models,
    get_model_columns,
)
from captioner.evaluation.multi_width import predict_widths
from captioner.evaluation.predict import predict
from captioner.io.console import log_info, track_progress
from captioner.io.files import write_csv
from captioner.metrics import Corpus
from captioner.metrics.scorer import DEFAULT_METRICS, Scorer
from captioner.models.interface import LazyFeatures
from captioner.runtime import sharding
from captioner.storage import cells
from captioner.storage.cells import CaptionSets, Row, SweepCell
from captioner.storage.training_digest import TrainingDataDigest

_OUTPUT_NAMES = ("sweep.csv", "sweep.png", "cells")
_FIXED_GRID_FIELDS = ("split", "beam_sizes", "alphas", "exact", "count")
"""The fields that must match to resume in an output directory. `metrics` may change."""

_CellResult = tuple[SweepCell, CaptionSets]


def run_sweep(
    models: ModelsByName,
    split: Split,
    grid: Sweep,
    output_directory: Path | None = None,
    options: Options = DEFAULT_OPTIONS,
    replace: bool = False,
) -> list[Row]:
    """Writes `sweep.csv`, `sweep.png` and each cell's files, and returns the CSV rows.

    Valid stored cells are reused, and rescored from their captions if a metric is new or has
    changed. Identical models are decoded once. An `output_directory` that holds cells of other
    weights is an error, unless `replace` is set.
    """
    options.check(grid.beam_sizes, grid.exact)
    widths, alphas = _list_widths(grid, options), sorted(set(map(float, grid.alphas)))
    models = backfill_training_digests(models)
    decoders = [Decoder.of(*members, options=options) for members in models.values()]
    held_out_split = exclude_training_images(models, split, grid.split)
    corpus = Corpus(held_out_split.ids, held_out_split.references, held_out_split.paths)
    scorer = Scorer(corpus, [*DEFAULT_METRICS, *grid.metrics], grid.plugin_settings)
    settings = {name: getattr(grid, name) for name in _FIXED_GRID_FIELDS}
    model_columns = [get_model_columns(name, members) for name, members in models.items()]
    first_identical_indices = find_first_identical_models(models)

    with acquire_results_directory(
        output_directory, _OUTPUT_NAMES, models, split, settings, options, replace
    ) as directory:
        stages = [columns["stage"] for columns in model_columns]
        store = _CellStore(directory, scorer, stages, first_identical_indices)
        rows = []
        for index, (name, members) in enumerate(models.items()):
            stored = {w: [store.load(index, w, alpha) for alpha in alphas] for w in widths}
            missing_widths = [width for width in widths if not all(stored[width])]
            decoded = _decode_widths(
                decoders[index], held_out_split, corpus, missing_widths, alphas, grid.count
            )
            for width in track_progress(widths, f"Sweeping {name}", "width"):
                results = next(decoded) if width in missing_widths else filter(None, stored[width])
                strategy = "exact" if width == math.inf else options.strategy
                search_columns = {"split": grid.split, "strategy": strategy, "beam_size": width}
                with sharding.acquire_write_access() as may_write:
                    for alpha, result in zip(alphas, results, strict=True):
                        path = store.format_path(index, width, alpha)
                        scores = store.score_and_save(path, result, members[0].history, may_write)
                        columns = model_columns[index] | search_columns | {"alpha": alpha}
                        rows.append(columns | scores | {"cell": path})
        if sharding.is_primary_host():
            write_csv(directory / "sweep.csv", rows)
            plot_sweep(rows, directory / "sweep.png")
    log_info(f"Wrote {directory / 'sweep.csv'} and {directory / 'sweep.png'}.")
    _log_unfinished_captions(rows)
    return rows


def _list_widths(grid: Sweep, options: Options) -> list[float]:
    """Returns the widths in ascending order. `inf` stands for exact search."""
    widths: list[float] = [] if options.strategy == "exact" else [*sorted(set(grid.beam_sizes))]
    if grid.exact or not widths:
        widths.append(math.inf)
    return widths


def _log_unfinished_captions(rows: Sequence[Row]) -> None:
    """Logs the row with the most captions that did not reach EOS, if there are any."""
    row = max(rows, key=lambda row: row["unfinished"])
    if row["unfinished"]:
        log_info(
            f"{row['unfinished']:,} of {row['images']:,} captions of {row['checkpoint']} did not "
            f"reach EOS at beam size {row['beam_size']} and alpha {row['alpha']:g}, and were "
            "scored as truncated. The column `unfinished` has every row's count."
        )


@dataclasses.dataclass(frozen=True)
class _CellStore:
    """The cells in a sweep's output directory."""

    directory: Path
    scorer: Scorer
    stages: list[str]
    """Each model's stage name."""
    first_identical_indices: list[int]
    """For each model, the index of the first one with the same weights and config."""

    def format_path(self, model_index: int, width: float, alpha: float) -> str:
        """Returns a cell's path, relative to `directory`."""
        return f"cells/{model_index + 1}-{self.stages[model_index]}-beam{width}-alpha{alpha}"

    def load(self, model_index: int, width: float, alpha: float) -> _CellResult | None:
        """Returns the model's stored cell, or else that of an identical model."""
        path = self.format_path(model_index, width, alpha)
        fallback_path = self.format_path(self.first_identical_indices[model_index], width, alpha)
        return self._load_if_valid(path) or self._load_if_valid(fallback_path)

    def score_and_save(
        self,
        path: str,
        result: _CellResult,
        training_data: TrainingDataDigest | None,
        may_write: bool,
    ) -> Row:
        """Returns the cell's corpus scores. A cell that is stale or not yet stored is written."""
        cell, caption_sets = result
        if is_stale := not cell_scores.has_current_scores(cell, self.scorer):
            cell = cell_scores.score_cell(cell, caption_sets, self.scorer, training_data)
        if may_write and (is_stale or not self._load_if_valid(path)):
            cells.write_cell(self.directory / path, cell, caption_sets)
        return cell.corpus

    def _load_if_valid(self, path: str) -> _CellResult | None:
        return cells.load_cell_if_valid(self.directory / path, list(self.scorer.corpus.ids))


def _decode_widths(
    decoder: Decoder,
    split: Split,
    corpus: Corpus,
    widths: list[float],
    alphas: list[float],
    caption_count: int,
) -> Iterator[list[_CellResult]]:
    """Yields, for each of `widths`, the unscored cell of each alpha.

    Unpruned beams that return one caption share a single search, whose time is attributed to them
    in proportion to their widths.
    """
    features, options = decoder.load_features(split.paths), decoder.options
    can_share = (
        options.strategy == "beam" and options == options.without_pruning() and caption_count <= 1
    )
    shared_widths = [int(width) for width in widths if can_share and width < math.inf]
    start_time = time.perf_counter()
    shared_results = predict_widths(decoder, features, shared_widths, alphas)
    total_seconds = time.perf_counter() - start_time
    for width, results in zip(shared_widths, shared_results, strict=True):
        seconds = total_seconds * width / sum(shared_widths)
        yield [
            (
                cell_scores.summarize_search(hypotheses, hypotheses, seconds),
                decoder.decode_texts(hypotheses),
            )
            for hypotheses in results
        ]
    for width in widths[len(shared_widths) :]:
        yield _decode_single_width(decoder, features, corpus, width, alphas, caption_count)


def _decode_single_width(
    decoder: Decoder,
    features: LazyFeatures,
    corpus: Corpus,
    width: float,
    alphas: list[float],
    caption_count: int,
) -> list[_CellResult]:
    """Returns the unscored cell of each alpha. A pruned search is repeated without pruning, to
    count the candidates that it saved."""
    unpruned_decoder = dataclasses.replace(decoder, options=decoder.options.without_pruning())
    if width == math.inf:
        decoder = unpruned_decoder = unpruned_decoder.with_options(strategy="exact")
        width = 1
    width = int(width)
    default_count = width if decoder.options.strategy in ("sample", "diverse") else 1
    caption_count = min(width, caption_count or default_count)

    start_time = time.perf_counter()
    results = predict(decoder, features, width, alphas, caption_count, corpus=corpus)
    seconds = time.perf_counter() - start_time
    unpruned_results = results
    if unpruned_decoder.options != decoder.options:
        unpruned_results = predict(
            unpruned_decoder, features, width, alphas, caption_count, corpus=corpus
        )
    return [
        (
            cell_scores.summarize_search(hypotheses, unpruned, seconds),
            decoder.decode_texts(hypotheses),
        )
        for hypotheses, unpruned in zip(results, unpruned_results, strict=True)
    ]
