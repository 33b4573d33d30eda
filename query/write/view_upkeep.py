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

import apsw

from quorlite.coordinator.cluster import Cluster
from quorlite.coordinator.snapshot import Snapshot
from quorlite.coordinator.transaction import Transaction
from quorlite.protocol import limits
from quorlite.protocol.errors import QuorliteError, SqlError, TooLarge, Unsupported
from quorlite.protocol.items import Item, Values
from quorlite.query.execute.session import StatementSession
from quorlite.query.matview.changes import Changes, Measurer
from quorlite.query.matview.groups import GREATEST, GroupLayout, LostEnd, ViewGroup, Writes
from quorlite.query.schema.model import Relation
from quorlite.query.scratch.database import ScratchDatabase
from quorlite.query.write.change_capture import CapturedWrite
from quorlite.query.write.sequences import Sequences

Element = TypeVar("Element")


async def note_changes(
    session: StatementSession,
    sequences: Sequences,
    scratch: ScratchDatabase,
    base: Relation,
    run: CapturedWrite,
) -> None:
    changes, failures = await _measured(session, scratch, base, run.removed, run.added)
    for table, failure in failures.items():
        if isinstance(failure, SqlError):
            name = session.schema.by_id[table].name
            raise SqlError(f"{failure.message} (in materialized view {name})")
        raise failure
    for table, some in changes.items():
        if some:
            _defer(session, sequences, session.schema.by_id[table], some)


async def write_added(
    session: StatementSession,
    sequences: Sequences,
    scratch: ScratchDatabase,
    base: Relation,
    rows: list[Values],
) -> tuple[dict[int, str], dict[int, int]]:
    """Add rows that must be stored whatever a view makes of them, as a restore or rebuild does.

    Gives why each view that failed did so, and for the others, how many more of their groups have
    a sum that overflows. Such a sum is shown as NULL.
    """
    changes, failures = await _measured(session, scratch, base, [], rows)
    overflows = {}
    for table, some in changes.items():
        upkeep = _defer(session, sequences, session.schema.by_id[table], some)
        upkeep.may_overflow = True
        await session.transaction.write_deferred_to(table)
        overflows[table] = upkeep.overflows
    return {table: failure.message for table, failure in failures.items()}, overflows


async def _measured(
    session: StatementSession,
    scratch: ScratchDatabase,
    base: Relation,
    removed: list[Values],
    added: list[Values],
) -> tuple[dict[int, Changes], dict[int, QuorliteError]]:
    """Give each view's changes, or else what some row made it fail with."""
    changes: dict[int, Changes] = {}
    failures: dict[int, QuorliteError] = {}

    def measure() -> None:
        for view in session.schema.working_views(base):
            measurer = Measurer(scratch, view, session.cluster.limits.key_bytes)
            try:
                changes[view.table.id] = measurer.changes(base, removed, added)
            except (SqlError, TooLarge, Unsupported) as failure:
                if isinstance(failure.__cause__, (MemoryError, apsw.InterruptError)):
                    raise
                failures[view.table.id] = failure

    await scratch.run(measure)
    return changes, failures


def _defer(
    session: StatementSession, sequences: Sequences, view: Relation, changes: Changes
) -> "Upkeep":
    txn = session.transaction
    earlier = txn.deferred.get(view.table.id)
    assert isinstance(earlier, Upkeep | None)
    txn.uncounted.update(table.id for table in view.tables)
    txn.defer(view.table.id, upkeep := Upkeep(session.cluster, sequences, view, changes, earlier))
    return upkeep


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
    # Whether a sum may overflow, and then how many more groups' sums do once it is written.
    may_overflow: bool = False
    overflows: int = 0

    async def items(self) -> Iterable[Item]:
        if self.earlier:
            self.changes, self.earlier = await self._combined(), None
        return self.changes

    async def further_items(self, txn: Transaction) -> Iterable[Item]:
        layout = GroupLayout(self.view)
        items: list[Item] = []
        async for some in _in_slices(self.changes.items()):
            for item, change in some:
                if stored := txn.seen(item).values:
                    items += ViewGroup(layout, item, stored).spilled_items(change)
        return items

    async def write(self, txn: Transaction) -> None:
        view, layout = self.view, GroupLayout(self.view)
        groups: list[ViewGroup] = []
        writes: Writes = {}
        async for some in _in_slices(self.changes.items()):
            lost: list[LostEnd] = []
            for item, change in some:
                groups.append(ViewGroup(layout, item, txn.seen(item).values))
                self.overflows -= self.may_overflow and groups[-1].overflows
                lost += groups[-1].apply(change, lambda entry: txn.seen(entry).values, writes)
                self.overflows += self.may_overflow and groups[-1].overflows
            if lost:
                # With the groups locked, any snapshot from now on has their latest tallies.
                snapshot = await Snapshot.take(self.cluster)
                await asyncio.gather(*[self._find(layout, txn, snapshot, end) for end in lost])
        new = [group for group in groups if group.rowid is None and not group.is_gone]
        for group, rowid in zip(new, await self._rowids(len(new)), strict=True):
            group.rowid = rowid
        async for some_groups in _in_slices(groups):
            writes.update((group.item, group.row(self.may_overflow)) for group in some_groups)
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
        self, layout: GroupLayout, txn: Transaction, snapshot: Snapshot, lost: LostEnd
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
