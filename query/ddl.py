"""CREATE, DROP, ALTER and ANALYZE, as ordinary writes of a transaction.

The schema's row is locked first, and then every marker of what changes, which waits out the
transactions that use it. No rows are rewritten: an added column has a default for older rows,
and a dropped one is no longer read.
"""

from collections.abc import Awaitable, Callable, Container, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from random import Random

import msgspec

from quorlite.coordinator.transaction import Transaction
from quorlite.protocol.catalog import KV, SCHEMA, Table
from quorlite.protocol.errors import Conflict, OutcomeUnknown
from quorlite.protocol.items import Item, Write
from quorlite.protocol.messages import Claim
from quorlite.query.compiling import perform
from quorlite.query.placing import placing_of
from quorlite.query.redefining import redefined
from quorlite.query.row_keys import RowKeys
from quorlite.query.schema import Relation, Schema, Unique, marker
from quorlite.query.scratch import Purpose, Scratch, ScratchPool
from quorlite.query.sequences import sequence_item
from quorlite.query.session import Session
from quorlite.query.statement import Statement
from quorlite.query.tokens import quoted, walk
from quorlite.query.view_filling import first_writes

BACKFILL_ROWS = 2000
# Ids are random, so that one which a rolled-back statement used never means anything else.
ID_RANGE = (1 << 16, 1 << 47)

# Fills a scratch database with what a query, in SQL, reads.
Fill = Callable[[Scratch, str], Awaitable[None]]


@dataclass(frozen=True)
class _Marked:
    revision: int
    shards: Sequence[int]
    table: Table | None


def _marked(schema: Schema, view_shard: int) -> dict[int, _Marked]:
    marked = {v.id: _Marked(v.revision, [view_shard], None) for v in schema.views.values()}
    for relation in schema.relations.values():
        for table in relation.tables:
            marked[table.id] = _Marked(table.revision, relation.shards, table)
    del marked[KV.id]
    return marked


def _marker_writes(object_id: int, marked: _Marked) -> list[Write]:
    values = (marked.revision, marked.table and msgspec.msgpack.encode(marked.table))
    return [Write(marker(object_id, shard), values) for shard in marked.shards]


class SchemaChange:
    def __init__(
        self, session: Session, pool: ScratchPool, statement: Statement, random: Random, fill: Fill
    ) -> None:
        self._session = session
        self._pool = pool
        self._statement = statement
        self._ids = Random(random.getrandbits(64))
        self._fill = fill
        # The row that lists hidden tables which may have storage and no markers.
        self._side_tables = Item(SCHEMA.id, b"side", session.schemas.shard)

    async def run(self) -> Relation | None:
        """Gives the table that it has created, if it has."""
        session, txn = self._session, self._session.transaction
        placing = placing_of(self._statement.options, session.cluster.placement)
        await session.hold_schema(exclusive=True)
        old = session.schema
        with self._pool.borrow(Purpose.COMPILE, old) as scratch:
            new = await scratch.run(redefined, scratch, self._statement, old, placing, self._new_id)
        if new is old:
            return None
        await session.schemas.admit(new)
        before, after = (_marked(schema, session.schemas.shard) for schema in (old, new))
        await txn.lock(
            Claim(marker(object_id, shard), True, False)
            for object_id, was in sorted(before.items())
            if after.get(object_id) != was and object_id not in session.context.created
            for shard in sorted(was.shards)
        )

        created, context, earlier = None, session.context, dict(old.by_id)
        for name, relation in list(new.relations.items()):
            was = earlier.pop(relation.table.id, None)
            if was is None:
                created = None if relation.derivation else relation
                if created or not await self._fill_view(relation):
                    ids = {table.id for table in relation.tables}
                    context = replace(context, created=context.created | ids)
            elif was is not relation and not self._statement.materialized:
                new.relations[name] = await self._checked_against_rows(was, relation)
                if len(relation.table.columns) > len(was.table.columns):
                    altered = {relation.table.id: len(was.table.columns)} | context.altered
                    context = replace(context, altered=altered)
        for dropped in earlier.values():
            txn.write(sequence_item(dropped), None)
            txn.defer(dropped.table.id, None)
        self._write_markers(before, _marked(new, session.schemas.shard))
        await self._drop_abandoned(after)
        txn.write(session.schemas.item, (new.revision, new.encode()))
        session.schema = new
        session.remember(replace(context, schema=new))
        return created

    def _new_id(self) -> int:
        return self._ids.randrange(*ID_RANGE)

    def _write_markers(self, before: dict[int, _Marked], after: dict[int, _Marked]) -> None:
        txn = self._session.transaction
        for object_id, was in before.items():
            for shard in () if object_id in after else was.shards:
                txn.write(marker(object_id, shard), None)
        for object_id, now in after.items():
            if before.get(object_id) != now:
                _buffer(txn, {}, _marker_writes(object_id, now))

    async def _filled_on_the_side(self) -> dict[int, Sequence[int]]:
        row = await self._session.cluster.reads.item(self._side_tables)
        return msgspec.msgpack.decode(row.values[1]) if row.values else {}

    async def _drop_abandoned(self, kept: Container[int]) -> None:
        """Free the hidden tables of changes that never committed. After this one, they cannot."""
        txn, cluster = self._session.transaction, self._session.cluster
        listed, later = await self._filled_on_the_side(), {}
        for table, shards in listed.items():
            if table not in kept and cluster.peers.missing(cluster.placement.groups_of(shards)):
                later[table] = shards
            elif table not in kept:
                for shard in shards:
                    txn.write(marker(table, shard), None)
        if later != listed:
            txn.write(self._side_tables, (0, msgspec.msgpack.encode(later)) if later else None)

    async def _checked_against_rows(self, was: Relation, relation: Relation) -> Relation:
        """Run the statement again on the table's rows, if SQLite's answer depends on them."""
        known = {unique.table.id for unique in was.uniques}
        uniques = [unique for unique in relation.uniques if unique.table.id not in known]
        statement = self._statement
        words = {token.word for token in walk(statement.tokens)}
        adds_column = relation.declared > was.declared
        # An index's expression may fail on some row.
        if not (uniques or adds_column or (statement.verb == "CREATE" and relation.computes)):
            return relation
        # Without a constraint to test, one row is enough to show what the default is.
        one_row = adds_column and not words & {"CHECK", "AS"}
        with self._pool.borrow(Purpose.COMPILE, self._session.schema) as scratch:
            scratch.reusable = False
            await self._fill(scratch, f"SELECT * FROM {quoted(was.name)}{' LIMIT 1' * one_row}")
            await scratch.run(perform, scratch, statement)
            if len(relation.table.columns) > len(was.table.columns):
                relation = await scratch.run(_with_default, scratch, relation)
            if uniques:
                tables, entries = [u.table for u in uniques], _entries(scratch, relation, uniques)
                await self._backfill(scratch, relation, tables, entries)
        return relation

    async def _fill_view(self, view: Relation) -> bool:
        """Says whether its rows went to the replicas, rather than into the transaction."""
        assert view.derivation
        session = self._session
        base = session.schema.by_id[view.derivation.base]
        with self._pool.borrow(Purpose.READ, session.schema) as scratch:
            scratch.reusable = False
            columns = ", ".join(map(quoted, view.derivation.reads)) or "1"
            await self._fill(scratch, f"SELECT {columns} FROM {quoted(base.name)}")
            writes = first_writes(scratch, view, base, session.cluster.limits.key_bytes)
            # This transaction may query the view, even at a replica that gets none of its rows.
            markers = _marker_writes(
                view.table.id, _Marked(view.table.revision, view.shards, view.table)
            )
            return await self._backfill(scratch, view, view.tables, writes, markers)

    async def _backfill(
        self,
        scratch: Scratch,
        relation: Relation,
        new_tables: Sequence[Table],
        entries: Iterator[Write],
        markers: Sequence[Write] = (),
    ) -> bool:
        """Nobody sees a new table until this commits, so a large one is filled on the side."""
        cluster, txn = self._session.cluster, self._session.transaction
        tables = {table.id: table for table in new_tables}
        batch = await scratch.run(lambda: list(islice(entries, BACKFILL_ROWS)))
        if len(batch) < BACKFILL_ROWS:
            _buffer(txn, tables, batch)
            return False
        listed = await self._filled_on_the_side() | dict.fromkeys(tables, relation.shards)
        batch += [Write(self._side_tables, (0, msgspec.msgpack.encode(listed))), *markers]
        deadline = None
        while batch:
            side = Transaction(cluster, cluster.wall_micros(), optimistic=True)
            _buffer(side, tables, batch)
            try:
                await side.commit()
            except (Conflict, OutcomeUnknown):
                deadline = deadline or cluster.peers.deadline()
                await cluster.peers.pause(deadline)
                continue
            deadline = None
            batch = await scratch.run(lambda: list(islice(entries, BACKFILL_ROWS)))
        return True


def _buffer(txn: Transaction, tables: dict[int, Table], writes: list[Write]) -> None:
    txn.tables.update(tables)
    txn.uncounted.update(tables)
    for write in writes:
        txn.write(write.item, write.values)


def _entries(scratch: Scratch, relation: Relation, uniques: list[Unique]) -> Iterator[Write]:
    with closing(RowKeys(relation, uniques)) as keys:
        for row in scratch.rows_of(relation):
            yield from keys.writes(row)[1:]


def _with_default(scratch: Scratch, relation: Relation) -> Relation:
    *earlier, added = relation.table.columns
    column = quoted(relation.by_slot[len(earlier)].name)
    row = scratch.execute(f"SELECT {column} FROM {quoted(relation.name)} LIMIT 1").fetchone()
    columns = (*earlier, msgspec.structs.replace(added, default=row[0] if row else None))
    table = msgspec.structs.replace(relation.table, columns=columns)
    return msgspec.structs.replace(relation, table=table)
