"""Keeps a council member's counters of automatic ids.

A member grants each request the ids that follow its mark, so no two of its grants overlap. An id
belongs to a node once a majority has granted it. Accepting a commit raises the mark past the ids
that the commit wrote, so whatever a majority grants afterwards is higher.

No grant is answered until a ceiling at or above it is on disk. A busy counter puts its ceiling
ahead, to spare most grants an fsync. After a crash, the member cannot tell which ids below the
ceiling it had granted, and its grants of those do not count.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from quorlite.nodes.database import Database, recall_all, remember
from quorlite.protocol import limits
from quorlite.protocol.calls import Call, Dispatcher
from quorlite.protocol.messages import (
    CounterState,
    CounterStates,
    Done,
    RaiseCounter,
    ReadCounters,
    Reserved,
    ReserveIds,
    ReturnIds,
    TxnId,
)
from quorlite.protocol.supervisor import Supervisor

_FACT_PREFIX = "counter_"
# Each of a burst's first grants waits for the disk, so that a crash then leaves no gap.
EXACT_GRANTS = 32
# After those, the ceiling goes this far ahead. A crash can skip as many ids.
HEADROOM_IDS = 1000
# A copy on another page runs this far ahead, so that it seldom needs writing. It stands in if
# damage takes the counter from a member that is the whole council.
SPARE_IDS = 10_000
# A burst ends once its counter has been idle for this long.
IDLE_SECONDS = 1.0


def stored_counters(database: Database) -> dict[int, CounterState]:
    stored = recall_all(database.connection, _FACT_PREFIX, CounterState)
    return {int(name): state for name, state in stored.items()}


def _follows(later: TxnId, earlier: TxnId) -> bool:
    """Say whether one run of one node sent both messages, in this order."""
    return later[:2] == earlier[:2] and later > earlier


@dataclass(slots=True)
class _Counter:
    # The highest id that an accepted commit wrote, and the highest that is granted or written.
    written: int = 0
    mark: int = 0
    # Ids up to here may have been granted before this run.
    doubt: int = 0
    ceiling: int = 0
    spare: int = 0
    # This counts the raises of the ceiling that have yet to reach the disk.
    syncs_awaited: int = 0
    # The latest request that moved the mark. Its node has every id from `floor` up to the mark.
    holder: TxnId = ("", 0, 0)
    floor: int = 0
    grants_in_burst: int = 0
    # It has changed since the last call of `Counters.idle`.
    changed: bool = True

    @property
    def state(self) -> CounterState:
        return CounterState(self.written, self.mark, self.doubt)


class Counters:
    """Grants ids, takes back unused ones, and keeps each counter's marks on disk."""

    def __init__(self, dispatcher: Dispatcher, database: Database, supervisor: Supervisor) -> None:
        self._database = database
        self._supervisor = supervisor
        self._counters = {
            number: _Counter(state.written, state.mark, state.doubt)
            for number, state in stored_counters(database).items()
        }
        # A database that has just been mended has no spare copies.
        for number, counter in self._counters.items():
            self._store(number, counter)
        dispatcher.handle(ReserveIds, self._reserve)
        dispatcher.handle(ReturnIds, self._take_back)
        dispatcher.handle(RaiseCounter, self._raise)
        dispatcher.handle(ReadCounters, lambda _, call: call.reply(CounterStates(self.states())))

    def states(self) -> dict[int, CounterState]:
        return {number: counter.state for number, counter in self._counters.items()}

    def note_written(self, ids: Iterable[tuple[int, int]]) -> None:
        """Raise counters past ids that rows have. That is durable after the next sync."""
        for number, written in ids:
            counter = self._counter(number)
            if written > counter.written:
                counter.written, counter.mark = written, max(counter.mark, written)
                self._store(number, counter)

    def merge(self, states: Mapping[int, CounterState]) -> None:
        """Take over another member's counters, with all that it may have granted."""
        for number, state in states.items():
            counter = self._counter(number)
            counter.written = max(counter.written, state.written)
            counter.floor = counter.mark = max(counter.mark, state.mark)
            counter.doubt = max(counter.doubt, state.doubt)
            self._store(number, counter)

    def lower_ceilings(self) -> None:
        """Store every counter's exact mark, so that the next run leaves no gap."""
        for number, counter in self._counters.items():
            self._lower_ceiling(number, counter)

    def idle(self) -> list[int]:
        """Return the counters that nothing has touched since the last call."""
        idle = [number for number, counter in self._counters.items() if not counter.changed]
        for counter in self._counters.values():
            counter.changed = False
        return idle

    def forget(self, numbers: Iterable[int]) -> None:
        """Delete those of these counters that are still idle."""
        for number in numbers:
            if not self._counters[number].changed:
                del self._counters[number]
                self._database.forget(f"{_FACT_PREFIX}{number}")

    def _counter(self, number: int) -> _Counter:
        if number not in self._counters:
            self._counters[number] = _Counter()
        self._counters[number].changed = True
        return self._counters[number]

    def _store(self, number: int, counter: _Counter) -> None:
        state = CounterState(counter.written, counter.mark, max(counter.doubt, counter.ceiling))
        self._database.remember(name := f"{_FACT_PREFIX}{number}", state)
        if (highest := max(state.mark, state.doubt)) > counter.spare:
            counter.spare = min(highest + SPARE_IDS, limits.HIGHEST_ID)
            spare = CounterState(state.written, state.written, counter.spare)
            remember(self._database.connection, name, spare, "spare_facts")

    def _reserve(self, request: ReserveIds, call: Call) -> None:
        number, counter = request.counter, self._counter(request.counter)
        answer = Reserved(counter.state)
        last = min(max(counter.mark, request.floor) + request.count, limits.HIGHEST_ID)
        if last > counter.mark:
            if not _follows(request.id, counter.holder):
                counter.floor = counter.mark
            counter.holder, counter.mark = request.id, last
        counter.grants_in_burst += 1
        if counter.grants_in_burst == 1:
            self._supervisor.later(IDLE_SECONDS, self._end_burst_if_idle, number, counter, 1)
        if last <= counter.ceiling and not counter.syncs_awaited:
            call.reply(answer)
            return

        def synced() -> None:
            counter.syncs_awaited -= raised
            call.reply(answer)

        if raised := last > counter.ceiling:
            headroom = HEADROOM_IDS * (counter.grants_in_burst > EXACT_GRANTS)
            counter.ceiling = min(last + headroom, limits.HIGHEST_ID)
            counter.syncs_awaited += 1
            self._store(number, counter)
        self._database.after_sync(synced)

    def _take_back(self, notice: ReturnIds, _: Call) -> None:
        counter = self._counters.get(notice.counter)
        # A notice that an old connection delivers late must not undo a grant made since.
        if counter and counter.mark == notice.last and _follows(notice.id, counter.holder):
            counter.mark = max(notice.first - 1, counter.floor, counter.written)
            if counter.grants_in_burst <= EXACT_GRANTS:
                self._lower_ceiling(notice.counter, counter)

    def _raise(self, request: RaiseCounter, call: Call) -> None:
        self.note_written([(request.counter, request.written)])
        self._database.after_sync(lambda: call.reply(Done()))

    def _end_burst_if_idle(self, number: int, counter: _Counter, grants: int) -> None:
        if (now := counter.grants_in_burst) > grants:
            self._supervisor.later(IDLE_SECONDS, self._end_burst_if_idle, number, counter, now)
        elif self._counters.get(number) is counter:
            counter.grants_in_burst = 0
            self._lower_ceiling(number, counter)

    def _lower_ceiling(self, number: int, counter: _Counter) -> None:
        if counter.ceiling > counter.mark:
            counter.ceiling = counter.mark
            self._store(number, counter)
            self._database.after_sync(lambda: None, spare=True)
