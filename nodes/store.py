"""A node's replicas: versioned rows, a log of them in version order, and two marks a shard.

`complete`: every committed write up to this version has reached the replica.
`horizon`: history below this version may be gone, so snapshots there are refused.
"""

from collections.abc import Iterable

from quorlite.nodes.database import Database
from quorlite.nodes.tables import StoredTable
from quorlite.protocol.catalog import Catalog
from quorlite.protocol.items import Change, Item, Row
from quorlite.protocol.limits import LOG_PAGE_ENTRIES
from quorlite.protocol.messages import LogEntry, Seen


def end_of(version: int) -> LogEntry:
    """A place in the log after every entry of this version, and before any later one."""
    return (version + 1, -1, b"", 0)


def stored_completeness(database: Database) -> list[int] | None:
    return database.recall("complete", list[int])


class Store:
    def __init__(self, database: Database, catalog: Catalog) -> None:
        self._database = database
        self.tables = {table.id: StoredTable(database, table) for table in catalog.tables}
        self.complete = stored_completeness(database) or [0] * len(catalog.shards)
        self.horizon = database.recall("horizon", list[int]) or [0] * len(catalog.shards)

    def read(self, item: Item, at: int | None = None) -> Row:
        return self.tables[item.table].read(item, at)

    def unchanged_since(self, seen: Seen) -> bool:
        """Whether this replica knows of nothing that contradicts what a transaction read."""
        head = self.tables[seen.item.table].head(seen.item)
        if head is None:
            # Being complete past a row and not having it means that its tombstone was collected.
            return not seen.live or seen.version > self.complete[seen.item.shard]
        version, live = head
        return version <= seen.version or not (live or seen.live)

    def write(self, changes: Iterable[Change]) -> None:
        by_table: dict[int, list[Change]] = {}
        entries = []
        for change in changes:
            item, version = change.item, change.row.version
            # Anything older has been here already. Taking it again could revive a row whose
            # tombstone has been collected.
            if version > self.complete[item.shard]:
                by_table.setdefault(item.table, []).append(change)
                entries.append((version, item.table, item.key, item.shard))
        for table, batch in by_table.items():
            self.tables[table].write(batch)
        if entries:
            self._database.execute_many("INSERT OR IGNORE INTO log VALUES (?, ?, ?, ?)", entries)

    def log_page(
        self, shards: Iterable[int], after: LogEntry, through: int, limit: int = LOG_PAGE_ENTRIES
    ) -> list[LogEntry]:
        return self._database.execute(
            "SELECT * FROM log WHERE (version, tbl, key, shard) > (?, ?, ?, ?) AND version <= ? "
            f"AND shard IN ({', '.join(str(shard) for shard in shards)}) "
            "ORDER BY version, tbl, key, shard LIMIT ?",
            (*after, through, limit),
        ).fetchall()

    def mark_complete(self, shards: Iterable[int], version: int) -> None:
        self._raise("complete", self.complete, shards, version)

    def raise_horizon(self, shards: Iterable[int], version: int) -> None:
        self._raise("horizon", self.horizon, shards, version)

    def drop_history(self, entry: LogEntry) -> None:
        """Delete the versions that this write replaced."""
        version, table, key, shard = entry
        for (replaced,) in self.tables[table].drop_history(key, shard, version):
            self._unlog((replaced, table, key, shard))

    def retire(self, entry: LogEntry, even_live: bool) -> None:
        """Forget a write that every replica has: its log entry, and its row if a tombstone."""
        version, table, key, shard = entry
        self.tables[table].drop_row(key, shard, version, even_live)
        self._unlog(entry)

    def _unlog(self, entry: LogEntry) -> None:
        self._database.execute(
            "DELETE FROM log WHERE version = ? AND tbl = ? AND key = ? AND shard = ?", entry
        )

    def _raise(self, name: str, marks: list[int], shards: Iterable[int], version: int) -> None:
        behind = [shard for shard in shards if marks[shard] < version]
        for shard in behind:
            marks[shard] = version
        if behind:
            self._database.remember(name, marks)
