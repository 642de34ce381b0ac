"""Exports a run's settings and scores, without weights, captions or references, for committing."""

import io
import itertools
import urllib.parse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from captioner.errors import InputError
from captioner.io.files import write_bytes, write_csv
from captioner.storage import results
from captioner.storage.cells import Row
from captioner.storage.manifest import (
    MANIFEST_FILE_NAME,
    WEIGHT_DIGESTS_KEY,
    Manifest,
    PublishedRun,
    format_split_digest_key,
    read_manifest,
    write_manifest,
)
from captioner.storage.results import Result, Run

_SWEEP_EXTENSIONS = ("csv", "npz")


def check_no_overlap(results_directory: Path, study_directory: Path) -> None:
    """Raises `InputError` if either directory contains the other."""
    results_path, study_path = results_directory.resolve(), study_directory.resolve()
    if results_path.is_relative_to(study_path) or study_path.is_relative_to(results_path):
        raise InputError(
            f"--results={results_directory} and --workdir={study_directory} overlap, so publishing "
            "could overwrite a run's manifest. Neither directory may contain the other."
        )


def check_overwritable(output_directory: Path, run_directory: Path) -> None:
    """Raises `InputError` if publishing `run_directory` could overwrite anything in
    `output_directory` other than earlier results of the same weights."""
    for path in (output_directory, *output_directory.parents):
        if path.is_file():
            raise InputError(f"{path} is not a directory. Choose another directory for --results.")

    patterns = ("*.csv", "*.npz", MANIFEST_FILE_NAME)
    existing_names = {path.name for pattern in patterns for path in output_directory.glob(pattern)}
    manifest = read_manifest(output_directory)
    sweeps = manifest.published.sweeps if manifest.published else {}
    published_names = {f"{name}.{extension}" for name in sweeps for extension in _SWEEP_EXTENSIONS}
    if sweeps:
        published_names.add(MANIFEST_FILE_NAME)
    if unrelated_names := existing_names - published_names:
        raise InputError(
            f"{output_directory} contains {min(unrelated_names)}, which is not a published result. "
            "Choose another directory for --results."
        )

    published_digests = manifest.get_published_sweep(results.FINAL_SWEEP_NAME).weight_digests
    run_digests = read_manifest(run_directory / results.FINAL_SWEEP_NAME).weight_digests
    if published_digests != run_digests[: len(published_digests)]:  # the run may have more stages
        raise InputError(
            f"{output_directory} contains results of different weights from those in "
            f"{run_directory}. Delete it, or choose another directory for --results."
        )


def publish_run(run: Run, output_directory: Path) -> None:
    check_overwritable(output_directory, run.directory)
    sweeps = {
        urllib.parse.quote(name, safe=""): list(sweep_results)
        for name, sweep_results in itertools.groupby(run.results, lambda result: result.sweep)
    }
    settings = results.strip_metric_paths(run.settings)
    published = PublishedRun(
        data=run.data,
        sweeps={name: _describe_sweep(run, sweeps[name]) for name in sweeps},
        metrics={name: dict(sweeps[name][-1].metrics) for name in sweeps},
        curves=[_drop_column(row, "images_per_second") for row in run.curves],
        errors=[row | {"checkpoint": row["stage"]} for row in run.errors],
        best=run.best,
        study=run.study,
    )
    previous = read_manifest(output_directory).published
    for stale_name in previous.sweeps.keys() - sweeps.keys() if previous else ():
        for extension in _SWEEP_EXTENSIONS:
            (output_directory / Path(f"{stale_name}.{extension}").name).unlink(missing_ok=True)
    # Written first, so that it lists every file that an interrupted call leaves behind.
    write_manifest(output_directory, Manifest(settings=settings, published=published))
    for name, sweep_results in sweeps.items():
        rows = [
            _drop_column(result.scores, "cell") | {"checkpoint": result.key.stage}
            for result in sweep_results
        ]
        write_csv(output_directory / f"{name}.csv", rows)
        write_bytes(output_directory / f"{name}.npz", _serialize_statistics(sweep_results))


def _describe_sweep(run: Run, sweep_results: Sequence[Result]) -> Row:
    """Returns the settings that identify a sweep, without any file path."""
    first_key = sweep_results[0].key
    split, _, split_digest = first_key.images
    # Each model has exactly one result at the grid's first width and alpha.
    model_keys = [
        key
        for key in (result.key for result in sweep_results)
        if (key.beam_size, key.alpha) == (first_key.beam_size, first_key.alpha)
    ]
    return {
        "split": split,
        **results.DEFAULT_SEARCH_OPTIONS,
        **dict(first_key.search),
        format_split_digest_key(): split_digest or run.get_split_digest(split),
        WEIGHT_DIGESTS_KEY: [key.weights.split("+") for key in model_keys],
    }


def _serialize_statistics(sweep_results: Sequence[Result]) -> bytes:
    """Returns an npz with each statistic as `[results, images, ...]`, NaN where one is missing."""
    missing_values = {
        name: np.nan * values
        for result in sweep_results
        for name, values in result.per_image.items()
    }
    arrays: dict[str, Any] = {
        name: np.array(
            [result.per_image.get(name, missing_values[name]) for result in sweep_results],
            np.float32,
        )
        for name in sorted(missing_values)
    }
    np.savez_compressed(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


def _drop_column(row: Row, column: str) -> Row:
    return {name: value for name, value in row.items() if name != column}
