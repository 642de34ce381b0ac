"""Handles SIGTERM, which schedulers send before they preempt a machine."""

import contextlib
import signal
import threading
from collections.abc import Callable, Generator

from captioner.io.console import log_info


@contextlib.contextmanager
def defer_sigterm() -> Generator[Callable[[], bool]]:
    """Defers SIGTERM until the block ends, and yields a function that returns whether it has been
    received. A handler that the program installed is left in place."""
    received = threading.Event()
    is_main_thread = threading.current_thread() is threading.main_thread()
    installs_handler = is_main_thread and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    if installs_handler:
        signal.signal(signal.SIGTERM, lambda *_: received.set())
    try:
        yield received.is_set
    finally:
        if installs_handler:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if received.is_set():
        terminate_process()


def terminate_process() -> None:
    log_info("\nSaved a checkpoint and stopped on SIGTERM. Run the same command to resume.")
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)
