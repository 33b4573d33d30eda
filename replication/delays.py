"""Measures how long each node takes to answer, so that rounds can leave a slow minority aside."""

from collections import defaultdict, deque
from collections.abc import Collection

# The least of these counts, since a busy moment says nothing of a node's distance or its disk.
RECENT_SAMPLES = 3
# A node is slow if it takes this many times as long as the median one, and this much more.
SLOW_FACTOR, SLOW_MARGIN_SECONDS = 2, 0.01


class Delays:
    """Keeps each node's round trip and fsync together. Nothing but speed depends on them."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._samples: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=RECENT_SAMPLES))
        self._called_slow_by: set[str] = set()

    def note(self, node: str, seconds: float, calls_this_one_slow: bool) -> None:
        self._samples[node].append(seconds)
        (self._called_slow_by.add if calls_this_one_slow else self._called_slow_by.discard)(node)

    def of(self, node: str) -> float:
        return min(self._samples[node], default=0)

    def slow_among(self, up: Collection[str]) -> set[str]:
        """Return the slow nodes. One that is far from all the others learns that from them."""
        delays = sorted(map(self.of, up))
        bound = SLOW_FACTOR * delays[len(delays) // 2] + SLOW_MARGIN_SECONDS if delays else 0
        slow = {node for node in up if self.of(node) > bound}
        if 2 * len(self._called_slow_by.intersection(up)) > len(up):
            slow.add(self._name)
        return slow
