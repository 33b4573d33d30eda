"""Keeping a materialized view up, in the transaction that writes its base table.

A statement only notes its changes. They are combined by group, and written when the transaction
commits or reads the view. So its locks on groups are exclusive from the start, come last, and
come in one order: the writers of a popular group queue, and do not deadlock.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

from quorlite.coordinator.cluster import Cluster
from quorlite.coordinator.snapshot import Snapshot
from quorlite.coordinator.transaction import Transaction
from quorlite.protocol import limits
from quorlite.protocol.items import Item
from quorlite.query.recording import Run
from quorlite.query.schema import Relation
from quorlite.query.scratch import Scratch
from quorlite.query.sequences import Sequences
from quorlite.query.session import Session
from quorlite.query.view_changes import Changes, Measurer
from quorlite.query.view_groups import GREATEST, Group, Layout, LostEnd, Writes

Element = TypeVar("Element")


async def note_changes(
    session: Session, sequences: Sequences, scratch: Scratch, base: Relation, run: Run
) -> None:
    txn, cluster = session.transaction, session.cluster
    views = session.schema.views_by_base[base.table.id]

    def measure() -> list[Changes]:
        measurers = (Measurer(scratch, view, cluster.limits.key_bytes) for view in views)
        return [measurer.changes(base, run.removed, run.added) for measurer in measurers]

    for view, changes in zip(views, await scratch.run(measure), strict=True):
        if changes:
            earlier = txn.deferred.get(view.table.id)
            assert isinstance(earlier, Upkeep | None)
            txn.uncounted.update(table.id for table in view.tables)
            txn.defer(view.table.id, Upkeep(cluster, sequences, view, changes, earlier))


async def _in_slices(elements: Iterable[Element]) -> AsyncIterator[list[Element]]:
    """With a turn of the loop between them, so that heartbeats keep flowing."""
    remaining = iter(elements)
    while some := list(islice(remaining, limits.SLICE_ROWS)):
        yield some
        if len(some) == limits.SLICE_ROWS:
            await asyncio.sleep(0)


@dataclass(eq=False)
class Upkeep:
    """What a transaction owes one view. A later statement adds a link, so it can be undone."""

    cluster: Cluster
    sequences: Sequences
    view: Relation
    changes: Changes
    earlier: "Upkeep | None"

    async def items(self) -> Iterable[Item]:
        if self.earlier:
            self.changes, self.earlier = await self._combined(), None
        return self.changes

    async def further_items(self, txn: Transaction) -> Iterable[Item]:
        layout = Layout(self.view)
        items: list[Item] = []
        async for some in _in_slices(self.changes.items()):
            for item, change in some:
                if stored := txn.seen(item).values:
                    items += Group(layout, item, stored).spilled_items(change)
        return items

    async def write(self, txn: Transaction) -> None:
        view, layout = self.view, Layout(self.view)
        groups: list[Group] = []
        writes: Writes = {}
        async for some in _in_slices(self.changes.items()):
            lost: list[LostEnd] = []
            for item, change in some:
                groups.append(Group(layout, item, txn.seen(item).values))
                lost += groups[-1].apply(change, lambda entry: txn.seen(entry).values, writes)
            if lost:
                # With the groups locked, any snapshot from now on has their latest tallies.
                snapshot = await Snapshot.take(self.cluster)
                await asyncio.gather(*[self._find(layout, txn, snapshot, end) for end in lost])
        new = [group for group in groups if group.rowid is None and not group.is_gone]
        for group, rowid in zip(new, await self._rowids(len(new)), strict=True):
            group.rowid = rowid
        async for some_groups in _in_slices(groups):
            writes.update((group.item, group.row()) for group in some_groups)
        # Only now that nothing can fail which would leave the transaction open.
        txn.tables.update((table.id, table) for table in view.tables)
        async for some_writes in _in_slices(writes.items()):
            for item, values in some_writes:
                txn.write(item, values)

    async def _rowids(self, count: int) -> range:
        return await self.sequences.take(self.view, count) if count else range(0)

    async def _combined(self) -> Changes:
        notes, note = [], self.earlier
        while note:
            notes.append(note.changes)
            note = note.earlier
        combined: Changes = {}
        async for some in _in_slices(p for n in (*notes, self.changes) for p in n.items()):
            for item, change in some:
                if item in combined:
                    combined[item].absorb(change)
                else:
                    combined[item] = change.copy()
        return {item: change for item, change in combined.items() if not change.is_void}

    async def _find(
        self, layout: Layout, txn: Transaction, snapshot: Snapshot, lost: LostEnd
    ) -> None:
        """The first row of the span, with the transaction's own writes laid over it."""
        span, reverse = lost.span, lost.end == GREATEST
        own = {write.item: write.values for write in txn.writes_in(span)} | lost.writes
        live = [item for item, values in own.items() if values and span.contains(item.key)]
        groups = [self.cluster.placement.group_of[lost.shard]]
        async for page in snapshot.scan(span, reverse, len(own) + 1, groups):
            if stored := [change.item for change in page if change.item not in own]:
                live.append(stored[0])
                break
        if not live:
            raise layout.damaged()
        lost.found((max if reverse else min)(live))
