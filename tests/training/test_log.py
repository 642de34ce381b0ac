import itertools

import pytest

from captioner.storage.workdir import read_log
from captioner.training.log import open_log

event_accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")


def test_resuming_discards_repeated_steps_from_both_logs(tmp_path, monkeypatch):
    clock = itertools.count(2e9)  # an event file's name has its creation time in seconds
    monkeypatch.setattr("time.time", lambda: next(clock))
    for steps, loss in (([0, 1, 2, 3], 5.0), ([2], 4.0)):
        with open_log(tmp_path, "xe", steps[0]) as log_metrics:
            for step in steps:
                log_metrics(step, {"loss": loss})
    accumulator = event_accumulator.EventAccumulator(str(tmp_path / "tensorboard/xe"))
    events = accumulator.Reload().Scalars("loss")
    expected = [(0, 5.0), (1, 5.0), (2, 4.0)]
    assert [(event.step, event.value) for event in events] == expected
    assert [(row["step"], row["loss"]) for row in read_log(tmp_path)] == expected
