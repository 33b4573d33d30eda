"""Lets a transaction read a snapshot, and take no lock until it first writes.

It then locks all that it has read, and checks under those locks that none of it has changed since
the snapshot. If none has, its reads are what a locking transaction would have read at that moment,
and it goes on as one. Prepare vouches for these locks as it does for any others.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from quorlite.coordinator.cluster import Cluster
from quorlite.coordinator.operations import Program
from quorlite.coordinator.read_set import ReadSet, TableReads
from quorlite.coordinator.snapshot import Snapshot
from quorlite.coordinator.transaction import Transaction
from quorlite.nodes.index_reads import Unindexed
from quorlite.protocol import limits
from quorlite.protocol.catalog import KV, MARKERS, SCHEMA
from quorlite.protocol.errors import Conflict
from quorlite.protocol.items import Item, Span
from quorlite.protocol.messages import Claim
from quorlite.replication.history import changes_between


def outlived_history() -> Conflict:
    return Conflict(
        "The transaction's snapshot is older than the history that the cluster keeps "
        "(history_seconds). It is rolled back; run all of it again."
    )


class Deferral:
    """Holds a deferred transaction's snapshot, and the locking transaction that it may become."""

    def __init__(self, cluster: Cluster, transaction: Transaction) -> None:
        self.transaction = transaction
        self._cluster = cluster
        self._reads = ReadSet(cluster.limits)
        self._snapshot: Snapshot | None = None
        self._wait = True

    async def snapshot(self, program: Program) -> Snapshot:
        """Return the snapshot, which is taken at the first read, as in SQLite."""
        if self._snapshot is None:
            self._snapshot = await Snapshot.take(self._cluster, first=program.first_reads())
            self._snapshot.read_set = self._reads
            self._snapshot.continue_from(self.transaction)
        return self._snapshot

    @property
    def has_read(self) -> bool:
        return self._snapshot is not None

    async def lock_reads(self, program: Program) -> None:
        """Lock all that was read, ahead of this program, or raise `Conflict` if any has changed.

        If a range of keys was read and the log no longer reaches back that far, raise
        `SnapshotTooOld`. After `LockNotAvailable` the snapshot is still good, and this can be
        called again.
        """
        if self._snapshot is None:
            return
        reads, since = self._reads, self._snapshot.version
        self.transaction.continue_from(self._snapshot)
        program.bound_waits_of(self.transaction)
        # Two transactions that shared the lock of a row which both then write would deadlock.
        exclusive = {claim.item for claim in program.expected_claims() if claim.exclusive}
        # As in a statement, the definitions come first, and are waited for in any case.
        self._wait = True
        await self._lock_rows(reads.definitions, exclusive, since)
        self._wait = not program.nowait
        tables = sorted(reads.tables)
        rows = {item: live for table in tables for item, live in reads.tables[table].rows.items()}
        await self._lock_rows(rows, exclusive, since)
        for table in tables:
            try:
                await self._lock_index_spans(reads.tables[table], since)
            except Unindexed:
                # The replicas cannot list the range, as when its index has been dropped.
                reads.widen(table)
        of_keys = (
            {
                span: shards
                for span, shards in reads.tables[table].spans.items()
                if not span.ordering
            }
            for table in tables
        )
        await self._lock_key_spans(list(filter(None, of_keys)), since)
        # The context holds the snapshot's schema, which stays true only if its row is now locked.
        if reads.has_schema:
            self.transaction.context = self._snapshot.context

    async def _lock_rows(self, rows: Mapping[Item, bool], exclusive: set[Item], since: int) -> None:
        """Lock items, and check that each still has the row that it had, or still has none."""
        txn, items = self.transaction, sorted(rows)
        for start in range(0, len(items), limits.SLICE_ROWS):
            some = items[start : start + limits.SLICE_ROWS]
            await txn.lock((Claim(item, item in exclusive, True) for item in some), self._wait)
            for item in some:
                row = txn.seen(item)
                # A delete whose tombstone has been collected leaves no version to go by.
                if row.version > since or (row.values is not None) != rows[item]:
                    raise _changed(item)

    async def _lock_index_spans(self, table: TableReads, since: int) -> None:
        """Lock ranges of indexes, and check that no row has entered them since the snapshot.

        The rows that were in them have been checked by key, so none has changed or left.
        """
        txn, by_shards = self.transaction, defaultdict(list)
        for span, shards in table.spans.items():
            if span.ordering:
                by_shards[tuple(sorted(shards))].append(span)
        for held_in, spans in by_shards.items():
            groups = self._cluster.placement.groups_of(held_in)
            listed = sorted(set(await txn.lock_ranges(spans, False, groups, self._wait)))
            for start in range(0, len(listed), limits.SLICE_ROWS):
                some = listed[start : start + limits.SLICE_ROWS]
                await txn.lock((Claim(i, False, True) for i in some), self._wait, in_range=True)
                # A replica that is behind may list a row which had left before the snapshot.
                for item in some:
                    if txn.seen(item).version > since:
                        raise _changed(item)

    async def _lock_key_spans(self, tables: Sequence[Mapping[Span, set[int]]], since: int) -> None:
        """Lock ranges of keys, and check that the log lists no write to them since the snapshot."""
        if not tables:
            return
        cluster = self._cluster
        for table in tables:
            for span in sorted(table, key=lambda span: span.low):
                groups = cluster.placement.groups_of(sorted(table[span]))
                await self.transaction.protect(span, False, groups, self._wait)
        # This comes after the locks, so every write that got in before them is at or below it.
        through = await cluster.council.snapshot()
        for table in tables:
            await self._check_log(table, since, through)

    async def _check_log(self, spans: Mapping[Span, set[int]], since: int, through: int) -> None:
        """Raise `Conflict` if these spans of one table had a write between two versions."""
        cluster = self._cluster
        ends = [span.high for span in spans if span.high is not None]
        hull = Span(
            next(iter(spans)).table,
            min(span.low for span in spans),
            max(ends) if len(ends) == len(spans) else None,
        )
        groups = cluster.placement.groups_of(sorted(set[int]().union(*spans.values())))
        async for changes, _ in changes_between(cluster.peers, hull, groups, since, through):
            for change in changes:
                if any(span.contains(change.item.key) for span in spans):
                    raise _changed(change.item)


def _changed(item: Item) -> Conflict:
    what = "a row"
    if item.table == KV.id:
        what = f"the key {item.key.decode()[:100]!r}"
    elif item.table in (SCHEMA.id, MARKERS.id):
        what = "a table's definition"
    return Conflict(
        f"Another transaction has changed {what} since this one read it. "
        "This one is rolled back; run all of it again."
    )
