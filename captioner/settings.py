"""Config dataclasses: fields with help text and valid ranges, addressed by dotted names."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from captioner.errors import InputError


def declare_setting(
    default: Any, help_text: str, low: float = 0, high: float = math.inf, choices: tuple = ()
) -> Any:
    """Returns a dataclass field that accepts numbers in [`low`, `high`], or one of `choices`."""
    metadata = {"help_text": help_text, "low": low, "high": high, "choices": choices}
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PluginConfig:
    """A config section that names plugins, and holds their settings in addition to its fields."""

    plugin_settings: Mapping[str, Any] = dataclasses.field(default_factory=dict, hash=False)


class Setting(NamedTuple):
    name: str
    """The dotted name, such as `xe.epochs`."""
    value: Any
    default: Any
    help_text: str = "A plugin setting."
    low: float = -math.inf
    high: float = math.inf
    choices: tuple = ()

    @property
    def value_type(self) -> type:
        """The type of the value or, for a tuple, of its items. It is `str` if unknown."""
        if isinstance(self.default, tuple):
            return type(self.default[0]) if self.default else str
        return str if self.default is None else type(self.default)


def iterate_settings(section: Any, prefix: str = "") -> Iterator[Setting]:
    """Yields every setting of `section`, recursively. A mapping's entries count as its fields."""
    for field in dataclasses.fields(section):
        field_value = getattr(section, field.name)
        is_mapping = isinstance(field_value, Mapping)
        entries = field_value if is_mapping else {field.name: field_value}
        for name, value in entries.items():
            if dataclasses.is_dataclass(value):
                yield from iterate_settings(value, f"{prefix}{name}.")
            else:
                default = value if is_mapping else field.default
                yield Setting(prefix + name, value, default, **field.metadata)


def flatten(section: Any, prefix: str = "") -> dict[str, Any]:
    """Returns the value of each setting of `section`, by dotted name."""
    return {entry.name: entry.value for entry in iterate_settings(section, prefix)}


def override[Section: Any](section: Section, changes: Mapping[str, Any]) -> Section:
    """Returns a copy of `section` with `changes`, keyed by dotted name. It loads no plugin.

    >>> from captioner.config import Config
    >>> override(Config(), {"xe.epochs": 3}).xe.epochs
    3
    """
    field_names = {field.name for field in dataclasses.fields(section)}
    nested_changes, replacements = defaultdict(dict), {}
    for name, value in changes.items():
        subsection_name, _, nested_name = name.partition(".")
        value = tuple(value) if isinstance(value, list) else value
        if nested_name:
            nested_changes[subsection_name][nested_name] = value
        elif name in field_names:
            replacements[name] = value
        elif isinstance(section, PluginConfig):
            section = dataclasses.replace(
                section, plugin_settings={**section.plugin_settings, name: value}
            )
        else:
            raise InputError(f"There is no setting {name}.")
    for name, subsection_changes in nested_changes.items():
        subsection = section.get_section(name, subsection_changes)
        replacements[name] = override(subsection, subsection_changes)
    return dataclasses.replace(section, **replacements)


def bind_plugin_settings[Section: Any](
    section: Section, defaults: Mapping[str, Any], prefix: str
) -> Section:
    """Validates the plugin settings of `section` against `defaults`, and adds the missing ones."""
    if reserved_names := defaults.keys() & {field.name for field in dataclasses.fields(section)}:
        raise InputError(
            f"{prefix}{min(reserved_names)} is a built-in setting. Rename the plugin's parameter."
        )
    for name, value in section.plugin_settings.items():
        if name not in defaults:
            raise InputError(f"There is no setting {prefix}{name}.")
        _check_value(Setting(prefix + name, value, defaults[name]))
    return dataclasses.replace(section, plugin_settings={**defaults, **section.plugin_settings})


def check_values(section: Any, prefix: str) -> None:
    """Raises if a setting has the wrong type or is out of range. Messages start with `prefix`."""
    for entry in iterate_settings(section, prefix):
        _check_value(entry)


def _check_value(entry: Setting) -> None:
    name, value, default, _, low, high, choices = entry
    value_type, is_tuple = entry.value_type, isinstance(default, tuple)
    if default is None:
        return
    if is_tuple and not (isinstance(value, tuple) and (value or not default)):
        expected_items = "names" if value_type is str else "one or more numbers"
        raise InputError(f"{name} must be a tuple of {expected_items}, not {value!r}.")
    for item in value if is_tuple else [value]:
        if not isinstance(item, (int, float) if value_type is float else value_type):
            raise InputError(f"{name} must be of type {value_type.__name__}, not {item!r}.")
        if choices and item not in choices:
            raise InputError(f"{name} must be one of {', '.join(choices)}, not {item!r}.")
        if value_type in (int, float) and not (math.isfinite(item) and low <= item <= high):
            bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
            raise InputError(
                f"{name} must be {bounds if low > -math.inf else 'finite'}, not {item}."
            )
