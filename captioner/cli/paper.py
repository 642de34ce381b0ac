"""Reproduces a paper's table, with our results next to the published ones. Rerun it to resume.

  captioner paper attention     --config.data.annotations=Flickr8k.token.txt
  captioner paper self_critical --config.data.annotations=dataset_coco.json
  captioner paper coco          --config.data.annotations=dataset_coco.json --puret=captions.json
  captioner paper experts       --config.data.annotations=Flickr8k.token.txt --ratings=FILE

It trains each of the table's systems. A --config flag of `captioner train` applies to all of them.
"""

import importlib
from collections.abc import Sequence
from pathlib import Path

from absl import flags

from captioner.cli.arguments import parse_flags, peek_flags, require_flags
from captioner.cli.config_flags import apply_config_flags, define_config_flags, peek_config_flags
from captioner.config import Config
from captioner.errors import InputError
from captioner.io.console import log_info
from captioner.storage import workdir

FILE_FLAGS_BY_TABLE = {
    "attention": {},
    "self_critical": {},
    "coco": {"puret": "PureT's published captions, in COCO's results format."},
    "experts": {"ratings": "Flickr8k's ExpertAnnotations.txt."},
}
"""Each table's required file flags, with their help texts."""
_UNREPORTED_SETTINGS = (
    "data.annotations",
    "data.images",
    "sweep.metrics",
    "sweep.objects",
    "sweep.synonyms",
)
"""Overrides that do not change a system, and so need no note in the table."""


def run_paper_command(arguments: Sequence[str]) -> None:
    table_name, *arguments = arguments or [""]
    if table_name not in FILE_FLAGS_BY_TABLE:
        if table_name in ("--help", "-h"):
            parse_flags(
                flags.FlagValues(), [table_name], __doc__ or ""
            )  # prints the help and exits
        raise InputError(
            f"The first argument must be a table name ({', '.join(FILE_FLAGS_BY_TABLE)}), "
            f"got {table_name!r}."
        )
    if "config" in peek_flags(arguments):
        raise InputError(
            "--config is not supported: each table defines its systems' configs. Override a "
            "setting with --config.NAME=VALUE."
        )

    from captioner.papers.systems import SMALL, System, train_system
    from captioner.report.comparison import OUTPUTS, write_table

    module = importlib.import_module(f"captioner.papers.{table_name}")
    all_systems: dict[str, System] = module.SYSTEMS
    file_flags = FILE_FLAGS_BY_TABLE[table_name]

    def parse_config(system: System) -> Config:
        system_flags = _define_flags(table_name, list(all_systems))
        config = define_config_flags(
            system_flags, arguments, system.presets, default=system.config_name
        )
        parse_flags(system_flags, arguments, __doc__ or "")
        require_flags(system_flags, "config.data.annotations", *file_flags)
        return apply_config_flags(system_flags, config)[1]

    values = _define_flags(table_name, list(all_systems))
    parse_flags(values, arguments, known_only=True)
    if all_systems and not (values.systems and set(values.systems) <= all_systems.keys()):
        raise InputError(
            f"--systems must be a non-empty subset of {', '.join(all_systems)}, "
            f"got {','.join(values.systems)!r}."
        )
    systems = {name: system for name, system in all_systems.items() if name in values.systems}
    # A table with no systems still needs a config, for its data and metrics.
    configs = list(map(parse_config, systems.values() or [SMALL]))
    input_paths = {flag: Path(getattr(values, flag)) for flag in file_flags}
    for flag, path in input_paths.items():
        if not path.is_file():
            raise InputError(f"File not found: --{flag}={path}.")
    output_directory = Path(values.out or Path(values.workdir, table_name))
    workdir.check_directory(output_directory, {"table": True}, {}, OUTPUTS)

    trained_systems = [
        train_system(system, config, Path(values.workdir, f"{module.DATASET_NAME}-{name}"))
        for (name, system), config in zip(systems.items(), configs, strict=False)
    ]
    table = module.make_table(trained_systems, configs[0], **input_paths)
    if overrides := [
        name for name in peek_config_flags(arguments) if name not in _UNREPORTED_SETTINGS
    ]:
        table.add_note(f"Settings overridden by flags: {', '.join(overrides)}.")
    if skipped_titles := [all_systems[name].title for name in all_systems if name not in systems]:
        table.add_note(f"Not run: {'; '.join(skipped_titles)}.")
    print(write_table(table, output_directory).read_text("utf-8"), end="")
    log_info(f"Wrote {', '.join(OUTPUTS)} in {output_directory}.")


def _define_flags(table_name: str, system_names: Sequence[str]) -> flags.FlagValues:
    values = flags.FlagValues()
    flags.DEFINE_string(
        "workdir", "runs/papers", "Parent directory of the systems' runs. [runs/papers]", values
    )
    flags.DEFINE_string("out", None, "Output directory of the table. [WORKDIR/TABLE]", values)
    flags.DEFINE_list(
        "systems", list(system_names), f"Systems to train. [{','.join(system_names)}]", values
    )
    for flag, help_text in FILE_FLAGS_BY_TABLE[table_name].items():
        flags.DEFINE_string(flag, None, help_text, values)
    return values
