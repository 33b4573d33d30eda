"""Measures what a replica lacks, and how fast it is catching up.

A replica is overdue in some shards if it has not become complete in them for a while, or at all
since it started. That alone proves nothing, since on a busy cluster a round can be long with
nothing to fetch. So it then counts its log against a peer's. It is behind if it has fewer entries,
or cannot tell. A replica that is on time counts nothing and sends nothing.
"""

import asyncio
import math
from collections import deque
from contextlib import suppress
from dataclasses import dataclass

from quorlite.nodes import damaged_rows
from quorlite.nodes.admission import Admission
from quorlite.nodes.background import REST_SECONDS
from quorlite.nodes.database import Database
from quorlite.nodes.log_survey import LogSurvey
from quorlite.nodes.participant import Participant
from quorlite.nodes.store import Store
from quorlite.nodes.write_log import end_of
from quorlite.protocol import limits
from quorlite.protocol.calls import Dispatcher
from quorlite.protocol.catalog import COUNCIL_SHARD
from quorlite.protocol.errors import Unavailable
from quorlite.protocol.messages import AskCondition, Condition, CountLog, Refusal, Shortfall
from quorlite.replication.catch_up import CatchUp
from quorlite.replication.council import Council
from quorlite.replication.peers import Peers
from quorlite.replication.placement import Placement, Unit, has_majority
from quorlite.replication.progress import ClusterProgress

# Counting starts at the first, so that there is a count by the second.
COUNT_AFTER_SECONDS, OVERDUE_SECONDS = 2.0, 5.0
# Writes that are younger than this may simply be on their way.
IN_FLIGHT_SECONDS = 0.25
# After a count it rests for so many times as long as that took.
REST_FACTOR = 10
# The pace is that of the latest stretch, once there has been a short one.
PACE_SECONDS, SHORTEST_PACE_SECONDS = 15.0, 1.0


@dataclass(frozen=True)
class _Count:
    """Holds what a unit lacked, and how many entries had been fetched for it by then."""

    entries: int
    size: int
    fetched: int


class ShortfallMeter:
    """Keeps an estimate of what this replica lacks, and answers for its condition."""

    def __init__(
        self,
        placement: Placement,
        peers: Peers,
        council: Council,
        dispatcher: Dispatcher,
        database: Database,
        store: Store,
        admission: Admission,
        participant: Participant,
        progress: ClusterProgress,
        catch_up: CatchUp,
    ) -> None:
        self._placement = placement
        self._peers = peers
        self._council = council
        self._database = database
        self._store = store
        self._survey = LogSurvey(database, store)
        self._room = admission.room
        self._participant = participant
        self._progress = progress
        self._catch_up = catch_up
        self._now = asyncio.get_running_loop().time
        # Since when each unit counts as complete, until a round has made it so.
        self._known_since = dict.fromkeys(placement.units, -math.inf)
        self._counts: dict[Unit, _Count] = {}
        self._rested_at = 0.0
        # What a shard takes on the peers' disks, while this replica has blank ones.
        self._shard_bytes: float | None = None
        self._own_shards = sum(
            len(u) for u in placement.units_on(peers.name) if u[0] < COUNCIL_SHARD
        )
        # Each has a time, the entries that were lacking, and the bytes that were still to copy.
        self._samples: deque[tuple[float, int, int]] = deque()
        placement.on_pinned.append(lambda unit: self._known_since.update({unit: self._now()}))
        admission.others_suffice = self._others_suffice
        admission.is_stalled = lambda shard: catch_up.is_stalled(placement.unit_of(shard))
        dispatcher.handle(CountLog, lambda ask, call: call.reply(self._survey.page(ask)))
        dispatcher.handle(AskCondition, lambda _, call: call.reply(self.condition()))

    def condition(self) -> Condition:
        store = self._store
        self._room.measure()
        return Condition(
            self._room.use,
            self.shortfall(),
            damaged_rows.loss_report(store, limits.LISTED_LOSSES),
            self._database.sync_seconds,
            sum(shard < COUNCIL_SHARD and mark > 0 for shard, mark in store.complete.items()),
            store.layout.sort_failure,
        )

    def shortfall(self) -> Shortfall:
        units = self._behind()
        shards = [shard for unit in units for shard in unit]
        awaits_room = bool(units) and self._room.use.is_full
        if (lacking := self._lacking(units)) is None:
            return Shortfall(shards, None, None, awaits_room)
        entries, to_copy = lacking
        counts = [self._counts[unit] for unit in units if unit in self._counts]
        entry_bytes = sum(c.size for c in counts) / max(1, sum(c.entries for c in counts))
        pace = None
        if self._samples and units:
            then, entries_then, to_copy_then = self._samples[0]
            if (seconds := self._now() - then) >= SHORTEST_PACE_SECONDS:
                gained = (entries_then - entries) * entry_bytes + to_copy_then - to_copy
                pace = round(gained / seconds)
        return Shortfall(shards, round(entries * entry_bytes + to_copy), pace, awaits_room)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(limits.REPAIR_SECONDS)
            late = self._late(COUNT_AFTER_SECONDS)
            self._counts = {unit: self._counts[unit] for unit in late if unit in self._counts}
            if late and (self._now() >= self._rested_at or self._lacking(late) is None):
                await self._measure(late)
            self._sample()

    def _others_suffice(self, shard: int) -> bool:
        reports, others = self._progress.reports, self._peers.up - {self._peers.name}
        lags = {node: reports[node].lag_seconds for node in others if node in reports}
        current = [node for node, lag in lags.items() if lag is not None and lag < OVERDUE_SECONDS]
        return has_majority(self._placement.group_of[shard], current)

    def _late(self, seconds: float) -> list[Unit]:
        caught_up_at, cutoff = self._catch_up.caught_up_at, self._now() - seconds
        units = self._placement.units_on(self._peers.name)
        return [u for u in units if caught_up_at.get(u, self._known_since[u]) < cutoff]

    def _behind(self) -> list[Unit]:
        counts, overdue = self._counts, self._late(OVERDUE_SECONDS)
        return [unit for unit in overdue if unit not in counts or counts[unit].entries]

    def _is_to_copy(self, unit: Unit) -> bool:
        return unit[0] < COUNCIL_SHARD and any(map(self._store.blank, unit))

    def _lacking(self, units: list[Unit]) -> tuple[int, int] | None:
        """Return the entries to fetch and the bytes to copy, or None if either is not known."""
        entries = to_copy = 0
        for unit in units:
            if count := self._counts.get(unit):
                entries += max(1, count.entries + count.fetched - self._catch_up.fetched[unit])
            elif self._is_to_copy(unit) and self._shard_bytes is not None:
                to_copy = max(1, round(self._shard_bytes * self._own_shards) - self._room.use.used)
            else:
                return None
        return entries, to_copy

    def _sample(self) -> None:
        units, samples = self._behind(), self._samples
        if not units or (lacking := self._lacking(units)) is None:
            samples.clear()
            return
        samples.append((now := self._now(), *lacking))
        while len(samples) > 2 and samples[1][0] <= now - PACE_SECONDS:
            samples.popleft()

    async def _measure(self, units: list[Unit]) -> None:
        counts: dict[Unit, _Count] = {}
        if blank := list(filter(self._is_to_copy, units)):
            await self._size_up_shards(blank)
        # A count from before a partition must not outlast it.
        if not self._council.reachable:
            self._counts = {}
        with suppress(Unavailable):
            version = await self._council.snapshot()
            await asyncio.sleep(IN_FLIGHT_SECONDS)
            began = self._now()
            for unit in units:
                if unit not in blank and (count := await self._count(unit, version)):
                    counts[unit] = count
            self._rested_at = began + REST_FACTOR * (self._now() - began)
        self._counts = counts

    async def _size_up_shards(self, units: list[Unit]) -> None:
        """Estimate what a shard takes from the size of the databases that it is copied from."""
        sources = {node for unit in units for node in self._placement.units[unit]}
        used = shards = 0
        for node in sorted(sources - {self._peers.name}):
            answer = await self._peers.ask(node, AskCondition())
            if not isinstance(answer, Refusal) and answer.whole_shards:
                used, shards = used + answer.disk.used, shards + answer.whole_shards
        self._shard_bytes = used / shards if shards else None

    async def _count(self, unit: Unit, version: int) -> _Count | None:
        """Count against each peer that is up, and take the most, since one may be behind too."""
        others = self._peers.up.intersection(self._placement.units[unit]) - {self._peers.name}
        counts = [await self._count_against(peer, unit, version) for peer in sorted(others)]
        if others and not any(counts):
            return None
        return max(filter(None, counts), key=lambda c: c.entries, default=_Count(0, 0, 0))

    async def _count_against(self, peer: str, unit: Unit, version: int) -> _Count | None:
        entries = size = 0
        # It has these too, though they are not in its log yet.
        prepared = self._participant.prepared_writes
        after = end_of(min(self._store.complete[shard] for shard in unit))
        while after < end_of(version):
            page = await self._peers.ask(peer, CountLog(unit, after, version))
            if isinstance(page, Refusal):
                return None
            missing = max(0, page.entries - self._survey.count(unit, after, page.last))
            entries, size, after = entries + missing, size + missing * page.entry_bytes, page.last
            await asyncio.sleep(REST_SECONDS)
        lacking = max(0, entries - max(prepared, self._participant.prepared_writes))
        return _Count(lacking, size * lacking // max(1, entries), self._catch_up.fetched[unit])
