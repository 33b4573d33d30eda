"""Tests a table's rows against a new constraint, and fills its unique entries, while writers go on.

The rows are read a page at a time, without locks. After each page the logs give the rows before it
that have changed since, and those are done again. So the work so far is always exactly that of one
snapshot. Only the last such step locks the table, which makes the whole as if done under that lock.

Writers know nothing of this, and nothing is seen until the transaction commits. An error too must
rest on locks, so the rows that seem to be at fault are locked and tested once more.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, nullcontext

from msgspec.structs import replace

from quorlite.coordinator.snapshot import Snapshot
from quorlite.coordinator.transaction import lost_locks
from quorlite.protocol import limits
from quorlite.protocol.errors import ConstraintViolation, SnapshotTooOld, SqlError
from quorlite.protocol.items import Item, Span, Values, size_of
from quorlite.protocol.slices import in_slices
from quorlite.query.execute.row_count import find_total
from quorlite.query.execute.session import StatementSession
from quorlite.query.execute.table_pages import table_page
from quorlite.query.execute.unique_entries import EntryChanges, entry_changes, merged_entries
from quorlite.query.parse.tokens import folded
from quorlite.query.schema.model import Relation, Schema, Unique
from quorlite.query.scratch.database import Purpose, ScratchDatabase, ScratchPool
from quorlite.query.scratch.spilling import SpillDatabase
from quorlite.query.write.new_entries import NewEntries, SharedValue
from quorlite.query.write.whole_tables import on_disk
from quorlite.replication.history import changes_between

PAGE_ROWS = 4 * limits.SLICE_ROWS
# After so many starts that writers have spoiled, the table is locked throughout.
UNLOCKED_STARTS = 3
# The work stops to catch up, once they have left more to do after so many pages in a row.
MOST_GAINS = 4
# Rows that have changed are read by key, as many as would have this size if all were the widest.
CHANGED_BYTES = 16 * limits.MIB

# It runs the change of schema in a database that has some of the rows, and raises if that fails.
Test = Callable[[ScratchDatabase], None]
Rows = Mapping[Item, Values | None]
_AT_FAULT = (ConstraintViolation, SqlError)


class _StartOver(Exception):
    """Rows that were at fault have been mended since, by a writer."""


def added_uniques(was: Relation, now: Relation) -> list[Unique]:
    known = {unique.table.id for unique in was.uniques}
    return [unique for unique in now.uniques if unique.table.id not in known]


class Validation:
    """Takes one table through a change. Call `get_ahead`, lock its markers, and call `finish`."""

    def __init__(
        self,
        session: StatementSession,
        pool: ScratchPool,
        was: Relation,
        now: Relation,
        test: Test | None,
        new_id: Callable[[], int],
        files: ExitStack,
    ) -> None:
        """`files` keeps its temporary files, and must stay open until it has finished."""
        self._session = session
        self._pool = pool
        self._was = was
        self._test = test
        self._new_id = new_id
        self._files = files.enter_context(ExitStack())
        self._uniques = added_uniques(was, now)
        self._subject = self._subject_of(was, now)
        self._span = Span(was.table.id)
        name, schema = folded(was.name), session.schema
        own = (schema.definitions[place] for place in schema.places_of[name])
        definitions = tuple(each for each in own if each.type != "trigger")
        self._schema = Schema(schema.revision, definitions, {name: was}, {})
        self._own_writes: Rows = {}
        self._starts, self._widest = 0, 1
        self._start()

    def is_for(self, was: Relation, now: Relation) -> bool:
        """Say whether its work holds for the same statement on the session's present schema."""
        return self._subject == self._subject_of(was, now)

    async def get_ahead(self) -> None:
        """Do without locks all that can be, or raise the error of a row that is at fault."""
        while self._starts <= UNLOCKED_STARTS:
            try:
                is_done = await self._scan(is_locked=False)
                behind = math.inf
                # Writers that outrun it have to wait for the rest.
                while limits.SLICE_ROWS < (changed := await self._catch_up()) < behind:
                    behind = changed
                if is_done or changed > limits.SLICE_ROWS:
                    return
            except (_StartOver, SnapshotTooOld):
                self._start()

    async def finish(self, now: Relation) -> Relation:
        """Lock the table, do the rest, and return the relation with its new entries."""
        # The markers keep writers out too, but only a range's lock is vouched for at prepare.
        await self._session.lock_span(self._span, self._was.shards, exclusive=False)
        try:
            await self._catch_up()
        except (_StartOver, SnapshotTooOld):
            self._start()
        try:
            await self._scan(is_locked=True)
        except _StartOver:
            raise lost_locks() from None
        await self._entries.hand_over()
        ids = {unique.name: unique.table.id for unique in self._keyed.uniques}
        uniques = (_in_table(each, ids.get(each.name, each.table.id)) for each in now.uniques)
        return replace(now, uniques=tuple(uniques))

    def discard(self) -> None:
        """Give up its temporary files. Any staged entries are left to be swept."""
        self._files.close()

    def _subject_of(self, was: Relation, now: Relation) -> object:
        uniques = [(u.name, u.parts, u.terms, u.where) for u in added_uniques(was, now)]
        sql = self._session.schema.sql_of[folded(was.name)]
        return was.table.id, was.table.columns, sql, uniques

    def _start(self) -> None:
        """Begin with nothing done."""
        self._starts += 1
        uniques = tuple(_in_table(unique, self._new_id()) for unique in self._uniques)
        self._keyed = replace(self._was, uniques=uniques)
        self.discard()
        self._entries = NewEntries(self._session, self._keyed, self._on_disk)
        # The rows before this key are done, as of this version. None is past the last row.
        self._next_key: bytes | None = b""
        self._version = self._rows_done = 0

    def _on_disk(self) -> SpillDatabase:
        return self._files.enter_context(on_disk(self._session, self._pool, self._schema))

    async def _scan(self, is_locked: bool) -> bool:
        """Do the work that is left, or return False if writers keep gaining on it."""
        behind, gains = PAGE_ROWS, 0

        async def keeps_up() -> bool:
            nonlocal behind, gains
            if not is_locked:
                changed = await self._catch_up()
                behind, gains = max(changed, PAGE_ROWS), (gains + 1) * (changed > behind)
            return gains < MOST_GAINS

        session, cluster, was = self._session, self._session.cluster, self._was
        if self._next_key == b"":
            await self._take_own_writes()
        with session.progress.phase("checking") as phase, ExitStack() as counting:
            phase.rows = self._rows_done
            while self._next_key is not None:
                if is_locked or not self._next_key:
                    self._version = await cluster.council.snapshot()
                elif not await keeps_up():
                    return False
                page, next_key = await table_page(
                    cluster, was, self._version, self._next_key, PAGE_ROWS
                )
                if next_key and not self._next_key:
                    count = find_total(cluster, was, self._version, phase)
                    counting.callback(cluster.supervisor.spawn(count).cancel)
                own = self._own_writes
                await self._take({}, {c.item: c.row.values for c in page if c.item not in own})
                phase.advance(len(page))
                # A page is as much work if its rows are few and wide, or have all been deleted.
                session.progress.note_moved(limits.SLICE_BYTES)
                self._next_key, self._rows_done = next_key, phase.rows
        with session.progress.phase("writing", self._entries.unstaged) as phase:
            while True:
                # The sort may take longer than history is kept.
                hold = cluster.holds.holding(f"sort {session.transaction.id}", self._version)
                with hold if self._version else nullcontext():
                    if not (staged := await self._stage_some()):
                        return True
                    phase.advance(staged)
                    if not await keeps_up():
                        return False

    async def _stage_some(self) -> int:
        try:
            return await self._entries.stage_some()
        except SharedValue as shared:
            await self._confirm_fault(await self._read(shared.holders, self._version))
            raise _StartOver from None

    async def _take_own_writes(self) -> None:
        """Do the rows that the transaction has written, which stand in for any stored ones."""
        session, was = self._session, self._was
        await session.flush_view_changes(was.table.id)
        self._own_writes = {write.item: write.values for write in session.own_writes(was)}
        with session.progress.phase("checking", len(self._own_writes)) as phase:
            async for some in in_slices(self._own_writes.items()):
                await self._take({}, dict(some))
                phase.advance(len(some))
        if was.table.id in session.context.created:
            self._next_key = None

    async def _catch_up(self) -> int:
        """Bring the rows that are done up to a new snapshot, and count their changes."""
        cluster = self._session.cluster
        if not self._version:
            return 0
        before, self._version = self._version, await cluster.council.snapshot()
        done = Span(self._span.table, b"", self._next_key)
        groups = cluster.placement.groups_of(self._was.shards)
        pages = changes_between(cluster.peers, done, groups, before, self._version)
        with self._session.progress.phase("catching up") as phase:
            async for changes, _ in pages:
                self._note_sizes(change.row.values for change in changes)
                changed = {c.item: None for c in changes if c.item not in self._own_writes}
                items, at_once = list(changed), min(CHANGED_BYTES // self._widest + 1, PAGE_ROWS)
                for start in range(0, len(items), at_once):
                    some = items[start : start + at_once]
                    old = await self._read(some, before) if self._uniques else {}
                    await self._take(old, await self._read(some, self._version))
                    phase.advance(len(some))
        return phase.rows

    def _note_sizes(self, rows: Iterable[Values | None]) -> None:
        self._widest = max(self._widest, max(map(size_of, rows), default=0))

    async def _read(self, items: Sequence[Item], version: int) -> Rows:
        own = self._own_writes
        stored = [item for item in items if item not in own]
        rows = await Snapshot(self._session.cluster, version).read_many(stored)
        found = {item: row.values for item, row in zip(stored, rows, strict=True)}
        return {item: own[item] if item in own else found[item] for item in items}

    async def _take(self, old: Rows, new: Rows) -> None:
        """Test some rows, and put their entries in the place of those that they had."""
        suspects = list(new)
        changes = await self._changes(old, new)

        async def true_holders(entry: Item, named: list[Item]) -> list[Item]:
            # A row may be done twice, and may give up the value in a change that is still to come.
            others = [item for item in named if not changes[entry].get(item)]
            rows = await self._read(others, self._version)
            holders = list((await self._changes({}, rows)).get(entry, ()))
            suspects.extend(holders)
            return holders

        try:
            await self._run_test(new)
            await self._entries.change(changes, true_holders)
        except _AT_FAULT:
            await self._confirm_fault(await self._read(suspects, self._version))
            raise _StartOver from None

    async def _changes(self, old: Rows, new: Rows) -> EntryChanges:
        def work_out() -> EntryChanges:
            self._note_sizes(new.values())
            return entry_changes(self._keyed, self._live(old), self._live(new))

        return await self._pool.workers.start(work_out) if old or new else {}

    def _live(self, rows: Rows) -> list[Values]:
        return [self._was.padded(row) for row in rows.values() if row]

    async def _run_test(self, rows: Rows) -> None:
        if self._test and (live := self._live(rows)):
            with self._pool.borrow(Purpose.COMPILE, self._schema) as scratch:
                scratch.reusable = False
                scratch.defer(scratch.load_whole, self._was, live)
                await scratch.run(self._test, scratch)

    async def _confirm_fault(self, suspects: Rows) -> None:
        """Lock the few rows that are at fault, and raise their error if they still are."""
        session, items = self._session, await self._culprits(suspects)
        session.rely_on([self._was], [])
        rows = dict(zip(items, await session.read(self._was, items, False), strict=True))
        await self._run_test(rows)
        changes = await self._changes({}, rows)
        await merged_entries(self._keyed, changes, dict.fromkeys(changes), _all_of)

    async def _culprits(self, rows: Rows) -> list[Item]:
        """Return two rows that share a value, or else one that fails the test."""
        for holders in (await self._changes({}, rows)).values():
            if len(holders) > 1:
                return list(holders)[:2]
        items = list(rows)
        while half := items[: len(items) // 2]:
            try:
                await self._run_test({item: rows[item] for item in half})
                items = items[len(half) :]
            except _AT_FAULT:
                items = half
        return items


async def _all_of(_: Item, named: list[Item]) -> list[Item]:
    return named


def _in_table(unique: Unique, table_id: int) -> Unique:
    return replace(unique, table=replace(unique.table, id=table_id))
