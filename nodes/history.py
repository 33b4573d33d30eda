"""Keeps the versions of a table's rows that later ones have replaced.

A replaced row is filed under `until`, the version of the item's next stored one. That is nearly
always the newest version, so the table and its index both grow at their ends, and many overwrites
share a page. An index by key would cost each of them a page of its own.

An item's versions thus form a chain that leads back from its current row. One version in sixteen
is a landmark, which is also indexed by key. A read starts from the nearest of those, and so takes
about sixteen steps however often the item has been written.

A page write that the disk has dropped can cut a chain, or bend it into a circle. So a walk goes
only to lower versions, and a new link takes the place of any that was cut off.
"""

from collections.abc import Iterator
from typing import Any

import apsw

from quorlite.nodes.bulk_insert import insert_rows
from quorlite.nodes.database import Database
from quorlite.protocol.items import Item, Values
from quorlite.protocol.messages import LogEntry

# The square scatters the landmarks, even for an item that is written at a steady pace.
_IS_LANDMARK = "(version % 65521) * (version % 65521) % 65521 % 16 = 0"
_LINK = "key = ?1 AND shard = ?2 AND until = ?3"


def _walk(table: int, key: str, shard: str, current: str, at: str) -> str:
    """Return a WITH clause that follows an item's chain back to the version that it had at `at`."""
    of_item = f"past.key = {key} AND past.shard = {shard}"
    landmark = (
        f"SELECT min(version) FROM history_{table} past INDEXED BY landmarks_{table} "
        f"WHERE {of_item} AND version > {at} AND {_IS_LANDMARK}"
    )
    return (
        f"WITH RECURSIVE walk (reached, place) AS (SELECT ifnull(({landmark}), {current}), NULL "
        f"UNION ALL SELECT past.version, past.rowid FROM walk CROSS JOIN history_{table} past "
        f"ON past.until = reached AND {of_item} WHERE reached > {at} AND past.version < reached)"
    )


def rowid_as_of(table: int, key: str, shard: str, current: str, at: str) -> str:
    """Return a SELECT of where the history has the row that an item had at a version, if any.

    This is the rule of every snapshot read: take the current row if it is no newer than the
    version, and otherwise this one. All the arguments but `table` are SQL.
    """
    return f"{_walk(table, key, shard, current, at)} SELECT place FROM walk WHERE reached <= {at}"


def replaced_since(table: int, columns: str, at: str) -> str:
    """Return a SELECT of the rows that were live at a version, and have been written since."""
    return (
        f"SELECT {columns} FROM history_{table} INDEXED BY links_{table} "
        f"WHERE until > {at} AND version <= {at} AND live"
    )


def create_indexes(connection: apsw.Connection, table: int) -> None:
    connection.execute(
        f"CREATE UNIQUE INDEX links_{table} ON history_{table} (until, key, shard);"
        f"CREATE INDEX landmarks_{table} ON history_{table} (key, shard, version) "
        f"WHERE {_IS_LANDMARK}"
    )


def link(connection: apsw.Connection, table: int) -> None:
    """Chain and index a copied history, and drop what no current row leads back to.

    Each row has its own version as its `until` so far, which keeps the room for the real one.
    """
    connection.execute(
        f"UPDATE history_{table} SET until = following FROM (SELECT past.rowid AS place, "
        f"lead(past.version, 1, held.version) OVER item AS following FROM history_{table} past "
        f"JOIN rows_{table} held USING (key, shard) WHERE past.version < held.version "
        "WINDOW item AS (PARTITION BY past.key, past.shard ORDER BY past.version) ORDER BY place) "
        f"WHERE rowid = place; DELETE FROM history_{table} WHERE until = version"
    )
    create_indexes(connection, table)


class History:
    """Reads and changes one table's `history_N`. A stored row is its version, `live` and values."""

    def __init__(self, database: Database, table: int, fields: str) -> None:
        self._database = database
        self._table = table
        self._fields = fields
        name = self._name = f"history_{table}"
        self._read_link = f"SELECT {fields} FROM {name} WHERE {_LINK} AND version < ?3"
        self._move_link = f"UPDATE OR REPLACE {name} SET until = ?4 WHERE {_LINK}"
        self._drop_link = f"DELETE FROM {name} WHERE {_LINK} RETURNING version"
        as_of = rowid_as_of(table, "?1", "?2", "?3", "?4")
        self._read = f"SELECT {fields} FROM {name} WHERE rowid = ({as_of})"
        self._find_gap = (
            f"{_walk(table, '?1', '?2', '?3', '?4')} SELECT max(reached) FILTER "
            "(WHERE reached <= ?4), min(reached) FILTER (WHERE reached > ?4) FROM walk"
        )
        self._archive = f"REPLACE INTO {name} SELECT ?, * FROM rows_{table} WHERE rowid = ?"

    def read(self, item: Item, current: int, at: int) -> Values | None:
        """Return the stored row that an item had at a version below its current one."""
        named = (item.key, item.shard, current, at)
        stored: Values | None = self._database.execute(self._read, named).fetchone()
        return stored

    def before(self, item: Item, version: int) -> Iterator[Values]:
        """Yield the stored rows that came before a stored version, the newest first."""
        execute = self._database.execute
        while stored := execute(self._read_link, (item.key, item.shard, version)).fetchone():
            yield stored
            version = stored[0]

    def replaced_since(self, at: int, most: int) -> list[Any]:
        """Return the key, the shard and the stored row of up to `most` that were live at `at`."""
        query = replaced_since(self._table, f"key, shard, {self._fields}", "?1")
        return self._database.execute(f"{query} LIMIT ?2", (at, most)).fetchall()

    def replacing(self, entries: list[LogEntry]) -> set[LogEntry]:
        """Return the writes that have history before them, in a stretch of this table's log."""
        first, last = ((entry[0], *entry[2:]) for entry in (entries[0], entries[-1]))
        query = (
            f"SELECT until, {self._table}, key, shard FROM {self._name} "
            "WHERE (until, key, shard) BETWEEN (?, ?, ?) AND (?, ?, ?)"
        )
        return set(self._database.execute(query, (*first, *last)))

    def archive(self, replaced: list[tuple[int, int]]) -> None:
        """Copy current rows here. Each is given as the version that follows it, and its rowid."""
        self._database.execute_many(self._archive, replaced)

    def add(self, linked: list[Values]) -> None:
        """Add whole rows, each with its `until` first, that continue their items' chains."""
        insert_rows(self._database.connection, self._name, linked, "REPLACE")

    def splice(self, late: list[tuple[int, dict[int, Values]]]) -> None:
        """Put rows that have come late in their chains, unless they are there already.

        Each item is given as a stored version, and whole rows below that by their versions.
        """
        linked: list[Values] = []
        moved: dict[Values, int] = {}
        for current, rows in late:
            lower: int | None = current
            for version in sorted(rows, reverse=True):
                key, shard = rows[version][:2]
                if lower is not None and version < lower:
                    lower, upper = self.around(key, shard, lower, version)
                    until = upper
                if version != lower:
                    linked.append((until, *rows[version]))
                    moved[key, shard, upper] = until = version
        self._database.execute_many(self._move_link, [(*at, to) for at, to in moved.items()])
        self.add(linked)

    def around(self, key: object, shard: object, stored: int, at: int) -> tuple[int | None, int]:
        """Return the version that an item had at `at`, if any, and the next, up to a stored one."""
        lower, upper = self._database.execute(self._find_gap, (key, shard, stored, at)).fetchone()
        return lower, upper

    def drop_before(self, key: bytes, shard: int, version: int) -> list[int]:
        """Delete the versions that came before a stored one, and say which they were."""
        dropped = []
        while found := self._database.execute(self._drop_link, (key, shard, version)).fetchall():
            dropped.append(version := found[0][0])
        return dropped

    def drop_between(self, item: Item, above: int, version: int) -> None:
        """Delete the versions between `above` and a stored one, and close the gap in the chain."""
        execute, named, lowest = self._database.execute, (item.key, item.shard), version
        drop = f"DELETE FROM {self._name} WHERE {_LINK} AND version > ?4 RETURNING version"
        while found := execute(drop, (*named, lowest, above)).fetchall():
            lowest = found[0][0]
        execute(self._move_link, (*named, lowest, version))

    def make_current(self, item: Item, version: int) -> None:
        """Move the row before a version that has just been deleted back among the current ones."""
        execute, named = self._database.execute, (item.key, item.shard, version)
        execute(
            f"INSERT INTO rows_{self._table} "
            f"SELECT key, shard, {self._fields} FROM {self._name} WHERE {_LINK}",
            named,
        )
        execute(self._drop_link, named).fetchall()
