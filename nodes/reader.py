"""Answers lock-free reads and anti-entropy at a replica.

A read first waits out the writes that were prepared on its data when it came: one of them may
already be committed. It does not wait for later ones, and no writer ever waits for it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

from quorlite.nodes import damaged_rows
from quorlite.nodes.admission import Admission
from quorlite.nodes.losses import RowLost, unless_lost
from quorlite.nodes.participant import Participant, Prepared
from quorlite.nodes.store import Store
from quorlite.nodes.write_log import end_of
from quorlite.protocol import limits
from quorlite.protocol.calls import Call, Dispatcher
from quorlite.protocol.catalog import MARKERS
from quorlite.protocol.items import Change, Item, Row, Span, size_of
from quorlite.protocol.messages import (
    AskLosses,
    ChangePage,
    CompareLog,
    Fetch,
    Fetched,
    LogPage,
    Message,
    Page,
    ReadChanges,
    ReadItems,
    ReadSpan,
    ReadStale,
    Reason,
    Refusal,
    Repair,
    Rows,
)
from quorlite.protocol.supervisor import Supervisor


def _spans_of(tables: Iterable[int] | None) -> Iterator[Span | None]:
    """Yield the spans of these tables' rows and markers. None stands for all tables, in both."""
    if tables is None:
        yield None
    for table in tables or ():
        yield Span(table)
        yield Span(MARKERS.id, table.to_bytes(8), (table + 1).to_bytes(8))


class Reader:
    """Serves rows, pages and log entries from this replica's store."""

    def __init__(
        self,
        supervisor: Supervisor,
        dispatcher: Dispatcher,
        store: Store,
        admission: Admission,
        participant: Participant,
        held: Mapping[int, bool],
    ) -> None:
        self._held = held
        self._supervisor = supervisor
        self._store = store
        self._admission = admission
        self._participant = participant
        dispatcher.handle(ReadItems, self._read_items)
        dispatcher.handle(ReadSpan, self._read_span)
        dispatcher.handle(ReadChanges, self._read_changes)
        dispatcher.handle(ReadStale, self._read_stale)
        dispatcher.handle(Repair, self._repair)
        dispatcher.handle(CompareLog, self._compare_log)
        dispatcher.handle(
            Fetch, lambda ask, call: call.reply(unless_lost(partial(self._fetch, ask)))
        )
        dispatcher.handle(
            AskLosses, lambda ask, call: call.reply(damaged_rows.loss_report(store, ask.most))
        )

    def _read_stale(self, request: ReadStale, call: Call) -> None:
        if self._store.blank(request.item.shard):
            call.reply(Refusal(Reason.BUSY))
        else:
            call.reply(unless_lost(lambda: Rows([self._store.read(request.item)])))

    def _repair(self, notice: Repair, _: Call) -> None:
        # A blank replica could be sent an old version whose tombstone it will never be given.
        changes = [c for c in notice.changes if not self._store.blank(c.item.shard)]
        self._admission.take(changes)

    def wait_out(
        self, commits: Iterable[Prepared], call: Call, answer: Callable[[], Message]
    ) -> None:
        """Answer once these prepared commits are settled, or refuse if that takes too long."""
        unsettled = dict.fromkeys(commits)
        if not unsettled:
            call.reply(unless_lost(answer))
            return
        remaining = len(unsettled)

        def settled() -> None:
            nonlocal remaining
            remaining -= 1
            if not remaining:
                timer.cancel()
                call.reply(unless_lost(answer))

        def give_up() -> None:
            for prepared in unsettled:
                del prepared.on_settled[settled]
            call.reply(Refusal(Reason.BUSY))

        timer = self._supervisor.later(limits.WAIT_OUT_SECONDS, give_up)
        for prepared in unsettled:
            prepared.on_settled[settled] = None

    def _read_items(self, request: ReadItems, call: Call) -> None:
        if request.wait:
            writers_of = self._participant.writers_of
            writers = [prepared for item in request.items for prepared in writers_of(item)]
            self.wait_out(writers, call, lambda: self._rows(request, ()))
        else:
            call.reply(self._rows(request, self._being_written(request.items)))

    def settled_rows(self, items: list[Item], at: int) -> list[Row | None]:
        """Read items as of a version, with None for any that cannot be read at once."""
        answer = self._rows(ReadItems(items, at, wait=False), self._being_written(items))
        return answer.rows if isinstance(answer, Rows) else [None] * len(items)

    def _being_written(self, items: list[Item]) -> set[Item] | tuple[()]:
        """Return the items that have a prepared write. One must not hold up the rest of a batch."""
        writers_of = self._participant.writers_of
        return {item for item in items if writers_of(item)} if self._participant.prepared else ()

    def _rows(self, request: ReadItems, skipped: set[Item] | tuple[()]) -> Message:
        at, store = request.at, self._store
        if at is not None and any(at < store.horizon[item.shard] for item in request.items):
            return Refusal(Reason.TOO_OLD)
        rows: list[Row | None] = []
        size = 0
        for item in request.items:
            if size > limits.SLICE_BYTES or (skipped and item in skipped):
                rows.append(None)
                continue
            try:
                rows.append(row := store.read(item, at))
                size += size_of(row.values)
            except RowLost:
                if request.wait:
                    raise
                rows.append(None)
        return Rows(rows)

    def _read_span(self, request: ReadSpan, call: Call) -> None:
        # The latest state is read only under a range lock, which has kept writers out.
        writers = [] if request.at is None else self._participant.writers_of(request.span)
        self.wait_out(writers, call, lambda: self._page(request))

    def _page(self, request: ReadSpan) -> Message:
        if request.at is not None and request.at < max(self._store.horizon.values(), default=0):
            return Refusal(Reason.TOO_OLD)
        changes: list[Change] = []
        size, last = 0, None
        rows = self._store.scan(request.span, request.reverse, request.at)
        for examined, change in enumerate(rows):
            if (examined >= request.limit or size > limits.SLICE_BYTES) and change.item.key != last:
                return Page(changes, last)
            last = change.item.key
            if change.row.version and self._held[change.item.shard]:
                changes.append(change)
                size += len(last) + size_of(change.row.values)
        return Page(changes, None)

    def _read_changes(self, request: ReadChanges, call: Call) -> None:
        writers = self._participant.writers_of(request.span)
        self.wait_out(writers, call, lambda: self._changes(request))

    def _changes(self, request: ReadChanges) -> Message:
        store, span = self._store, request.span
        if request.after[0] <= max(store.horizon.values(), default=0):
            return Refusal(Reason.TOO_OLD)
        entries = store.log_page(None, request.after, request.through)
        changes: list[Change] = []
        size = 0
        for entry in entries:
            version, table, key, shard = entry
            if table == span.table and span.contains(key) and self._held[shard]:
                item = Item(table, key, shard)
                if (row := store.read(item, version)).version == version:
                    changes.append(Change(item, row))
                    size += len(key) + size_of(row.values)
                if len(changes) >= limits.SLICE_ROWS or size > limits.SLICE_BYTES:
                    return ChangePage(changes, entry)
        return ChangePage(changes, entries[-1] if len(entries) == limits.LOG_PAGE_ENTRIES else None)

    def _compare_log(self, request: CompareLog, call: Call) -> None:
        def compare() -> Message:
            self._store.flush()
            log, page = self._store.log, (request.shards, request.tables, request.after)
            digest, resume = log.digest(*page, request.through)
            horizon = max(self._store.horizon[shard] for shard in request.shards)
            complete = min(self._store.complete[shard] for shard in request.shards)
            last = resume or end_of(request.through)
            differing = None if digest == request.digest else log.entries(*page, last)
            return LogPage(differing, horizon, complete, resume)

        shards, writers_in = set(request.shards), self._participant.writers_in
        spans = _spans_of(request.tables) if request.wait else ()
        writers = [prepared for span in spans for prepared in writers_in(shards, span)]
        self.wait_out(writers, call, compare)

    def _fetch(self, request: Fetch) -> Message:
        changes = []
        size = covered = horizon = 0
        for version, table, key, shard in request.entries:
            if size > limits.SLICE_BYTES:
                break
            covered += 1
            horizon = max(horizon, self._store.horizon[shard])
            item = Item(table, key, shard)
            row = self._store.read(item, version)
            if row.version == version:
                size += size_of(row.values)
                if row.values is None or not request.only_deletes:
                    changes.append(Change(item, row))
        return Fetched(changes, covered, horizon, self._store.definitions(changes))
