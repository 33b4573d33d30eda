"""Makes lost rows good from other replicas.

A replica that is complete through a version has every write to a row up to it, or knows that it
has lost the row itself. So one such replica is enough, and no majority is needed. So is any node
that has the very version that was lost.
"""

import asyncio
import logging
from collections.abc import Mapping
from functools import partial
from itertools import islice

from quorlite.nodes import damaged_rows
from quorlite.nodes.database import Database
from quorlite.nodes.losses import LOST, RowLost
from quorlite.nodes.store import Store
from quorlite.protocol import limits
from quorlite.protocol.calls import Call, Dispatcher
from quorlite.protocol.catalog import ANSWERS
from quorlite.protocol.items import Change, Item, Span, size_of
from quorlite.protocol.messages import (
    AskProgress,
    Done,
    FetchVersions,
    GiveUp,
    Loss,
    LossKind,
    Message,
    ReadSpan,
    Reason,
    Refusal,
    Versions,
)
from quorlite.protocol.supervisor import Supervisor
from quorlite.replication.damage_log import DamageLog
from quorlite.replication.peers import Peers
from quorlite.replication.placement import Placement

log = logging.getLogger("quorlite")

ROWS_AT_ONCE = 16
# A replica that refuses for these reasons has lost the row too, or has never had it.
_LACKS_IT = (Reason.LOST, Reason.BUSY)


class Mender:
    """Fetches this replica's lost rows from its peers, or gives them up at an operator's word."""

    def __init__(
        self,
        placement: Placement,
        peers: Peers,
        dispatcher: Dispatcher,
        supervisor: Supervisor,
        database: Database,
        store: Store,
        damage: DamageLog,
    ) -> None:
        self._damage = damage
        self._placement = placement
        self._peers = peers
        self._database = database
        self._store = store
        self._losses = store.losses
        self._spawn = supervisor.spawn
        dispatcher.handle(GiveUp, self._start_giving_up)

    async def run(self) -> None:
        losses = self._losses
        while True:
            await losses.until_rows_are_hidden()
            await asyncio.sleep(limits.HEARTBEAT_SECONDS)
            # A row that has no other replica waits for an operator.
            shared = [item for item in losses.rows if self._others(item.shard)]
            await self._mend_rows(shared, give_up_at=None)
            for loss in losses.of_kind(LossKind.TABLE):
                await self._mend_table(loss, give_up_at=None)
            if mended := sum(item not in losses.rows for item in shared):
                log.info("mended %d rows from other replicas", mended)
            else:
                await asyncio.sleep(limits.REPAIR_SECONDS)

    def _start_giving_up(self, request: GiveUp, call: Call) -> None:
        self._spawn(self._give_up(request, call))

    async def _give_up(self, request: GiveUp, call: Call) -> None:
        losses = self._losses
        if request.table is None:
            losses.forget_reports()
        for loss in losses.of_kind(LossKind.TABLE):
            if request.table in (None, loss.item.table):
                await self._mend_table(loss, request.version)
        items = [item for item in losses.rows if request.table in (None, item.table)]
        await self._mend_rows(items, request.version)
        await self._database.synced()
        call.reply(Done())

    def _others(self, shard: int) -> list[str]:
        return [node for node in self._placement.group_of[shard] if node != self._peers.name]

    async def _mend_rows(self, items: list[Item], give_up_at: int | None) -> None:
        remaining = iter(items)
        while some := list(islice(remaining, ROWS_AT_ONCE)):
            if any(await asyncio.gather(*map(partial(self._mend_row, give_up_at), some))):
                await self._database.synced()

    async def _mend_row(self, give_up_at: int | None, item: Item) -> bool:
        """Take a row's versions from whoever has them, and say whether anything has changed."""
        lost, replicas = self._losses.rows, self._others(item.shard)
        before = lost.get(item)
        # A node that is rejoining keeps its rows for a moment.
        rejoining = [node for node in self._placement.catalog.map.lost if node not in replicas]
        left = {peer: await self._take_from(peer, item) for peer in replicas}
        for peer in rejoining:
            await self._take_from(peer, item)
        through = lost.get(item)
        if through is None:
            return True
        if through != before:
            # Only its earlier versions are left to ask for.
            await self._mend_row(give_up_at, item)
            return True
        if any(isinstance(no, Refusal) and no.reason not in _LACKS_IT for no in left.values()):
            return False
        if older := next((no for no in left.values() if isinstance(no, Versions)), None):
            self._damage.log_rows("the others had lost an acknowledged write", [(item, through)])
            self._losses.note_repairs([item])
            self._losses.report([Loss(LossKind.UNDONE, item, through)])
            self._accept(item, older)
            return True
        if give_up_at is None:
            return False
        for peer in replicas:
            if left[peer] != LOST and await self._take_from(peer, item, giving_up=True) != LOST:
                return True
        if item in lost:
            self._damage.log_rows("gave up a lost row as it was up to a version", [(item, through)])
            damaged_rows.give_up(self._store, item, give_up_at)
        return True

    async def _take_from(
        self, peer: str, item: Item, giving_up: bool = False
    ) -> Versions | Refusal | None:
        """Take versions, newest first. Give what ended that, unless the row is whole again."""
        lost = self._losses.rows
        while (through := lost.get(item)) is not None:
            answer = await self._peers.ask(peer, FetchVersions(item, through, giving_up))
            if isinstance(answer, Refusal):
                return answer
            if self._lacks_a_logged_write(item, through, answer):
                if not answer.may_be_collected:
                    return answer
                if not giving_up:
                    # Catching up will show whether anything still needs that write.
                    return Refusal(Reason.BUSY)
            if lost.get(item) == through:
                self._accept(item, answer)
        return None

    def _lacks_a_logged_write(self, item: Item, version: int, answer: Versions) -> bool:
        """Say whether the peer has gone back in time. It may instead have collected the write."""
        newest = answer.changes[0].row.version if answer.changes else answer.horizon
        # Idempotency keys go from each replica at its own time.
        return newest < version and item.table != ANSWERS.id and self._store.log.has(item, version)

    def _accept(self, item: Item, answer: Versions) -> None:
        self._store.raise_horizon([item.shard], answer.horizon)
        damaged_rows.mend(self._store, item, answer.changes, answer.tables, answer.rest)

    async def _mend_table(self, loss: Loss, give_up_at: int | None) -> None:
        """Make good rows whose keys are not known, in a shard that was not copied afresh."""
        refusals = []
        for peer in self._others(loss.item.shard):
            if (refusal := await self._copy_rows(peer, loss)) is None:
                break
            refusals.append(refusal)
        else:
            if give_up_at is None or any(no.reason not in _LACKS_IT for no in refusals):
                return
            self._store.raise_horizon([loss.item.shard], give_up_at)
        self._losses.forget_table(loss.item.table, loss.item.shard)
        await self._database.synced()

    async def _copy_rows(self, peer: str, loss: Loss) -> Refusal | None:
        store, shard, span = self._store, loss.item.shard, Span(loss.item.table)
        progress = await self._peers.ask(peer, AskProgress())
        if isinstance(progress, Refusal):
            return progress
        if progress.complete.get(shard, 0) < loss.version:
            return Refusal(Reason.BUSY)
        while True:
            page = await self._peers.ask(peer, ReadSpan(span, False, limits.SLICE_ROWS, None))
            if isinstance(page, Refusal):
                return page
            store.write(
                (c for c in page.changes if c.item.shard == shard), even_below_complete=True
            )
            store.publish()
            await self._database.synced()
            if page.last is None:
                # Only current rows have come, so there are none for earlier snapshots.
                store.raise_horizon([shard], store.complete[shard])
                return None
            span = span.past(page.last, False)


class VersionSource:
    """Gives other replicas the versions of the rows that they have lost."""

    def __init__(
        self,
        held: Mapping[int, bool],
        shed: Mapping[int, int],
        dispatcher: Dispatcher,
        database: Database,
        store: Store,
    ) -> None:
        """`shed` says how complete the node was in the shards that it has just ceased to hold."""
        self._held = held
        self._shed = shed
        self._database = database
        self._store = store
        dispatcher.handle(FetchVersions, self._answer)

    def _answer(self, request: FetchVersions, call: Call) -> None:
        store, item, through = self._store, request.item, request.through
        if self._held[item.shard] and store.complete[item.shard] >= through:
            call.reply(self._versions(item, through))
            return
        try:
            # Of a shard that it has shed, it no longer knows which past versions are lost.
            row = store.read(item, through if self._held[item.shard] else None)
        except RowLost:
            call.reply(LOST)
            return
        if row.version == through or 0 < row.version < through <= self._shed.get(item.shard, 0):
            changes = [Change(item, row)]
            call.reply(Versions(changes, store.definitions(changes), row.version - 1, 0))
        elif not request.giving_up:
            call.reply(Refusal(Reason.BUSY))
        else:
            # An older version would outlive the others' loss, and come back in the row's place.
            if row.version:
                damaged_rows.distrust(store, item, through)
            self._database.after_sync(lambda: call.reply(LOST))

    def _versions(self, item: Item, through: int) -> Message:
        store = self._store
        changes: list[Change] = []
        rest: int | None = through
        size = 0
        try:
            while (
                rest is not None and size < limits.SLICE_BYTES and len(changes) < limits.SLICE_ROWS
            ):
                row = store.read(item, rest)
                changes += [Change(item, row)] if row.version else []
                rest, size = row.version - 1 if row.version else None, size + size_of(row.values)
        except RowLost:
            if not changes:
                return LOST
        table = store.tables.get(item.table)
        may_be_collected = (
            (table.definition.staged if table else store.has_dropped(item))
            or store.has_outlived((through, item.table, item.key, item.shard))
            or store.awaits_replacement(item, through)
        )
        horizon = store.horizon[item.shard]
        return Versions(changes, store.definitions(changes), rest, horizon, may_be_collected)
