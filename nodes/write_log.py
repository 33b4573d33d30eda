"""Keeps the `log` table, which lists a replica's writes in version order.

Anti-entropy, collection and watches read it to learn what was written between two versions.
"""

from collections.abc import Iterable, Sequence

import msgspec
from xxhash import xxh3_128_digest

from quorlite.nodes.bulk_insert import insert_rows
from quorlite.nodes.database import Database
from quorlite.protocol import limits
from quorlite.protocol.catalog import MARKERS
from quorlite.protocol.items import Item
from quorlite.protocol.messages import LogEntry

_ONE_ENTRY = "version = ? AND tbl = ? AND key = ? AND shard = ?"
_REMOVE = f"DELETE FROM log WHERE {_ONE_ENTRY}"
_AFTER = "(version, tbl, key, shard) > (?, ?, ?, ?)"
_BETWEEN = f"{_AFTER} AND version <= ?"
# With one upper bound, SQLite is sure to stop its search there.
_WITHIN = f"{_AFTER} AND (version, tbl, key, shard) <= (?, ?, ?, ?)"
_IN_ORDER = "ORDER BY version, tbl, key, shard"


def end_of(version: int) -> LogEntry:
    """Return a place in the log after every entry of this version, and before any later one."""
    return (version + 1, -1, b"", 0)


def _among(shards: list[int]) -> str:
    # Two comparisons cost a third of what a search of the list does.
    if shards and shards[-1] - shards[0] == len(shards) - 1:
        return f"AND shard BETWEEN {shards[0]} AND {shards[-1]}"
    return f"AND shard IN ({', '.join(map(str, shards))})"


def _chosen(shards: Iterable[int] | None, tables: Sequence[int] | None) -> str:
    """Return the conditions that keep the entries of these shards and tables, or of all."""
    sql = "" if shards is None else _among(sorted(set(shards)))
    if tables is None:
        return sql
    markers = ", ".join(f"x'{table.to_bytes(8).hex()}'" for table in tables)
    rows = ", ".join(map(str, tables))
    return f"{sql} AND (tbl IN ({rows}) OR tbl = {MARKERS.id} AND key IN ({markers}))"


class WriteLog:
    """Reads and changes the log. A write enters it only when the store flushes."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, entries: list[LogEntry]) -> None:
        insert_rows(self._database.connection, "log", entries, "INSERT OR IGNORE")

    def add_rows(self, table: int, above: int) -> None:
        """List the rows that have just been appended to a table, whose rowids are above this."""
        self._database.execute(
            f"INSERT OR IGNORE INTO log SELECT version, {table}, key, shard FROM rows_{table} "
            "WHERE rowid > ?",
            (above,),
        )

    def remove(self, entry: LogEntry) -> None:
        self._database.execute(_REMOVE, entry)

    def remove_all(self, entries: Iterable[LogEntry]) -> None:
        self._database.execute_many(_REMOVE, entries)

    def has(self, item: Item, version: int) -> bool:
        entry = (version, item.table, item.key, item.shard)
        return bool(self._database.execute(f"SELECT 1 FROM log WHERE {_ONE_ENTRY}", entry).get)

    def page(
        self, shards: Iterable[int] | None, after: LogEntry, through: int, limit: int
    ) -> list[LogEntry]:
        return self._database.execute(
            f"SELECT * FROM log WHERE {_BETWEEN} {_chosen(shards, None)} {_IN_ORDER} LIMIT ?",
            (*after, through, limit or limits.LOG_PAGE_ENTRIES),
        ).fetchall()

    def skip(self, after: LogEntry, through: int, count: int) -> LogEntry | None:
        """Return the entry that follows so many of any shard, or None if there are no more."""
        found: LogEntry | None = self._database.execute(
            f"SELECT * FROM log WHERE {_BETWEEN} {_IN_ORDER} LIMIT 1 OFFSET ?",
            (*after, through, count),
        ).get
        return found

    def digest(
        self, shards: Iterable[int], tables: Sequence[int] | None, after: LogEntry, through: int
    ) -> tuple[bytes, LogEntry | None]:
        """Return a digest of some shards' next entries, and the entry after which any more come.

        With `tables` only their rows and markers count. A page may be short or empty and yet not
        the last, since passing over every write to other shards and tables could stall the node.
        """
        execute, chosen = self._database.execute, _chosen(shards, tables)
        searched = f"SELECT * FROM log WHERE {_BETWEEN} {_IN_ORDER} LIMIT ?"
        last = execute(
            f"SELECT * FROM ({searched}) WHERE 1 {chosen} LIMIT 1 OFFSET ?",
            (*after, through, limits.LOG_SEARCHED_ENTRIES + 1, limits.LOG_PAGE_ENTRIES - 1),
        ).get or self.skip(after, through, limits.LOG_SEARCHED_ENTRIES)
        # SQLite joins the entries into one row, so that none becomes an object unless they differ.
        by_commit = (
            "SELECT version, tbl, group_concat(length(key)) AS lengths, group_concat(shard) AS "
            f"shards, group_concat(key, '') AS keys FROM log WHERE {_WITHIN} {chosen} GROUP BY 1, 2"
        )
        joined = execute(
            "SELECT group_concat(version), group_concat(tbl), group_concat(lengths, ';'), "
            f"group_concat(shards), CAST(group_concat(keys, '') AS BLOB) FROM ({by_commit})",
            (*after, *(last or end_of(through))),
        ).get
        return xxh3_128_digest(msgspec.msgpack.encode(joined)), last

    def entries(
        self,
        shards: Iterable[int] | None,
        tables: Sequence[int] | None,
        after: LogEntry,
        last: LogEntry,
    ) -> list[LogEntry]:
        """Return the entries of a page that `digest` or `skip` has marked off."""
        return self._database.execute(
            f"SELECT * FROM log WHERE {_WITHIN} {_chosen(shards, tables)} {_IN_ORDER} LIMIT ?",
            (*after, *last, limits.LOG_PAGE_ENTRIES),
        ).fetchall()

    def count_since(self, version: int, table: int, most: int) -> tuple[int, int]:
        """Count up to `most` entries above a version, and those of them that are a table's."""
        counts: tuple[int, int] = self._database.execute(
            "SELECT count(*), count(*) FILTER (WHERE tbl = ?) "
            "FROM (SELECT tbl FROM log WHERE version > ? LIMIT ?)",
            (table, version, most),
        ).get
        return counts
