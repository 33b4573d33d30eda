"""Defines how a key's stored row says when it expires.

After the key and the value come a ttl in seconds, and the version of the write from which that ttl
counts. The write that sets a ttl leaves the second empty, since it cannot know its own version.
"""

from typing import NamedTuple, Self

from quorlite.protocol.items import Row

TTL_SLOT, STARTED_SLOT = 2, 3
# An overdue key is reported to have this long, so that a put can always take what a get gave.
SHORTEST_TTL_SECONDS = 0.001


class Deadline(NamedTuple):
    """Holds a ttl in seconds, and the version of the write from which it counts."""

    ttl: float
    started: int

    def seconds_left_at(self, version: int) -> float:
        """Estimate the time left from versions, which follow the wall clock in microseconds."""
        return self.ttl - max(0, version - self.started) / 1e6


class RunningTtl(float):
    """Is a ttl in a transaction's own write, which runs down until the commit starts its timer."""

    due: float

    def __new__(cls, seconds: float, now: float) -> Self:
        ttl = super().__new__(cls, max(seconds, SHORTEST_TTL_SECONDS))
        ttl.due = now + seconds
        return ttl


def ttl_at(ttl: float, now: float) -> float:
    """Give what is left of a ttl that no timer has taken yet."""
    return max(ttl.due - now, SHORTEST_TTL_SECONDS) if isinstance(ttl, RunningTtl) else ttl


def deadline_of(row: Row) -> Deadline | None:
    """Give the deadline of a row of `kv`, if it is live and has one."""
    values = row.values
    if not values or len(values) <= TTL_SLOT or not values[TTL_SLOT]:
        return None
    started = values[STARTED_SLOT] if len(values) > STARTED_SLOT else None
    return Deadline(values[TTL_SLOT], started or row.version)
