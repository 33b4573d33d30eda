"""Ctrl-C, SIGTERM and a closed terminal all end a command the same way: by unwinding it."""

import math
import signal
import time
from types import FrameType

CLEANING_UP_SECONDS = 15


class Interrupted(KeyboardInterrupt):
    """Unwinds a command that has been sent a signal."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(f"Stopped by {signal.Signals(signal_number).name}.")
        self.signal_number = signal_number


def unwind_on_signals() -> None:
    interrupted_at = -math.inf

    def interrupt(signal_number: int, _frame: FrameType | None) -> None:
        nonlocal interrupted_at
        # A second signal would cut short the cleaning up that the first began. But the first is
        # lost if it falls in a finalizer or a callback of SQLite's, so a later one counts.
        if time.monotonic() > interrupted_at + CLEANING_UP_SECONDS:
            interrupted_at = time.monotonic()
            raise Interrupted(signal_number)

    signal.signal(signal.SIGINT, interrupt)
    signal.signal(signal.SIGTERM, interrupt)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As nohup leaves it.
        signal.signal(signal.SIGHUP, interrupt)
