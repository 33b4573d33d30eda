"""Holds the SQL that reads and writes one table's current rows, and leads into its history."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import apsw

from quorlite.nodes.bulk_insert import insert_block, insert_rows
from quorlite.nodes.database import Database
from quorlite.nodes.history import History
from quorlite.nodes.write_log import WriteLog
from quorlite.protocol.blocks import Block
from quorlite.protocol.catalog import Table
from quorlite.protocol.items import ABSENT, Change, Item, Row, Span, Values
from quorlite.protocol.messages import LogEntry

ITEM = "key = ?1 AND shard = ?2"
KEEP_PLACE = "INSERT OR IGNORE INTO rows_{table} (key, shard, version, live) VALUES (?, ?, 0, 0)"
# Damage can give a row any version, even one below zero.
BEFORE_ALL = -(2**63)

# A key and a shard.
_Name = tuple[bytes, int]


def _row(stored: tuple[Any, ...] | None) -> Row:
    return Row(stored[0], stored[2:] if stored[1] else None) if stored else ABSENT


def _link(rows: dict[int, Values], above: int, until: int, linked: list[Values]) -> int:
    """Chain those of an item's rows that are above a version to `until`, and return the lowest."""
    for version in sorted(rows, reverse=True):
        if version > above:
            linked.append((until, *rows[version]))
            until = version
    return until


def _is_same(one: object, other: object) -> bool:
    return type(one) is type(other) and one == other


class StoredTable:
    """Reads and writes the two SQLite tables that `nodes/layout.py` makes for a table."""

    def __init__(self, database: Database, table: Table, history: type[History] = History) -> None:
        self._database = database
        self.definition = table
        self._id = table.id
        self._blank = (None,) * len(table.columns)
        self._defaults = tuple(column.default for column in table.columns)
        rows = self._rows = f"rows_{table.id}"
        changing = ["version", "live", *(f"c{place}" for place in range(len(table.columns)))]
        self._fields = ", ".join(changing)
        self.history = history(database, table.id, self._fields)
        self._read = f"SELECT {self._fields} FROM {rows} WHERE {ITEM}"
        self._read_head = f"SELECT version, live FROM {rows} WHERE {ITEM}"
        self._find_keys = f"SELECT key FROM carray(?) CROSS JOIN {rows} ON key = value"
        self._find_tombstones = (
            f"SELECT version, {table.id}, key, shard FROM carray(?) CROSS JOIN {rows} "
            "ON key = value WHERE NOT live"
        )
        self._highest_rowid = f"SELECT max(rowid) FROM {rows}"
        self._find_heads = (
            f"SELECT key, shard, version, held.rowid FROM carray(?) CROSS JOIN {rows} held "
            "ON key = value"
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
        found = self._database.execute(self._find_keys, (apsw.carray(tuple(keys)),))
        return {key for (key,) in found}

    def has_key_in(self, span: Span) -> bool:
        query = f"SELECT 1 FROM {self._rows} WHERE key >= ? AND key < ? LIMIT 1"
        return bool(self._database.execute(query, (span.low, span.end)).get)

    def tombstones_among(self, entries: list[LogEntry]) -> set[LogEntry]:
        """Return the deletes that are still current, under the keys of these writes."""
        keys = apsw.carray(tuple({entry[2] for entry in entries}))
        return set(self._database.execute(self._find_tombstones, (keys,)))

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
        found = self.history.replaced_since(at, most)
        return [Change(Item(self._id, row[0], row[1]), _row(row[2:])) for row in found]

    def versions(self, after: tuple[bytes, int, int]) -> Iterator[Change]:
        """Yield the stored versions after this one: items in order, each from its newest."""
        item = Item(self._id, after[0], after[1])
        if (row := self.read(item, after[2] - 1)) is not ABSENT:
            yield from self._back_from(item, row)
        cursor = self._database.execute(
            f"SELECT EXISTS (SELECT 1 FROM history_{self._id} past WHERE past.until = held.version "
            f"AND past.key = held.key AND past.shard = held.shard), key, shard, {self._fields} "
            f"FROM {self._rows} held WHERE (key, shard) > (?, ?) ORDER BY key, shard",
            after[:2],
        )
        try:
            for stored in cursor:
                item, row = Item(self._id, stored[1], stored[2]), _row(stored[3:])
                yield from self._back_from(item, row) if stored[0] else (Change(item, row),)
        finally:
            cursor.close()

    def write(self, changes: list[Change], log: WriteLog) -> None:
        """Store and log writes in any order. By Thomas's rule the highest version is current."""
        newest, older = self._by_item(changes)
        entries = [(version, self._id, *name) for name, rows in older.items() for version in rows]
        overwrites: list[Values] = []
        replaced: list[tuple[int, int]] = []
        # These go straight to the history, for a snapshot that falls between two versions.
        linked: list[Values] = []
        late: list[tuple[int, dict[int, Values]]] = []
        # A marker has one key in every shard, and each mention of it would find them all.
        database, keys = self._database, apsw.carray(tuple({key: None for key, _ in newest}))
        for key, shard, current, rowid in database.execute(self._find_heads, (keys,)):
            if write := newest.pop((key, shard), None):
                entries.append((until := write[2], self._id, key, shard))
                if write[2] < current:
                    older[key, shard][write[2]] = write
                if older and (others := older.pop((key, shard), None)):
                    until = _link(others, current, until, linked)
                    if behind := {v: row for v, row in others.items() if v < current}:
                        late.append((current, behind))
                if write[2] > current:
                    overwrites.append((*write[2:], rowid))
                    replaced.append((until, rowid))
        for name, others in older.items():
            _link(others, BEFORE_ALL, newest[name][2], linked)
        if overwrites:
            self.history.archive(replaced)
            database.execute_many(self._overwrite, overwrites)
        if newest:
            with self._appending(log):
                insert_rows(database.connection, self._rows, [*newest.values()], "INSERT OR FAIL")
        self.history.add(linked)
        if late:
            self.history.splice(late)
        log.add(entries)

    def append(self, block: Block, version: int, log: WriteLog) -> None:
        """Store and log a block of rows whose keys the table does not have."""
        with self._appending(log):
            insert_block(self._database.connection, self._rows, block, version)

    def drop_row(self, key: bytes, shard: int, version: int, even_live: bool) -> bool:
        """Delete an item that is still at this version, and say whether it was."""
        self._database.execute(
            f"DELETE FROM {self._rows} WHERE {ITEM} AND version = ?3 AND (?4 OR NOT live)",
            (key, shard, version, even_live),
        )
        return self._database.connection.changes() > 0

    def drop_versions(self, item: Item, above: int, through: int) -> None:
        """Delete an item's versions in a range. The newest of the rest is then the current one."""
        current, _ = self.head(item)
        if current > through:
            _, following = self.history.around(item.key, item.shard, current, through)
            self.history.drop_between(item, above, following)
        elif current > above and self.drop_row(item.key, item.shard, current, even_live=True):
            self.history.drop_between(item, above, current)
            self.history.make_current(item, current)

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

    def _by_item(
        self, changes: list[Change]
    ) -> tuple[dict[_Name, Values], defaultdict[_Name, dict[int, Values]]]:
        """Give each item's newest write as a whole row, and any others by their versions."""
        newest: dict[_Name, Values] = {}
        older: defaultdict[_Name, dict[int, Values]] = defaultdict(dict)
        for change in changes:
            item, row = change.item, change.row
            live, values = (0, self._blank) if row.values is None else (1, row.values)
            if len(values) < len(self._defaults):
                values = (*values, *self._defaults[len(values) :])
            stored = (item.key, item.shard, row.version, live, *values)
            other = newest.setdefault(name := (item.key, item.shard), stored)
            if other[2] < row.version:
                newest[name], older[name][other[2]] = stored, other
            elif other[2] > row.version:
                older[name].setdefault(row.version, stored)
        return newest, older

    @contextmanager
    def _appending(self, log: WriteLog) -> Iterator[None]:
        """Log the rows that a block of code adds to the table."""
        highest = self._database.execute(self._highest_rowid).get or 0
        yield
        log.add_rows(self._id, highest)

    def _back_from(self, item: Item, row: Row) -> Iterator[Change]:
        yield Change(item, row)
        for stored in self.history.before(item, row.version):
            yield Change(item, _row(stored))

    def _as_of(self, item: Item, current: Row, at: int | None) -> Row:
        if at is None or current.version <= at:
            return current
        return _row(self.history.read(item, current.version, at))
