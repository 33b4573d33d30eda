"""Adapts Alembic's support for SQLite to a database that enforces foreign keys by default."""

from typing import Any

from alembic.ddl.impl import DefaultImpl
from alembic.ddl.sqlite import SQLiteImpl
from alembic.operations.batch import ApplyBatchImpl
from sqlalchemy import Dialect, Table

from quorlite.sqlalchemy._compilers import placement_of
from quorlite.sqlalchemy._dialect import QuorliteDialect
from quorlite.sqlalchemy._rebuilds import children_left_alone

_for_sqlite = DefaultImpl.get_by_dialect(QuorliteDialect())


class QuorliteImpl(SQLiteImpl):
    """Runs migrations on a cluster, where rebuilding a table must leave its children alone."""

    __dialect__ = QuorliteDialect.name
    _rebuilding: Table | None = None

    def __new__(cls, dialect: Dialect, *arguments: Any, **options: Any) -> Any:
        """Leave SQLite itself to the class that had it. Alembic goes by the dialect's name."""
        if isinstance(dialect, QuorliteDialect):
            return super().__new__(cls)
        return _for_sqlite(dialect, *arguments, **options)

    def prep_table_for_batch(self, batch_impl: ApplyBatchImpl, table: Table) -> None:
        super().prep_table_for_batch(batch_impl, table)
        self._rebuilding, copy = table, batch_impl.new_table
        # The cluster passes the placement on by itself, and follows a column that is renamed.
        if copy is not None and placement_of(copy) == placement_of(table):
            copy.dialect_options["quorlite"].update(dict.fromkeys(placement_of(table)))

    def drop_table(self, table: Table, **options: Any) -> None:
        if table is not self._rebuilding or self.as_sql or self.connection is None:
            return super().drop_table(table, **options)
        self._rebuilding = None
        with children_left_alone(self.connection.connection._open_session(), table.name):
            return super().drop_table(table, **options)
