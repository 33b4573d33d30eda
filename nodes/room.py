"""Watches how much space a node has left, and says which work it still has room for.

Each kind of work stops at a floor of its own. So a disk that is too full for growth has room for
deletes, and one that is too full for anything else has room for a DROP TABLE and for the council's
clock and decisions, which are never refused. The lower floors lie inside the reserve file.
"""

import asyncio
import logging
import math
from collections.abc import Callable
from enum import Enum, auto

from quorlite.nodes.checksums import PAGE_BYTES
from quorlite.nodes.database import Database
from quorlite.nodes.reserve import reserve_for
from quorlite.protocol import limits
from quorlite.protocol.limits import MIB, Limits
from quorlite.protocol.messages import DiskUse
from quorlite.protocol.runtime import Disk
from quorlite.protocol.supervisor import Supervisor

log = logging.getLogger("quorlite")

# A node whose disk is all but full keeps history only for this long, so that deletes make room.
SHORT_HISTORY_SECONDS = 10
# A disk is low once its room is below this share of it, and below the database's size or 1 GiB.
LOW_SHARE, LOW_BYTES = 0.15, 1024 * MIB
# Room comes and goes by this much as commits are prepared and applied.
EASE_BYTES = 2 * limits.SLICE_BYTES


class Work(Enum):
    """Names the kinds of work that need space, in the order in which they are refused."""

    GROWTH = auto()
    # Taking what is committed elsewhere. Replicas that fill up together can still become alike.
    CATCHING_UP = auto()
    # Writes that are no larger than the rows which they replace, and catching up that is needed.
    REWRITE = auto()
    # Idempotency keys, and the tombstones of rows that this replica does not have.
    RECORD = auto()
    DELETE = auto()
    DROP = auto()


class Room:
    """Measures the disk twice a second, and after each slice that is written."""

    def __init__(
        self, name: str, disk: Disk, database: Database, supervisor: Supervisor, allowed: Limits
    ) -> None:
        # The participant sets this. It gives what the prepared commits will take once applied.
        self.promised: Callable[[], int] = lambda: 0
        # While this is false any one message fits, and none needs to be looked at.
        self.is_tight = False
        # What one commit may add to the write-ahead log.
        self.commit_bytes = 0
        self._name = name
        self._disk = disk
        self._database = database
        self._supervisor = supervisor
        self._allowed = allowed
        self._floors: dict[Work, int] = {}
        self._spare = self._unmeasured = 0
        # The size of the work that was refused. The disk counts as full until that fits with ease.
        self._refused = 0
        # A full replica may still fetch this much. It often lacks only the writes that were under
        # way when the disk filled, and no replica can collect its tombstones until it has them.
        self._grace = 0
        self._pressed_at = -math.inf
        self.use = DiskUse(0, 0, 0, 0, is_low=False, is_full=False, shortens_history=False)
        self._watch()

    def admits(self, work: Work, size: int) -> bool:
        """Say whether there is room for work of this size, and count it as taken if so."""
        if work is Work.GROWTH and self.use.is_full:
            return False
        is_short = self._spare - size < self._floors[work]
        if work is Work.CATCHING_UP and is_short and size <= self._grace:
            work, self._grace = Work.REWRITE, self._grace - size
        if self._spare - size >= self._floors[work]:
            self._spare -= size
            return True
        if not self.use.is_full:
            self._refused = size
            self.measure()
        return False

    async def until_not_full(self) -> None:
        """Wait for room, before each slice of a long job that adds data."""
        self.measure()
        while self.use.is_full:
            await asyncio.sleep(limits.REPAIR_SECONDS)

    def note_written(self, size: int) -> None:
        self._unmeasured += size
        if self._unmeasured >= limits.SLICE_BYTES:
            self.measure()

    def measure(self) -> None:
        space, pragma = self._disk.space(), self._database.connection.pragma
        pages = pragma("page_count") * PAGE_BYTES
        used = pages - pragma("freelist_count") * PAGE_BYTES
        reserve, promised = reserve_for(space.capacity), self.promised()
        kept_free = min(self._allowed.disk_free_bytes, space.capacity // 8)
        self._floors = {
            Work.GROWTH: reserve + kept_free,
            Work.CATCHING_UP: reserve + kept_free // 2,
            Work.REWRITE: reserve * 5 // 8,
            Work.RECORD: reserve * 3 // 8,
            Work.DELETE: reserve * 2 // 8,
            Work.DROP: reserve // 8,
        }
        # Pages that are only in the log have yet to take their place in the file.
        self._spare = space.free + space.reserve + space.database - used - promised
        self._unmeasured = 0
        room = self._spare - self._floors[Work.GROWTH]
        # Free pages of the database are of no use to its log.
        self.commit_bytes = (space.free + space.reserve + space.log) // 16
        largest = self._allowed.value_bytes + self._allowed.result_bytes + limits.SLICE_BYTES
        self.is_tight = min(room, space.free) < 4 * largest
        warning = min(LOW_SHARE * space.capacity, max(used, LOW_BYTES))
        is_low = room < warning or space.free + space.reserve <= reserve
        if room >= min(warning, self._refused + EASE_BYTES):
            self._refused = 0
        is_full, now = room <= 0 or self._refused > 0, self._supervisor.loop.time()
        if not (is_full and self.use.is_full):
            self._grace = reserve // 16
        # History gives way first, so that no write is refused for the sake of it.
        if is_full or room < warning / 2:
            self._pressed_at = now
        elif not is_low:
            self._pressed_at = -math.inf
        # It goes on past the first delete that makes some room, since more usually follow.
        shortens_history = now - self._pressed_at < self._allowed.history_seconds
        files, room = max(pages, space.database) + space.log, 0 if is_full else room
        self._report(DiskUse(files, used, space.free, room, is_low, is_full, shortens_history))

    def _report(self, use: DiskUse) -> None:
        before, self.use = self.use, use
        if use.is_full and not before.is_full:
            log.error("The disk of node %s is full. It refuses writes that add data.", self._name)
        elif before.is_full and not use.is_full:
            log.warning("The disk of node %s has room again.", self._name)
        elif use.is_low and not before.is_low:
            log.warning("The disk of node %s is nearly full.", self._name)

    def _watch(self) -> None:
        self.measure()
        self._supervisor.later(limits.REPAIR_SECONDS, self._watch)
