"""Fills new unique constraints and materialized views from the rows that their table has."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import closing
from itertools import islice

import msgspec

from quorlite.coordinator.transaction import Transaction
from quorlite.protocol.catalog import Table
from quorlite.protocol.errors import Conflict, OutcomeUnknown
from quorlite.protocol.items import Write
from quorlite.query.execute.session import StatementSession
from quorlite.query.execute.unique_entries import entry_values
from quorlite.query.matview.backfill import backfill_writes
from quorlite.query.parse.tokens import quoted
from quorlite.query.schema.model import Relation, Unique
from quorlite.query.schema.row_keys import RowKeys
from quorlite.query.scratch.database import Purpose, ScratchDatabase, ScratchPool
from quorlite.query.write.schema_writes import (
    BACKFILLED_TABLES,
    Markers,
    backfilled_tables,
    note_created,
    write_hidden,
)
from quorlite.replication.peers import Failover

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
        # This transaction may query the view, even at a replica that gets none of its rows.
        markers = Markers(view.table.revision, view.shards, view.table).writes(view.table.id)
        if not await _backfill(session, scratch, view, view.tables, writes, markers):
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
    markers: Sequence[Write] = (),
) -> bool:
    """Write the first rows of new tables, and say whether they were committed separately.

    Nobody sees a new table until this change commits. So a large one is filled by transactions
    of its own, which keeps it within the limits on one transaction.
    """
    cluster, txn = session.cluster, session.transaction
    batch = await scratch.run(lambda: list(islice(entries, BACKFILL_ROWS)))
    # Only the lock of the schema's row keeps another change from taking these for abandoned.
    if session.changes_only_private:
        batch += await scratch.run(lambda: list(entries))
    if len(batch) < BACKFILL_ROWS or session.changes_only_private:
        write_hidden(txn, new_tables, batch)
        return False
    listed = await backfilled_tables(session) | {t.id: relation.shards for t in new_tables}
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


def _entries(
    scratch: ScratchDatabase, relation: Relation, uniques: list[Unique]
) -> Iterator[Write]:
    with closing(RowKeys(relation, uniques)) as keys:
        for row in scratch.rows_of(relation):
            item, *entries = keys.items(row)
            yield from (Write(entry, entry_values([item])) for entry in entries)
