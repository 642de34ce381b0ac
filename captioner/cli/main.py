"""The `captioner` command, which `train.py` and `eval.py` call too."""

import io
import sys
from collections.abc import Sequence
from pathlib import Path

from absl import flags

from captioner import runtime
from captioner.cli.check import run_check_command
from captioner.cli.evaluate import run_caption_command, run_errors_command, run_sweep_command
from captioner.cli.export import run_export_command
from captioner.cli.paper import run_paper_command
from captioner.cli.report import run_report_command, run_table_command
from captioner.cli.score import run_agreement_command, run_compare_command, run_score_command
from captioner.cli.study import run_study_command
from captioner.cli.train import run_train_command
from captioner.errors import InputError

EVAL_COMMANDS = {
    "check": run_check_command,
    "sweep": run_sweep_command,
    "errors": run_errors_command,
    "score": run_score_command,
    "compare": run_compare_command,
    "agreement": run_agreement_command,
    "caption": run_caption_command,
    "report": run_report_command,
    "table": run_table_command,
    "export": run_export_command,
}
USAGE = """\
captioner train           train in stages, then sweep beam widths
captioner study           run the beam-width study, and write its report
captioner paper           reproduce a paper's table
captioner eval check      validate a data set before training
captioner eval caption    caption images
captioner eval sweep      score checkpoints across beam widths
captioner eval errors     attribute poor captions to the search or the model
captioner eval score      score a results file
captioner eval compare    test the difference between two sets of captions for significance
captioner eval agreement  correlate metrics with human ratings
captioner eval report     write tables, figures and an HTML page for workdirs
captioner eval table      write a results table for workdirs or result files
captioner eval export     export a fine-tuned model for transformers
captioner --version       print the installed version

Add --help to a command for its flags."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs a command. Invalid input prints a message and exits with status 1."""
    runtime.configure_allocator()
    runtime.disable_gpu_preallocation()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a caption may be outside the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments = sys.argv[1:] if arguments is None else arguments
        _dispatch_command(flags.FlagValues().read_flags_from_files(arguments))
    except (InputError, OSError, flags.Error) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("\nInterrupted. Run the same command to resume.", file=sys.stderr)
        sys.exit(130)


def _dispatch_command(arguments: list[str]) -> None:
    match arguments:
        case ["train", *rest]:
            script = Path(sys.argv[0]).name == "train.py"
            run_train_command(rest, "python train.py" if script else "captioner train")
        case ["study", *rest]:
            run_study_command(rest)
        case ["paper", *rest]:
            run_paper_command(rest)
        case ["eval", command, *rest] if command in EVAL_COMMANDS:
            EVAL_COMMANDS[command](rest)
        case ["--version"] | ["eval", "--version"]:
            from importlib.metadata import version  # slow to import

            print(f"captioner {version('captioner')}")
        case ["--help" | "-h"] | ["eval", "--help" | "-h"]:
            print(USAGE)
        case [] | ["eval"]:
            raise InputError(f"Missing command.\n\n{USAGE}")
        case ["eval", command, *_] | [command, *_]:
            raise InputError(f"There is no command {command!r}.\n\n{USAGE}")
