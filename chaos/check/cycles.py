"""Holds the graph of which transactions must come before which, and finds a short cycle in it."""

from collections import deque
from collections.abc import Callable, Iterable
from graphlib import CycleError, TopologicalSorter

# The search for a shorter cycle starts from this many of a cycle's nodes.
STARTS = 10

# A node, and why the next one follows it.
Hop = tuple[int, str]


class Graph:
    """The nodes below `size` are transactions, and the rest are junctions.

    A junction stands for an edge from each node before it to each node after it.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._after: list[dict[int, str]] = [{} for _ in range(size)]

    def junction(self) -> int:
        self._after.append({})
        return len(self._after) - 1

    def order(self, earlier: int, later: int, reason: str = "") -> None:
        if earlier != later:
            self._after[earlier].setdefault(later, reason)

    def short_cycle(self) -> list[Hop]:
        """Return the transactions of a short cycle in order, or nothing if there is no cycle."""
        try:
            TopologicalSorter(dict(enumerate(self._after))).prepare()
        except CycleError as found:
            cycle: list[int] = found.args[1]
        else:
            return []
        before: list[list[int]] = [[] for _ in self._after]
        for node, later in enumerate(self._after):
            for other in later:
                before[other].append(node)
        component = _reached(cycle[0], self._after.__getitem__) & _reached(
            cycle[0], before.__getitem__
        )
        members = [node for node in cycle if node < self.size]
        # Each cycle leads nearer to the fault, so the search goes on from the best one's nodes.
        while True:
            starts = members[:: len(members) // STARTS + 1]
            best = min((self._shortest_through(start, component) for start in starts), key=len)
            if len(best) >= len(members):
                return best
            members = [node for node, _ in best]

    def _shortest_through(self, start: int, component: set[int]) -> list[Hop]:
        came_from: dict[int, int] = {}
        waiting = deque([start])
        while start not in came_from:
            node = waiting.popleft()
            for later in self._after[node]:
                if later in component and later not in came_from:
                    came_from[later] = node
                    # Crossing a junction adds nothing to the length.
                    (waiting.append if later < self.size else waiting.appendleft)(later)
        hops: list[Hop] = []
        node = start
        while not hops or node != start:
            later, node = node, came_from[node]
            if node < self.size:
                hops.append((node, self._after[node][later]))
        return hops[::-1]


def _reached(start: int, neighbours: Callable[[int], Iterable[int]]) -> set[int]:
    reached, waiting = {start}, [start]
    while waiting:
        for node in neighbours(waiting.pop()):
            if node not in reached:
                reached.add(node)
                waiting.append(node)
    return reached
