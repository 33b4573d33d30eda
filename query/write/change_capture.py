"""Runs a write in a scratch database, and sums up what it did to each table.

The run is usually rolled back, so that it can be made again once more rows have been fetched.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import closing
from itertools import repeat

from msgspec import Struct, field

from quorlite.coordinator.outcome import TransactionViolation
from quorlite.coordinator.transaction import too_large
from quorlite.nodes.sqlite import define
from quorlite.protocol.catalog import KV
from quorlite.protocol.errors import (
    ConstraintViolation,
    DiskFull,
    QuorliteError,
    SqlError,
    TooLarge,
)
from quorlite.protocol.items import Item, Values
from quorlite.protocol.limits import Limits
from quorlite.query.analysis.compile import CompiledStatement
from quorlite.query.analysis.rowids import NEXT_ID
from quorlite.query.execute.unique_entries import EntryChanges, count_holder
from quorlite.query.parse.parameters import Parameters
from quorlite.query.parse.tokens import quoted
from quorlite.query.schema.model import Relation
from quorlite.query.schema.relaxing import Relaxed
from quorlite.query.schema.row_keys import RowKeys
from quorlite.query.scratch.database import ScratchDatabase
from quorlite.query.scratch.results import Result, result_of
from quorlite.query.search.database import SearchDatabase
from quorlite.query.search.known_rows import RowChange
from quorlite.query.write.firing import GIVEN_ID, InstalledTriggers, Rewrite
from quorlite.query.write.new_ids import IdDraws
from quorlite.query.write.row_changes import RowChanges, TableLog


class TableWrite(Struct):
    """Holds what one run of a write did to one table."""

    relation: Relation
    changes: list[RowChange]
    writes: dict[Item, Values | None] = {}
    entries: EntryChanges = {}
    # New rows took or tried to take these items, which no row in the scratch database held.
    possible_conflicts: dict[Item, None] = {}
    # These are the rowids of the rows that it tried to insert.
    ids_tried: list[int] = []
    # It gave these rowids to rows, by inserting or updating them, in this order.
    new_ids: list[int] = []
    # An updated row is both removed and added.
    removed: list[Values] = []
    added: list[Values] = []
    # REPLACE removed these rows.
    replaced: list[Values] = []
    # In `kv`, this maps each updated row's key to the one that it had before the statement.
    earlier_keys: dict[str, str] = {}


class CapturedWrite(Struct):
    """Holds what one run of a write did, and the error that it ended with, if any."""

    result: Result = field(default_factory=Result)
    failure: QuorliteError | None = None
    # This is true if SQLite would keep the changes in spite of the failure, as under OR FAIL.
    is_kept: bool = False
    tables: dict[int, TableWrite] = {}
    # Unlike the result's count, this takes in the work of triggers and foreign keys.
    total_changes: int = 0


class Conditions(Struct):
    """Says how one run of a write is to be made."""

    ids: IdDraws
    allowed: Limits
    room: int
    # Triggers read virtual tables if they are rewritten by this, and otherwise real ones.
    rewrite: Rewrite | None = None
    # SQLite itself enforces foreign keys in this run, and perhaps defers them all.
    foreign_keys: bool = False
    defer_foreign_keys: bool = False
    # RAISE and CHECK stop nothing in this run, which only shows what rows are needed.
    is_lenient: bool = False
    # This is called before the rollback of a run whose changes would stand.
    inspect: Callable[[CapturedWrite], None] | None = None
    # If not, the run is left in an open transaction.
    is_undone: bool = True


class ChangeCapture:
    """Runs writes in one scratch database, which it sets up for that."""

    def __init__(self, scratch: ScratchDatabase, row_changes: RowChanges | None = None) -> None:
        self.triggers = InstalledTriggers(scratch)
        self.row_changes = row_changes or RowChanges(scratch)
        self._scratch = scratch
        self._ids = IdDraws({}, 0)
        if isinstance(scratch, SearchDatabase):
            scratch.module.changes = self.row_changes
        define(scratch.connection, NEXT_ID, lambda table, row: self._ids.draw(table, row), 2)
        define(scratch.connection, GIVEN_ID, lambda table, n: self._ids.as_given(table, n), 2)

    @classmethod
    def of(cls, scratch: ScratchDatabase) -> "ChangeCapture":
        scratch.equipment = capture = scratch.equipment or cls(scratch)
        return capture

    def run(
        self, compiled: CompiledStatement, parameters: Parameters, conditions: Conditions
    ) -> CapturedWrite:
        """Run a write and roll it back, returning its changes."""
        scratch, target, self._ids = self._scratch, compiled.target, conditions.ids
        if target and compiled.spares_disabled_columns:
            scratch.stored.relax(scratch.schema, target, Relaxed.UNREAD)
        run = self._run(compiled, parameters, conditions)
        if target and run.failure and compiled.statement.restoring:
            scratch.stored.relax(scratch.schema, target, Relaxed.CONSTRAINTS)
            with scratch.stored.unjudged():
                run = self._run(compiled, parameters, conditions)
        return run

    def run_unheard(
        self, compiled: CompiledStatement, parameters: Parameters, conditions: Conditions
    ) -> CapturedWrite | None:
        """Run a write that only adds rows to an empty table, and read them from it afterwards.

        That spares two calls from SQLite for each row. It gives None if only `run` can tell what
        the write does: if it fails, fills its pages, or gives ids in an order that may matter.
        """
        scratch, target, self._ids = self._scratch, compiled.target, conditions.ids
        connection, allowed = scratch.connection, conditions.allowed
        assert target
        if scratch.execute(f"SELECT 1 FROM main.{quoted(target.name)} LIMIT 1").get:
            return None
        self._ids.start_over()
        most_pages = connection.pragma("max_page_count")
        room = allowed.transaction_bytes // connection.pragma("page_size")
        connection.pragma("max_page_count", connection.pragma("page_count") + room + 1)
        connection.execute("BEGIN")
        try:
            run = self._execute(compiled, parameters, conditions.room, ending="\n\n")
            if run.result.changes > allowed.transaction_rows and not run.failure:
                raise too_large(allowed, "transaction_rows")
            if isinstance(run.failure, TooLarge):
                raise run.failure
            if run.failure:
                return None
            table = _additions(target, list(scratch.rows_of(target)))
            if (drawn := self._ids.drawn.get(target.table.id)) and table.ids_tried != list(drawn):
                return None
            if table.added:
                run.tables[target.table.id] = table
            if table.ids_tried:
                run.result.last_insert_id = connection.last_insert_rowid()
            if conditions.inspect:
                conditions.inspect(run)
            return run
        except (DiskFull, UnicodeError):
            return None
        finally:
            if connection.in_transaction:
                connection.execute("ROLLBACK")
            connection.pragma("max_page_count", most_pages)

    def _run(
        self, compiled: CompiledStatement, parameters: Parameters, conditions: Conditions
    ) -> CapturedWrite:
        scratch, effects = self._scratch, compiled.effects
        self._ids.start_over()
        self.row_changes.watch(effects.written, conditions.allowed, compiled.may_spill)
        if effects.triggers:
            self.triggers.install(effects.triggers, conditions.rewrite)
        if not (effects.triggers or conditions.foreign_keys):
            return self._record(compiled, parameters, conditions)
        with scratch.firing(bool(effects.triggers), conditions.foreign_keys, compiled.recursive):
            return self._record(compiled, parameters, conditions)

    def _record(
        self, compiled: CompiledStatement, parameters: Parameters, conditions: Conditions
    ) -> CapturedWrite:
        scratch, effects, connection = self._scratch, compiled.effects, self._scratch.connection
        connection.execute("BEGIN")
        try:
            if conditions.foreign_keys and conditions.defer_foreign_keys:
                scratch.execute("PRAGMA defer_foreign_keys = ON")
            if compiled.reads_schema:
                scratch.listings.unlist()
            if compiled.reads_schema and effects.triggers:
                self.triggers.show_as_defined()
            self.triggers.is_lenient = conditions.is_lenient
            self.row_changes.start()
            if conditions.is_lenient:
                with scratch.stored.unjudged():
                    run = self._execute(compiled, parameters, conditions.room)
            else:
                run = self._execute(compiled, parameters, conditions.room)
            for log in self.row_changes.logs.values():
                if (log.changes or log.attempts) and not isinstance(run.failure, TooLarge):
                    run.tables[log.relation.table.id] = _summary(log)
            if run.failure and effects.may_fail_partly and connection.in_transaction:
                # A run that stands may have no log. SQLite counts no changes of one that it undid.
                counted = not conditions.is_undone and isinstance(run.failure, ConstraintViolation)
                counted &= run.result.changes > 0
                run.is_kept = counted or self._has_kept(run.tables.values())
            if conditions.inspect and (run.is_kept or not run.failure):
                conditions.inspect(run)
        finally:
            self.row_changes.stop()
            if connection.in_transaction and conditions.is_undone:
                connection.execute("ROLLBACK")
        own = run.tables.get(compiled.target.table.id) if compiled.target else None
        if own and own.new_ids and (slot := own.relation.rowid_slot) is not None:
            for old, new, depth in reversed(own.changes):
                if new and not (old or depth):
                    run.result.last_insert_id = new[slot]
                    break
        return run

    def _execute(
        self, compiled: CompiledStatement, parameters: Parameters, room: int, ending: str = "\n"
    ) -> CapturedWrite:
        scratch, connection, run = self._scratch, self._scratch.connection, CapturedWrite()
        connection.set_last_insert_rowid(scratch.last_write[0] if scratch.last_write else 0)
        before = scratch.changes_before_write = connection.total_changes()
        try:
            # With its last line ended, the text cannot match one that was compiled with no hook.
            with scratch.guarded(len(compiled.columns)):
                cursor = scratch.execute(compiled.sql + ending, parameters.values)
                try:
                    if compiled.columns:
                        run.result = result_of(compiled.columns, cursor, room)
                finally:
                    cursor.close()
        except (ConstraintViolation, SqlError, TooLarge) as failure:
            # It may have failed only for want of a row that would have made it an update.
            run.failure = failure
            for relation in compiled.effects.written:
                run.failure = scratch.stored.as_defined(relation, run.failure)
            if isinstance(failure, ConstraintViolation) and not connection.in_transaction:
                run.failure = TransactionViolation(run.failure.message, run.failure.sqlite_code)
        finally:
            scratch.changes_before_write = None
        run.result.changes = connection.changes()
        run.total_changes = connection.total_changes() - before
        return run

    def _has_kept(self, tables: Iterable[TableWrite]) -> bool:
        """Say whether a failed statement has left its changes in place. SQLite does not tell."""
        for table in tables:
            # As text, 1 and 1.0 differ.
            added, removed = Counter(map(repr, table.added)), Counter(map(repr, table.removed))
            for row in added - removed:
                return row in map(repr, self._scratch.rows_of(table.relation))
            for row in removed - added:
                return row not in map(repr, self._scratch.rows_of(table.relation))
        return False


def _summary(log: TableLog) -> TableWrite:
    """Work out a table's writes, unique entries, ids and possible conflicts from its log."""
    relation, rowid = log.relation, log.relation.rowid_slot
    table = TableWrite(relation, log.changes)
    writes, conflicts = table.writes, table.possible_conflicts
    # The scratch database had rows in these items before the run.
    held: set[Item] = set()
    keys, has_deleted = RowKeys(relation, relation.uniques), False
    try:
        for old, new, _ in log.changes:
            if old is not None:
                items = keys.items(old)
                for item in items:
                    if item not in writes and item not in table.entries:
                        held.add(item)
                table.removed.append(old)
                if new is not None and relation.has_same_keys(old, new):
                    writes[items[0]] = new
                    table.added.append(new)
                    continue
                count_holder(table.entries, items, -1)
                writes[items[0]], has_deleted = None, True
            if new is not None:
                items = keys.items(new)
                for item in items:
                    if item not in held:
                        conflicts[item] = None
                count_holder(table.entries, items, 1)
                writes[items[0]] = new
                table.added.append(new)
                if rowid is not None and (old is None or old[rowid] != new[rowid]):
                    table.new_ids.append(new[rowid])
        for tried in log.attempts:
            place = tried.changes_before
            if tried.is_insert and rowid is not None:
                table.ids_tried.append(tried.row[rowid])
            # A row that was tried needs a look of its own only if it was not written next.
            if place == len(log.changes) or log.changes[place].new != tried.row:
                conflicts.update((i, None) for i in keys.items(tried.row) if i not in held)
    finally:
        keys.close()
    if has_deleted:
        for item in [item for item, row in writes.items() if row is None and item not in held]:
            del writes[item]
        if log.attempts and any(change.new is None for change in log.changes):
            table.replaced = _replaced(log)
    if relation.table.id == KV.id:
        table.earlier_keys = _earlier_keys(log.changes)
    return table


def _additions(relation: Relation, rows: list[Values]) -> TableWrite:
    """Do as `_summary` does, for a run that added these rows and tried no others."""
    items = relation.items_of(rows)
    changes = list(map(tuple.__new__, repeat(RowChange), zip(repeat(None), rows, repeat(0))))
    table = TableWrite(relation, changes, dict(zip(items, rows, strict=True)), added=rows)
    if relation.uniques:
        with closing(RowKeys(relation, relation.uniques)) as keys:
            for item, row in zip(items, rows, strict=True):
                count_holder(table.entries, [item, *keys.entries(row)], 1)
    table.possible_conflicts = dict.fromkeys([*items, *table.entries])
    if (rowid := relation.rowid_slot) is not None:
        table.ids_tried = table.new_ids = [row[rowid] for row in rows]
    return table


def _replaced(log: TableLog) -> list[Values]:
    """Return the rows that went after a row was tried, and before it was written at that depth."""
    relation, replaced = log.relation, []
    attempts, tried_at = iter(log.attempts), dict[Item, int]()
    attempt, latest = next(attempts, None), 0
    for place, (old, new, depth) in enumerate(log.changes):
        while attempt and attempt.changes_before <= place:
            tried_at[relation.item(attempt.row)] = latest = attempt.changes_before
            attempt = next(attempts, None)
        if old and new and relation.has_same_keys(old, new):
            continue
        # A default may have taken the place of a NULL in the key that was tried.
        between = log.changes[tried_at.pop(relation.item(new), latest) : place] if new else ()
        replaced += [c.old for c in between if c.old and c.new is None and c.depth == depth]
    return replaced


def _earlier_keys(changes: Iterable[RowChange]) -> dict[str, str]:
    """Follow each row of `kv` through its updates. A row that the statement inserted has none."""
    earlier: dict[str, str | None] = {}
    for old, new, _ in changes:
        if new:
            earlier[new[0]] = earlier.pop(old[0], old[0]) if old else None
    return {key: first for key, first in earlier.items() if first is not None}
