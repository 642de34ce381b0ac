"""Writes a run's training metrics to `metrics.jsonl` and to TensorBoard event files."""

import contextlib
import json
import time
from collections.abc import Callable, Generator, Mapping
from pathlib import Path

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog  # ty: ignore[missing-module-member]
from tensorboardX.summary import scalar

from captioner.io.files import report_write_errors, write_text
from captioner.runtime import sharding
from captioner.storage.workdir import LOG_FILE_NAME, read_log

LogMetrics = Callable[[int, Mapping[str, float]], None]


@contextlib.contextmanager
def open_log(run_directory: Path, stage: str, first_step: int) -> Generator[LogMetrics]:
    """Yields `log_metrics(step, metrics)`.

    The stage's existing rows from `first_step` on are discarded, since those steps run again.
    """
    if not sharding.is_primary_host():
        yield lambda step, metrics: None
        return
    path = run_directory / LOG_FILE_NAME
    kept_rows = [
        row for row in read_log(run_directory) if row["stage"] != stage or row["step"] < first_step
    ]
    write_text(path, "".join(json.dumps(row) + "\n" for row in kept_rows))

    def log_metrics(step: int, metrics: Mapping[str, float]) -> None:
        with report_write_errors(path), path.open("a") as file:
            file.write(json.dumps({"stage": stage, "step": step, **metrics}) + "\n")
        for name, value in metrics.items():
            writer.write_event(Event(wall_time=time.time(), step=step, summary=scalar(name, value)))
        writer.flush()

    event_directory = run_directory.absolute() / "tensorboard" / stage
    event_directory.mkdir(parents=True, exist_ok=True)
    # `SummaryWriter` starts a process, which warns of leaked resources if a signal ends the run.
    with contextlib.closing(EventsWriter(str(event_directory / "events"))) as writer:
        writer.write_event(Event(step=first_step, session_log=SessionLog(status=SessionLog.START)))
        yield log_metrics
