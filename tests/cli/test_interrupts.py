import signal

import pytest

from quorlite.cli.common import interrupts


def test_a_signal_that_was_swallowed_does_not_make_a_command_unstoppable(monkeypatch):
    handlers = {}
    monkeypatch.setattr(signal, "signal", handlers.__setitem__)
    interrupts.unwind_on_signals()
    terminate = handlers[signal.SIGTERM]
    with pytest.raises(interrupts.Interrupted):
        terminate(signal.SIGTERM, None)
    terminate(signal.SIGTERM, None)
    monkeypatch.setattr(interrupts, "CLEANING_UP_SECONDS", -1)
    with pytest.raises(interrupts.Interrupted):
        terminate(signal.SIGTERM, None)
