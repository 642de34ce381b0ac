"""Runs the beam-width study on one data set, and writes its report.

  captioner study --config.data.annotations=dataset.json --workdir=runs/study

It trains the config with each seed, and each other model kind with the first seed. It then sweeps
widths and alphas, and runs the control experiments on the first run. Rerun the command to resume.
Values in brackets are the defaults.
"""

from collections.abc import Sequence
from pathlib import Path

from absl import flags

from captioner.cli.arguments import ListParser, parse_flags
from captioner.cli.config_flags import apply_config_flags, define_config_flags
from captioner.cli.report import generate_report
from captioner.config import MODEL_KINDS, plugins
from captioner.errors import InputError

_SWEEP_GRID = {
    "sweep.beam_sizes": (1, 2, 3, 5, 10, 20, 50, 100),
    "sweep.alphas": (0.0, 0.6, 0.7, 1.0),
}


def run_study_command(arguments: Sequence[str]) -> None:
    values = _define_flags()
    config = define_config_flags(values, arguments, _SWEEP_GRID)
    parse_flags(values, arguments, __doc__ or "")
    if values["config.seed"].present or not values.seeds:
        raise InputError("A study requires a non-empty --seeds=1,2,3, instead of --config.seed.")
    _, config = apply_config_flags(values, config)

    from captioner.study.pipeline import run_study

    study_directory = Path(values.workdir)
    workdirs = run_study(
        config,
        study_directory,
        seeds=values.seeds,
        other_kinds=values.others,
        include_controls=values.controls,
        include_exact_search=values.exact,
        results_directory=Path(values.results) if values.results else None,
    )
    plugin_paths = plugins.get_plugin_files(config.model.kind, config.data.encoder)
    print(generate_report(workdirs, study_directory / "report", list(map(str, plugin_paths))))


def _define_flags() -> flags.FlagValues:
    values = flags.FlagValues()
    flags.DEFINE_string(
        "workdir", "runs/study", "Parent directory of the runs. [runs/study]", values
    )
    flags.DEFINE(
        ListParser(int), "seeds", "1,2,3", "Seeds for the config's model.kind. [1,2,3]", values
    )
    flags.DEFINE_list("others", list(MODEL_KINDS), "Other model kinds to train. [all]", values)
    flags.DEFINE_boolean("controls", True, "Run the control experiments. [True]", values)
    flags.DEFINE_boolean(
        "exact", True, "Run exact search, and the error analysis that requires it. [True]", values
    )
    flags.DEFINE_string("results", None, "Directory in which to publish each run's scores.", values)
    return values
