"""Keeps the `log` table, which lists a replica's writes in version order.

Anti-entropy, collection and watches read it to learn what was written between two versions.
"""

from collections.abc import Iterable, Sequence

from quorlite.nodes.bulk_insert import insert_rows
from quorlite.nodes.database import Database
from quorlite.protocol import limits
from quorlite.protocol.catalog import MARKERS
from quorlite.protocol.items import Item
from quorlite.protocol.messages import LogEntry

_ONE_ENTRY = "version = ? AND tbl = ? AND key = ? AND shard = ?"
_AFTER = "(version, tbl, key, shard) > (?, ?, ?, ?)"
_BETWEEN = f"{_AFTER} AND version <= ?"
_IN_ORDER = "ORDER BY version, tbl, key, shard"


def end_of(version: int) -> LogEntry:
    """Return a place in the log after every entry of this version, and before any later one."""
    return (version + 1, -1, b"", 0)


def _chosen(shards: Iterable[int] | None, tables: Sequence[int] | None) -> str:
    """Return the conditions that keep the entries of these shards and tables, or of all."""
    sql = "" if shards is None else f"AND shard IN ({', '.join(map(str, shards))})"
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

    def remove(self, entry: LogEntry) -> None:
        self._database.execute(f"DELETE FROM log WHERE {_ONE_ENTRY}", entry)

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

    def page_to_compare(
        self, shards: Iterable[int], tables: Sequence[int] | None, after: LogEntry, through: int
    ) -> tuple[list[LogEntry], LogEntry | None]:
        """Return the next entries of some shards, and the entry after which any more come.

        With `tables` it lists only their rows and markers. A page may then be short or empty and
        yet not the last, since passing over every write to other tables could stall the node.
        """
        execute, most = self._database.execute, limits.LOG_PAGE_ENTRIES
        last = None
        if tables:
            last = execute(
                f"SELECT * FROM log WHERE {_BETWEEN} {_IN_ORDER} LIMIT 1 OFFSET ?",
                (*after, through, limits.LOG_SEARCHED_ENTRIES),
            ).get
        # With one upper bound, SQLite is sure to stop its search there.
        end = "(version, tbl, key, shard) <= (?, ?, ?, ?)"
        entries = execute(
            f"SELECT * FROM log WHERE {_AFTER} AND {end} {_chosen(shards, tables)} {_IN_ORDER} "
            "LIMIT ?",
            (*after, *(last or end_of(through)), most),
        ).fetchall()
        return entries, entries[-1] if len(entries) == most else last

    def shards_of(self, table: int) -> list[int]:
        """Return the shards in which the log lists a write to this table."""
        logged = self._database.execute("SELECT DISTINCT shard FROM log WHERE tbl = ?", (table,))
        return [shard for (shard,) in logged.fetchall()]
