"""Provides a cache that is bounded by the weight of what it holds."""

from collections import OrderedDict
from typing import Generic, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")

ENTRY_WEIGHT = 200


class RecentlyUsed(Generic[Key, Value]):
    """Keeps entries up to a total weight, and drops the least recently used first."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._weight = 0
        self._entries: OrderedDict[Key, tuple[Value, int]] = OrderedDict()

    def get(self, key: Key) -> Value | None:
        if (entry := self._entries.get(key)) is None:
            return None
        self._entries.move_to_end(key)
        return entry[0]

    def put(self, key: Key, value: Value, weight: int) -> None:
        weight += ENTRY_WEIGHT
        # One huge statement must not push out all the others.
        if key in self._entries or weight > self._capacity // 4:
            return
        self._entries[key] = (value, weight)
        self._weight += weight
        while self._weight > self._capacity:
            self._weight -= self._entries.popitem(last=False)[1][1]
