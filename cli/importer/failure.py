"""How an import ends early: with the cause, and then exactly what was written."""

import apsw

from quorlite.cli.common.failure import EXPECTED_ERRORS, Failure, describe
from quorlite.cli.formats.rows import BadFile
from quorlite.cli.transfer.batch_writer import NOTHING_WRITTEN

IMPORT_ERRORS = (*EXPECTED_ERRORS, BadFile, apsw.Error, KeyboardInterrupt)


def import_failure(error: BaseException, file_name: str, written: str) -> Failure:
    # The shell's Ctrl-C is a KeyboardInterrupt with no message.
    cause = describe(error) if str(error) else "Interrupted."
    where = f"{file_name}, " if isinstance(error, BadFile) else ""
    # The cluster says this of one batch, and it would be read as said of the import.
    return Failure(f"{where}{cause.removesuffix(' ' + NOTHING_WRITTEN)} {written}", error)
