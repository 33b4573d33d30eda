"""Implements the DB-API's cursor, which has all of its last result, on disk if that is large."""

import operator
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import chain, islice
from typing import Any, Self

from quorlite._wire.streams import pages_of
from quorlite.dbapi._base_connection import BaseConnection
from quorlite.dbapi._errors import ProgrammingError
from quorlite.dbapi._values import Column, Converter, converted, converters_for, described
from quorlite.protocol.statement_kinds import changes_rows

RowFactory = Callable[[Any, tuple[Any, ...]], Any]


class Cursor(sqlite3.Cursor):
    """Runs statements and fetches their rows. It is made by `Connection.cursor`.

    It is a `sqlite3.Cursor` because `sqlite3.Row` takes no other, and replaces all of its methods.
    """

    # With slots, setting a misspelt attribute raises.
    __slots__ = (
        "_arraysize",
        "_closed",
        "_connection",
        "_converters",
        "_description",
        "_lastrowid",
        "_names_for_rows",
        "_rowcount",
        "_rows",
    )
    row_factory: RowFactory | None
    _gives_type_codes = True

    def __init__(self, connection: BaseConnection, /) -> None:
        if not isinstance(connection, BaseConnection):
            raise TypeError(f"A cursor needs a Quorlite connection, not {connection!r}.")
        self._connection = connection
        # The base class is not initialized, and from Python 3.15 it crashes on reading this unset.
        self.row_factory = None
        self._arraysize = 1
        self._closed = False
        self._lastrowid: int | None = None
        self._converters: list[Converter | None] = []
        self._names_for_rows: tuple[Column, ...] | None = None
        self._description: tuple[Column, ...] | None = None
        self._rowcount = -1
        self._rows: Iterator[list[Any]] = iter(())

    @property
    def connection(self) -> BaseConnection:
        return self._connection

    @property
    def description(self) -> tuple[Column, ...] | None:
        """Return each column's name and type code, or None if the last statement had no columns."""
        return self._description

    @property
    def rowcount(self) -> int:
        """Return how many rows the last statement changed, or -1 if it was not a write."""
        return self._rowcount

    @property
    def lastrowid(self) -> int | None:
        """Return the rowid that the connection had last inserted when `execute` last returned."""
        return self._lastrowid

    @property
    def arraysize(self) -> int:
        """Return how many rows `fetchmany` fetches by default."""
        return self._arraysize

    @arraysize.setter
    def arraysize(self, size: int) -> None:
        self._arraysize = _row_count(size)

    def execute(self, sql: str, parameters: Any = (), /) -> Self:
        """Run one statement, with a sequence for its `?` or a mapping for its `:name`."""
        self._start(sql)
        with self._connection._locked_session() as session:
            result = session.execute(sql, parameters)
            self._lastrowid = session.counters.last_insert_rowid
        if result and changes_rows(sql):
            self._rowcount = result.changes
        if result and result.columns:
            detect_types = self._connection._detect_types
            self._converters = converters_for(result, detect_types)
            typed = [self._gives_type_codes and not each for each in self._converters]
            self._description = described(result, typed, detect_types)
            self._rows = chain.from_iterable(pages_of(result))
        return self

    def executemany(self, sql: str, parameters: Iterable[Any], /) -> Self:
        """Run a write once for each set of parameters, many to a request."""
        self._start(sql)
        rows = iter(parameters)
        with self._connection._locked_session() as session:
            self._rowcount = session.execute_many(sql, rows)
        return self

    def executescript(self, sql_script: str, /) -> Self:
        """Commit what is open, unless `autocommit` is set, and run statements until one fails."""
        self._start(sql_script)
        if "\0" in sql_script:
            raise ValueError("embedded null character")
        with self._connection._locked_session() as session:
            session.execute_script(sql_script)
        return self

    def fetchone(self) -> Any:
        """Return the next row, or None if there is none."""
        return next(self._unfetched(), None)

    def fetchmany(self, size: int | None = None) -> list[Any]:
        """Return the next `size` rows, or as many as are left."""
        return list(islice(self._unfetched(), self.arraysize if size is None else _row_count(size)))

    def fetchall(self) -> list[Any]:
        """Return the rows that are left."""
        return list(self._unfetched())

    def setinputsizes(self, sizes: object, /) -> None:
        """Do nothing, as PEP 249 allows."""

    def setoutputsize(self, size: object, column: object = None, /) -> None:
        """Do nothing, as PEP 249 allows."""

    def close(self) -> None:
        self._connection._check_thread()
        self._closed, self._rows = True, iter(())

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return next(self._unfetched())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._closed:
            raise ProgrammingError("Cannot operate on a closed cursor.")
        self._connection._check_open()

    def _start(self, sql: str) -> None:
        """Check a statement's text, and forget the previous result."""
        if not isinstance(sql, str):
            raise TypeError(f"SQL must be a str, not {type(sql).__name__}.")
        sql.encode()  # A lone surrogate raises UnicodeEncodeError.
        self._check_open()
        self._description, self._rowcount, self._rows = None, -1, iter(())

    def _unfetched(self) -> Iterator[Any]:
        """Return the remaining rows, each made by the factories that are set when it is fetched."""
        self._check_open()
        text_factory, converters = self._connection.text_factory, self._converters

        def convert(values: list[Any]) -> tuple[Any, ...]:
            pairs = zip(values, converters, strict=True)
            return tuple(converted(value, converter, text_factory) for value, converter in pairs)

        plain = text_factory is str and not any(converters)
        rows = map(tuple, self._rows) if plain else map(convert, self._rows)
        if (row_factory := self.row_factory) is None:
            return rows
        if self._description and self._names_for_rows is not self._description:
            self._name_columns(self._description)
        return (row_factory(self, row) for row in rows)

    def _name_columns(self, description: tuple[Column, ...]) -> None:
        """Give the base class these column names, since that is where `sqlite3.Row` reads them.

        The only way to set them is to run a query that has them, on an empty database.
        """
        row_factory = self.row_factory
        names = (column[0].replace('"', '""') for column in description)
        with closing(sqlite3.Connection(":memory:")) as empty:
            super().__init__(empty)
            super().execute("SELECT " + ", ".join(f'0 "{name}"' for name in names) + " LIMIT 0")
        self.row_factory, self._names_for_rows = row_factory, description


def _row_count(size: int) -> int:
    if operator.index(size) < 0:
        raise ValueError(f"The number of rows cannot be {size}.")
    return size
