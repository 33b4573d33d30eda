"""Runs anti-entropy: a replica fetches the writes that it missed, with history and tombstones.

Take a snapshot version V. Every commit at or below V is prepared on a majority by then, so once
the replicas have waited out what they have prepared, any majority has all those writes between
them. This replica compares its log since its last V with the logs of enough peers to make a
majority, and fetches what it lacks. It is then complete through V. The work follows the writes
since the last round, never the size of the data.

A query needs that only of the tables that it reads, and the argument holds of each table alone. So
it waits for, compares and fetches only the writes to their rows and to their markers, which carry
their definitions. How far that got is kept in memory. Nothing is collected on the strength of it.

A replica with no room for what it lacks stays incomplete. It still looks further on in a peer's log
for deletes that it missed, since those may be all that can make room.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from itertools import count
from weakref import WeakValueDictionary

from quorlite.nodes import damaged_rows
from quorlite.nodes.admission import Admission
from quorlite.nodes.database import Database
from quorlite.nodes.rewrite import COMPARED
from quorlite.nodes.store import Store
from quorlite.nodes.write_log import end_of
from quorlite.protocol import limits
from quorlite.protocol.calls import Call, Dispatcher
from quorlite.protocol.catalog import COUNCIL_SHARD, KV
from quorlite.protocol.errors import Unavailable
from quorlite.protocol.messages import AskProgress, CompareLog, Fetch, LogEntry, Progress, Refusal
from quorlite.replication.council import Council
from quorlite.replication.damage_log import DamageLog
from quorlite.replication.membership.copying import Copier
from quorlite.replication.membership.readiness import Readiness
from quorlite.replication.peers import Peers
from quorlite.replication.placement import Placement, Unit, has_majority

ABOVE_EVERY_VERSION = 2**62
# A full replica tries again this often, since what it lacks may have been deleted and collected.
FULL_RETRY_SECONDS = 5.0

# These are table ids in order. None stands for all tables.
Tables = tuple[int, ...] | None


class CatchUp:
    """Makes this replica complete through later and later versions, and reports how far it is."""

    def __init__(
        self,
        placement: Placement,
        peers: Peers,
        council: Council,
        dispatcher: Dispatcher,
        database: Database,
        store: Store,
        admission: Admission,
        copier: Copier,
        readiness: Readiness,
        boot: int,
        damage: DamageLog,
    ) -> None:
        # When the latest round that made each unit complete began, and the entries fetched for it.
        self.caught_up_at: dict[Unit, float] = {}
        self.fetched: Counter[Unit] = Counter()
        self._admission = admission
        # When each unit last had no room for a fetch, and how far it has looked for deletes.
        self._full_at: dict[Unit, float] = {}
        self._searched: Counter[Unit] = Counter()
        self._boot = boot
        self._serials = count(1)
        self._damage = damage
        self._copier = copier
        self._readiness = readiness
        self._placement = placement
        self._peers = peers
        self._council = council
        self._database = database
        self._store = store
        self._now = asyncio.get_running_loop().time
        # Others collect on the strength of what we report, so a crash must not take it back.
        self._durable = dict(store.complete)
        self._locks: WeakValueDictionary[tuple[Unit, Tables], asyncio.Lock] = WeakValueDictionary()
        # Queries have made these tables complete through later versions than their units.
        self._table_marks: defaultdict[Unit, dict[int, int]] = defaultdict(dict)
        self._caught_up_at: float | None = None
        dispatcher.handle(AskProgress, self._report)

    async def run(self) -> None:
        # The first round comes soon, since only a replica that is complete can be audited.
        await asyncio.sleep(limits.HEARTBEAT_SECONDS)
        while True:
            with suppress(Unavailable):
                await self._round()
            await asyncio.sleep(limits.REPAIR_SECONDS)

    def is_stalled(self, shards: Unit) -> bool:
        """Say whether a unit is incomplete for want of room."""
        return shards in self._full_at

    async def fetch_applied(self, shards: Iterable[int]) -> None:
        """Fetch every write that some majority of these shards had applied before this call."""
        for unit in dict.fromkeys(map(self._placement.unit_of, shards)):
            if self._peers.name not in self._placement.group_of[unit[0]]:
                continue
            while not await self._copier.logs_suffice(unit):
                await asyncio.sleep(limits.HEARTBEAT_SECONDS)
            # Peers must not wait out their prepared commits: they may be here for the same one.
            while not await self._pull_from_majority(unit, None, ABOVE_EVERY_VERSION, wait=False):
                await asyncio.sleep(limits.HEARTBEAT_SECONDS)

    async def complete(self, shards: Iterable[int], version: int) -> bool:
        """Try to become complete through a snapshot's version now, and say whether that worked."""
        marks = self._store.complete
        behind = {self._placement.unit_of(s): None for s in shards if marks[s] < version}
        return all(await asyncio.gather(*[self._complete(unit, version) for unit in behind]))

    async def complete_tables(self, shards: Mapping[int, Iterable[int]], version: int) -> bool:
        """Do as `complete` does, but only for the shards that are given for each table."""
        marks = self._store.complete
        behind: defaultdict[Unit, list[int]] = defaultdict(list)
        for table, read in sorted(shards.items()):
            for unit in {self._placement.unit_of(s): None for s in read if marks[s] < version}:
                if self._mark(unit, (table,)) < version:
                    behind[unit].append(table)
        work = [self._complete(unit, version, tuple(tables)) for unit, tables in behind.items()]
        return all(await asyncio.gather(*work))

    def _report(self, _: AskProgress, call: Call) -> None:
        lag = None if self._caught_up_at is None else self._now() - self._caught_up_at
        pinned = list(self._placement.pinned)
        horizons = self._store.horizon
        call.reply(
            Progress(
                self._durable,
                lag,
                pinned,
                collected=[shard for shard in horizons if shard >= COUNCIL_SHARD],
                down=sorted(self._placement.catalog.members.keys() - self._peers.up),
                ready=self._readiness.ready,
                has_acceptor_state=self._readiness.has_acceptor_state,
                rows_copied=self._copier.rows_copied,
                boot=self._boot,
                audited=dict(self._store.audited_on_disk),
                losses=damaged_rows.loss_report(self._store, limits.LISTED_LOSSES),
                mended=self._damage.latest,
                compared=self._database.recall(COMPARED, int) or 0,
                sync_seconds=self._database.sync_seconds,
                slow=sorted(self._peers.slow),
                kv_revision=self._store.tables[KV.id].definition.revision,
                serial=next(self._serials),
            )
        )

    async def _round(self) -> None:
        started = self._now()
        self._store.flush()
        # Never 0, which is the mark of a blank replica. No commit has version 1.
        version = await self._council.snapshot() or 1
        self._placement.learn(sorted(self._store.shards_written))
        units = self._placement.units_on(self._peers.name)
        await self._copier.logs_suffice(shard for unit in units for shard in unit)
        completed = {unit: await self._complete(unit, version) for unit in units}
        if (marks := dict(self._store.complete)) != self._durable:
            await self._database.synced()
            self._durable = marks
        # A dropped table's shard may lose its majority while every table that is left has one.
        if all(unit[0] in self._placement.unused for unit in units if not completed[unit]):
            self._caught_up_at = started
        for unit, is_complete in completed.items():
            if is_complete:
                self.caught_up_at[unit] = started
                self._full_at.pop(unit, None)
            elif unit in self._full_at:
                await self._search_for_deletes(unit, version)

    async def _complete(self, shards: Unit, version: int, tables: Tables = None) -> bool:
        """Become complete through a version in some tables of a unit, or in all of them."""
        # Queries of the same tables that come together then share the work.
        async with self._locks.setdefault((shards, tables), asyncio.Lock()):
            if self._mark(shards, tables) >= version:
                return True
            if (
                tables is None and self._awaits_room(shards)
            ) or not await self._copier.logs_suffice(shards):
                return False
            # This node goes first, to wait out its own prepared commits, and asks for no entries.
            if not await self._pull(self._peers.name, shards, tables, version, version, wait=True):
                return False
            if not await self._pull_from_majority(shards, tables, version, wait=True):
                return False
            marks = self._table_marks[shards]
            if tables is None:
                self._store.mark_complete(shards, version)
                self._table_marks[shards] = {t: v for t, v in marks.items() if v > version}
            else:
                marks.update((table, max(version, marks.get(table, 0))) for table in tables)
            return True

    def _awaits_room(self, shards: Unit) -> bool:
        is_recent = (
            shards in self._full_at and self._now() < self._full_at[shards] + FULL_RETRY_SECONDS
        )
        return is_recent and self._admission.room.use.is_full

    async def _search_for_deletes(self, shards: Unit, version: int) -> None:
        start = max(self._searched[shards], self._mark(shards, None))
        for peer in self._placement.group_of[shards[0]]:
            if peer != self._peers.name:
                fetch = partial(self._fetch_deletes, peer, shards)
                if await self._compare(peer, shards, None, start, version, True, fetch):
                    self._searched[shards] = version
                    return

    async def _fetch_deletes(self, peer: str, shards: Unit, entries: list[LogEntry]) -> bool:
        store = self._store
        while entries:
            request = Fetch(entries[: limits.SLICE_ROWS], only_deletes=True)
            if isinstance(fetched := await self._peers.ask(peer, request), Refusal):
                return False
            # Deletes of rows that it never had make no room, but spare it fetching those rows.
            is_taken = self._admission.take(fetched.changes, fetched.tables)
            if not is_taken and any(store.has_live(change.item) for change in fetched.changes):
                return False
            # The collector may be past these already.
            store.flush()
            for change in fetched.changes if is_taken else ():
                if (version := change.row.version) <= store.horizon[(item := change.item).shard]:
                    store.drop_history((version, item.table, item.key, item.shard))
            await self._database.synced()
            entries = entries[fetched.covered :]
        return True

    def _mark(self, shards: Unit, tables: Tables) -> int:
        """Return the version through which a unit is complete, in these tables or in all."""
        whole = min(self._store.complete[shard] for shard in shards)
        marks = self._table_marks[shards]
        return max(whole, min((marks.get(table, 0) for table in tables or ()), default=0))

    async def _pull_from_majority(
        self, shards: Unit, tables: Tables, version: int, wait: bool
    ) -> bool:
        group = self._placement.group_of[shards[0]]
        start = self._mark(shards, tables)
        heard = [self._peers.name]
        for peer in group:
            if has_majority(group, heard):
                break
            if peer not in heard and await self._pull(peer, shards, tables, start, version, wait):
                heard.append(peer)
        return has_majority(group, heard)

    async def _pull(
        self, peer: str, shards: Unit, tables: Tables, start: int, version: int, wait: bool
    ) -> bool:
        """Fetch the writes that one peer has logged and this replica has not.

        Say if that worked.
        """
        fetch = partial(self._fetch, peer, shards, start)
        return await self._compare(peer, shards, tables, start, version, wait, fetch)

    async def _compare(
        self,
        peer: str,
        shards: Unit,
        tables: Tables,
        start: int,
        version: int,
        wait: bool,
        fetch: Callable[[list[LogEntry]], Awaitable[bool]],
    ) -> bool:
        """Give `fetch` each page of the entries that only the peer has, while it succeeds."""
        store = self._store
        after: LogEntry | None = end_of(start)
        while after:
            store.flush()
            digest, _ = store.log.digest(shards, tables, after, version)
            request = CompareLog(shards, after, version, digest, wait, tables)
            page = await self._peers.ask(peer, request)
            if isinstance(page, Refusal):
                return False
            self._adopt_horizon(shards, start, page.horizon)
            if page.entries:
                # Read ours again: most of the difference is applies that were on their way.
                store.flush()
                held = set(store.log.entries(shards, tables, after, page.entries[-1]))
                missing = [e for e in page.entries if not (e in held or store.has_outlived(e))]
                if not await fetch(missing):
                    return False
            after = page.resume
        return True

    async def _fetch(
        self, peer: str, shards: tuple[int, ...], start: int, entries: list[LogEntry]
    ) -> bool:
        while entries:
            fetched = await self._peers.ask(peer, Fetch(entries[: limits.SLICE_ROWS]))
            if isinstance(fetched, Refusal):
                return False
            self._adopt_horizon(shards, start, fetched.horizon)
            if not self._admission.take(fetched.changes, fetched.tables):
                self._full_at[shards] = self._now()
                return False
            self.fetched[shards] += fetched.covered
            await self._database.synced()
            entries = entries[fetched.covered :]
        return True

    def _adopt_horizon(self, shards: tuple[int, ...], start: int, horizon: int) -> None:
        # The peer has collected versions that we never saw, so our history has its holes too.
        if horizon > start:
            self._store.raise_horizon(shards, horizon)
