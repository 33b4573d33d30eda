"""One snapshot of a SQLite file: what of it a cluster can hold, and its rows."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from quorlite.cli.backup_format import own_table_of, ttl_table_of
from quorlite.cli.failure import Failure
from quorlite.cli.tables import (
    Definition,
    Table,
    counters_in,
    definitions_in,
    describe_table,
    identifiers,
)
from quorlite.cli.terminal import quoted
from quorlite.protocol.sql_values import SqlValue
from quorlite.query.tokens import folded
from quorlite.query.tokens import quoted as identifier
from quorlite.query.view_tables import view_sql_in


class SqliteSource:
    def __init__(self, path: Path, built_in_kv: str) -> None:
        """`built_in_kv` is the cluster's definition of kv, which an exported file has too."""
        self._connection = sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)
        self._built_in_kv = built_in_kv
        self.statements: list[str] = []
        self.tables: list[Table] = []
        self.unsupported: list[str] = []

    def read_schema(self) -> None:
        """Try each definition in an empty SQLite, which lacks what only the file's program has."""
        self._connection.execute("BEGIN")
        definitions = definitions_in(self._ask)
        listed = self._ask("SELECT name FROM pragma_table_list WHERE type = 'shadow'")
        ours = (own_table_of(self._connection), ttl_table_of(self._connection))
        left_out = {*ours, *(name for (name,) in listed)}
        views = []
        with closing(sqlite3.connect(":memory:")) as trial:
            for definition in definitions:
                if definition.kind != "trigger" and definition.table in left_out:
                    continue
                if objection := self._objection(definition, trial):
                    self.unsupported.append(objection)
                    if definition.kind == "table":
                        left_out.add(definition.name)
                elif definition.kind == "view":
                    views.append(definition)
                else:
                    self._accept(definition)
            # A view may be defined before the views that it reads.
            for view in views:
                try:
                    trial.execute(f"SELECT * FROM {identifier(view.name)} LIMIT 0")
                except sqlite3.OperationalError as error:
                    self.unsupported.append(f"the view {quoted(view.name)} ({error})")
                else:
                    self._accept(view)

    def counters(self) -> list[tuple[str, int]]:
        names = {table.name for table in self.tables}
        return [(name, highest) for name, highest in counters_in(self._ask) if name in names]

    def rows(self, table: Table) -> Iterator[tuple[SqlValue, ...]]:
        order = f"ORDER BY {table.rowid}" if table.rowid else ""
        query = f"SELECT {identifiers(table.copied_columns)} FROM {identifier(table.name)} {order}"
        return self._connection.execute(query)

    def count(self, table: Table) -> int:
        """Reads every value, so that a damaged page or text that is not UTF-8 is found early."""
        try:
            return sum(1 for _ in self.rows(table))
        except sqlite3.DatabaseError as error:
            raise Failure(
                f"The table {quoted(table.name)} cannot be read: {error}. Nothing was written."
            ) from None

    def close(self) -> None:
        self._connection.close()

    def _objection(self, definition: Definition, trial: sqlite3.Connection) -> str | None:
        kind, name, table, sql = definition
        if kind == "trigger":
            return f"the trigger {quoted(name)}"
        if sql.upper().startswith("CREATE VIRTUAL"):
            return f"the virtual table {quoted(name)}"
        if folded(table) == "kv" and sql != self._built_in_kv:
            return f"the {kind} {quoted(name)} (kv is built in)"
        try:
            trial.execute(sql)
        except sqlite3.OperationalError as error:
            return f"the {kind} {quoted(name)} ({error})"
        return None

    def _accept(self, definition: Definition) -> None:
        if view_sql := view_sql_in(definition.sql):
            # Its rows come of those of its base table.
            self.statements.append(view_sql)
            return
        if definition.sql != self._built_in_kv:
            self.statements.append(definition.sql)
        if definition.kind == "table":
            table = describe_table(self._ask, definition.name)
            assert table
            self.tables.append(table)

    def _ask(self, sql: str, params: Sequence[Any] = ()) -> list[Any]:
        return self._connection.execute(sql, params).fetchall()
