"""Keeps the newest committed schema that a node has seen. It may be out of date."""

from collections.abc import Awaitable, Callable, Iterable

from quorlite.coordinator.cluster import Cluster
from quorlite.coordinator.snapshot import Snapshot
from quorlite.protocol.catalog import COUNCIL_SHARD, KV, SCHEMA
from quorlite.protocol.errors import SnapshotTooOld
from quorlite.protocol.items import Item, Row
from quorlite.protocol.messages import ReadItems
from quorlite.query.schema.databases import PRIVATE_ROWS, everything_in, private_in
from quorlite.query.schema.model import Relation, Schema
from quorlite.query.scratch.disabling import usable_schema
from quorlite.replication.placement import holders_of


class SchemaCache:
    """Keeps the newest committed schema that this node has seen. A node has one such cache."""

    def __init__(self, cluster: Cluster, synced: Callable[[], Awaitable[None]]) -> None:
        self._placement = placement = cluster.placement
        self._cluster = cluster
        self._peers = cluster.peers
        self._synced = synced
        catalog = placement.catalog
        self._initial = Schema.initial(len(catalog.shards), catalog.starts_with_foreign_keys)
        self.latest = self._initial
        self.latest_since = 0
        self._durable: set[int] = set()
        self.shard = COUNCIL_SHARD
        self.item = Item(SCHEMA.id, b"", self.shard)

    async def from_row(self, row: Row) -> Schema:
        """Return the schema that a committed schema row holds, and cache it if it is newest."""
        if row.values is None:
            return self._initial
        if row.values[0] == self.latest.revision:
            return self.latest
        schema = usable_schema(row.values[1])
        await self.admit(schema)
        if schema.revision > self.latest.revision:
            self.latest, self.latest_since = schema, row.version
            self._cluster.indexed_kv_slots.clear()
            self._cluster.indexed_kv_slots.update(schema.by_id[KV.id].indexed_slots)
        return schema

    async def current(self) -> Schema:
        """Bring `latest` up to date, from a majority and without a lock."""
        await self.from_row(await self._cluster.reads.item(self.item))
        return self.latest

    async def as_of(self, version: int | None) -> Schema:
        """Return the schema in the snapshot at a version, or in a new snapshot."""
        snapshot = await Snapshot.take(self._cluster, version)
        return await self.from_row(await snapshot.read(self.item))

    async def counters_in_use(self) -> set[int]:
        """Return the counters of automatic ids that any table has, private ones too."""
        counters = set((await self.current()).counters)
        snapshot, groups = (
            await Snapshot.take(self._cluster),
            self._placement.groups_of([self.shard]),
        )
        async for page in snapshot.scan(PRIVATE_ROWS, False, None, groups):
            stored = (private_in(change.row.values[1]) for change in page if change.row.values)
            counters.update(*(each.counters for row in stored for each in row.schemas.values()))
        return counters

    async def tables_by_shard(self) -> dict[int, str]:
        """Map every shard that is in use to the name of a table in it."""
        # The council's new members are not asked, since they may be what holds up a move.
        holders = [holders_of(self._placement.council)]
        answers = await self._peers.quorum(ReadItems([self.item], None, wait=True), holders)
        rows = [row for answer in answers.values() for row in answer.rows if row]
        schema = await self.from_row(max(rows, key=lambda row: row.version))
        await self.admit(schema)
        relations = reversed(everything_in(schema).relations.values())
        return {self.shard: "sqlite_schema"} | {s: r.name for r in relations for s in r.shards}

    def may_predate_a_move(self, version: int) -> bool:
        """Whether a version may be older than the latest change of members."""
        first = self._cluster.council.first_snapshot
        return self._placement.catalog.epoch > 0 and (first is None or version < first)

    async def check_kept(self, relation: Relation, version: int) -> None:
        """Refuse to read a dropped table at a version whose history may be gone.

        A change of members carries along only those pinned tables that have not been dropped.
        """
        if relation.shards[0] > COUNCIL_SHARD and self.may_predate_a_move(version):
            now = everything_in(await self.current())
            if all(each.table.id != relation.table.id for each in now.relations.values()):
                raise SnapshotTooOld(
                    f"The table {relation.name[:100]!r} has been dropped, and its history may "
                    "have gone with a change of members."
                )

    async def admit(self, schema: Schema) -> None:
        """Record a schema's pinned shards before any write to them.

        After a restart this node must not let a decision be forgotten until they have it too.
        """
        relations = (r for each in schema.databases.values() for r in each.relations.values())
        await self.admit_shards({self.shard}.union(*(each.shards for each in relations)))

    async def admit_shards(self, used: Iterable[int]) -> None:
        shards = set(used)
        if not shards <= self._durable:
            self._placement.learn(sorted(shards))
            await self._synced()
            self._durable |= shards
