"""Collects history, tombstones and old idempotency keys.

Age is measured by noting how complete the replica was at each moment of this node's own running
time, so no wall clock can make it collect early. History goes when it is old enough. A tombstone
also waits until every replica has it, or an absent one would bring the row back.

A replica whose disk is full keeps only a short history. It may have no room to become complete, so
it also sweeps ahead of that mark. Whatever arrives behind that sweep is left to the usual one.
"""

import asyncio
from bisect import bisect
from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from itertools import accumulate, filterfalse

from quorlite.nodes.background import Step
from quorlite.nodes.room import SHORT_HISTORY_SECONDS, Room
from quorlite.nodes.store import Store
from quorlite.nodes.tables import StoredTable
from quorlite.nodes.write_log import end_of
from quorlite.protocol import limits
from quorlite.protocol.catalog import ANSWERS, MARKERS
from quorlite.protocol.limits import Limits
from quorlite.protocol.messages import LogEntry
from quorlite.replication.council import Council
from quorlite.replication.holds import Holds
from quorlite.replication.placement import Unit
from quorlite.replication.progress import ClusterProgress

# A repeat that comes just in time may take this long to look its first answer up.
ANSWER_GRACE_SECONDS = 1.5
# Wide keys take pages of their own, in the log and in every index that is searched for them.
KEY_BYTES_A_STEP = 64 * 1024


# It deals with the first of some entries, and returns the last of those if any are left.
_Action = Callable[[list[LogEntry], Step], LogEntry | None]


class _Sweep:
    """Follows the log, and acts on the entries of some tables, or of all."""

    def __init__(self, action: _Action, tables: list[int] | None = None) -> None:
        self.action = action
        self.tables = tables
        self.position = end_of(0)


class _Age:
    """Remembers how complete the replica was `seconds` ago."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._samples: deque[tuple[float, int]] = deque()
        self._old_enough = 0

    def old_enough(self, now: float, complete: int) -> int:
        if not self._samples or self._samples[-1][1] < complete:
            self._samples.append((now, complete))
        while self._samples and self._samples[0][0] + self._seconds <= now:
            self._old_enough = self._samples.popleft()[1]
        return self._old_enough


class Collector:
    """Deletes what one unit of shards no longer needs to keep."""

    def __init__(
        self,
        shards: Unit,
        store: Store,
        room: Room,
        council: Council,
        progress: ClusterProgress,
        holds: Holds,
        retention: Limits,
    ) -> None:
        self._shards = shards
        self._store = store
        self._room = room
        self._council = council
        self._progress = progress
        self._holds = holds
        self._history_age = _Age(retention.history_seconds)
        self._short_age = _Age(SHORT_HISTORY_SECONDS)
        self._answer_age = _Age(retention.idempotency_seconds + ANSWER_GRACE_SECONDS)
        self._history = _Sweep(self._drop_history)
        self._history_ahead = _Sweep(self._drop_history)
        self._tombstones = _Sweep(self._retire_writes)
        self._answers = _Sweep(self._retire_answers, [ANSWERS.id])

    async def run(self) -> None:
        while True:
            await asyncio.sleep(limits.REPAIR_SECONDS)
            now = asyncio.get_running_loop().time()
            complete = min(self._store.complete[shard] for shard in self._shards)
            # That mark says only that nothing was ever committed, and snapshots are then at 0.
            is_short, reached = self._room.use.shortens_history, self._council.reached
            if complete <= 1 and not (complete and is_short and reached > 1):
                continue
            everywhere = self._progress.on_every_replica(self._shards)
            old = self._history_age.old_enough(now, complete) if complete > 1 else 0
            recent = self._short_age.old_enough(now, reached)
            horizon = self._holds.collectable(max(old, recent) if is_short else old)
            tombstones = min(everywhere, horizon)
            answers = min(everywhere, self._answer_age.old_enough(now, complete))
            self._store.raise_horizon(self._shards, horizon)
            # In this order: a tombstone must outlast the versions that it hides.
            await self._advance(self._history, min(horizon, complete))
            if horizon > complete:
                ahead = self._history_ahead
                ahead.position = max(ahead.position, self._history.position)
                await self._advance(ahead, horizon)
            await self._advance(self._tombstones, tombstones)
            await self._advance(self._answers, answers)

    async def _advance(self, sweep: _Sweep, through: int) -> None:
        if sweep.position < end_of(through):
            await self._store.background.run(partial(self._sweep_some, sweep, through))

    def _sweep_some(self, sweep: _Sweep, through: int, step: Step) -> bool:
        self._store.flush()
        log, end = self._store.log, end_of(through)
        # Other shards' entries count too, or a step could pass over millions of them.
        count = min(limits.SLICE_ROWS, limits.LOG_PAGE_ENTRIES)
        last = log.skip(sweep.position, through, count - 1) or end
        entries = log.entries(self._shards, sweep.tables, sweep.position, last)
        sizes = list(accumulate(len(key) for _, _, key, _ in entries))
        if (fitting := bisect(sizes, KEY_BYTES_A_STEP) + 1) < len(entries):
            entries, last = entries[:fitting], entries[fitting - 1]
        sweep.position = sweep.action(entries, step) or last
        return sweep.position < end

    def _drop_history(self, entries: list[LogEntry], step: Step) -> LogEntry | None:
        if not self._store.losses.rows:
            entries = self._narrowed(entries, lambda table, own: table.history.replacing(own))
        return _apply(self._store.drop_history, entries, step)

    def _retire_writes(self, entries: list[LogEntry], step: Step) -> LogEntry | None:
        entries = [entry for entry in entries if entry[1] != ANSWERS.id]
        tombstones = self._narrowed(entries, StoredTable.tombstones_among)
        stop = _apply(partial(self._store.retire, even_live=False), tombstones, step)
        passed = (entry for entry in entries if stop is None or entry < stop)
        self._store.log.remove_all(filterfalse(set(tombstones).__contains__, passed))
        return stop

    def _retire_answers(self, entries: list[LogEntry], step: Step) -> LogEntry | None:
        # No tombstone is needed: a replica that still has the answer only repeats the truth.
        answers = [entry for entry in entries if entry[1] == ANSWERS.id]
        return _apply(partial(self._store.retire, even_live=True), answers, step)

    def _narrowed(
        self, entries: list[LogEntry], find: Callable[[StoredTable, list[LogEntry]], set[LogEntry]]
    ) -> list[LogEntry]:
        """Keep the markers, and the entries that one query of each table finds.

        Most entries of a large load have nothing to delete, and this spares each its statements.
        """
        by_table: defaultdict[int, list[LogEntry]] = defaultdict(list)
        for entry in entries:
            by_table[entry[1]].append(entry)
        tables = self._store.tables
        found = {n: find(tables[n], own) for n, own in by_table.items() if n in tables}
        return [e for e in entries if e[1] == MARKERS.id or e in found.get(e[1], ())]


def _apply(
    action: Callable[[LogEntry], None], entries: list[LogEntry], step: Step
) -> LogEntry | None:
    """Act on a step's share of the entries, and return the last of those if any are left."""
    for entry in step.share_of(entries):
        action(entry)
    return entry if entries and entry != entries[-1] else None
