"""Ctrl-C, SIGTERM and a closed terminal all end a command the same way: by unwinding it."""

import signal
from types import FrameType


class Interrupted(KeyboardInterrupt):
    def __init__(self, signal_number: int) -> None:
        super().__init__(f"Stopped by {signal.Signals(signal_number).name}.")
        self.signal_number = signal_number


def unwind_on_signals() -> None:
    interrupted = False

    def interrupt(signal_number: int, _frame: FrameType | None) -> None:
        nonlocal interrupted
        # A second signal would cut short the cleaning up that the first began.
        if not interrupted:
            interrupted = True
            raise Interrupted(signal_number)

    signal.signal(signal.SIGINT, interrupt)
    signal.signal(signal.SIGTERM, interrupt)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As nohup leaves it.
        signal.signal(signal.SIGHUP, interrupt)
