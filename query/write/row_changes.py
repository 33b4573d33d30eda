"""Hears from SQLite of each row that a write changes, at the moment when it does.

The pre-update hook misses nothing, not even what REPLACE or a foreign key removes. Triggers add the
rows that were only tried, since whether those conflict decides what the write does. An UPDATE that
sets no key can conflict with nothing, and fires none.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

import apsw
from msgspec import Struct

from quorlite.coordinator.transaction import too_large
from quorlite.nodes.sqlite import define
from quorlite.protocol.items import Values, size_of
from quorlite.protocol.limits import Limits
from quorlite.protocol.sql_values import SqlValue
from quorlite.query.parse.tokens import literal, quoted
from quorlite.query.schema.model import GENERATED, ROWID_NAMES, Relation
from quorlite.query.schema.relaxing import Relaxed
from quorlite.query.scratch.database import ScratchDatabase
from quorlite.query.search.known_rows import RowChange

_TRIED, _CHANGED = "quorlite_tried", "quorlite_changed"
# It has a row only while the user's statement runs, so that loading records nothing.
_SWITCH = '"quorlite recording"'
# A function may take 1,000 arguments, and a table may have twice as many columns.
COLUMNS_PER_CALL = 990
# A row is recorded as tried and as changed, and triggers may change it again.
RECORDS_PER_ROW = 8
# A write that can go on in the temporary directory is stopped sooner.
SPILLING_RECORDS_PER_ROW = 2
# However high `transaction_rows` is set, such a write keeps no more than this in memory.
MOST_UNSPILLED = 10_000_000
# `pragma_table_xinfo` marks a virtual generated column with this.
_VIRTUAL = 2


class Attempt(Struct):
    """Holds a row that a write tried to store, after so many of its table's changes."""

    changes_before: int
    is_insert: bool
    row: Values


class TableLog(Struct):
    """Lists what one run has done and tried in one table, in order."""

    relation: Relation
    # SQLite's hook gives no values for a table with a virtual column, so this query reads them.
    reread: str
    changes: list[RowChange] = []
    attempts: list[Attempt] = []


class RowChanges:
    """Records the changes of one run at a time, in one scratch database."""

    notes_attempts = True

    def __init__(self, scratch: ScratchDatabase) -> None:
        self.logs: dict[str, TableLog] = {}
        self.count = 0
        self._scratch = scratch
        self._by_id: dict[int, TableLog] = {}
        self._rereads: dict[tuple[str, Relaxed], str] = {}
        self._allowed, self._size = Limits(), 0
        self._most_records = self._most_bytes = 0
        self._columns: Values = ()
        # This completes the latest change, once SQLite has made it and its new row can be read.
        self._complete: Callable[[], None] | None = None
        define(scratch.connection, _TRIED, self._note_attempt)
        define(scratch.connection, _CHANGED, self._catch_up, 0)
        scratch.execute(f"CREATE TEMP TABLE {_SWITCH} (anything)")

    def watch(self, relations: Iterable[Relation], allowed: Limits, may_spill: bool) -> None:
        """Get ready for a run that may write these tables. This can redefine them."""
        self.logs, self._by_id = {}, {}
        for each in relations:
            self.logs[each.name] = self._by_id[each.table.id] = TableLog(each, self._equip(each))
        self._allowed, self._size, self.count, self._complete = allowed, 0, 0, None
        records = SPILLING_RECORDS_PER_ROW if may_spill else RECORDS_PER_ROW
        self._most_records = records * allowed.transaction_rows
        if may_spill:
            self._most_records = min(self._most_records, MOST_UNSPILLED)
        self._most_bytes = max(records // 2, 2) * allowed.transaction_bytes

    def start(self) -> None:
        """Begin to record. This must be in a transaction that is then rolled back."""
        self._scratch.connection.execute(f"INSERT INTO {_SWITCH} VALUES (1)")
        self._scratch.connection.preupdate_hook(self._note_change)

    def stop(self) -> None:
        self._scratch.connection.preupdate_hook(None)
        self.logs, self._by_id, self.count, self._complete = {}, {}, 0, None

    def changes_to(self, table: int) -> Sequence[RowChange]:
        self._catch_up()
        return self._by_id[table].changes if table in self._by_id else ()

    def _equip(self, relation: Relation) -> str:
        """Give a table its triggers, which it loses when it is relaxed, and return its `reread`."""
        scratch = self._scratch
        known = self._rereads.get((relation.name, scratch.stored.relaxed(relation)))
        if known is not None:
            return known
        listed = "SELECT hidden FROM pragma_table_xinfo(?, 'main')"
        # A rowid comes last, since by one a write finds a row that has left its key meanwhile.
        for relaxed in (Relaxed.STORED, Relaxed.ROWID):
            is_reread = relation.computes and (_VIRTUAL,) in scratch.execute(
                listed, [relation.name]
            )
            if is_reread and relation.rowid_slot is None:
                scratch.stored.relax(scratch.schema, relation, relaxed)
        keys = [relation.by_slot[slot].name for slot in relation.key_slots] + [*ROWID_NAMES]
        verbs = ("INSERT", "UPDATE") if self.notes_attempts else ()
        bodies = {f"BEFORE {verb}": "".join(_calls(relation, verb)) for verb in verbs}
        columns = {"BEFORE UPDATE": f"OF {', '.join(map(quoted, keys))}"}
        if is_reread:
            bodies |= dict.fromkeys(("AFTER INSERT", "AFTER UPDATE"), f"SELECT {_CHANGED}();")
        table = f"main.{quoted(relation.name)}"
        for moment, body in bodies.items():
            scratch.execute(
                f"CREATE TEMP TRIGGER {quoted(f'quorlite {moment} {relation.name}')} {moment} "
                f"{columns.get(moment, '')} ON {table} "
                f"WHEN EXISTS (SELECT 1 FROM {_SWITCH}) BEGIN {body} END"
            )
        names = ", ".join(quoted(each.name) for each in relation.stored_fields)
        free = [name for name in ROWID_NAMES if name not in relation.declared_names]
        rowid = free[0] if free else quoted(relation.by_slot[relation.rowid_slot or 0].name)
        reread = f"SELECT {names} FROM {table} WHERE {rowid} = ?" if is_reread else ""
        self._rereads[relation.name, scratch.stored.relaxed(relation)] = reread
        return reread

    def _note_change(self, update: apsw.PreUpdate) -> None:
        if self._complete:
            self._catch_up()
        log, operation, depth = self.logs[update.table_name], update.opcode, update.depth
        old = new = None
        if log.reread:
            old = self._read(log, update.rowid) if operation != apsw.SQLITE_INSERT else None
            if operation != apsw.SQLITE_DELETE:
                rowid = update.rowid_new
                self._complete = lambda: self._add(log, old, self._read(log, rowid), depth)
                return
        else:
            if operation != apsw.SQLITE_INSERT:
                old = _stored(log.relation, update.old or (), update.rowid)
            if operation != apsw.SQLITE_DELETE:
                new = _stored(log.relation, update.new or (), update.rowid_new)
        self._add(log, old, new, depth)

    def _catch_up(self) -> None:
        complete, self._complete = self._complete, None
        if complete:
            complete()

    def _read(self, log: TableLog, rowid: int) -> Values:
        with self._scratch.unguarded():
            [row] = self._scratch.execute(log.reread, [rowid])
        return log.relation.in_slots(row)

    def _add(self, log: TableLog, old: Values | None, new: Values | None, depth: int) -> None:
        log.changes.append(RowChange(old, new, depth))
        self._count(size_of((old or ()) + (new or ())))

    def _note_attempt(self, table: str, is_insert: int, is_last: int, *values: SqlValue) -> None:
        row, self._columns = self._columns + values, ()
        if not is_last:
            self._columns = row
            return
        log = self.logs[table]
        log.attempts.append(Attempt(len(log.changes), bool(is_insert), log.relation.in_slots(row)))
        self._count(size_of(row))

    def _count(self, size: int) -> None:
        self.count += 1
        self._size += size
        if self.count > self._most_records:
            self._outgrow("transaction_rows")
        while self._size > self._most_bytes:
            self._outgrow("transaction_bytes")

    def _outgrow(self, limit: str) -> None:
        """Act on the logs' having passed what this limit allows them."""
        raise too_large(self._allowed, limit)


def _calls(relation: Relation, verb: str) -> Iterator[str]:
    names = [f"NEW.{quoted(each.name)}" for each in relation.stored_fields]
    for start in range(0, len(names), COLUMNS_PER_CALL):
        end = start + COLUMNS_PER_CALL
        flags = f"{literal(relation.name)}, {int(verb == 'INSERT')}, {int(end >= len(names))}"
        yield f"SELECT {_TRIED}({flags}, {', '.join(names[start:end])});"


def _stored(relation: Relation, declared: Values, rowid: int) -> Values:
    """Give a row as replicas store it, from the values of its declared columns."""
    if relation.computes:
        pairs = zip(relation.fields, declared, strict=False)
        declared = tuple(value for each, value in pairs if each.slot != GENERATED)
    return relation.in_slots((*declared, rowid) if relation.has_hidden_rowid else declared)
