"""Making, changing and dropping the SQLite tables and indexes behind a table.

Columns are named by position, so a user's names cannot collide with ours. No index on them is
unique, because writes reach a replica out of order.

Indexing a large table in one statement would stall the event loop. Such a table is copied, a
slice at a time, into a twin that has the index; triggers keep the twin current until the swap.
"""

import math
from typing import Any

import msgspec
from xxhash import xxh3_64_hexdigest

from quorlite.nodes.database import Database
from quorlite.protocol import limits
from quorlite.protocol.catalog import BUILT_IN_TABLES, Column, Table
from quorlite.protocol.supervisor import Supervisor

INDEX_AT_ONCE_ROWS = 10 * limits.SLICE_ROWS
COPY_ROWS = 4 * limits.SLICE_ROWS
_MIRRORED = ("INSERT", "UPDATE", "DELETE")


def _literal(value: Any) -> str:
    if isinstance(value, bytes):
        return f"x'{value.hex()}'"
    if isinstance(value, str):
        # Text may hold a NUL, which SQL cannot.
        return f"(CAST(x'{value.encode().hex()}' AS TEXT))"
    if isinstance(value, float) and math.isinf(value):
        return "9e999" if value > 0 else "-9e999"
    return "NULL" if value is None else repr(value)


def _column(slot: int, column: Column) -> str:
    return (
        f"c{slot} {column.affinity} COLLATE {column.collation} DEFAULT {_literal(column.default)}"
    )


def _index_suffix(terms: str) -> str:
    return xxh3_64_hexdigest(terms.encode())


class Layout:
    def __init__(self, database: Database, supervisor: Supervisor) -> None:
        self._database = database
        self._execute = database.execute
        self._supervisor = supervisor
        # The definition that each twin is being built for.
        self._twins: dict[int, Table] = {}

    def open(self) -> list[Table]:
        """Every table, once those that are built in exist and unfinished indexes are restarted."""
        stored = [
            msgspec.msgpack.decode(definition, type=Table)
            for (definition,) in self._execute("SELECT definition FROM tables").fetchall()
        ]
        for table in stored:
            self._drop_twin(table.id)
            self._index(table)
        if not stored:
            stored = list(BUILT_IN_TABLES.values())
            for table in stored:
                self.install(table, None)
        return stored

    def install(self, table: Table, before: Table | None) -> None:
        # First, since a write opens the SQLite transaction and a CREATE alone would not.
        self._execute(
            "REPLACE INTO tables VALUES (?, ?)", (table.id, msgspec.msgpack.encode(table))
        )
        rows, history = f"rows_{table.id}", f"history_{table.id}"
        if before is None:
            self._create(rows, table, "key, shard")
            self._create(history, table, "key, shard, version")
        elif (table.columns, table.indexes) == (before.columns, before.indexes):
            return
        else:
            self._drop_twin(table.id)
            for slot in range(len(before.columns), len(table.columns)):
                for name in (rows, history):
                    self._execute(f"ALTER TABLE {name} ADD {_column(slot, table.columns[slot])}")
        self._index(table)

    def drop(self, table: int) -> None:
        self._execute("DELETE FROM tables WHERE id = ?", (table,))
        self._drop_twin(table)
        self._execute(f"DROP TABLE rows_{table}")
        self._execute(f"DROP TABLE history_{table}")

    def _create(self, name: str, table: Table, identity: str) -> None:
        columns = ", ".join(_column(slot, column) for slot, column in enumerate(table.columns))
        self._execute(
            f"CREATE TABLE {name} (key BLOB NOT NULL, shard INTEGER NOT NULL, "
            f"version INTEGER NOT NULL, live INTEGER NOT NULL, {columns}, UNIQUE ({identity}))"
        )

    def _index(self, table: Table) -> None:
        rows = f"rows_{table.id}"
        missing = {_index_suffix(terms): terms for terms in table.indexes}
        made = self._execute("SELECT name FROM pragma_index_list(?) WHERE origin = 'c'", (rows,))
        for (index,) in made.fetchall():
            if not missing.pop(index.rpartition("_")[2], None):
                self._execute(f"DROP INDEX {index}")
        if not missing:
            return
        large = self._execute(f"SELECT 1 FROM {rows} LIMIT 1 OFFSET {INDEX_AT_ONCE_ROWS}")
        if large.fetchall():
            self._start_twin(table)
        else:
            self._create_indexes(rows, table, list(missing.values()))

    def _create_indexes(self, name: str, table: Table, indexes: list[str]) -> None:
        for terms in indexes:
            # An index keeps its name through the swap, so the revision sets a twin's apart.
            index = f"{name}_{table.revision}_{_index_suffix(terms)}"
            self._execute(f"CREATE INDEX {index} ON {name} ({terms})")

    def _start_twin(self, table: Table) -> None:
        rows, twin = f"rows_{table.id}", f"twin_{table.id}"
        self._create(twin, table, "key, shard")
        self._create_indexes(twin, table, list(table.indexes))
        for event in _MIRRORED:
            row = "OLD" if event == "DELETE" else "NEW"
            item = f"key = {row}.key AND shard = {row}.shard"
            self._execute(
                f"CREATE TRIGGER {twin}_{event} AFTER {event} ON {rows} BEGIN "
                f"DELETE FROM {twin} WHERE {item}; "
                f"INSERT INTO {twin} SELECT * FROM {rows} WHERE {item}; END"
            )
        self._twins[table.id] = table
        # Rows that come later are the triggers' to copy.
        (end,) = self._execute(f"SELECT max(rowid) FROM {rows}").fetchone()
        self._supervisor.spawn(self._fill_twin(table, end))

    async def _fill_twin(self, table: Table, end: int) -> None:
        rows, twin = f"rows_{table.id}", f"twin_{table.id}"
        copied = 0
        while self._twins.get(table.id) is table:
            self._execute(
                f"INSERT OR IGNORE INTO {twin} SELECT * FROM {rows} WHERE rowid > ? AND rowid <= ?",
                (copied, copied + COPY_ROWS),
            )
            copied += COPY_ROWS
            if copied >= end:
                del self._twins[table.id]
                self._execute(f"DROP TABLE {rows}")
                self._execute(f"ALTER TABLE {twin} RENAME TO {rows}")
            await self._database.synced()

    def _drop_twin(self, table: int) -> None:
        self._twins.pop(table, None)
        for event in _MIRRORED:
            self._execute(f"DROP TRIGGER IF EXISTS twin_{table}_{event}")
        self._execute(f"DROP TABLE IF EXISTS twin_{table}")
