"""Ends a command that cannot do its job, with a sentence on standard error and a status."""

import click

from quorlite.cli.common.interrupts import Interrupted
from quorlite.cli.common.terminal import printable
from quorlite.protocol.errors import NOTHING_WRITTEN, QuorliteError, StartupError

# These are the user's or the machine's to mend. Anything else is a bug, and keeps its traceback.
EXPECTED_ERRORS = (QuorliteError, StartupError, OSError, Interrupted)


class Failure(click.ClickException):
    """Ends a command with this message. One that a signal caused gets that signal's status."""

    def __init__(self, message: str, cause: BaseException | None = None) -> None:
        super().__init__(printable(message))
        if isinstance(cause, Interrupted):
            self.exit_code = 128 + cause.signal_number  # type: ignore[misc]


def describe(error: BaseException) -> str:
    if isinstance(error, BrokenPipeError):
        return "The pipe was closed before all of the output was written."
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return str(error).removesuffix(".") + "."


def cause_of(error: BaseException) -> str:
    """Describe an error of one request, for a command that has written more than that request."""
    return describe(error).removesuffix(" " + NOTHING_WRITTEN)
