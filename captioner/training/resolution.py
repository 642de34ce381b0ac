"""Resolves a user's config to the one that a run trains with and records.

`resolve_config` does everything that needs no data. `adapt_config_to_data` follows once the
training split is loaded. Neither changes a config that it has already processed.
"""

import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from captioner.config import (
    ENCODERS,
    MODEL_KINDS,
    PRETRAINED,
    Config,
    Stage,
    plugins,
    validate_config,
)
from captioner.config.stages import AUTO, LOSS, OBJECTIVES, OnCandidates
from captioner.data.readers.tfds import TFDS_PREFIX
from captioner.io.console import log_info
from captioner.io.files import require_local_path
from captioner.metrics.tokenizer import tokenize
from captioner.settings import bind_plugin_settings, override
from captioner.storage import migrations
from captioner.storage.manifest import read_manifest
from captioner.training import stage_graph

MODEL_DATA_FIELDS = ("encoder", "regions", "cut_regions", "features", "max_length")
"""The fields of `Data` that parameters depend on, besides an encoder plugin's settings."""
LONG_CAPTION_WORDS = 35
"""Above this median length, CIDEr-D's Gaussian length penalty (sigma = 6 words) more than halves
the score of a caption whose length is 20% off."""
_AUTO_VALUES = {
    "select_by": ("cider", "rouge_l", LOSS),
    "base_reward": ("cider", "rouge_l"),
    "loss_type": ("reinforce", "grpo"),
}
"""The stage settings that default to `AUTO`, and the values that each can resolve to."""


def resolve_config(config: Config, run_directory: Path, origin: Config | None = None) -> Config:
    """Returns the validated config, with plugin defaults, a pinned base model, and the values that
    `run_directory` recorded for automatic settings. `origin` is the config of `--init_from`."""
    if origin and not config.data.source:
        config = inherit_model(config, origin)
    config = add_plugin_defaults(config)
    validate_config(config)
    recorded = read_manifest(run_directory).settings
    config = migrations.restore_legacy_settings(config, recorded)
    if config.model.is_pretrained:
        from captioner.checkpoints.base_model import pin_base_model  # it imports JAX

        config = dataclasses.replace(config, model=pin_base_model(config.model, recorded))
    started = [name for name in config.stages if (run_directory / name).exists()]
    return override(config, _get_recorded_auto_values(config, started, recorded))


def adapt_config_to_data(
    config: Config, parents: Mapping[str, str], references: Sequence[Sequence[str]]
) -> Config:
    """Returns the config with absolute data paths, which checkpoints store, and with each stage's
    parent, epoch count and automatic settings. `references` are those of the training images."""
    changes: dict[str, Any] = {}
    for field in ("annotations", "images"):
        path = getattr(config.data, field)
        if path and not path.startswith(TFDS_PREFIX):
            changes[f"data.{field}"] = str(require_local_path(path).absolute())

    is_long = has_long_captions(references)
    length_dependent = {}
    for name, stage in config.enabled_stages.items():
        is_small = len(references) < stage.few_images
        changes[f"{name}.start_from"] = parents[name]
        changes[f"{name}.epochs"] = (is_small and stage.epochs_if_few) or stage.epochs
        if stage.select_by == AUTO:
            # Training on rewards usually raises the validation loss, even as captions improve.
            long_selector = "rouge_l" if isinstance(stage, OnCandidates) else LOSS
            length_dependent[f"{name}.select_by"] = long_selector if is_long else "cider"
        if isinstance(stage, OnCandidates) and stage.base_reward == AUTO:
            length_dependent[f"{name}.base_reward"] = "rouge_l" if is_long else "cider"
    if is_long and length_dependent:
        choices = ", ".join(f"{name}={value}" for name, value in length_dependent.items())
        log_info(
            f"The median training caption has over {LONG_CAPTION_WORDS} words, where CIDEr-D "
            f"mostly measures length. Using {choices}."
        )
    return override(config, changes | length_dependent)


def has_long_captions(references: Sequence[Sequence[str]]) -> bool:
    """Estimates the median length from about 1,000 evenly spaced images."""
    sample = references[:: max(1, len(references) // 1000)]
    lengths = [len(tokenize(text)) for image_references in sample for text in image_references]
    return statistics.median(lengths) > LONG_CAPTION_WORDS


def inherit_model(config: Config, origin: Config) -> Config:
    """Returns `config` with the model of `origin`, and with its data unless `config` names any."""
    data = origin.data
    if config.data.source:
        fields = (*MODEL_DATA_FIELDS, "plugin_settings", "split_seed")
        data = dataclasses.replace(config.data, **{name: getattr(data, name) for name in fields})
    return dataclasses.replace(config, model=origin.model, data=data)


def add_plugin_defaults(config: Config) -> Config:
    """Returns the config with every setting of the plugins that it names, and rejects unknown
    settings. A config without plugins imports no JAX, so its flags are quick to validate."""
    stages = {name: _add_objective_defaults(name, stage) for name, stage in config.stages.items()}
    model_defaults, encoder_defaults, metric_defaults = {}, {}, {}
    if config.model.kind not in (*MODEL_KINDS, PRETRAINED):
        from captioner.models.architecture import load_network_class

        model_defaults = plugins.get_plugin_defaults(load_network_class(config.model.kind))
    if config.data.encoder not in ENCODERS:
        encoder = plugins.load_plugin("encoder", config.data.encoder, ENCODERS)
        encoder_defaults = plugins.get_plugin_defaults(encoder) if callable(encoder) else {}
    stage_metrics = {
        name for stage in stages.values() for name in stage_graph.list_stage_metrics(stage)
    }
    if metric_names := sorted({*stage_metrics, *config.sweep.metrics} - {"cider"}):
        from captioner.metrics.scorer import get_metric_defaults

        metric_defaults = get_metric_defaults(metric_names)
    return dataclasses.replace(
        config,
        stages=stages,
        model=bind_plugin_settings(config.model, model_defaults, "--config.model."),
        data=bind_plugin_settings(config.data, encoder_defaults, "--config.data."),
        validation=bind_plugin_settings(config.validation, {}, "--config.validation."),
        sweep=bind_plugin_settings(config.sweep, metric_defaults, "--config.sweep."),
    )


def _add_objective_defaults(name: str, stage: Stage) -> Stage:
    if stage.objective in OBJECTIVES:
        stage_type, defaults = OBJECTIVES[stage.objective], {}
    else:
        objective = stage_graph.load_objective(stage)
        stage_type, defaults = objective.stage_type, plugins.get_plugin_defaults(objective)
    return bind_plugin_settings(stage.convert_to(stage_type), defaults, f"--config.{name}.")


def _get_recorded_auto_values(
    config: Config, stage_names: Sequence[str], recorded: Mapping[str, Any]
) -> dict[str, str]:
    """Only values in `_AUTO_VALUES` are restored, so a stored name never loads a plugin."""
    return {
        f"{name}.{field}": recorded[f"{name}.{field}"]
        for name in stage_names
        for field, values in _AUTO_VALUES.items()
        if getattr(config.stages[name], field, None) == AUTO
        and recorded.get(f"{name}.{field}") in values
    }
