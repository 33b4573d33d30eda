"""Opens users' SQLite files on the pinned SQLite, to read one snapshot or to write a draft."""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NoReturn

import apsw

from quorlite.cli.common.failure import Failure
from quorlite.cli.transfer.tables import Ask
from quorlite.nodes.sqlite import READ_ONLY, connect
from quorlite.protocol.errors import SqlError

# What reading a damaged file raises.
READ_ERRORS = (apsw.Error, UnicodeDecodeError)
# What a row or a definition raises when it is at fault itself, and the disk is not.
REFUSALS = (
    apsw.ConstraintError,
    apsw.MismatchError,
    apsw.SQLError,
    apsw.TooBigError,
    SqlError,
    UnicodeDecodeError,
)
# How long to wait for a program that is committing to the file.
BUSY_MILLISECONDS = 5000

_BLOBS_IN_SCHEMA = (
    "SELECT 1 FROM sqlite_master "
    "WHERE 'blob' IN (typeof(type), typeof(name), typeof(tbl_name), typeof(sql))"
)


@contextmanager
def snapshot_of(path: Path) -> Iterator[apsw.Connection]:
    """Open a file read-only, in one transaction, so that its stored columns can be read.

    Its schema may name functions and collations that only the program which wrote it has.
    """
    with closing(connect(path.resolve(), READ_ONLY)) as connection:
        connection.set_busy_timeout(BUSY_MILLISECONDS)
        connection.collation_needed(_stand_in_for_collation)
        connection.execute("BEGIN")
        _load_schema(connection)
        # SQLite reads a blob there as text, and one flipped bit turns text into a blob.
        if connection.execute(_BLOBS_IN_SCHEMA).fetchall():
            raise apsw.CorruptError("malformed database schema")
        yield connection


def _stand_in_for_collation(connection: apsw.Connection, name: str) -> None:
    """Define a missing collation, since SQLite will not scan a table without its key's."""
    connection.create_collation(name, lambda one, other: (one > other) - (one < other))


def _load_schema(connection: apsw.Connection) -> None:
    """Read the schema, hiding each built-in function that it uses in another form than SQLite's.

    SQLite puts up with an unknown function there, but takes ICU's `lower(a, b)` for damage.
    """
    hidden = set()
    while True:
        try:
            connection.execute("SELECT count(*) FROM sqlite_master").fetchall()
            return
        except apsw.CorruptError as error:
            named = re.search(r"function (\w+)\(\)$", str(error))
            if not named or named[1] in hidden:
                raise
            hidden.add(named[1])
            connection.create_scalar_function(named[1], _missing_function, deterministic=True)


def _missing_function(*_arguments: object) -> NoReturn:
    raise apsw.SQLError("it needs a function that this SQLite lacks")


@contextmanager
def new_database(draft: Path) -> Iterator[apsw.Connection]:
    """Fill an empty file in one transaction."""
    try:
        with closing(connect(draft)) as copy:
            # An unfinished file is thrown away, so the journal serves only savepoints.
            copy.pragma("journal_mode", "MEMORY")
            copy.pragma("synchronous", "OFF")
            copy.execute("BEGIN")
            yield copy
            copy.execute("COMMIT")
    except apsw.Error as error:
        raise Failure(f"SQLite could not write the file: {error}.") from error


def create(connection: apsw.Connection, definition: str) -> None:
    """Run one definition that came from outside. APSW would also run whatever follows it."""
    cursor = connection.cursor()
    cursor.exec_trace = lambda _cursor, first_statement, _bindings: first_statement == definition
    if "\0" in definition:
        raise SqlError("its definition has a NUL character")
    try:
        cursor.execute(definition)
    except apsw.ExecTraceAbort:
        raise SqlError("its definition is more than one statement") from None


def asking(connection: apsw.Connection) -> Ask:
    return lambda sql, params: connection.execute(sql, params).fetchall()


def reason_for(error: BaseException) -> str:
    """Give one of READ_ERRORS or REFUSALS as part of a sentence."""
    return "it has text that is not UTF-8" if isinstance(error, UnicodeError) else str(error)
