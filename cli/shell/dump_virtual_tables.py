"""Turns a script's virtual tables into ordinary ones, as `quorlite import` does with a file's.

A dump has a virtual table's rows in its shadow tables, which may come before or after it. So any
table that looks like one is held until the dump ends, and SQLite then reads the rows out of them.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace

import apsw

from quorlite._blocking.session import SqlSession
from quorlite._wire.statements import sql_op
from quorlite.cli.common.terminal import quoted, tell
from quorlite.cli.importer.adaptation import Adaptation, Adapted
from quorlite.cli.importer.virtual_tables import Text, VirtualTable
from quorlite.cli.shell.dump_keys import HeldRows
from quorlite.cli.shell.splitter import ScriptEntry
from quorlite.cli.shell.state import ShellError
from quorlite.cli.transfer.batch_writer import batches
from quorlite.cli.transfer.lifetimes import Countdown
from quorlite.cli.transfer.sqlite_files import READ_ERRORS, reason_for
from quorlite.cli.transfer.table_writer import BATCH_ROWS, insertion_ops, outgoing
from quorlite.cli.transfer.tables import identifiers
from quorlite.nodes.sqlite import connect
from quorlite.protocol.errors import Unsupported
from quorlite.protocol.sql_lexer import split_statements
from quorlite.query.parse.tokens import Kind, find, folded, tokenize, unquoted, walk, words
from quorlite.query.parse.tokens import quoted as identifier

_DUMPED = re.compile(r"INSERT INTO sqlite_(schema|master)\([^\n]*'CREATE VIRTUAL TABLE")
_CREATED = re.compile(r"CREATE\s+VIRTUAL\s+TABLE\b", re.IGNORECASE)
_TRIGGER_OR_VIEW = re.compile(r"CREATE\s+(TRIGGER|VIEW)\b", re.IGNORECASE)
# This is how the modules spell their own tables, up to the first column.
_SHADOW = re.compile(
    r"CREATE TABLE (?:IF NOT EXISTS )?"
    r"('(?:[^']|'')*_(?:data|idx|content|docsize|config|segments|segdir|stat)'"
    r"""|"(?:[^"]|"")*_(?:node|parent|rowid)"(?=\((?:nodeno|rowid) ))\("""
)


class VirtualTables:
    """Replaces a script's virtual tables, and adapts the triggers and views that use them."""

    def __init__(self, session: SqlSession, run: Callable[[ScriptEntry], None]) -> None:
        self._session = session
        self._run = run
        self._adaptation = Adaptation()
        # These have been created as ordinary tables, and have yet to get their rows.
        self._dumped: dict[str, VirtualTable] = {}
        self._shadows: dict[str, ScriptEntry] = {}
        self._rows: HeldRows | None = None

    @property
    def is_holding(self) -> bool:
        return bool(self._dumped or self._shadows)

    def take(self, entry: ScriptEntry) -> bool:
        """Deal with a statement that makes a virtual table or commands one, and say if it was."""
        sql = entry.text
        if _DUMPED.match(sql):
            strings = [token for token in walk(tokenize(sql)) if token.kind is Kind.STRING]
            table = self._create(entry, unquoted(strings[-1]))
            self._dumped[folded(table.name)] = table
        elif _CREATED.match(sql):
            self._create(entry, sql)
        elif shadow := _SHADOW.match(sql):
            self._shadows[tokenize(shadow[1])[0].name] = entry
        elif command := self._command(sql):
            for text in split_statements(command.sql or ""):
                self._run(replace(entry, text=text))
        else:
            return False
        return True

    def take_row(self, table: str, entry: ScriptEntry) -> bool:
        """Hold a row of a shadow table, or drop one that only repeats those, and say if it did."""
        if table in self._shadows:
            self._rows = self._rows or HeldRows()
            self._rows.add(table, entry)
        return table in self._shadows or table in self._dumped

    def adapted(self, entry: ScriptEntry) -> ScriptEntry | None:
        """Return a statement as it should run, or None for a trigger or a view that is left out."""
        found = self._adaptation.left_out and _TRIGGER_OR_VIEW.match(entry.text)
        if not found:
            return entry
        kind, tokens = found[1].lower(), tokenize(entry.text)
        named = tokens[5:] if words(tokens[2:5]) == ("IF", "NOT", "EXISTS") else tokens[2:]
        if len(named) < 4:
            return entry
        name = named[2 * (named[1].word == ".")]
        adapt = self._adaptation.view if kind == "view" else self._adaptation.trigger
        sql, change = adapt(entry.text)
        if sql is None:
            tell([f"Leaving out the {kind} {quoted(unquoted(name))} ({change})."])
            self._adaptation.left_out.update([name.name] * (kind == "view"))
            return None
        if change:
            tell([f"The {kind} {quoted(unquoted(name))} {change}."])
        return replace(entry, text=sql)

    def release_users_tables(self) -> None:
        """Run the held tables that no virtual table has claimed, which are the user's own."""
        for name, created in self._shadows.items():
            if name not in self._adaptation.left_out:
                for entry in self._statements_of(name, created):
                    self._run(entry)

    def fill(self) -> None:
        """Write the rows of the ordinary tables. All else must have been sent."""
        for table in self._dumped.values():
            if table.text is Text.EXTERNAL:
                self._copy_external_text(table)
            elif table.is_readable:
                self._copy_rows(table)

    def close(self) -> None:
        """Forget what is held."""
        if self._rows:
            self._rows.close()
        self._rows, self._dumped, self._shadows = None, {}, {}

    def _command(self, sql: str) -> Adapted | None:
        """Translate a command to a full-text index, without parsing every row of a dump."""
        opening = folded(sql[:500])
        named = any(opening.count(name) > 1 for name in self._adaptation.full_text)
        return self._adaptation.command(sql) if named and opening.startswith("insert") else None

    def _create(self, entry: ScriptEntry, sql: str) -> VirtualTable:
        tokens = tokenize(sql)
        if not 3 < find(tokens, "USING") < len(tokens) - 1:
            raise ShellError("Write it as: CREATE VIRTUAL TABLE name USING module(...).")
        table = VirtualTable(sql, self._columns_of)
        if table.stores_nothing:
            self._adaptation.left_out.add(folded(table.name))
            tell([f"Leaving out {table}."])
        elif table.is_readable:
            self._run(replace(entry, text=table.definition()))
            self._adaptation.replace(table)
            lost = f"Leaving out full-text search in {table}, though"
            tell([f"{lost if table.is_full_text else f'In place of {table},'} {table.outcome()}."])
        else:
            raise Unsupported(
                f"CREATE VIRTUAL TABLE is not supported with the module {table.module}; use "
                "`quorlite import --skip-unsupported` on the database file."
            )
        return table

    def _columns_of(self, table: str) -> list[str]:
        [listed] = self._session.run([sql_op("SELECT name FROM pragma_table_info(?)", [table])])
        return [name for [name] in listed.rows]

    def _statements_of(self, name: str, created: ScriptEntry) -> Iterator[ScriptEntry]:
        yield created
        yield from self._rows.entries(name) if self._rows else ()

    def _copy_external_text(self, table: VirtualTable) -> None:
        """Copy the text a page at a time, since all of it may be too much for one transaction."""
        query, number = table.external_query()
        name = identifier(table.name)
        insert = f"INSERT INTO {name} ({identifiers(table.copied_columns)}) {query}"
        after = f"{number} > coalesce((SELECT max({table.rowid}) FROM {name}), -9e999)"
        page = sql_op(f"{insert} WHERE {after} ORDER BY {number} LIMIT {BATCH_ROWS}")
        while self._session.run([page])[0].changes == BATCH_ROWS:
            pass

    def _copy_rows(self, table: VirtualTable) -> None:
        columns = table.copied_columns
        try:
            with closing(self._in_sqlite(table)) as file:
                rows = (outgoing(0, columns, row, None) for row in file.execute(table.query(file)))
                for batch in batches(rows, BATCH_ROWS):
                    contents = [row.content for row in batch]
                    self._session.run(insertion_ops(table.name, contents, Countdown())[0])
        except READ_ERRORS as error:
            raise ShellError(f"The rows of {table} cannot be read: {reason_for(error)}.") from None

    def _in_sqlite(self, table: VirtualTable) -> apsw.Connection:
        """Put a virtual table together again in a temporary database."""
        file = connect("")
        file.limit(apsw.SQLITE_LIMIT_ATTACHED, 0)
        with file:
            for name in self._shadows.keys() & map(folded, table.shadow_tables()):
                for entry in self._statements_of(name, self._shadows[name]):
                    file.execute(entry.text).fetchall()
        file.pragma("writable_schema", "ON")
        insert = "INSERT INTO sqlite_master VALUES ('table', ?1, ?1, 0, ?2)"
        file.execute(insert, [table.name, table.sql])
        file.pragma("writable_schema", "RESET")
        return file
