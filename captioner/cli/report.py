"""The `report` and `table` commands."""

from collections.abc import Sequence
from pathlib import Path

from absl import flags

from captioner.cli.arguments import (
    apply_flag_overrides,
    bind_metric_settings,
    define_code_flag,
    define_settings,
    parse_flags,
    require_flags,
)
from captioner.cli.score import define_reference_flags, get_reference_source
from captioner.config import Scoring
from captioner.errors import InputError
from captioner.io.console import log_info


def run_report_command(arguments: Sequence[str]) -> None:
    """Writes tables, figures and an HTML page from workdirs, or directories that contain some.

    captioner eval report runs/a runs/b --out=runs/report
    """
    flag_values = flags.FlagValues()
    flags.DEFINE_string("out", "runs/report", "The output directory. [runs/report]", flag_values)
    define_code_flag(flag_values)
    directories = parse_flags(
        flag_values, arguments, run_report_command.__doc__ or "", takes_paths=True
    )
    if not directories:
        raise InputError("Expected at least one workdir, or a directory that contains workdirs.")
    print(generate_report(directories, Path(flag_values.out), flag_values.code))


def generate_report(
    directories: Sequence[str | Path], output_directory: Path, code: Sequence[str] = ()
) -> Path:
    """Writes the report of the runs in or below `directories`, and returns the HTML page's path.

    `code` lists the plugin files that the gallery may run.
    """
    from captioner.report import sections
    from captioner.report.groups import group_runs_by_settings
    from captioner.report.writer import write_report
    from captioner.storage.runs import find_runs
    from captioner.study import findings

    groups = group_runs_by_settings(
        [run for directory in directories for run in find_runs(directory)]
    )
    if any(map(findings.is_study, groups)):
        return write_report(findings.build_run_report(groups), output_directory, code)
    return write_report(sections.build_run_report(groups), output_directory, code)


def run_table_command(arguments: Sequence[str]) -> None:
    """Writes a paper's main table, with significance marks, as Markdown, LaTeX and CSV.

    captioner eval table runs/a baseline.json --references=annotations.json --out=runs/table

    A workdir gives a row for each stage, at the width and alpha selected on validation. A results
    file gives one row. With only workdirs, --references is needed only for additional metrics.
    """
    flag_values = flags.FlagValues()
    flags.DEFINE_string("out", "runs/table", "The output directory. [runs/table]", flag_values)
    help_text = "The number of the baseline row for significance tests. [1]"
    flags.DEFINE_integer("against", 1, help_text, flag_values=flag_values)
    define_reference_flags(flag_values)
    scoring = bind_metric_settings(Scoring(), arguments)
    define_settings(flag_values, scoring)
    paths = parse_flags(flag_values, arguments, run_table_command.__doc__ or "", takes_paths=True)
    if not paths:
        raise InputError("Expected at least one workdir or results file.")
    scoring = apply_flag_overrides(flag_values, scoring)
    if scoring.metrics:
        require_flags(flag_values, "references")

    from captioner.report import comparison

    rescorer = None
    if flag_values.references:
        rescorer = comparison.Rescorer(get_reference_source(flag_values), scoring)
    systems = comparison.load_systems(list(map(Path, paths)), rescorer)
    comparison_table = comparison.build_comparison_table(systems, flag_values.against)
    markdown_path = comparison.write_table(comparison_table, Path(flag_values.out))
    print(markdown_path.read_text("utf-8"), end="")
    log_info(f"Wrote {', '.join(comparison.OUTPUTS)} in {flag_values.out}.")
