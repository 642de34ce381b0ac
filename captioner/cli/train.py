"""Trains a captioner in stages, by default cross-entropy and then SCST, and sweeps beam widths.

  captioner train                                           the demo, on synthetic scenes
  captioner train --config.data.annotations=captions.csv    your photos

--config.NAME.objective=OBJECTIVE adds a stage, and --help then lists its settings too. Run the same
command to resume. Values in brackets are those of --config, or else of configs/small.py.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from absl import flags

from captioner.cli.arguments import (
    define_code_flag,
    define_settings,
    get_flag_overrides,
    parse_flags,
    peek_flags,
)
from captioner.cli.config_flags import apply_config_flags, define_config_flags, peek_config_flags
from captioner.cli.hosts import define_host_flags, initialize_distributed
from captioner.cli.report import generate_report
from captioner.config import FROM_SCRATCH_DATA_FIELDS, Data, plugins
from captioner.io.console import log_info
from captioner.io.files import require_local_path
from captioner.settings import check_values, override
from captioner.training.resolution import resolve_config

if TYPE_CHECKING:  # it imports JAX, which is slow
    from captioner.checkpoints import Checkpoint


def run_train_command(arguments: Sequence[str], program: str) -> None:
    # The command's flags come first: `--init_from` determines which config flags exist.
    values = _define_command_flags()
    config_arguments = parse_flags(values, arguments, known_only=True)
    is_primary_host = initialize_distributed(values)
    settings = peek_config_flags(config_arguments)
    plugin_names = [settings.get(name, "") for name in ("model.kind", "data.encoder")]
    code = [*plugins.get_plugin_files(*plugin_names), *values.code]
    origin = _load_origin(values.init_from, code)

    recipe = None if origin else _select_recipe(config_arguments, values.workdir)
    config = define_config_flags(
        values, config_arguments, {}, origin.config if origin else None, recipe
    )
    parse_flags(values, config_arguments, __doc__ or "")
    config_name, config = apply_config_flags(values, config)
    is_demo = not config.data.annotations
    if is_demo:
        log_info("This demo's data is synthetic: drawings of shapes, with captions from templates.")

    from captioner.training import run_manifest

    run_directory = require_local_path(values.workdir or Path("runs", Path(config_name).stem))
    config = resolve_config(config, run_directory)
    run_manifest.check_run_settings(run_directory, config)

    from captioner.evaluation.display import print_sweep
    from captioner.training import run

    rows = run.train(config, run_directory, origin, code)
    if is_primary_host:
        print_sweep(rows)
        plugin_files = list(
            map(str, plugins.get_plugin_files(config.model.kind, config.data.encoder))
        )
        report_path = generate_report([run_directory], run_directory / "report", plugin_files)
        print(f"The report is {report_path}")
    if is_demo:
        log_info("These scores are for synthetic scenes. To train on real photos:")
        log_info(f"  {program} --config.data.annotations=captions.csv")


def _define_command_flags() -> flags.FlagValues:
    values = flags.FlagValues()
    flags.DEFINE_string("workdir", None, "Output directory of the run. [runs/CONFIG_NAME]", values)
    help_text = "Checkpoint to initialize from. Its model and data settings become the defaults."
    flags.DEFINE_string("init_from", None, help_text, values)
    define_code_flag(values)
    define_host_flags(values)
    return values


def _select_recipe(arguments: Sequence[str], run_directory: str | None) -> str | None:
    """Returns the packaged config that suits the data, or None if the flags determine the model."""
    settings = peek_config_flags(arguments)
    names_model = any(name.startswith("model.") for name in settings) or any(
        f"data.{field}" in settings for field in FROM_SCRATCH_DATA_FIELDS
    )
    is_determined = names_model or peek_flags(arguments).keys() & {"config", "help", "h"}
    if is_determined or not settings.get("data.annotations"):
        return None

    from captioner.training import recipe

    data_values, prefix = flags.FlagValues(), "config.data."
    define_settings(data_values, Data(), prefix)
    parse_flags(data_values, arguments, known_only=True)
    data = override(Data(), get_flag_overrides(data_values, Data(), prefix))
    check_values(data, f"--{prefix}")
    existing = recipe.find_existing_recipe(data, Path(run_directory) if run_directory else None)
    return existing or recipe.select_recipe(data)


def _load_origin(path: str | None, code: Sequence[str | Path]) -> "Checkpoint | None":
    if not path:
        return None

    from captioner import checkpoints

    return checkpoints.load(path, code)
