"""Fills stored tables that no schema names yet, for a transaction to adopt when they are whole.

Staged tables are listed in a record, and are filled by small commits of their own. Their owner
holds a lock beside the record, and adopts them by deleting it. The sweeper drops those whose lock
is free, and deletes the record too. Both must find it there, so only one of them can commit.
"""

import asyncio
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from quorlite.coordinator.cluster import Cluster
from quorlite.coordinator.commit import CommitFailure
from quorlite.coordinator.progress import Phase
from quorlite.coordinator.proposal import build_proposal
from quorlite.coordinator.transaction import Transaction, lost_locks
from quorlite.nodes.index_reads import Unindexed
from quorlite.protocol import limits
from quorlite.protocol.catalog import COUNCIL_SHARD, SCHEMA, Table
from quorlite.protocol.errors import OutcomeUnknown, Unavailable
from quorlite.protocol.items import Item, Record, Span, Write, size_of
from quorlite.protocol.messages import Claim, RangeRead, ReadItems, ReadRanges, Seen
from quorlite.query.execute.schema_cache import SchemaCache
from quorlite.query.execute.session import StatementSession
from quorlite.query.schema.model import Relation, marker
from quorlite.query.scratch.worker import Worker
from quorlite.query.write.schema_writes import Markers
from quorlite.replication.peers import Failover
from quorlite.replication.placement import nodes_of

_STAGED = b"staged "
STAGED_ROWS = Span(SCHEMA.id, _STAGED, _STAGED + b"\xff")
# A commit has so many slices' worth of rows. Being new, they still fit one message.
SLICES_A_COMMIT = 4


class _Listing(Record, frozen=True):
    tables: list[int]
    shards: Sequence[int]


def _owners_lock(record: Item) -> Item:
    return Item(SCHEMA.id, record.key + b" owner", COUNCIL_SHARD)


class StagedTables:
    """Holds some tables that one transaction has staged, and will adopt together or not at all."""

    def __init__(
        self, session: StatementSession, tables: Sequence[Table], shards: Sequence[int]
    ) -> None:
        self._cluster = session.cluster
        self._txn = session.transaction
        # Replicas will take any revision that a schema names for a later one.
        self._tables = {table.id: replace(table, revision=0, staged=True) for table in tables}
        self._shards = shards
        self._groups = session.cluster.placement.groups_of(shards)
        self._record = Item(SCHEMA.id, _STAGED + tables[0].id.to_bytes(8), COUNCIL_SHARD)
        # Each commit checks this row. What came after a sweep would never be dropped.
        self._unswept: list[Seen] = []

    @classmethod
    async def create(
        cls, session: StatementSession, tables: Sequence[Table], shards: Sequence[int]
    ) -> "StagedTables":
        """Give the replicas new, empty tables, which last as long as the session's transaction."""
        await session.schemas.admit_shards(shards)
        staged, txn = cls(session, tables, shards), session.transaction
        txn.outrank()
        # Unlike a key, a range is locked at every replica, and so outlasts the loss of one.
        key = _owners_lock(staged._record).key
        council = session.cluster.placement.groups_of([COUNCIL_SHARD])
        await txn.protect(Span(SCHEMA.id, key, key + b"\0"), True, council)
        listing = msgspec.msgpack.encode(_Listing([table.id for table in tables], shards))
        markers = [w for t in staged._tables.values() for w in Markers(0, shards, t).writes(t.id)]
        version = await staged._commit([Write(staged._record, (0, listing)), *markers])
        staged._unswept = [Seen(markers[0].item, version, True)]
        return staged

    async def write(self, writes: Iterable[Write]) -> None:
        """Commit writes to the tables, a batch at a time."""
        remaining = iter(writes)
        while batch := _next_batch(remaining):
            await self._commit(batch)

    async def overwrite(self, writes: list[Write]) -> None:
        """Commit a few writes, to rows that may be there."""
        await self._commit(writes)

    async def fill(
        self, worker: Worker, writes: Iterator[Write], phase: Phase | None = None
    ) -> None:
        """Commit writes that are worked out on a worker's thread."""
        while batch := await worker.run(_next_batch, writes):
            await self._commit(batch)
            if phase:
                phase.advance(len(batch))

    async def build_indexes(self, relation: Relation, seconds: float) -> None:
        """Give a filled table the indexes that it was staged without, and wait a while for them.

        A sort costs replicas far less than a page for each row. Until it ends, queries would scan.
        """
        table, peers = replace(relation.table, revision=1, staged=True), self._cluster.peers
        # A second attempt would find that the first has changed the marker.
        self._unswept = [Seen(self._record, self._unswept[0].version, True)]
        await self._commit(Markers(table.revision, self._shards, table).writes(table.id))
        now, slots = self._cluster.supervisor.loop.time, sorted(relation.indexed_slots)
        give_up = now() + seconds
        for index in relation.searchable:
            first_row = RangeRead(Span(table.id, ordering=index.ordering), False, 1)
            while now() < give_up:
                with suppress(Unindexed, Unavailable):
                    await peers.quorum(
                        ReadRanges([first_row], None, slots, peers.name, []), self._groups
                    )
                    break
                self._txn.progress.note_moved(limits.SLICE_BYTES)
                await asyncio.sleep(limits.HEARTBEAT_SECONDS)

    async def adopt(self) -> None:
        """Keep the tables if the transaction commits. It must also write a schema that has them."""
        if (await self._txn.read(self._record, exclusive=True)).values is None:
            raise lost_locks()
        self._txn.write(self._record, None)

    async def _commit(self, writes: list[Write]) -> int:
        """Commit without locks, as often as it takes. Writing the same rows twice does no harm."""
        cluster = self._cluster
        failover = Failover(cluster.peers, [*self._groups, cluster.council.members])
        while True:
            await failover.reach()
            if version := await self._try_commit(writes):
                return version
            for seen in self._unswept:
                if (await cluster.reads.item(seen.item)).values is None:
                    raise lost_locks()
            writes = [Write(write.item, write.values) for write in writes]
            await failover.pause()

    async def _try_commit(self, writes: list[Write]) -> int | None:
        """Make one attempt, and return its version if it is known to have committed."""
        cluster = self._cluster
        proposal = build_proposal(
            cluster.placement, next(cluster.txn_ids), self._unswept, writes, None, self._tables
        )
        try:
            version = await cluster.committer.commit(proposal)
        except OutcomeUnknown:
            return None
        if isinstance(version, CommitFailure):
            return None
        await self._wait_for_every_replica()
        return version

    async def _wait_for_every_replica(self) -> None:
        """Let no backlog grow at a slow replica, where other requests would wait behind it."""
        peers, nothing = self._cluster.peers, ReadItems([], None, wait=False)
        await asyncio.gather(*[peers.ask(node, nothing) for node in nodes_of(self._groups)])


def _next_batch(writes: Iterator[Write]) -> list[Write]:
    """Take the writes of one commit, and suppose them new, as they are unless prepare refuses."""
    batch, size, most = [], 0, SLICES_A_COMMIT * limits.SLICE_ROWS
    for write in writes:
        batch.append(Write(write.item, write.values, is_new=True))
        size += len(write.item.key) + size_of(write.values)
        if len(batch) == most or size >= limits.SLICE_BYTES:
            break
    return batch


async def drop_if_unowned(cluster: Cluster, schemas: SchemaCache, record: Item) -> None:
    """Drop the tables of a record, or raise `LockNotAvailable` if their owner is still at work."""
    txn = Transaction(cluster, cluster.wall_micros())
    try:
        await txn.lock([Claim(_owners_lock(record), True, False)], wait=False)
        if (row := await txn.read(record, exclusive=True)).values is None:
            return
        listing = msgspec.msgpack.decode(row.values[1], type=_Listing)
        await schemas.admit_shards(listing.shards)
        if cluster.peers.missing(cluster.placement.groups_of(listing.shards)):
            return
        for table in listing.tables:
            for shard in listing.shards:
                txn.write(marker(table, shard), None)
        txn.write(record, None)
        await txn.commit()
    finally:
        txn.release()
