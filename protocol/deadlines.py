"""Defines how a key's stored row says when it expires.

After the key and the value come a ttl in seconds, and the version of the write from which that ttl
counts. The write that sets a ttl leaves the second empty, since it cannot know its own version.
A key on a lease has the lease's name there instead, and no timer of its own.
"""

from typing import NamedTuple, Self

from quorlite.protocol.catalog import KEY_LEASES, KV
from quorlite.protocol.items import Item, Row

TTL_SLOT, STARTED_SLOT = 2, 3
# An overdue key is reported to have this long, so that a put can always take what a get gave.
SHORTEST_TTL_SECONDS = 0.001
# No key of `kv` begins with this, so a timer's key tells its table.
_LEASE_TIMER = b"\xff"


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
    """Give the deadline of a key or a lease, if it is live and has one of its own."""
    values = row.values
    if not values or len(values) <= TTL_SLOT or not values[TTL_SLOT]:
        return None
    started = values[STARTED_SLOT] if len(values) > STARTED_SLOT else None
    return (
        None if isinstance(started, bytes) else Deadline(values[TTL_SLOT], started or row.version)
    )


def lease_of(row: Row) -> bytes | None:
    """Give the name of the lease that a row of `kv` is on."""
    values = row.values
    name = values[STARTED_SLOT] if values and len(values) > STARTED_SLOT else None
    return name if isinstance(name, bytes) else None


def expires(row: Row) -> bool:
    """Say whether a row of `kv` has a deadline, its own or a lease's."""
    return bool(row.values and len(row.values) > TTL_SLOT and row.values[TTL_SLOT])


def lease_timer_key(name: bytes) -> bytes:
    return _LEASE_TIMER + name


def lease_timed_by(key: bytes) -> bytes | None:
    """Give the name of the lease that a timer's key stands for, or None if it is a key of `kv`."""
    return key[1:] if key.startswith(_LEASE_TIMER) else None


def timed_item(key: bytes, shard: int) -> Item:
    return Item(KEY_LEASES.id if key.startswith(_LEASE_TIMER) else KV.id, key, shard)
