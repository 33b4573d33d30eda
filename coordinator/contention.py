"""Remembers the keys over which this node has lately lost to another transaction."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from quorlite.protocol.catalog import ANSWERS, MARKERS
from quorlite.protocol.items import Item

MOST_KEYS = 10_000
# A key is locked before it is read for this long after it has lost.
LOCKING_SECONDS = 1.0
# Its transactions are forwarded for longer. That doubles each time that it soon loses again.
FORWARD_SECONDS, LONGEST_FORWARD_SECONDS = 4.0, 64.0


class _Loss(NamedTuple):
    at: float
    forward_seconds: float


class Contention:
    """Keeps each key's latest loss."""

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        # This is told of each key that a convoy has had to wait for.
        self.on_wait: Callable[[Item], None] = lambda _: None
        self._losses: OrderedDict[Item, _Loss] = OrderedDict()

    def note_wait(self, item: Item) -> None:
        self.note_loss([item])
        if item in self._losses:
            self.on_wait(item)

    def note_loss(self, items: Iterable[Item]) -> None:
        now = self._now()
        # Every statement reads a marker, and no two requests share an answer.
        for item in (item for item in items if item.table not in (MARKERS.id, ANSWERS.id)):
            seconds = FORWARD_SECONDS
            if (last := self._losses.pop(item, None)) and now < last.at + 2 * last.forward_seconds:
                has_ended = now > last.at + last.forward_seconds
                seconds = min(last.forward_seconds * (1 + has_ended), LONGEST_FORWARD_SECONDS)
            self._losses[item] = _Loss(now, seconds)
        while len(self._losses) > MOST_KEYS:
            self._losses.popitem(last=False)

    def needs_locks(self, items: Iterable[Item]) -> bool:
        since = self._now() - LOCKING_SECONDS
        return any(loss and loss.at > since for loss in map(self._losses.get, items))

    def first_to_forward(self, items: Iterable[Item]) -> Item | None:
        now = self._now()
        for item in items:
            if (loss := self._losses.get(item)) and now < loss.at + loss.forward_seconds:
                return item
        return None
