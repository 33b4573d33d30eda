"""Reads one snapshot of a SQLite file: the definitions that a cluster can hold, and the rows."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import repeat
from typing import Any, NamedTuple

import apsw
from sqlite_utils.db import Table

from quorlite.cli.backup.aside import Aside
from quorlite.cli.backup.format import lifetimes_in, own_tables_of
from quorlite.cli.common.failure import Failure
from quorlite.cli.common.terminal import quoted
from quorlite.cli.importer.sqlite_inspection import inspector_of
from quorlite.cli.transfer.lifetimes import Lifetime, exported_table_in
from quorlite.cli.transfer.sqlite_files import READ_ERRORS, REFUSALS, asking, create, reason_for
from quorlite.cli.transfer.tables import SchemaObject, definitions_in, free_rowid_name, identifiers
from quorlite.nodes.sqlite import DISABLED, connect
from quorlite.query.parse.tokens import folded, tokenize, walk
from quorlite.query.parse.tokens import quoted as identifier
from quorlite.query.schema.model import KV_DEFINITION
from quorlite.query.schema.view_tables import view_sql_in


class CopiedTable(NamedTuple):
    """Describes a table whose rows are to be copied."""

    name: str
    # The columns that a copy must set. Without a primary key, the rowid is a row's identity.
    columns: list[str]
    # A name for the rowid that no column hides, if there is a rowid.
    rowid: str | None


class SqliteSource:
    """Sorts a file's schema into what can be imported and what cannot, and reads its rows."""

    def __init__(self, snapshot: apsw.Connection) -> None:
        self._snapshot = snapshot
        self._inspector = inspector_of(snapshot)
        # Tables, indexes and views share one set of names, and triggers have another.
        definitions = definitions_in(asking(snapshot))
        self._definitions = {folded(d.name): d for d in definitions if d.kind != "trigger"}
        own = own_tables_of(snapshot)
        self.is_backup = own is not None
        exported = None if own else exported_table_in(definitions)
        self._lifetimes = lifetimes_in(own) if own else exported
        self.statements: list[str] = []
        self.tables: list[CopiedTable] = []
        self.unsupported = Aside(snapshot, own.aside if own else None).summary()
        self.unsupported += [f"the trigger {quoted(t.name)}" for t in self._inspector.triggers]
        # Each definition is tried in an empty SQLite, which lacks what only the file's program has.
        with closing(connect()) as scratch:
            for table in self._inspector.tables:
                if folded(table.name) in self._definitions and table.name not in (
                    own or [exported]
                ):
                    self._add_table(table, scratch)
            self._add_views(scratch)

    def counters(self) -> list[tuple[str, int]]:
        """Return the highest id that each AUTOINCREMENT table has used."""
        names = {table.name for table in self.tables}
        sequence = self._inspector.table("sqlite_sequence")
        counters = sequence.rows_where(select="name, seq")
        return [(name, seq) for name, seq in map(dict.values, counters) if name in names]

    def rows(self, table: CopiedTable) -> Iterator[tuple[Sequence[Any], Lifetime | None]]:
        """Yield a table's rows, each with its lifetime if it is a key that expires."""
        if table.name == "kv" and self._lifetimes:
            joined = f"kv LEFT JOIN {self._lifetimes} USING (key)"
            keys = self._snapshot.execute(f"SELECT key, value, ttl, ttl_at FROM {joined}")
            return ((row[:2], None if row[2] is None else self._lifetime(row)) for row in keys)
        order = f"ORDER BY {table.rowid}" if table.rowid else ""
        query = f"SELECT {identifiers(table.columns)} FROM {identifier(table.name)} {order}"
        return zip(self._snapshot.execute(query), repeat(None))

    def count(self, table: CopiedTable) -> int:
        """Count a table's rows, reading each so that damage or bad UTF-8 is found early."""
        try:
            return sum(1 for _ in self.rows(table))
        except READ_ERRORS as error:
            raise Failure(
                f"The table {quoted(table.name)} cannot be read: {reason_for(error)}. "
                "Nothing was written."
            ) from None

    def _lifetime(self, row: Sequence[Any]) -> Lifetime:
        key, _, *lifetime = row
        if not all(isinstance(seconds, float) for seconds in lifetime):
            raise Failure(
                f"The ttl of the key {quoted(str(key))} is not a number. Nothing was written."
            )
        return Lifetime(*lifetime)

    def _add_table(self, table: Table, scratch: apsw.Connection) -> None:
        [listed] = self._inspector.query(f"PRAGMA main.table_list({identifier(table.name)})")
        definition = self._definitions[folded(table.name)]
        if listed["type"] == "virtual":
            module = f" ({table.virtual_table_using})" if table.virtual_table_using else ""
            self.unsupported.append(f"the virtual table {quoted(table.name)}{module}")
        elif listed["type"] != "shadow" and self._can_create(definition, scratch):
            # A materialized view's rows are computed again from its base table.
            view_sql = view_sql_in(definition.sql)
            if definition.sql != KV_DEFINITION:
                self.statements.append(view_sql or definition.sql)
            if not view_sql:
                self.tables.append(self._to_copy(table, has_rowid=not listed["wr"]))
            # SQLite lists indexes newest first, and includes those that constraints made.
            made = [index.name for index in reversed(table.indexes) if index.origin == "c"]
            indexes = [self._definitions[folded(name)] for name in made]
            self.statements += [index.sql for index in indexes if self._can_create(index, scratch)]

    def _to_copy(self, table: Table, has_rowid: bool) -> CopiedTable:
        stored = [column.name for column in table.columns]
        # A generated column is not among those, and can hide a name of the rowid too.
        every = self._inspector.query(f"PRAGMA table_xinfo({identifier(table.name)})")
        rowid = free_rowid_name(column["name"] for column in every) if has_rowid else None
        columns = [rowid, *stored] if rowid and table.use_rowid else stored
        return CopiedTable(table.name, columns, rowid)

    def _add_views(self, scratch: apsw.Connection) -> None:
        views = [self._definitions[folded(name)] for name in self._inspector.view_names()]
        # All are made before any is read, since a view may be defined before those that it reads.
        for view in [view for view in views if self._can_create(view, scratch)]:
            try:
                scratch.execute(f"SELECT * FROM {identifier(view.name)} LIMIT 0")
            except REFUSALS as error:
                self._add_unsupported(view, reason_for(error))
            else:
                self.statements.append(view.sql)

    def _can_create(self, definition: SchemaObject, scratch: apsw.Connection) -> bool:
        """Create an object in the scratch database, or record why it cannot be imported."""
        of_kv = folded(definition.table) == "kv"
        if of_kv and definition.kind != "index" and definition.sql != KV_DEFINITION:
            reason = "kv is built in"
        elif of_kv and tokenize(definition.sql)[1].word == "UNIQUE":
            reason = "kv can have no unique index"
        elif any(token.name == DISABLED for token in walk(tokenize(definition.sql))):
            reason = "it needs a function or collation that this SQLite lacks"
        else:
            try:
                create(scratch, definition.sql)
                return True
            except REFUSALS as error:
                reason = reason_for(error)
        self._add_unsupported(definition, reason)
        return False

    def _add_unsupported(self, definition: SchemaObject, reason: str) -> None:
        self.unsupported.append(f"the {definition.kind} {quoted(definition.name)} ({reason})")
