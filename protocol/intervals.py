"""Keeps a set of byte ranges sorted and merged, so that each question takes one search."""

from bisect import bisect_left, bisect_right

# No key begins with this byte, so it stands for the end of a span that has none.
END = b"\xff"


class Intervals:
    """Holds the union of ranges, each from its low end up to but not including its high end."""

    __slots__ = ("_bounds",)

    def __init__(self) -> None:
        # Starts are at the even places, and ends at the odd ones.
        self._bounds: list[bytes] = []

    def add(self, low: bytes, high: bytes) -> None:
        if low < high:
            first, last = bisect_left(self._bounds, low), bisect_right(self._bounds, high)
            self._bounds[first:last] = [low] * (first % 2 == 0) + [high] * (last % 2 == 0)

    def reach_up(self, low: bytes) -> bytes:
        """Return how far the set goes up from `low` without a gap, which may be nowhere."""
        place = bisect_right(self._bounds, low)
        return self._bounds[place] if place % 2 else low

    def reach_down(self, high: bytes) -> bytes:
        """Return how far the set goes down from `high` without a gap, which may be nowhere."""
        place = bisect_left(self._bounds, high)
        return self._bounds[place - 1] if place % 2 else high

    def covers(self, low: bytes, high: bytes) -> bool:
        return self.reach_up(low) >= high

    def overlaps(self, low: bytes, high: bytes) -> bool:
        place = bisect_right(self._bounds, low)
        return low < high and (place % 2 == 1 or place < bisect_left(self._bounds, high))

    def ranges(self) -> list[tuple[bytes, bytes]]:
        return list(zip(self._bounds[::2], self._bounds[1::2], strict=True))
