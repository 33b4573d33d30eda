"""Finds acknowledged writes that other replicas have lost, as when one was put back from a copy.

If the rest of a write's majority is away meanwhile, the cluster goes on without the write, and its
replicas become complete past it. Anti-entropy never looks back there. So after any connection has
come or gone, a replica compares its log with each peer's below both their marks. It puts back what
a peer lacks, and reports it. Log entries are collected only once every replica has been through
them in this way.
"""

import asyncio
import math
from collections import Counter
from contextlib import suppress

from quorlite.nodes.database import Database
from quorlite.nodes.identity import Identity
from quorlite.nodes.losses import RowLost
from quorlite.nodes.store import Store
from quorlite.nodes.write_log import end_of
from quorlite.protocol import limits
from quorlite.protocol.calls import Call, Dispatcher
from quorlite.protocol.catalog import ANSWERS
from quorlite.protocol.errors import Unavailable
from quorlite.protocol.items import Change, Item, Row, size_of
from quorlite.protocol.messages import (
    CompareLog,
    Hello,
    LogEntry,
    Loss,
    LossKind,
    Reason,
    Refusal,
    Reinstate,
    Reinstated,
)
from quorlite.replication.council import Council
from quorlite.replication.damage_log import DamageLog
from quorlite.replication.peers import Peers
from quorlite.replication.placement import Placement, Unit
from quorlite.replication.progress import ClusterProgress


def _without_key(entry: LogEntry) -> tuple[int, int, int]:
    version, table, _, shard = entry
    return version, table, shard


class Auditor:
    """Compares this replica's log with each peer's, and puts back the writes that a peer lacks."""

    def __init__(
        self,
        placement: Placement,
        peers: Peers,
        council: Council,
        progress: ClusterProgress,
        dispatcher: Dispatcher,
        database: Database,
        store: Store,
        identity: Identity,
        damage: DamageLog,
    ) -> None:
        self._damage = damage
        self._placement = placement
        self._peers = peers
        self._council = council
        self._progress = progress
        self._database = database
        self._store = store
        self._identity = identity
        # The version through which each peer's log of each unit has all that this node's has.
        self._checked: Counter[tuple[str, Unit]] = Counter()
        # A snapshot from after the last change of connections. No peer has gone back since.
        self._settled_at: int | None = None
        # For each shard, the version above which a peer that counted on an older copy lacks writes.
        self._unseen_above: dict[int, int] = {}
        self._logged_at_start = database.execute("SELECT max(version) FROM log").get or 0
        peers.on_change.append(self._start_over)
        dispatcher.handle(Reinstate, self._reinstate)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(limits.REPAIR_SECONDS)
            checked = self._checked
            if self._settled_at is None:
                with suppress(Unavailable):
                    version = await self._council.snapshot()
                    self._settled_at = version if checked is self._checked else None
            for unit in self._placement.units_on(self._peers.name):
                await self._audit(unit)

    def note_misled(self, peer: Hello, copy_complete: int) -> None:
        """Report the writes that a peer and an older copy both lack, and may have served without.

        The audit finds those that the peer is complete past. These it would quietly catch up on.
        """
        for unit in self._placement.units_on(self._peers.name):
            if peer.name in self._placement.units[unit]:
                mark = max(copy_complete, min(peer.complete.get(shard, 0) for shard in unit))
                self._unseen_above |= dict.fromkeys(unit, mark)
                after = end_of(mark)
                while entries := self._store.log_page(unit, after, self._logged_at_start):
                    self.report_unseen([Change(Item(*e[1:]), Row(e[0], None)) for e in entries])
                    after = entries[-1]

    def report_unseen(self, changes: list[Change]) -> None:
        """Report those of the writes from before this run that a misled peer lacks."""
        unseen = [
            (item, change.row.version)
            for change in changes
            if (item := change.item).table != ANSWERS.id
            and change.row.version > self._unseen_above.get(item.shard, math.inf)
        ]
        if unseen:
            self._damage.log_rows("the others may have served without a write", unseen)
            losses = self._store.losses
            losses.report(Loss(LossKind.UNDONE, item, version) for item, version in unseen)
            losses.note_repairs(item for item, _ in unseen)
            self._database.after_sync(lambda: None)

    def _start_over(self) -> None:
        self._checked, self._settled_at = Counter(), None

    async def _audit(self, unit: Unit) -> None:
        store, checked, group = self._store, self._checked, self._placement.units[unit]
        audited = min(store.audited[shard] for shard in unit)
        own = min(store.complete[shard] for shard in unit)
        marks, reached = self._progress.marks(unit), [own]
        steady = self._settled_at is not None and self._peers.up.issuperset(group)
        calm = steady and audited >= max(self._settled_at or 0, 1)
        for peer in group:
            if peer != self._peers.name:
                start, through = max(audited, checked[peer, unit]), min(own, marks.get(peer, 0))
                if through > start:
                    start = through if calm else await self._compare(peer, unit, start, through)
                checked[peer, unit] = start
                reached.append(start)
        if checked is self._checked:
            store.mark_audited(unit, min(reached))

    async def _compare(self, peer: str, unit: Unit, start: int, through: int) -> int:
        """Give the version through which the peer now has all that this replica has."""
        after, end, log = end_of(start), end_of(through), self._store.log
        while after < end:
            self._store.flush()
            digest, resume = log.digest(unit, None, after, through)
            if not (mine := log.entries(unit, None, after, resume or end)):
                after = resume or end
                await asyncio.sleep(0)
                continue
            page = await self._peers.ask(peer, CompareLog(unit, after, through, digest, wait=False))
            if isinstance(page, Refusal) or page.complete < through:
                return max(start, after[0] - 1)
            theirs = mine if page.entries is None else page.entries
            last = min(resume or end, page.resume or end)
            # Where the peer has another key for the same write, one of the two is damaged. That is
            # for a majority to settle.
            renamed = {_without_key(entry) for entry in {*theirs}.difference(mine)}
            lacking = sorted(
                entry
                for entry in {*mine}.difference(theirs)
                if entry <= last and _without_key(entry) not in renamed
            )
            if not await self._offer(peer, lacking):
                return max(start, after[0] - 1)
            after = last
        return through

    async def _offer(self, peer: str, entries: list[LogEntry]) -> bool:
        """Send writes that a peer has not logged. It knows which it has merely collected."""
        changes: list[Change] = []
        size = 0
        for count, (version, table, key, shard) in enumerate(entries, 1):
            item = Item(table, key, shard)
            # A row that is lost here too is in the operator's hands already.
            with suppress(RowLost):
                row = self._store.read(item, version)
                if row.version == version and table != ANSWERS.id and self._store.is_marked(item):
                    changes.append(Change(item, row))
                    size += size_of(row.values)
            full = size > limits.SLICE_BYTES or len(changes) == limits.SLICE_ROWS
            if changes and (full or count == len(entries)):
                answer = await self._peers.ask(
                    peer, Reinstate(changes, self._store.definitions(changes))
                )
                if isinstance(answer, Refusal):
                    return False
                await self._report(peer, changes, answer)
                changes, size = [], 0
        return True

    async def _report(self, peer: str, changes: list[Change], answer: Reinstated) -> None:
        doubted = [changes[place] for place in answer.beyond_horizon]
        undone = [changes[place] for place in answer.put_back]
        undone += [change for change in doubted if self._identity.in_a_gap(change.row.version)]
        if undone:
            rows = [(change.item, change.row.version) for change in undone]
            self._damage.log_rows(f"{peer} had lost an acknowledged write", rows)
            self._store.losses.report(Loss(LossKind.UNDONE, c.item, c.row.version) for c in undone)
            await self._database.synced()

    def _reinstate(self, request: Reinstate, call: Call) -> None:
        store, answer = self._store, Reinstated([], [])
        for place, change in enumerate(request.changes):
            item, row = change.item, change.row
            with suppress(RowLost):
                current = store.read(item)
                if store.read(item, row.version).version == row.version or store.has_dropped(item):
                    continue
                if row.version > store.horizon[item.shard]:
                    answer.put_back.append(place)
                elif current.version > row.version or store.has_outlived(
                    (row.version, item.table, item.key, item.shard)
                ):
                    answer.beyond_horizon.append(place)
                elif current.values is not None or row.values is not None:
                    answer.put_back.append(place)
        missed = [request.changes[place] for place in answer.put_back]
        # A peer may have dropped a table that is only staged, before this replica fetched its rows.
        staged = {table.id for table in request.tables if table.staged}
        if any(
            change.item.table in staged or store.awaits_replacement(change.item, change.row.version)
            for change in missed
        ):
            # It is too early to tell. The auditor collects nothing meanwhile, and asks again.
            call.reply(Refusal(Reason.BUSY))
            return
        store.write(missed, request.tables, even_below_complete=True)
        store.flush()
        # The auditor reports only what it is told here, so this node keeps the report too.
        store.losses.report(Loss(LossKind.UNDONE, c.item, c.row.version) for c in missed)
        store.losses.note_repairs(change.item for change in missed)
        self._database.after_sync(lambda: call.reply(answer))
