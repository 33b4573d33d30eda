"""Runs a statement on virtual tables, fetching what each run misses until one misses nothing.

A snapshot's rows are true as they are fetched. A transaction then locks what the last run used,
and runs again if any of it has changed. Past a budget of rows this raises `NeedsBulk`.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial

from quorlite.coordinator.transaction import MOST_RANGE_ROWS, Transaction
from quorlite.nodes.index_reads import Unindexed
from quorlite.protocol import limits
from quorlite.protocol.errors import DataLost, QuorliteError
from quorlite.protocol.items import Item, Row, Span, Values, size_of, total_size_of
from quorlite.protocol.messages import RangeRead, ReadRanges
from quorlite.protocol.runtime import Result
from quorlite.protocol.sql_values import SqlValue
from quorlite.query.analysis.compile import CompiledStatement
from quorlite.query.analysis.inline import INLINE_BYTES, INLINE_SEARCH_ROWS
from quorlite.query.execute.search_locks import SearchLocks, merged_spans
from quorlite.query.execute.session import StatementSession
from quorlite.query.schema.model import Relation
from quorlite.query.scratch.database import REUSABLE_BYTES
from quorlite.query.scratch.dice import Chance
from quorlite.query.search.compile import SearchSql
from quorlite.query.search.database import SearchDatabase
from quorlite.query.search.known_rows import (
    FREE_STEPS,
    STEPS_PER_ROW,
    KnownRows,
    NeedsBulk,
    RangeUse,
    Run,
)
from quorlite.replication.placement import Group
from quorlite.replication.ranges import read_ranges

# A statement may fetch this many rows before a bulk plan is considered.
FREE_ROWS = 1000
MOST_BYTES = 32 * limits.MIB
MOST_FETCHES = 100
# A loop that may stop early and has no LIMIT begins with this many rows. Later pages grow.
FIRST_PAGE, NEXT_PAGE, PAGE_GROWTH = 4, 32, 3
# Others may lock the first rows of a queue between this node's reading and locking them.
SPARE_ROWS = 6


class Searcher:
    """Holds what one statement has fetched and locked, over all its runs."""

    def __init__(
        self,
        session: StatementSession,
        compiled: CompiledStatement,
        database: SearchDatabase,
        claims: tuple[SearchSql, Sequence[SqlValue]] | None,
        first_rows: int,
        worth_in_rows: Callable[[], Awaitable[int]],
    ) -> None:
        """`worth_in_rows` says how many rows may be fetched before the bulk plan is cheaper."""
        self.tables: dict[int, KnownRows] = {}
        # In the last run that counted, triggers looked for these rows in order to change them.
        self.wanted: dict[Item, Values] = {}
        self._session = session
        self._compiled = compiled
        self._database = database
        self._claims = claims
        self._first_rows = first_rows
        self._worth_in_rows = worth_in_rows
        self._chance = Chance()
        self._locks: dict[int, SearchLocks] = {}
        # The tables that are not locked row by row are read as of this version.
        self._at = 0
        self._rows = self._bytes = self._fetches = 0
        self._budget = min(FREE_ROWS + 3 * first_rows, MOST_RANGE_ROWS)
        self._budget_is_final = False

    async def open(self) -> None:
        """Find out how each table is to be read."""
        session, compiled, txn = self._session, self._compiled, self._session.txn
        whole: list[Relation] = []
        for relation in compiled.relations:
            table = relation.table.id
            await session.flush_view_changes(table)
            if not isinstance(txn, Transaction):
                self.tables[table] = KnownRows(relation, {}, None, is_new=False)
                continue
            in_order = partial(txn.written_in_order, table) if txn.has_writes else None
            is_new = table in session.context.created
            known = self.tables[table] = KnownRows(relation, txn.written(), in_order, is_new)
            exclusive, wait = table in compiled.exclusive, table not in compiled.nowait
            too_many = txn.should_lock_tables and compiled.statement.waits_for_locks
            if too_many or txn.holds(Span(table), exclusive):
                whole.append(relation)
            elif not is_new:
                self._locks[table] = SearchLocks(session, known, exclusive, wait)
        if whole:
            await session.verify()
        for relation in whole:
            table = relation.table.id
            await session.lock_span(Span(table), relation.shards, table in compiled.exclusive)
        if whole or not isinstance(txn, Transaction):
            self._at = await session.version()

    async def settle(
        self,
        sql: SearchSql,
        job: Callable[[], Result],
        is_trial: Callable[[Result], bool] | None = None,
    ) -> Result:
        """Run a job that executes `sql` until a run counts, and give that run's result or error.

        A result that `is_trial` is given at once, with nothing fetched or locked for it.
        """
        while True:
            if self._database.is_on_loop and not self._has_few_rows():
                self._database.leave_loop()
            run, failure = Run(self.tables, FREE_STEPS + STEPS_PER_ROW * self._rows), None
            try:
                result = await self._database.run(self._attempt, sql, job, run)
            except QuorliteError as error:
                # It may be for want of a row, or about one that has changed.
                failure = error
            if not failure and is_trial and is_trial(result):
                return result
            if await self._stands(run):
                break
        used = (item for item in run.items_of(run.wanted) if item in run.uses[item.table].items)
        self.wanted = {item: self.tables[item.table].values_of(item) or () for item in used}
        if failure:
            raise failure
        return result

    async def load_targets(self, finder: SearchSql, values: Sequence[SqlValue]) -> set[Item]:
        """Find the rows that a write changes, load them into the real table, and return them."""
        database, target = self._database, self._compiled.target
        assert target

        def find() -> list[Item]:
            with database.guarded():
                handles = {row[0] for row in database.execute(finder.sql, finder.bindings(values))}
            return database.module.run.items_of(handles)

        items = await self.settle(finder, find)
        rows = [self.tables[target.table.id].values_of(item) or () for item in items]
        database.chosen = {tuple(row[slot] for slot in target.identity) for row in rows}
        database.reusable &= sum(map(size_of, rows)) < REUSABLE_BYTES
        if rows:
            database.defer(database.load_whole, target, rows)
        return set(items)

    def _has_few_rows(self) -> bool:
        """Say whether a run can meet so few rows, and so small, that it may hold the event loop."""
        txn = self._session.txn
        written = txn.written() if isinstance(txn, Transaction) else {}
        fetched = [known.rows for known in self.tables.values()]
        if len(written) + sum(map(len, fetched)) > INLINE_SEARCH_ROWS:
            return False
        rows = [row.values for rows in fetched for row in rows.values()]
        return total_size_of([*rows, *written.values()]) < INLINE_BYTES

    def _attempt(self, sql: SearchSql, job: Callable[[], Result], run: Run) -> Result:
        database = self._database
        database.begin(run, self._chance)
        try:
            if self._claims and any(access.skipping for access, _ in sql.loops):
                claims, values = self._claims
                database.module.hints, database.module.stoppable = claims.hints, claims.stoppable
                with database.guarded():
                    rows = database.execute(claims.sql, claims.bindings(values)).fetchall()
                run.claim({handle for row in rows for handle in row[-claims.handles :]})
            database.module.hints, database.module.stoppable = sql.hints, sql.stoppable
            return job()
        finally:
            self._database.end()

    async def _stands(self, run: Run) -> bool:
        """Say whether a run counts. If it does not, get what the next one needs."""
        try:
            if not run.misses:
                return await self._confirm(run)
            await self._fetch(run)
        except Unindexed:
            raise NeedsBulk("the replicas cannot search an index yet", passing=True) from None
        except DataLost:
            raise NeedsBulk("some replicas have lost a row", passing=True) from None
        return False

    async def _confirm(self, run: Run) -> bool:
        """Make sure of what a run that missed nothing has used, and say whether the run stands."""
        session = self._session
        locked = [(locks, run.uses[t]) for t, locks in self._locks.items() if t in run.uses]
        for locks, use in locked:
            if not await locks.take_or_skip(use):
                return False
        for locks, use in locked:
            if not await locks.take(use):
                return False
        await session.verify()
        for table, use in run.uses.items() if session.records_reads else ():
            session.note_rows({item: self.tables[table].row_of(item) for item in use.items})
            for shards, spans in merged_spans(table, use.ranges).items():
                session.note_spans(spans, shards)
        return True

    async def _fetch(self, run: Run) -> None:
        """Fetch, in one round if it fits, what a run has missed."""
        wanted = sum(len(use.missing_items) + len(use.missing_ranges) for use in run.uses.values())
        self._fetches += 1
        if self._fetches > MOST_FETCHES:
            raise NeedsBulk("it takes too many rounds", passing=True)
        await self._check_budget(wanted)
        fetches: list[Awaitable[int]] = []
        for table, use in run.uses.items():
            known = self.tables[table]
            if use.missing_items:
                fetches.append(self._fetch_items(known, list(use.missing_items)))
            batches: dict[tuple[tuple[Group, ...], bool], dict[RangeRead, None]] = {}
            for missing in use.missing_ranges:
                groups = tuple(self._session.cluster.placement.groups_of(missing.shards))
                batch = batches.setdefault((groups, missing.skipping), {})
                batch[RangeRead(missing.span_in(table), missing.reverse, self._page(missing))] = (
                    None
                )
            for (groups, skipping), batch in batches.items():
                fetches.append(self._fetch_ranges(known, list(batch), groups, skipping))
        session = self._session
        rounds = session.rounds
        # A transaction's markers are locked along with its first rows.
        checks = [] if isinstance(session.txn, Transaction) else [session.verify()]
        outcomes = await asyncio.gather(*checks, *fetches, return_exceptions=True)
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome
        session.rounds = rounds + max(each for each in outcomes if isinstance(each, int))

    async def _check_budget(self, wanted: int) -> None:
        if self._rows + wanted > self._budget and not self._budget_is_final:
            self._budget, self._budget_is_final = await self._worth_in_rows(), True
        if self._rows + wanted > self._budget or self._bytes > MOST_BYTES:
            raise NeedsBulk("it reads many rows")

    def _page(self, missing: RangeUse) -> int:
        if missing.rows_before is None:
            return self._budget + 1
        if missing.rows_before:
            return max(PAGE_GROWTH * missing.rows_before, NEXT_PAGE)
        return min(self._first_rows or FIRST_PAGE, self._budget) + SPARE_ROWS * missing.skipping

    def _version_of(self, known: KnownRows) -> int | None:
        return None if known.relation.table.id in self._locks else self._at

    async def _fetch_items(self, known: KnownRows, items: list[Item]) -> int:
        """Fetch rows by key, and return the rounds that it took."""
        session, rounds = self._session, 0
        while items and self._bytes <= MOST_BYTES:
            batch, items = items[: limits.SLICE_ROWS], items[limits.SLICE_ROWS :]
            at = self._version_of(known)
            rows = await asyncio.gather(*[session.cluster.reads.item(item, at) for item in batch])
            session.count_traffic(batch, rows)
            self._take_in(known, zip(batch, rows, strict=True))
            rounds += 1
        return rounds

    async def _fetch_ranges(
        self, known: KnownRows, ranges: list[RangeRead], groups: tuple[Group, ...], skipping: bool
    ) -> int:
        """Fetch a page of each range, as far as the budget goes, and return the rounds."""
        session, cluster, rounds = self._session, self._session.cluster, 0
        skipper = session.transaction.id if skipping else None
        relation, name = known.relation, cluster.peers.name
        slots = sorted(
            relation.indexed_slots.union(
                self._compiled.slots.get(relation.table.id, relation.slots)
            )
        )
        held = [shard for shard in relation.shards if name in cluster.placement.group_of[shard]]
        while ranges and not (rounds and (self._rows > self._budget or self._bytes > MOST_BYTES)):
            request = ReadRanges(
                ranges[: limits.SLICE_ROWS], self._version_of(known), slots, name, held, skipper
            )
            found = await read_ranges(
                cluster.peers, cluster.placement, cluster.reads, request, groups
            )
            for span in found.covered:
                known.covered[span.ordering, skipping].add(span.low, span.end)
            self._take_in(known, found.rows.items())
            known.skipped |= found.skipped
            session.bytes_moved += found.bytes_moved
            ranges, rounds = ranges[len(found.covered) :], rounds + found.rounds
        return rounds

    def _take_in(self, known: KnownRows, rows: Iterable[tuple[Item, Row]]) -> None:
        locks = self._locks.get(known.relation.table.id)
        for item, row in rows:
            self._rows += 1
            self._bytes += size_of(row.values)
            self._session.rows_read += row.values is not None
            if not (locks and item in locks.items):
                known.put(item, row)
