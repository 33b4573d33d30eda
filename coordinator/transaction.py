"""Runs a read-write transaction at its coordinator: its locks, its reads and its commit."""

import asyncio
from collections.abc import AsyncIterator, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import filterfalse, repeat
from typing import Any, NamedTuple, Protocol

from msgspec import Struct

from quorlite.coordinator.arrivals import Arrivals
from quorlite.coordinator.base_transaction import BaseTransaction
from quorlite.coordinator.cluster import Cluster
from quorlite.coordinator.commit import CommitFailure
from quorlite.coordinator.locking import Locker
from quorlite.coordinator.proposal import NEW_ROWS_FOR_ONE, HeldLocks, Proposal, build_proposal
from quorlite.coordinator.sorted_rows import Pad, SortedRows
from quorlite.coordinator.stalls import wait_for_silent
from quorlite.coordinator.transaction_ids import TransactionIds
from quorlite.coordinator.write_set import PENDING, Writes, WriteSet
from quorlite.protocol import limits
from quorlite.protocol.catalog import ANSWERS, KV, MARKERS, SCHEMA, SEQUENCES, Table
from quorlite.protocol.deadlines import TTL_SLOT, ttl_at
from quorlite.protocol.errors import Conflict, TooLarge, TransactionExpired
from quorlite.protocol.items import (
    ABSENT,
    Arrival,
    Change,
    Item,
    Ordering,
    Row,
    Span,
    Values,
    Write,
    by_table,
    keys_of,
    size_of,
    total_size_of,
)
from quorlite.protocol.messages import Claim, HeldSpan, Page, ReadSpan, Reason, Seen
from quorlite.protocol.slices import in_slices
from quorlite.replication.peers import Failover, check_a_majority_has_it
from quorlite.replication.placement import Group, covers

# Past any of these, a transaction locks whole tables rather than further ranges.
MOST_RANGES, MOST_RANGE_ROWS, MOST_RANGE_BYTES = 2000, 20_000, 32 * limits.MIB


class LostLocks(Conflict):
    """What a transaction read can no longer be vouched for."""


def lost_locks() -> Conflict:
    return LostLocks(
        "The transaction lost a lock, as when a node fails or stalls, and what it read may have "
        "changed. It is rolled back; run all of it again."
    )


class WrongGuess(Conflict):
    """Prepare refused a transaction that had guessed, which must run again without guessing."""


class Outgrown(TooLarge):
    """A transaction would pass `transaction_rows` or `transaction_bytes`."""


class Deferred(Protocol):
    """Puts off the writes to one table, so that their locks are taken late and in order."""

    async def items(self) -> Iterable[Item]:
        """Return the items that must be locked and read first."""

    async def further_items(self, txn: "Transaction") -> Iterable[Item]:
        """Return the items that must be locked as well, going by the rows of the first ones.

        Only the holder of the first locks ever asks for these.
        """

    async def write(self, txn: "Transaction") -> None:
        """Make the writes. A failure that leaves the transaction open has written nothing."""


class Room(NamedTuple):
    """Holds an amount of `transaction_rows` and of `transaction_bytes`."""

    rows: int
    size: int


class _State(Struct):
    """Holds what an undo puts back besides the writes."""

    context: Any = None
    deferred: Mapping[int, Deferred] = {}
    tables: Mapping[int, Table] = {}
    ids: Mapping[int, int] = {}
    abandoned: Mapping[int, int] = {}


class Transaction(BaseTransaction):
    """Reads and buffers writes under strict two-phase locking.

    An optimistic one takes no locks before prepare, and supposes every key that it reads to be
    absent. Prepare's check makes that as safe as any other read, and saves a round. One that may
    guess does the same for the rows that a large INSERT adds, and locks the rest as usual.
    """

    # Whether the members of a convoy share it.
    convoy = False
    # Whether it tells nobody anything before its commit, and would be run again if refused.
    may_guess = False

    def __init__(self, cluster: Cluster, age: int, optimistic: bool = False) -> None:
        super().__init__()
        self.id = next(cluster.txn_ids)
        self.optimistic = optimistic
        # A marker that it has read, for each table or view.
        self.markers: dict[bytes, Item] = {}
        # The deferred writes to each table. It is replaced, never changed in place.
        self.deferred: Mapping[int, Deferred] = {}
        # The SQL tables written, and those whose rows are bookkeeping and not the user's.
        self.tables: dict[int, Table] = {}
        self.uncounted = {SCHEMA.id, MARKERS.id, SEQUENCES.id}
        self.ids = TransactionIds(cluster)
        # Prepare refuses the transaction if one of these items was deleted after its version.
        self.unused_since: dict[Item, int] = {}
        # The rows that it had written to each table that it dropped. This is only ever replaced.
        self._abandoned: Mapping[int, int] = {}
        self._cluster = cluster
        self._age = age
        self._locker: Locker | None = None
        self._released = False
        self._locks: dict[Item, bool] = {}
        self._reads: dict[Item, Row] = {}
        self._span_locks: dict[Span, bool] = {}
        # The rows that are locked only as part of a range, which count against no limit.
        self._in_ranges: dict[Item, int] = {}
        self._range_bytes = 0
        self.arrivals = Arrivals({KV.id: cluster.indexed_kv_slots}, self._reads)
        self._newest_scanned = 0
        self._has_listed = self._has_guessed = False
        self._writes = WriteSet(self.savepoints)
        self._saved: _State | None = None
        self._rows = 0
        self._size = 0

    @property
    def has_writes(self) -> bool:
        return bool(self._writes.latest)

    @property
    def lock_rounds(self) -> int:
        return self._locker.rounds if self._locker else 0

    @property
    def locks_held(self) -> int:
        return len(self._locks) + (len(self._locker.held.spans) if self._locker else 0)

    @property
    def should_lock_tables(self) -> bool:
        """Say whether it holds so many ranges, or rows in them, that it should lock no more."""
        scans = min(MOST_RANGES, self._cluster.limits.transaction_scans // 2)
        return (
            len(self._in_ranges) > MOST_RANGE_ROWS
            or self._range_bytes > MOST_RANGE_BYTES
            or bool(self._locker and len(self._locker.held.spans) > scans)
        )

    @property
    def room(self) -> Room:
        """Return what is left of its limits."""
        allowed, rows = self._cluster.limits, self._rows - sum(self._abandoned.values())
        return Room(allowed.transaction_rows - rows, allowed.transaction_bytes - self._size)

    def regain(self, room: Room) -> None:
        """Stop counting the locks of a statement that has written nothing, and will start again."""
        now = self.room
        self._rows -= room.rows - now.rows
        self._size -= room.size - now.size

    def check_room_for(self, tables: Sequence[Writes]) -> None:
        """Raise `TooLarge` now if `write_all` would, part of the way through these."""
        (rows, size), latest = self.room, self._writes.latest
        for writes in tables:
            fresh = [i for i in writes if i not in self._locks or i in self._in_ranges]
            new = [item for item in fresh if item not in latest]
            rows -= sum(item.table not in self.uncounted for item in new)
            size -= sum(map(len, keys_of(new))) + total_size_of(writes.values())
            size += total_size_of(map(latest.get, writes)) if len(new) < len(writes) else 0
        if min(rows, size) < 0:
            limit = "transaction_rows" if rows < 0 else "transaction_bytes"
            raise too_large(self._cluster.limits, limit)

    async def lock(
        self, claims: Iterable[Claim], wait: bool = True, in_range: bool = False
    ) -> None:
        """Take these locks in the order given, and remember the rows that they fetch.

        Without `wait`, the first that is taken raises `LockNotAvailable`. Rows that are merely
        `in_range` count against the limits only once they are written.
        """
        wanted = list(filterfalse(self.has, claims))
        done = 0
        while done < len(wanted):
            claims = wanted[done : done + limits.SLICE_ROWS]
            rows = await self._acquire(claims, wait)
            for claim, row in zip(claims, rows, strict=False):
                if claim.arrival:
                    self.arrivals.locked[claim.item] = claim.arrival
                if not in_range:
                    self._count(claim.item, size_of(row.values))
                elif claim.item not in self._locks:
                    self._in_ranges[claim.item] = size = size_of(row.values)
                    self._range_bytes += size
                self._locks[claim.item] = claim.exclusive or self._locks.get(claim.item, False)
                if claim.fetch:
                    # The first reading stands. If a lock was lost since, prepare will tell.
                    self._reads.setdefault(claim.item, row)
                    if claim.item.table == MARKERS.id:
                        self.markers[claim.item.key] = claim.item
            done += len(rows)

    async def _acquire(self, claims: list[Claim], wait: bool) -> list[Row]:
        """Take a leading run of the claims, at least one, and give their rows."""
        if self.optimistic:
            return [ABSENT] * len(claims)
        return await self._locking().lock_keys(claims, wait)

    async def read(self, item: Item, exclusive: bool = False) -> Row:
        if item not in self._writes.latest:
            await self.lock([Claim(item, exclusive, fetch=True)])
        return self.seen(item)

    def seen(self, item: Item) -> Row:
        """Return an item as the transaction has fetched or written it, and otherwise as absent."""
        if item in self._writes.latest:
            values = self._writes.latest[item]
            return ABSENT if values is None else Row(PENDING, values)
        return self._reads.get(item, ABSENT)

    def written(self) -> Mapping[Item, Values | None]:
        return self._writes.latest

    def written_in_order(self, table: int, ordering: Ordering | None, pad: Pad) -> SortedRows:
        return self._writes.in_order(table, ordering, pad)

    def has_read(self, item: Item) -> bool:
        return item in self._reads

    def wrote(self, item: Item) -> bool:
        return item in self._writes.latest

    def writes_in(self, span: Span) -> list[Write]:
        return [
            Write(item, self._writes.latest[item]) for item in self._writes.items_in(span, False)
        ]

    def suppose_absent(self, item: Item) -> None:
        """Take an item for absent without reading it. Prepare checks that, and takes the lock."""
        self._count(item, 0)
        self._reads[item], self._locks[item] = ABSENT, True

    def guess_absent(self, items: list[Item]) -> list[Item]:
        """Suppose absent the items that it has neither locked nor written, and return the rest."""
        locks, written = self._locks, self._writes.latest
        new = [item for item in items if item not in locks and item not in written]
        rest = [] if len(new) == len(items) else [i for i in items if i in locks or i in written]
        self._has_guessed = True
        self._count_all(new, 0)
        self._reads.update(zip(new, repeat(ABSENT)))
        locks.update(zip(new, repeat(True)))
        return rest

    def write(self, item: Item, values: Values | None) -> None:
        """Buffer a write. Prepare takes its lock, if the transaction does not hold it yet."""
        self._count(item, size_of(values) - size_of(self._writes.latest.get(item)))
        self._writes.put(item, values)
        if values is not None and self._waits_for_ranges:
            self.arrivals.note_write(item)

    def write_all(self, writes: Writes) -> None:
        """Buffer the writes of a statement, as `write` does."""
        locks, latest, in_ranges = self._locks, self._writes.latest, self._in_ranges
        new = list(filterfalse(locks.__contains__, writes))
        if in_ranges:
            new += [item for item in writes if in_ranges.pop(item, None) is not None]
        size = total_size_of(writes.values())
        if replaced := latest.keys() & writes.keys():
            size -= total_size_of(map(latest.get, replaced))
        self._count_all(list(filterfalse(latest.__contains__, new)), size)
        self._writes.put_all(writes)
        for item, values in writes.items() if self._waits_for_ranges else ():
            if values is not None:
                self.arrivals.note_write(item)

    @property
    def _waits_for_ranges(self) -> bool:
        """Say whether its writes wait to enter locked ranges. If not, prepare refuses them."""
        return not (self.optimistic or self.convoy or self._has_guessed)

    async def abandon(self, table: int) -> None:
        """Give up the writes to a table that is dropped, and their share of the limits."""
        written = [item for item in self._writes.latest if item.table == table]
        self._abandoned = {**self._abandoned, table: len(written) * (table not in self.uncounted)}
        async for items in in_slices(written):
            for item in items:
                self.write(item, None)

    def arrival_of(self, item: Item, values: Values) -> Arrival | None:
        """Return the arrival that writing this row needs, or None if it can enter no range."""
        if not self._waits_for_ranges or self._span_locks.get(Span(item.table)):
            return None
        return self.arrivals.needed_by(item, values)

    async def lock_arrivals(self) -> None:
        """Wait for any locked ranges that the writes so far enter."""
        unchecked = sorted(self.arrivals.unchecked)
        for start in range(0, len(unchecked), limits.SLICE_ROWS):
            if start:
                await asyncio.sleep(0)
            claims = []
            for item in unchecked[start : start + limits.SLICE_ROWS]:
                values = self._writes.latest.get(item)
                if values and (arrival := self.arrival_of(item, values)):
                    claims.append(Claim(item, True, False, arrival))
            if claims:
                await self.lock(claims)
        self.arrivals.unchecked = {}

    def defer(self, table: int, work: Deferred | None) -> None:
        """Put off work on a table, in place of whatever was put off for it before."""
        others = {other: kept for other, kept in self.deferred.items() if other != table}
        self.deferred = others | {table: work} if work else others

    async def write_deferred_to(self, table: int) -> None:
        """Make the deferred writes to a table, which must happen before it is read."""
        if work := self.deferred.get(table):
            await self._lock_for([work])
            try:
                await work.write(self)
            except Outgrown as failure:
                # Some of the writes are made, so the statement must not start again on disk.
                raise TooLarge(failure.message, failure.limit) from None
            self.defer(table, None)

    async def write_deferred(self) -> None:
        """Make all the deferred writes, which must happen before the commit."""
        if self.deferred:
            await self._lock_for(list(self.deferred.values()))
        for table, work in self.deferred.items():
            await work.write(self)
            self.defer(table, None)

    async def _lock_for(self, deferred: list[Deferred]) -> None:
        await self._lock_in_order([await work.items() for work in deferred])
        await self._lock_in_order([await work.further_items(self) for work in deferred])

    async def _lock_in_order(self, wanted: list[Iterable[Item]]) -> None:
        items = {item for some in wanted for item in some if item not in self._writes.latest}
        await self.lock(Claim(item, True, True) for item in sorted(items))

    def save(self) -> None:
        super().save()
        self._saved = self._state()
        self._writes.save()

    def undo(self) -> None:
        assert self._saved
        super().undo()
        self._size -= self._writes.undo()
        self._return_to(self._saved)
        self._writes.save()

    def open_savepoint(self, name: str) -> None:
        self.savepoints.open(name, self._state(), self._cluster.limits.transaction_bytes)

    def roll_back_to(self, name: str) -> None:
        """Undo what was written since a savepoint. Locks and reads are kept."""
        state, replaced = self.savepoints.roll_back_to(name)
        self._size -= self._writes.put_back(replaced)
        # A savepoint that was made in a deferred transaction's snapshot has no state.
        self._return_to(state or _State())

    def _state(self) -> _State:
        return _State(
            self.context, self.deferred, dict(self.tables), self.ids.written, self._abandoned
        )

    def _return_to(self, state: _State) -> None:
        self.context, self.deferred, self.tables = state.context, state.deferred, dict(state.tables)
        self.ids.written, self._abandoned = state.ids, state.abandoned

    def discard_writes(self) -> None:
        self._writes, self.deferred, self.ids.written = WriteSet(self.savepoints), {}, {}

    def holds(self, span: Span, exclusive: bool) -> bool:
        """Say whether `protect` has locked this span, or its whole table."""
        if not self._span_locks:
            return False
        modes = (self._span_locks.get(span), self._span_locks.get(Span(span.table)))
        return any(mode is not None and (mode or not exclusive) for mode in modes)

    async def protect(
        self, span: Span, exclusive: bool, groups: Sequence[Group], wait: bool = True
    ) -> None:
        """Lock a span without reading it. Any snapshot taken afterwards has its latest rows."""
        if not self.holds(span, exclusive):
            await self._lock_spans([span], exclusive, groups, listing=False, wait=wait)
            self._span_locks[span] = exclusive

    async def lock_ranges(
        self, spans: list[Span], exclusive: bool, groups: Sequence[Group], wait: bool = True
    ) -> list[Item]:
        """Keep rows from entering some ranges of one table, and list those that may be in them.

        The caller must lock every one of those items, which keeps them from changing or leaving.
        """
        items: list[Item] = []
        while spans:
            held, listed = await self._lock_spans(spans, exclusive, groups, True, wait)
            items += listed
            self._has_listed = True
            spans = spans[len(held) :]
        return items

    async def _lock_spans(
        self, spans: list[Span], exclusive: bool, groups: Sequence[Group], listing: bool, wait: bool
    ) -> tuple[list[HeldSpan], list[Item]]:
        locker = self._locking()
        if (scans := len(locker.held.spans)) >= self._cluster.limits.transaction_scans:
            raise TooLarge(
                f"A transaction may scan {scans:,} ranges (transaction_scans); "
                "split it or scan wider ranges.",
                "transaction_scans",
            )
        return await locker.lock_spans(spans, exclusive, groups, listing, wait)

    async def scan(
        self, span: Span, reverse: bool, wanted: int | None, exclusive: bool = False
    ) -> AsyncIterator[list[Change]]:
        """Lock a span, and give its live rows with this transaction's writes laid over them."""
        groups = self._cluster.placement.groups
        [held], _ = await self._lock_spans([span], exclusive, groups, listing=False, wait=True)
        own = self._writes.items_in(span, reverse)
        pages = self._cluster.reads.span(span, reverse, wanted, None, lambda r: self._page(held, r))
        async for page in pages:
            if own and page:
                last = page[-1].item
                written = []
                while own and (own[0] >= last if reverse else own[0] <= last):
                    written.append(own.popleft())
                page = self._writes.overlay(page, written, reverse)
            yield page
        yield self._writes.overlay([], own, reverse)

    async def commit(self) -> int:
        """Commit, or with nothing to write, prove that everything read is still true."""
        assert not self.deferred
        if self.arrivals.unchecked:
            await self.lock_arrivals()
        if self._has_listed and not self.has_writes:
            # A row that had left a range was not read, and the version must be above its leaving.
            self._newest_scanned = await self._cluster.council.snapshot()
        return await self._finish([self._writes.latest])

    async def confirm_reads(self) -> None:
        """Prove that everything read is still true, and stay open."""
        await self._finish([])

    async def _finish(self, versions: list[Writes]) -> int:
        """Commit each set of writes at a version of its own, or with none, validate the reads.

        An attempt that a lost node interrupts has written nothing, and is made again.
        """
        cluster, peers = self._cluster, self._cluster.peers
        if versions:
            self.ids.give_back_unwritten()
        proposal, writes = await self._proposal(versions), any(versions)
        proposal.ids = self.ids.written.items()
        groups = dict.fromkeys(group for units in proposal.slices for group, _ in units)
        if writes:
            groups[cluster.council.members] = None
        # A first wait for a majority counts against the same deadline as the retries.
        failover = Failover(peers, groups, None if covers(groups, peers.up) else peers.deadline())
        while True:
            await failover.reach()
            outcome: int | CommitFailure
            self.ids.may_be_committed = bool(versions)
            if writes:
                outcome = await cluster.committer.commit(proposal)
            else:
                # Whatever was decided before the check is either seen by it or already read.
                version = max(
                    cluster.council.reached,
                    self._newest_scanned,
                    *(row.version for row in self._reads.values()),
                )
                outcome = await cluster.committer.validate(proposal) or version
            if not isinstance(outcome, CommitFailure):
                return outcome
            self.ids.may_be_committed = False
            if outcome is CommitFailure.REFUSED:
                raise WrongGuess(lost_locks().message) if self._has_guessed else lost_locks()
            await failover.pause()

    def outrank(self) -> None:
        """Count as the oldest in any deadlock from now on, having much work to lose."""
        self._locking().age = 0

    def release(self) -> None:
        self._released = True
        self.ids.end()
        if self._locker:
            self._locker.release()

    def _locking(self) -> Locker:
        if self._released:
            raise TransactionExpired("The transaction was rolled back while it ran a request.")
        self._locker = self._locker or Locker(self._cluster, self.id, self._age)
        self._locker.busy_seconds = self.connection.busy_seconds
        return self._locker

    def has(self, claim: Claim) -> bool:
        """Say whether the transaction has this lock already, and the row if that is claimed too."""
        exclusive = self._locks.get(claim.item)
        return (
            exclusive is not None
            and (exclusive or not claim.exclusive)
            and (not claim.fetch or claim.item in self._reads)
            and (not claim.arrival or self.arrivals.has_locked(claim.item, claim.arrival))
        )

    def _count(self, item: Item, size: int) -> None:
        """Count an item and its bytes against the transaction's limits."""
        if item.table == ANSWERS.id:
            return
        in_range = self._in_ranges.pop(item, None) if self._in_ranges else None
        if (in_range is not None or item not in self._locks) and item not in self._writes.latest:
            self._rows += item.table not in self.uncounted
            size += len(item.key)
        self._grow(size)

    def _count_all(self, new: list[Item], size: int) -> None:
        """Count the items that it has not met before, and some more bytes."""
        if new:
            for table, items in by_table(new).items():
                self._rows += len(items) * (table not in self.uncounted)
            size += sum(map(len, keys_of(new)))
        self._grow(size)

    def _grow(self, size: int) -> None:
        self._size += size
        allowed = self._cluster.limits
        if self._rows - sum(self._abandoned.values()) > allowed.transaction_rows:
            raise too_many_rows(allowed.transaction_rows)
        if self._size > allowed.transaction_bytes:
            raise too_large(allowed, "transaction_bytes")

    async def _page(self, held: HeldSpan, request: ReadSpan) -> dict[str, Page]:
        """Read a page of a locked span from the replicas that granted the lock."""
        groups, peers = self._cluster.placement.groups, self._cluster.peers
        requests, since = dict.fromkeys(held.owners, request), self._locking().held.since
        result = await peers.poll(requests, groups, settled=lambda answers: False)
        check_a_majority_has_it(groups, result.refusing(Reason.LOST))
        assert since is not None
        await wait_for_silent(
            peers, requests, result, since, lambda: not covers(groups, result.answers)
        )
        # A replica whose rows were not used cannot vouch that none was missed.
        for node in [node for node in held.owners if node not in result.answers]:
            del held.owners[node]
        if not covers(groups, held.owners):
            raise lost_locks()
        scanned = (c.row.version for page in result.answers.values() for c in page.changes)
        self._newest_scanned = max(self._newest_scanned, max(scanned, default=0))
        return result.answers

    async def _proposal(self, versions: list[Writes]) -> Proposal:
        """Build the proposal, a part at a time if it is large."""
        # The write to an item that was read as never written stands for that read too.
        written = versions[0] if len(versions) == 1 and not self._abandoned else {}
        unused_since = self.unused_since
        checked = {
            item: row
            for item, row in self._reads.items()
            if row.version or item not in written or item in unused_since
        }
        reads = (
            Seen(item, row.version, row.values is not None, unused_since.get(item))
            for item, row in checked.items()
        )
        writes = self._writes_of(versions, checked)
        locks = self._locker.held if self._locker else None if self.optimistic else HeldLocks()
        earlier = len(versions) - 1 if any(versions) else 0
        build = partial(build_proposal, self._cluster.placement, self.id)
        if locks is None or len(checked) + sum(map(len, versions)) < 10 * limits.SLICE_ROWS:
            return build(list(reads), list(writes), locks, self.tables, earlier)
        proposal, of_keys = build([], [], locks, None, earlier), replace(locks, spans=[])
        proposal.rows, proposal.size = limits.SLICE_ROWS, limits.SLICE_BYTES
        async for some_reads in in_slices(reads):
            proposal.slices += build(some_reads, [], of_keys).slices
        async for some_writes in in_slices(writes, NEW_ROWS_FOR_ONE):
            proposal.slices += build([], some_writes, of_keys, self.tables).slices
        return proposal

    def _writes_of(self, versions: list[Writes], checked: Container[Item]) -> Iterator[Write]:
        now, reads = self._cluster.supervisor.loop.time, self._reads
        for place, written in enumerate(versions, 1):
            for item, values in written.items():
                if item.table in self._abandoned:
                    continue
                if item.table == KV.id and values and len(values) == TTL_SLOT + 1:
                    values = (*values[:TTL_SLOT], ttl_at(values[TTL_SLOT], now()))
                is_new = item not in checked and item in reads
                before = self.arrivals.before(item) if values and not is_new else None
                yield Write(item, values, len(versions) - place, before, is_new)


def too_many_rows(limit: int) -> TooLarge:
    return Outgrown(
        f"A transaction may touch {limit:,} rows (transaction_rows); split it. "
        "Nothing was written.",
        "transaction_rows",
    )


def too_large(allowed: limits.Limits, limit: str) -> TooLarge:
    """Return the error for passing `transaction_rows` or `transaction_bytes`."""
    if limit == "transaction_rows":
        return too_many_rows(allowed.transaction_rows)
    return Outgrown(
        f"A transaction may read and write {allowed.transaction_bytes:,} bytes "
        "(transaction_bytes); split it. Nothing was written.",
        "transaction_bytes",
    )
