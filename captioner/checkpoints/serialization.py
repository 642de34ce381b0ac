"""Converts between a `Checkpoint` and its stored form: JSON metadata, and the arrays `weights`,
`optimizer` and `history`. A stored checkpoint is self-contained."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from captioner.checkpoints import orbax_io
from captioner.checkpoints.checkpoint import Checkpoint
from captioner.config import Config, Data, plugins, serialize_config
from captioner.encoders import load_encoder
from captioner.errors import InputError
from captioner.io.console import log_info
from captioner.models.factory import get_model_encoder
from captioner.models.vocabulary import Vocabulary
from captioner.models.word_model import WordModel
from captioner.settings import check_values, override
from captioner.storage import migrations
from captioner.storage.manifest import read_manifest
from captioner.storage.training_digest import TrainingDataDigest

FORMAT_VERSION = 4
PluginFiles = Sequence[str | Path]
"""The plugin files that a checkpoint's model and encoder may be loaded from."""

_PLUGIN_SETTINGS = ("model.kind", "data.encoder")
"""The only plugins that loading a checkpoint runs."""
_FINGERPRINTS = (plugins.fingerprint_plugin, migrations.compute_v1_fingerprint)


def serialize_checkpoint(
    checkpoint: Checkpoint, opt_state: Any
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the metadata and the arrays to store."""
    config, history = checkpoint.config, checkpoint.history
    tokenizer_names = {function: name for name, function in migrations.TOKENIZERS.items()}
    metadata = {
        "format_version": FORMAT_VERSION,
        "stage": checkpoint.stage,
        "step": checkpoint.step,
        "score": checkpoint.score,
        "config": serialize_config(config),
        "code": plugins.fingerprint_plugin(config.model.kind),
        "encoder": get_model_encoder(config).identity,
        "max_length": checkpoint.max_length,
        "mean_length": history and history.mean_length,
        "tokenizer": tokenizer_names[checkpoint.vocabulary.split_words],
        "words": list(checkpoint.vocabulary.words),
    }
    # NumPy arrays record no sharding, so they load on any devices.
    arrays: dict[str, Any] = jax.device_get(
        {"weights": checkpoint.weights, "optimizer": jax.tree.leaves(opt_state)}
    )
    if history:
        arrays["history"] = history.to_arrays()
    return metadata, arrays


def load_metadata(path: Path) -> dict[str, Any]:
    """Returns a checkpoint's metadata, migrated to the current format."""
    metadata = orbax_io.read_metadata(path)
    with orbax_io.classify_read_errors(path):
        if (version := metadata["format_version"]) <= FORMAT_VERSION:
            return migrations.migrate_checkpoint_record(metadata)
    raise InputError(f"{path} has format version {version}: it needs a newer captioner.")


def load_checkpoint(
    path: Path, code: PluginFiles, with_optimizer: bool
) -> tuple[Checkpoint, list[Any]]:
    """Returns the checkpoint in the step directory `path`, and its optimizer state's leaves."""
    metadata = load_metadata(path)
    names = ["weights"] + ["optimizer"] * with_optimizer
    names += ["history"] * bool(metadata["mean_length"])
    arrays = orbax_io.read_arrays(path, names)

    config = _restore_config(path, metadata["config"], code)
    if not config.model.is_pretrained:
        _check_encoder(path, config.data, metadata["encoder"])
    history_arrays = arrays.get("history")
    tokenize = migrations.TOKENIZERS[metadata["tokenizer"]]
    checkpoint = Checkpoint(
        config=config,
        vocabulary=Vocabulary(tuple(metadata["words"]), tokenize),
        max_length=metadata["max_length"],
        weights=jax.device_put(arrays["weights"]),
        history=history_arrays
        and TrainingDataDigest(**history_arrays, mean_length=metadata["mean_length"]),
        stage=metadata["stage"],
        step=metadata["step"],
        score=metadata["score"],
    )
    if all(fingerprint(config.model.kind) != metadata["code"] for fingerprint in _FINGERPRINTS):
        model = checkpoint.model
        assert isinstance(model, WordModel)
        model.architecture.check_param_shapes(checkpoint.weights, path)
        log_info(f"The code of {config.model.kind} has changed since {path} was saved.")
    return checkpoint, arrays.get("optimizer", [])


def _check_encoder(path: Path, data: Data, expected: str) -> None:
    if all(load_encoder(data, fingerprint).identity != expected for fingerprint in _FINGERPRINTS):
        raise InputError(
            f"{path} was trained on another encoder: expected {expected!r}, but data.encoder "
            f"resolves to {load_encoder(data).identity!r}."
        )


def _restore_config(path: Path, settings: dict[str, Any], code: PluginFiles) -> Config:
    trusted_plugins = {
        name: plugins.resolve_trusted_plugin(settings[name], code, path)
        for name in _PLUGIN_SETTINGS
    }
    config = override(Config(), settings | trusted_plugins)
    check_values(config, f"In {path}, ")
    with contextlib.suppress(InputError):  # the checkpoint need not be in a workdir
        return override(config, _find_moved_paths(path.absolute().parent.parent, config))
    return config


def _find_moved_paths(run_directory: Path, config: Config) -> dict[str, str]:
    """Returns the current paths of data or a base model that have moved. The workdir records those
    that the last training command was given."""
    paths, annotations, base = {}, config.data.annotations, Path(config.model.base)
    if annotations and not Path(annotations).exists():
        sources = read_manifest(run_directory).sources
        names = ("data.annotations", "data.images") if sources else ()
        paths |= {name: sources.get(name, "") for name in names}
    if config.model.is_pretrained and base.is_absolute() and not base.is_dir():
        paths["model.base"] = read_manifest(run_directory).settings.get(
            "model.base", config.model.base
        )
    return paths
