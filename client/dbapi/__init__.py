"""Stands in for Python's `sqlite3`, with a cluster in the place of the file. It follows PEP 249.

What does not touch a database, such as `Row` and the adapters, is `sqlite3`'s own.
"""

import sqlite3
from collections.abc import Sequence
from sqlite3 import (
    PARSE_COLNAMES,
    PARSE_DECLTYPES,
    PrepareProtocol,
    Row,
    adapt,
    adapters,
    complete_statement,
    converters,
    enable_callback_tracebacks,
    register_adapter,
    register_converter,
)
from typing import Any

import apsw

from quorlite.dbapi._connection import Connection
from quorlite.dbapi._cursor import Cursor
from quorlite.dbapi._errors import (
    DatabaseError,
    DataError,
    Error,
    IntegrityError,
    InterfaceError,
    InternalError,
    NotSupportedError,
    OperationalError,
    ProgrammingError,
    Warning,
)
from quorlite.dbapi._session import LEGACY_TRANSACTION_CONTROL
from quorlite.dbapi._types import (
    BINARY,
    DATETIME,
    NUMBER,
    ROWID,
    STRING,
    Binary,
    Date,
    DateFromTicks,
    Time,
    TimeFromTicks,
    Timestamp,
    TimestampFromTicks,
)

__all__ = [
    "BINARY",
    "DATETIME",
    "LEGACY_TRANSACTION_CONTROL",
    "NUMBER",
    "PARSE_COLNAMES",
    "PARSE_DECLTYPES",
    "ROWID",
    "STRING",
    "Binary",
    "Connection",
    "Cursor",
    "DataError",
    "DatabaseError",
    "Date",
    "DateFromTicks",
    "Error",
    "IntegrityError",
    "InterfaceError",
    "InternalError",
    "NotSupportedError",
    "OperationalError",
    "PrepareProtocol",
    "ProgrammingError",
    "Row",
    "Time",
    "TimeFromTicks",
    "Timestamp",
    "TimestampFromTicks",
    "Warning",
    "adapt",
    "adapters",
    "apilevel",
    "complete_statement",
    "connect",
    "converters",
    "enable_callback_tracebacks",
    "paramstyle",
    "register_adapter",
    "register_converter",
    "sqlite_version",
    "sqlite_version_info",
    "threadsafety",
]

apilevel = "2.0"
threadsafety = 3
paramstyle = "qmark"
# The nodes of this release run the SQLite that its pinned APSW carries.
sqlite_version = apsw.sqlite_lib_version()
sqlite_version_info = tuple(map(int, sqlite_version.split(".")))


def connect(
    url: str | Sequence[str] | None = None,
    *,
    factory: type[Connection] = Connection,
    **options: Any,
) -> Connection:
    """Connect to a cluster.

    It takes the options of `quorlite.connect`, and `sqlite3`'s `isolation_level`, `autocommit`,
    `detect_types`, `check_same_thread` and `factory`.
    """
    # One of `sqlite3`'s own would take the URL for a file's name, and write there.
    if not (isinstance(factory, type) and issubclass(factory, Connection)):
        raise TypeError(
            f"factory must be a subclass of quorlite.dbapi.Connection, not {factory!r}."
        )
    return factory(url, **options)


def __getattr__(name: str) -> Any:
    """Return SQLite's constants, such as the values of an error's `sqlite_errorcode`."""
    if name.startswith("SQLITE_") and hasattr(sqlite3, name):
        return getattr(sqlite3, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
