"""Scores and compares result files and sweep cells."""

import contextlib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from captioner import metrics
from captioner.config import Scoring
from captioner.data import readers
from captioner.data.readers import ImageId
from captioner.errors import InputError
from captioner.io.console import log_info
from captioner.metrics import bootstrap, scorer
from captioner.storage import cells

ResultColumns = tuple[str, str]
"""The image and caption columns of a results file. An empty name is detected."""


class ReferenceSource(NamedTuple):
    """The source of the reference captions and of their images."""

    annotations: Path
    images: Path | None = None
    """The image directory. Defaults to the annotations' directory."""
    image_column: str = ""
    caption_column: str = ""
    sidecar_captions: str = "auto"

    def read_references_and_images(
        self, ids: Collection[ImageId], metric_names: Sequence[str] = ()
    ) -> tuple[dict[ImageId, list[str]], dict[ImageId, Path] | None]:
        """Returns the references and, if a metric may need them, the image paths.

        Both are keyed by ids of the same form as `ids`.
        """
        options: dict[str, Any] = {
            "image_column": self.image_column,
            "caption_column": self.caption_column,
            "sidecar_captions": self.sidecar_captions,
        }
        references, paths = readers.read_references(self.annotations, **options), None
        if scorer.may_require_images(metric_names):
            # References need not name image files. A metric that requires them raises an error.
            with contextlib.nullcontext() if self.images else contextlib.suppress(InputError):
                paths = readers.read_image_paths(self.annotations, self.images, **options)
        return readers.match_ids(references, ids), paths and readers.match_ids(paths, ids)


def read_result_captions(path: Path, columns: ResultColumns = ("", "")) -> dict[ImageId, str]:
    """Returns the captions in a results file, or in a sweep cell's directory."""
    if path.is_dir():
        return readers.read_results(path / cells.CAPTIONS_FILENAME)
    return readers.read_results(path, *columns)


def score_file(
    results: Path, source: ReferenceSource, scoring: Scoring, columns: ResultColumns = ("", "")
) -> dict[str, Any]:
    captions = read_result_captions(results, columns)
    references, images = source.read_references_and_images(captions, scoring.metrics)
    return metrics.score(
        captions, references, metrics=scoring.metrics, images=images, **scoring.plugin_settings
    )


def compare_files(
    first: Path,
    second: Path,
    source: ReferenceSource | None,
    scoring: Scoring,
    columns: ResultColumns = ("", ""),
) -> dict[str, Any]:
    """Runs a paired test. Two cells need no `source`, because they store per-image statistics."""
    if not source:
        if scoring.plugin_settings != scorer.get_metric_defaults(scoring.metrics):
            raise InputError("Metric settings require --references: cells store finished scores.")
        return _compare_cells(first, second, scoring.metrics)
    captions = [read_result_captions(path, columns) for path in (first, second)]
    references, images = source.read_references_and_images(captions[0], scoring.metrics)
    return metrics.compare(
        captions[0],
        captions[1],
        references,
        metrics=scoring.metrics,
        images=images,
        **scoring.plugin_settings,
    )


def _compare_cells(
    first_path: Path, second_path: Path, required_metrics: Sequence[str]
) -> dict[str, Any]:
    for path in (first_path, second_path):
        if not (path / cells.SCORES_FILENAME).is_file():
            raise InputError(f"{path} is not a sweep cell, so comparing it requires --references.")
    first, second = cells.read_cell(first_path), cells.read_cell(second_path)
    signatures = {
        signature for cell in (first, second) if (signature := cell.corpus.get("signature"))
    }
    # A signature starts with the tokenizer's version, which is irrelevant if the tokens are equal.
    reference_digests = {signature.partition("|")[2] for signature in signatures}
    if first.per_image["image_id"] != second.per_image["image_id"] or len(reference_digests) > 1:
        raise InputError(
            f"{first_path} and {second_path} were scored on different images or references."
        )

    shared_statistics = {"rouge_l", "cider"}  # stored even in cells without metric descriptions
    for name, description in first.metrics.items():
        if name not in second.metrics:
            continue
        if description["identity"] == second.metrics[name]["identity"]:
            shared_statistics.update(description["statistics"])
        else:
            log_info(f"Skipping the metric {name}: its code or settings differ between the cells.")
    names = [name for name in first.per_image if name in shared_statistics]
    tests = bootstrap.run_paired_test(
        first.get_per_image_arrays(*names), second.get_per_image_arrays(*names)
    )
    for name in required_metrics:
        if not tests.keys() >= set(scorer.get_metric_columns(name)):
            raise InputError(
                f"The cells do not share the metric {name}, so it requires --references."
            )
    return tests | {"images": first.corpus["images"], "signature": max(signatures, default=None)}
