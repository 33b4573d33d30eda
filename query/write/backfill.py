"""Fills a new materialized view from the rows that its table has."""

from collections.abc import Awaitable, Callable
from itertools import chain, islice

from quorlite.query.execute.session import StatementSession
from quorlite.query.matview.backfill import backfill_writes
from quorlite.query.parse.tokens import quoted
from quorlite.query.schema.model import Relation
from quorlite.query.scratch.database import Purpose, ScratchDatabase, ScratchPool
from quorlite.query.write.schema_writes import note_created, write_hidden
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
        first = await scratch.run(lambda: list(islice(writes, BACKFILL_ROWS)))
        if len(first) < BACKFILL_ROWS:
            write_hidden(session.transaction, view.tables, first)
            note_created(session, view)
            return
        staged = await StagedTables.create(session, view.tables, view.shards)
        with session.progress.phase("writing") as phase:
            await staged.fill(scratch, chain(first, writes), phase)
        await staged.adopt()
