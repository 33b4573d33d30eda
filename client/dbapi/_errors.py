"""Defines the exceptions of `quorlite.dbapi`, and translates the client's errors into them.

Each is a subclass of the one that has its name in `sqlite3`, since libraries catch those.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager

import apsw

from quorlite.protocol import errors


class Warning(sqlite3.Warning):
    """PEP 249 requires this class, and the module never raises it."""


class Error(sqlite3.Error):
    """Every error of this module is one of these. The client's own error is its `__cause__`."""


class InterfaceError(Error, sqlite3.InterfaceError):
    """PEP 249 requires this class, and the module never raises it."""


class DatabaseError(Error, sqlite3.DatabaseError):
    """Every error that the module raises about a database is one of these."""


class DataError(DatabaseError, sqlite3.DataError):
    """This is never raised, since SQLite stores a value of any type in any column."""


class OperationalError(DatabaseError, sqlite3.OperationalError):
    """The statement failed, its transaction was lost, or the cluster could not answer."""


class IntegrityError(DatabaseError, sqlite3.IntegrityError):
    """The statement broke a constraint."""


class InternalError(DatabaseError, sqlite3.InternalError):
    """A node failed through a fault of its own."""


class ProgrammingError(DatabaseError, sqlite3.ProgrammingError):
    """The statement, its parameters or the call is wrong."""


class NotSupportedError(DatabaseError, sqlite3.NotSupportedError):
    """The statement or the call needs a feature that Quorlite lacks."""


class FaultyStatement(OperationalError, ProgrammingError):
    """SQLite refused the statement, as it does for a syntax error or a missing table.

    `sqlite3` calls that an OperationalError, and PEP 249 a ProgrammingError.
    """


# Some libraries, peewee among them, translate a driver's errors by the name of their class.
FaultyStatement.__name__ = OperationalError.__name__

# The first that fits is taken. BUSY is only for what can safely be run again.
_TRANSLATIONS: dict[type[errors.QuorliteError], tuple[type[Error], str]] = {
    errors.ConstraintViolation: (IntegrityError, "CONSTRAINT"),
    errors.SqlError: (FaultyStatement, "ERROR"),
    errors.BadRequest: (ProgrammingError, "MISUSE"),
    errors.Unsupported: (NotSupportedError, "ERROR"),
    errors.RolledBack: (OperationalError, "BUSY"),
    errors.LockNotAvailable: (OperationalError, "BUSY"),
    errors.UnknownTransaction: (OperationalError, "BUSY"),
    errors.Overloaded: (OperationalError, "BUSY"),
    errors.SnapshotTooOld: (OperationalError, "BUSY_SNAPSHOT"),
    errors.Cancelled: (OperationalError, "INTERRUPT"),
    errors.TooLarge: (OperationalError, "TOOBIG"),
    errors.Unauthorized: (OperationalError, "AUTH"),
    errors.Forbidden: (OperationalError, "READONLY"),
    errors.DataLost: (OperationalError, "CORRUPT"),
    errors.Unavailable: (OperationalError, "CANTOPEN"),
    errors.OutcomeUnknown: (OperationalError, "IOERR"),
}
# An error that SQLite did not raise itself may have no code, and is known by its message's start.
_CONSTRAINTS = {
    "UNIQUE constraint": "CONSTRAINT_UNIQUE",
    "NOT NULL constraint": "CONSTRAINT_NOTNULL",
    "CHECK constraint": "CONSTRAINT_CHECK",
    "FOREIGN KEY constraint": "CONSTRAINT_FOREIGNKEY",
    "datatype mismatch": "MISMATCH",
}


@contextmanager
def translating_errors() -> Iterator[None]:
    """Raise the client's errors as this module's."""
    try:
        yield
    except errors.QuorliteError as error:
        raise _translated(error) from error


def _translated(error: errors.QuorliteError) -> Error:
    other = (
        (InternalError, "INTERNAL")
        if type(error) is errors.QuorliteError
        else (OperationalError, "ERROR")
    )
    fitting = (found for kind, found in _TRANSLATIONS.items() if isinstance(error, kind))
    error_type, code = next(fitting, other)
    message = error.message
    if error_type is IntegrityError:
        code = next((name for text, name in _CONSTRAINTS.items() if message.startswith(text)), code)
    # Programs compare messages with SQLite's own, so the details go into a note.
    if isinstance(error, errors.SqlError) and error.place:
        translation = error_type(error.problem)
        translation.add_note("At line {}, column {} of the statement.".format(*error.place))
    elif isinstance(error, errors.Conflict | errors.Deadlock | errors.LockNotAvailable):
        translation = error_type("database is locked")
        translation.add_note(message)
    else:
        translation = error_type(message)
    translation.sqlite_errorname = error.sqlite_code or f"SQLITE_{code}"
    # Python's own list lacks the newer codes, such as SQLITE_CONSTRAINT_DATATYPE.
    translation.sqlite_errorcode = getattr(apsw, translation.sqlite_errorname)
    return translation
