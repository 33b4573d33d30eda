"""A read-write transaction at its coordinator: what it has read, and the writes it buffers."""

from bisect import bisect_left
from collections import deque
from collections.abc import AsyncIterator, Iterable

from quorlite.coordinator.cluster import Cluster
from quorlite.coordinator.commit import Failure, Proposal, Share
from quorlite.coordinator.locking import Locker
from quorlite.protocol import limits
from quorlite.protocol.catalog import ANSWERS
from quorlite.protocol.errors import Conflict, TooLarge
from quorlite.protocol.items import ABSENT, Change, Item, Row, Span, Values, Write, size_of
from quorlite.protocol.messages import Claim, HeldSpan, Page, Piece, ReadSpan, Seen
from quorlite.replication.placement import Group, covers

# The version of a row that the transaction has written and not yet committed. No commit has it.
PENDING = 1


def lost_locks() -> Conflict:
    return Conflict(
        "The transaction lost a lock, as when a node fails or stalls, and what it read may have "
        "changed. It is rolled back; run all of it again."
    )


class Transaction:
    """Strict two-phase locking.

    An optimistic one takes no locks before prepare, and supposes every key that it reads to be
    absent. Prepare's check makes that as safe as any other read, and saves a round.
    """

    def __init__(self, cluster: Cluster, age: int, optimistic: bool = False) -> None:
        self.id = next(cluster.txn_ids)
        self.optimistic = optimistic
        self._cluster = cluster
        self._age = age
        self._locker: Locker | None = None
        self._locks: dict[Item, bool] = {}
        self._reads: dict[Item, Row] = {}
        self._spans: list[HeldSpan] = []
        self._newest_scanned = 0
        self._writes: dict[Item, Values | None] = {}
        self._write_order: list[Item] = []
        self._rows = 0
        self._size = 0

    @property
    def has_writes(self) -> bool:
        return bool(self._writes)

    async def lock(self, claims: Iterable[Claim]) -> None:
        """Take these locks in the order given, and remember the rows that they fetch."""
        wanted = [claim for claim in claims if not self._has(claim)]
        done = 0
        while done < len(wanted):
            claims = wanted[done : done + limits.SLICE_ROWS]
            if self.optimistic:
                rows = [ABSENT] * len(claims)
            else:
                rows = await self._locking().lock_keys(claims)
            for claim, row in zip(claims, rows, strict=False):
                self._count(claim.item, size_of(row.values))
                self._locks[claim.item] = claim.exclusive or self._locks.get(claim.item, False)
                if claim.fetch:
                    # The first reading stands. If a lock was lost since, prepare will tell.
                    self._reads.setdefault(claim.item, row)
            done += len(rows)

    async def read(self, item: Item, exclusive: bool = False) -> Row:
        if item in self._writes:
            values = self._writes[item]
            return ABSENT if values is None else Row(PENDING, values)
        await self.lock([Claim(item, exclusive, fetch=True)])
        return self._reads[item]

    def suppose_absent(self, item: Item) -> None:
        self._reads[item] = ABSENT

    def write(self, item: Item, values: Values | None) -> None:
        """Buffer a write. Prepare takes its lock, if the transaction does not hold it yet."""
        self._count(item, size_of(values) - size_of(self._writes.get(item)))
        self._writes[item] = values

    def discard_writes(self) -> None:
        self._writes, self._write_order = {}, []

    async def scan(
        self, span: Span, reverse: bool, wanted: int | None, exclusive: bool = False
    ) -> AsyncIterator[list[Change]]:
        """Lock a span, and give its live rows with this transaction's writes laid over them."""
        if len(self._spans) >= self._cluster.limits.transaction_scans:
            raise TooLarge(
                f"A transaction may scan {len(self._spans):,} ranges (transaction_scans); "
                "split it or scan wider ranges."
            )
        held = await self._locking().lock_span(span, exclusive)
        self._spans.append(held)
        own = self._writes_in(span, reverse)
        pages = self._cluster.reads.span(span, reverse, wanted, None, lambda r: self._page(held, r))
        async for page in pages:
            if own and page:
                last = page[-1].item
                written = []
                while own and (own[0] >= last if reverse else own[0] <= last):
                    written.append(own.popleft())
                page = self._overlay(page, written, reverse)
            yield page
        yield self._overlay([], own, reverse)

    async def commit(self) -> int:
        """Commit, or with nothing to write, prove that everything read is still true."""
        cluster, peers = self._cluster, self._cluster.peers
        proposal = self._proposal()
        groups = dict.fromkeys(group for shares in proposal.slices for group, _ in shares)
        if self._writes:
            groups[cluster.council.members] = None
        deadline = None
        while True:
            if not covers(groups, peers.up):
                deadline = deadline or peers.deadline()
                await peers.reach(groups, deadline)
            outcome: int | Failure
            if self._writes:
                outcome = await cluster.committer.commit(proposal)
            else:
                # Whatever was decided before the check is either seen by it or already read.
                version = max(
                    cluster.council.reached,
                    self._newest_scanned,
                    *(row.version for row in self._reads.values()),
                )
                outcome = await cluster.committer.validate(proposal) or version
            if outcome is Failure.REFUSED:
                raise lost_locks()
            if outcome is not Failure.INTERRUPTED:
                return outcome
            deadline = deadline or peers.deadline()
            await peers.pause(deadline)

    def release(self) -> None:
        if self._locker:
            self._locker.release()

    def _locking(self) -> Locker:
        self._locker = self._locker or Locker(self._cluster, self.id, self._age)
        return self._locker

    def _has(self, claim: Claim) -> bool:
        exclusive = self._locks.get(claim.item)
        return (
            exclusive is not None
            and (exclusive or not claim.exclusive)
            and (not claim.fetch or claim.item in self._reads)
        )

    def _count(self, item: Item, size: int) -> None:
        if item.table == ANSWERS.id:
            return
        if item not in self._locks and item not in self._writes:
            self._rows += 1
            size += len(item.key)
        self._size += size
        allowed = self._cluster.limits
        if self._rows > allowed.transaction_rows:
            raise too_many_rows(allowed.transaction_rows)
        if self._size > allowed.transaction_bytes:
            raise TooLarge(
                f"A transaction may read and write {allowed.transaction_bytes:,} bytes "
                "(transaction_bytes); split it. Nothing was written."
            )

    async def _page(self, held: HeldSpan, request: ReadSpan) -> dict[str, Page]:
        groups = self._cluster.placement.groups
        result = await self._cluster.peers.poll(
            dict.fromkeys(held.leases, request), groups, settled=lambda answers: False
        )
        # A replica whose rows were not used cannot vouch that none was missed.
        for node in [node for node in held.leases if node not in result.answers]:
            del held.leases[node]
        if not covers(groups, held.leases):
            raise lost_locks()
        scanned = (c.row.version for page in result.answers.values() for c in page.changes)
        self._newest_scanned = max(self._newest_scanned, max(scanned, default=0))
        return result.answers

    def _writes_in(self, span: Span, reverse: bool) -> deque[Item]:
        order = self._write_order
        if len(order) < len(self._writes):
            order += list(self._writes)[len(order) :]
            order.sort()
        low = bisect_left(order, Item(span.table, span.low, 0))
        end = Item(span.table + 1, b"", 0) if span.high is None else Item(span.table, span.high, 0)
        items = order[low : bisect_left(order, end)]
        return deque(reversed(items) if reverse else items)

    def _overlay(self, page: list[Change], written: Iterable[Item], reverse: bool) -> list[Change]:
        rows = {change.item: change.row for change in page}
        rows.update((item, Row(PENDING, self._writes[item])) for item in written)
        live = (item for item, row in rows.items() if row.values is not None)
        return [Change(item, rows[item]) for item in sorted(live, reverse=reverse)]

    def _proposal(self) -> Proposal:
        placement = self._cluster.placement
        slices: list[list[Share]] = [[]]
        pieces: dict[Group, Piece] = {}
        rows = size = 0

        def make_room(more: int) -> None:
            nonlocal rows, size
            if rows >= limits.SLICE_ROWS or size >= limits.SLICE_BYTES:
                slices.append([])
                pieces.clear()
                rows = size = 0
            rows, size = rows + 1, size + more

        def piece_for(item: Item, values: Values | None) -> Piece:
            make_room(len(item.key) + size_of(values))
            group = placement.group_of[item.shard]
            if group not in pieces:
                pieces[group] = Piece(self.id, [], [], None, self.optimistic)
                slices[-1].append((group, pieces[group]))
            return pieces[group]

        for held in self._spans:
            make_room(len(held.span.low) + len(held.span.high or b""))
            slices[-1] += [(group, Piece(self.id, [], [], held)) for group in placement.groups]
        for item, row in self._reads.items():
            piece_for(item, None).reads.append(Seen(item, row.version, row.values is not None))
        for item, values in self._writes.items():
            piece_for(item, values).writes.append(Write(item, values))
        unlocked = [*self._reads, *self._writes] if self.optimistic else ()
        return Proposal(self.id, slices if slices[0] else [], rows, size, unlocked)


def too_many_rows(limit: int) -> TooLarge:
    return TooLarge(
        f"A transaction may touch {limit:,} rows (transaction_rows); split it. Nothing was written."
    )
