"""Runs CREATE, DROP, ALTER, ANALYZE and REINDEX, as ordinary writes of a transaction.

The schema's row is locked first, and then every marker of what changes, which waits out the
transactions that use it. No rows are rewritten: an added column has a default for older rows,
and a dropped one is no longer read.
"""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice
from random import Random

import msgspec

from quorlite.coordinator.transaction import Transaction
from quorlite.protocol.catalog import KV, Table
from quorlite.protocol.errors import Conflict, OutcomeUnknown, SqlError
from quorlite.protocol.items import Write
from quorlite.query.analysis.compile import perform
from quorlite.query.execute.session import StatementSession
from quorlite.query.execute.unique_entries import entry_values
from quorlite.query.matview.backfill import backfill_writes
from quorlite.query.matview.definitions import why_uncomputable
from quorlite.query.parse.statement import Statement
from quorlite.query.parse.tokens import folded, quoted, words
from quorlite.query.schema.alterations import Alteration, RowsTested, alteration_in
from quorlite.query.schema.model import Relation, Unique
from quorlite.query.schema.relaxing import Relaxed
from quorlite.query.schema.row_keys import RowKeys
from quorlite.query.schema.table_options import placing_of
from quorlite.query.scratch.database import Purpose, ScratchDatabase, ScratchPool
from quorlite.query.scratch.disabling import usable_statement
from quorlite.query.write.next_schema import next_schema
from quorlite.query.write.schema_writes import (
    BACKFILLED_TABLES,
    ID_RANGE,
    Markers,
    backfilled_tables,
    lock_markers,
    write_hidden,
    write_schema,
)
from quorlite.replication.peers import Failover

BACKFILL_ROWS = 2000

# Such a function fills a scratch database with the rows that a SQL query reads.
Fill = Callable[[ScratchDatabase, str], Awaitable[None]]


class SchemaChange:
    """Runs one DDL statement in a transaction."""

    def __init__(
        self,
        session: StatementSession,
        pool: ScratchPool,
        statement: Statement,
        random: Random,
        fill: Fill,
    ) -> None:
        self._session = session
        self._pool = pool
        self._statement = statement
        self._ids = Random(random.getrandbits(64))
        self._fill = fill

    async def run(self) -> Relation | None:
        """Make the change, and return the table that it created, if any."""
        session = self._session
        placement = placing_of(self._statement.options, session.cluster.placement)
        await session.hold_schema(exclusive=True)
        old = session.schema
        with self._pool.borrow(Purpose.COMPILE, old) as scratch:
            if self._statement.restoring:
                self._statement = await scratch.run(usable_statement, self._statement, old)
            new = await scratch.run(
                next_schema, scratch, self._statement, old, placement, self._new_id
            )
        verb = self._statement.verb
        alteration = alteration_in(self._statement) if verb == "ALTER" else None
        if new is old:
            return None
        for table, was in old.by_id.items() if verb not in ("DROP", "REINDEX") else ():
            if new.by_id.get(table) is not was:
                session.require_fresh(was)
        await lock_markers(session, new)

        created, context, relations = None, session.context, dict(new.relations)
        for name, relation in new.relations.items():
            earlier = old.by_id.get(relation.table.id)
            if earlier is None:
                created = None if relation.derivation else relation
                if reason := relation.derivation and await self._why_uncomputable(relation):
                    relations[name] = msgspec.structs.replace(relation, disabled=reason)
                if created or reason or not await self._fill_view(relation):
                    ids = {table.id for table in relation.tables}
                    context = replace(context, created=context.created | ids)
            elif earlier is not relation and verb in ("CREATE", "ALTER"):
                relations[name] = await self._checked_against_rows(earlier, relation, alteration)
                if len(relation.table.columns) > len(earlier.table.columns):
                    altered = {relation.table.id: len(earlier.table.columns)} | context.altered
                    context = replace(context, altered=altered)
        reindexed = new.stale.keys() - old.stale.keys()
        session.remember(replace(context, reindexed=context.reindexed | reindexed))
        await write_schema(session, msgspec.structs.replace(new, relations=relations))
        return created

    def _new_id(self) -> int:
        return self._ids.randrange(*ID_RANGE)

    async def _checked_against_rows(
        self, was: Relation, relation: Relation, alteration: Alteration | None
    ) -> Relation:
        """Run the statement again on the table's rows, if SQLite's answer depends on them."""
        known = {unique.table.id for unique in was.uniques}
        uniques = [unique for unique in relation.uniques if unique.table.id not in known]
        statement, schema = self._statement, self._session.schema
        if alteration:
            needs = alteration.needs_of(was, schema.sql_of[folded(was.name)])
        else:
            # An index's expression may fail on some row. A put may store such a row in kv at any
            # time, so reading them all would prove nothing, and would keep puts waiting.
            creates_index = "INDEX" in words(statement.tokens[1:3])
            indexes = creates_index and relation.computes and was.table.id != KV.id
            needs = RowsTested.EVERY_ROW if indexes else RowsTested.NO_ROWS
        if needs is RowsTested.NO_ROWS and not uniques:
            return relation
        with self._pool.borrow(Purpose.COMPILE, schema) as scratch:
            scratch.reusable = False
            limit = " LIMIT 1" * (needs is RowsTested.ONE_ROW and not uniques)
            await self._fill(scratch, f"SELECT * FROM {quoted(was.name)}{limit}")
            await scratch.run(_perform_on_rows, scratch, statement, was, relation)
            if len(relation.table.columns) > len(was.table.columns):
                relation = await scratch.run(_with_default, scratch, relation)
            if uniques:
                tables, entries = [u.table for u in uniques], _entries(scratch, relation, uniques)
                await self._backfill(scratch, relation, tables, entries)
        return relation

    async def _why_uncomputable(self, view: Relation) -> str:
        """Say why a new view cannot be computed. Outside a restore, that is an error."""
        schema = self._session.schema
        with self._pool.borrow(Purpose.READ, schema) as scratch:
            reason = await scratch.run(why_uncomputable, scratch, view, schema.base_of(view))
        if reason and not self._statement.restoring:
            raise SqlError(reason)
        return reason

    async def _fill_view(self, view: Relation) -> bool:
        """Write a new view's rows, and say whether they were committed separately."""
        assert view.derivation
        session = self._session
        base = session.schema.by_id[view.derivation.base]
        with self._pool.borrow(Purpose.READ, session.schema) as scratch:
            scratch.reusable = False
            columns = ", ".join(map(quoted, view.derivation.reads)) or "1"
            await self._fill(scratch, f"SELECT {columns} FROM {quoted(base.name)}")
            writes = backfill_writes(scratch, view, base, session.cluster.limits.key_bytes)
            # This transaction may query the view, even at a replica that gets none of its rows.
            markers = Markers(view.table.revision, view.shards, view.table).writes(view.table.id)
            return await self._backfill(scratch, view, view.tables, writes, markers)

    async def _backfill(
        self,
        scratch: ScratchDatabase,
        relation: Relation,
        new_tables: Sequence[Table],
        entries: Iterator[Write],
        markers: Sequence[Write] = (),
    ) -> bool:
        """Write the first rows of new tables, and say whether they were committed separately.

        Nobody sees a new table until this change commits. So a large one is filled by transactions
        of its own, which keeps it within the limits on one transaction.
        """
        cluster, txn = self._session.cluster, self._session.transaction
        batch = await scratch.run(lambda: list(islice(entries, BACKFILL_ROWS)))
        if len(batch) < BACKFILL_ROWS:
            write_hidden(txn, new_tables, batch)
            return False
        listed = await backfilled_tables(self._session) | {
            t.id: relation.shards for t in new_tables
        }
        batch += [Write(BACKFILLED_TABLES, (0, msgspec.msgpack.encode(listed))), *markers]
        failover = Failover(cluster.peers)
        while batch:
            separate = Transaction(cluster, cluster.wall_micros(), optimistic=True)
            write_hidden(separate, new_tables, batch)
            try:
                await separate.commit()
            except (Conflict, OutcomeUnknown):
                await failover.pause()
                continue
            failover = Failover(cluster.peers)
            batch = await scratch.run(lambda: list(islice(entries, BACKFILL_ROWS)))
        return True


def _perform_on_rows(
    scratch: ScratchDatabase, statement: Statement, was: Relation, now: Relation
) -> None:
    # SQLite would refuse it too. A relaxed table would not test the new column's type.
    if now.declared > was.declared and Relaxed.TYPES in scratch.stored.relaxed(was):
        raise SqlError(
            f"a row of the STRICT table {was.name} has a value of the wrong type; mend it before "
            "adding a column"
        )
    perform(scratch, statement)


def _entries(
    scratch: ScratchDatabase, relation: Relation, uniques: list[Unique]
) -> Iterator[Write]:
    with closing(RowKeys(relation, uniques)) as keys:
        for row in scratch.rows_of(relation):
            item, *entries = keys.items(row)
            yield from (Write(entry, entry_values([item])) for entry in entries)


def _with_default(scratch: ScratchDatabase, relation: Relation) -> Relation:
    """Record the value that an added column has in the rows that are already stored."""
    *earlier, added = relation.table.columns
    column = quoted(relation.by_slot[len(earlier)].name)
    row = scratch.execute(f"SELECT {column} FROM {quoted(relation.name)} LIMIT 1").fetchone()
    columns = (*earlier, msgspec.structs.replace(added, default=row[0] if row else None))
    table = msgspec.structs.replace(relation.table, columns=columns)
    return msgspec.structs.replace(relation, table=table)
