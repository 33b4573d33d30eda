"""Holds transactions' locks at this replica before they prepare.

Dropping them is always safe, since prepare checks every read again and refuses a range that was
read under another owner. They go at once if the coordinator hangs up. If it only falls silent they
lapse: once the transaction's patience is over, they go to whoever wants them. Until then, the
coordinator can reclaim them.
"""

import asyncio
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import count, islice

from quorlite.nodes.index_reads import UNINDEXED, Unindexed, items_in
from quorlite.nodes.locks import LockTable, Target, Waiter
from quorlite.nodes.losses import LOST, RowLost, unless_lost
from quorlite.nodes.store import Store
from quorlite.protocol import limits
from quorlite.protocol.calls import UNREACHABLE, Call, Dispatcher, PeerSession
from quorlite.protocol.items import ABSENT, Arrival, Item, Row, Span, size_of
from quorlite.protocol.messages import (
    BreakWait,
    Claim,
    CommitId,
    Granted,
    HandBack,
    ListWaits,
    Lock,
    LockKeys,
    LockSpans,
    Message,
    OwnerId,
    Peek,
    Reason,
    Reclaim,
    Refusal,
    Release,
    Rows,
    TxnId,
    Wait,
    Waits,
    Wanted,
)
from quorlite.protocol.patience import patience_seconds
from quorlite.protocol.supervisor import Supervisor

_SILENT_SECONDS = limits.SUSPECT_AFTER_HEARTBEATS * limits.HEARTBEAT_SECONDS


@dataclass(eq=False, slots=True)
class LockOwner:
    """Owns one transaction's locks at this replica."""

    id: OwnerId
    txn: TxnId
    session: PeerSession | None
    # Set at prepare. From then on only that commit's decision frees the locks.
    commit: CommitId | None = None
    # The latest lock request, and the lock table's mark before each of its claims.
    number: int = 0
    marks: list[int] = field(default_factory=list)
    # When it first asked for a lock here, moved on by the time that it has waited for any.
    since: float | None = None
    # While its coordinator is silent, this timer first makes it yield, and then drops it.
    lapse: asyncio.TimerHandle | None = None

    def patience_at(self, now: float) -> float:
        """Return how much longer to wait for its coordinator, which has just been found silent."""
        return 0 if self.since is None else patience_seconds(now - _SILENT_SECONDS - self.since)


@dataclass(slots=True)
class _Waiting:
    request: Lock
    call: Call
    waiter: Waiter[LockOwner]
    since: float
    timeout: asyncio.TimerHandle


def _wanted(waiter: Waiter[LockOwner]) -> Wanted:
    target, shown = waiter.target, limits.SHOWN_KEY_BYTES
    if isinstance(target, Arrival):
        return Wanted(target.table, waiter.exclusive, b"", of_index=True)
    if isinstance(target, Span):
        end = target.high and target.high[:shown]
        return Wanted(
            target.table, waiter.exclusive, target.low[:shown], True, end, bool(target.ordering)
        )
    return Wanted(target.table, waiter.exclusive, target.key[:shown])


class LockManager:
    """Serves coordinators' lock requests, and times out or breaks their waits."""

    def __init__(
        self,
        supervisor: Supervisor,
        dispatcher: Dispatcher,
        store: Store,
        boot: int,
        lock_timeout_seconds: float,
    ) -> None:
        self.locks: LockTable[LockOwner] = LockTable()
        # Called when a wait starts. Whoever reports waits to the council sets it.
        self.on_wait: Callable[[], None] = lambda: None
        # The waits that are over, by the reason for their refusal. None counts those granted.
        self.ended_waits: Counter[Reason | None] = Counter()
        self.waited_seconds = 0.0
        # The cycles whose victim waited here, each with the time when it was broken.
        self.deadlocks: deque[tuple[float, tuple[Wait, ...]]] = deque(
            maxlen=limits.RECENT_DEADLOCKS
        )
        self._supervisor = supervisor
        self._store = store
        self._boot = boot
        self._lock_timeout_seconds = lock_timeout_seconds
        self._counter = count(1)
        self._owners: dict[TxnId, LockOwner] = {}
        self._waiting: dict[TxnId, _Waiting] = {}
        # The lapsed owners whose locks go to whoever wants them.
        self.yielding: set[LockOwner] = set()
        dispatcher.handle(LockKeys, self._lock_keys)
        dispatcher.handle(LockSpans, self._lock_spans)
        dispatcher.handle(Peek, lambda ask, call: call.reply(unless_lost(lambda: self._peek(ask))))
        dispatcher.handle(HandBack, self._hand_back)
        dispatcher.handle(Release, lambda notice, _: self.drop(notice.txn))
        dispatcher.handle(Reclaim, self._reclaim)
        dispatcher.handle(BreakWait, self._break_wait)
        dispatcher.handle(ListWaits, lambda _, call: call.reply(Waits(self.waits(described=True))))
        dispatcher.on_session_lost.append(self._session_lost)
        dispatcher.sessions_in_use.append(lambda: (each.session for each in self._owners.values()))

    @property
    def has_waiters(self) -> bool:
        return bool(self._waiting)

    @property
    def waiters(self) -> int:
        return len(self._waiting)

    def find(self, txn: TxnId) -> LockOwner:
        """Return the transaction's owner, or a new one that holds nothing and is not kept."""
        return self._owners.get(txn) or LockOwner((self._boot, next(self._counter)), txn, None)

    def would_wait(self, txn: TxnId, item: Item) -> bool:
        """Say whether another transaction has any lock on this key."""
        holders = self.locks.holders_against(item, True)
        return any(holder.txn != txn and holder not in self.yielding for holder in holders)

    def locks_whole_table(self, txn: TxnId, table: int) -> bool:
        """Say whether another transaction has locked all of a table."""
        holders = self.locks.holders_of_table(table)
        return any(holder.txn != txn and holder not in self.yielding for holder in holders)

    def make_way(self, txn: TxnId | None, targets: Iterable[Target], exclusive: bool) -> None:
        """Drop the yielding owners that stand between a transaction and these locks."""
        for target in targets:
            for holder in list(self.locks.holders_against(target, exclusive)):
                if holder in self.yielding and holder.txn != txn:
                    self.drop(holder.txn)

    def hand_over(self, txn: TxnId, commit: CommitId) -> LockOwner:
        """Give a transaction's locks to a commit. A second attempt gets an owner of its own."""
        self._stop_waiting(txn, Reason.BUSY)
        owner = self.find(txn)
        self._owners.pop(txn, None)
        if owner.lapse:
            self._end_lapse(owner)
        owner.commit = commit
        return owner

    def drop(self, txn: TxnId) -> None:
        self._stop_waiting(txn, Reason.UNREACHABLE)
        if owner := self._owners.pop(txn, None):
            if owner.lapse:
                self._end_lapse(owner)
            self.locks.release(owner)

    def waits(self, described: bool = False) -> list[Wait]:
        """Return this node's edges of the wait-for graph, without the waits that just began."""
        cutoff = self._supervisor.loop.time() - limits.WAIT_REPORT_SECONDS / 2
        waits = []
        for txn, waiting in self._waiting.items():
            if waiting.since <= cutoff:
                waiter = waiting.waiter
                holders = self.locks.holders_against(waiter.target, waiter.exclusive)
                waits.append(
                    Wait(
                        txn,
                        waiting.request.age,
                        waiting.request.number,
                        # A prepared holder waits for nothing, so it is in no cycle.
                        tuple(h.txn for h in holders if h.txn != txn and h.commit is None),
                        tuple(owner.txn for owner in self.locks.ahead_of(waiter)),
                        _wanted(waiter) if described else None,
                    )
                )
        return waits

    def longest_waits(self) -> list[tuple[float, Wait]]:
        """List the oldest waits for an operator, with their seconds and any prepared holders."""
        now, listed = self._supervisor.loop.time(), []
        for txn, waiting in islice(self._waiting.items(), limits.LISTED_ROWS):
            waiter, request = waiting.waiter, waiting.request
            against = self.locks.holders_against(waiter.target, waiter.exclusive)
            holders = dict.fromkeys(owner.txn for owner in against if owner.txn != txn)
            wait = Wait(
                txn,
                request.age,
                request.number,
                tuple(islice(holders, limits.LISTED_ROWS)),
                tuple(owner.txn for owner in self.locks.ahead_of(waiter)[: limits.LISTED_ROWS]),
                _wanted(waiter),
            )
            listed.append((now - waiting.since, wait))
        return listed

    def turn_waiters_away(self) -> None:
        """Send every waiter to another replica, since nobody would see its deadlock here."""
        # Last in line first, so that nobody is granted a lock by another's leaving.
        for txn in reversed(list(self._waiting)):
            self._stop_waiting(txn, UNREACHABLE.reason)

    def _begin(self, request: Lock, call: Call) -> LockOwner:
        self._stop_waiting(request.txn, Reason.BUSY)
        owner = self._owners[request.txn] = self.find(request.txn)
        if owner.session is None:
            owner.session, owner.since = call.session, self._supervisor.loop.time()
        owner.number, owner.marks = request.number, [self.locks.mark(owner)]
        return owner

    def _lock_keys(self, request: LockKeys, call: Call) -> None:
        owner = self._begin(request, call)
        if request.wait:
            [claim] = request.claims
            wanted: list[Target] = [claim.item, claim.arrival] if claim.arrival else [claim.item]

            def answer() -> Message:
                return Granted(owner.id, [self._fetch(claim)])

            self._queue_for(owner, request, call, wanted, claim.exclusive, answer)
            return
        if self.yielding:
            self._make_way_for(owner.txn, request.claims)
        rows, size, take = [], 0, self.locks.take
        # Claims that come with arrivals are mostly those of an INSERT, whose rows are not there.
        new = [claim.item for claim in request.claims if claim.arrival and claim.fetch]
        absent = set(new).difference(self._store.perhaps_written(new)) if len(new) > 1 else ()
        for claim in request.claims:
            if size > limits.SLICE_BYTES or not take(owner, claim.item, claim.exclusive):
                break
            try:
                if claim.arrival and not take(owner, claim.arrival, True):
                    self.locks.release(owner, owner.marks[-1])
                    break
                rows.append(ABSENT if claim.item in absent else self._fetch(claim))
            except RowLost:
                self.locks.release(owner, owner.marks[-1])
                call.reply(Granted(owner.id, rows) if rows else LOST)
                return
            owner.marks.append(self.locks.mark(owner))
            size += size_of(rows[-1].values)
        call.reply(Granted(owner.id, rows))

    def _lock_spans(self, request: LockSpans, call: Call) -> None:
        owner = self._begin(request, call)

        def answer(spans: list[Span]) -> Message:
            try:
                listed = items_in(self._store, spans) if request.listing else []
            except Unindexed:
                return UNINDEXED
            return Granted(owner.id, [ABSENT] * len(spans), listed)

        if request.wait:
            spans = request.spans
            self._queue_for(
                owner, request, call, [*spans], request.exclusive, lambda: answer(spans)
            )
            return
        if self.yielding:
            self.make_way(owner.txn, request.spans, request.exclusive)
        for span in request.spans:
            if not self.locks.take(owner, span, request.exclusive):
                break
            owner.marks.append(self.locks.mark(owner))
        call.reply(unless_lost(lambda: answer(request.spans[: len(owner.marks) - 1])))

    def _peek(self, request: Peek) -> Message:
        if any(self._store.blank(claim.item.shard) for claim in request.claims):
            return Refusal(Reason.BUSY)
        if self.yielding:
            self._make_way_for(None, request.claims)
        nobody, available = LockOwner((0, 0), ("", 0, 0), None), self.locks.available
        rows: list[Row | None] = []
        size = 0
        for claim in request.claims:
            if size > limits.SLICE_BYTES:
                break
            row = self._fetch(claim) if available(nobody, claim.item, claim.exclusive) else None
            rows.append(row)
            size += size_of(row.values) if row else 0
        return Rows(rows)

    def _fetch(self, claim: Claim) -> Row:
        return self._store.read(claim.item) if claim.fetch else ABSENT

    def _queue_for(
        self,
        owner: LockOwner,
        request: Lock,
        call: Call,
        wanted: list[Target],
        exclusive: bool,
        answer: Callable[[], Message],
    ) -> None:
        """Take some locks one after another, waiting for each as long as it takes, and answer."""
        if self.yielding:
            self.make_way(owner.txn, wanted, exclusive)
        while wanted and self.locks.take(owner, wanted[0], exclusive):
            del wanted[0]
        if not wanted:
            call.reply(unless_lost(answer))
            return

        def granted() -> None:
            self._end_wait(self._waiting.pop(owner.txn), None)
            self._queue_for(owner, request, call, wanted[1:], exclusive, answer)

        self._waiting[owner.txn] = _Waiting(
            request,
            call,
            self.locks.enqueue(owner, wanted[0], exclusive, granted),
            self._supervisor.loop.time(),
            self._supervisor.later(
                self._lock_timeout_seconds, self._stop_waiting, owner.txn, Reason.TIMED_OUT
            ),
        )
        self.on_wait()

    def _stop_waiting(self, txn: TxnId, reason: Reason) -> None:
        if waiting := self._waiting.pop(txn, None):
            self._end_wait(waiting, reason)
            self.locks.cancel(waiting.waiter)
            waiting.call.reply(Refusal(reason))

    def _end_wait(self, waiting: _Waiting, reason: Reason | None) -> None:
        waiting.timeout.cancel()
        self.ended_waits[reason] += 1
        seconds, owner = self._supervisor.loop.time() - waiting.since, waiting.waiter.owner
        self.waited_seconds += seconds
        assert owner.since is not None
        owner.since += seconds

    def _hand_back(self, notice: HandBack, _: Call) -> None:
        owner = self._owners.get(notice.txn)
        if owner and owner.number == notice.number:
            self._stop_waiting(notice.txn, Reason.BUSY)
            if notice.keep < len(owner.marks):
                self.locks.release(owner, owner.marks[notice.keep])

    def _break_wait(self, notice: BreakWait, _: Call) -> None:
        waiting = self._waiting.get(notice.txn)
        if waiting and waiting.request.number == notice.number:
            # Several council members may send this. Only the first finds the wait.
            self.deadlocks.append((self._supervisor.loop.time(), notice.cycle))
            self._stop_waiting(notice.txn, Reason.DEADLOCK)

    def _session_lost(self, session: PeerSession) -> None:
        for owner in [owner for owner in self._owners.values() if owner.session is session]:
            if session.hung_up:
                self.drop(owner.txn)
                continue
            self._stop_waiting(owner.txn, Reason.UNREACHABLE)
            if not owner.lapse:
                seconds = owner.patience_at(self._supervisor.loop.time())
                owner.lapse = self._supervisor.later(seconds, self._yield, owner)

    def _yield(self, owner: LockOwner) -> None:
        self.yielding.add(owner)
        owner.lapse = self._supervisor.later(limits.UNCLAIMED_LOCK_SECONDS, self.drop, owner.txn)
        for waiter in [waiting.waiter for waiting in self._waiting.values()]:
            self.make_way(waiter.owner.txn, [waiter.target], waiter.exclusive)

    def _make_way_for(self, txn: TxnId | None, claims: Iterable[Claim]) -> None:
        for claim in claims:
            self.make_way(txn, filter(None, (claim.item, claim.arrival)), claim.exclusive)

    def _end_lapse(self, owner: LockOwner) -> None:
        assert owner.lapse
        owner.lapse.cancel()
        owner.lapse = None
        self.yielding.discard(owner)

    def _reclaim(self, notice: Reclaim, call: Call) -> None:
        """Keep a coordinator's locks. The release of any other was lost with its connection."""
        kept = set(notice.txns)
        for txn, owner in list(self._owners.items()):
            if txn in kept:
                owner.session = call.session
                if owner.lapse:
                    self._end_lapse(owner)
            elif owner.lapse and owner.session and owner.session.peer == call.session.peer:
                self.drop(txn)
