"""Tries a file's schema in an empty SQLite, which lacks what only the file's own program has."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import apsw

from quorlite.cli.common.terminal import quoted
from quorlite.cli.transfer.sqlite_files import REFUSALS, asking, create, reason_for
from quorlite.cli.transfer.tables import SchemaObject, identifiers, insert_statement
from quorlite.nodes.sqlite import DISABLED, connect
from quorlite.protocol.errors import Unsupported
from quorlite.protocol.sql_values import SqlValue
from quorlite.query.parse.tokens import find, folded, tokenize
from quorlite.query.parse.tokens import quoted as identifier
from quorlite.query.schema.model import KV_DEFINITION
from quorlite.query.schema.stored_expressions import check_stored_expressions
from quorlite.query.scratch.disabling import usable_index, usable_table


class TrialSchema:
    """Creates definitions as a cluster could, and tells which of them will fail when used."""

    def __init__(self) -> None:
        self._scratch = connect("")
        self._scratch.execute(f"BEGIN; {KV_DEFINITION}")
        self._tables = {"kv": KV_DEFINITION}

    def close(self) -> None:
        self._scratch.close()

    def add(self, definition: SchemaObject) -> str:
        """Create an object and return its SQL, or raise one of `REFUSALS`.

        If SQLite refuses a table or an index, the parts that it cannot compute are disabled.
        """
        sql, table = definition.sql, self._tables.get(folded(definition.table))
        try:
            self._create(definition.kind, sql)
        except (apsw.SQLError, Unsupported):
            if definition.kind == "table":
                sql = usable_table(sql)
            elif definition.kind == "index" and table:
                sql = usable_index(table, sql)
            create(self._scratch, sql)
        if definition.kind == "table":
            self._tables[folded(definition.name)] = sql
        return sql

    def _create(self, kind: str, sql: str) -> None:
        """Create an object, unless replicas could compute one of its expressions differently."""
        with self._scratch:
            create(self._scratch, sql)
            if kind in ("table", "index"):
                check_stored_expressions(tokenize(sql))

    @contextmanager
    def rows_for(self, table: str, columns: Sequence[str]) -> Iterator["RowCheck"]:
        """Give the means to check a table's rows against its constraints, and then forget them."""
        query = "SELECT sql FROM sqlite_master WHERE tbl_name = ? COLLATE NOCASE AND sql NOTNULL"
        computable = not any(DISABLED in sql for (sql,) in self._scratch.execute(query, [table]))
        self._scratch.config(apsw.SQLITE_DBCONFIG_ENABLE_TRIGGER, 0)
        yield RowCheck(self._scratch, insert_statement(table, columns, 1) if computable else None)
        self._scratch.execute(f"DELETE FROM {identifier(table)}")
        self._scratch.config(apsw.SQLITE_DBCONFIG_ENABLE_TRIGGER, 1)

    def failures(self, definitions: Sequence[SchemaObject]) -> Iterator[str]:
        """Say in a sentence what will fail, for each default, view and trigger that cannot run."""
        triggers = [each for each in definitions if each.is_trigger]
        for definition in definitions:
            name, table = quoted(definition.name), quoted(definition.table)
            if definition.kind == "table":
                yield from self._failing_defaults(definition.name)
            elif definition.kind == "view":
                if reason := self.failure(f"SELECT * FROM {identifier(definition.name)}"):
                    yield f"Reading the view {name} will fail ({reason})."
            elif definition.is_trigger:
                event, reason = self._try_trigger(definition, triggers)
                if reason:
                    yield (
                        f"Each {event} on {table} that fires the trigger {name} will fail "
                        f"({reason}), until you drop or rewrite the trigger."
                    )

    def _failing_defaults(self, table: str) -> Iterator[str]:
        query = "SELECT name, dflt_value FROM pragma_table_info(?) WHERE dflt_value LIKE '%(%'"
        for column, default in asking(self._scratch)(query, [table]):
            if reason := self.failure(f"SELECT {default}"):
                yield (
                    f"Each INSERT on {quoted(table)} that gives no {quoted(column)} will fail, "
                    f"since its default does ({reason})."
                )

    def _try_trigger(
        self, trigger: SchemaObject, triggers: Sequence[SchemaObject]
    ) -> tuple[str, str | None]:
        """Compile a write that fires this trigger, and no other of its table."""
        tokens, table = tokenize(trigger.sql), identifier(trigger.table)
        event = tokens[find(tokens, "INSERT", "UPDATE", "DELETE")].keyword
        self._scratch.execute("SAVEPOINT alone")
        try:
            for other in triggers:
                if other is not trigger and folded(other.table) == folded(trigger.table):
                    self._scratch.execute(f"DROP TRIGGER {identifier(other.name)}")
            columns = [row[1] for row in self._scratch.execute(f"PRAGMA table_info({table})")]
        except REFUSALS as error:
            return event, reason_for(error)
        else:
            listed, nulls = identifiers(columns), ", ".join(["NULL"] * len(columns))
            writes = {
                "INSERT": f"INSERT INTO {table} ({listed}) VALUES ({nulls})",
                "UPDATE": f"UPDATE {table} SET ({listed}) = ({nulls})",
                "DELETE": f"DELETE FROM {table}",
            }
            return event, self.failure(writes[event])
        finally:
            self._scratch.execute("ROLLBACK TO alone; RELEASE alone")

    def failure(self, sql: str) -> str | None:
        """Say why a statement cannot be compiled, if it cannot."""
        try:
            self._scratch.execute(sql, explain=1, can_cache=False).close(force=True)
        except REFUSALS as error:
            return reason_for(error)
        return None


class RowCheck:
    """Inserts rows into a table of the trial schema, unless its constraints cannot be computed."""

    def __init__(self, scratch: apsw.Connection, insert: str | None) -> None:
        self._cursor = scratch.cursor()
        self._insert = insert

    def refusal(self, row: Sequence[SqlValue]) -> str | None:
        try:
            if self._insert:
                self._cursor.execute(self._insert, row)
        except REFUSALS as error:
            return reason_for(error)
        return None
