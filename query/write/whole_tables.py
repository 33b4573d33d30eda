"""Copies whole tables into a scratch database on disk, and from there into new stored tables.

The old tables are under a shared lock meanwhile, so only writers wait. Pointing the names at the
new ones is a change of schema, whose commit is small however many rows they have. Snapshots from
before it go on reading the old storage, as they would a dropped table's.
"""

from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import chain

from msgspec import structs

from quorlite.coordinator.locking import LockTimeout
from quorlite.coordinator.progress import Phase
from quorlite.coordinator.transaction import lost_locks
from quorlite.protocol import limits
from quorlite.protocol.catalog import COUNCIL_SHARD, SCHEMA, Table
from quorlite.protocol.errors import TooLarge
from quorlite.protocol.items import Item, Span, Values, Write, size_of
from quorlite.protocol.messages import Claim
from quorlite.query.execute.session import StatementSession
from quorlite.query.execute.table_pages import table_page
from quorlite.query.execute.unique_entries import entry_values
from quorlite.query.matview.backfill import backfill_writes
from quorlite.query.parse.tokens import folded, quoted
from quorlite.query.schema.model import Relation, Schema
from quorlite.query.schema.reindexing import revised
from quorlite.query.schema.relaxing import Relaxed, surely_enforced
from quorlite.query.schema.row_keys import RowKeys
from quorlite.query.scratch.database import Purpose, ScratchPool
from quorlite.query.scratch.spilling import SpillDatabase
from quorlite.query.write.entry_file import EntryFile
from quorlite.query.write.next_schema import with_new_data_built
from quorlite.query.write.row_checks import check_sizes
from quorlite.query.write.schema_writes import (
    lock_markers,
    note_moved,
    origins_item,
    origins_of,
    succeeding,
    write_schema,
)
from quorlite.query.write.sequences import Sequences
from quorlite.query.write.staging import StagedTables


class WholeTables:
    """Holds whole tables on disk for one statement, and gives some of them new storage."""

    def __init__(
        self,
        session: StatementSession,
        scratch: SpillDatabase,
        sequences: Sequences,
        new_id: Callable[[], int],
    ) -> None:
        self.scratch = scratch
        self._session = session
        self._sequences = sequences
        self._new_id = new_id
        # Each table or materialized view is paired with what is to take its place.
        self._replaced: list[tuple[Relation, Relation]] = []
        self._staged: list[StagedTables] = []

    async def lock(self, read: Iterable[Relation], written: Iterable[Relation]) -> None:
        """Keep writers out of some tables, and other large writes from those that are `written`.

        Two of those could share their locks, and one would learn only at its end that it had lost.
        """
        session, txn = self._session, self._session.transaction
        await session.verify()
        turns = (b"rewriting " + relation.table.id.to_bytes(8) for relation in written)
        await txn.lock(Claim(Item(SCHEMA.id, k, COUNCIL_SHARD), True, False) for k in sorted(turns))
        for relation in sorted(read, key=lambda relation: relation.table.id):
            await session.lock_span(Span(relation.table.id), relation.shards, exclusive=False)
        txn.outrank()

    async def load(self, relations: Iterable[Relation]) -> None:
        """Load locked tables, as the transaction sees them."""
        session = self._session
        version = await session.version()
        with (
            session.cluster.holds.holding(f"spill {session.transaction.id}", version),
            session.progress.phase("reading") as phase,
        ):
            for relation in relations:
                await self._load(relation, version, phase)

    async def stage(self, was: Relation, now: Relation | None = None) -> None:
        """Stage a table's rows as they are on disk, with its unique entries and its views.

        `now` describes it with a new placement, and with new ids.
        """
        session, scratch = self._session, self.scratch
        relaxed = scratch.stored.relaxed(was)
        is_enforced = len(surely_enforced(was, relaxed)) == len(was.uniques)
        if relaxed & (Relaxed.UNIQUE | Relaxed.PRIMARY) or not is_enforced:
            raise TooLarge(
                f"This would write all of {was.name} again, being past transaction_rows or "
                "transaction_bytes, and some of its rows break a unique constraint or cannot be "
                "tested. Mend or delete them first, as `quorlite status` shows.",
                "transaction_rows",
            )
        now = now or _with_tables(was, self._renewed)
        count = f"SELECT count(*) FROM main.{quoted(was.name)}"
        rows = await scratch.run(lambda: scratch.execute(count).get)
        with session.progress.phase("writing", rows * len(now.tables)) as phase:
            await self._fill(was, now, self._writes_of(now), phase)
        for view in session.schema.views_by_base.get(was.table.id, ()):
            new = structs.replace(
                _with_tables(based_on(now, view), self._renewed), shards=now.shards
            )
            writes = backfill_writes(scratch, new, was, session.cluster.limits.key_bytes)
            with session.progress.phase("summing up") as phase:
                await self._fill(view, new, iter(()) if view.disabled else writes, phase)

    async def adopt(self) -> None:
        """Put the staged tables in the place of the old ones, in the transaction's schema."""
        session = self._session
        if not self._replaced:
            return
        await until_granted(partial(session.hold_schema, exclusive=True))
        old = session.schema
        # Their markers have kept the tables as they were, unless those locks were lost.
        if any(old.relations.get(folded(was.name)) != was for was, _ in self._replaced):
            raise lost_locks()

        def stamped(table: Table) -> Table:
            return structs.replace(table, revision=old.revision + 1)

        new = revised(old, [_with_tables(now, stamped) for _, now in self._replaced])
        reindexed = {now.table.id for was, now in self._replaced if was.table.id in old.stale}
        if not reindexed:
            new = with_new_data_built(old, new)
        await until_granted(partial(lock_markers, session, new))
        for was, now in self._replaced:
            note_moved(session, was, now)
            if was.rowid_slot is not None and not was.derivation:
                await self._sequences.carry_over(session, was, now)
            # A migration's copy must still take the placement of the table that it is to replace.
            if origins := await origins_of(session, was.table.id):
                session.transaction.write(origins_item(now.table.id), origins)
        for staged in self._staged:
            await staged.adopt()
        await write_schema(session, new)
        session.remember(replace(session.context, reindexed=session.context.reindexed | reindexed))

    def _renewed(self, table: Table) -> Table:
        return structs.replace(table, id=self._new_id())

    async def _load(self, relation: Relation, version: int, phase: Phase) -> None:
        session, scratch, table = self._session, self.scratch, relation.table.id
        written = session.transaction.written()
        own = [row for item, row in written.items() if item.table == table and row]
        start = None if table in session.context.created else b""
        while start is not None:
            page, start = await table_page(session.cluster, relation, version, start)
            rows = [change.row.values or () for change in page if change.item not in written]
            await scratch.run(scratch.load_whole, relation, rows)
            session.rows_read += len(rows)
            # A page of deleted rows is work too.
            phase.advance(len(rows))
            session.progress.note_moved(limits.SLICE_BYTES)
        await scratch.run(scratch.load_whole, relation, own)

    async def _fill(
        self, was: Relation, now: Relation, writes: Iterator[Write], phase: Phase
    ) -> None:
        clock = self._session.cluster.supervisor.loop.time
        began = clock()
        first = await self.scratch.run(next, writes, None)
        # The first index is in the table's own order, and so is cheap to keep row by row. An empty
        # table has them all from the start, since a full disk would refuse to add any.
        bare = structs.replace(now.table, indexes=now.table.indexes[: 1 if first else None])
        staged = await StagedTables.create(self._session, [bare, *now.tables[1:]], now.shards)
        await staged.fill(self.scratch, chain([first] if first else [], writes), phase)
        if bare != now.table:
            await staged.build_indexes(now, clock() - began)
        self._staged.append(staged)
        self._replaced.append((was, succeeding(was, now)))

    def _writes_of(self, relation: Relation) -> Iterator[Write]:
        """Yield a table's rows, and then its unique entries. This runs on a worker's thread.

        Both come in the order of their keys, in which replicas fill one page after another.
        """
        scratch, allowed = self.scratch, self._session.cluster.limits
        entries = EntryFile(scratch.connection)
        entries.create()
        with closing(RowKeys(relation, relation.uniques)) as keys:
            for rows in _in_batches(scratch.rows_of(relation, in_key_order=True)):
                items = relation.items_of(rows)
                check_sizes(relation, dict(zip(items, rows, strict=True)), allowed)
                if relation.uniques:
                    entries.note(
                        (entry, item, True)
                        for item, row in zip(items, rows, strict=True)
                        for entry in keys.entries(row)
                    )
                yield from map(Write, items, rows)
        for entry, holder in entries.following():
            yield Write(entry, entry_values([holder]))
        entries.drop()


@contextmanager
def on_disk(
    session: StatementSession, pool: ScratchPool, schema: Schema
) -> Iterator[SpillDatabase]:
    """Lend an empty database on disk, whose growth counts as the statement's progress."""
    with pool.borrow_kind(SpillDatabase, Purpose.SPILL, schema) as scratch:
        scratch.open(session.cluster.limits, session.progress.note_moved)
        yield scratch


@contextmanager
def whole_tables(
    session: StatementSession, pool: ScratchPool, sequences: Sequences, new_id: Callable[[], int]
) -> Iterator[WholeTables]:
    """Lend room for whole tables. What is staged from it and not adopted is swept."""
    with on_disk(session, pool, session.schema) as scratch:
        yield WholeTables(session, scratch, sequences, new_id)


async def until_granted(lock: Callable[[], Awaitable[None]]) -> None:
    """Wait for a lock for as long as the statement may, since giving up would waste its work."""
    while True:
        with suppress(LockTimeout):
            return await lock()


def based_on(base: Relation, view: Relation) -> Relation:
    """Describe a materialized view whose table has new storage."""
    assert view.derivation
    derivation = structs.replace(view.derivation, base=base.table.id)
    table = structs.replace(view.table, revision=base.table.revision)
    return structs.replace(view, table=table, derivation=derivation)


def _with_tables(relation: Relation, change: Callable[[Table], Table]) -> Relation:
    """Change each stored table of a relation, the hidden ones too."""
    return structs.replace(
        relation,
        table=change(relation.table),
        uniques=tuple(structs.replace(u, table=change(u.table)) for u in relation.uniques),
        tallies=relation.tallies and change(relation.tallies),
    )


def _in_batches(rows: Iterator[Values]) -> Iterator[Sequence[Values]]:
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        size += size_of(row)
        if len(batch) >= limits.SLICE_ROWS or size >= limits.SLICE_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
