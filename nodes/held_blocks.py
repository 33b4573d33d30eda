"""Tells which locks conflict with an owner's prepared blocks, unpacking keys only if it must."""

from bisect import bisect_left
from collections.abc import Iterator

from quorlite.protocol.blocks import Block
from quorlite.protocol.items import Arrival, Item, Span, Values


class HeldBlocks:
    """Is an exclusive lock on each key of some blocks of one table. A key decides its shard."""

    def __init__(self, first: Block) -> None:
        self.bounds = first.bounds
        # The blocks that `_keys` lacks, and those whose rows `take_rows` has yet to give.
        self._packed = [first]
        self._untaken = [first]
        self._keys: set[bytes] = set()
        self._ordered_keys: list[bytes] = []
        self._is_ordered = True

    def add(self, block: Block) -> None:
        one, other = self.bounds, block.bounds
        self.bounds = Span(one.table, min(one.low, other.low), max(one.end, other.end))
        self._packed.append(block)
        self._untaken.append(block)

    def meets(self, target: Item | Span | Arrival) -> bool:
        if isinstance(target, Item):
            return self.bounds.covers(target) and target.key in self._unpacked()
        if isinstance(target, Arrival) or not target.meets(self.bounds):
            return False
        if target.contains(self.bounds.low):
            return True
        self._unpacked()
        if not self._is_ordered:
            self._ordered_keys.sort()
            self._is_ordered = True
        # The span starts within the bounds, so some key is at or above its start.
        return target.contains(self._ordered_keys[bisect_left(self._ordered_keys, target.low)])

    def take_rows(self) -> Iterator[Values]:
        """Give the rows that no earlier call has given."""
        untaken, self._untaken = self._untaken, []
        return (row for block in untaken for row in block.rows())

    def _unpacked(self) -> set[bytes]:
        for block in self._packed:
            self._keys.update(keys := block.keys())
            self._ordered_keys += keys
            self._is_ordered = False
        self._packed.clear()
        return self._keys
