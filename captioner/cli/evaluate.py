"""The commands that decode: `sweep`, `errors` and `caption`.

Each imports JAX only after its flags are validated, so that errors and `--help` are fast.
"""

import dataclasses
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from absl import flags

from captioner.cli.arguments import (
    ListParser,
    apply_flag_overrides,
    bind_metric_settings,
    define_settings,
    get_flag_overrides,
    parse_flags,
    require_flags,
)
from captioner.cli.checkpoint_flags import (
    define_checkpoint_flags,
    load_checkpoints,
    load_checkpoints_and_split,
)
from captioner.cli.hosts import define_host_flags, initialize_distributed
from captioner.config import Options, Scoring, Sweep
from captioner.config.search import DEFAULT_OPTIONS, SWEPT_OPTIONS
from captioner.errors import InputError, format_item_list
from captioner.io.files import write_json
from captioner.settings import PluginConfig, check_values, override

if TYPE_CHECKING:
    from captioner.evaluation.decoder import Decoder

_TSV_ESCAPES = str.maketrans({"\t": r"\t", "\n": r"\n", "\r": r"\r"})


def run_sweep_command(arguments: Sequence[str]) -> None:
    """Scores checkpoints across beam widths and length normalizations.

    captioner eval sweep --checkpoint=runs/a/xe --checkpoint=runs/a/scst --beam_sizes=1,5,20
    """
    flag_values = _define_output_flags()
    grid, options, _ = _parse_flags(
        flag_values, arguments, run_sweep_command, Sweep(), excluded=SWEPT_OPTIONS
    )
    options.check(grid.beam_sizes, grid.exact)
    is_primary_host = initialize_distributed(flag_values)
    models, split = load_checkpoints_and_split(flag_values, grid.split)

    from captioner.evaluation.display import print_sweep
    from captioner.evaluation.sweep import run_sweep

    rows = run_sweep(models, split, grid, flag_values.out and Path(flag_values.out), options)
    if is_primary_host:
        print_sweep(rows)


def run_errors_command(arguments: Sequence[str]) -> None:
    """Classifies poor captions as search errors or model errors.

    captioner eval errors --checkpoint=runs/a/xe --split=val --beam_size=5 --alpha=0.7
    """
    flag_values = _define_output_flags()
    flags.DEFINE(ListParser(int), "beam_size", "5", "One beam width, or several. [5]", flag_values)
    help_text = "CIDEr below which an output is an error. human is the references' CIDEr. [human]"
    flags.DEFINE_string("worse_than", "human", help_text, flag_values)
    excluded = ("beam_size", "beam_sizes", "alphas", "count", "metrics")
    default_grid = Sweep(split="val", exact=True)
    grid, options, _ = _parse_flags(
        flag_values, arguments, run_errors_command, default_grid, excluded
    )
    for width in flag_values.beam_size or [0]:
        check_values(Options(beam_size=width), "--")
    grid = dataclasses.replace(grid, beam_sizes=flag_values.beam_size, alphas=(options.alpha,))
    is_primary_host = initialize_distributed(flag_values)
    models, split = load_checkpoints_and_split(flag_values, grid.split)

    from captioner.evaluation.attribution import run_error_analysis
    from captioner.evaluation.verdicts import format_error_summary

    output_directory = flag_values.out and Path(flag_values.out)
    summaries = run_error_analysis(
        models, split, grid, output_directory, options, flag_values.worse_than
    )
    if is_primary_host:
        print(*map(format_error_summary, summaries), sep="\n")


def run_caption_command(arguments: Sequence[str]) -> None:
    """Prints a path, a tab and a caption for each image. A workdir sets its best width and alpha.

    captioner eval caption --checkpoint=runs/a photo.jpg photos/
    captioner eval caption --checkpoint=runs/a --results=results.json image_info_test2014.json
    """
    flag_values, options, inputs = _parse_caption_flags(arguments)

    from captioner import checkpoints
    from captioner.evaluation import predict
    from captioner.evaluation.decoder import Decoder
    from captioner.models.interface import check_images_readable

    (members,) = load_checkpoints(flag_values).values()
    images = _list_images(inputs, flag_values, members[0].config.data.encoder == "precomputed")
    best = (
        {}
        if flag_values.ensemble
        else checkpoints.get_best_selection(Path(flag_values.checkpoint[0]))
    )
    overrides, count = get_flag_overrides(flag_values, DEFAULT_OPTIONS), flag_values.count
    options = override(options, predict.merge_search_options(best, overrides, count))
    decoder = Decoder.of(*members, options=options)
    unreadable = decoder.model.find_unreadable_images([path for _, path in images])
    image_ids = [image_id for image_id, path in images if path not in unreadable]
    paths = [path for _, path in images if path not in unreadable]
    if flag_values.draw:
        from captioner.evaluation.attention import get_figure_paths

        plot_paths = get_figure_paths(decoder, paths, Path(flag_values.draw))

    captions = predict.caption(decoder, paths, options.beam_size, options.alpha, count)
    if flag_values.results and captions:
        results = [
            {"image_id": image_id, "caption": texts[0]}
            for image_id, texts in zip(image_ids, captions, strict=True)
        ]
        write_json(Path(flag_values.results), results)
    for path, texts in zip(paths, captions, strict=True):
        for text in texts:
            print(str(path).translate(_TSV_ESCAPES), text.translate(_TSV_ESCAPES), sep="\t")
    if flag_values.draw:
        for path, texts, plot_path in zip(paths, captions, plot_paths, strict=True):
            _plot_attention(decoder, path, texts[0], plot_path)
    check_images_readable(unreadable)


def _parse_caption_flags(arguments: Sequence[str]) -> tuple[flags.FlagValues, Options, list[str]]:
    flag_values = flags.FlagValues()
    flags.DEFINE_integer("count", 1, "Captions per image. [1]", flag_values=flag_values)
    flags.DEFINE_string("draw", None, "Output directory for attention maps.", flag_values)
    flags.DEFINE_string("results", None, "A new output file, in COCO results format.", flag_values)
    _, options, inputs = _parse_flags(
        flag_values, arguments, run_caption_command, Scoring(), ["metrics"], takes_paths=True
    )
    options.check([options.beam_size])
    if not inputs:
        raise InputError("Name at least one image, a directory, or a COCO image-info file.")
    if len(flag_values.checkpoint) > 1 and not flag_values.ensemble:
        raise InputError("Captions come from one checkpoint, or from several with --ensemble.")
    if flag_values.results and Path(flag_values.results).exists():
        raise InputError(f"{flag_values.results} exists. Choose another file for --results.")
    return flag_values, options, inputs


def _plot_attention(decoder: "Decoder", image_path: Path, text: str, plot_path: Path) -> None:
    from captioner.evaluation.attention import draw_attention

    token_count = len(decoder.model.tokenizer.encode(text))
    if decoder.model.tokenizer.token_bytes and token_count > decoder.model.max_length:
        decoder = decoder.with_max_length(token_count)
    draw_attention(decoder, image_path, text, plot_path)


def _list_images(
    inputs: Sequence[str], flag_values: flags.FlagValues, is_precomputed: bool
) -> list[tuple[Any, Path]]:
    """Returns the id and path of each image in `inputs`: files, directories or image-info files."""
    from captioner.data.readers import infer_image_id, read_image_paths
    from captioner.io.feature_arrays import find_arrays
    from captioner.io.images import find_images

    find_files = find_arrays if is_precomputed else find_images
    image_directory = flag_values.images and Path(flag_values.images)
    array_names = flag_values.array_names or "auto"
    images = []
    for path in map(Path, inputs):
        if path.suffix.lower() == ".json":
            paths_by_id = read_image_paths(
                path, image_directory, is_precomputed, array_names=array_names
            )
            images += paths_by_id.items()
        else:
            images += [(infer_image_id(file), file) for file in find_files(path)]
    id_counts = Counter(image_id for image_id, _ in images)
    conflicting_paths = [path for image_id, path in images if id_counts[image_id] > 1]
    if flag_values.results and conflicting_paths:
        raise InputError(
            "In --results, these files would have the same image ids:"
            f"{format_item_list(conflicting_paths, 6)}"
        )
    return images


def _define_output_flags() -> flags.FlagValues:
    flag_values = flags.FlagValues()
    flags.DEFINE_string("out", None, "Output directory. [a new one under runs/]", flag_values)
    define_host_flags(flag_values)
    return flag_values


def _parse_flags[Section: PluginConfig](
    flag_values: flags.FlagValues,
    arguments: Sequence[str],
    command: Callable,
    section: Section,
    excluded: Collection[str],
    takes_paths: bool = False,
) -> tuple[Section, Options, list[str]]:
    """Returns the command's `section` with its flags applied, the search options, and the
    positional arguments. Settings in `excluded` get no flag."""
    define_checkpoint_flags(flag_values)
    section = bind_metric_settings(section, arguments)
    define_settings(flag_values, section, without=excluded)
    define_settings(flag_values, DEFAULT_OPTIONS, without=excluded)
    paths = parse_flags(flag_values, arguments, command.__doc__ or "", takes_paths)
    require_flags(flag_values, "checkpoint")
    section, options = (
        apply_flag_overrides(flag_values, section, excluded),
        apply_flag_overrides(flag_values, DEFAULT_OPTIONS, excluded),
    )
    return (
        section,
        override(options, section.plugin_settings if options.utility != "cider" else {}),
        paths,
    )
