"""The interface of an image encoder."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np
from jaxtyping import ArrayLike, Float
from PIL import Image

from captioner.io.images import diagnose_image, load_image

Encode = Callable[[np.ndarray], Float[ArrayLike, "batch regions features"]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Encoder:
    identity: str
    """The feature cache's key. It must change whenever the weights or the preprocessing do."""
    shape: tuple[int, int]
    """`(regions, features)`. Region 0 is the pooled image vector. A padding region is NaN."""
    read: Callable[[Path], np.ndarray] = dataclasses.field(compare=False)
    """Loads one file as a row of the encoder's input batch."""
    problem: Callable[[Path], str | None] = dataclasses.field(compare=False)
    """Returns the error message for an unreadable file, or None."""
    load: Callable[[str], Encode] = dataclasses.field(compare=False)
    """Builds the encoder for a precision. It is called only on a cache miss."""
    batch_size: int = 8
    """Images per device per batch."""
    accelerator_batch_size: int | None = None
    """Replaces `batch_size` on a GPU or TPU."""


def for_images(
    identity: str,
    side: int,
    shape: tuple[int, int],
    load: Callable[[str], Encode],
    batch_size: int = 8,
    accelerator_batch_size: int | None = None,
    resample: Image.Resampling = Image.Resampling.BICUBIC,
) -> Encoder:
    """Returns an encoder of images that are resized to `side` x `side`, without cropping."""
    return Encoder(
        identity=identity,
        shape=shape,
        read=functools.partial(load_image, size=side, resample=resample),
        problem=diagnose_image,
        load=load,
        batch_size=batch_size,
        accelerator_batch_size=accelerator_batch_size,
    )
