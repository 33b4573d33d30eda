"""Tells which locks conflict with a prepared block, unpacking its keys only if it must."""

from bisect import bisect_left
from functools import cached_property

from quorlite.protocol.blocks import Block
from quorlite.protocol.items import Arrival, Item, Span


class HeldBlock:
    """Is an exclusive lock on each of a block's keys, in whatever shard."""

    def __init__(self, block: Block) -> None:
        self.bounds = block.bounds
        self._block = block

    @cached_property
    def keys(self) -> frozenset[bytes]:
        return frozenset(self._block.keys())

    @cached_property
    def _ordered_keys(self) -> list[bytes]:
        return sorted(self._block.keys())

    def meets(self, target: Item | Span | Arrival) -> bool:
        if isinstance(target, Item):
            return self.bounds.covers(target) and target.key in self.keys
        if isinstance(target, Arrival) or not target.meets(self.bounds):
            return False
        if target.contains(self.bounds.low):
            return True
        # The span starts within the bounds, so some key is at or above its start.
        keys = self._ordered_keys
        return target.contains(keys[bisect_left(keys, target.low)])
