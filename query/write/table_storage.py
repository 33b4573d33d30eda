"""Changes how a table's rows are stored, and leaves its definition and its contents as they are.

A table moves by getting a new id, under which every row is written again: by the transaction if
they fit it, and otherwise as `whole_tables` does. No statement runs, so no constraint is tested
and no trigger fires. Snapshots from before go on reading the old storage, as they would a dropped
table's.
"""

from collections.abc import AsyncIterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from random import Random

from msgspec import structs

from quorlite.protocol import limits
from quorlite.protocol.items import Change, Item, Span, Values, size_of
from quorlite.query.execute.session import StatementSession
from quorlite.query.execute.table_pages import table_page
from quorlite.query.execute.unique_entries import EntryChanges, count_holder, entry_writes
from quorlite.query.parse.tokens import folded
from quorlite.query.schema.errors import unique_key_failure
from quorlite.query.schema.introspection import Introspector, TablePlacement
from quorlite.query.schema.model import Relation, Schema
from quorlite.query.schema.reindexing import emptied, revised
from quorlite.query.schema.row_keys import RowKeys
from quorlite.query.scratch.database import Purpose, ScratchPool
from quorlite.query.write.backfill import Fill, backfill_view
from quorlite.query.write.dml import buffer_writes
from quorlite.query.write.next_schema import with_new_data_built
from quorlite.query.write.row_checks import check_sizes
from quorlite.query.write.schema_writes import (
    ID_RANGE,
    lock_markers,
    note_created,
    note_moved,
    succeeding,
    write_schema,
)
from quorlite.query.write.sequences import Sequences
from quorlite.query.write.validation import Validation
from quorlite.query.write.whole_tables import based_on, whole_tables

ROWS_AT_ONCE = 4 * limits.SLICE_ROWS


@dataclass(frozen=True)
class TableStorage:
    """Gives tables new storage, in a transaction that has locked the schema's row exclusively."""

    session: StatementSession
    pool: ScratchPool
    sequences: Sequences
    random: Random
    fill: Fill

    def new_id(self) -> int:
        return self.random.randrange(*ID_RANGE)

    async def move(self, was: Relation, placement: TablePlacement) -> None:
        """Give a table this placement. Its rows are written again unless it has that already."""
        session, old = self.session, self.session.schema
        session.require_fresh(was)
        now = await self._described(was, placement)
        if (now.key, now.shard_parts, now.shards) == (was.key, was.shard_parts, was.shards):
            table = structs.replace(was.table, revision=old.revision + 1)
            await self._change(revised(old, [structs.replace(was, table=table, stated=now.stated)]))
            return
        if not await self._fits(was):
            with whole_tables(session, self.pool, self.sequences, self.new_id) as tables:
                await tables.lock([was], [was])
                await tables.load([was])
                await tables.stage(was, now)
                await tables.adopt()
            return
        now = succeeding(was, now)
        views = [based_on(now, view) for view in old.views_by_base.get(was.table.id, ())]
        new = revised(old, [now, *views])
        if was.table.id in old.stale:
            reindexed = session.context.reindexed | {now.table.id}
            session.remember(replace(session.context, reindexed=reindexed))
        else:
            new = with_new_data_built(old, new)
        await lock_markers(session, new)
        rows = await self._rows_of(was)
        if was.rowid_slot is not None:
            await self.sequences.carry_over(session, was, now)
        await write_schema(session, new)
        note_created(session, now)
        note_moved(session, was, now)
        await self._write(now, rows)
        for view in new.working_views(now) if now.shards != was.shards else ():
            view = emptied(view, session.schema.revision + 1, self.new_id)
            view = structs.replace(view, shards=now.shards)
            await lock_markers(session, new := revised(session.schema, [view]))
            await backfill_view(session, self.pool, self.fill, view)
            await write_schema(session, new)

    async def make_rowids_unique(self, was: Relation) -> None:
        """Give a table that is keyed by other columns a unique constraint on its rowid.

        It needs none for as long as every rowid is an automatic one.
        """
        session, old = self.session, self.session.schema
        now = await self._described(was, None)
        new = with_new_data_built(old, revised(old, [now]))
        with ExitStack() as files:
            validation = Validation(session, self.pool, was, now, None, self.new_id, files)
            await validation.get_ahead()
            await lock_markers(session, new)
            now = await validation.finish(new.by_id[was.table.id])
        await write_schema(session, structs.replace(new, relations=revised(new, [now]).relations))

    async def _change(self, new: Schema) -> None:
        await lock_markers(self.session, new)
        await write_schema(self.session, new)

    async def _described(self, was: Relation, placement: TablePlacement | None) -> Relation:
        """Describe a table with a new placement, or without one, with unique rowids."""
        schema = self.session.schema
        sql, ids = schema.sql_of[folded(was.name)], Random(self.new_id())
        with self.pool.borrow(Purpose.COMPILE, schema) as scratch:
            introspector = Introspector(
                scratch.connection, schema.revision + 1, lambda: ids.randrange(*ID_RANGE)
            )
            return await scratch.run(
                introspector.describe, was.name, sql, was, placement, placement is None
            )

    async def _rows_of(self, relation: Relation) -> list[Values]:
        """Lock a table, and return its rows as this transaction sees them."""
        session, table = self.session, relation.table.id
        own = {
            item: row for item, row in session.transaction.written().items() if item.table == table
        }
        rows = [row for row in own.values() if row]
        await session.lock_span(Span(table), relation.shards, exclusive=True)
        async for page in self._stored_pages(relation):
            rows += [change.row.values or () for change in page if change.item not in own]
        return rows

    async def _fits(self, relation: Relation) -> bool:
        """Say whether a table's rows and entries would leave room in the transaction."""
        rows, size = self.session.transaction.room
        async for page in self._stored_pages(relation):
            stored = sum(len(each.item.key) + size_of(each.row.values) for each in page)
            rows, size = rows - len(page), size - stored * (2 + len(relation.uniques))
            if min(rows, size) < 0:
                return False
        return True

    async def _stored_pages(self, relation: Relation) -> AsyncIterator[list[Change]]:
        session = self.session
        start = None if relation.table.id in session.context.created else b""
        version = await session.version()
        while start is not None:
            page, start = await table_page(session.cluster, relation, version, start)
            yield page

    async def _write(self, relation: Relation, rows: list[Values]) -> None:
        """Write rows and their unique entries to a table's new storage."""
        session, txn = self.session, self.session.transaction
        txn.uncounted.update(unique.table.id for unique in relation.uniques)
        with self.pool.borrow(Purpose.COMPILE, session.schema) as scratch:
            for start in range(0, len(rows), ROWS_AT_ONCE):
                some = rows[start : start + ROWS_AT_ONCE]
                writes, entries = await scratch.run(_keyed, relation, some)
                # Only rows that break the primary key can come to share a key.
                if len(writes) < len(some) or any(map(txn.wrote, writes)):
                    raise unique_key_failure(relation)
                check_sizes(relation, writes, session.cluster.limits)
                writes |= await entry_writes(session, relation, entries, None)
                await buffer_writes(session, relation, writes)


def _keyed(
    relation: Relation, rows: list[Values]
) -> tuple[dict[Item, Values | None], EntryChanges]:
    """Return rows by their items, without the values of dropped columns, and their entries."""
    writes: dict[Item, Values | None] = {}
    entries: EntryChanges = {}
    with closing(RowKeys(relation, relation.uniques)) as keys:
        for stored in map(relation.padded, rows):
            row = relation.in_slots(tuple(stored[slot] for slot in relation.slots))
            items = keys.items(row)
            writes[items[0]] = row
            count_holder(entries, items, 1)
    return writes, entries
