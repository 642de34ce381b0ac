"""Flag parsing through absl, with flags generated from config dataclasses."""

import difflib
import textwrap
from collections.abc import Collection, Sequence
from typing import Any

from absl import flags

from captioner.config import Scoring
from captioner.errors import InputError
from captioner.io.files import require_local_path
from captioner.settings import bind_plugin_settings, check_values, iterate_settings, override


class ListParser(flags.ArgumentParser):
    """Parses comma-separated numbers or names into a tuple."""

    def __init__(self, item_type: type):
        self._item_type = item_type

    def parse(self, argument: str) -> tuple:
        text = argument.strip("()[] ")
        items = text.split(",") if self._item_type is str else text.replace(",", " ").split()
        return tuple(self._item_type(item.strip()) for item in items if item.strip())


def define_settings(
    values: flags.FlagValues, section: Any, prefix: str = "", without: Collection[str] = ()
) -> None:
    """Defines a flag, with default None, for each setting of `section` that is not in `without`."""
    parsers: dict[type, Any] = {int: flags.IntegerParser(), float: flags.FloatParser()}
    parsers[str] = flags.ArgumentParser()
    for entry in iterate_settings(section, prefix):
        if entry.name in without:
            continue
        if entry.name in values:
            raise InputError(f"--{entry.name} is a built-in flag. Rename the plugin's parameter.")
        is_tuple = isinstance(entry.default, tuple)
        default_text = ",".join(map(str, entry.value)) if is_tuple else entry.value
        choices_text = f"({' or '.join(entry.choices)}) " if entry.choices else ""
        help_text = f"{entry.help_text} {choices_text}[{default_text}]"
        if entry.value_type is bool:
            flags.DEFINE_boolean(entry.name, None, help_text, values)
        else:
            parser: Any = ListParser(entry.value_type) if is_tuple else parsers[entry.value_type]
            flags.DEFINE(parser, entry.name, None, help_text, values)


def get_flag_overrides(values: flags.FlagValues, section: Any, prefix: str = "") -> dict[str, Any]:
    """Returns the settings of `section` that were passed as flags, by dotted name."""
    names = [entry.name for entry in iterate_settings(section) if prefix + entry.name in values]
    flag_values = {name: values[prefix + name].value for name in names}
    return {name: value for name, value in flag_values.items() if value is not None}


def apply_flag_overrides[Section](
    values: flags.FlagValues, section: Section, without: Collection[str] = ()
) -> Section:
    """Returns `section` overridden by the flags that are not in `without`, and validated."""
    changes = get_flag_overrides(values, section)
    section = override(section, {name: changes[name] for name in changes.keys() - without})
    check_values(section, "--")
    return section


def peek_flags(arguments: Sequence[str]) -> dict[str, str]:
    """Returns each flag's raw text before parsing, since a plugin that it names adds flags."""
    raw_values = {}
    for argument, next_argument in zip(arguments, [*arguments[1:], ""], strict=False):
        if argument.startswith("-"):
            name, equals_sign, value = argument.lstrip("-").partition("=")
            raw_values[name] = value if equals_sign else next_argument
    return raw_values


def bind_metric_settings[Section](section: Section, arguments: Sequence[str]) -> Section:
    """Returns a `Scoring` with the plugin settings of the `--metrics` and `--utility` flags.

    Pass the result to `define_settings`, and after parsing to `apply_flag_overrides`.
    """
    assert isinstance(section, Scoring)
    raw_values = peek_flags(arguments)
    section = override(section, {"metrics": ListParser(str).parse(raw_values.get("metrics", ""))})
    if not (names := [*section.metrics, *ListParser(str).parse(raw_values.get("utility", ""))]):
        return section

    from captioner.metrics.scorer import get_metric_defaults

    return bind_plugin_settings(section, get_metric_defaults(names), "--")


def define_code_flag(values: flags.FlagValues) -> None:
    help_text = "A plugin file with the checkpoint's model or encoder. No other file is executed."
    flags.DEFINE_multi_string("code", [], help_text, values)


def parse_flags(
    values: flags.FlagValues,
    arguments: Sequence[str],
    usage: str = "",
    takes_paths: bool = False,
    known_only: bool = False,
) -> list[str]:
    """Parses `arguments` into `values`, and returns the positional arguments.

    With `known_only`, `--help` and undefined flags are ignored.
    """
    if {"--help", "-h"} & set(arguments) and not known_only:
        _print_help(values, usage)
        raise SystemExit
    try:
        paths = values(["captioner", *arguments], known_only)[1:]
    except flags.UnrecognizedFlagError as error:
        similar = difflib.get_close_matches(error.flagname, list(values), 1)
        similar = similar or [name for name in values if name.endswith(f".{error.flagname}")]
        hint = f"Did you mean --{similar[0]}?" if similar else "--help lists all flags."
        raise InputError(f"There is no flag --{error.flagname}. {hint}") from error
    except flags.Error as error:
        raise InputError(str(error)) from error
    if paths and not (takes_paths or known_only):
        raise InputError(f"Unexpected argument {paths[0]!r}. Flags have the form --name=value.")
    for text in [*paths, *peek_flags(arguments).values()]:
        require_local_path(text)
    return paths


def _print_help(values: flags.FlagValues, usage: str) -> None:
    print(textwrap.dedent(usage).strip() + "\n")
    indent = " " * 34
    for name in values:
        text = textwrap.fill(
            values[name].help, 100, initial_indent=indent, subsequent_indent=indent
        )
        print(f"  --{name:<29} {text.lstrip()}")


def require_flags(values: flags.FlagValues, *names: str) -> None:
    for name in names:
        if not values[name].value:
            raise InputError(f"--{name} is required. {values[name].help}")
