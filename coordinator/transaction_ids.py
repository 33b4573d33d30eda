"""Holds the automatic ids that one transaction has reserved, and the highest that it has written.

An id is used only by the statement that reserved it, or by those that run along with that one: the
inserts that follow it in a request, or the members of a convoy. The rest are then given back. One
that was kept for a later request could be below an id that another transaction has since committed.

An id that the transaction has tried stays locked even if no row keeps it, as after an upsert or a
ROLLBACK TO. Another insert would wait for that lock, so such an id is kept until the end. It is
used after all if a later reservation follows it directly, and no commit has passed it.
"""

import asyncio
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from quorlite.coordinator.cluster import Cluster
from quorlite.protocol import limits
from quorlite.protocol.errors import Unavailable
from quorlite.replication.reservations import Grant, Wish

# A statement reserves no more than this for those that follow it.
MOST_IDS_AHEAD = 10_000
_NONE = range(0)


class IdsWanted(NamedTuple):
    """Says that a statement will need so many ids from a counter, above a floor."""

    counter: int
    floor: int
    number: int


class TransactionIds:
    """Reserves a transaction's ids, and gives back those that it does not commit."""

    def __init__(self, cluster: Cluster) -> None:
        # The highest id written under each counter. It is replaced, never changed in place.
        self.written: Mapping[int, int] = {}
        # This many statements are still to run along with the current one.
        self.statements_ahead = 0
        # This is true from when a commit is proposed, unless that is known to have failed.
        self.may_be_committed = False
        self._cluster = cluster
        self._began = cluster.council.reached
        self._renewed: dict[int, int] = {}
        # Only the latest consecutive ids of each counter could be granted again.
        self._held: dict[int, range] = {}
        # For each counter that has been asked since ids were last given back, its answer.
        self._asked: dict[int, asyncio.Future[Unavailable | None]] = {}
        # The highest id that it has tried under each counter, whatever became of the row.
        self._tried: dict[int, int] = {}
        # The id that `reserve_tried` last reserved under each counter.
        self._reserved_by_hand: dict[int, int] = {}
        # This many requests for ids of each counter have yet to be answered.
        self._awaited: Counter[int] = Counter()
        self._ended = False

    def note_written(self, counter: int, highest: int) -> None:
        if highest > self.written.get(counter, 0):
            self.written = {**self.written, counter: highest}

    def note_tried(self, counter: int, highest: int) -> None:
        self._tried[counter] = max(highest, self._tried.get(counter, 0))

    def ask_ahead(self, wanted: Iterable[IdsWanted]) -> None:
        """Begin to reserve the ids of several statements, without waiting for them."""
        totals: dict[int, tuple[int, int]] = {}
        for counter, floor, number in wanted:
            totals[counter] = floor, number + totals.get(counter, (0, 0))[1]
        for counter, (floor, number) in totals.items():
            self._asked[counter] = self._ask(counter, floor, number)

    async def take(self, counter: int, floor: int, count: int, past: int) -> range:
        """Return ids above the floor, with `count` of them above `past` unless they have run out.

        The same ids may be returned again, until they are noted as written.
        """
        past = max(floor, past)
        if counter in self._asked:
            ids = await self._granted(counter, floor)
            if ids.stop - max(ids.start, past + 1) >= count:
                return ids
        if past + count > limits.HIGHEST_ID:
            return _NONE
        self._give_back(counter, self._kept(counter))
        ahead = min(count * self.statements_ahead, MOST_IDS_AHEAD)
        self._asked[counter] = self._ask(counter, past, count + ahead)
        return await self._granted(counter, floor)

    def reserved_after(self, counter: int) -> int:
        """Return a version that the council's clock had reached before these ids were reserved."""
        return self._renewed.get(counter, self._began)

    async def renew(self, counter: int) -> None:
        """Have the next ids reserved afresh, after every commit so far."""
        self._renewed[counter] = await self._cluster.council.snapshot()
        self._asked.pop(counter, None)

    def reserve_tried(self) -> None:
        """Reserve the ids that were given by hand, without waiting, as the transaction stays open.

        Otherwise another insert could be granted one of them, and would wait for its lock.
        """
        for counter in {**self.written, **self._tried}:
            highest = self._kept(counter)
            reserved = self._reserved_by_hand.get(counter), self._held.get(counter, _NONE).stop - 1
            # Others may follow it even if it is rolled back, so it must leave them room.
            if highest not in reserved and highest < limits.HIGHEST_ID // 2:
                self._reserved_by_hand[counter] = highest
                self._ask(counter, highest, 0)

    def give_back_unused(self) -> None:
        """Give back the ids above those tried. A later statement reserves its own."""
        self._asked.clear()
        for counter, held in self._held.items():
            if held.stop - 1 > self.written.get(counter, 0):
                self._give_back(counter, self._kept(counter))

    def give_back_unwritten(self) -> None:
        """Give back the ids above those written, as the transaction is about to commit."""
        self._tried.clear()
        self.give_back_unused()

    def end(self) -> None:
        """Give back every id, unless the transaction may have committed."""
        self._ended = True
        for counter in () if self.may_be_committed else self._held:
            self._give_back(counter, 0)

    async def wait_until_given_back(self) -> None:
        """Wait a moment for `end` to take effect, so that the next insert leaves no gap."""
        # A request for no ids is answered after all that this node has sent before it.
        if answers := [self._ask(counter, 0, 0) for counter in self._held | self._reserved_by_hand]:
            await asyncio.wait(answers, timeout=limits.STRAGGLER_SECONDS)

    def _ask(self, counter: int, floor: int, count: int) -> asyncio.Future[Unavailable | None]:
        answer: asyncio.Future[Unavailable | None] = self._cluster.supervisor.loop.create_future()
        may_grant = bool(floor or count)
        self._awaited[counter] += may_grant

        def deliver(grant: Grant | Unavailable) -> None:
            self._awaited[counter] -= may_grant
            if isinstance(grant, Grant) and (ids := grant.ids):
                held, start = self._held.get(counter), ids.start
                if held and held.stop == ids.start:
                    start = min(start, max(held.start, grant.written + 1))
                self._held[counter] = range(start, ids.stop)
            if self._ended and not self.may_be_committed:
                self._give_back(counter, 0)
            elif counter not in self._asked:
                self._give_back(counter, self._kept(counter))
            if not answer.done():
                answer.set_result(None if isinstance(grant, Grant) else grant)

        self._cluster.reservations.reserve(counter, Wish(floor, count, deliver))
        return answer

    async def _granted(self, counter: int, floor: int) -> range:
        if failure := await self._asked[counter]:
            raise failure
        held = self._held.get(counter, _NONE)
        return range(max(held.start, floor + 1), held.stop)

    def _kept(self, counter: int) -> int:
        return max(self.written.get(counter, 0), self._tried.get(counter, 0))

    def _give_back(self, counter: int, kept: int) -> None:
        # Only the last ids granted can be taken back, so these go with those that are on the way.
        if self._awaited[counter]:
            return
        held = self._held.get(counter, _NONE)
        if unused := range(max(held.start, kept + 1), held.stop):
            self._held[counter] = range(held.start, unused.start)
            self._cluster.reservations.give_back(counter, unused)
