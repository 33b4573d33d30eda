"""Runs INSERT, UPDATE and DELETE in SQLite, and turns the changed rows into writes.

The scratch database has only the rows fetched for it. So after a run, whatever SQLite may have
looked for in the real tables is locked and read: the keys and unique values of the new rows, the
rows that triggers change, and parents and children. If that turns up a row, the statement is run
again with it. The last run is then the one that SQLite would have made with the whole tables.
"""

import asyncio
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice

from quorlite.coordinator.transaction import Outgrown, Transaction, too_large
from quorlite.protocol import limits
from quorlite.protocol.catalog import KV
from quorlite.protocol.errors import QuorliteError, TooLarge
from quorlite.protocol.items import Arrival, Item, Values, size_of
from quorlite.protocol.limits import Limits
from quorlite.query.analysis.compile import CompiledStatement
from quorlite.query.analysis.inline import INLINE_BYTES, INLINE_ROWS
from quorlite.query.execute.fetch import rows_by_key
from quorlite.query.execute.searcher import Searcher
from quorlite.query.execute.session import StatementSession
from quorlite.query.execute.unique_entries import entry_writes
from quorlite.query.matview.groups import OVERFLOW
from quorlite.query.parse.parameters import Parameters
from quorlite.query.schema.model import Relation
from quorlite.query.schema.row_keys import RowKeys
from quorlite.query.scratch.database import REUSABLE_BYTES, ScratchDatabase
from quorlite.query.scratch.dice import Chance
from quorlite.query.scratch.metering import FileMeter
from quorlite.query.scratch.spilling import too_much_on_disk
from quorlite.query.search.compile import SearchSql
from quorlite.query.write.change_capture import CapturedWrite, ChangeCapture, Conditions, TableWrite
from quorlite.query.write.children import Query
from quorlite.query.write.enforcement import Enforcement
from quorlite.query.write.firing import Rewrite
from quorlite.query.write.key_deadlines import keep_deadlines
from quorlite.query.write.new_ids import NewIds
from quorlite.query.write.row_checks import check_rows
from quorlite.query.write.sequences import Sequences
from quorlite.query.write.view_maintenance import defer_view_changes, write_view_changes

LISTENED_VALUES = 100
# A run whose temporary files are so many times `transaction_bytes` is stopped, and spilled.
FILE_BYTES_PER_BYTE = 4


@dataclass(frozen=True)
class Searching:
    """Holds what a write needs if it, or its triggers, read virtual tables."""

    searcher: Searcher
    sql: SearchSql
    rewrite: Rewrite | None


class Write:
    """Makes one write in a scratch database that has the rows which the statement itself reads."""

    def __init__(
        self,
        session: StatementSession,
        sequences: Sequences,
        scratch: ScratchDatabase,
        compiled: CompiledStatement,
        query: Query,
        loaded: set[Item],
        searching: Searching | None,
    ) -> None:
        """`loaded` names rows that the scratch database is known to have."""
        # These materialized views cannot be computed from the restored rows, for these reasons.
        self.failed_views: dict[int, str] = {}
        self._session = session
        self._sequences = sequences
        self._scratch = scratch
        self._compiled = compiled
        self._loaded = loaded
        self._loaded_bytes = 0
        self._is_lenient = False
        self._searching = searching
        # For a few rows, listening to SQLite costs less than reading them back.
        self._must_listen = bool(
            searching
            or not compiled.effects.only_adds
            or compiled.spares_disabled_columns
            or compiled.reads_schema
            or (compiled.inline and len(compiled.statement.parameters) < LISTENED_VALUES)
        )
        self._chance = Chance()
        self._ids = NewIds(session, sequences)
        self._keys: Enforcement | None = None
        if compiled.effects.linked:
            self._keys = Enforcement(session, scratch, compiled.effects, query, self._load)

    async def run(self, parameters: Parameters, room: int) -> CapturedWrite:
        """Run the write, and add its changes to the transaction unless it is only explained.

        This returns a run that has failed only if its changes are kept all the same.
        """
        session, compiled = self._session, self._compiled
        note_written_tables(session, compiled.effects.written)
        if compiled.target and compiled.insertion and compiled.insertion.ids:
            await self._ids.take(compiled.target, compiled.insertion.ids)
        run = await self._last_run(parameters, room)
        if self._keys:
            await self._keys.refuse_unchosen_actions()
        if run.failure and not run.is_kept:
            raise run.failure
        for table in run.tables.values():
            if table.entries:
                await add_entries(session, self._scratch, table, compiled.statement.restoring)
        if compiled.may_spill:
            await self._check_room(run)
        if not compiled.statement.explain:
            try:
                await self._buffer(run)
            except Outgrown as failure:
                # Having written some of its rows, it must not be run again.
                raise TooLarge(failure.message, failure.limit) from None
        return run

    async def _buffer(self, run: CapturedWrite) -> None:
        session, scratch = self._session, self._scratch
        if self._keys:
            self._keys.judge()
        for table in run.tables.values():
            self._ids.note_written(table, bool(run.failure))
            failed = await buffer_table(session, self._sequences, scratch, self._compiled, table)
            self.failed_views = failed or self.failed_views
        if session.transaction.arrivals.unchecked:
            await session.transaction.lock_arrivals()

    async def _last_run(self, parameters: Parameters, room: int) -> CapturedWrite:
        """Run the write until it has had every row that it looks for."""
        searching, attempt = self._searching, partial(self._attempt, parameters, room)
        misled = 0
        while True:
            if searching:
                run = await searching.searcher.settle(searching.sql, attempt, self._lacks_ids)
            else:
                run = await self._scratch.run(attempt)
            if self._compiled.may_spill and not run.failure:
                await self._check_room(run)
            if await self._ids.top_up(run.tables, bool(run.failure and not run.is_kept)):
                continue
            lacked = bool(searching) and self._load_wanted()
            # Parents come first, or a child could hold a range that its parent's deleter waits for.
            lacked = lacked or bool(self._keys and await self._keys.fetch(run))
            for table in () if lacked else run.tables.values():
                if table.possible_conflicts:
                    lacked |= await self._fetch_conflicts(table, bool(run.failure))
            await self._session.verify()
            if not (lacked or self._is_lenient):
                return run
            # A trigger may stop each run for want of one more row. A lenient run finds them all.
            misled += bool(lacked and run.failure and self._compiled.effects.triggers)
            self._is_lenient = lacked and misled > 1

    async def _check_room(self, run: CapturedWrite) -> None:
        """Stop a write that is to be spilled, before it locks or buffers what would not fit."""
        check, writes = (
            self._session.transaction.check_room_for,
            [t.writes for t in run.tables.values()],
        )
        if sum(map(len, writes)) > 20 * limits.SLICE_ROWS:
            await self._scratch.run(check, writes)
        else:
            check(writes)

    def _capture(self, parameters: Parameters, room: int) -> CapturedWrite:
        session, keys, compiled = self._session, self._keys, self._compiled
        # A search has started its own. With new numbers, a run might miss another row each time.
        if not self._searching:
            self._scratch.dice.start(self._chance)
        conditions = Conditions(
            self._ids.draws,
            session.cluster.limits,
            room,
            self._searching.rewrite if self._searching else None,
            bool(keys and keys.is_native),
            session.settings.defer_foreign_keys,
            self._is_lenient,
            keys.inspect if keys else None,
        )
        capture = ChangeCapture.of(self._scratch)
        if self._must_listen or conditions.foreign_keys:
            return capture.run(compiled, parameters, conditions)
        run = capture.run_unheard(compiled, parameters, conditions)
        self._must_listen = run is None
        return run or self._capture(parameters, room)

    def _attempt(self, parameters: Parameters, room: int) -> CapturedWrite:
        session, keys, compiled = self._session, self._keys, self._compiled
        if compiled.may_spill:
            with _file_meter(session.cluster.limits, compiled):
                run = self._capture(parameters, room)
        else:
            run = self._capture(parameters, room)
        try:
            for table in run.tables.values() if run.is_kept or not run.failure else ():
                check_rows(table, session.cluster.limits, compiled.statement.restoring)
        except QuorliteError as failure:
            run = CapturedWrite(failure=failure)
        if isinstance(run.failure, TooLarge):
            # A runaway write may have drawn very many ids, which would not help it.
            self._ids.draws.start_over()
        if keys:
            keys.note(run)
        return run

    def _lacks_ids(self, run: CapturedWrite) -> bool:
        return self._ids.draws.ran_short

    def _load_wanted(self) -> bool:
        assert self._searching
        by_table: dict[int, dict[Item, Values]] = {}
        for item, row in self._searching.searcher.wanted.items():
            by_table.setdefault(item.table, {})[item] = row
        relations = self._session.schema.by_id
        return sum(self._load(relations[table], rows) for table, rows in by_table.items()) > 0

    def _load(self, relation: Relation, rows: Mapping[Item, Values]) -> bool:
        """Have locked rows loaded before the next run, and say whether the last one lacked any."""
        scratch, new = self._scratch, [r for item, r in rows.items() if item not in self._loaded]
        self._loaded.update(rows)
        self._loaded_bytes += sum(map(size_of, new))
        scratch.reusable &= self._loaded_bytes < REUSABLE_BYTES
        if self._loaded_bytes >= INLINE_BYTES or len(new) > INLINE_ROWS:
            scratch.leave_loop()
        if new:
            scratch.defer(scratch.load_whole, relation, new)
        return bool(new)

    async def _fetch_conflicts(self, table: TableWrite, has_failed: bool) -> bool:
        """Fetch the rows that a table's new ones conflict with, and say whether to run again."""
        session, txn, items = self._session, self._session.transaction, [*table.possible_conflicts]
        is_bulk = self._compiled.effects.only_adds and len(items) > limits.SLICE_ROWS // 5
        if txn.may_guess and is_bulk and not has_failed:
            await session.verify({table.relation.table.id: items[0].shard})
            items = txn.guess_absent(items)
        elif not txn.convoy:
            arrivals: dict[Item, Arrival | None] = {}
            for count, item in enumerate(items, 1):
                if row := table.writes.get(item):
                    arrivals[item] = txn.arrival_of(item, row)
                if count % limits.SLICE_ROWS == 0:
                    await asyncio.sleep(0)
            session.arrivals = arrivals
        elif self._compiled.statement.verb == "INSERT":
            # Assuming that the keys are free saves a round. If not, the members run alone.
            for item in items:
                if not (txn.has_read(item) or txn.wrote(item)):
                    txn.suppose_absent(item)
        # One holder shows that a value is taken, and lets SQLite keep the constraint.
        found = await rows_by_key(session, table.relation, items, True, most_holders=1)
        rows = {item: row for item, row in found.items() if row}
        is_taken = await self._ids.drop_if_taken(table, rows.values())
        return (bool(rows) and self._load(table.relation, rows)) or is_taken


def _file_meter(allowed: Limits, compiled: CompiledStatement) -> FileMeter:
    """Return the bound on a run's temporary files, in which SQLite may first gather its rows."""
    if compiled.target and compiled.target.table.id == KV.id:
        return FileMeter(allowed.spill_bytes, partial(too_much_on_disk, allowed))
    most = min(FILE_BYTES_PER_BYTE * allowed.transaction_bytes, allowed.spill_bytes)
    return FileMeter(most, partial(too_large, allowed, "transaction_bytes"))


def note_written_tables(session: StatementSession, relations: Iterable[Relation]) -> None:
    """Tell the transaction of these tables' indexes and hidden tables, before it locks any row."""
    txn = session.transaction
    for relation in relations:
        _note_indexes(txn, relation)
        for unique in relation.uniques:
            txn.uncounted.add(unique.table.id)
        if relation.table.id in session.schema.views_by_base:
            for view in session.schema.working_views(relation):
                _note_indexes(txn, view)


async def add_entries(
    session: StatementSession, scratch: ScratchDatabase, table: TableWrite, restoring: bool
) -> None:
    """Lock the unique entries that a run has changed, and add their writes to the table's."""
    confirm = None if restoring else partial(_true_holders, session, scratch, table.relation)
    table.writes |= await entry_writes(session, table.relation, table.entries, confirm)


async def buffer_table(
    session: StatementSession,
    sequences: Sequences,
    scratch: ScratchDatabase,
    compiled: CompiledStatement,
    table: TableWrite,
) -> dict[int, str]:
    """Add what a run did to one table to the transaction, with its changes to views.

    Return the reason for each materialized view that cannot be computed from restored rows.
    """
    relation, failed = table.relation, dict[int, str]()
    if relation.table.id in session.schema.views_by_base:
        if compiled.statement.restoring and not table.removed:
            failed, overflows = await write_view_changes(
                session, sequences, scratch, relation, table.added
            )
            failed |= {view: OVERFLOW for view, n in overflows.items() if n}
        else:
            await defer_view_changes(session, sequences, scratch, relation, table)
    if table.earlier_keys:
        await keep_deadlines(session, table)
    # What a trigger writes to another table follows from rows that it has read itself.
    is_own = compiled.target is relation or compiled.writes_a_view
    if session.tracker and is_own and (committed := session.as_committed(relation)):
        items = table.writes if committed is relation else map(committed.item, table.removed)
        await session.tracker.note_writes(session.cluster, session.transaction, committed, items)
    await buffer_writes(session, relation, table.writes)
    return failed


async def _true_holders(
    session: StatementSession,
    scratch: ScratchDatabase,
    relation: Relation,
    entry: Item,
    named: list[Item],
) -> list[Item]:
    """Return the named rows that do have the entry's value, so a wrong entry refuses nothing."""
    rows = await session.read(relation, named, exclusive=True)

    def holders() -> list[Item]:
        with closing(RowKeys(relation, relation.uniques)) as keys:
            found = zip(named, rows, strict=True)
            return [
                item for item, row in found if row and entry in keys.items(relation.padded(row))
            ]

    return await scratch.run(holders)


async def buffer_writes(
    session: StatementSession, relation: Relation, writes: dict[Item, Values | None]
) -> None:
    """Add rows and unique entries to the transaction's writes. They must be locked already."""
    txn = session.transaction
    if relation.table.id != KV.id:
        _note_indexes(txn, relation)
        txn.tables[relation.table.id] = relation.table
        for unique in relation.uniques:
            txn.tables[unique.table.id] = unique.table
    remaining, at_once = iter(writes.items()), 20 * limits.SLICE_ROWS
    while len(some := dict(islice(remaining, at_once))) == at_once:
        txn.write_all(some)
        await asyncio.sleep(0)
    txn.write_all(some)


def _note_indexes(txn: Transaction, relation: Relation) -> None:
    if relation.table.id != KV.id:
        txn.arrivals.indexed[relation.table.id] = relation.indexed_slots
