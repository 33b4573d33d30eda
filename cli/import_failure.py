"""How an import ends early: with the cause, and then exactly what was written."""

import apsw

from quorlite.cli.batch_writer import NOTHING_WRITTEN
from quorlite.cli.failure import EXPECTED_ERRORS, Failure, describe
from quorlite.cli.rows import BadFile

IMPORT_ERRORS = (*EXPECTED_ERRORS, BadFile, apsw.Error, KeyboardInterrupt)


def import_failure(error: BaseException, file_name: str, written: str) -> Failure:
    # The shell's Ctrl-C is a KeyboardInterrupt with no message.
    cause = describe(error) if str(error) else "Interrupted."
    where = f"{file_name}, " if isinstance(error, BadFile) else ""
    # The cluster says this of one batch, and it would be read as said of the import.
    return Failure(f"{where}{cause.removesuffix(' ' + NOTHING_WRITTEN)} {written}", error)
