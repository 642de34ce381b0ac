"""Commands that score existing captions. They load no checkpoint."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from absl import flags

from captioner.cli.arguments import (
    apply_flag_overrides,
    bind_metric_settings,
    define_settings,
    parse_flags,
    require_flags,
)
from captioner.config import Scoring
from captioner.config.data import SIDECAR_MODES
from captioner.errors import InputError
from captioner.settings import override

if TYPE_CHECKING:
    from captioner.evaluation.result_files import ReferenceSource


def run_score_command(arguments: Sequence[str]) -> None:
    """Prints BLEU-1 to 4, ROUGE-L, CIDEr-D and any other metrics, with intervals, as JSON.

    captioner eval score --results=results.json --references=annotations.json --metrics=meteor
    """
    values = flags.FlagValues()
    flags.DEFINE_string("results", None, "A results file, or a sweep cell's directory.", values)
    _define_result_column_flags(values)
    scoring, _ = _parse_scoring_flags(values, arguments, run_score_command)
    require_flags(values, "results", "references")

    from captioner.evaluation.result_files import score_file

    columns = values.results_image_column, values.results_caption_column
    print(
        json.dumps(score_file(Path(values.results), get_reference_source(values), scoring, columns))
    )


def run_compare_command(arguments: Sequence[str]) -> None:
    """Tests whether two sets of captions differ in score, by a paired bootstrap over images.

    captioner eval compare first.json second.json --references=annotations.json
    captioner eval compare runs/a/sweep/cells/1-xe-beam{1,5}-alpha0.7
    """
    values = flags.FlagValues()
    _define_result_column_flags(values)
    scoring, paths = _parse_scoring_flags(values, arguments, run_compare_command, takes_paths=True)
    if len(paths) != 2:
        raise InputError(f"Expected two result files or sweep cells, got {len(paths)}.")

    from captioner.evaluation.result_files import compare_files

    source = get_reference_source(values) if values.references else None
    columns = values.results_image_column, values.results_caption_column
    print(json.dumps(compare_files(Path(paths[0]), Path(paths[1]), source, scoring, columns)))


def run_agreement_command(arguments: Sequence[str]) -> None:
    """Prints each metric's Kendall tau-c with human ratings, and its confidence interval.

    captioner eval agreement --ratings=ExpertAnnotations.txt --references=Flickr8k.token.txt
    """
    values = flags.FlagValues()
    help_text = "A file with lines of an image, a caption id such as a.jpg#2, and its ratings."
    flags.DEFINE_string("ratings", None, help_text, values)
    scoring, _ = _parse_scoring_flags(values, arguments, run_agreement_command)
    require_flags(values, "ratings", "references")

    from captioner.evaluation.agreement import compute_human_agreement as compute_agreement

    print(
        json.dumps(compute_agreement(Path(values.ratings), get_reference_source(values), scoring))
    )


def define_reference_flags(values: flags.FlagValues) -> None:
    """Defines the flags that locate the reference captions and their images."""
    for name, help_text in {
        "references": "Reference annotations, in any format that training accepts.",
        "images": "Image directory, for metrics that read images. [the references' directory]",
        "image_column": "Name or dotted path of the references' image column. [detected]",
        "caption_column": "Name or dotted path of the references' caption column. [detected]",
    }.items():
        flags.DEFINE_string(name, "", help_text, values)
    help_text = "Whether an image's .txt file holds one caption per line, or one per file."
    flags.DEFINE_enum("sidecar_captions", "auto", SIDECAR_MODES, help_text, values)


def get_reference_source(values: flags.FlagValues) -> "ReferenceSource":
    """Returns the reference source that the parsed flags describe."""
    from captioner.evaluation.result_files import ReferenceSource

    return ReferenceSource(
        Path(values.references),
        Path(values.images) if values.images else None,
        values.image_column,
        values.caption_column,
        values.sidecar_captions,
    )


def _define_result_column_flags(values: flags.FlagValues) -> None:
    for column in ("image", "caption"):
        help_text = f"Name or dotted path of the results' {column} column. [detected]"
        flags.DEFINE_string(f"results_{column}_column", "", help_text, values)


def _parse_scoring_flags(
    values: flags.FlagValues, arguments: Sequence[str], command: Callable, takes_paths: bool = False
) -> tuple[Scoring, list[str]]:
    """Returns the scoring settings and the positional arguments."""
    define_reference_flags(values)
    flags.DEFINE_boolean("meteor", False, "Short for --metrics=meteor, which needs Java.", values)
    scoring = bind_metric_settings(Scoring(), arguments)
    define_settings(values, scoring)
    paths = parse_flags(values, arguments, command.__doc__ or "", takes_paths)
    scoring = apply_flag_overrides(values, scoring)
    metric_names = ["meteor", *scoring.metrics] if values.meteor else list(scoring.metrics)
    return override(scoring, {"metrics": metric_names}), paths
