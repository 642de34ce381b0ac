"""Reads annotations and results in any supported format. Nothing in this package imports JAX.

1. `discovery` finds a source's files, and `unpacking` or `tfds` extracts any embedded images.
2. A reader from `registry` turns each file into rows.
3. `columns` maps the rows to examples.
4. `split_names` resolves their splits, and `locations` finds their images on disk.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath

from captioner.data.readers import registry, tfds
from captioner.data.readers.examples import (
    ImageId,
    ReadOptions,
    infer_image_id,
    parse_image_id,
    report_issues,
)
from captioner.data.readers.locations import locate_arrays, locate_images
from captioner.data.readers.sources import Annotations, read_source, resolve_splits
from captioner.data.readers.split_names import apply_path_splits
from captioner.errors import InputError, format_item_list

__all__ = [
    "Annotations",
    "ImageId",
    "apply_path_splits",
    "infer_image_id",
    "locate_files",
    "match_ids",
    "parse_image_id",
    "read_annotations",
    "read_image_paths",
    "read_references",
    "read_results",
]


def read_annotations(
    path: Path,
    image_column: str = "",
    caption_column: str = "",
    sidecar_captions: str = "auto",
    legacy: bool = False,
) -> Annotations:
    """Returns the valid examples of a source, and the problems of its other rows."""
    options = ReadOptions(image_column, caption_column, sidecar_captions, legacy=legacy)
    return resolve_splits(_read_any_source(path, options))


def read_references(
    path: Path, image_column: str = "", caption_column: str = "", sidecar_captions: str = "auto"
) -> dict[ImageId, list[str]]:
    """Returns each image's captions, in every split. An image without any gets `[""]`."""
    options = ReadOptions(image_column, caption_column, sidecar_captions, purpose="references")
    _, examples, problems = _read_any_source(path, options)
    report_issues(problems)
    references = defaultdict(list)
    for example in examples:
        references[example.id] += example.captions
    if not any(references.values()):
        raise InputError(f"There are no captions in {path}.")
    return {id: captions or [""] for id, captions in references.items()}


def read_image_paths(
    path: Path,
    image_directory: Path | None = None,
    arrays: bool = False,
    image_column: str = "",
    caption_column: str = "",
    array_names: str = "auto",
    sidecar_captions: str = "auto",
) -> dict[ImageId, Path]:
    """Returns the path of each image or, with `arrays`, of its features. It may not exist.

    `path` is any annotation source, or a COCO image-info file, which has no captions.
    """
    annotations = _read_any_source(
        path, ReadOptions(image_column, caption_column, sidecar_captions)
    )
    report_issues(problem for problem in annotations.problems if problem.is_fatal)
    paths = locate_files(annotations, image_directory, array_names if arrays else None)
    return {example.id: paths[example.file] for example in annotations.examples}


def read_results(
    path: Path, image_column: str = "", caption_column: str = ""
) -> dict[ImageId, str]:
    """Returns the one generated caption of each image, verbatim."""
    options = ReadOptions(image_column, caption_column, purpose="results")
    examples = report_issues(registry.read_examples(path, options))
    pairs = [(example.id, caption) for example in examples for caption in example.captions or [""]]
    caption_counts = Counter(id for id, _ in pairs)
    if repeated_ids := [id for id, count in caption_counts.items() if count > 1]:
        raise InputError(
            f"{path} has more than one caption for these images:{format_item_list(repeated_ids)}"
        )
    return dict(pairs)


def locate_files(
    annotations: Annotations, image_directory: Path | None = None, array_names: str | None = None
) -> dict[str, Path]:
    """Maps each `Example.file` to its image or, given `array_names`, to its features."""
    ids = {example.file: example.id for example in annotations.examples}
    if array_names:
        return locate_arrays(ids, image_directory or annotations.image_directory, array_names)
    return locate_images(list(ids), image_directory or annotations.image_directory)


def match_ids[Value](
    values_by_id: Mapping[ImageId, Value], expected_ids: Collection[ImageId]
) -> dict[ImageId, Value]:
    """Rekeys `values_by_id` by file name or stem, if only those match `expected_ids` uniquely.

    Annotations without ids identify images by path, but results use names, stems or COCO numbers.

    >>> match_ids({"val2014/COCO_val2014_000000000110.jpg": ["A dog."]}, [110])
    {110: ['A dog.']}
    """
    if not expected_ids or not values_by_id.keys().isdisjoint(expected_ids):
        return dict(values_by_id)
    paths = {id: PurePosixPath(str(id)) for id in values_by_id}
    # A stem stays a string, so 1.jpg never matches the id 1, which may belong to another image.
    for get_key in (infer_image_id, lambda path: path.stem):
        rekeyed = {get_key(paths[id]): value for id, value in values_by_id.items()}
        if len(rekeyed) == len(values_by_id) and not rekeyed.keys().isdisjoint(expected_ids):
            return rekeyed
    return dict(values_by_id)


def _read_any_source(path: Path, options: ReadOptions) -> Annotations:
    if tfds.is_tfds_source(path):
        return read_source(tfds.export_dataset(path, options), ReadOptions())
    return read_source(path, options)
