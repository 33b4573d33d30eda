"""Making lost rows good from other replicas.

A replica that is complete through a version has every write to a row up to it, or knows that it
has lost the row itself. So one such replica is enough, and no majority is needed.
"""

import asyncio
import logging
from functools import partial
from itertools import islice

from quorlite.nodes.database import Database
from quorlite.nodes.losses import RowLost
from quorlite.nodes.store import Store
from quorlite.protocol import limits
from quorlite.protocol.calls import Call, Dispatcher
from quorlite.protocol.items import Change, Item, size_of
from quorlite.protocol.messages import (
    Done,
    FetchVersions,
    GiveUp,
    LossKind,
    Message,
    Reason,
    Refusal,
    Versions,
)
from quorlite.protocol.supervisor import Supervisor
from quorlite.replication.peers import Peers
from quorlite.replication.placement import Placement

log = logging.getLogger("quorlite")

ROWS_AT_ONCE = 16


class Mender:
    def __init__(
        self,
        placement: Placement,
        peers: Peers,
        dispatcher: Dispatcher,
        supervisor: Supervisor,
        database: Database,
        store: Store,
    ) -> None:
        self._group_of = placement.group_of
        self._peers = peers
        self._database = database
        self._store = store
        self._losses = store.losses
        dispatcher.handle(FetchVersions, lambda request, call: call.reply(self._versions(request)))
        dispatcher.handle(GiveUp, lambda _, call: supervisor.soon(self._start_giving_up, call))
        self._spawn = supervisor.spawn

    async def run(self) -> None:
        while True:
            await self._losses.until_any_row()
            await asyncio.sleep(limits.HEARTBEAT_SECONDS)
            # A row that has no other replica waits for an operator.
            alone = (self._peers.name,)
            shared = [item for item in self._losses.rows if self._group_of[item.shard] != alone]
            await self._mend_all(shared, give_up=False)
            if mended := sum(item not in self._losses.rows for item in shared):
                log.info("mended %d rows from other replicas", mended)
            else:
                await asyncio.sleep(limits.REPAIR_SECONDS)

    def _start_giving_up(self, call: Call) -> None:
        async def give_up() -> None:
            for kind in LossKind:
                if kind is not LossKind.ROW:
                    self._losses.forget(kind)
            await self._mend_all(list(self._losses.rows), give_up=True)
            await self._database.synced()
            call.reply(Done())

        self._spawn(give_up())

    async def _mend_all(self, items: list[Item], give_up: bool) -> None:
        remaining = iter(items)
        while some := list(islice(remaining, ROWS_AT_ONCE)):
            if any(await asyncio.gather(*map(partial(self._mend, give_up), some))):
                await self._database.synced()

    async def _mend(self, give_up: bool, item: Item) -> bool:
        """Take a row's versions, newest first, from whoever has them. Say whether any came."""
        lost, changed, lost_everywhere = self._losses.rows, False, True
        for peer in self._group_of[item.shard]:
            while peer != self._peers.name and (through := lost.get(item)) is not None:
                answer = await self._peers.ask(peer, FetchVersions(item, through))
                if isinstance(answer, Refusal):
                    lost_everywhere &= answer.reason is Reason.LOST
                    break
                if lost.get(item) == through:
                    self._store.raise_horizon([item.shard], answer.horizon)
                    self._store.mend(item, answer.changes, answer.tables, answer.rest)
                    changed = True
        if give_up and lost_everywhere and item in lost:
            log.warning("gave up a lost row", extra={"table": item.table, "key": repr(item.key)})
            self._store.give_up(item)
            return True
        return changed

    def _versions(self, request: FetchVersions) -> Message:
        store, item = self._store, request.item
        changes: list[Change] = []
        rest: int | None = request.through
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
                return Refusal(Reason.LOST)
        if store.complete[item.shard] < request.through:
            return Refusal(Reason.BUSY)
        return Versions(changes, store.definitions(changes), rest, store.horizon[item.shard])
