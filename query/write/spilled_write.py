"""Runs a write that has outgrown its transaction's memory, on whole tables that are on disk.

SQLite then has every row that the statement can meet, so one run of it is the true one, with its
triggers, cascades and constraints. The changes to a table become ordinary writes if they fit the
transaction. Any other table is written again whole, as `whole_tables` describes.
"""

from dataclasses import dataclass
from functools import partial

import apsw
from xxhash import xxh3_64_intdigest

from quorlite.coordinator.transaction import Room
from quorlite.protocol.catalog import KV
from quorlite.protocol.errors import ConstraintViolation, DiskFull, TooLarge
from quorlite.protocol.items import Span, keys_of, total_size_of
from quorlite.protocol.limits import ADVANCING_ROW_BYTES
from quorlite.query.analysis.compile import CompiledStatement
from quorlite.query.analysis.links import links_in
from quorlite.query.execute.session import StatementSession
from quorlite.query.parse.parameters import Parameters
from quorlite.query.parse.tokens import find, quoted
from quorlite.query.schema.model import Relation
from quorlite.query.scratch.database import Purpose, ScratchPool
from quorlite.query.scratch.dice import Chance
from quorlite.query.scratch.results import Result
from quorlite.query.write.change_capture import CapturedWrite, ChangeCapture, Conditions, TableWrite
from quorlite.query.write.children import Query
from quorlite.query.write.dml import add_entries, buffer_table, note_written_tables
from quorlite.query.write.row_checks import check_rows
from quorlite.query.write.sequence_table import SequenceTable
from quorlite.query.write.sequences import Sequences
from quorlite.query.write.spilled_changes import SpilledChanges, too_many_keys
from quorlite.query.write.spilled_ids import SpilledIds
from quorlite.query.write.spilled_keys import SpilledKeys
from quorlite.query.write.whole_tables import WholeTables, until_granted


@dataclass(frozen=True)
class SpilledWrite:
    """Makes one write of any size, in a transaction."""

    session: StatementSession
    pool: ScratchPool
    sequences: Sequences
    tables: WholeTables
    compiled: CompiledStatement
    query: Query
    # Its own table is known to get too many changes, so they need not be logged until they are.
    fills_target: bool

    async def run(self, parameters: Parameters, room: int) -> CapturedWrite:
        """Run the write, and add its changes to the transaction.

        This returns a run that has failed only if its changes are kept all the same.
        """
        session, compiled, effects = self.session, self.compiled, self.compiled.effects
        # SQLite counts violations, and would take one off for deleting a child of an absent parent.
        links = links_in(session.schema)
        parents = (k.parent for each in effects.written if effects.linked for k in links.of(each))
        every = (*compiled.relations, *effects.written, *effects.linked, *parents)
        relations = list({relation.table.id: relation for relation in every}.values())
        session.rely_on(relations, compiled.views)
        await self.tables.lock(relations, effects.written)
        if compiled.target and self._deletes_every_row:
            count = f"SELECT count(*) FROM main.{quoted(compiled.target.name)}"
            [(rows,)] = await self.query(session, count, [], None)
            run = CapturedWrite(Result(changes=rows), total_changes=rows)
            outgrown, overwritten = [compiled.target], {compiled.target.name}
        else:
            await self.tables.load(relations)
            run, changes = await self._run_on_disk(parameters, room)
            outgrown = list(changes.outgrown.values())
            overwritten = {name for name, verb, _ in changes.counts if verb != apsw.SQLITE_INSERT}
        outgrown += await self.tables.scratch.run(self._make_fit, run, bool(outgrown))
        for relation in outgrown:
            if relation.name in overwritten:
                await self._report_overwritten(relation)
            await self._stage(relation)
        # This comes first, since a schema that proves stale has the statement run again.
        await self.tables.adopt()
        await self._buffer(list(run.tables.values()))
        return run

    @property
    def _deletes_every_row(self) -> bool:
        """Say whether it leaves an empty table and does nothing else, whatever the rows were."""
        statement, effects = self.compiled.statement, self.compiled.effects
        is_bare = find(statement.tokens, "WHERE", "RETURNING", "LIMIT") == len(statement.tokens)
        return statement.verb == "DELETE" and is_bare and not (effects.triggers or effects.linked)

    async def _run_on_disk(
        self, parameters: Parameters, room: int
    ) -> tuple[CapturedWrite, SpilledChanges]:
        """Leave the write's changes in the scratch database, and say which tables had too many."""
        session, compiled, scratch = self.session, self.compiled, self.tables.scratch
        if compiled.uses_sequences:
            await SequenceTable(session, self.sequences, scratch).load()
        ids = SpilledIds(session, self.sequences)
        keys = SpilledKeys(session, scratch, compiled.effects)
        await ids.open(scratch, compiled.effects.written)
        await keys.open()
        unlogged = compiled.target if self.fills_target else None
        changes = await scratch.run(SpilledChanges, scratch, ids, unlogged)
        capture = await scratch.run(ChangeCapture, scratch, changes)
        conditions = Conditions(
            ids,
            session.cluster.limits,
            room,
            foreign_keys=bool(compiled.effects.linked),
            defer_foreign_keys=session.settings.defer_foreign_keys,
            is_undone=False,
        )
        attempt = partial(self._attempt, capture, parameters, conditions, Chance())
        # SQLite counts no changes of a statement whose first trigger fails, even if they stand.
        may_fail_uncounted = compiled.effects.may_fail_partly and bool(compiled.effects.triggers)
        before = await scratch.run(self._digest) if may_fail_uncounted else None
        while True:
            with session.progress.phase("changing") as changes.phase:
                run = await scratch.run(attempt)
            if isinstance(run.failure, TooLarge) or not await ids.top_up(bool(run.failure)):
                break
        is_in_doubt = isinstance(run.failure, ConstraintViolation) and not run.is_kept
        if may_fail_uncounted and is_in_doubt and changes.outgrown:
            run.is_kept = await scratch.run(self._digest) != before
        if run.failure and not run.is_kept:
            raise run.failure
        for table in run.tables.values():
            await scratch.run(check_rows, table, session.cluster.limits, False)
        keys.refuse_unchosen_actions(changes)
        await keys.defer_new_orphans(self.query)
        await ids.note_written(scratch)
        target = compiled.target
        if target and target.rowid_slot is not None:
            inserted = changes.counts[target.name, apsw.SQLITE_INSERT, False]
            run.result.last_insert_id = scratch.connection.last_insert_rowid() if inserted else None
        return run, changes

    def _attempt(
        self, capture: ChangeCapture, parameters: Parameters, conditions: Conditions, chance: Chance
    ) -> CapturedWrite:
        scratch = self.tables.scratch
        if scratch.connection.in_transaction:
            scratch.execute("ROLLBACK")
        # Only a run that may be made again needs numbers that repeat. SQLite's own are faster.
        if isinstance(conditions.ids, SpilledIds) and conditions.ids.may_run_again:
            scratch.dice.start(chance)
        return capture.run(self.compiled, parameters, conditions)

    def _digest(self) -> int:
        """Return a hash of the rows that the write may change, whatever their order."""
        total, scratch, progress = 0, self.tables.scratch, self.session.progress
        for relation in self.compiled.effects.written:
            for row in scratch.rows_of(relation):
                total += xxh3_64_intdigest(repr(row).encode(), relation.table.id)
                progress.note_moved(ADVANCING_ROW_BYTES)
        return total

    def _make_fit(self, run: CapturedWrite, changes_schema: bool) -> list[Relation]:
        """Take out of a run the tables whose writes the transaction has no room for."""
        room, outgrown = self.session.transaction.room, list[Relation]()
        needs = {table: _room_for(written) for table, written in run.tables.items()}
        while True:
            # The schema's row needs some, and so do the statements that follow.
            share = 2 if changes_schema or outgrown else 1
            by_rows = share * sum(need.rows for need in needs.values()) > room.rows
            if not (by_rows or share * sum(need.size for need in needs.values()) > room.size):
                return outgrown
            others = [table for table in needs if table != KV.id]
            if not others:
                limit = "transaction_rows" if by_rows else "transaction_bytes"
                raise too_many_keys(self.session.cluster.limits, limit)
            largest = max(others, key=lambda t: needs[t].rows if by_rows else needs[t].size)
            outgrown.append(run.tables.pop(largest).relation)
            del needs[largest]

    async def _report_overwritten(self, relation: Relation) -> None:
        session, compiled = self.session, self.compiled
        is_own = compiled.target is relation or compiled.writes_a_view
        if session.tracker and is_own and (committed := session.as_committed(relation)):
            await session.tracker.note_rewriting(session.cluster, session.transaction, committed)

    async def _stage(self, relation: Relation) -> None:
        try:
            await self.tables.stage(relation)
        except DiskFull as failure:
            most = self.session.cluster.limits.transaction_rows
            raise DiskFull(
                f"{failure.message} A change to over {most:,} rows needs room for a new copy of "
                f"{relation.name}. To delete rows without that, use batches of fewer."
            ) from None

    async def _buffer(self, tables: list[TableWrite]) -> None:
        """Make the ordinary writes. Their scratch database must be free for a transaction."""
        session = self.session
        note_written_tables(session, [table.relation for table in tables])
        with self.pool.borrow(Purpose.WRITE, session.schema) as scratch:
            for table in sorted(tables, key=lambda table: table.relation.table.id):
                relation = table.relation
                span = Span(relation.table.id)
                await until_granted(partial(session.lock_span, span, relation.shards, True))
                await add_entries(session, scratch, table, restoring=False)
                await buffer_table(session, self.sequences, scratch, self.compiled, table)


def _room_for(table: TableWrite) -> Room:
    """Return at least what a table's writes will count for. An entry holds the key of its row."""
    size = total_size_of(table.writes.values()) + sum(map(len, keys_of(table.writes)))
    for entry, holders in table.entries.items():
        size += len(entry.key) + 2 * sum(len(holder.key) + 8 for holder in holders)
    return Room(len(table.writes), size)
