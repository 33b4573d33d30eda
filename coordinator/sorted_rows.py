"""Keeps some rows in the order of an index."""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Iterator

from quorlite.nodes.orderings import entry_of
from quorlite.protocol.items import Item, Ordering, Values

# This gives a row the defaults of the columns that were added after it.
Pad = Callable[[Values], Values]


class SortedRows:
    """Sorts rows by their entries. It does so only when it is read, since entries can be costly."""

    def __init__(
        self,
        ordering: Ordering | None,
        rows: Iterable[tuple[Item, Values | None]],
        pad: Pad = tuple,
    ) -> None:
        self._pad = pad
        self._ordering = ordering
        self._changed = dict(rows)
        self._entries: dict[Item, bytes] = {}
        self._sorted: list[tuple[bytes, Item]] = []

    def put(self, item: Item, row: Values | None) -> None:
        self._changed[item] = row

    def between(self, low: bytes, high: bytes, reverse: bool) -> Iterator[tuple[bytes, Item]]:
        """Yield the entries from `low` up to but not including `high`, with their items."""
        if self._changed:
            self._sort()
        places = range(bisect_left(self._sorted, (low,)), bisect_left(self._sorted, (high,)))
        return map(self._sorted.__getitem__, reversed(places) if reverse else places)

    def _sort(self) -> None:
        changed, self._changed = self._changed, {}
        added = []
        for item, row in changed.items():
            if (old := self._entries.pop(item, None)) is not None:
                del self._sorted[bisect_left(self._sorted, (old, item))]
            if row is not None and (entry := entry_of(self._ordering, self._pad(row))) is not None:
                self._entries[item] = entry
                added.append((entry, item))
        if len(added) == 1:
            insort(self._sorted, added[0])
        else:
            self._sorted += added
            self._sorted.sort()
