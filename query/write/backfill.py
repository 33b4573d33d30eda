"""Fills new unique constraints and materialized views from the rows that their table has."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import closing
from itertools import chain, islice

from quorlite.protocol.catalog import Table
from quorlite.protocol.items import Write
from quorlite.query.execute.session import StatementSession
from quorlite.query.execute.unique_entries import entry_values
from quorlite.query.matview.backfill import backfill_writes
from quorlite.query.parse.tokens import quoted
from quorlite.query.schema.model import Relation, Unique
from quorlite.query.schema.row_keys import RowKeys
from quorlite.query.scratch.database import Purpose, ScratchDatabase, ScratchPool
from quorlite.query.write.schema_writes import (
    note_created,
    write_hidden,
)
from quorlite.query.write.staging import StagedTables

BACKFILL_ROWS = 2000

# Such a function fills a scratch database with the rows that a SQL query reads.
Fill = Callable[[ScratchDatabase, str], Awaitable[None]]


async def backfill_view(
    session: StatementSession, pool: ScratchPool, fill: Fill, view: Relation
) -> None:
    """Write the rows of a materialized view that has new storage."""
    assert view.derivation
    base = session.schema.by_id[view.derivation.base]
    with pool.borrow(Purpose.READ, session.schema) as scratch:
        scratch.reusable = False
        columns = ", ".join(map(quoted, view.derivation.reads)) or "1"
        await fill(scratch, f"SELECT {columns} FROM {quoted(base.name)}")
        writes = backfill_writes(scratch, view, base, session.cluster.limits.key_bytes)
        if not await _backfill(session, scratch, view, view.tables, writes):
            note_created(session, view)


async def backfill_uniques(
    session: StatementSession, scratch: ScratchDatabase, relation: Relation, uniques: list[Unique]
) -> None:
    """Write the entries of new unique constraints, for the rows in a scratch database."""
    tables = [unique.table for unique in uniques]
    await _backfill(session, scratch, relation, tables, _entries(scratch, relation, uniques))


async def _backfill(
    session: StatementSession,
    scratch: ScratchDatabase,
    relation: Relation,
    new_tables: Sequence[Table],
    entries: Iterator[Write],
) -> bool:
    """Write the first rows of new tables, and say whether they were so many as to be staged."""
    batch = await scratch.run(lambda: list(islice(entries, BACKFILL_ROWS)))
    if len(batch) < BACKFILL_ROWS:
        write_hidden(session.transaction, new_tables, batch)
        return False
    staged = await StagedTables.create(session, new_tables, relation.shards)
    with session.progress.phase("writing") as phase:
        await staged.fill(scratch, chain(batch, entries), phase)
    await staged.adopt()
    return True


def _entries(
    scratch: ScratchDatabase, relation: Relation, uniques: list[Unique]
) -> Iterator[Write]:
    with closing(RowKeys(relation, uniques)) as keys:
        for row in scratch.rows_of(relation):
            item, *entries = keys.items(row)
            yield from (Write(entry, entry_values([item])) for entry in entries)
