"""Remembers for the whole process which cluster, with which members, some URLs have led to.

Pools and web frameworks connect again and again, and the one node that they were given may be down.
Threads share this without a lock, since each change is a single operation.
"""

import time
from functools import lru_cache
from typing import NamedTuple

REMEMBERED_CLUSTERS = 64
# A node that kept a new client waiting this long, and then failed, is frozen or cut off.
SLOW_FAILURE_SECONDS = 1.0
# New clients try such a node last for this long.
AVOID_SECONDS = 30.0


class Sighting(NamedTuple):
    """Holds a cluster's id, and its members' addresses with those that were up first."""

    cluster: str | None = None
    addresses: tuple[str, ...] = ()


class Memory:
    """Holds what the clients that were given the same URLs have found."""

    def __init__(self) -> None:
        self.latest = Sighting()
        self._avoided_until: dict[str, float] = {}

    def note_failure(self, node: str, seconds_taken: float) -> None:
        # One that fails at once costs nothing to try, and may be back.
        if seconds_taken >= SLOW_FAILURE_SECONDS:
            self._avoided_until[node] = time.monotonic() + AVOID_SECONDS

    def note_answer(self, node: str) -> None:
        self._avoided_until.pop(node, None)

    def avoids(self, node: str) -> bool:
        return time.monotonic() < self._avoided_until.get(node, 0.0)


@lru_cache(maxsize=REMEMBERED_CLUSTERS)
def memory_of(urls: tuple[str, ...]) -> Memory:
    """Return the process's memory for these URLs."""
    return Memory()
