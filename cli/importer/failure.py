"""Builds the message of a failed import: the cause, and then exactly what was written."""

import apsw

from quorlite.cli.common.failure import EXPECTED_ERRORS, Failure, cause_of
from quorlite.cli.formats.rows import BadFile

IMPORT_ERRORS = (*EXPECTED_ERRORS, BadFile, apsw.Error, KeyboardInterrupt)


def import_failure(error: BaseException, file_name: str, written: str) -> Failure:
    # The shell's Ctrl-C is a KeyboardInterrupt with no message.
    cause = cause_of(error) if str(error) else "Interrupted."
    where = f"{file_name}, " if isinstance(error, BadFile) else ""
    return Failure(f"{where}{cause} {written}", error)
