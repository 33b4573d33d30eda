"""PEP 249, with transactions that begin where those of Python's `sqlite3` do."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, Self

from quorlite import _blocking
from quorlite._access import CaFile
from quorlite._answers import SqlResult
from quorlite._batch import Batch
from quorlite._dbapi_errors import (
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
    translating_errors,
)
from quorlite._dbapi_types import (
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
    adapted,
)
from quorlite._router import DEFAULT_TIMEOUT_SECONDS
from quorlite._session import Session
from quorlite._statements import Params, changes_rows, has_word, sql_op, transaction_control

__all__ = [
    "BINARY",
    "DATETIME",
    "NUMBER",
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
    "ProgrammingError",
    "Time",
    "TimeFromTicks",
    "Timestamp",
    "TimestampFromTicks",
    "Warning",
    "apilevel",
    "connect",
    "paramstyle",
    "threadsafety",
]

apilevel = "2.0"
threadsafety = 1
paramstyle = "qmark"

_Row = tuple[Any, ...]
_Column = tuple[str, type | None, None, None, None, None, None]


def connect(
    url: str | Sequence[str] | None = None,
    *,
    token: str | None = None,
    ca_file: CaFile | None = None,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
    discover: bool = True,
    autocommit: bool = False,
) -> "Connection":
    """Connect as `quorlite.connect` does. With `autocommit`, only BEGIN opens a transaction."""
    with translating_errors():
        database = _blocking.connect(
            url, token=token, ca_file=ca_file, timeout=timeout, discover=discover
        )
    return Connection(Session(database), autocommit)


class Connection:
    """Made by `connect`. Its `with` block commits or rolls back, and does not close it."""

    Warning, Error, InterfaceError, DatabaseError = Warning, Error, InterfaceError, DatabaseError
    DataError, OperationalError, IntegrityError = DataError, OperationalError, IntegrityError
    InternalError, ProgrammingError = InternalError, ProgrammingError
    NotSupportedError = NotSupportedError

    def __init__(self, session: Session, autocommit: bool) -> None:
        self._session = session
        self._closed = False
        self.autocommit = autocommit

    @property
    def in_transaction(self) -> bool:
        return self._session.transaction is not None

    def cursor(self) -> "Cursor":
        self._check_open()
        return Cursor(self)

    def execute(self, sql: str, params: Params | None = None, /) -> "Cursor":
        return self.cursor().execute(sql, params)

    def executemany(self, sql: str, rows: Iterable[Params], /) -> "Cursor":
        return self.cursor().executemany(sql, rows)

    def commit(self) -> None:
        """If the outcome is unknown the transaction stays, and another call finds out."""
        self._check_open()
        with translating_errors():
            self._session.commit()

    def rollback(self) -> None:
        self._check_open()
        with translating_errors():
            self._session.rollback()

    def close(self) -> None:
        """Roll back whatever is not committed."""
        self._closed = True
        self._session.close()

    def __enter__(self) -> Self:
        self._check_open()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self.commit()
        else:
            self.rollback()

    def _check_open(self) -> None:
        if self._closed:
            raise ProgrammingError("The connection is closed.")

    def _session_for(self, sql: str) -> Session:
        # A plain query opens none: nobody commits after one, and its locks would hold up writers.
        if not (self.autocommit or self.in_transaction) and (
            changes_rows(sql) or has_word(sql, "UPDATE")
        ):
            self._session.begin()
        return self._session


class Cursor:
    """Made by `Connection.cursor`. It holds the whole result of its last statement."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.arraysize = 1
        self.description: tuple[_Column, ...] | None = None
        self.rowcount = -1
        self.lastrowid: int | None = None
        self._rows: Iterator[_Row] | None = None
        self._closed = False

    def execute(self, sql: str, params: Params | None = None, /) -> Self:
        self._reset()
        with translating_errors():
            op = sql_op(sql, adapted(params))
            if not params and (action := transaction_control(sql)):
                self.connection._session.control(action)
                return self
            [result] = self.connection._session_for(sql).run([op])
        if result.columns:
            self.description, self._rows = _describe(result), map(tuple, result.rows)
        if changes_rows(sql):
            self.rowcount = result.changes
        elif result.columns:
            self.rowcount = len(result.rows)
        if result.last_insert_id is not None:
            self.lastrowid = result.last_insert_id
        return self

    def executemany(self, sql: str, rows: Iterable[Params], /) -> Self:
        self._reset()
        if not (isinstance(sql, str) and changes_rows(sql)):
            raise ProgrammingError("executemany() takes an INSERT, REPLACE, UPDATE or DELETE.")
        changes = 0
        with translating_errors():
            batch = Batch(self.connection._session_for(sql))
            try:
                for params in rows:
                    batch.add(sql_op(sql, adapted(params)))
                    if batch.full:
                        changes += batch.run()
            except Exception:
                batch.run()  # What is kept must not depend on where a batch happened to end.
                raise
            self.rowcount = changes + batch.run()
        return self

    def fetchone(self) -> _Row | None:
        return next(self._unfetched(), None)

    def fetchmany(self, size: int | None = None) -> list[_Row]:
        size = self.arraysize if size is None else size
        if size < 0:
            raise ProgrammingError(f"fetchmany() cannot fetch {size} rows.")
        return list(islice(self._unfetched(), size))

    def fetchall(self) -> list[_Row]:
        return list(self._unfetched())

    def setinputsizes(self, sizes: object, /) -> None:
        """Does nothing, as PEP 249 allows."""

    def setoutputsize(self, size: int, column: int | None = None, /) -> None:
        """Does nothing, as PEP 249 allows."""

    def close(self) -> None:
        self._closed, self._rows = True, None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> _Row:
        return next(self._unfetched())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_open(self) -> None:
        self.connection._check_open()
        if self._closed:
            raise ProgrammingError("The cursor is closed.")

    def _reset(self) -> None:
        self._check_open()
        self.description, self.rowcount, self._rows = None, -1, None

    def _unfetched(self) -> Iterator[_Row]:
        self._check_open()
        if self._rows is None:
            raise ProgrammingError("There is nothing to fetch: no query has been executed.")
        return self._rows


def _describe(result: SqlResult) -> tuple[_Column, ...]:
    def type_code(place: int) -> type | None:
        return next((type(row[place]) for row in result.rows if row[place] is not None), None)

    return tuple(
        (name, type_code(place), None, None, None, None, None)
        for place, name in enumerate(result.columns)
    )
