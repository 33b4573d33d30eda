"""Gives each error the result code that SQLite would, for drivers that stand in for SQLite's."""

from quorlite.protocol import errors

# The first that fits is taken. BUSY is only for what can safely be run again.
_CODES: dict[type[errors.QuorliteError], str] = {
    errors.ConstraintViolation: "CONSTRAINT",
    errors.BadRequest: "MISUSE",
    errors.RolledBack: "BUSY",
    errors.LockNotAvailable: "BUSY",
    errors.UnknownTransaction: "BUSY",
    errors.Overloaded: "BUSY",
    errors.SnapshotTooOld: "BUSY_SNAPSHOT",
    errors.Cancelled: "INTERRUPT",
    errors.TooLarge: "TOOBIG",
    errors.Unauthorized: "AUTH",
    errors.Forbidden: "READONLY",
    errors.DataLost: "CORRUPT",
    errors.DiskFull: "FULL",
    errors.Unavailable: "CANTOPEN",
    errors.OutcomeUnknown: "IOERR",
}


def sqlite_code_of(error: errors.QuorliteError) -> str:
    """Return the name of an error's extended result code, such as SQLITE_CONSTRAINT_UNIQUE."""
    if error.sqlite_code:
        return error.sqlite_code
    other = "INTERNAL" if type(error) is errors.QuorliteError else "ERROR"
    code = next((code for kind, code in _CODES.items() if isinstance(error, kind)), other)
    return f"SQLITE_{code}"
