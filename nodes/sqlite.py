"""Opens the one SQLite that all of Quorlite runs on: the build that the pinned APSW carries.

Indexes, unique values and materialized views store what SQLite computed, and builds compute
differently. So nothing here uses Python's `sqlite3`, and `BUILD` is recorded with such data.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import apsw

from quorlite.nodes.functions.table import define_functions
from quorlite.protocol.errors import SqlError
from quorlite.protocol.sql_values import SqlValue

# Two builds with the same name compute the same values. ICU replaces lower(), upper() and LIKE.
BUILD = f"{apsw.sqlite_lib_version()}-{apsw.sqlite3_sourceid().split()[-1][:8]}" + "-icu" * (
    "ENABLE_ICU" in apsw.compile_options
)
# The function and the collation that stand in a definition for one that this build lacks.
DISABLED = "quorlite_disabled"
# What APSW raises: the last three for memory, for a value that is too large, and for bad UTF-8.
SQLITE_FAILURES = (apsw.Error, MemoryError, OverflowError, UnicodeError)

READ_WRITE = apsw.SQLITE_OPEN_READWRITE | apsw.SQLITE_OPEN_CREATE | apsw.SQLITE_OPEN_URI
READ_ONLY = apsw.SQLITE_OPEN_READONLY | apsw.SQLITE_OPEN_URI


def connect(
    target: Path | str = ":memory:",
    flags: int = READ_WRITE,
    vfs: str | None = None,
    cached_statements: int = 100,
) -> apsw.Connection:
    """Open a database that has every function which a stored definition may name.

    The empty name gives a temporary database, which spills to disk and deletes itself.
    """
    name = target.absolute().as_uri() if isinstance(target, Path) else target
    connection = apsw.Connection(name, flags, vfs, cached_statements)
    define_functions(connection)
    define(connection, DISABLED, _disabled_expression, deterministic=True)
    connection.create_collation(DISABLED, _disabled_collation)
    return connection


def define(
    connection: apsw.Connection,
    name: str,
    function: Callable[..., SqlValue],
    arguments: int = -1,
    deterministic: bool = False,
) -> None:
    """Give a connection a function. What that raises comes out of the statement that called it."""
    connection.create_scalar_function(name, function, arguments, deterministic=deterministic)


def _disabled_expression(*arguments: SqlValue) -> NoReturn:
    """Raise for an expression that this build cannot compute, whose text is the first argument."""
    text = str(arguments[0] if arguments else "")[:200]
    raise SqlError(f"no such function or collation in this SQLite, for {text}")


def _disabled_collation(one: str, other: str) -> NoReturn:
    raise SqlError("no such collation sequence in this SQLite, for a column that is compared")
