"""Gives a statement its view of its transaction: the schema, and rows by key.

Each node caches the schema and may be out of date. Every table and view therefore has a marker
row in each of its shards, which holds its revision. A statement reads one marker along with its
own rows, under the same kind of lock, and a change of schema locks them all.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import NamedTuple

import msgspec

from quorlite.coordinator.cluster import Cluster
from quorlite.coordinator.operations import PREFETCH_KEYS
from quorlite.coordinator.progress import ProgressMeter
from quorlite.coordinator.snapshot import Snapshot
from quorlite.coordinator.transaction import Transaction, lost_locks
from quorlite.protocol import limits
from quorlite.protocol.catalog import KV
from quorlite.protocol.errors import (
    LockNotAvailable,
    TooLarge,
)
from quorlite.protocol.items import Arrival, Item, Row, Span, Values, Write, size_of
from quorlite.protocol.messages import Claim
from quorlite.protocol.operations import Settings
from quorlite.protocol.slices import in_slices
from quorlite.query.analysis.compile import Rules
from quorlite.query.analysis.own_functions import redefined_by
from quorlite.query.execute.private_row import PrivateRow
from quorlite.query.execute.row_tracker import RowTracker
from quorlite.query.execute.schema_cache import SchemaCache
from quorlite.query.schema.databases import (
    UNMARKED,
    Databases,
    Place,
    Private,
    databases_of,
    private_item,
)
from quorlite.query.schema.model import Relation, Schema, View, marker
from quorlite.query.schema.staleness import Rebuilding
from quorlite.query.scratch.results import Work, WriteCounts
from quorlite.query.scratch.streaming import ResultStream
from quorlite.replication.placement import has_majority

DEFAULT_SETTINGS = Settings()
_DEFAULT_RULES = Rules(foreign_keys=False), Rules(foreign_keys=True)
_values_of = attrgetter("values")


def rules_of(settings: Settings | None, schema: Schema) -> Rules:
    if settings is None or settings is DEFAULT_SETTINGS:
        return _DEFAULT_RULES[schema.foreign_keys]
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
    # Before the first such move, the tables with these new ids were stored in this way.
    before_moving: Mapping[int, Relation] = field(default_factory=dict)
    # These tables are stale only by its own REINDEX, so it goes on using their old derived data.
    reindexed: frozenset[int] = frozenset()
    # Each of these counters has been renewed, and the table's highest id was then this.
    id_floors: Mapping[int, int] = field(default_factory=dict)


_FIRST_CONTEXT = TransactionContext()


class Scope(NamedTuple):
    """Says which schema a session has, if not that of the cluster's own database."""

    # These are the connection's databases. None stands for all that are shared.
    places: tuple[Place, ...] | None
    # It has the schema of the one with this alias, or if that is None the combined one.
    home: str | None
    # In the combined schema it writes these, and may have to change how their tables are stored.
    written: frozenset[str] = frozenset()


EVERY_DATABASE = Scope(None, None)


class StatementSession:
    """Reads and locks for one attempt at a statement, and checks the schema that it relies on."""

    # Only the session of a locking transaction has this.
    transaction: Transaction
    # Only a connection that has other databases has these.
    scope: Scope | None = None
    private = PrivateRow()

    def __init__(
        self,
        cluster: Cluster,
        schemas: SchemaCache,
        txn: Transaction | Snapshot,
        settings: Settings | None = None,
    ) -> None:
        self.settings = settings or DEFAULT_SETTINGS
        self.cluster = cluster
        self.schemas = schemas
        self.txn = txn
        # `shared` is the schema's row, and `schema` is what the statement runs on.
        self.schema = self.shared = (txn.context or _FIRST_CONTEXT).schema or schemas.latest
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
        if isinstance(txn, Snapshot):
            self._read_set = txn.read_set
        else:
            self.transaction, self._read_set = txn, None
            self._rounds_before, self._locks_before = txn.lock_rounds, txn.locks_held
        self._absent: list[Item] = []
        self._unverified: dict[int, tuple[int, Sequence[int]]] = {}

    @property
    def context(self) -> TransactionContext:
        return self.txn.context or _FIRST_CONTEXT

    @property
    def progress(self) -> ProgressMeter:
        return self.txn.progress

    @property
    def enforces_foreign_keys(self) -> bool:
        return self.rules.foreign_keys

    @property
    def rules(self) -> Rules:
        return rules_of(self.settings, self.shared)

    @property
    def last_write(self) -> tuple[int, int, int] | None:
        """Return last_insert_rowid(), changes() and total_changes(), if they are known."""
        return self.txn.connection.counters

    @property
    def work(self) -> Work:
        txn, rounds, locks = self.txn, self.rounds, 0
        if isinstance(txn, Transaction):
            rounds += txn.lock_rounds - self._rounds_before
            locks = txn.locks_held - self._locks_before
        return Work(self.bytes_moved, self.rows_read, rounds, locks)

    @property
    def records_reads(self) -> bool:
        return bool(self._read_set or self.tracker)

    def remember(self, context: TransactionContext) -> None:
        """Keep this context for the transaction's later statements."""
        self.txn.context = context

    def as_committed(self, relation: Relation) -> Relation | None:
        """Return a table as others have it, which is None if this transaction has created it."""
        relation = self.context.before_moving.get(relation.table.id, relation)
        return None if relation.table.id in self.context.created else relation

    def note_write(self, last_insert_id: int | None, changes: int, total_changes: int) -> None:
        """Record what a write has done. Only `total_changes` counts the work of its triggers."""
        self.counts = WriteCounts(last_insert_id, changes, total_changes)

    async def hold_schema(self, exclusive: bool = False) -> None:
        """Read the transaction's own schema, for a statement that is about the schema itself."""
        if self.scope and self.scope.places:
            changed = self._changeable()
            if exclusive and any(place.is_private for place in changed):
                await self.read_private(exclusive=True)
            if self.changes_only_private and (exclusive or self.scope.home):
                return
        txn, schemas, schema = self.txn, self.schemas, self.context.schema
        if isinstance(txn, Snapshot):
            await self.use_snapshot_schema()
            schema = self.shared
            # Only the first change of schema creates the row, and none deletes it.
            self.note_rows({schemas.item: Row(txn.version, () if schema.revision else None)})
        elif not txn.wrote(schemas.item):
            schema = await schemas.from_row(await txn.read(schemas.item, exclusive))
        assert schema
        self._keep(schema)
        self.verified = True

    async def use_snapshot_schema(self) -> None:
        """Use the snapshot's own schema. A deferred transaction still depends on markers alone."""
        txn, schemas = self.txn, self.schemas
        self._keep(self.context.schema or await schemas.from_row(await txn.read(schemas.item)))
        self.verified = self._read_set is None

    def _keep(self, shared: Schema) -> None:
        """Take this for the schema's row for the rest of the transaction."""
        self.remember(replace(self.context, schema=shared))
        # The statement's names have been looked up already.
        if self.scope and self.scope.places and shared.revision != self.shared.revision:
            raise StaleSchema
        self.shared = shared
        self.enter(self.scope)

    def enter(self, scope: Scope | None) -> None:
        """Go on with the schema of another scope."""
        self.scope = scope
        if scope is None:
            self.schema = self.shared
        else:
            databases = self.databases
            self.schema = databases.schemas[scope.home] if scope.home else databases.combined

    async def again(self, txn: Transaction, scope: Scope | None) -> "StatementSession":
        """Return a session for the end of the transaction, with any changes of schema since."""
        session = StatementSession(self.cluster, self.schemas, txn)
        session.shared = session.context.schema or self.shared
        if item := self.private.item:
            session.private = PrivateRow.of(item, await txn.read(item))
        session.enter(scope)
        return session

    @property
    def databases(self) -> Databases:
        assert self.scope
        return databases_of(self.shared, self.private.contents, self.scope.places)

    def _changeable(self) -> list[Place]:
        """Return the databases whose schemas a statement in this scope may change."""
        scope = self.scope
        aliases = () if scope is None else [scope.home] if scope.home else scope.written
        return [self.databases.places[alias] for alias in aliases]

    @property
    def changes_only_private(self) -> bool:
        places = self._changeable()
        return bool(places) and all(place.is_private for place in places)

    async def read_private(self, exclusive: bool = False) -> None:
        """Read the connection's private databases, or raise if they have been lost."""
        if lease := self.settings.lease:
            txn, item = self.txn, private_item(lease.encode())
            row = await (txn.read(item) if isinstance(txn, Snapshot) else txn.read(item, exclusive))
            self.note_rows({item: row})
            self.private = PrivateRow.of(item, row)
            await self.private.check_kept(self.cluster)

    def store(self, new: Schema) -> bool:
        """Write the rows that a new schema changes, and say whether the schema's own is one."""
        shared, private = new, self.private.contents
        if scope := self.scope:
            changes = {scope.home: new} if scope.home else dict(self.databases.apart(new))
            shared, private = self.databases.stored(changes)
        if is_shared := shared is not self.shared:
            self.transaction.write(self.schemas.item, (shared.revision, shared.encode()))
            self.shared = shared
            self.remember(replace(self.context, schema=shared))
        if private is not self.private.contents:
            self.store_private(private)
        self.enter(scope)
        return is_shared

    def store_private(self, private: Private) -> None:
        """Write the connection's private databases, whose row must be locked exclusively."""
        self.private = self.private.written(self.transaction, private)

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
        scope, used = self.scope, self.shared
        self.enter(None)
        if isinstance(self.txn, Snapshot):
            await self.use_snapshot_schema()
            if hold and self.schema.revision == used.revision:
                await self.hold_schema()
        elif hold or self.context.schema:
            await self.hold_schema()
        else:
            self.schema = self.shared = await self.schemas.current()
        self.enter(scope)
        return self.shared.revision != used.revision

    def require_fresh(self, relation: Relation) -> None:
        """Refuse a table or materialized view while the table's derived data is stale."""
        if not self.schema.stale:
            return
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
        txn = self.txn
        if (txn.context or _FIRST_CONTEXT).schema is None or self._read_set:
            held = txn.markers if isinstance(txn, Transaction) else {}
            for relation in relations:
                table = relation.table
                # The transaction may have locked one of its markers already.
                if item := held.get(table.id.to_bytes(8)):
                    stored = self.transaction.seen(item).values
                    if stored and stored[0] == table.revision:
                        continue
                if table.id != KV.id:
                    self._unverified[table.id] = (table.revision, relation.shards)
            for view in views:
                if view.id != UNMARKED:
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
        markers = self._marker_near(table, items) if self._unverified else {}
        rows = await self._read(items, exclusive, markers)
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
            rows = await self._read_locked(self.txn, markers, items, exclusive, wait, in_range)
        if markers:
            for (item, revision), row in zip(markers.items(), rows, strict=False):
                if row.values is None or row.values[0] != revision:
                    raise StaleSchema
                del self._unverified[int.from_bytes(item.key)]
        self.verified = not self._unverified
        if self.tracker or self._read_set:
            self.note_rows(dict(zip((*markers, *items), rows, strict=True)))
        return list(map(_values_of, rows[len(markers) :]))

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
        markers: Iterable[Item],
        items: Sequence[Item],
        exclusive: bool,
        wait: bool,
        in_range: bool,
    ) -> list[Row]:
        # Nobody else can see a table that this transaction has created.
        created, written = (txn.context or _FIRST_CONTEXT).created, txn.written()
        first: list[Claim] = []
        claims: list[Claim] = []
        for item in sorted(markers):
            first.append(Claim(item, False, True))
        for item in sorted(set(items)):
            if item.table not in created and item not in written:
                claims.append(Claim(item, exclusive, True, self.arrivals.get(item)))
        if first or not all(map(txn.has, claims)):
            await self._lock(txn, first, claims, wait, in_range)
        for claim in claims:
            if txn.seen(claim.item).values is None:
                self._absent.append(claim.item)
        return list(map(txn.seen, (*markers, *items)))

    async def _lock(
        self, txn: Transaction, markers: list[Claim], rows: list[Claim], wait: bool, in_range: bool
    ) -> None:
        claims = markers + rows
        unread = [claim.item for claim in claims if not txn.has_read(claim.item)]
        try:
            await txn.lock(claims, wait, in_range)
        except LockNotAvailable:
            # A change of schema is waited for in any case.
            if all(map(txn.has, markers)):
                raise
            await txn.lock(markers)
            await txn.lock(rows, wait, in_range)
        self.count_traffic(unread, list(map(txn.seen, unread)))

    def count_traffic(self, items: Sequence[Item], rows: Sequence[Row]) -> None:
        """Count the bytes of a read by key, in which every replica gets the item and answers."""
        group_of, peers = self.cluster.placement.group_of, self.cluster.peers
        others = peers.up - {peers.name}
        for item, row in zip(items, rows, strict=True):
            if asked := len(others.intersection(group_of[item.shard])):
                self.bytes_moved += asked * len(msgspec.msgpack.encode((item, row)))
