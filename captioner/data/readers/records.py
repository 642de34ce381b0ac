"""Converts the records of a prepared TFDS data set to image files and rows."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow_datasets as tfds
from tensorflow_datasets.proto import tf_example_pb2

from captioner.data.readers.columns import ID_NAMES
from captioner.data.readers.examples import ReadOptions
from captioner.data.readers.split_names import find_split_word
from captioner.data.readers.unpacking import save_image
from captioner.data.readers.values import CAPTION_NAMES, normalize_name
from captioner.errors import InputError
from captioner.io.console import track_progress

_EXAMPLE_PROTO = tf_example_pb2.Example  # ty: ignore[missing-attribute]
_ID_FEATURE_NAMES = (*ID_NAMES, "imagefilename", "filename")


def read_records(
    version_directory: Path, options: ReadOptions, output_directory: Path
) -> Iterator[dict[str, Any]]:
    """Yields one row per record, and saves its image in `output_directory`."""
    try:
        builder = tfds.builder_from_directory(version_directory)
        yield from _convert_records(builder, options, output_directory)
    except InputError:
        raise
    except Exception as error:  # TFDS, protobuf and the file formats share no exception type
        raise InputError(
            f"Cannot read the TFDS data set in {version_directory}: {error}"
        ) from error


def _convert_records(
    builder: Any, options: ReadOptions, output_directory: Path
) -> Iterator[dict[str, Any]]:
    image_key, caption_key = _select_features(builder, options)
    files_by_id: dict[Any, str] = {}
    for split, info in builder.info.splits.items():
        count = 0
        for record in track_progress(
            _read_split(builder, split), split, "image", total=info.num_examples
        ):
            features = _EXAMPLE_PROTO.FromString(bytes(record)).features.feature
            values = {k: [*v.bytes_list.value, *v.int64_list.value] for k, v in features.items()}
            scalars = {normalize_name(key): items[0] for key, items in values.items() if items}
            id = next((scalars[x] for x in _ID_FEATURE_NAMES if x in scalars), f"{split}/{count}")
            id = id.decode() if isinstance(id, bytes) else id
            if id not in files_by_id:  # some data sets repeat an image for each of its captions
                stem = str(len(files_by_id))
                files_by_id[id] = save_image(output_directory, stem, *values[image_key])
            yield {
                "file_name": files_by_id[id],
                "image_id": id,
                "split": find_split_word(split),
                "captions": [text.decode() for text in values.get(caption_key, [])],
            }
            count += 1
        if count != info.num_examples:
            raise ValueError(
                f"expected {info.num_examples} {split} records, read {count} valid ones"
            )


def _select_features(builder: Any, options: ReadOptions) -> tuple[str, str]:
    """Returns the keys of the image and of its captions, such as "image" and "captions/text"."""

    def has_name(key: tuple[str, ...], name: str) -> bool:
        return name in ("/".join(key), ".".join(key))

    leaves = dict(_flatten_features(builder.info.features, ()))
    images = [key for key, leaf in leaves.items() if isinstance(leaf, tfds.features.Image)]
    texts = [key for key in leaves if key not in images and leaves[key].np_dtype in (object, str)]
    if options.caption_column:
        texts = [key for key in texts if has_name(key, options.caption_column)]
    else:
        texts = [key for key in texts if normalize_name(key[-1]) in CAPTION_NAMES]
        texts = [key for key in texts if normalize_name(key[0]) == "caption"] or texts
    images = [key for key in images if has_name(key, options.image_column or "image")] or images
    if len(images) != 1 or len(texts) != 1:
        raise InputError(
            f"{builder.data_dir}: expected one image feature and one caption feature, but found "
            f"{', '.join(sorted(map('/'.join, leaves)))}. Set image_column or caption_column."
        )
    return "/".join(images[0]), "/".join(texts[0])


def _flatten_features(feature: Any, key: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(feature, tfds.features.Sequence):
        yield from _flatten_features(feature.feature, key)
    elif isinstance(feature, tfds.features.FeaturesDict):
        for name, child in feature.items():
            yield from _flatten_features(child, (*key, name))
    else:
        yield key, feature


def _read_split(builder: Any, split: str) -> Iterator[bytes]:
    if builder.info.file_format != tfds.core.FileFormat.TFRECORD:
        method = tfds.decode.DeserializeMethod.RAW_BYTES
        yield from builder.as_data_source(split, deserialize_method=method)
        return
    # TFDS needs TensorFlow to read TFRecord files. TensorBoard's event files use the same format,
    # and its loader stops at the first record with a wrong checksum.
    from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader

    for shard in builder.info.splits[split].filepaths:
        yield from RawEventFileLoader(str(shard)).Load()
