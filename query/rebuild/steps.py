"""Defines a rebuild's transactions: one to begin, one for each page of rows, and one to end.

Nothing writes a table while it is stale, so its pages can be read without locks. Each commits with
the cursor, under the cursor's lock, so it counts once however many nodes try it.
"""

from collections.abc import Callable, Collection

from msgspec.structs import replace

from quorlite.protocol import limits
from quorlite.protocol.items import Values
from quorlite.query.execute.session import StatementSession
from quorlite.query.execute.table_pages import table_page
from quorlite.query.execute.unique_entries import entry_changes, entry_writes
from quorlite.query.matview.backfill import empty_view_writes
from quorlite.query.matview.definitions import why_uncomputable
from quorlite.query.matview.groups import OVERFLOW
from quorlite.query.parse.tokens import folded
from quorlite.query.schema.model import Relation, Schema
from quorlite.query.schema.reindexing import emptied, revised, with_disabled_views
from quorlite.query.schema.staleness import RebuildCursor, progress_item
from quorlite.query.scratch.database import Purpose, ScratchPool
from quorlite.query.scratch.disabling import described_again
from quorlite.query.write.dml import buffer_writes
from quorlite.query.write.schema_writes import lock_markers, write_hidden, write_schema
from quorlite.query.write.sequences import Sequences
from quorlite.query.write.view_maintenance import write_view_changes

PAGE_ROWS = 2 * limits.SLICE_ROWS


class RebuildSteps:
    """Makes each step's writes in a session's transaction, which the caller commits."""

    def __init__(self, pool: ScratchPool, sequences: Sequences, new_id: Callable[[], int]) -> None:
        self._pool = pool
        self._sequences = sequences
        self._new_id = new_id

    async def begin_or_end(self, session: StatementSession, tables: Collection[int]) -> None:
        """Begin the rebuild of the tables that have not begun, and end it for those done.

        For a table that is merely outdated, recording its indexes is all that there is to do.
        """
        await session.hold_schema(exclusive=True)
        schema, txn = session.schema, session.transaction
        changed: list[Relation] = []
        for base in (schema.stale[table] for table in tables if table in schema.stale):
            item = progress_item(base.table.id)
            if not base.is_being_built:
                changed += await self._begin(session, base)
                txn.write(item, RebuildCursor(session.cluster.peers.name).values())
                continue
            progress = RebuildCursor.in_row(await txn.read(item, exclusive=True))
            if progress and progress.next_key is None:
                # No marker changes, so the transactions that are waiting for this do not block it.
                changed.append(replace(base, rebuilding=False))
                txn.write(item, None)
        changed += [_with_indexes(schema, table) for table in tables if table in schema.outdated]
        if changed:
            await self._change(session, revised(schema, changed))

    async def page(self, session: StatementSession, base: Relation) -> dict[int, str]:
        """Add the next rows to the derived data, unless materialized views must first be disabled.

        Return those views, each with its reason.
        """
        txn, item = session.transaction, progress_item(base.table.id)
        session.rely_on([base], [])
        await session.verify()
        before = RebuildCursor.in_row(await txn.read(item, exclusive=True))
        if before is None or before.next_key is None:
            return {}
        rows: list[Values] = []
        next_key = None
        if base.uniques or session.schema.working_views(base):
            version = await session.cluster.council.snapshot()
            changes, next_key = await table_page(
                session.cluster, base, version, before.next_key, PAGE_ROWS
            )
            rows = [base.padded(change.row.values or ()) for change in changes]
        with self._pool.borrow(Purpose.WRITE, session.schema) as scratch:
            reasons, more = await write_view_changes(session, self._sequences, scratch, base, rows)
            entries = await scratch.run(entry_changes, base, [], rows)
        # Until the last page, later rows may bring a sum back within range.
        overflows = {view: before.overflows.get(view, 0) + more[view] for view in more}
        if next_key is None:
            reasons |= {view: OVERFLOW for view, groups in overflows.items() if groups}
        if reasons:
            txn.discard_writes()
            return reasons
        await buffer_writes(session, base, await entry_writes(session, base, entries, None))
        after = RebuildCursor(
            session.cluster.peers.name, before.rows + len(rows), next_key, overflows
        )
        txn.write(item, after.values())
        return {}

    async def disable(self, session: StatementSession, reasons: dict[int, str]) -> None:
        """Disable these materialized views, recording the reason for each."""
        await session.hold_schema(exclusive=True)
        if still := {view: why for view, why in reasons.items() if view in session.schema.by_id}:
            await self._change(session, with_disabled_views(session.schema, still, self._new_id))

    async def _begin(self, session: StatementSession, base: Relation) -> list[Relation]:
        """Return a table and its views with new, empty storage for their derived data."""
        schema, revision = session.schema, session.schema.revision + 1
        changed = [emptied(base, revision, self._new_id)]
        for view in schema.views_by_base.get(base.table.id, ()):
            with self._pool.borrow(Purpose.READ, schema) as scratch:
                reason = await scratch.run(why_uncomputable, scratch, view, base)
            if reason:
                # Its last rows are kept for backups, since nothing could work them out again.
                table = replace(view.table, revision=revision)
                changed.append(replace(view, table=table, disabled=reason))
                continue
            changed.append(fresh := replace(emptied(view, revision, self._new_id), disabled=""))
            write_hidden(session.transaction, fresh.tables, empty_view_writes(fresh))
        return changed

    @staticmethod
    async def _change(session: StatementSession, new: Schema) -> None:
        await lock_markers(session, new)
        await write_schema(session, new)


def _with_indexes(schema: Schema, table: int) -> Relation:
    """Describe a table afresh, with a new revision so that its replicas build its indexes."""
    relation = schema.by_id[table]
    own = (each for each in schema.definitions if folded(each.table) == folded(relation.name))
    sqls = [each.sql for each in own if each.type != "trigger"]
    revised_table = replace(relation.table, revision=schema.revision + 1)
    described = described_again(replace(relation, table=revised_table), sqls)
    return replace(relation, table=described.table, indexes=described.indexes)
