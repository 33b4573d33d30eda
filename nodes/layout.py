"""Makes, changes and drops the SQLite tables and indexes behind a table.

Columns are named by position, so a user's names cannot collide with ours. No index on them is
unique, because writes reach a replica out of order.

Indexing a large table in one statement would stall the event loop. Such a table is copied, a
slice at a time, into a twin that has the index; triggers keep the twin current until the swap.

An index on an expression holds what one build of SQLite computed. Its name says which, so after a
change of build it is dropped before any write, and made again as a new one is.
"""

import math
import re
from collections.abc import Iterable
from typing import Any

import apsw
import msgspec
from xxhash import xxh3_64_hexdigest

from quorlite.nodes import sqlite
from quorlite.nodes.database import Database
from quorlite.protocol import limits
from quorlite.protocol.catalog import BUILT_IN_TABLES, Column, Table
from quorlite.protocol.supervisor import Supervisor

INDEX_AT_ONCE_ROWS = 10 * limits.SLICE_ROWS
COPY_ROWS = 4 * limits.SLICE_ROWS
NEARLY_INDEXED_ROWS = 100 * COPY_ROWS
_MIRRORED = ("INSERT", "UPDATE", "DELETE")
# Replicas never compare by a collation that this SQLite lacks, so they may store it as any.
_UNKNOWN_COLLATION = re.compile(r"COLLATE (?!(BINARY|NOCASE|RTRIM)\b)[^,]*")


def _literal(value: Any) -> str:
    if isinstance(value, bytes):
        return f"x'{value.hex()}'"
    if isinstance(value, str):
        # Text may hold a NUL, which SQL cannot.
        return f"(CAST(x'{value.encode().hex()}' AS TEXT))"
    if isinstance(value, float) and math.isinf(value):
        return "9e999" if value > 0 else "-9e999"
    return "NULL" if value is None else repr(value)


def _known(terms: str) -> str:
    return _UNKNOWN_COLLATION.sub("COLLATE BINARY", terms)


def _column(slot: int, column: Column) -> str:
    collation = column.collation if column.collation in ("NOCASE", "RTRIM") else "BINARY"
    return f"c{slot} {column.affinity} COLLATE {collation} DEFAULT {_literal(column.default)}"


def _index_suffix(table: Table, terms: str) -> str:
    computed_by = f"{sqlite.BUILD} {table.reindexed}" if "(" in terms else ""
    return xxh3_64_hexdigest((terms + computed_by).encode())


def _create(connection: apsw.Connection, name: str, table: Table, identity: str) -> None:
    columns = ", ".join(_column(slot, column) for slot, column in enumerate(table.columns))
    connection.execute(
        f"CREATE TABLE {name} (key BLOB NOT NULL, shard INTEGER NOT NULL, "
        f"version INTEGER NOT NULL, live INTEGER NOT NULL, {columns}, UNIQUE ({identity}))"
    )


def create_tables(connection: apsw.Connection, table: Table) -> None:
    """Make the SQLite tables for a table's rows and for its history."""
    _create(connection, f"rows_{table.id}", table, "key, shard")
    _create(connection, f"history_{table.id}", table, "key, shard, version")


def create_indexes(
    connection: apsw.Connection, name: str, table: Table, indexes: Iterable[str]
) -> None:
    for terms in indexes:
        # An index keeps its name through the swap, so a twin's needs a number of its own.
        index = f"{name}_{connection.pragma('schema_version')}_{_index_suffix(table, terms)}"
        # Nothing is computed for a tombstone. A fragment's plain `live` does not match this.
        only_live = " WHERE live = 1" * ("(" in terms)
        connection.execute(f"CREATE INDEX {index} ON {name} ({_known(terms)}){only_live}")


class TableLayout:
    """Keeps the SQLite tables and indexes in line with each table's definition."""

    def __init__(self, database: Database, supervisor: Supervisor) -> None:
        self._database = database
        self._execute = database.execute
        self._connection = database.connection
        self._supervisor = supervisor
        # The definition that each twin is being built for.
        self._twins: dict[int, Table] = {}
        # The name of each index that is ready, by its table and its terms.
        self.index_names: dict[int, dict[str, str]] = {}

    def open(self) -> list[Table]:
        """Return every table, after making the built-in ones and resuming unfinished indexes."""
        stored = [
            msgspec.msgpack.decode(definition, type=Table)
            for (definition,) in self._execute("SELECT definition FROM tables").fetchall()
        ]
        for table in stored:
            if self._indexes_on(f"twin_{table.id}").keys() != self._wanted(table).keys():
                self._drop_twin(table.id)
            self._index(table)
        for table in BUILT_IN_TABLES.values():
            if all(other.id != table.id for other in stored):
                self.install(table, None)
                stored.append(table)
        return stored

    def install(self, table: Table, before: Table | None) -> None:
        self._execute(
            "REPLACE INTO tables VALUES (?, ?)", (table.id, msgspec.msgpack.encode(table))
        )
        rows, history = f"rows_{table.id}", f"history_{table.id}"
        if before is None:
            create_tables(self._connection, table)
        elif (table.columns, self._wanted(table)) == (before.columns, self._wanted(before)):
            return
        else:
            self._drop_twin(table.id)
            for slot in range(len(before.columns), len(table.columns)):
                for name in (rows, history):
                    self._execute(f"ALTER TABLE {name} ADD {_column(slot, table.columns[slot])}")
        self._index(table)

    def is_nearly_indexed(self, table: int) -> bool:
        """Say whether a table's twin is being filled, and has a second or two to go."""
        progress = self._database.recall(f"twin_{table}", tuple[int, int])
        return progress is not None and progress[1] - progress[0] <= NEARLY_INDEXED_ROWS

    def drop(self, table: int) -> None:
        self._execute("DELETE FROM tables WHERE id = ?", (table,))
        self._drop_twin(table)
        del self.index_names[table]
        self._execute(f"DROP TABLE rows_{table}")
        self._execute(f"DROP TABLE history_{table}")

    @staticmethod
    def _wanted(table: Table) -> dict[str, str]:
        """Give the terms of each of a table's indexes, by the end of its name."""
        return {_index_suffix(table, terms): terms for terms in table.indexes}

    def _indexes_on(self, name: str) -> dict[str, str]:
        """Give the name of each index that a SQLite table has, by its end."""
        made = self._execute("SELECT name FROM pragma_index_list(?) WHERE origin = 'c'", (name,))
        return {index.rpartition("_")[2]: index for (index,) in made}

    def _name_indexes(self, table: Table) -> None:
        names = self._indexes_on(f"rows_{table.id}")
        wanted = self._wanted(table).items()
        self.index_names[table.id] = {terms: names[end] for end, terms in wanted if end in names}

    def _index(self, table: Table) -> None:
        self._make_indexes(table)
        self._name_indexes(table)

    def _make_indexes(self, table: Table) -> None:
        rows, missing = f"rows_{table.id}", self._wanted(table)
        for suffix, index in self._indexes_on(rows).items():
            if not missing.pop(suffix, None):
                self._execute(f"DROP INDEX {index}")
        if not missing:
            return
        if not self._indexes_on(f"twin_{table.id}"):
            if not self._execute(f"SELECT 1 FROM {rows} LIMIT 1 OFFSET {INDEX_AT_ONCE_ROWS}").get:
                create_indexes(self._connection, rows, table, missing.values())
                return
            self._start_twin(table)
        self._twins[table.id] = table
        self._supervisor.spawn(self._fill_twin(table))

    def _start_twin(self, table: Table) -> None:
        rows, twin = f"rows_{table.id}", f"twin_{table.id}"
        _create(self._connection, twin, table, "key, shard")
        create_indexes(self._connection, twin, table, table.indexes)
        for event in _MIRRORED:
            row = "OLD" if event == "DELETE" else "NEW"
            item = f"key = {row}.key AND shard = {row}.shard"
            self._execute(
                f"CREATE TRIGGER {twin}_{event} AFTER {event} ON {rows} BEGIN "
                f"DELETE FROM {twin} WHERE {item}; "
                f"INSERT INTO {twin} SELECT * FROM {rows} WHERE {item}; END"
            )
        # Rows that come later are the triggers' to copy.
        self._database.remember(twin, (0, self._execute(f"SELECT max(rowid) FROM {rows}").get))

    async def _fill_twin(self, table: Table) -> None:
        """Copy a table into its twin a slice at a time, and then swap the two.

        It goes on from the last slice that was stored, which may be from before a restart.
        """
        rows, twin = f"rows_{table.id}", f"twin_{table.id}"
        while self._twins.get(table.id) is table:
            progress = self._database.recall(twin, tuple[int, int])
            assert progress
            copied, end = progress
            self._execute(
                f"INSERT OR IGNORE INTO {twin} SELECT * FROM {rows} WHERE rowid > ? AND rowid <= ?",
                (copied, copied + COPY_ROWS),
            )
            self._database.remember(twin, (copied + COPY_ROWS, end))
            if copied + COPY_ROWS >= end:
                self._execute(f"DROP TABLE {rows}")
                self._execute(f"ALTER TABLE {twin} RENAME TO {rows}")
                self._drop_twin(table.id)
                self._name_indexes(table)
            await self._database.synced()

    def _drop_twin(self, table: int) -> None:
        self._twins.pop(table, None)
        self._execute("DELETE FROM facts WHERE name = ?", (f"twin_{table}",))
        for event in _MIRRORED:
            self._execute(f"DROP TRIGGER IF EXISTS twin_{table}_{event}")
        self._execute(f"DROP TABLE IF EXISTS twin_{table}")
