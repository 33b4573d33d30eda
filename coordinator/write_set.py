"""Buffers a transaction's writes at its coordinator until the commit."""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterable

from quorlite.coordinator.sorted_rows import Pad, SortedRows
from quorlite.protocol.items import Change, Item, Ordering, Row, Span, Values, Write, size_of

# The version of a row that the transaction has written and not yet committed. No commit has it.
PENDING = 1

# The values written to each item. None deletes it.
Writes = dict[Item, Values | None]


class WriteSet:
    """Keeps the latest write to each item, and can undo those made since a savepoint."""

    __slots__ = ("_indexes", "_order", "_replaced", "latest")

    def __init__(self) -> None:
        self.latest: Writes = {}
        # The items in key order. It is brought up to date only when a range is read.
        self._order: list[Item] = []
        # What each write since the savepoint replaced. None stands for an item that had no write.
        self._replaced: dict[Item, Write | None] | None = None
        # The written rows in the order of each index that has been searched, by table.
        self._indexes: dict[int, dict[Ordering | None, SortedRows]] = {}

    def put(self, item: Item, values: Values | None) -> None:
        if self._replaced is not None and item not in self._replaced:
            self._replaced[item] = Write(item, self.latest[item]) if item in self.latest else None
        self.latest[item] = values
        for index in self._indexes[item.table].values() if item.table in self._indexes else ():
            index.put(item, values)

    def in_order(self, table: int, ordering: Ordering | None, pad: Pad) -> SortedRows:
        """Return a table's written rows in the order of an index."""
        indexes = self._indexes.setdefault(table, {})
        if ordering not in indexes:
            written = ((item, row) for item, row in self.latest.items() if item.table == table)
            indexes[ordering] = SortedRows(ordering, written, pad)
        return indexes[ordering]

    def save(self) -> None:
        self._replaced = {}

    def since_save(self) -> Writes:
        assert self._replaced is not None
        return {item: self.latest[item] for item in self._replaced}

    def undo(self) -> int:
        """Go back to the savepoint, and return the bytes by which the values have shrunk."""
        assert self._replaced is not None
        freed = 0
        for item, earlier in self._replaced.items():
            freed += size_of(self.latest.pop(item))
            if earlier:
                self.latest[item] = earlier.values
                freed -= size_of(earlier.values)
        self._order, self._replaced, self._indexes = [], {}, {}
        return freed

    def items_in(self, span: Span, reverse: bool) -> deque[Item]:
        """Return the written items of a span, in the order of a scan."""
        order = self._order
        if len(order) < len(self.latest):
            order += list(self.latest)[len(order) :]
            order.sort()
        low = bisect_left(order, Item(span.table, span.low, 0))
        end = Item(span.table + 1, b"", 0) if span.high is None else Item(span.table, span.high, 0)
        items = order[low : bisect_left(order, end)]
        return deque(reversed(items) if reverse else items)

    def overlay(self, page: list[Change], written: Iterable[Item], reverse: bool) -> list[Change]:
        """Return a page's live rows, with the writes to these items laid over them."""
        rows = {change.item: change.row for change in page}
        rows.update((item, Row(PENDING, self.latest[item])) for item in written)
        live = (item for item, row in rows.items() if row.values is not None)
        return [Change(item, rows[item]) for item in sorted(live, reverse=reverse)]
