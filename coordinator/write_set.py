"""Buffers a transaction's writes at its coordinator until the commit."""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterable

from quorlite.coordinator.savepoints import Replaced, Savepoints
from quorlite.coordinator.sorted_rows import Pad, SortedRows
from quorlite.protocol.items import Change, Item, Ordering, Row, Span, Values, Write, size_of

# The version of a row that the transaction has written and not yet committed. No commit has it.
PENDING = 1

# The values written to each item. None deletes it.
Writes = dict[Item, Values | None]


class WriteSet:
    """Keeps the latest write to each item, and can undo those of a request or since a savepoint."""

    __slots__ = ("_indexes", "_listed", "_order", "_replaced", "_savepoints", "_unlisted", "latest")

    def __init__(self, savepoints: Savepoints) -> None:
        self.latest: Writes = {}
        self._savepoints = savepoints
        # The items in key order, some of which may have been undone. It is brought up to date only
        # when a range is read.
        self._order: list[Item] = []
        self._listed: set[Item] = set()
        self._unlisted: dict[Item, None] = {}
        # What the writes since `save` have replaced.
        self._replaced: Replaced | None = None
        # The written rows in the order of each index that has been searched, by table.
        self._indexes: dict[int, dict[Ordering | None, SortedRows]] = {}

    def put(self, item: Item, values: Values | None) -> None:
        if self._savepoints:
            self._savepoints.note(item, self._write_to(item))
        self._note_for_undo(item)
        self._store(item, values)

    def put_all(self, writes: Writes) -> None:
        is_watched = self._savepoints or self._order or self._indexes
        if is_watched or not self.latest.keys().isdisjoint(writes.keys()):
            for item, values in writes.items():
                self.put(item, values)
            return
        if self._replaced is not None:
            for item in writes:
                self._replaced.setdefault(item, None)
        self.latest.update(writes)

    def _write_to(self, item: Item) -> Write | None:
        return Write(item, self.latest[item]) if item in self.latest else None

    def _note_for_undo(self, item: Item) -> None:
        if self._replaced is not None and item not in self._replaced:
            self._replaced[item] = self._write_to(item)

    def _store(self, item: Item, values: Values | None) -> None:
        self.latest[item] = values
        if self._order and item not in self._listed:
            self._unlisted[item] = None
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
        return {item: self.latest[item] for item in self._replaced if item in self.latest}

    def undo(self) -> int:
        """Go back to the last `save`, and return the bytes by which the values have shrunk."""
        assert self._replaced is not None
        replaced, self._replaced = self._replaced, None
        return self.put_back(replaced)

    def put_back(self, replaced: Replaced) -> int:
        """Give items their earlier writes, and return the bytes by which the values have shrunk."""
        freed = 0
        for item, earlier in replaced.items():
            self._note_for_undo(item)
            values = earlier.values if earlier else None
            freed += size_of(self.latest.get(item)) - size_of(values)
            self._store(item, values)
            if earlier is None:
                del self.latest[item]
                self._unlisted.pop(item, None)
        return freed

    def _in_key_order(self) -> list[Item]:
        if not self._order or len(self._order) > 2 * len(self.latest):
            self._order, self._listed = sorted(self.latest), set(self.latest)
        elif self._unlisted:
            self._order += self._unlisted
            self._order.sort()
            self._listed.update(self._unlisted)
        self._unlisted = {}
        return self._order

    def items_in(self, span: Span, reverse: bool) -> deque[Item]:
        """Return the written items of a span, in the order of a scan."""
        order = self._in_key_order()
        low = bisect_left(order, Item(span.table, span.low, 0))
        end = Item(span.table + 1, b"", 0) if span.high is None else Item(span.table, span.high, 0)
        items = [item for item in order[low : bisect_left(order, end)] if item in self.latest]
        return deque(reversed(items) if reverse else items)

    def overlay(self, page: list[Change], written: Iterable[Item], reverse: bool) -> list[Change]:
        """Return a page's live rows, with the writes to these items laid over them."""
        rows = {change.item: change.row for change in page}
        rows.update((item, Row(PENDING, self.latest[item])) for item in written)
        live = (item for item, row in rows.items() if row.values is not None)
        return [Change(item, rows[item]) for item in sorted(live, reverse=reverse)]
