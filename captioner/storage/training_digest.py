"""Hashes of a checkpoint's training data: enough to recognise it, but not to reconstruct it."""

import contextlib
import dataclasses
import hashlib
import io
import itertools
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Bool, UInt64

from captioner.config import SPLITS, Data
from captioner.data.dataset import Split, compares_content, open_dataset
from captioner.data.duplicates import Signatures, has_duplicate, stack_signatures
from captioner.data.signatures import SIGNATURE_BYTES, load_signatures, read_file_keys
from captioner.errors import InputError
from captioner.io.files import write_bytes
from captioner.metrics.tokenizer import tokenize

EXPORT_FILE_NAME = "captioner_history.npz"
FORMAT_VERSION = 1
"""Of the file that `TrainingDataDigest.write` writes."""

Hashes = UInt64[np.ndarray, " items"]


@dataclasses.dataclass(frozen=True, repr=False)
class TrainingDataDigest:
    images: Hashes
    """Hashes of every training image's file, including those of earlier runs (`--init_from`)."""
    captions: Hashes
    """Hashes of the latest run's training captions."""
    mean_length: float
    """Mean length of those captions in words, including EOS."""
    signatures: Signatures | None = None
    """Perceptual signatures of the training images. None if the checkpoint stores none."""

    @classmethod
    def from_split(
        cls, training: Split, before: "TrainingDataDigest | None" = None
    ) -> "TrainingDataDigest":
        """Returns the history after a run on `training` that started with the history `before`."""
        captions = [tokenize(text) for references in training.references for text in references]
        images, signatures = _truncate_digests(training.keys), stack_signatures(training.signatures)
        if before:
            images = np.concatenate([images, before.images])
            if before.signatures is not None:
                signatures = np.concatenate([signatures, before.signatures])
        return cls(
            images=np.unique(images),
            captions=np.unique(_hash_captions(captions)),
            mean_length=1 + sum(map(len, captions)) / len(captions),
            signatures=np.unique(signatures, axis=0),
        )

    @classmethod
    def read(cls, path: Path) -> "TrainingDataDigest":
        """Reads a file that `write` wrote."""
        try:
            with path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
                if (version := int(arrays["format_version"])) > FORMAT_VERSION:
                    raise InputError(f"{path} has format version {version}: upgrade captioner.")
                signatures = arrays.get("signatures")
                if signatures is not None:
                    signatures = signatures.astype(np.uint8).reshape(-1, SIGNATURE_BYTES)
                mean_length = float(arrays["mean_length"])
                return cls(arrays["images"], arrays["captions"], mean_length, signatures)
        except (OSError, EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
            raise InputError(f"Cannot read the training history {path}: {error}.") from error

    def write(self, path: Path) -> None:
        """Writes an `.npz` file."""
        scalars = {"format_version": FORMAT_VERSION, "mean_length": self.mean_length}
        np.savez(buffer := io.BytesIO(), allow_pickle=False, **scalars, **self.to_arrays())
        write_bytes(path, buffer.getvalue())

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Returns the array fields by name, without empty signatures, which Orbax cannot save."""
        arrays = {"images": self.images, "captions": self.captions}
        if self.signatures is not None and len(self.signatures):
            arrays["signatures"] = self.signatures
        return arrays

    def backfill_signatures(self, data: Data) -> "TrainingDataDigest":
        """Computes missing signatures from those training images that are still in `data`."""
        if self.signatures is not None:
            return self
        file_keys = {}
        if data.source and compares_content(data):
            with contextlib.suppress(InputError):
                file_keys = read_file_keys(open_dataset(data).examples)
        is_trained_on = np.isin(_truncate_digests(file_keys.values()), self.images)
        signatures = load_signatures(dict(itertools.compress(file_keys.items(), is_trained_on)))
        return dataclasses.replace(self, signatures=stack_signatures(signatures.values()))

    def has_images(self, split: Split) -> Bool[np.ndarray, " images"]:
        """Returns whether each image of `split` is a training image or a duplicate of one."""
        is_trained_on = np.isin(_truncate_digests(split.keys), self.images)
        if split.signatures and self.signatures is not None:
            is_trained_on |= has_duplicate(stack_signatures(split.signatures), self.signatures)
        return is_trained_on

    def has_captions(self, words: Iterable[Sequence[str]]) -> Bool[np.ndarray, " captions"]:
        """Returns whether each tokenized caption in `words` is a training caption."""
        return np.isin(_hash_captions(words), self.captions)

    def load_references(self, data: Data) -> list[list[str]]:
        """Returns each training image's captions from `data`, which must still contain them all."""
        dataset, expected = open_dataset(data), set(self.captions.tolist())
        # Annotations that were converted to another format may have been split differently.
        for split_names in (["train"], SPLITS):
            references = list(dataset.get_references(split_names).values())
            hashes = [set(_hash_captions(map(tokenize, texts)).tolist()) for texts in references]
            if expected <= set().union(*hashes):
                is_training = [image_hashes <= expected for image_hashes in hashes]
                return list(itertools.compress(references, is_training))
        raise InputError(f"{dataset.name} does not contain the checkpoint's training captions.")


def _truncate_digests(digests: Iterable[bytes]) -> Hashes:
    return np.frombuffer(b"".join(digest[:8] for digest in digests), "<u8")


def _hash_captions(captions: Iterable[Sequence[str]]) -> Hashes:
    texts = (" ".join(words).encode(errors="replace") for words in captions)
    return _truncate_digests(hashlib.sha256(text).digest() for text in texts)
