"""Holds the SQL that reads and writes one table's current rows and its history."""

from array import array
from collections.abc import Iterable, Iterator
from typing import Any

import apsw

from quorlite.nodes.bulk_insert import insert_block, insert_rows
from quorlite.nodes.database import Database
from quorlite.nodes.write_log import WriteLog
from quorlite.protocol.blocks import Block
from quorlite.protocol.catalog import Table
from quorlite.protocol.items import ABSENT, Change, Item, Row, Span, Values

ITEM = "key = ?1 AND shard = ?2"
KEEP_PLACE = "INSERT OR IGNORE INTO rows_{table} (key, shard, version, live) VALUES (?, ?, 0, 0)"


def history_as_of(table: int, columns: str, key: str, shard: str, at: str) -> str:
    """Return a SELECT of the history row that an item had at a version, if it had one.

    This is the rule of every snapshot read: take the current row if it is no newer than the
    version, and otherwise this one. All the arguments but `table` are SQL.
    """
    return (
        f"SELECT {columns} FROM history_{table} past WHERE past.key = {key} "
        f"AND past.shard = {shard} AND past.version <= {at} ORDER BY past.version DESC LIMIT 1"
    )


def _row(stored: tuple[Any, ...] | None) -> Row:
    return Row(stored[0], stored[2:] if stored[1] else None) if stored else ABSENT


def _is_same(one: object, other: object) -> bool:
    return type(one) is type(other) and one == other


class StoredTable:
    """Reads and writes the two SQLite tables that `nodes/layout.py` makes for a table."""

    def __init__(self, database: Database, table: Table) -> None:
        self._database = database
        self.definition = table
        self._id = table.id
        self._blank = (None,) * len(table.columns)
        self._defaults = tuple(column.default for column in table.columns)
        rows, history = self._rows, self._history = f"rows_{table.id}", f"history_{table.id}"
        changing = ["version", "live", *(f"c{place}" for place in range(len(table.columns)))]
        self._fields = ", ".join(changing)
        self._read = f"SELECT {self._fields} FROM {rows} WHERE {ITEM}"
        self._read_head = f"SELECT version, live FROM {rows} WHERE {ITEM}"
        self._find_keys = f"SELECT key FROM carray(?) CROSS JOIN {rows} ON key = value"
        self._find_tombstones = f"{self._find_keys} WHERE NOT live"
        self._find_histories = (
            f"SELECT value FROM carray(?) WHERE EXISTS (SELECT 1 FROM {history} WHERE key = value)"
        )
        self._highest_rowid = f"SELECT max(rowid) FROM {rows}"
        self._read_past = history_as_of(table.id, self._fields, "?1", "?2", "?3")
        self._find_heads = (
            f"SELECT key, shard, version, held.rowid FROM carray(?) CROSS JOIN {rows} held "
            "ON key = value"
        )
        self._archive = (
            f"INSERT OR IGNORE INTO {history} SELECT held.* FROM carray(?) "
            f"CROSS JOIN {rows} held ON held.rowid = value"
        )
        # OR FAIL spares SQLite a statement journal.
        self._overwrite = (
            f"UPDATE OR FAIL {rows} SET ({self._fields}) = ({', '.join('?' * len(changing))}) "
            "WHERE rowid = ?"
        )

    def head(self, item: Item) -> tuple[int, bool]:
        """Return an item's current version and whether it is live, without reading its values."""
        found = self._database.execute(self._read_head, (item.key, item.shard)).fetchone()
        return (found[0], bool(found[1])) if found else (0, False)

    def keys_among(self, keys: Iterable[bytes]) -> set[bytes]:
        """Return those of the keys under which some shard has a row or a tombstone."""
        return self._among(self._find_keys, keys)

    def has_key_in(self, span: Span) -> bool:
        query = f"SELECT 1 FROM {self._rows} WHERE key >= ? AND key < ? LIMIT 1"
        return bool(self._database.execute(query, (span.low, span.end)).get)

    def tombstones_among(self, keys: Iterable[bytes]) -> set[bytes]:
        return self._among(self._find_tombstones, keys)

    def histories_among(self, keys: Iterable[bytes]) -> set[bytes]:
        return self._among(self._find_histories, keys)

    def read(self, item: Item, at: int | None) -> Row:
        current = self._database.execute(self._read, (item.key, item.shard)).fetchone()
        return self._as_of(item, _row(current), at)

    def scan(self, span: Span, reverse: bool, at: int | None) -> Iterator[Change]:
        """Yield every item in a span as of `at`. One that was first written later is ABSENT."""
        bounds = (span.low,) if span.high is None else (span.low, span.high)
        cursor = self._database.execute(
            f"SELECT key, shard, {self._fields} FROM {self._rows} WHERE key >= ? "
            f"{'' if span.high is None else 'AND key < ?'} "
            f"ORDER BY {'key DESC, shard DESC' if reverse else 'key, shard'}",
            bounds,
        )
        try:
            for stored in cursor:
                item = Item(self._id, stored[0], stored[1])
                yield Change(item, self._as_of(item, _row(stored[2:]), at))
        finally:
            cursor.close()

    def select(
        self, index: str | None, condition: str, bindings: Values, at: int
    ) -> Iterator[tuple[Change, bool]]:
        """Yield the rows no newer than `at`, each with whether it is live.

        `condition` ends the query's WHERE clause. A tombstone comes with its stored values.
        """
        through = f"INDEXED BY {index}" if index else ""
        cursor = self._database.execute(
            f"SELECT key, shard, {self._fields} FROM {self._rows} {through} "
            f"WHERE version <= ? {condition}",
            (at, *bindings),
        )
        try:
            for stored in cursor:
                item = Item(self._id, stored[0], stored[1])
                yield Change(item, Row(stored[2], stored[4:])), stored[3]
        finally:
            cursor.close()

    def replaced_since(self, at: int, most: int) -> list[Change]:
        """Return up to `most` rows that were live at a version, and have been written since."""
        past = history_as_of(self._id, "rowid", "log.key", "log.shard", "?1")
        found = self._database.execute(
            f"SELECT key, shard, {self._fields} FROM {self._history} WHERE live AND rowid IN "
            f"(SELECT ({past}) FROM log WHERE version > ?1 AND tbl = {self._id}) LIMIT ?2",
            (at, most),
        )
        return [Change(Item(self._id, row[0], row[1]), _row(row[2:])) for row in found.fetchall()]

    def versions(self, past: bool, after: tuple[bytes, int, int]) -> Iterator[Change]:
        """Yield the current rows or the history, in the order of key, shard and version."""
        order = "key, shard, version" if past else "key, shard"
        cursor = self._database.execute(
            f"SELECT key, shard, {self._fields} FROM {self._history if past else self._rows} "
            f"WHERE ({order}) > (?, ?{', ?' * past}) ORDER BY {order}",
            after[: 2 + past],
        )
        try:
            for stored in cursor:
                yield Change(Item(self._id, stored[0], stored[1]), _row(stored[2:]))
        finally:
            cursor.close()

    def write(self, changes: list[Change], log: WriteLog) -> None:
        """Store and log writes in any order. By Thomas's rule the highest version is current."""
        newest: dict[tuple[bytes, int], Values] = {}
        # These go straight to the history, for a snapshot that falls between two versions.
        past: list[Values] = []
        for change in changes:
            item, row = change.item, change.row
            live, values = (0, self._blank) if row.values is None else (1, row.values)
            if len(values) < len(self._defaults):
                values = (*values, *self._defaults[len(values) :])
            stored = (item.key, item.shard, row.version, live, *values)
            other = newest.setdefault(name := (item.key, item.shard), stored)
            if other[2] < row.version:
                newest[name] = stored
                past.append(other)
            elif other[2] > row.version:
                past.append(stored)
        entries = [(row[2], self._id, row[0], row[1]) for row in past]
        overwrites: list[Values] = []
        database, keys = self._database, apsw.carray(tuple([key for key, _ in newest]))
        for key, shard, version, rowid in database.execute(self._find_heads, (keys,)):
            if write := newest.pop((key, shard), None):
                entries.append((write[2], self._id, key, shard))
                if write[2] > version:
                    overwrites.append((*write[2:], rowid))
                elif write[2] < version:
                    past.append(write)
        if overwrites:
            database.execute(self._archive, (apsw.carray(array("q", [o[-1] for o in overwrites])),))
            database.execute_many(self._overwrite, overwrites)
        if newest:
            highest = database.execute(self._highest_rowid).get or 0
            insert_rows(database.connection, self._rows, list(newest.values()), "INSERT OR FAIL")
            log.add_rows(self._id, highest)
        insert_rows(database.connection, self._history, past, "INSERT OR IGNORE")
        log.add(entries)

    def append(self, block: Block, version: int, log: WriteLog) -> None:
        """Store and log a block of rows whose keys the table does not have."""
        highest = self._database.execute(self._highest_rowid).get or 0
        insert_block(self._database.connection, self._rows, block, version)
        log.add_rows(self._id, highest)

    def drop_history(self, key: bytes, shard: int, below: int) -> list[tuple[int]]:
        """Delete the versions of an item that `below` replaced, and say which they were."""
        return self._database.execute(
            f"DELETE FROM {self._history} WHERE {ITEM} AND version < ?3 RETURNING version",
            (key, shard, below),
        ).fetchall()

    def drop_row(self, key: bytes, shard: int, version: int, even_live: bool) -> bool:
        """Delete an item that is still at this version, and say whether it was."""
        self._database.execute(
            f"DELETE FROM {self._rows} WHERE {ITEM} AND version = ?3 AND (?4 OR NOT live)",
            (key, shard, version, even_live),
        )
        return self._database.connection.changes() > 0

    def drop_versions(self, item: Item, above: int, through: int) -> None:
        """Delete an item's versions in a range. The newest of the rest is then the current one."""
        execute, named = self._database.execute, (item.key, item.shard)
        for name in (self._rows, self._history):
            execute(
                f"DELETE FROM {name} WHERE {ITEM} AND version > ?3 AND version <= ?4",
                (*named, above, through),
            )
        execute(
            f"INSERT OR IGNORE INTO {self._rows} SELECT * FROM {self._history} WHERE {ITEM} "
            "ORDER BY version DESC LIMIT 1",
            named,
        )
        current, _ = self.head(item)
        execute(f"DELETE FROM {self._history} WHERE {ITEM} AND version = ?3", (*named, current))

    def keep_place(self, item: Item) -> None:
        """Give a lost item a row of version 0, if it has none, so that no scan passes it by."""
        self._database.execute(KEEP_PLACE.format(table=self._id), (item.key, item.shard))

    def without_defaults(self, row: Row) -> Row:
        """Strip a row's trailing defaults, so that it is the same before and after ADD COLUMN."""
        values = row.values or ()
        end = len(values)
        while end and _is_same(values[end - 1], self._defaults[end - 1]):
            end -= 1
        return row if end == len(values) else Row(row.version, values[:end])

    def _among(self, query: str, keys: Iterable[bytes]) -> set[bytes]:
        return {key for (key,) in self._database.execute(query, (apsw.carray(tuple(keys)),))}

    def _as_of(self, item: Item, current: Row, at: int | None) -> Row:
        if at is None or current.version <= at:
            return current
        return _row(self._database.execute(self._read_past, (item.key, item.shard, at)).fetchone())
