"""Copies a snapshot's definitions and rows into a SQLite file, for a backup or an export.

A cluster never judges a stored row again, and SQLite judges every row that it is given. What it
refuses goes to the caller, so the file stays sound and nothing is dropped.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import apsw

from quorlite.cli.transfer.sqlite_files import REFUSALS, create, reason_for
from quorlite.cli.transfer.tables import SchemaObject, definition_of, insert_statement
from quorlite.protocol.answers.bulk import Manifest, TableFacts
from quorlite.protocol.sql_values import SqlValue
from quorlite.query.write.sequences import last_followed

Page = Sequence[Sequence[SqlValue]]
Pages = Iterator[Page]


class RefusalHandler(Protocol):
    """Takes the definitions and rows that SQLite refuses."""

    def definition(self, definition: SchemaObject, reason: str) -> None: ...

    def row(self, table: TableFacts, row: Sequence[SqlValue], reason: str) -> None: ...


class SnapshotCopy:
    """Fills one SQLite file from a snapshot, and counts each table's rows."""

    def __init__(self, file: apsw.Connection, refused: RefusalHandler) -> None:
        self._file = file
        self._refused = refused
        # Each table's number of rows, those that were refused included.
        self.counts: dict[str, int] = {}

    def run(
        self,
        manifest: Manifest,
        pages_of: Callable[[TableFacts], Pages],
        show: Callable[[int], None],
    ) -> None:
        """Copy everything, and raise each table's `highest_id` past the ids that its rows have."""
        definitions = [definition_of(sql) for sql in manifest.definitions]
        self._file.pragma("user_version", manifest.user_version)
        self._file.pragma("application_id", manifest.application_id)
        self._define([each for each in definitions if each.kind in ("table", "view")])
        for table in manifest.tables:
            earlier = sum(self.counts.values())
            self.counts[table.name] = 0
            for page in pages_of(table):
                self._insert(table, page)
                table.highest_id = _highest_id(table, page)
                self.counts[table.name] += len(page)
                show(earlier + self.counts[table.name])
            self._set_counter(table)
        # An index is built faster from all of its rows, and then cannot keep any of them out.
        # A trigger would fire on rows that have already had its effects.
        self._define([each for each in definitions if each.kind in ("index", "trigger")])

    def _define(self, definitions: list[SchemaObject]) -> None:
        for definition in definitions:
            try:
                with self._file:
                    create(self._file, definition.sql)
            except REFUSALS as error:
                self._refused.definition(definition, reason_for(error))

    def _insert(self, table: TableFacts, page: Page) -> None:
        insert = insert_statement(table.name, table.columns, 1)
        # Each `with` is a savepoint. SQLite learns of a collation's failure only after it writes.
        try:
            with self._file:
                self._file.executemany(insert, page)
        except REFUSALS:
            for row in page:
                try:
                    with self._file:
                        self._file.execute(insert, row)
                except REFUSALS as error:
                    self._refused.row(table, row, reason_for(error))

    def _set_counter(self, table: TableFacts) -> None:
        if table.autoincrement and table.highest_id and self._file.table_exists("main", table.name):
            self._file.execute("DELETE FROM sqlite_sequence WHERE name = ?", [table.name])
            counter = table.name, table.highest_id
            self._file.execute("INSERT INTO sqlite_sequence VALUES (?, ?)", counter)


def _highest_id(table: TableFacts, page: Page) -> int:
    if not table.rowid:
        return table.highest_id
    place = table.columns.index(table.rowid)
    ids, last = (row[place] for row in page), last_followed(table.autoincrement)
    return max([table.highest_id, *(n for n in ids if type(n) is int and n <= last)])
