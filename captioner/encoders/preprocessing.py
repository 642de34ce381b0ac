"""How a pretrained model's images are resampled and normalized."""

import dataclasses
import functools
import hashlib
import re
from typing import Any

import numpy as np
from PIL import Image

from captioner.encoders.repository import Repository
from captioner.errors import InputError
from captioner.io.console import log_info

PREPROCESSOR_CONFIG_FILE, PROCESSOR_CONFIG_FILE = (
    "preprocessor_config.json",
    "processor_config.json",
)
_DEFAULT_STATISTICS = (0.5, 0.5, 0.5)
_SPEC_PATTERN = re.compile(r"(?P<filter>\w+)(?: mean=(?P<mean>\S+))?(?: std=(?P<std>\S+))?")


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """An image is resized with `resample`, and becomes `(pixels / 255 - mean) / std`. The defaults
    are those of the Idefics3 image processor in `transformers`."""

    resample: Image.Resampling = Image.Resampling.LANCZOS
    mean: tuple[float, ...] = _DEFAULT_STATISTICS
    std: tuple[float, ...] = _DEFAULT_STATISTICS

    def __post_init__(self) -> None:
        if not np.isfinite([self.mean, self.std]).all() or min(self.std) <= 0:
            raise ValueError(f"mean {self.mean} must be finite, and std {self.std} positive")

    @classmethod
    def from_spec(cls, spec: str) -> "Preprocessing":
        """Parses a value of `model.preprocessing`.

        >>> Preprocessing.from_spec("bilinear mean=0.4").spec
        'bilinear mean=0.4,0.4,0.4 std=0.5,0.5,0.5'
        """
        match = _SPEC_PATTERN.fullmatch(spec)
        filters: dict[str, Image.Resampling] = {
            resample.name.lower(): resample for resample in Image.Resampling
        }
        if not match or match["filter"] not in filters:
            raise InputError(
                "model.preprocessing must be 'FILTER [mean=R,G,B] [std=R,G,B]', where FILTER is "
                f"one of {', '.join(filters)}, not {spec!r}."
            )
        try:
            mean, std = (_to_channels((match[key] or "0.5").split(",")) for key in ("mean", "std"))
            return cls(filters[match["filter"]], mean, std)
        except ValueError as error:
            raise InputError(f"Invalid model.preprocessing {spec!r}: {error}.") from error

    @classmethod
    def from_repository(cls, repository: Repository) -> "Preprocessing":
        """Reads the image processor's config, with the precedence that `transformers` uses."""
        if repository.export_metadata.get("format_version") == 1:
            return LEGACY_PREPROCESSING
        config = repository.read_json(PROCESSOR_CONFIG_FILE, optional=True).get("image_processor")
        config = config or repository.read_json(PREPROCESSOR_CONFIG_FILE, optional=True)
        if not config:
            _report_missing_config(repository.name)
        try:
            return cls._from_processor_config(config)
        except (ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
            raise InputError(
                f"Invalid {PREPROCESSOR_CONFIG_FILE} in {repository.name}: {error}."
            ) from error

    @classmethod
    def _from_processor_config(cls, config: dict[str, Any]) -> "Preprocessing":
        config = {key: value for key, value in config.items() if value is not None}
        mean, std = config.get("image_mean", cls.mean), config.get("image_std", cls.std)
        if not config.get("do_normalize", True):
            mean, std = 0, 1
        rescale_factor = config.get("rescale_factor", 1 / 255)
        max_value = 255 * (rescale_factor if config.get("do_rescale", True) else 1)
        mean, std = (tuple(x / max_value for x in _to_channels(values)) for values in (mean, std))
        return cls(Image.Resampling(config.get("resample", cls.resample)), mean, std)

    def to_processor_config(self) -> dict[str, Any]:
        return {
            "resample": int(self.resample),
            "do_rescale": True,
            "rescale_factor": 1 / 255,
            "do_normalize": True,
            "image_mean": list(self.mean),
            "image_std": list(self.std),
        }

    @property
    def spec(self) -> str:
        """The inverse of `from_spec`."""
        filter_name = self.resample.name.lower()
        if self.mean == self.std == _DEFAULT_STATISTICS:
            return filter_name
        mean, std = (",".join(map(repr, values)) for values in (self.mean, self.std))
        return f"{filter_name} mean={mean} std={std}"

    @property
    def cache_key(self) -> str:
        """The statistics are hashed, since a cache directory's name drops signs and separators."""
        filter_name, _, statistics = self.spec.partition(" ")
        statistics_digest = statistics and hashlib.sha256(statistics.encode()).hexdigest()[:12]
        return f"{filter_name} {statistics_digest}".strip()


LEGACY_PREPROCESSING = Preprocessing(Image.Resampling.BICUBIC)
"""What checkpoints and exports that do not record their preprocessing were trained with."""


def resolve_preprocessing(repository: Repository, spec: str) -> Preprocessing:
    """Parses `spec` or, if it is empty, reads the repository's preprocessing."""
    return Preprocessing.from_spec(spec) if spec else Preprocessing.from_repository(repository)


@functools.cache  # once per process
def _report_missing_config(repository_name: str) -> None:
    log_info(
        f"No {PREPROCESSOR_CONFIG_FILE} is available for {repository_name}. Using the "
        "architecture's defaults: Lanczos resampling, mean 0.5 and std 0.5."
    )


def _to_channels(values: Any) -> tuple[float, ...]:
    """Broadcasts one value, or three, to the RGB channels."""
    channels = np.ravel(values).astype(float).tolist()
    if len(channels) not in (1, 3):
        raise ValueError(f"mean and std must have 1 or 3 values, not {channels}")
    return tuple(channels * (3 // len(channels)))
