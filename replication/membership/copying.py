"""Fills a blank replica from one peer, history and tombstones included.

The peer is complete through some version, so its copy is all that there is up to there.
Anti-entropy fetches the rest. Meanwhile no log entry and no tombstone that it needs is collected,
because that waits for every replica.
"""

import asyncio
from collections import Counter
from collections.abc import Iterable
from functools import partial

from quorlite.nodes.database import Database
from quorlite.nodes.losses import unless_lost
from quorlite.nodes.room import Room
from quorlite.nodes.store import COPY_START, Store
from quorlite.protocol import limits
from quorlite.protocol.calls import Dispatcher
from quorlite.protocol.catalog import COUNCIL_SHARD
from quorlite.protocol.items import size_of
from quorlite.protocol.messages import AskProgress, Copied, Copy, CopyPlace, Progress, Refusal
from quorlite.replication.peers import Peers
from quorlite.replication.placement import Placement, has_majority, nodes_of


class Copier:
    """Copies this node's blank shards from its peers, and serves its own shards to theirs."""

    def __init__(
        self,
        placement: Placement,
        peers: Peers,
        dispatcher: Dispatcher,
        database: Database,
        store: Store,
        room: Room,
    ) -> None:
        self.rows_copied = 0
        self._placement = placement
        self._peers = peers
        self._database = database
        self._store = store
        self._room = room
        self._logged_whole: set[int] = set()
        # The shards that are to be copied, and the peers that have each.
        self._sources: dict[int, list[str]] = {}
        self._wanted = asyncio.Event()
        dispatcher.handle(Copy, lambda ask, call: call.reply(unless_lost(partial(self._page, ask))))

    async def logs_suffice(self, shards: Iterable[int]) -> bool:
        """Say whether anti-entropy can fill these shards, and plan a copy of those it cannot."""
        blank = [s for s in shards if self._store.blank(s) and s not in self._logged_whole]
        if unplanned := [shard for shard in blank if shard not in self._sources]:
            groups = self._placement.groups_of(unplanned)
            asked = dict.fromkeys(nodes_of(groups), AskProgress())
            reports = (await self._peers.poll(asked, groups, lambda answers: False)).answers
            for shard in unplanned:
                self._plan(shard, reports)
        return self._logged_whole.issuperset(blank)

    async def run(self) -> None:
        while True:
            await self._wanted.wait()
            self._wanted.clear()
            while self._sources:
                # A pass reads all that the peer stores, so one should serve many shards.
                offers = Counter(node for nodes in self._sources.values() for node in nodes)
                source = offers.most_common(1)[0][0]
                shards = [shard for shard, nodes in self._sources.items() if source in nodes]
                await self._copy(source, shards)
                for stored in self._store.tables.values():
                    self._store.layout.resume_indexes(stored.definition)
                for shard in shards:
                    del self._sources[shard]

    def _plan(self, shard: int, reports: dict[str, Progress]) -> None:
        if shard in self._sources or shard in self._logged_whole or not self._store.blank(shard):
            return
        group = self._placement.group_of[shard]
        heard = [node for node in group if node in reports]
        filled = [node for node in heard if reports[node].complete.get(shard)]
        # A log is cut only once all replicas are complete, and a move keeps a majority so.
        never_complete = has_majority(group, {*heard} - {*filled})
        # This spares a new pinned table a pass over everything else.
        never_collected = shard >= COUNCIL_SHARD and all(
            node in reports and shard not in reports[node].collected for node in group
        )
        if never_complete or never_collected:
            self._logged_whole.add(shard)
        elif filled:
            # One that has lost rows would refuse, and be chosen again each time.
            self._sources[shard] = [n for n in filled if not reports[n].losses.counts] or filled
            self._wanted.set()

    async def _copy(self, source: str, shards: list[int]) -> None:
        store = self._store
        place: CopyPlace | None = COPY_START
        complete: list[int] = []
        copied: Counter[int] = Counter()
        while place:
            await self._room.until_not_full()
            page = await self._peers.ask(source, Copy(shards, place))
            if isinstance(page, Refusal):
                return
            # The lowest that it ever said: a crash between two pages may have set it back.
            complete = list(map(min, complete or page.complete, page.complete))
            for shard, horizon in zip(shards, page.horizon, strict=True):
                store.raise_horizon([shard], horizon)
            store.write(page.changes, page.tables)
            copied.update(change.item.table for change in page.changes)
            if page.last and (stored := store.tables.get(page.last[0])):
                store.layout.postpone_indexes(stored.definition, copied[page.last[0]])
            await self._database.synced()
            self.rows_copied += len(page.changes)
            place = page.last
        for shard, version in zip(shards, complete, strict=True):
            store.mark_complete([shard], version)
            # The peer audits whatever it has given.
            store.mark_audited([shard], version)

    def _page(self, request: Copy) -> Copied:
        store, wanted = self._store, set(request.shards)
        store.check_whole(None, wanted, None)
        changes = []
        size, last = 0, None
        for examined, (place, change) in enumerate(store.versions(request.after), 1):
            if change.item.shard in wanted and change.row.version:
                changes.append(change)
            size += len(change.item.key) + size_of(change.row.values)
            if examined >= limits.LOG_PAGE_ENTRIES or size > limits.SLICE_BYTES:
                last = place
                break
        complete = [store.complete[shard] for shard in request.shards]
        horizon = {shard: store.horizon[shard] for shard in request.shards}
        # Of a lost row that has been written again, only the past is gone.
        for item in store.losses.rows:
            if item.shard in wanted:
                horizon[item.shard] = max(horizon[item.shard], store.read(item).version)
        return Copied(changes, store.definitions(changes), last, complete, [*horizon.values()])
