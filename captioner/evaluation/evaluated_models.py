"""The models of a sweep or an error analysis, their held-out images and their output directory."""

import contextlib
import hashlib
import importlib.metadata
import shutil
from collections.abc import Generator, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from captioner.checkpoints import Checkpoint
from captioner.checkpoints.backfill import backfill_training_digest
from captioner.config import Sweep, plugins
from captioner.config.search import DEFAULT_OPTIONS, SWEPT_OPTIONS, Options
from captioner.data.dataset import Split
from captioner.errors import InputError
from captioner.io.console import log_info
from captioner.runtime import precision, sharding
from captioner.settings import flatten
from captioner.storage import migrations, workdir
from captioner.storage.manifest import (
    WEIGHT_DIGESTS_KEY,
    Manifest,
    format_split_digest_key,
    read_manifest,
    write_manifest,
)
from captioner.storage.training_digest import TrainingDataDigest

ModelsByName = Mapping[str, Sequence[Checkpoint]]
"""Display names, each with one checkpoint or with the members of an ensemble."""


def get_model_columns(name: str, members: Sequence[Checkpoint]) -> dict[str, str]:
    """Returns the columns that identify the model of a result row."""
    return {
        "checkpoint": name,
        "stage": "+".join(member.stage for member in members),
        "step": "+".join(str(member.step) for member in members),
        "weights_digest": "+".join(member.digest for member in members),
    }


def find_first_identical_models(models: ModelsByName) -> list[int]:
    """Returns, for each model, the index of the first identical model.

    A stage that never improved on its initial weights is identical to its parent stage.
    """
    identities = [
        [(member.digest, member.config, member.vocabulary, member.max_length) for member in members]
        for members in models.values()
    ]
    return [identities.index(identity) for identity in identities]


def backfill_training_digests(models: ModelsByName) -> ModelsByName:
    """Returns `models` with missing training histories reconstructed where possible."""
    return {
        name: [backfill_training_digest(member) for member in members]
        for name, members in models.items()
    }


def exclude_training_images(models: ModelsByName, split: Split, split_name: str = "test") -> Split:
    """Returns the images that no model trained on, so that all models are scored on one set."""
    histories = []
    for name, members in backfill_training_digests(models).items():
        histories += [member.history for member in members]
        if not all(member.history for member in members):
            log_info(f"{name} does not record its training images, so they cannot be excluded.")
    return exclude_digest_images(histories, split, split_name)


def exclude_digest_images(
    histories: Iterable[TrainingDataDigest | None], split: Split, split_name: str
) -> Split:
    """Returns `split` without the training images of `histories`, unless it is the train split."""
    if split_name == "train":
        return split
    is_trained_on = np.zeros(len(split.ids), bool)
    for history in filter(None, histories):
        is_trained_on |= history.has_images(split)
    if not is_trained_on.any():
        return split
    count = f"{is_trained_on.sum():,} of the {len(split.ids):,} {split_name} images"
    remaining_indices = np.flatnonzero(~is_trained_on).tolist()
    if len(remaining_indices) < 2:
        raise InputError(
            f"{count} are training images or duplicates of them, and scoring needs at least 2 "
            "others. Use the split that the checkpoint was trained with, or other images."
        )
    log_info(f"Leaving out {count}: they are training images or duplicates of them.")
    return split.select_images(remaining_indices)


@contextlib.contextmanager
def acquire_results_directory(
    output_directory: Path | None,
    outputs: Sequence[str],
    models: ModelsByName,
    split: Split,
    settings: dict[str, Any],
    options: Options,
    replace: bool = False,
) -> Generator[Path]:
    """Locks and yields `output_directory`, by default one that is named after the settings.

    `models` may append models to those with stored results. With `replace` they may also differ
    from them, and the results from the first differing model onwards are deleted.
    """
    members = [member for ensemble in models.values() for member in ensemble]
    model_settings = {
        WEIGHT_DIGESTS_KEY: [
            [member.digest for member in ensemble] for ensemble in models.values()
        ],
        "precision": [member.config.precision for member in members],
    }
    split_digest_key = format_split_digest_key()
    plugin_names = [options.utility, *dict.fromkeys(member.config.model.kind for member in members)]
    settings = (
        settings | _flatten_options(options) | {split_digest_key: split.digest} | model_settings
    )
    settings["code"] = "".join(map(plugins.fingerprint_plugin, plugin_names))
    defaults = flatten(Sweep()) | _flatten_options(DEFAULT_OPTIONS) | {"code": ""}
    sources = {
        "checkpoints": list(models),
        "multiplied in": [
            precision.get_arithmetic_name(member.model.precision) for member in members
        ],
        "jax": importlib.metadata.version("jax"),
    }
    settings_digest = hashlib.sha256(repr(settings).encode()).hexdigest()[:8]
    directory = output_directory or Path("runs", f"{Path(outputs[0]).stem}-{settings_digest}")

    with workdir.lock_directory(directory):
        with sharding.acquire_write_access() as is_writer:
            if is_writer:
                stored = read_manifest(directory)
                stale_indices = _find_stale_models(stored, settings)
                unchecked = list(model_settings) if replace or not stale_indices else []
                if workdir.matches_split_digest(stored.get_split_digest(), split):
                    unchecked.append(split_digest_key)
                v1_fingerprints = "".join(map(migrations.compute_v1_fingerprint, plugin_names))
                if stored.settings.get("code") == v1_fingerprints:
                    unchecked.append("code")
                stored_settings = workdir.check_directory(
                    directory, settings, defaults, outputs, unchecked
                )
                # Deleted before the manifest names the new weights, in case of a crash in between.
                for index in stale_indices:
                    for cell in directory.glob(f"cells/{index + 1}-*"):
                        shutil.rmtree(cell)
                manifest = Manifest(
                    main_output=outputs[0], settings=stored_settings | settings, sources=sources
                )
                write_manifest(directory, manifest)
        yield directory


def _find_stale_models(stored: Manifest, settings: Mapping[str, Any]) -> range:
    """Returns the indices of stored models, from the first whose weights or precision differ."""
    stored_digests, member_count = stored.weight_digests, 0
    for index, digests in enumerate(stored_digests):
        member_count += len(digests)
        has_same_weights = [digests] == settings[WEIGHT_DIGESTS_KEY][index : index + 1]
        has_same_precision = (
            stored.settings.get("precision", [])[:member_count]
            == settings["precision"][:member_count]
        )
        if not (has_same_weights and has_same_precision):
            return range(index, len(stored_digests))
    return range(0)


def _flatten_options(options: Options) -> dict[str, Any]:
    """Returns the search options that are constant within an output directory."""
    settings = {
        name: value for name, value in flatten(options).items() if name not in SWEPT_OPTIONS
    }
    return settings | {"utility": plugins.strip_plugin_directory(options.utility)}
