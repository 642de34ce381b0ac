"""Precomputed features, such as bottom-up attention regions."""

import functools
import zipfile
import zlib
from pathlib import Path

import numpy as np
from jaxtyping import Float

from captioner.encoders.encoder import Encoder
from captioner.io.feature_arrays import read_array

_NON_NUMERIC_MESSAGE = "not a NumPy array of numbers"


@functools.cache
def encoder(regions: int, features: int, cut: bool = False) -> Encoder:
    return Encoder(
        identity=f"precomputed, mean + {regions} of {features}" + ", cut" * cut,
        shape=(1 + regions, features),
        read=functools.partial(_read_regions, regions, features, cut),
        problem=functools.partial(_find_read_error, regions, features, cut),
        load=lambda precision: np.asarray,
        batch_size=64,  # each batch is synced to disk
    )


def _read_regions(
    max_regions: int, feature_size: int, truncate: bool, path: Path
) -> Float[np.ndarray, "regions features"]:
    """Returns the mean region, followed by the regions, padded with NaN to `max_regions`."""
    array = read_array(path)
    if array.dtype.kind not in "fiub":
        raise ValueError(_NON_NUMERIC_MESSAGE)
    if array.ndim < 1 or array.shape[-1] != feature_size:
        raise ValueError(
            f"its shape is {array.shape}, but --config.data.features is {feature_size}"
        )
    array = array.reshape(-1, feature_size)[: max_regions if truncate else None].astype(np.float32)
    if not 1 <= len(array) <= max_regions:
        raise ValueError(f"it has {len(array)} regions, but --config.data.regions is {max_regions}")
    if not (abs(array) <= np.finfo(np.float16).max).all():
        raise ValueError("it has values that are not finite in float16")
    padding = np.full((max_regions - len(array), feature_size), np.nan, np.float32)
    return np.concatenate([array.mean(axis=0, keepdims=True), array, padding])


def _find_read_error(max_regions: int, feature_size: int, truncate: bool, path: Path) -> str | None:
    try:
        _read_regions(max_regions, feature_size, truncate, path)
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        return _NON_NUMERIC_MESSAGE if "pickle" in str(error) else str(error)
    return None
