"""Remembers the keys over which this node has lately lost to another transaction."""

from collections import OrderedDict
from collections.abc import Callable, Iterable

from quorlite.protocol.catalog import ANSWERS, MARKERS
from quorlite.protocol.items import Item

MOST_KEYS = 10_000


class Contention:
    """Keeps the time of each key's latest loss."""

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._lost_at: OrderedDict[Item, float] = OrderedDict()

    def note_loss(self, items: Iterable[Item]) -> None:
        now = self._now()
        # Every statement reads a marker, and no two requests share an answer.
        for item in (item for item in items if item.table not in (MARKERS.id, ANSWERS.id)):
            self._lost_at[item] = now
            self._lost_at.move_to_end(item)
        while len(self._lost_at) > MOST_KEYS:
            self._lost_at.popitem(last=False)

    def first_among(self, items: Iterable[Item], seconds: float) -> Item | None:
        """Return the first of these keys that has lost within so many seconds."""
        lost_at, since = self._lost_at, self._now() - seconds
        return next((item for item in items if lost_at.get(item, since) > since), None)
