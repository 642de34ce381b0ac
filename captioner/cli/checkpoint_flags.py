"""The flags that select checkpoints and their data, shared by the commands that decode."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from absl import flags

from captioner import runtime
from captioner.cli.arguments import define_code_flag, define_settings
from captioner.config import INFERENCE_FIELDS, INFERENCE_PRECISIONS, Data, Model
from captioner.errors import InputError
from captioner.settings import flatten, override

if TYPE_CHECKING:  # these import JAX, which is slow
    from captioner.checkpoints import Checkpoint
    from captioner.data.dataset import Split
    from captioner.evaluation.evaluated_models import ModelsByName

_READER_FIELDS = ("images", "image_column", "caption_column", "array_names", "sidecar_captions")
"""The fields of `Data` that --annotations resets."""
_DATA_FLAGS = (*_READER_FIELDS, "near_duplicates")


def define_checkpoint_flags(flag_values: flags.FlagValues) -> None:
    help_text = "A workdir, a stage, one step, or a pretrained model. The flag may be repeated."
    flags.DEFINE_multi_string("checkpoint", None, help_text, flag_values)
    flags.DEFINE_boolean("ensemble", False, "Decode the checkpoints as one ensemble.", flag_values)
    define_code_flag(flag_values)
    flags.DEFINE_string("annotations", None, "Data to use instead of the run's.", flag_values)
    define_settings(flag_values, Data(), without=flatten(Data()).keys() - _DATA_FLAGS)
    define_settings(flag_values, Model(), without=flatten(Model()).keys() - INFERENCE_FIELDS)
    help_text = "A fixed token limit for a pretrained model. [raised until the caption ends]"
    flags.DEFINE_integer("max_length", None, help_text, flag_values=flag_values)
    help_text = "Precision of matmul operands. int8 quantizes the decoder. [as in training]"
    flags.DEFINE_enum("precision", None, INFERENCE_PRECISIONS, help_text, flag_values)


def load_checkpoints(flag_values: flags.FlagValues) -> "ModelsByName":
    """Returns each --checkpoint under its name or, with --ensemble, all under one name."""
    from captioner import checkpoints
    from captioner.checkpoints.pretrained import override_inference_settings

    runtime.configure_jax()
    overrides = _get_given_values(flag_values, INFERENCE_FIELDS)
    loaded = {}
    for name in flag_values.checkpoint:
        checkpoint = checkpoints.load(name, flag_values.code)
        if checkpoint.config.model.is_pretrained:
            checkpoint = override_inference_settings(checkpoint, **overrides)
        checkpoint = _relocate_data(checkpoint, _resolve_data(flag_values, checkpoint.config.data))
        config = override(checkpoint.config, _get_given_values(flag_values, ["precision"]))
        loaded[name] = dataclasses.replace(checkpoint, config=config)
    if overrides and not any(member.config.model.is_pretrained for member in loaded.values()):
        raise InputError(f"--{min(overrides)} is for a pretrained model, and no checkpoint is one.")
    if flag_values.ensemble:
        return {" + ".join(loaded): list(loaded.values())}
    return {name: [checkpoint] for name, checkpoint in loaded.items()}


def load_checkpoints_and_split(
    flag_values: flags.FlagValues, split_name: str
) -> tuple["ModelsByName", "Split"]:
    from captioner.data.dataset import load_splits
    from captioner.models.factory import get_feature_cache

    models = load_checkpoints(flag_values)
    configs = [member.config for members in models.values() for member in members]
    data_configs = [_resolve_data(flag_values, config.data) for config in configs]
    data_configs = [data for data in data_configs if data.source]
    if not data_configs:
        raise InputError("A pretrained model has no data to evaluate on: add --annotations=FILE.")
    if len({data.source for data in data_configs}) > 1:
        raise InputError("The checkpoints were trained on different data: add --annotations=FILE.")
    splits = load_splits(data_configs[0], [split_name], get_feature_cache(configs[0]))
    return models, splits[split_name]


def _get_given_values(flag_values: flags.FlagValues, names: Iterable[str]) -> dict[str, Any]:
    values = {name: flag_values[name].value for name in names}
    return {name: value for name, value in values.items() if value is not None}


def _resolve_data(flag_values: flags.FlagValues, training_data: Data) -> Data:
    """Returns a checkpoint's `training_data`, with the data flags applied."""
    overrides = _get_given_values(flag_values, _DATA_FLAGS)
    if not flag_values.annotations:
        return override(training_data, overrides)
    reset_fields = [*_READER_FIELDS, "first_train", "first_val"]
    training_path = Path(training_data.annotations)
    is_same_path = training_path.resolve() == Path(flag_values.annotations).resolve()
    if training_path.exists() and not is_same_path:  # other data, rather than data that has moved
        reset_fields.append("rules_version")
    defaults = {name: getattr(Data(), name) for name in reset_fields}
    return override(training_data, defaults | overrides | {"annotations": flag_values.annotations})


def _relocate_data(checkpoint: "Checkpoint", data: Data) -> "Checkpoint":
    """Uses `data` to rebuild a missing history, and in place of annotations that have moved."""
    from captioner.checkpoints.backfill import backfill_training_digest

    if data == checkpoint.config.data:
        return checkpoint
    checkpoint = backfill_training_digest(checkpoint, data)
    if checkpoint.history and not Path(checkpoint.config.data.annotations).exists():
        config = dataclasses.replace(checkpoint.config, data=data)
        return dataclasses.replace(checkpoint, config=config)
    return checkpoint
