"""How a key's stored row says when it expires.

After the key and the value come a ttl in seconds, and the version of the write from which that ttl
counts. The write that sets a ttl leaves the second empty, since it cannot know its own version.
"""

from typing import NamedTuple

from quorlite.protocol.items import Row

TTL_SLOT, STARTED_SLOT = 2, 3
# An overdue key is reported to have this long, so that a put can always take what a get gave.
SHORTEST_TTL_SECONDS = 0.001


class Deadline(NamedTuple):
    ttl: float
    started: int

    def seconds_left_at(self, version: int) -> float:
        """Estimate the time left from versions, which follow the wall clock in microseconds."""
        return self.ttl - max(0, version - self.started) / 1e6


def deadline_of(row: Row) -> Deadline | None:
    """Give the deadline of a row of `kv`, if it is live and has one."""
    values = row.values
    if not values or len(values) <= TTL_SLOT or not values[TTL_SLOT]:
        return None
    started = values[STARTED_SLOT] if len(values) > STARTED_SLOT else None
    return Deadline(values[TTL_SLOT], started or row.version)
