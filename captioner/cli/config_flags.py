"""The `--config` flag, and the `--config.NAME` flags that override its settings."""

from collections.abc import Mapping, Sequence
from typing import Any

from absl import flags

from captioner import config as configs
from captioner.cli.arguments import ListParser, define_settings, get_flag_overrides, peek_flags
from captioner.config import PRETRAINED, PRETRAINED_MODEL_FIELDS, Config
from captioner.config.stages import OBJECTIVES
from captioner.settings import override
from captioner.training.resolution import add_plugin_defaults, inherit_model

_DATA_PATH_SETTINGS = ("data.annotations", "data.images")
_MODEL_PLUGIN_SETTINGS = ("model.kind", "data.encoder")
_STAGE_PLUGIN_FIELDS = ("objective", "select_by", "reward")


def define_config_flags(
    values: flags.FlagValues,
    arguments: Sequence[str],
    presets: Mapping[str, Any],
    origin: Config | None = None,
    default: str | None = None,
) -> Config:
    """Returns the base config, with the stages and plugins that `arguments` name, and defines a
    flag for each of its settings.

    `presets` are the command's overrides, `origin` is the config of `--init_from`, and `default`
    names the config to use without `--config`.
    """
    settings = peek_config_flags(arguments)
    name = peek_flags(arguments).get("config") or default or _infer_config_name(arguments, origin)
    help_text = (
        "Config file, or name of a packaged config. [selected by the data; demo without any]"
    )
    flags.DEFINE_string("config", name, help_text, values)

    config = override(configs.load(name), presets)
    if "data.annotations" in settings:
        config = override(config, {"data.annotations": settings["data.annotations"]})
    if origin:
        config = inherit_model(config, origin)
    config = add_plugin_defaults(override(config, _get_plugin_overrides(settings, config)))
    define_settings(values, config, "config.")
    return config


def apply_config_flags(values: flags.FlagValues, config: Config) -> tuple[str, Config]:
    """Returns the config's name, and the validated config with the parsed flags applied."""
    config = override(config, get_flag_overrides(values, config, "config."))
    configs.validate_config(config)
    return values.config, config


def peek_config_flags(arguments: Sequence[str]) -> dict[str, str]:
    """Returns the unparsed text of each `--config.NAME` flag, by NAME."""
    return {
        flag.partition(".")[2]: text
        for flag, text in peek_flags(arguments).items()
        if flag.startswith(("config.", "noconfig."))
    }


def _infer_config_name(arguments: Sequence[str], origin: Config | None) -> str:
    settings = peek_config_flags(arguments)
    model_kind = settings.get("model.kind") or (origin and origin.model.kind)
    has_pretrained_flag = any(f"model.{field}" in settings for field in PRETRAINED_MODEL_FIELDS)
    if model_kind == PRETRAINED or (not model_kind and has_pretrained_flag):
        return PRETRAINED
    has_data = origin or settings.keys() & _DATA_PATH_SETTINGS
    return "small" if has_data or {"--help", "-h"} & set(arguments) else "demo"


def _get_plugin_overrides(settings: Mapping[str, str], config: Config) -> dict[str, Any]:
    """Returns the overrides that add a stage or a plugin, and therefore more flags."""
    overrides: dict[str, Any] = {
        name: settings[name] for name in _MODEL_PLUGIN_SETTINGS if name in settings
    }
    if "sweep.metrics" in settings:
        overrides["sweep.metrics"] = ListParser(str).parse(settings["sweep.metrics"])
    for name, text in settings.items():
        section, _, field = name.partition(".")
        if section not in config.stages and section in OBJECTIVES:
            overrides.setdefault(f"{section}.objective", section)
        is_stage = section in (*config.stages, *OBJECTIVES) or f"{section}.objective" in settings
        if is_stage and field in _STAGE_PLUGIN_FIELDS:
            overrides[name] = text
    return overrides
