"""Tracks when each key that has a ttl is due, by this node's running time.

A timer starts when the replica takes the committed write, and no wall clock can advance it. It is
named by the version of the write that set the ttl, so writes that keep the deadline leave it be.
The running time is stored, so a restart loses only the time that the node was away.
"""

import asyncio
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from quorlite.nodes.database import Database
from quorlite.protocol import limits
from quorlite.protocol.catalog import KV
from quorlite.protocol.deadlines import Deadline, deadline_of
from quorlite.protocol.items import Change, Item, Row
from quorlite.protocol.messages import Timer

WORTH_SHORTENING_SECONDS = 0.05
_TIMER = "key = ? AND shard = ? AND version = ?"
# A write that is put back under a later one must leave that one's timer alone.
_STOP_OLDER = (
    "DELETE FROM timers WHERE key = ?1 AND shard = ?2 AND version < ?3 AND NOT EXISTS "
    f"(SELECT 1 FROM rows_{KV.id} WHERE key = ?1 AND shard = ?2 AND version > ?4)"
)


class Running(NamedTuple):
    """Describes a timer that has been started: its number, and the time that it has left."""

    number: int
    seconds_left: float


def _timed_from(row: Row) -> int:
    deadline = deadline_of(row)
    return deadline.started if deadline else row.version


class Timers:
    """Keeps the `timers` table, and the running time by which its timers are due."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._execute = database.execute
        self._steady = asyncio.get_running_loop().time
        self._saved = database.recall("running", float) or 0.0
        self._origin = self._steady() - self._saved
        # It is clear only when there are none.
        self._started = asyncio.Event()
        self._started.set()

    def now(self) -> float:
        return self._steady() - self._origin

    async def until_any(self) -> None:
        while not self._execute("SELECT 1 FROM timers LIMIT 1").fetchall():
            self._started.clear()
            await self._started.wait()

    def save_running_time(self) -> None:
        if self.now() >= self._saved + limits.REPAIR_SECONDS:
            self._saved = self.now()
            self._database.remember("running", self._saved)
            self._database.after_sync(lambda: None, spare=True)

    def start(self, item: Item, written: int, deadline: Deadline) -> None:
        seconds, version = deadline
        self._execute(_STOP_OLDER, (item.key, item.shard, version, written))
        self._execute(
            "INSERT OR IGNORE INTO timers (key, shard, version, due) VALUES (?, ?, ?, ?)",
            (item.key, item.shard, version, self.now() + seconds),
        )
        self.save_running_time()
        self._started.set()

    def stop(self, timer: Timer) -> None:
        self._execute(f"DELETE FROM timers WHERE {_TIMER}", timer)

    def stop_replaced(self, writes: Iterable[Change]) -> None:
        if self._started.is_set():
            names = [(w.item.key, w.item.shard, _timed_from(w.row), w.row.version) for w in writes]
            self._database.execute_many(_STOP_OLDER, names)

    def any_overdue(self) -> bool:
        found = self._execute("SELECT 1 FROM timers WHERE due <= ? LIMIT 1", (self.now(),))
        return bool(found.fetchall())

    def overdue(self, shards: Iterable[int], limit: int) -> list[tuple[Timer, float]]:
        """Return overdue timers, the most recent first, each with the seconds that it is late."""
        found = self._execute(
            "SELECT key, shard, version, ?1 - due FROM timers WHERE due <= ?1 "
            f"AND shard IN ({', '.join(map(str, shards))}) ORDER BY due DESC LIMIT ?2",
            (self.now(), limit),
        )
        return [(row[:3], row[3]) for row in found]

    def started_after(self, number: int, limit: int) -> dict[int, Timer]:
        """Return the timers that were started after this one, by their numbers."""
        found = self._execute(
            "SELECT id, key, shard, version FROM timers WHERE id > ? ORDER BY id LIMIT ?",
            (number, limit),
        )
        return {row[0]: row[1:] for row in found}

    def find(self, timer: Timer) -> Running | None:
        found = self._execute(f"SELECT id, due FROM timers WHERE {_TIMER}", timer).fetchone()
        return Running(found[0], found[1] - self.now()) if found else None

    def shorten(self, timers: Sequence[Timer], remaining: Sequence[float | None]) -> None:
        """Bring timers forward to the time that another replica has left on them."""
        now = self.now()
        self._database.execute_many(
            f"UPDATE timers SET due = ?1 WHERE due > ?1 + {WORTH_SHORTENING_SECONDS} AND {_TIMER}",
            [
                (now + seconds, *timer)
                for timer, seconds in zip(timers, remaining, strict=False)
                if seconds is not None
            ],
        )
