"""Maintains a materialized view, in the transaction that writes its base table.

A statement only notes its changes. They are combined by group, and written when the transaction
commits or reads the view. So its locks on groups are exclusive from the start, come last, and
come in one order: the writers of a popular group queue, and do not deadlock.
"""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass

import apsw

from quorlite.coordinator.cluster import Cluster
from quorlite.coordinator.snapshot import Snapshot
from quorlite.coordinator.transaction import Transaction
from quorlite.protocol.errors import QuorliteError, SqlError, TooLarge, Unsupported
from quorlite.protocol.items import Item, Values
from quorlite.protocol.slices import in_slices
from quorlite.query.execute.session import StatementSession
from quorlite.query.matview.changes import ChangeCalculator, Changes
from quorlite.query.matview.groups import GREATEST, GroupLayout, MissingExtreme, ViewGroup, Writes
from quorlite.query.schema.model import Relation
from quorlite.query.scratch.database import ScratchDatabase
from quorlite.query.write.change_capture import TableWrite
from quorlite.query.write.sequences import Sequences


async def defer_view_changes(
    session: StatementSession,
    sequences: Sequences,
    scratch: ScratchDatabase,
    base: Relation,
    run: TableWrite,
) -> None:
    """Compute what a write does to each view of its table, and leave that for the commit."""
    changes, failures = await _view_changes(session, scratch, base, run.removed, run.added)
    for table, failure in failures.items():
        if isinstance(failure, SqlError):
            name = session.schema.by_id[table].name
            raise SqlError(f"{failure.message} (in materialized view {name})")
        raise failure
    for table, some in changes.items():
        if some:
            _defer(session, sequences, session.schema.by_id[table], some)


async def write_view_changes(
    session: StatementSession,
    sequences: Sequences,
    scratch: ScratchDatabase,
    base: Relation,
    rows: list[Values],
) -> tuple[dict[int, str], dict[int, int]]:
    """Add rows to the views now, even if a view fails on one, as a restore or a rebuild must.

    Return the reason for each view that failed, and for each other view, how many more of its
    groups have a sum that overflows. Such a sum is shown as NULL.
    """
    changes, failures = await _view_changes(session, scratch, base, [], rows)
    overflows = {}
    for table, some in changes.items():
        pending = _defer(session, sequences, session.schema.by_id[table], some)
        pending.may_overflow = True
        await session.transaction.write_deferred_to(table)
        overflows[table] = pending.overflows
    return {table: failure.message for table, failure in failures.items()}, overflows


async def _view_changes(
    session: StatementSession,
    scratch: ScratchDatabase,
    base: Relation,
    removed: list[Values],
    added: list[Values],
) -> tuple[dict[int, Changes], dict[int, QuorliteError]]:
    """Return each view's changes, or else the error that some row made it fail with."""
    changes: dict[int, Changes] = {}
    failures: dict[int, QuorliteError] = {}

    def measure() -> None:
        for view in session.schema.working_views(base):
            calculator = ChangeCalculator(scratch, view, session.cluster.limits.key_bytes)
            try:
                changes[view.table.id] = calculator.changes(base, removed, added)
            except (SqlError, TooLarge, Unsupported) as failure:
                if isinstance(failure.__cause__, (MemoryError, apsw.InterruptError)):
                    raise
                failures[view.table.id] = failure

    await scratch.run(measure)
    return changes, failures


def _defer(
    session: StatementSession, sequences: Sequences, view: Relation, changes: Changes
) -> "PendingViewChanges":
    txn = session.transaction
    earlier = txn.deferred.get(view.table.id)
    assert isinstance(earlier, PendingViewChanges | None)
    txn.uncounted.update(table.id for table in view.tables)
    txn.defer(
        view.table.id,
        pending := PendingViewChanges(session.cluster, sequences, view, changes, earlier),
    )
    return pending


@dataclass(eq=False)
class PendingViewChanges:
    """Holds the changes that a transaction has yet to write to one view.

    Each statement adds a new link to a chain, so that a statement which fails can be undone.
    """

    cluster: Cluster
    sequences: Sequences
    view: Relation
    changes: Changes
    earlier: "PendingViewChanges | None"
    # If sums may overflow, `overflows` counts how many more groups' sums do after the write.
    may_overflow: bool = False
    overflows: int = 0

    async def items(self) -> Iterable[Item]:
        """Return the rows of the groups that change, which must be locked first."""
        if self.earlier:
            self.changes, self.earlier = await self._combined(), None
        return self.changes

    async def further_items(self, txn: Transaction) -> Iterable[Item]:
        """Return the rows of spilled tallies that `write` will read."""
        layout = GroupLayout(self.view)
        items: list[Item] = []
        async for some in in_slices(self.changes.items()):
            for item, change in some:
                if stored := txn.seen(item).values:
                    items += ViewGroup(layout, item, stored).spilled_items(change)
        return items

    async def write(self, txn: Transaction) -> None:
        """Apply the changes to the locked groups, and add their rows to the transaction."""
        view, layout = self.view, GroupLayout(self.view)
        groups: list[ViewGroup] = []
        writes: Writes = {}
        async for some in in_slices(self.changes.items()):
            missing: list[MissingExtreme] = []
            for item, change in some:
                groups.append(ViewGroup(layout, item, txn.seen(item).values))
                self.overflows -= self.may_overflow and groups[-1].overflows
                missing += groups[-1].apply(change, lambda entry: txn.seen(entry).values, writes)
                self.overflows += self.may_overflow and groups[-1].overflows
            if missing:
                # With the groups locked, any snapshot from now on has their latest tallies.
                snapshot = await Snapshot.take(self.cluster)
                await asyncio.gather(
                    *[self._find_extreme(layout, txn, snapshot, end) for end in missing]
                )
        new = [group for group in groups if group.rowid is None and not group.is_gone]
        rowids = await self.sequences.view_rowids(view, len(new)) if new else ()
        for group, rowid in zip(new, rowids, strict=True):
            group.rowid = rowid
        async for some_groups in in_slices(groups):
            writes.update((group.item, group.row(self.may_overflow)) for group in some_groups)
        # The writes come last, when nothing can fail that would leave the transaction open.
        txn.tables.update((table.id, table) for table in view.tables)
        async for some_writes in in_slices(writes.items()):
            for item, values in some_writes:
                txn.write(item, values)

    async def _combined(self) -> Changes:
        notes, note = [], self.earlier
        while note:
            notes.append(note.changes)
            note = note.earlier
        combined: Changes = {}
        async for some in in_slices(p for n in (*notes, self.changes) for p in n.items()):
            for item, change in some:
                if item in combined:
                    combined[item].merge(change)
                else:
                    combined[item] = change.copy()
        return {item: change for item, change in combined.items() if not change.is_empty}

    async def _find_extreme(
        self, layout: GroupLayout, txn: Transaction, snapshot: Snapshot, missing: MissingExtreme
    ) -> None:
        """Find a tally's new least or greatest key, counting the transaction's own writes."""
        span, reverse = missing.span, missing.end == GREATEST
        own = {write.item: write.values for write in txn.writes_in(span)} | missing.writes
        live = [item for item, values in own.items() if values and span.contains(item.key)]
        groups = [self.cluster.placement.group_of[missing.shard]]
        async for page in snapshot.scan(span, reverse, len(own) + 1, groups):
            if stored := [change.item for change in page if change.item not in own]:
                live.append(stored[0])
                break
        if not live:
            raise layout.damaged()
        missing.found((max if reverse else min)(live))
