"""Defines the exceptions of `quorlite.dbapi`, and translates the client's errors into them.

Each is a subclass of the one that has its name in `sqlite3`, since libraries catch those.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager

import apsw

from quorlite.protocol import errors
from quorlite.protocol.sqlite_codes import sqlite_code_of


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

# The first that fits is taken. Any other is an OperationalError, unless it is a node's own fault.
_CLASSES: dict[type[errors.QuorliteError], type[Error]] = {
    errors.ConstraintViolation: IntegrityError,
    errors.SqlError: FaultyStatement,
    errors.BadRequest: ProgrammingError,
    errors.Unsupported: NotSupportedError,
}


@contextmanager
def translating_errors() -> Iterator[None]:
    """Raise the client's errors as this module's."""
    try:
        yield
    except errors.QuorliteError as error:
        raise translated(error) from error


def translated(error: errors.QuorliteError) -> Error:
    other = InternalError if type(error) is errors.QuorliteError else OperationalError
    error_type = next((found for kind, found in _CLASSES.items() if isinstance(error, kind)), other)
    message = error.message
    # Programs compare messages with SQLite's own, so the details go into a note.
    if isinstance(error, errors.SqlError) and error.place:
        translation = error_type(error.problem)
        translation.add_note("At line {}, column {} of the statement.".format(*error.place))
    elif isinstance(error, errors.Conflict | errors.Deadlock | errors.LockNotAvailable):
        translation = error_type("database is locked")
        translation.add_note(message)
    else:
        translation = error_type(message)
    translation.sqlite_errorname = sqlite_code_of(error)
    # Python's own list lacks the newer codes, such as SQLITE_CONSTRAINT_DATATYPE.
    translation.sqlite_errorcode = getattr(apsw, translation.sqlite_errorname)
    return translation
