"""Counts the log a page at a time, so that a replica can learn how much it lacks."""

from contextlib import suppress

from quorlite.nodes.database import Database
from quorlite.nodes.losses import RowLost
from quorlite.nodes.store import Store
from quorlite.nodes.write_log import end_of
from quorlite.protocol import limits
from quorlite.protocol.items import Item, size_of
from quorlite.protocol.messages import CountLog, LogCount, LogEntry

PAGE_ENTRIES = 2 * limits.LOG_PAGE_ENTRIES
SAMPLES, SAMPLED_BYTES = 16, 4 * limits.SLICE_BYTES
# Even steps could fall in with a pattern, such as a row and then its idempotency key.
_GOLDEN_RATIO = 0.6180339887
_ENTRY = "version, tbl, key, shard"
_WITHIN = f"FROM log WHERE ({_ENTRY}) > (?, ?, ?, ?) AND ({_ENTRY}) <= (?, ?, ?, ?)"


def _of(shards: tuple[int, ...]) -> str:
    return f"AND shard IN ({', '.join(map(str, shards))})"


class LogSurvey:
    """Counts stretches of the log, and estimates the size of the writes that they list."""

    def __init__(self, database: Database, store: Store) -> None:
        self._execute = database.execute
        self._store = store

    def count(self, shards: tuple[int, ...], after: LogEntry, last: LogEntry) -> int:
        self._store.flush()
        count: int = self._execute(f"SELECT count(*) {_WITHIN} {_of(shards)}", (*after, *last)).get
        return count

    def page(self, request: CountLog) -> LogCount:
        """Count some shards' entries in the next page, and read a few of their writes."""
        self._store.flush()
        end = end_of(request.through)
        last = self._entry("", request.after, end, PAGE_ENTRIES) or end
        entries = self.count(request.shards, request.after, last)
        places = {int(entries * (step * _GOLDEN_RATIO % 1)) for step in range(SAMPLES) if entries}
        sizes: list[int] = []
        after, passed = request.after, 0
        for place in sorted(places):
            entry = self._entry(_of(request.shards), after, last, place - passed)
            assert entry
            sizes.append(self._size_of(entry))
            after, passed = entry, place + 1
            if sum(sizes) > SAMPLED_BYTES:
                break
        return LogCount(entries, last, sum(sizes) // max(1, len(sizes)))

    def _entry(self, chosen: str, after: LogEntry, last: LogEntry, skip: int) -> LogEntry | None:
        query = f"SELECT {_ENTRY} {_WITHIN} {chosen} ORDER BY {_ENTRY} LIMIT 1 OFFSET ?"
        entry: LogEntry | None = self._execute(query, (*after, *last, skip)).get
        return entry

    def _size_of(self, entry: LogEntry) -> int:
        version, table, key, shard = entry
        with suppress(RowLost):
            return len(key) + size_of(self._store.read(Item(table, key, shard), version).values)
        return len(key)
