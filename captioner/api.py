"""The Python API of a trained model: images in, captions and log-probabilities out."""

import contextlib
import dataclasses
import functools
import math
import os
import tempfile
from collections.abc import Generator, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from PIL import Image

from captioner import checkpoints, runtime
from captioner.checkpoints import Checkpoint
from captioner.checkpoints.pretrained import override_inference_settings
from captioner.config import INFERENCE_PRECISIONS
from captioner.config.search import DEFAULT_OPTIONS
from captioner.errors import InputError
from captioner.evaluation.decoder import Decoder
from captioner.evaluation.predict import merge_search_options, search_images
from captioner.io.images import apply_exif_orientation, convert_to_rgb
from captioner.models.caption_lengths import get_length_schedule
from captioner.models.interface import CaptionModel
from captioner.models.packing import pack_captions
from captioner.runtime.compiler import jit_by_precision
from captioner.settings import flatten, override

ImageInput = str | os.PathLike | Image.Image | np.ndarray | jax.Array
"""A path, a PIL image, or pixels of shape `[height, width]` or `[height, width, 3 or 4]`."""


class Caption(NamedTuple):
    text: str
    log_prob: float
    """The sum of the tokens' log-probabilities, including EOS, with no length penalty."""
    finished: bool
    """Whether it reached EOS. False if it was truncated, or if the constraints allowed none."""


@dataclasses.dataclass(frozen=True)
class Trained:
    """The return value of `captioner.load`."""

    checkpoint: Checkpoint
    best: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The stage, width and alpha selected on validation, if a workdir was loaded."""
    _decoders: dict = dataclasses.field(default_factory=dict, init=False, repr=False)

    def caption(
        self, images: ImageInput | Iterable[ImageInput], count: int = 1, **options: Any
    ) -> list:
        """Returns a list of up to `count` captions per image, best first, or that list alone for a
        single image. `options` are the flags of `captioner eval caption`, such as `beam_size=3`."""
        if isinstance(images, ImageInput) and getattr(images, "ndim", 0) < 4:
            return self.caption([images], count, **options)[0]
        search = override(DEFAULT_OPTIONS, merge_search_options(self.best, options, count))
        if search.plugin_settings and search.utility == "cider":
            known = ", ".join(flatten(DEFAULT_OPTIONS))
            raise InputError(f"There is no option {min(search.plugin_settings)}: see {known}.")
        search.check([search.beam_size])
        if search not in self._decoders:
            self._decoders[search] = Decoder.of(self.checkpoint, options=search)
        decoder = self._decoders[search]
        with self._write_temporary_files(list(images)) as paths:  # ty: ignore[invalid-argument-type]
            if not paths:
                return []
            hypotheses = search_images(decoder, paths, search.beam_size, search.alpha, count)

        def get_captions(index: int, texts: list[str]) -> list[Caption]:
            is_filled = hypotheses.lengths[index] > 0
            log_probs = hypotheses.log_probs[index, is_filled].tolist() or [-math.inf]
            finished = hypotheses.finished[index, is_filled].tolist() or [False]
            return list(map(Caption, texts, log_probs, finished))

        return [
            get_captions(index, texts)
            for index, texts in enumerate(decoder.decode_texts(hypotheses))
        ]

    def log_prob(self, image: ImageInput, text: str) -> float:
        """Returns the log-probability of `text` and EOS. An out-of-vocabulary word is `<unk>`."""
        model = self._model
        if not isinstance(text, str):
            raise InputError(f"A caption must be a string, not {text!r:.60}.")
        token_ids, limits = model.tokenizer.encode(text), get_length_schedule(model)
        if len(token_ids) > limits[-1]:
            raise InputError(f"The caption is over this model's {limits[-1] - 1} tokens.")
        padded_length = min(limit for limit in limits if limit >= len(token_ids))
        tokens = np.pad(token_ids, (0, padded_length - len(token_ids)))[None, None]
        with self._write_temporary_files([image]) as paths:
            features = model.load_features(paths)[:]
        lengths = np.array([[len(token_ids)]])
        return _compute_log_prob(model.precision)(model, features, tokens, lengths).item()

    @functools.cached_property
    def _model(self) -> CaptionModel:
        return self.checkpoint.model

    @contextlib.contextmanager
    def _write_temporary_files(self, images: Sequence[ImageInput]) -> Generator[list[Path]]:
        """Writes in-memory images losslessly, so that they go through training's image loader."""
        is_precomputed = self.checkpoint.config.data.encoder == "precomputed"
        with tempfile.TemporaryDirectory() as directory:
            yield [
                _convert_to_file(image, Path(directory, str(index)), is_precomputed)
                for index, image in enumerate(images)
            ]


def load(
    path: str | Path,
    code: checkpoints.PluginFiles | str | Path = (),
    precision: str | None = None,
    **inference_settings: Any,
) -> Trained:
    if precision not in (None, *INFERENCE_PRECISIONS):
        raise InputError(f"precision must be one of {INFERENCE_PRECISIONS}, not {precision!r}.")
    runtime.configure_jax()
    checkpoint = checkpoints.load(path, [code] if isinstance(code, str | Path) else code)
    if precision:
        config = dataclasses.replace(checkpoint.config, precision=precision)
        checkpoint = dataclasses.replace(checkpoint, config=config)
    checkpoint = override_inference_settings(checkpoint, **inference_settings)
    return Trained(checkpoint, checkpoints.get_best_selection(Path(path)))


@jit_by_precision
def _compute_log_prob(
    model: CaptionModel, features: Any, tokens: jax.Array, lengths: jax.Array
) -> jax.Array:
    packed = pack_captions(tokens, lengths, tokens.shape[-1], model.tokenizer.bos)
    return model.run_teacher_forcing(features, packed, 1).log_probs


def _convert_to_file(image: ImageInput, temporary_path: Path, is_precomputed: bool) -> Path:
    if isinstance(image, str | os.PathLike):
        return Path(image)
    if not isinstance(image, ImageInput):
        raise InputError(f"An image must be a path, a PIL image or an array, not {image!r:.60}.")
    if is_precomputed:
        np.save(path := temporary_path.with_suffix(".npy"), np.asarray(image), allow_pickle=False)
        return path
    pil_image = image if isinstance(image, Image.Image) else _convert_to_pil(image)
    pixels = np.asarray(convert_to_rgb(apply_exif_orientation(pil_image)))
    Image.fromarray(pixels).save(path := temporary_path.with_suffix(".tif"), compression=None)
    return path


def _convert_to_pil(array: Any) -> Image.Image:
    """Color values must be in [0, 255], or floats in [0, 1]. Grayscale may have any range."""
    pixels = np.asarray(array)
    pixels = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
    if pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,), (4,)) or not pixels.size:
        raise InputError(
            f"Pixels must have shape [height, width] or [height, width, 3], not {pixels.shape}."
        )
    low, high = pixels.min(), pixels.max()
    if pixels.dtype.kind in "fb" and 0 <= low <= high <= 1:
        pixels = np.round(255.0 * pixels)
    elif not 0 <= low <= high <= 255:
        if pixels.ndim == 3:
            raise InputError(
                f"Color values must be from 0 to 255, or from 0 to 1, not from {low} to {high}."
            )
        return Image.fromarray(pixels.astype(np.float32))
    return Image.fromarray(pixels.astype(np.uint8))
