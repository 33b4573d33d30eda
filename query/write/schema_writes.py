"""Takes the locks and makes the writes that move a transaction from one schema to the next."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import msgspec

from quorlite.coordinator.transaction import Transaction
from quorlite.protocol.catalog import COUNCIL_SHARD, KV, SCHEMA, STORED_KV, Table
from quorlite.protocol.items import Item, Values, Write
from quorlite.protocol.messages import Claim
from quorlite.query.execute.session import StatementSession
from quorlite.query.schema.model import Relation, Schema, marker, rewriting_item
from quorlite.query.schema.staleness import progress_item
from quorlite.query.write.sequences import sequence_item

# Ids are random, so that one which a rolled-back statement used never means anything else.
ID_RANGE = (1 << 16, 1 << 47)


@dataclass(frozen=True)
class Markers:
    """Describes the marker rows of one table or view, of which each of its shards has one."""

    revision: int
    shards: Sequence[int]
    table: Table | None

    def writes(self, object_id: int) -> list[Write]:
        values = (self.revision, self.table and msgspec.msgpack.encode(self.table))
        return [Write(marker(object_id, shard), values) for shard in self.shards]


def _markers_of(schema: Schema) -> dict[int, Markers]:
    markers = {v.id: Markers(v.revision, [COUNCIL_SHARD], None) for v in schema.views.values()}
    for relation in schema.relations.values():
        for table in relation.tables:
            markers[table.id] = Markers(table.revision, relation.shards, table)
    # Until its first index kv has no markers. They then tell replicas of its indexes, and no more.
    if revision := (kv := markers.pop(KV.id)).revision:
        stored = msgspec.structs.replace(schema.by_id[KV.id].table, columns=STORED_KV.columns)
        markers[KV.id] = Markers(revision, kv.shards, stored)
    return markers


async def lock_markers(session: StatementSession, new: Schema) -> None:
    """Wait out the transactions that use what changes. The schema's row must be locked already."""
    await session.schemas.admit(new)
    before, after = _markers_of(session.schema), _markers_of(new)
    await session.transaction.lock(
        Claim(marker(object_id, shard), True, False)
        for object_id, was in sorted(before.items())
        if after.get(object_id) != was and object_id not in session.context.created
        for shard in sorted(was.shards)
    )


async def write_schema(session: StatementSession, new: Schema) -> None:
    """Write a new schema and its markers. Call `lock_markers` first."""
    txn, old = session.transaction, session.schema
    before, after = _markers_of(old), _markers_of(new)
    for table, dropped in old.by_id.items():
        if table not in new.by_id:
            txn.write(sequence_item(dropped), None)
            txn.write(origins_item(table), None)
            txn.defer(table, None)
            if dropped.first_id:
                txn.write(rewriting_item(table), None)
            if dropped.rebuilding:
                txn.write(progress_item(table), None)
    for object_id, was in before.items():
        if object_id not in after:
            await txn.abandon(object_id)
        for shard in () if object_id in after else was.shards:
            txn.write(marker(object_id, shard), None)
    for object_id, now in after.items():
        if before.get(object_id) != now:
            write_hidden(txn, (), now.writes(object_id))
    session.store(new)


def note_created(session: StatementSession, relation: Relation) -> None:
    """Record that a relation's storage has no rows but those in the transaction's own writes."""
    created = session.context.created | {table.id for table in relation.tables}
    session.remember(replace(session.context, created=created))


def succeeding(was: Relation, now: Relation) -> Relation:
    """Describe new storage as that of the same table, whose rows keep their names."""
    return msgspec.structs.replace(now, first_id=was.first_id or was.table.id)


def note_moved(session: StatementSession, was: Relation, now: Relation) -> None:
    """Record that a relation has new storage, which `succeeding` has described."""
    context, old_id, new_id = session.context, was.table.id, now.table.id
    before = {**context.before_moving, new_id: context.before_moving.get(old_id, was)}
    session.remember(replace(context, moved=context.moved | {old_id: new_id}, before_moving=before))
    session.transaction.write(rewriting_item(new_id), (0, b""))


def origins_item(table: int) -> Item:
    """Return the item that lists the tables whose placement this one may come to take."""
    return Item(SCHEMA.id, b"origins" + table.to_bytes(8), COUNCIL_SHARD)


async def origins_of(session: StatementSession, table: int) -> Values | None:
    """Read the row of `origins_item`. No answer depends on it, so that takes no lock."""
    txn, item = session.transaction, origins_item(table)
    return (txn.seen(item) if txn.wrote(item) else await session.cluster.reads.item(item)).values


def write_hidden(txn: Transaction, tables: Iterable[Table], writes: Iterable[Write]) -> None:
    """Buffer writes that are not the user's own rows, to these tables or to built-in ones."""
    for table in tables:
        txn.tables[table.id] = table
        txn.uncounted.add(table.id)
    for write in writes:
        txn.write(write.item, write.values)
