"""The `check` command: validates a data set and prints its statistics."""

import json
from collections.abc import Sequence

from absl import flags

from captioner import config
from captioner.cli.arguments import (
    apply_flag_overrides,
    define_settings,
    parse_flags,
    peek_flags,
    require_flags,
)
from captioner.config import ENCODERS, Data, Model, plugins
from captioner.errors import InputError, format_item_list
from captioner.settings import bind_plugin_settings


def run_check_command(arguments: Sequence[str]) -> None:
    """Prints a data set's counts, splits, caption lengths and problems as one JSON object.

    captioner eval check --annotations=captions.csv --images=photos
    """
    flag_values, raw_flags = flags.FlagValues(), peek_flags(arguments)
    help_text = "The training config to check for. [the one that train selects for the data]"
    flags.DEFINE_string("config", None, help_text, flag_values)
    data, model = Data(), None
    if config_name := raw_flags.get("config"):
        training_config = config.load(config_name)
        data, model = training_config.data, training_config.model
    elif {"encoder", "min_word_count"} & raw_flags.keys():  # a pretrained model has neither
        model = Model()
    if (encoder := raw_flags.get("encoder", data.encoder)) not in ENCODERS:
        plugin = plugins.load_plugin("encoder", encoder, ENCODERS)
        data = bind_plugin_settings(
            data, plugins.get_plugin_defaults(plugin) if callable(plugin) else {}, "--"
        )
    define_settings(flag_values, data)
    parse_flags(flag_values, arguments, run_check_command.__doc__ or "")
    if not data.source:
        require_flags(flag_values, "annotations")
    data = apply_flag_overrides(flag_values, data)

    from captioner.training.preflight import build_report

    report = build_report(data, model)
    print(json.dumps(report, indent=1))
    if errors := [problem["message"] for problem in report["problems"] if problem["fatal"]]:
        raise InputError(
            f"Problems that would stop training: {len(errors):,}.{format_item_list(errors, 3)}"
        )
