"""Remembers the rows that a connection's queries have shown, and when each was last read.

A query outside a transaction locks nothing, so a write that is based on it could silently undo
another client's. The nodes name the rows that each query shows and each write overwrites, and the
connection compares the two.
"""

from array import array
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable
from itertools import chain, repeat

from quorlite.protocol.answers.data import OverwrittenRows, ShownRows

# At 16 bytes a row, this is 8 MB. Past it, the rows that were read longest ago are forgotten.
MOST_ROWS = 500_000
# This many are kept in a dict, so that reading the same rows again and again takes no more room.
RECENT_ROWS = 20_000


class RowMemory:
    """Maps the names of rows to the versions at which they were last read."""

    def __init__(self) -> None:
        # No row is remembered at a lower version. It is None while there are no rows.
        self.oldest: int | None = None
        self._recent: dict[int, int] = {}
        # Each earlier lot has its names in order, and their versions. The newest lot is first.
        self._earlier: deque[tuple[array[int], array[int]]] = deque()

    def add(self, shown: ShownRows) -> None:
        self.oldest = shown.version if self.oldest is None else min(self.oldest, shown.version)
        self._recent.update(dict.fromkeys(array("Q", shown.names), shown.version))
        if len(self._recent) >= RECENT_ROWS:
            recent, self._recent = self._recent, {}
            names = array("Q", sorted(recent))
            self._earlier.appendleft((names, array("Q", map(recent.__getitem__, names))))
            while sum(len(names) for names, _ in self._earlier) > MOST_ROWS:
                self._earlier.pop()

    def has_stale(self, overwritten: OverwrittenRows) -> bool:
        """Say whether any of these rows was changed after it was last read.

        A row that has no name may be any of those that were read.
        """
        pairs: Iterable[tuple[int, int]]
        pairs = zip(array("Q", overwritten.names), overwritten.versions, strict=True)
        if overwritten.unnamed:
            read = chain(self._recent, *(names for names, _ in self._earlier))
            pairs = chain(pairs, zip(read, repeat(overwritten.unnamed)))
        return any(version > self._last_read(name, default=version) for name, version in pairs)

    def _last_read(self, name: int, default: int) -> int:
        if name in self._recent:
            return self._recent[name]
        for names, versions in self._earlier:
            place = bisect_left(names, name)
            if place < len(names) and names[place] == name:
                return versions[place]
        return default
