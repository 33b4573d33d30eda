"""Keeps the `log` table, which lists a replica's writes in version order.

Anti-entropy, collection and watches read it to learn what was written between two versions.
"""

from collections.abc import Iterable

from quorlite.nodes.database import Database
from quorlite.protocol import limits
from quorlite.protocol.items import Item
from quorlite.protocol.messages import LogEntry

_ONE_ENTRY = "version = ? AND tbl = ? AND key = ? AND shard = ?"


def end_of(version: int) -> LogEntry:
    """Return a place in the log after every entry of this version, and before any later one."""
    return (version + 1, -1, b"", 0)


class WriteLog:
    """Reads and changes the log. A write enters it only when the store flushes."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, entries: list[LogEntry]) -> None:
        self._database.execute_many("INSERT OR IGNORE INTO log VALUES (?, ?, ?, ?)", entries)

    def remove(self, entry: LogEntry) -> None:
        self._database.execute(f"DELETE FROM log WHERE {_ONE_ENTRY}", entry)

    def has(self, item: Item, version: int) -> bool:
        entry = (version, item.table, item.key, item.shard)
        return bool(self._database.execute(f"SELECT 1 FROM log WHERE {_ONE_ENTRY}", entry).get)

    def page(
        self, shards: Iterable[int] | None, after: LogEntry, through: int, limit: int
    ) -> list[LogEntry]:
        chosen = "" if shards is None else f"AND shard IN ({', '.join(map(str, shards))})"
        return self._database.execute(
            "SELECT * FROM log WHERE (version, tbl, key, shard) > (?, ?, ?, ?) AND version <= ? "
            f"{chosen} ORDER BY version, tbl, key, shard LIMIT ?",
            (*after, through, limit or limits.LOG_PAGE_ENTRIES),
        ).fetchall()

    def shards_of(self, table: int) -> list[int]:
        """Return the shards in which the log lists a write to this table."""
        logged = self._database.execute("SELECT DISTINCT shard FROM log WHERE tbl = ?", (table,))
        return [shard for (shard,) in logged.fetchall()]
