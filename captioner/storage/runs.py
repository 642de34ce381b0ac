"""Loads the results of runs, from workdirs or from the copies that a study publishes."""

import contextlib
import csv
import math
import zipfile
from collections.abc import Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from captioner.errors import InputError
from captioner.io.console import log_info
from captioner.io.files import read_json, require_local_path
from captioner.storage import cells, migrations, workdir
from captioner.storage.cells import Row
from captioner.storage.manifest import Manifest, has_manifest, read_manifest
from captioner.storage.results import (
    FINAL_SWEEP_NAME,
    ImageSet,
    Result,
    ResultKey,
    Run,
    get_search_overrides,
    index_by_stage,
)

STUDY_FILE_NAME = "study.json"
_TEXT_COLUMNS = (
    "checkpoint",
    "stage",
    "step",
    "split",
    "strategy",
    "signature",
    "cell",
    "weights_digest",
)
_GENERIC_FILE_STEMS = ("dataset", "captions", "annotations", "metadata", "karpathy")


def find_runs(directory: str | Path) -> list[Run]:
    """Returns the run in `directory`, or all runs below it."""
    directory = require_local_path(directory)
    if not directory.is_dir():
        raise InputError(f"Directory not found: {directory}.")
    if runs := list(_iterate_runs(directory)):
        return runs
    raise InputError(
        f"{directory} contains no finished run: no {FINAL_SWEEP_NAME}/sweep.csv from "
        "`captioner train`."
    )


def read_study_record(directory: Path) -> Row | None:
    """Returns the study's record of its controls, or None if the run is not part of a study."""
    if (directory / STUDY_FILE_NAME).exists():
        return read_json(directory / STUDY_FILE_NAME)["controls"]
    return migrations.read_v1_study(directory, read_manifest(directory).settings)


def read_sweep(
    directory: Path, name: str = "", run_manifest: Manifest | None = None
) -> list[Result]:
    """Returns a sweep's results. `run_manifest` is that of the workdir that contains it."""
    manifest = read_manifest(directory)
    results = []
    for key, row in _assign_keys(
        _read_rows(directory / "sweep.csv"), manifest, run_manifest or manifest
    ):
        cell_directory = directory / row["cell"]
        cell = cells.read_cell(cell_directory)
        result = Result(
            key=key,
            scores=row | cell.corpus,
            per_image=cell.get_per_image_arrays(*cell.per_image.keys() - {"image_id"}),
            metrics=cell.metrics,
            sweep=name,
            cell=cell_directory,
        )
        results.append(result)
    return results


def _iterate_runs(directory: Path) -> Iterator[Run]:
    with _translate_parse_errors(directory):
        if (directory / FINAL_SWEEP_NAME / "sweep.csv").exists() and has_manifest(directory):
            yield _load_workdir(directory)
        elif (directory / f"{FINAL_SWEEP_NAME}.npz").exists():
            yield _load_published_run(directory)
        else:
            for subdirectory in _list_subdirectories(directory):
                yield from _iterate_runs(subdirectory)


def _load_workdir(directory: Path) -> Run:
    manifest = read_manifest(directory)
    results = read_sweep(directory / FINAL_SWEEP_NAME, FINAL_SWEEP_NAME, manifest)
    best_weights = {stage: result.key.weights for stage, result in index_by_stage(results).items()}
    error_summaries = []
    # Training's validation sweep takes precedence over later sweeps of the same searches.
    outputs = sorted(_find_outputs(directory), key=lambda path: path != directory / "validation")
    for output in outputs:
        try:
            with _translate_parse_errors(output):
                if (output / "sweep.csv").exists() and output != directory / FINAL_SWEEP_NAME:
                    results += read_sweep(
                        output, output.relative_to(directory).as_posix(), manifest
                    )
                elif (output / "summary.json").exists():
                    error_summaries += _read_error_summaries(output, best_weights, manifest)
        except InputError as error:
            log_info(f"Skipping {output}. {error}")
    best_path = directory / "best.json"
    return Run(
        directory=directory,
        data=_get_dataset_name(manifest.sources.get("data.annotations", "scenes")),
        settings=manifest.settings,
        sources=manifest.sources,
        results=results,
        curves=workdir.read_log(directory),
        errors=error_summaries,
        best=read_json(best_path) if best_path.exists() else None,
        study=read_study_record(directory),
    )


def _read_error_summaries(
    directory: Path, best_weights: Mapping[str, str], run_manifest: Manifest
) -> list[Row]:
    """Returns the summaries that are of a stage's best weights, on one of the run's splits."""
    summaries = read_json(directory / "summary.json")["summaries"]
    return [
        {"split": key.images.split, "options": key.search} | summary
        for key, summary in _assign_keys(summaries, read_manifest(directory), run_manifest)
        if best_weights.get(key.stage) == key.weights and not key.images.digest
    ]


def _load_published_run(directory: Path) -> Run:
    manifest, results = read_manifest(directory), []
    if not (published := manifest.published):
        raise InputError(f"{directory} has no manifest of a published run.")
    for name in sorted(published.sweeps, key=lambda name: name != FINAL_SWEEP_NAME):
        with np.load(directory / f"{name}.npz", allow_pickle=False) as file:
            arrays = {column: file[column].astype(float) for column in file}
        sweep_manifest = manifest.get_published_sweep(name)
        keyed_rows = _assign_keys(_read_rows(directory / f"{name}.csv"), sweep_manifest, manifest)
        results += [
            Result(
                key=key,
                scores=row,
                per_image={column: array[index] for column, array in arrays.items()},
                metrics=published.metrics[name],
                sweep=name,
            )
            for index, (key, row) in enumerate(keyed_rows)
        ]
    return Run(
        directory=directory,
        data=published.data,
        settings=manifest.settings,
        results=results,
        curves=published.curves,
        errors=published.errors,
        best=published.best,
        study=published.study,
    )


def _assign_keys(
    rows: Sequence[Row], manifest: Manifest, run_manifest: Manifest
) -> Iterator[tuple[ResultKey, Row]]:
    """`manifest` describes the output that has these `rows`, and `run_manifest` its run."""
    split, digest = manifest.settings["split"], manifest.get_split_digest()
    is_comparable = migrations.have_comparable_digests(
        manifest.format_version, run_manifest.format_version
    )
    is_run_split = not is_comparable or run_manifest.get_split_digest(split) in ("", digest)
    for row in migrations.backfill_weights_digests(rows, manifest.weight_digests):
        beam_size, alpha = row["beam_size"], float(row["alpha"])
        images = ImageSet.from_signature(
            split, row.get("signature"), "" if is_run_split else digest
        )
        strategy = {"strategy": "exact"} if beam_size == math.inf else {}
        search = get_search_overrides(manifest.settings | strategy)
        yield ResultKey(row["stage"], row["weights_digest"], images, search, beam_size, alpha), row


def _read_rows(path: Path) -> list[Row]:
    def parse_value(column: str, text: str) -> Any:
        if column in _TEXT_COLUMNS or not text:
            return text or None
        return int(text) if text.isdecimal() else float(text)

    with path.open(encoding="utf-8-sig", newline="") as file:
        return [
            {column: parse_value(column, text) for column, text in row.items()}
            for row in csv.DictReader(file)
        ]


def _find_outputs(directory: Path) -> Iterator[Path]:
    """Yields the directories that have a manifest. One may be a nested run, so none is entered."""
    for subdirectory in _list_subdirectories(directory):
        if has_manifest(subdirectory):
            yield subdirectory
        else:
            yield from _find_outputs(subdirectory)


def _list_subdirectories(directory: Path) -> list[Path]:
    return [path for path in sorted(directory.iterdir()) if path.is_dir() and not path.is_symlink()]


@contextlib.contextmanager
def _translate_parse_errors(directory: Path) -> Generator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, EOFError, csv.Error, zipfile.BadZipFile) as error:
        raise InputError(f"The results in {directory} are corrupt: {error!r}.") from error


def _get_dataset_name(annotations: str) -> str:
    path = Path(annotations)
    if path.stem.lower() in _GENERIC_FILE_STEMS:
        return path.parent.name
    return path.stem.removesuffix(".token")
