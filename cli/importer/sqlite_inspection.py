"""Lets sqlite-utils inspect a file that APSW has open.

sqlite-utils wants a connection of Python's `sqlite3`. That SQLite must not open the file too, and
may be too old to parse its schema. So it gets the little of that interface which inspection uses,
and its questions are answered by the pinned SQLite, in the snapshot that the rows come from.
"""

from collections.abc import Iterator, Sequence
from typing import Any, cast

import apsw
import sqlite_utils

from quorlite.protocol.sql_values import SqlValue


def inspector_of(snapshot: apsw.Connection) -> sqlite_utils.Database:
    connection = cast(Any, _Connection(snapshot))
    return sqlite_utils.Database(connection, recursive_triggers=False, execute_plugins=False)


class _Connection:
    in_transaction = True

    def __init__(self, snapshot: apsw.Connection) -> None:
        self._snapshot = snapshot

    def execute(self, sql: str, params: Sequence[SqlValue] = ()) -> "_Cursor":
        return _Cursor(self._snapshot.cursor(), sql, params)


class _Cursor:
    def __init__(self, cursor: apsw.Cursor, sql: str, params: Sequence[SqlValue]) -> None:
        self.description: Sequence[Sequence[Any]] = ()
        # APSW forgets a statement's columns when it ends, which one with no rows does at once.
        cursor.exec_trace = self._note_columns
        self._rows = cursor.execute(sql, params).fetchall()

    def _note_columns(self, cursor: apsw.Cursor, _sql: str, _bindings: object) -> bool:
        self.description = cursor.description
        return True

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        return iter(self._rows)

    def fetchall(self) -> list[tuple[Any, ...]]:
        return self._rows

    def fetchone(self) -> tuple[Any, ...] | None:
        return next(iter(self._rows), None)
