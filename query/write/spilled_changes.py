"""Hears of a spilled write's changes. It logs those of a table only for as long as they are few."""

from collections import Counter
from collections.abc import Iterable

import apsw

from quorlite.coordinator.progress import Phase
from quorlite.protocol.catalog import KV
from quorlite.protocol.errors import TooLarge
from quorlite.protocol.items import Values, size_of
from quorlite.protocol.limits import Limits
from quorlite.query.schema.model import Relation
from quorlite.query.scratch.database import ScratchDatabase
from quorlite.query.write.row_changes import RowChanges, TableLog
from quorlite.query.write.spilled_ids import SpilledIds


def too_many_changes(allowed: Limits) -> TooLarge:
    return TooLarge(
        f"A statement may change {allowed.spill_rows:,} rows (spill_rows). Nothing was written.",
        "spill_rows",
    )


def too_many_keys(allowed: Limits, limit: str) -> TooLarge:
    return TooLarge(
        f"A transaction may write {allowed.transaction_rows:,} keys of kv (transaction_rows) and "
        f"{allowed.transaction_bytes:,} bytes (transaction_bytes), though a table may get more. "
        "Change them in batches, as with LIMIT. Nothing was written.",
        limit,
    )


class SpilledChanges(RowChanges):
    """Records a run on whole tables, where a row that was merely tried needs no further look."""

    notes_attempts = False

    def __init__(
        self, scratch: ScratchDatabase, ids: SpilledIds, unlogged: Relation | None
    ) -> None:
        super().__init__(scratch)
        self.phase: Phase | None = None
        # These tables have had too many changes to log, and are to be written whole.
        self.outgrown: dict[str, Relation] = {}
        # This counts the changes by table, by operation, and by whether they were set off.
        self.counts: Counter[tuple[str, int, bool]] = Counter()
        self._ids = ids
        self._unlogged = unlogged
        self._sizes: Counter[str] = Counter()
        self._changes = 0

    def watch(self, relations: Iterable[Relation], allowed: Limits, may_spill: bool) -> None:
        super().watch(relations, allowed, may_spill)
        self.outgrown, self.counts, self._sizes, self._changes = {}, Counter(), Counter(), 0
        if self._unlogged:
            self._give_up(self.logs[self._unlogged.name])

    def _note_change(self, update: apsw.PreUpdate) -> None:
        name, operation = update.table_name, update.opcode
        self.counts[name, operation, update.depth > 0] += 1
        self._changes += 1
        if self._changes > self._allowed.spill_rows:
            raise too_many_changes(self._allowed)
        if self.phase:
            self.phase.advance(1)
        if operation == apsw.SQLITE_INSERT or (
            operation == apsw.SQLITE_UPDATE and update.rowid_new != update.rowid
        ):
            self._ids.note_given(name, update.rowid_new)
        # Completing the last change may be what makes this table outgrow its log.
        if self._complete:
            self._catch_up()
        if name in self.logs:
            super()._note_change(update)

    def _add(self, log: TableLog, old: Values | None, new: Values | None, depth: int) -> None:
        self._sizes[log.relation.name] += size_of((old or ()) + (new or ()))
        super()._add(log, old, new, depth)

    def _outgrow(self, limit: str) -> None:
        """Give up the largest log. The keys of `kv` must keep their versions and their timers."""
        by_rows = limit == "transaction_rows"
        log = max(
            self.logs.values(),
            key=lambda log: len(log.changes) if by_rows else self._sizes[log.relation.name],
        )
        if log.relation.table.id == KV.id:
            raise too_many_keys(self._allowed, limit)
        self._give_up(log)

    def _give_up(self, log: TableLog) -> None:
        name = log.relation.name
        self.outgrown[name] = log.relation
        self.count -= len(log.changes)
        self._size -= self._sizes[name]
        del self.logs[name], self._by_id[log.relation.table.id]
