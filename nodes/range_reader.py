"""Answers requests for pages of index ranges at a replica."""

from collections.abc import Mapping
from functools import partial

from quorlite.nodes.index_reads import UNINDEXED, IndexSearch, Unindexed, up_to
from quorlite.nodes.lock_manager import LockManager
from quorlite.nodes.losses import unless_lost
from quorlite.nodes.participant import Participant
from quorlite.nodes.reader import Reader
from quorlite.nodes.store import Store
from quorlite.protocol import limits
from quorlite.protocol.calls import Call, Dispatcher
from quorlite.protocol.catalog import MARKERS
from quorlite.protocol.items import Change, Row, Span, size_of
from quorlite.protocol.messages import (
    Message,
    RangePage,
    RangePages,
    RangeRead,
    ReadRanges,
    Reason,
    Refusal,
)
from quorlite.protocol.supervisor import Supervisor

ANSWER_ROWS = 4 * limits.SLICE_ROWS
# An index that is nearly built is waited for, since the alternative is to lock or copy the table.
INDEX_WAITS = 100


class RangeReader:
    """Serves `ReadRanges`. It takes no locks, and waits only for writes that bear on the answer."""

    def __init__(
        self,
        name: str,
        supervisor: Supervisor,
        dispatcher: Dispatcher,
        store: Store,
        lock_manager: LockManager,
        participant: Participant,
        reader: Reader,
        held: Mapping[int, bool],
    ) -> None:
        self._name = name
        self._supervisor = supervisor
        self._store = store
        self._lock_manager = lock_manager
        self._participant = participant
        self._reader = reader
        self._held = held
        dispatcher.handle(ReadRanges, self._read)

    def _read(self, request: ReadRanges, call: Call, tries: int = INDEX_WAITS) -> None:
        answer, table = unless_lost(partial(self._pages, request)), request.ranges[0].span.table
        if answer is UNINDEXED and tries and self._store.is_nearly_indexed(table):
            self._supervisor.later(limits.RETRY_SECONDS, self._read, request, call, tries - 1)
            return
        writers = self._participant.writers_of(Span(table))
        if answer is UNINDEXED:
            # The table or the index may be one whose creation has just been acknowledged.
            writers += self._participant.writers_of(Span(MARKERS.id))
        if writers and (not isinstance(answer, RangePages) or self._may_change(request, answer)):
            # The next pages may reach further, so every writer of the table is waited for.
            self._reader.wait_out(writers, call, partial(self._pages, request))
        else:
            call.reply(answer)

    def _may_change(self, request: ReadRanges, answer: RangePages) -> bool:
        """Say whether a prepared write would add a row to these pages, or change one of theirs."""
        writers_of = self._participant.writers_of
        for wanted, page in zip(request.ranges, answer.pages, strict=False):
            if writers_of(wanted.span if page.last is None else up_to(wanted, page.last)):
                return True
            # Rows that are not read from a snapshot are read again under their locks.
            if request.at is not None and any(writers_of(c.item) for c in page.changes):
                return True
        return False

    def _pages(self, request: ReadRanges) -> Message:
        if request.at is not None and request.at < max(self._store.horizon.values(), default=0):
            return Refusal(Reason.TOO_OLD)
        answer = RangePages([], [])
        table = request.ranges[0].span.table
        if request.skipping and self._lock_manager.locks_whole_table(request.skipping, table):
            return RangePages([RangePage([], [], None)] * len(request.ranges), [])
        rows, size = ANSWER_ROWS, limits.SLICE_BYTES
        try:
            search = IndexSearch(self._store, table, request.at)
            for wanted in request.ranges:
                page, used = self._page(search, request, wanted, answer, rows, size)
                answer.pages.append(page)
                rows, size = rows - len(page.changes) - 1, size - used
                if rows <= 0 or size <= 0 or len(answer.skipped) >= ANSWER_ROWS:
                    break
        except Unindexed:
            return UNINDEXED
        return answer

    def _page(
        self,
        search: IndexSearch,
        request: ReadRanges,
        wanted: RangeRead,
        answer: RangePages,
        most_rows: int,
        most_bytes: int,
    ) -> tuple[RangePage, int]:
        """Return a range's first page and its size, and add any skipped rows to the answer."""
        changes: list[Change] = []
        entries: list[bytes] = []
        size, last, limit = 0, None, min(wanted.limit, most_rows)
        slots = set(request.slots)
        without_values = set(request.askers_shards if request.asker != self._name else ())
        for entry, change in search.entries(wanted.span, wanted.reverse):
            is_full = len(changes) >= limit or size >= most_bytes
            if (is_full or len(answer.skipped) >= ANSWER_ROWS) and last not in (None, entry):
                return RangePage(changes, entries, last), size
            last = entry
            if not self._held[change.item.shard]:
                continue
            if request.skipping and self._lock_manager.would_wait(request.skipping, change.item):
                answer.skipped.append(change.item)
                continue
            stored = change.row.values or ()
            values = tuple([value if slot in slots else None for slot, value in enumerate(stored)])
            # Every replica counts the same bytes, so that their pages end at the same row.
            size += len(entry) + size_of(values)
            if change.item.shard in without_values:
                values = ()
            changes.append(Change(change.item, Row(change.row.version, values)))
            entries.append(entry)
        return RangePage(changes, entries, None), size
