"""Loads stored rows into a scratch database, even those that break their table's constraints.

Rows go into the table as the user defined it. If SQLite refuses one, the table is swapped for a
relaxed one, a kind of constraint at a time, and the scratch database is not used again.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import apsw

from quorlite.nodes.bulk_insert import in_one_transaction
from quorlite.nodes.sqlite import define
from quorlite.protocol.errors import ConstraintViolation, QuorliteError, SqlError
from quorlite.protocol.sql_values import SqlValue
from quorlite.query.parse.tokens import folded, quoted
from quorlite.query.schema.errors import ROW_FAILURES, unique_failure
from quorlite.query.schema.inert_columns import InertColumns
from quorlite.query.schema.model import REFUSE, Relation, Schema
from quorlite.query.schema.relaxing import (
    IDENTITY_INDEX,
    NOT_NULL_FAILED,
    Relaxation,
    Relaxed,
    loses_primary_key,
)

_PARKED = 'temp."quorlite parked"'
_CHECK_FAILED = "CHECK constraint failed: "
_NO_SUCH_TARGET = "ON CONFLICT clause does not match"
_KEYS = [Relaxed.UNIQUE, Relaxed.PRIMARY]
_RELAXATIONS_BY_CODE = {
    apsw.SQLITE_CONSTRAINT_NOTNULL: [Relaxed.NOT_NULL],
    apsw.SQLITE_CONSTRAINT_DATATYPE: [Relaxed.TYPES],
}


class StoredRows:
    """Loads rows on one connection, and remembers which tables it has had to relax.

    Use it on a worker's thread. Each method's `schema` must be the one that the connection has.
    """

    def __init__(self, connection: apsw.Connection, checking: bool) -> None:
        self.inert_columns = InertColumns(connection)
        self._connection = connection
        self._checking = checking
        self._relaxed: dict[str, tuple[Relation, Relaxed]] = {}
        define(connection, REFUSE, _refuse, deterministic=True)
        connection.pragma("ignore_check_constraints", not checking)

    @property
    def any_relaxed(self) -> bool:
        return bool(self._relaxed)

    def relaxed(self, relation: Relation) -> Relaxed:
        return self._relaxed.get(relation.name, (relation, Relaxed.NOTHING))[1]

    def load(
        self, schema: Schema, relation: Relation, slots: tuple[int, ...], rows: Sequence[Any]
    ) -> None:
        """Add rows that have these slots. Columns that the statement never reads get fillers."""
        if relation.disabled_keys:
            self.relax(schema, relation, Relaxed.UNIQUE | Relaxed.PRIMARY)
        statement = relation.load_all_sql if slots is relation.slots else relation.load_sql(slots)
        # Turning CHECKs off expires every prepared statement, so a lone row first tries without.
        unchecked = relation.name in self._relaxed or (relation.has_checks and len(rows) > 1)
        while True:
            try:
                if unchecked:
                    with self.unjudged():
                        self._insert(statement, rows)
                else:
                    self._insert(statement, rows)
                return
            except ROW_FAILURES as failure:
                if unchecked or not relation.has_checks:
                    untried = [
                        k for k in _relaxations_for(failure) if k not in self.relaxed(relation)
                    ]
                    if not untried:
                        raise
                    self.relax(schema, relation, untried[0])
                unchecked = True

    def relax(self, schema: Schema, relation: Relation, more: Relaxed) -> None:
        """Swap a table for one that has the same rows, and is relaxed in these ways too."""
        if more in (before := self.relaxed(relation)):
            return
        self._relaxed[relation.name] = (relation, before | more)
        execute, table = self._connection.execute, f"main.{quoted(relation.name)}"
        name = folded(relation.name)
        indexes = [
            d.sql for d in schema.definitions if (d.type, folded(d.table)) == ("index", name)
        ]
        columns = ", ".join(quoted(field.name) for field in relation.stored_fields)
        execute(f"CREATE TABLE {_PARKED} ({columns})")
        execute(f"INSERT INTO {_PARKED} SELECT {columns} FROM {table}")
        execute(f"DROP TABLE {table}")
        for sql in Relaxation(relation, schema.sql_of[name], indexes, before | more).statements():
            execute(sql)
        with self.unjudged():
            execute(f"INSERT OR ABORT INTO {table} ({columns}) SELECT {columns} FROM {_PARKED}")
        execute(f"DROP TABLE {_PARKED}")

    @contextmanager
    def unjudged(self) -> Iterator[None]:
        """Turn off CHECKs, and with them whatever a relaxed table has made into one."""
        if self._checking:
            self._connection.pragma("ignore_check_constraints", True)
        try:
            with self.inert_columns.loading():
                yield
        finally:
            if self._checking:
                self._connection.pragma("ignore_check_constraints", False)

    def check_rowid_is_known(self, table: str) -> None:
        """Refuse to read the rowid of a table that has lost its INTEGER PRIMARY KEY.

        The rowid is then no longer another name for that column.
        """
        relation, relaxed = self._relaxed.get(table, (None, Relaxed.NOTHING))
        if not relation or relation.rowid_slot is None or relation.has_hidden_rowid:
            return
        if loses_primary_key(relation, relaxed) and "rowid" not in relation.declared_names:
            column = relation.by_slot[relation.rowid_slot].name
            raise SqlError(f"rows of {table} share a rowid; call it {column} until they are mended")

    def as_defined(self, relation: Relation, failure: QuorliteError) -> QuorliteError:
        """Return the error of a write to a relaxed table in the terms of the user's definition.

        SQLite's codes do not say which constraint failed, so this has to read the message.
        """
        message = failure.message
        if not self.relaxed(relation):
            return failure
        if message.startswith(_CHECK_FAILED + NOT_NULL_FAILED):
            return ConstraintViolation(
                message.removeprefix(_CHECK_FAILED), "SQLITE_CONSTRAINT_NOTNULL"
            )
        if message.endswith(f"index '{IDENTITY_INDEX}'") and relation.uniques_in_key:
            return unique_failure(relation, relation.uniques_in_key[0])
        if message.startswith("foreign key mismatch"):
            return SqlError(
                f"{message}: the statement meets rows of {relation.name} that break its "
                "constraints. Mend or delete them first, under PRAGMA foreign_keys = OFF."
            )
        if _NO_SUCH_TARGET in message:
            return ConstraintViolation(
                f"UNIQUE constraint failed: the statement meets rows of {relation.name} that "
                "break its constraints, so ON CONFLICT cannot pick one. Mend or delete them first.",
                "SQLITE_CONSTRAINT_UNIQUE",
            )
        return failure

    def _insert(self, statement: str, rows: Sequence[Any]) -> None:
        if len(rows) == 1:
            self._connection.execute(statement, rows[0])
            return
        with in_one_transaction(self._connection):
            self._connection.executemany(statement, rows)


def _refuse(message: SqlValue, code: SqlValue = None) -> NoReturn:
    raise ConstraintViolation(str(message), None if code is None else str(code))


def _relaxations_for(failure: BaseException) -> list[Relaxed]:
    """Give the kinds of constraint that a row may have broken, the likeliest first."""
    if isinstance(failure, ConstraintViolation):
        return _KEYS
    known = _RELAXATIONS_BY_CODE.get(getattr(failure, "extendedresult", 0))
    return known or [Relaxed.GENERATED, Relaxed.INDEXES]
