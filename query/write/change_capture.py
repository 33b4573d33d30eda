"""Runs a write in a scratch database, and records through triggers what it did and tried.

The run is always rolled back, so that it can be made again once more rows have been fetched.
"""

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from enum import IntEnum

from quorlite.coordinator.outcome import TransactionViolation
from quorlite.coordinator.transaction import too_many_rows
from quorlite.nodes.sqlite import define
from quorlite.protocol.catalog import KV
from quorlite.protocol.errors import ConstraintViolation, QuorliteError, SqlError, TooLarge
from quorlite.protocol.items import Item, Values, size_of
from quorlite.protocol.limits import Limits
from quorlite.protocol.sql_values import SqlValue
from quorlite.query.analysis.compile import CompiledStatement
from quorlite.query.analysis.rowids import NEXT_ID
from quorlite.query.execute.unique_entries import EntryChanges, count_holder
from quorlite.query.parse.parameters import Parameters
from quorlite.query.parse.tokens import quoted
from quorlite.query.schema.model import Field, Relation
from quorlite.query.schema.relaxing import Relaxed, loses_primary_key, surely_enforced
from quorlite.query.schema.row_keys import RowKeys
from quorlite.query.scratch.database import ScratchDatabase
from quorlite.query.scratch.results import Result, result_of

_RECORD = "quorlite_record"
# It has a row only while the user's statement runs, so that loading records nothing.
_SWITCH = '"quorlite recording"'
# A function may take 1,000 arguments, and a table may have twice as many columns.
COLUMNS_PER_CALL = 999
# An updated row is recorded three times: as tried, as it was, and as it became.
EVENTS_PER_ROW = 4

Events = list[tuple[int, Values]]


class Event(IntEnum):
    """Names what a trigger saw happen to a row. CONTINUED carries more columns of a wide row."""

    CONTINUED = 0
    TRIED_TO_INSERT = 1
    TRIED_TO_UPDATE = 2
    REMOVED = 3
    INSERTED = 4
    UPDATED = 5


_TRIGGERS = {
    "BEFORE INSERT": [(Event.TRIED_TO_INSERT, "NEW")],
    "BEFORE UPDATE": [(Event.TRIED_TO_UPDATE, "NEW")],
    "AFTER INSERT": [(Event.INSERTED, "NEW")],
    "AFTER UPDATE": [(Event.REMOVED, "OLD"), (Event.UPDATED, "NEW")],
    "AFTER DELETE": [(Event.REMOVED, "OLD")],
}


@dataclass
class CapturedWrite:
    """Holds what one run of a write did, or the error that it ended with."""

    result: Result = field(default_factory=Result)
    failure: QuorliteError | None = None
    writes: dict[Item, Values | None] = field(default_factory=dict)
    entries: EntryChanges = field(default_factory=dict)
    # New rows took or tried to take these items, which no row in the scratch database held.
    possible_conflicts: dict[Item, None] = field(default_factory=dict)
    ids_taken: int = 0
    # These are the rowids of the rows that it tried to insert, and the highest that it wrote.
    ids_tried: list[int] = field(default_factory=list)
    highest_id: int = 0
    # An updated row is both removed and added.
    removed: list[Values] = field(default_factory=list)
    added: list[Values] = field(default_factory=list)
    # In `kv`, this maps each updated row's key to the one that it had before the statement.
    earlier_keys: dict[str, str] = field(default_factory=dict)
    # These materialized views cannot be computed from the restored rows, for these reasons.
    failed_views: dict[int, str] = field(default_factory=dict)


class ChangeCapture:
    """Installs triggers in one scratch database, and collects the row changes that they report."""

    def __init__(self, scratch: ScratchDatabase) -> None:
        self._scratch = scratch
        self._with_triggers: set[tuple[str, Relaxed]] = set()
        self._events: Events = []
        self._allowed = Limits()
        self._size = 0
        self._first_id = self._next_id = 0
        self._last_row: int | None = None
        define(scratch.connection, _RECORD, self._record)
        define(scratch.connection, NEXT_ID, self._take_id, 1)
        scratch.execute(f"CREATE TEMP TABLE {_SWITCH} (anything)")

    def run(
        self,
        compiled: CompiledStatement,
        parameters: Parameters,
        first_id: int,
        allowed: Limits,
        room: int,
    ) -> CapturedWrite:
        """Run a write and roll it back, returning its changes. New ids start at `first_id`."""
        scratch, relation = self._scratch, compiled.target
        assert relation
        self._allowed, self._first_id = allowed, first_id
        if compiled.spares_disabled_columns:
            scratch.stored.relax(scratch.schema, relation, Relaxed.UNREAD)
        try:
            run = self._run(compiled, relation, parameters, room)
            if run.failure and compiled.statement.restoring:
                scratch.stored.relax(scratch.schema, relation, Relaxed.CONSTRAINTS)
                with scratch.stored.unjudged():
                    run = self._run(compiled, relation, parameters, room)
        finally:
            events, self._events = self._events, []
        if compiled.statement.verb == "DELETE":
            run.result.changes = len(events)
        run.ids_taken = self._next_id - first_id
        relaxed = scratch.stored.relaxed(relation)
        if Relaxed.GENERATED in relaxed:
            events = _with_removed_rows(events, scratch.rows_of(relation), relation)
        elif relation.places:
            events = [(event, relation.in_slots(values)) for event, values in events]
        if relation.table.id == KV.id:
            run.earlier_keys = _earlier_keys(events)
        # Nothing is replaced for a constraint that was relaxed. Its entry then refuses the write.
        if compiled.replaces and not loses_primary_key(relation, relaxed):
            with closing(RowKeys(relation, surely_enforced(relation, relaxed))) as keys:
                events = list(_with_replaced(events, scratch.rows_of(relation), keys))
        with closing(RowKeys(relation, relation.uniques)) as keys:
            _summarize(events, relation, keys, run)
        return run

    def _run(
        self, compiled: CompiledStatement, relation: Relation, parameters: Parameters, room: int
    ) -> CapturedWrite:
        scratch, run = self._scratch, CapturedWrite()
        self._install_triggers(relation)
        self._events, self._size = [], 0
        self._next_id, self._last_row = self._first_id, None
        if compiled.replaces:
            # With a trigger on what it replaces, SQLite can find a row in conflict with itself.
            scratch.execute("PRAGMA recursive_triggers = OFF")
        scratch.execute("BEGIN")
        scratch.execute(f"INSERT INTO {_SWITCH} VALUES (1)")
        try:
            with (
                scratch.guarded(len(compiled.columns)),
                closing(scratch.execute(compiled.sql, parameters.values)) as cursor,
            ):
                run.result = result_of(compiled.columns, cursor, room)
        except (ConstraintViolation, SqlError) as failure:
            # It may have failed only for want of a row that would have made it an update.
            run.failure = scratch.stored.as_defined(relation, failure)
            if isinstance(failure, ConstraintViolation) and not scratch.connection.in_transaction:
                run.failure = TransactionViolation(run.failure.message)
        finally:
            if scratch.connection.in_transaction:
                scratch.execute("ROLLBACK")
            if compiled.replaces:
                scratch.execute("PRAGMA recursive_triggers = ON")
        return run

    def _install_triggers(self, relation: Relation) -> None:
        """Give the table its triggers. It loses them whenever it is relaxed further."""
        relaxed = self._scratch.stored.relaxed(relation)
        if (relation.name, relaxed) in self._with_triggers:
            return
        fields = {"NEW": relation.stored_fields, "OLD": relation.stored_fields}
        if Relaxed.GENERATED in relaxed:
            # For any old value past the 32nd column, SQLite would work out all of the old row.
            fields["OLD"] = tuple(relation.by_slot[slot] for slot in relation.identity)
        for moment, events in _TRIGGERS.items():
            calls = "".join(c for event, row in events for c in _calls(fields[row], event, row))
            self._scratch.execute(
                f"CREATE TEMP TRIGGER {quoted(f'{moment} {relation.name}')} {moment} "
                f"ON main.{quoted(relation.name)} WHEN EXISTS (SELECT 1 FROM {_SWITCH}) "
                f"BEGIN {calls} END"
            )
        self._with_triggers.add((relation.name, relaxed))

    @property
    def has_changed_a_row(self) -> bool:
        """Say whether the run under way has got as far as changing a row."""
        return any(event >= Event.REMOVED for event, _ in reversed(self._events))

    def _take_id(self, row: int | None) -> int:
        if row is None or row != self._last_row:
            self._next_id += 1
        self._last_row = row
        if self._next_id - self._first_id > EVENTS_PER_ROW * self._allowed.transaction_rows:
            raise too_many_rows(self._allowed.transaction_rows)
        return self._next_id - 1

    def _record(self, event: int, *values: SqlValue) -> None:
        events, allowed = self._events, self._allowed
        if event == Event.CONTINUED:
            events[-1] = (events[-1][0], events[-1][1] + values)
        else:
            events.append((event, values))
        self._size += size_of(values)
        if len(events) > EVENTS_PER_ROW * allowed.transaction_rows:
            raise too_many_rows(allowed.transaction_rows)
        if self._size > EVENTS_PER_ROW * allowed.transaction_bytes:
            raise TooLarge(
                f"A transaction may write {allowed.transaction_bytes:,} bytes "
                "(transaction_bytes); split it. Nothing was written.",
                "transaction_bytes",
            )


def _calls(fields: Iterable[Field], event: Event, row: str) -> Iterator[str]:
    names = [f"{row}.{quoted(field.name)}" for field in fields]
    for start in range(0, len(names), COLUMNS_PER_CALL):
        kind = Event.CONTINUED if start else event
        arguments = ", ".join(names[start : start + COLUMNS_PER_CALL])
        yield f"SELECT {_RECORD}({kind.value}, {arguments});"


def _with_removed_rows(events: Events, rows_before: Iterable[Values], relation: Relation) -> Events:
    """Complete the events of a run that recorded only the identity of each row that went."""

    def identity(row: Values) -> Values:
        return tuple(row[slot] for slot in relation.identity)

    removed = {values for event, values in events if event == Event.REMOVED}
    rows = {identity(row): row for row in rows_before if identity(row) in removed}
    completed = []
    for event, values in events:
        row = rows[values] if event == Event.REMOVED else relation.in_slots(values)
        if event in (Event.INSERTED, Event.UPDATED):
            rows[identity(row)] = row
        completed.append((event, row))
    return completed


def _earlier_keys(events: Events) -> dict[str, str]:
    """Follow each row of `kv` through its updates. A row that the statement inserted has none."""
    earlier: dict[str, str | None] = {}
    for place, (event, row) in enumerate(events):
        if event == Event.INSERTED:
            earlier[row[0]] = None
        elif event == Event.UPDATED:
            _, (old_key, _) = events[place - 1]
            earlier[row[0]] = earlier.pop(old_key, old_key)
    return {key: first for key, first in earlier.items() if first is not None}


def _with_replaced(
    events: Events, rows_before: Iterable[Values], keys: RowKeys
) -> Iterator[tuple[int, Values]]:
    """Yield an UPDATE's events, adding the removal of each row that OR REPLACE displaced."""

    def removed(row: Values) -> tuple[int, Values]:
        for item in keys.items(row):
            holders.pop(item, None)
        return Event.REMOVED, row

    taken = {item for event, row in events if event == Event.UPDATED for item in keys.items(row)}
    holders = {item: row for row in rows_before for item in keys.items(row) if item in taken}
    for event, row in events:
        for item in keys.items(row) if event == Event.UPDATED else ():
            if item in holders:
                yield removed(holders[item])
            holders[item] = row
        yield removed(row) if event == Event.REMOVED else (event, row)


def _summarize(events: Events, relation: Relation, keys: RowKeys, run: CapturedWrite) -> None:
    """Fill in `run` from the events: its writes, unique entries, ids and possible conflicts."""
    held: set[Item] = set()
    rowid = relation.rowid_slot

    def note_possible_conflicts(items: list[Item]) -> None:
        for item in items:
            if item not in held:
                run.possible_conflicts[item] = None

    # A row that was tried needs a look of its own only if it was not then written.
    tried: Values | None = None
    for event, row in events:
        if event in (Event.TRIED_TO_INSERT, Event.TRIED_TO_UPDATE):
            if tried:
                note_possible_conflicts(keys.items(tried))
            tried = row
            if event == Event.TRIED_TO_INSERT and rowid is not None:
                run.ids_tried.append(row[rowid])
            continue
        items = keys.items(row)
        item = items[0]
        if event == Event.REMOVED:
            run.removed.append(row)
            held.update(
                each for each in items if each not in run.writes and each not in run.entries
            )
            count_holder(run.entries, items, -1)
            run.writes[item] = None
            continue
        tried = None
        run.added.append(row)
        note_possible_conflicts(items)
        count_holder(run.entries, items, 1)
        run.writes[item] = row
        run.result.changes += 1
        if rowid is not None:
            run.highest_id = max(run.highest_id, row[rowid])
            if event == Event.INSERTED:
                run.result.last_insert_id = row[rowid]
    if tried:
        note_possible_conflicts(keys.items(tried))
    for item in [item for item, row in run.writes.items() if row is None and item not in held]:
        del run.writes[item]
