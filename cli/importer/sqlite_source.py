"""Reads one snapshot of a SQLite file: the definitions that a cluster can hold, and the rows."""

from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import apsw
from sqlite_utils.db import Table

from quorlite.cli.backup.aside import Aside
from quorlite.cli.backup.format import APPLICATION_ID, lifetimes_in, own_tables_of
from quorlite.cli.common.failure import Failure
from quorlite.cli.common.terminal import quoted
from quorlite.cli.importer.adaptation import Adaptation
from quorlite.cli.importer.sqlite_inspection import inspector_of
from quorlite.cli.importer.trial_schema import TrialSchema
from quorlite.cli.importer.virtual_tables import VirtualTable, is_virtual
from quorlite.cli.transfer.lifetimes import Lifetime, exported_table_in
from quorlite.cli.transfer.sqlite_files import READ_ERRORS, REFUSALS, asking, reason_for
from quorlite.cli.transfer.tables import SchemaObject, definitions_in, free_rowid_name, identifiers
from quorlite.nodes.sqlite import DISABLED
from quorlite.query.parse.definition_text import TableText, names_in
from quorlite.query.parse.tokens import find, folded, source_text, tokenize
from quorlite.query.parse.tokens import quoted as identifier
from quorlite.query.rebuild.findings import disabled_parts
from quorlite.query.schema.foreign_keys import declared_in
from quorlite.query.schema.model import KV_DEFINITION, Definition
from quorlite.query.schema.view_tables import view_sql_in


class CopiedTable(NamedTuple):
    """Describes a table whose rows are to be copied."""

    name: str
    # The columns that a copy must set, and the query for their values.
    columns: list[str]
    query: str


class SqliteSource:
    """Sorts a file's schema into what can be imported and what cannot, and reads its rows."""

    def __init__(self, snapshot: apsw.Connection, trial: TrialSchema) -> None:
        self._snapshot = snapshot
        self._trial = trial
        self._inspector = inspector_of(snapshot)
        self._adaptation = Adaptation()
        definitions = definitions_in(asking(snapshot))
        own = own_tables_of(snapshot)
        self.is_backup = own is not None
        exported = None if own else exported_table_in(definitions)
        self._lifetimes = lifetimes_in(own) if own else exported
        self._views = {folded(d.name) for d in definitions if view_sql_in(d.sql)}
        self.definitions: list[SchemaObject] = []
        self.tables: list[CopiedTable] = []
        # These are parts of sentences, on what is left out.
        self.unsupported = Aside(snapshot, own.aside if own else None).summary()
        # These are sentences, on what is imported in another form or will fail.
        self.notices: list[str] = []
        tables = [d for d in definitions if d.kind == "table" and d.name not in (own or [exported])]
        self._add_tables(tables)
        for index in (each for each in definitions if each.kind == "index"):
            self._add(index)
        self._add_views([each for each in definitions if each.kind == "view"])
        for trigger in (each for each in definitions if each.is_trigger):
            self._add_trigger(trigger)
        self.notices += trial.failures(self.definitions)

    def header_values(self) -> dict[str, int]:
        """Return `user_version` and `application_id`, as far as the file has set them."""
        values = {name: self._snapshot.pragma(name) for name in ("user_version", "application_id")}
        if self.is_backup and values["application_id"] == APPLICATION_ID:
            del values["application_id"]
        return {name: value for name, value in values.items() if value}

    def rows(self, table: CopiedTable) -> Iterator[tuple[Sequence[Any], Lifetime | None]]:
        """Yield a table's rows, each with its lifetime if it is a key that expires."""
        if table.name == "kv" and self._lifetimes:
            joined = f"kv LEFT JOIN {self._lifetimes} USING (key)"
            keys = self._snapshot.execute(f"SELECT key, value, ttl, ttl_at FROM {joined}")
            return ((row[:2], None if row[2] is None else self._lifetime(row)) for row in keys)
        return zip(self._snapshot.execute(table.query), repeat(None))

    def counters(self) -> dict[str, int]:
        """Return the highest id that each AUTOINCREMENT table has used."""
        names = {table.name for table in self.tables}
        used = map(
            dict.values, self._inspector.table("sqlite_sequence").rows_where(select="name, seq")
        )
        return {name: seq for name, seq in used if name in names and type(seq) is int and seq > 0}

    def count(self, table: CopiedTable) -> int:
        """Count a table's rows, reading each to find damage and broken constraints early."""
        name, number = quoted(table.name), 0
        try:
            with self._trial.rows_for(table.name, table.columns) as constraints:
                for number, (row, _) in enumerate(self.rows(table), 1):
                    if reason := constraints.refusal(row):
                        raise BrokenRow(
                            f"table {name}, row {number:,}: the row was refused: {reason}."
                        )
        except READ_ERRORS as error:
            raise Failure(
                f"The table {name} cannot be read: {reason_for(error)}. Nothing was written."
            ) from None
        return number

    def _lifetime(self, row: Sequence[Any]) -> Lifetime:
        key, _, *lifetime = row
        if not all(isinstance(seconds, float) for seconds in lifetime):
            raise Failure(
                f"The ttl of the key {quoted(str(key))} is not a number. Nothing was written."
            )
        return Lifetime(*lifetime)

    def _add_tables(self, tables: list[SchemaObject]) -> None:
        # Virtual tables come first, since they tell which of the others are their shadow tables.
        for definition in (each for each in tables if is_virtual(each.sql)):
            self._add_virtual_table(definition)
        for definition in tables:
            if is_virtual(definition.sql) or folded(definition.name) in self._adaptation.left_out:
                continue
            is_kv = definition.sql == KV_DEFINITION
            # A materialized view's rows are computed again from its base table.
            if (is_kv or self._add(definition)) and folded(definition.name) not in self._views:
                self.tables.append(self._to_copy(self._inspector.table(definition.name)))

    def _add_virtual_table(self, definition: SchemaObject) -> None:
        table = VirtualTable(definition.sql, lambda name: list(self._inspector[name].columns_dict))
        try:
            query = table.query(self._snapshot) if table.is_readable else None
            reason = "" if table.stores_nothing else "whose module is not known here"
        except apsw.SQLError as error:
            query, reason = None, f"which cannot be read ({error})"
        if query is None:
            self._adaptation.left_out.add(folded(table.name))
            kept = f", {reason}, though any tables that it stores its data in are kept"
            self.unsupported.append(f"{table}{kept if reason else ''}")
        elif self._add(definition._replace(sql=table.definition())):
            self._adaptation.replace(table)
            self.tables.append(CopiedTable(table.name, table.copied_columns, query))
            if table.is_full_text:
                self.unsupported.append(f"full-text search in {table}, though {table.outcome()}")
            else:
                self.notices.append(f"In place of {table}, {table.outcome()}.")

    def _to_copy(self, table: Table) -> CopiedTable:
        name, columns = identifier(table.name), [column.name for column in table.columns]
        [listed] = self._inspector.query(f"PRAGMA main.table_list({name})")
        # A generated column is not among those, and can hide a name of the rowid too.
        every = self._inspector.query(f"PRAGMA table_xinfo({name})")
        rowid = None if listed["wr"] else free_rowid_name(column["name"] for column in every)
        # Only an INTEGER PRIMARY KEY, which has no index, is the rowid already.
        if rowid and (table.use_rowid or any(index.origin == "pk" for index in table.indexes)):
            columns.insert(0, rowid)
        order = f"ORDER BY {rowid}" if rowid else ""
        return CopiedTable(
            table.name, columns, f"SELECT {identifiers(columns)} FROM {name} {order}"
        )

    def _add_views(self, views: list[SchemaObject]) -> None:
        # A view may be defined before one that it reads, and that turns out to be left out.
        while lost := [view for view in views if not self._adaptation.view(view.sql).sql]:
            for view in lost:
                self._leave_out(view, self._adaptation.view(view.sql).change)
            views = [view for view in views if view not in lost]
        for view in views:
            self._add(view._replace(sql=self._adaptation.view(view.sql).sql or view.sql))

    def _add_trigger(self, trigger: SchemaObject) -> None:
        sql, change = self._adaptation.trigger(trigger.sql)
        if sql is None:
            self._leave_out(trigger, change)
        elif self._add(trigger._replace(sql=sql)) and change:
            self.notices.append(f"The trigger {quoted(trigger.name)} {change}.")

    def _add(self, definition: SchemaObject) -> bool:
        """Take an object into the schema, or record why it cannot be imported."""
        if reason := self._why_unsupported(definition):
            self._leave_out(definition, reason)
            return False
        try:
            sql = self._trial.add(definition)
        except REFUSALS as error:
            self._leave_out(definition, reason_for(error))
            return False
        self.definitions.append(definition._replace(sql=sql))
        self.notices += disabled_parts(Definition(*self.definitions[-1]))
        if sql != definition.sql and definition.kind == "table":
            self.unsupported += _lost_stored_columns(definition.name, sql)
        return True

    def _why_unsupported(self, definition: SchemaObject) -> str | None:
        table = folded(definition.table)
        if table in self._adaptation.left_out:
            return f"it is on {quoted(definition.table)}"
        if table == "kv" and definition.kind != "index":
            return "kv is built in"
        if table == "kv" and tokenize(definition.sql)[1].word == "UNIQUE":
            return "kv can have no unique index"
        if definition.is_trigger and table in self._views:
            return "a materialized view can have none"
        if view_sql := view_sql_in(definition.sql):
            tokens = tokenize(view_sql)
            return self._trial.failure(source_text(view_sql, tokens[find(tokens, "AS") + 1 :]))
        keys = declared_in(table, definition.sql) if definition.kind == "table" else ()
        if any(key.parent == "kv" for key in keys):
            return "a foreign key may not refer to kv"
        return None

    def _leave_out(self, definition: SchemaObject, reason: str) -> None:
        self.unsupported.append(f"the {definition.kind} {quoted(definition.name)} ({reason})")
        if definition.kind in ("table", "view"):
            self._adaptation.left_out.add(folded(definition.name))


def _lost_stored_columns(table: str, sql: str) -> Iterator[str]:
    """Name the disabled generated columns whose values the file has, and a cluster would not."""
    for clause in TableText(sql).of_kind("AS"):
        if clause.tokens[-1].word == "STORED" and DISABLED in names_in(clause.operand):
            column = quoted(clause.column or "")
            yield f"the values of the column {column} of {quoted(table)} (they cannot be computed)"


class BrokenRow(Exception):
    """A row of the file breaks its table's constraints. The message says which, and how."""
