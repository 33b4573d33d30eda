"""PEP 249's exceptions, and which of them each of the client's errors becomes."""

from collections.abc import Iterator
from contextlib import contextmanager

from quorlite.protocol import errors


class Warning(Exception):
    """Never raised."""


class Error(Exception):
    """Base of every error of this module. The client's own error is its `__cause__`."""


class InterfaceError(Error):
    """Never raised."""


class DatabaseError(Error):
    """Base of the errors below."""


class DataError(DatabaseError):
    """Never raised: SQLite stores a value of any type in any column."""


class OperationalError(DatabaseError):
    """The transaction was rolled back, a limit was passed, or the cluster could not answer."""


class IntegrityError(DatabaseError):
    """The statement broke a constraint."""


class InternalError(DatabaseError):
    """A fault in a node."""


class ProgrammingError(DatabaseError):
    """The statement, its parameters or the call is wrong."""


class NotSupportedError(DatabaseError):
    """The statement needs a feature that Quorlite lacks."""


_TRANSLATIONS: dict[type[errors.QuorliteError], type[Error]] = {
    errors.ConstraintViolation: IntegrityError,
    errors.SqlError: ProgrammingError,
    errors.BadRequest: ProgrammingError,
    errors.Unsupported: NotSupportedError,
    errors.QuorliteError: InternalError,
}


@contextmanager
def translating_errors() -> Iterator[None]:
    try:
        yield
    except errors.QuorliteError as error:
        raise _TRANSLATIONS.get(type(error), OperationalError)(error.message) from error
