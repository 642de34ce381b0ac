"""Frozen image encoders, which map pixels to features."""

import dataclasses
import hashlib
from collections.abc import Callable

import numpy as np

from captioner.config import ENCODERS, Data, plugins
from captioner.encoders.encoder import Encode, Encoder, for_images
from captioner.errors import InputError

__all__ = ["Encoder", "for_images", "load_encoder"]


def load_encoder(
    data: Data, fingerprint: Callable[[str], str] = plugins.fingerprint_plugin
) -> Encoder:
    """Returns the built-in or plugin encoder that `data.encoder` names."""
    plugin = plugins.load_plugin("encoder", data.encoder, ENCODERS)
    if data.encoder == "precomputed":
        return plugin(data.regions, data.features, data.cut_regions)
    if isinstance(plugin, Encoder):
        return plugin
    return _wrap_plugin(plugin(**data.plugin_settings), data, fingerprint(data.encoder))


def _wrap_plugin(encoder: object, data: Data, fingerprint: str) -> Encoder:
    """Validates the plugin's features, and adds its code and settings to the cache identity."""
    if not isinstance(encoder, Encoder):
        raise InputError(f"The encoder {data.encoder} must return an Encoder: see `for_images`.")

    def load_validated(precision: str) -> Encode:
        encode = encoder.load(precision)

        def encode_and_validate(inputs: np.ndarray) -> np.ndarray:
            features = np.asarray(encode(inputs))
            expected_shape = (len(inputs), *encoder.shape)
            if features.shape != expected_shape:
                raise InputError(
                    f"{data.encoder} returned features of {features.shape}, not {expected_shape}."
                )
            if (abs(features) > np.finfo(np.float16).max).any():
                raise InputError(
                    f"{data.encoder} returned values too large for the cache's float16."
                )
            return features

        return encode_and_validate

    plugin_state = repr((fingerprint, sorted(data.plugin_settings.items()), encoder.shape))
    identity = f"{encoder.identity}, {hashlib.sha256(plugin_state.encode()).hexdigest()[:12]}"
    return dataclasses.replace(encoder, identity=identity, load=load_validated)
