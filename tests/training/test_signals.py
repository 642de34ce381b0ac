import signal
import subprocess
import time

from captioner.training.run import train
from tests.tiny import TRAIN, assert_same_run, make_tiny_config, make_tiny_flags


def test_a_run_resumed_after_each_signal_equals_an_uninterrupted_run(
    trained_run, scenes, tmp_path, no_sweep
):
    command = [*TRAIN, *make_tiny_flags(scenes), f"--workdir={tmp_path}"]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    # Each signal is sent as soon as a step's directory appears, which is during its save.
    interruptions = [
        ("xe/5*", signal.SIGKILL),
        ("xe/10*", signal.SIGINT),
        ("scst/4*", signal.SIGTERM),
    ]
    for pattern, signal_number in interruptions:
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            while process.poll() is None and not any(tmp_path.glob(pattern)):
                time.sleep(0.002)
            process.send_signal(signal_number)
            stderr = process.communicate()[1]
        assert process.returncode == (130 if signal_number == signal.SIGINT else -signal_number), (
            stderr
        )
        assert "Traceback" not in stderr and "Warning" not in stderr
    train(make_tiny_config(scenes), tmp_path)
    assert_same_run(tmp_path, trained_run)
