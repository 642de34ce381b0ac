"""A pretrained captioner's files, on the Hugging Face Hub or in a local directory.

Only data formats such as JSON and safetensors are read, so no code from a repository is executed.
"""

import dataclasses
import functools
import hashlib
import re
from pathlib import Path
from typing import Any

import numpy as np

from captioner.encoders import hub
from captioner.errors import InputError
from captioner.io.files import read_json, require_local_path

CONFIG_FILE, ADAPTER_CONFIG_FILE = "config.json", "adapter_config.json"
WEIGHTS_FILE, SHARD_INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
EXPORT_METADATA_KEY = "captioner"
"""The key in an export's config.json for the settings that `transformers` has no field for."""
EXPORT_FORMAT_VERSION = 2
ARCHITECTURES = ("idefics3", "smolvlm")
_QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")
_SUPPORTED_VALUES = {
    "text_config": {
        "model_type": "llama",
        "hidden_act": "silu",
        "attention_bias": False,
        "mlp_bias": False,
        "rope_scaling": None,
        "rope_type": "default",
    },
    "vision_config": {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6},
}
_DEFAULT_VALUES: dict[str, dict[str, Any]] = {
    "text_config": {
        "hidden_size": 4096,
        "num_attention_heads": 32,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000,
    },
    "vision_config": {"image_size": 224, "patch_size": 32, "num_attention_heads": 16},
}
"""The defaults of `transformers`, which a config may omit."""


def is_repository(name: str | Path) -> bool:
    """Whether `name` is a model directory, or a hub name that cannot be a mistyped path."""
    path = require_local_path(name)
    if any((path / file_name).is_file() for file_name in (CONFIG_FILE, ADAPTER_CONFIG_FILE)):
        return True
    is_hub_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path.as_posix()) is not None
    return is_hub_name and path.parent.name != "runs" and not path.parent.exists()


@functools.lru_cache(4)
def _compute_digest(*paths_and_mtimes: tuple[Path, int]) -> str:
    """Hashes the files' contents. The modification times are only part of the cache key."""
    digest = hashlib.sha256()
    for path, _ in paths_and_mtimes:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:40]


@dataclasses.dataclass(frozen=True)
class Repository:
    name: str
    """A hub name, or an absolute path."""
    revision: str
    """A commit hash, or the digest of a local directory's config and weights."""

    @classmethod
    def open(cls, name: str, revision: str = "") -> "Repository":
        """Resolves `revision`, by default to the latest one, and validates the config."""
        if Path(name).is_dir():
            return cls._open_directory(Path(name).absolute(), revision)
        if not is_repository(name):
            raise InputError(
                f"Base model {name} is neither a directory nor a name on Hugging Face. If it has "
                "moved, pass its new path as --base, or as --config.model.base when training."
            )
        try:
            config_path = Path(hub.fetch_file(name, revision or "main", CONFIG_FILE))
        except hub.MissingFileError:
            cls(name, revision or "main").check_has_no_adapter()
            raise
        repository = cls(name, config_path.parent.name)
        _ = repository.config
        return repository

    @classmethod
    def _open_directory(cls, directory: Path, revision: str) -> "Repository":
        repository = cls(str(directory), "")
        if not repository.has_file(CONFIG_FILE):
            repository.check_has_no_adapter()
        _ = repository.config
        paths = map(repository.fetch_file, (CONFIG_FILE, *repository.shard_files))
        digest = _compute_digest(*((path, path.stat().st_mtime_ns) for path in paths))
        if revision not in ("", digest):
            raise InputError(
                f"Revision mismatch in base model {directory}: expected {revision}, but its "
                f"config and weights have the digest {digest}."
            )
        return cls(repository.name, digest)

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_absolute()

    def fetch_file(self, file_name: str) -> Path:
        if not self.is_local:
            return Path(hub.fetch_file(self.name, self.revision, file_name))
        if not self.has_file(file_name):
            raise InputError(f"{self.name} has no {file_name}.")
        return Path(self.name, file_name)

    def has_file(self, file_name: str) -> bool:
        if self.is_local:
            return Path(self.name, file_name).is_file()
        return hub.has_file(self.name, self.revision, file_name)

    def read_json(self, file_name: str, optional: bool = False) -> dict[str, Any]:
        """Returns the file's JSON object, or an empty one if an `optional` file is missing."""
        if optional and not self.has_file(file_name):
            return {}
        content = read_json(self.fetch_file(file_name))
        if not isinstance(content, dict):
            raise InputError(f"{file_name} of {self.name} must contain a JSON object.")
        return content

    def read_tensors(self, prefix: str = "") -> dict[str, np.ndarray]:
        """Returns the tensors whose names start with `prefix`, with `prefix` removed."""
        shards = (hub.read_tensors(self.fetch_file(name), prefix) for name in self.shard_files)
        return {name: tensor for shard in shards for name, tensor in shard.items()}

    def check_has_no_adapter(self) -> None:
        """`transformers` applies a PEFT adapter, so loading without it would be another model."""
        if self.has_file(ADAPTER_CONFIG_FILE):
            raise InputError(
                f"{self.name} has {ADAPTER_CONFIG_FILE}, and PEFT adapters are not supported. "
                "Merge the adapter with PEFT's merge_and_unload(), and save the merged model in a "
                "new directory."
            )

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        """The validated config.json, with defaults filled in."""
        config = self.read_json(CONFIG_FILE)
        config.setdefault("scale_factor", 2)
        if (model_type := config.get("model_type")) not in ARCHITECTURES:
            raise InputError(
                f"{self.name} has the unsupported architecture {model_type}. Supported: "
                f"{' and '.join(ARCHITECTURES)}, as in HuggingFaceTB/SmolVLM-256M-Instruct."
            )
        self._check_is_not_quantized(config)
        for section_name in _SUPPORTED_VALUES:
            section = _DEFAULT_VALUES[section_name] | (config.get(section_name) or {})
            config[section_name] = section | (section.get("rope_parameters") or {})
            self._check_section(section_name, config[section_name])

        metadata = config.setdefault(EXPORT_METADATA_KEY, {})
        if metadata.get("format_version", 1) not in range(1, EXPORT_FORMAT_VERSION + 1):
            raise InputError(
                f"{self.name} has export format {metadata['format_version']}: it needs a newer "
                "captioner."
            )
        if "tile" in metadata:  # `image_size` describes the export's upsampled position table
            config["vision_config"]["image_size"] = metadata["tile"]
        return config

    @property
    def export_metadata(self) -> dict[str, Any]:
        """Empty unless `captioner eval export` wrote the repository."""
        return self.config[EXPORT_METADATA_KEY]

    @functools.cached_property
    def shard_files(self) -> list[str]:
        if self.has_file(WEIGHTS_FILE):
            return [WEIGHTS_FILE]
        if not self.has_file(SHARD_INDEX_FILE):
            location = "" if self.is_local else " that is cached or can be downloaded"
            raise InputError(
                f"{self.name} has no {WEIGHTS_FILE}{location}. Pickle formats are not loaded, "
                "since they can run code."
            )
        weight_map = self.read_json(SHARD_INDEX_FILE)["weight_map"]
        return sorted({Path(file_name).name for file_name in weight_map.values()})

    def _check_is_not_quantized(self, section: dict[str, Any], prefix: str = "") -> None:
        for key in _QUANTIZATION_KEYS:
            if section.get(key):
                raise InputError(
                    f"{self.name} has {prefix}{key} in {CONFIG_FILE}, and quantized weights are "
                    "not supported. Load the unquantized model; --precision=int8 quantizes it."
                )

    def _check_section(self, section_name: str, section: dict[str, Any]) -> None:
        self._check_is_not_quantized(section, f"{section_name}.")
        for key in _DEFAULT_VALUES[section_name]:
            if isinstance(section[key], str):
                raise InputError(
                    f"{section_name}.{key} of {self.name} must be a number, not {section[key]!r}."
                )
        for key, supported in _SUPPORTED_VALUES[section_name].items():
            if section.get(key, supported) != supported:
                raise InputError(
                    f"{self.name} has {section_name}.{key} {section[key]}, but only {supported} "
                    "is supported."
                )
