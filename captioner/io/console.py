"""Messages and progress bars. They go to standard error: standard output is for results."""

import sys
import threading
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

tqdm.set_lock(threading.RLock())  # the default multiprocessing lock starts a helper process


def log_info(message: str) -> None:
    """Prints a line above any progress bar."""
    write = tqdm.write if sys.stderr.isatty() else print
    write(message, file=sys.stderr)


def track_progress(items: Iterable | None, title: str, unit: str, **options: Any) -> tqdm:
    """Returns a progress bar, which prints a line every 30 seconds if stderr is not a terminal."""
    if not sys.stderr.isatty():
        line = "{l_bar}{r_bar}\n"
        options |= {
            "bar_format": line,
            "delay": 30,
            "mininterval": 30,
            "maxinterval": 60,
            "position": 0,
        }
    return tqdm(items, title, unit=unit, leave=False, **options)
