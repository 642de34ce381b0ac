"""TFDS builders for Flickr8k and for COCO with the Karpathy split. They need no TensorFlow."""

import contextlib
import functools
import io
import itertools
import tempfile
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar

import numpy as np
import tensorflow_datasets as tfds
from filelock import FileLock
from tensorflow_datasets.core.dataset_builder import ShardBasedBuilder

from captioner.config import SPLITS
from captioner.data.readers.downloads import Archive, fetch_archive
from captioner.data.readers.examples import Example, ReadOptions, report_issues
from captioner.data.readers.sources import read_source, resolve_splits
from captioner.io.console import track_progress
from captioner.io.files import report_write_errors

IMAGES_PER_SHARD = 2000
"""TFDS holds one shard in memory."""
_FLICKR_URL = "https://github.com/jbrownlee/Datasets/releases/download/Flickr8k"
_COCO_URL = "http://images.cocodataset.org/zips"


class CaptionBuilder(ShardBasedBuilder):
    """Builds from a zip file of annotations and zip files of images, without extracting those.

    It writes shard by shard, because `GeneratorBasedBuilder` needs TensorFlow to shuffle over 1 GB.
    """

    VERSION = tfds.core.Version("1.0.0")
    ARCHIVES: ClassVar[list[Archive]]
    ANNOTATION_FILE: ClassVar[str]
    ID_DTYPE: ClassVar[Any]

    def _info(self) -> tfds.core.DatasetInfo:
        features = {
            "image": tfds.features.Image(encoding_format="jpeg"),
            "image/id": self.ID_DTYPE,
            "captions": tfds.features.Sequence(tfds.features.Text()),
        }
        return tfds.core.DatasetInfo(
            builder=self, description=self.__doc__, features=tfds.features.FeaturesDict(features)
        )

    def _shard_iterators_per_split(self, dl_manager: Any) -> dict[str, list[Callable]]:
        # `dl_manager` is not used, because its requests have no timeout.
        download_directory = Path(self.data_dir_root, "downloads")
        annotation_zip, *image_zips = (fetch_archive(x, download_directory) for x in self.ARCHIVES)
        with zipfile.ZipFile(annotation_zip) as archive, tempfile.TemporaryDirectory() as directory:
            archive.extractall(directory)
            annotations = read_source(Path(directory, self.ANNOTATION_FILE), ReadOptions())
            _, examples, problems = resolve_splits(annotations)
        report_issues(problems)
        members = {}
        for path in image_zips:
            with zipfile.ZipFile(path) as archive:
                members |= {PurePosixPath(name).name: (path, name) for name in archive.namelist()}

        splits = {split: defaultdict(list) for split in SPLITS}
        for example in examples:
            if example.split:
                splits[example.split][members[PurePosixPath(example.file).name]].append(example)
        return {
            split: [
                functools.partial(_generate_shard, shard_images, split)
                for shard_images in itertools.batched(images.items(), IMAGES_PER_SHARD)
            ]
            for split, images in splits.items()
        }


def _generate_shard(
    images: Sequence[tuple[tuple[Path, str], list[Example]]], split: str
) -> Iterator[tuple[str, dict[str, Any]]]:
    with contextlib.ExitStack() as stack:
        open_zip = functools.cache(lambda path: stack.enter_context(zipfile.ZipFile(path)))
        for (path, member), examples in track_progress(
            images, f"Preparing a {split} shard", "image"
        ):
            image = io.BytesIO(open_zip(path).read(member))
            captions = [caption for example in examples for caption in example.captions]
            yield member, {"image": image, "image/id": examples[0].id, "captions": captions}


class Flickr8k(CaptionBuilder):
    """Flickr8k (Hodosh, Young and Hockenmaier, 2013), with its official split."""

    ANNOTATION_FILE = "Flickr8k.token.txt"
    ID_DTYPE = np.str_
    ARCHIVES: ClassVar = [
        Archive(
            f"{_FLICKR_URL}/Flickr8k_text.zip",
            2340801,
            "4992ddc8110e9aa49da5bf698522b0c8f11c448814a488584ee6bf040e5137e7",
        ),
        Archive(
            f"{_FLICKR_URL}/Flickr8k_Dataset.zip",
            1115419746,
            "61e4b111d32b24a55b69dafd91f4c3aec07391b7b9217face15dd35d517fe6de",
        ),
    ]


class CocoKarpathy(CaptionBuilder):
    """COCO 2014 (Lin et al., 2014; Chen et al., 2015), in Karpathy and Fei-Fei's (2015) split."""

    ANNOTATION_FILE = "dataset_coco.json"
    ID_DTYPE = np.int64
    ARCHIVES: ClassVar = [
        Archive(
            "https://cs.stanford.edu/people/karpathy/deepimagesent/caption_datasets.zip",
            36745453,
            "4cfd70132527b80933105e5829dc9034eaab9573482e2e680abbab6130244817",
        ),
        Archive(
            f"{_COCO_URL}/train2014.zip",
            13510573713,
            "ede4087e640bddba550e090eae701092534b554b42b05ac33f0300b984b31775",
        ),
        Archive(
            f"{_COCO_URL}/val2014.zip",
            6645013297,
            "fe9be816052049c34717e077d9e34aa60814a55679f804cd043e3cbee3b9fde0",
        ),
    ]


def prepare_dataset(name: str, root: Path) -> None:
    """Downloads any missing archives, and builds the data set `name` below `root`."""
    builder_class = {builder.name: builder for builder in (Flickr8k, CocoKarpathy)}[name]
    config = tfds.download.DownloadConfig(try_download_gcs=False)
    with report_write_errors(root):
        (root / "downloads").mkdir(parents=True, exist_ok=True)
        with FileLock(root / "downloads" / f"{name}.lock"):
            builder: Any = builder_class(data_dir=root, file_format="array_record")
            builder.download_and_prepare(download_config=config)
