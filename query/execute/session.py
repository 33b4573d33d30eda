"""Gives a statement its view of its transaction: the schema, and rows by key.

Each node caches the schema and may be out of date. Every table and view therefore has a marker
row in each of its shards, which holds its revision. A statement reads one marker along with its
own rows, under the same kind of lock, and a change of schema locks them all.
"""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import msgspec

from quorlite.coordinator.cluster import Cluster
from quorlite.coordinator.operations import PREFETCH_KEYS
from quorlite.coordinator.snapshot import Snapshot
from quorlite.coordinator.transaction import Transaction, lost_locks
from quorlite.protocol import limits
from quorlite.protocol.catalog import KV
from quorlite.protocol.errors import LockNotAvailable, TooLarge
from quorlite.protocol.items import Arrival, Item, Row, Span, Values, Write, size_of
from quorlite.protocol.messages import Claim
from quorlite.protocol.operations import Settings
from quorlite.protocol.slices import in_slices
from quorlite.query.analysis.compile import Rules
from quorlite.query.analysis.own_functions import redefined_by
from quorlite.query.execute.row_tracker import RowTracker
from quorlite.query.execute.schema_cache import SchemaCache
from quorlite.query.schema.model import Relation, Schema, View, marker
from quorlite.query.schema.staleness import Rebuilding
from quorlite.query.scratch.results import Work, WriteCounts
from quorlite.query.scratch.streaming import ResultStream
from quorlite.replication.placement import has_majority

_DEFAULT_SETTINGS = Settings()


def rules_of(settings: Settings | None, schema: Schema) -> Rules:
    settings = settings or _DEFAULT_SETTINGS
    chosen = settings.foreign_keys
    foreign_keys = schema.foreign_keys if chosen is None else chosen
    return Rules(foreign_keys, settings.recursive_triggers, redefined_by(settings))


class StaleSchema(Exception):
    """The statement was planned on a schema that is not its transaction's."""


@dataclass(frozen=True)
class TransactionContext:
    """Holds what a transaction carries from one statement to the next."""

    # This is set once the schema has been locked, or read from the transaction's snapshot.
    schema: Schema | None = None
    # It has created these tables, and altered those, of which replicas have so many slots.
    created: frozenset[int] = frozenset()
    altered: dict[int, int] = field(default_factory=dict)
    # It has moved the tables that had these ids, which gave them those.
    moved: dict[int, int] = field(default_factory=dict)
    # These tables are stale only by its own REINDEX, so it goes on using their old derived data.
    reindexed: frozenset[int] = frozenset()
    # Each of these counters has been renewed, and the table's highest id was then this.
    id_floors: Mapping[int, int] = field(default_factory=dict)


_FIRST_CONTEXT = TransactionContext()


class StatementSession:
    """Reads and locks for one attempt at a statement, and checks the schema that it relies on."""

    def __init__(
        self,
        cluster: Cluster,
        schemas: SchemaCache,
        txn: Transaction | Snapshot,
        settings: Settings | None = None,
    ) -> None:
        self.settings = settings or _DEFAULT_SETTINGS
        self.cluster = cluster
        self.schemas = schemas
        self.txn = txn
        self.schema = self.context.schema or schemas.latest
        # This is true once the parts of the schema that the statement uses are known to be current.
        self.verified = False
        # This is set if the answer is to name the rows that the statement shows or overwrites.
        self.tracker: RowTracker | None = None
        # This is set if the statement's rows may be streamed.
        self.stream: ResultStream | None = None
        # This is set once the statement has buffered its writes.
        self.counts: WriteCounts | None = None
        self.bytes_moved = self.rows_read = self.rounds = 0
        # A write that is about to lock these items claims these arrivals with them.
        self.arrivals: Mapping[Item, Arrival | None] = {}
        self._locking_before = self._locking()
        self._read_set = txn.read_set if isinstance(txn, Snapshot) else None
        self._absent: list[Item] = []
        self._unverified: dict[int, tuple[int, Sequence[int]]] = {}

    @property
    def context(self) -> TransactionContext:
        return self.txn.context or _FIRST_CONTEXT

    @property
    def transaction(self) -> Transaction:
        assert isinstance(self.txn, Transaction)
        return self.txn

    @property
    def enforces_foreign_keys(self) -> bool:
        return self.rules.foreign_keys

    @property
    def rules(self) -> Rules:
        return rules_of(self.settings, self.schema)

    @property
    def last_write(self) -> tuple[int, int, int] | None:
        """Return last_insert_rowid(), changes() and total_changes(), if they are known."""
        known = self.txn.connection.counters
        return (known.last_insert_rowid, known.changes, known.total_changes) if known else None

    @property
    def work(self) -> Work:
        rounds, locks = map(operator.sub, self._locking(), self._locking_before)
        return Work(self.bytes_moved, self.rows_read, self.rounds + rounds, locks)

    @property
    def records_reads(self) -> bool:
        return bool(self._read_set or self.tracker)

    def _locking(self) -> tuple[int, int]:
        txn = self.txn
        return (txn.lock_rounds, txn.locks_held) if isinstance(txn, Transaction) else (0, 0)

    def remember(self, context: TransactionContext) -> None:
        """Keep this context for the transaction's later statements."""
        self.txn.context = context

    def note_write(self, last_insert_id: int | None, changes: int, total_changes: int) -> None:
        """Record what a write has done. Only `total_changes` counts the work of its triggers."""
        self.counts = WriteCounts(last_insert_id, changes, total_changes)

    async def hold_schema(self, exclusive: bool = False) -> None:
        """Read the transaction's own schema, for a statement that is about the schema itself."""
        txn, schemas, schema = self.txn, self.schemas, self.context.schema
        if isinstance(txn, Snapshot):
            await self.use_snapshot_schema()
            schema = self.schema
            # Only the first change of schema creates the row, and none deletes it.
            self.note_rows({schemas.item: Row(txn.version, () if schema.revision else None)})
        elif not txn.wrote(schemas.item):
            schema = await schemas.from_row(await txn.read(schemas.item, exclusive))
        assert schema
        self.schema, self.verified = schema, True
        self.remember(replace(self.context, schema=schema))

    async def use_snapshot_schema(self) -> None:
        """Use the snapshot's own schema. A deferred transaction still depends on markers alone."""
        txn, schemas = self.txn, self.schemas
        self.schema = self.context.schema or await schemas.from_row(await txn.read(schemas.item))
        self.verified = self._read_set is None
        self.remember(replace(self.context, schema=self.schema))

    def note_rows(self, rows: Mapping[Item, Row]) -> None:
        """Record rows and absent keys that the statement has read, for whoever needs to know."""
        if self.tracker:
            self.tracker.note_rows(self.schema, rows)
        if self._read_set:
            shards = self.schema.shards_by_table
            for item, row in rows.items():
                self._read_set.add_row(item, row, shards.get(item.table, ()))

    def note_spans(self, spans: Iterable[Span], shards: Sequence[int]) -> None:
        """Record ranges that the statement has read in these shards."""
        if self.tracker:
            self.tracker.knows_versions = False
        if self._read_set:
            for span in spans:
                self._read_set.add_span(span, shards, self.schema.shards_by_table[span.table])

    async def refresh(self, hold: bool = False) -> bool:
        """Look for a schema other than the one that was used, and say whether there is one."""
        used = self.schema
        if isinstance(self.txn, Snapshot):
            await self.use_snapshot_schema()
            if hold and self.schema.revision == used.revision:
                await self.hold_schema()
        elif hold or self.context.schema:
            await self.hold_schema()
        else:
            self.schema = await self.schemas.current()
        return self.schema.revision != used.revision

    def require_fresh(self, relation: Relation) -> None:
        """Refuse a table or materialized view while the table's derived data is stale."""
        base = self.schema.base_of(relation)
        if base.table.id in self.schema.stale and base.table.id not in self.context.reindexed:
            raise Rebuilding(base, self.schema)

    def can_wait_for(self, base: Relation) -> bool:
        """Whether the transaction holds no lock that a table's rebuild has yet to take."""
        txn = self.txn
        if isinstance(txn, Snapshot) or txn.convoy or self.context.schema:
            return False
        views = self.schema.views_by_base.get(base.table.id, ())
        held = (relation.table.id.to_bytes(8) in txn.markers for relation in (base, *views))
        return base.is_being_built or not any(held)

    def rely_on(self, relations: Sequence[Relation], views: Sequence[View]) -> None:
        """Note the tables and views whose markers must be checked before the statement ends."""
        if self.context.schema is None or self._read_set:
            for relation in relations:
                if relation.table.id != KV.id:
                    self._unverified[relation.table.id] = (relation.table.revision, relation.shards)
            for view in views:
                self._unverified[view.id] = (view.revision, [self.schemas.shard])
        self.verified = not self._unverified

    async def verify(self, near: dict[int, int] | None = None) -> None:
        """Check the markers that no read has, in the shards that `near` names for each table."""
        if self._unverified:
            await self._read([], False, self._markers(near or {}, list(self._unverified)))

    async def read(
        self, relation: Relation, items: Sequence[Item], exclusive: bool
    ) -> list[Values | None]:
        """Read rows of a table or of its hidden tables by key, and check its marker with them."""
        table = relation.table.id
        if relation.derivation:
            await self.flush_view_changes(table)
        # Rows of a table that has since moved would count against the limit all the same.
        if len(items) > self.cluster.limits.transaction_rows // 10:
            await self.verify({table: items[0].shard})
        if len(items) > limits.SLICE_ROWS and isinstance(self.txn, Transaction):
            found: dict[Item, Values | None] = {}
            async for some in in_slices(sorted(items)):
                found.update(zip(some, await self.read(relation, some, exclusive), strict=True))
            return [found[item] for item in items]
        rows = await self._read(items, exclusive, self._marker_near(table, items))
        self.rows_read += len(rows) - rows.count(None)
        return rows

    async def lock_rows(
        self, relation: Relation, items: Sequence[Item], exclusive: bool, wait: bool
    ) -> None:
        """Lock and read the rows that a search has met, and check the table's marker with them."""
        markers = self._marker_near(relation.table.id, items)
        in_range = not self.transaction.should_lock_tables
        await self._read(items, exclusive, markers, wait, in_range)

    def _marker_near(self, table: int, items: Sequence[Item]) -> dict[Item, int]:
        if not (items and table in self._unverified):
            return {}
        return self._markers({table: items[0].shard}, [table])

    async def lock_span(
        self, span: Span, shards: Sequence[int], exclusive: bool, wait: bool = True
    ) -> None:
        """Lock a span of keys in these shards. A snapshot needs no lock."""
        await self.flush_view_changes(span.table)
        self.note_spans([span], shards)
        if isinstance(self.txn, Transaction) and span.table not in self.context.created:
            await self.txn.protect(span, exclusive, self.cluster.placement.groups_of(shards), wait)

    async def version(self) -> int:
        """Return a snapshot version that has the latest rows of whatever is locked."""
        if isinstance(self.txn, Snapshot):
            return self.txn.version
        version = await self.cluster.council.snapshot()
        self.rounds += 1
        # Prepare lets a key be absent, present and absent again. A snapshot must not see that.
        rows = await self._read_snapshot(Snapshot(self.cluster, version), self._absent)
        if any(row.values for row in rows):
            raise lost_locks()
        return version

    def own_writes(self, relation: Relation) -> list[Write]:
        if isinstance(self.txn, Snapshot) or not self.txn.has_writes:
            return []
        return self.txn.writes_in(Span(relation.table.id))

    async def flush_view_changes(self, table: int) -> None:
        """Write a materialized view's pending changes, so that a read of it sees them."""
        if isinstance(self.txn, Transaction):
            await self.txn.write_deferred_to(table)

    def _markers(self, near: dict[int, int], objects: list[int]) -> dict[Item, int]:
        """Choose one marker of each table or view, and map it to the revision that is expected."""
        markers = {}
        group_of, up = self.cluster.placement.group_of, self.cluster.peers.up
        for object_id in objects:
            revision, shards = self._unverified[object_id]
            known = isinstance(self.txn, Transaction) and self.txn.markers.get(
                object_id.to_bytes(8)
            )
            if known:
                markers[known] = revision
                continue
            reachable = (shard for shard in shards if has_majority(group_of[shard], up))
            shard = near[object_id] if object_id in near else next(reachable, shards[0])
            markers[marker(object_id, shard)] = revision
        return markers

    async def _read(
        self,
        items: Sequence[Item],
        exclusive: bool,
        markers: dict[Item, int],
        wait: bool = True,
        in_range: bool = False,
    ) -> list[Values | None]:
        if isinstance(self.txn, Snapshot):
            rows = await self._read_snapshot(self.txn, [*markers, *items])
        else:
            rows = await self._read_locked(
                self.txn, list(markers), items, exclusive, wait, in_range
            )
        for (item, revision), row in zip(markers.items(), rows, strict=False):
            if row.values is None or row.values[0] != revision:
                raise StaleSchema
            del self._unverified[int.from_bytes(item.key)]
        self.verified = not self._unverified
        self.note_rows(dict(zip((*markers, *items), rows, strict=True)))
        return [row.values for row in rows[len(markers) :]]

    async def _read_snapshot(self, snapshot: Snapshot, items: list[Item]) -> list[Row]:
        rows: list[Row] = []
        size, most = 0, self.cluster.limits.transaction_bytes
        for start in range(0, len(items), PREFETCH_KEYS):
            batch = items[start : start + PREFETCH_KEYS]
            rows += await snapshot.read_many(batch)
            self.rounds += 1
            size += sum(size_of(row.values) for row in rows[start:])
            if size > most:
                raise TooLarge(
                    f"A statement may read {most:,} bytes by key (transaction_bytes).",
                    "transaction_bytes",
                )
        self.count_traffic(items, rows)
        return rows

    async def _read_locked(
        self,
        txn: Transaction,
        markers: list[Item],
        items: Sequence[Item],
        exclusive: bool,
        wait: bool,
        in_range: bool,
    ) -> list[Row]:
        # Nobody else can see a table that this transaction has created.
        created = self.context.created
        shared = sorted({i for i in items if i.table not in created and not txn.wrote(i)})
        unread = [item for item in (*markers, *shared) if not txn.has_read(item)]
        first = [Claim(item, False, True) for item in sorted(markers)]
        claims = [Claim(item, exclusive, True, self.arrivals.get(item)) for item in shared]
        try:
            await txn.lock(first + claims, wait, in_range)
        except LockNotAvailable:
            # A change of schema is waited for in any case.
            if all(map(txn.has, first)):
                raise
            await txn.lock(first)
            await txn.lock(claims, wait, in_range)
        self._absent += [item for item in shared if txn.seen(item).values is None]
        self.count_traffic(unread, [txn.seen(item) for item in unread])
        return [txn.seen(item) for item in (*markers, *items)]

    def count_traffic(self, items: Sequence[Item], rows: Sequence[Row]) -> None:
        """Count the bytes of a read by key, in which every replica gets the item and answers."""
        group_of, peers = self.cluster.placement.group_of, self.cluster.peers
        others = peers.up - {peers.name}
        for item, row in zip(items, rows, strict=True):
            if asked := len(others.intersection(group_of[item.shard])):
                self.bytes_moved += asked * len(msgspec.msgpack.encode((item, row)))
