"""Reserves automatic ids from a majority of the council.

Every member grants the ids that follow its own mark. While the marks agree, so do the grants, and
one round is enough. Otherwise the request is made again, above where the members stand.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import NamedTuple

from quorlite.protocol import limits
from quorlite.protocol.errors import Unavailable
from quorlite.protocol.messages import (
    RaiseCounter,
    ReadCounters,
    Reserved,
    ReserveIds,
    ReturnIds,
    TxnId,
)
from quorlite.protocol.supervisor import Supervisor
from quorlite.replication.counters import Counters
from quorlite.replication.peers import Failover, Peers
from quorlite.replication.placement import Group, has_majority

# A request that has collided with another skips up to this many times its own ids.
MOST_SKIPPED = 4
# After this many collisions it also pauses between tries.
QUICK_TRIES = 6


class Grant(NamedTuple):
    """Answers a wish."""

    # This ends with the ids that were wished for, or has fewer if the counter has run out.
    ids: range
    # No commit that was decided before the wish has written a higher id.
    written: int


@dataclass(slots=True)
class Wish:
    """Asks for `count` consecutive ids above `floor`."""

    floor: int
    count: int
    deliver: Callable[[Grant | Unavailable], None]


class Reservations:
    """Reserves ids for this node's transactions, with one request in flight for each counter."""

    def __init__(
        self,
        council: Group,
        peers: Peers,
        supervisor: Supervisor,
        random: Random,
        request_ids: Iterator[TxnId],
    ) -> None:
        self._council = council
        self._groups = [council]
        self._peers = peers
        self._supervisor = supervisor
        self._random = random
        self._request_ids = request_ids
        self._waiting: dict[int, list[Wish]] = {}

    def reserve(self, counter: int, wish: Wish) -> None:
        """Get ids that nobody else has, above those of every commit decided before this call."""
        if counter not in self._waiting:
            self._waiting[counter] = []
            self._supervisor.spawn(self._serve(counter))
        self._waiting[counter].append(wish)

    def give_back(self, counter: int, ids: range) -> None:
        """Give back ids that will never be written. They are granted again if they are the last."""
        notice = ReturnIds(next(self._request_ids), counter, ids.start, ids.stop - 1)
        self._peers.tell(self._council, notice)

    async def written(self) -> defaultdict[int, int]:
        """Return the highest id that a commit has written under each counter."""
        highest: defaultdict[int, int] = defaultdict(int)
        for answer in (await self._peers.quorum(ReadCounters(), self._groups)).values():
            for counter, state in answer.states.items():
                highest[counter] = max(highest[counter], state.written)
        return highest

    async def raise_to(self, counter: int, written: int) -> None:
        """Make a counter go on as though a commit had written this id."""
        await self._peers.quorum(RaiseCounter(counter, written), self._groups)

    async def keep_up(self, counters: Counters) -> None:
        """Tell this node's own counters of the commits that they missed while it was cut off.

        Safety does not need that. It saves a round, and lets one member's directory be salvaged.
        """
        changed = asyncio.Event()
        self._peers.on_change.append(changed.set)
        while True:
            await asyncio.sleep(limits.REPAIR_SECONDS)
            changed.clear()
            with suppress(Unavailable):
                counters.note_written((await self.written()).items())
            await changed.wait()

    async def _serve(self, counter: int) -> None:
        while served := self._waiting[counter]:
            # Whoever comes after the request has left waits for the next one.
            self._waiting[counter] = []
            served.sort(key=lambda wish: -wish.floor)
            count = sum(wish.count for wish in served)
            try:
                mark, start, written = await self._agree(counter, served[0].floor, count)
            except Unavailable as failure:
                served, self._waiting[counter] = served + self._waiting[counter], []
                for wish in served:
                    wish.deliver(failure)
                continue
            # The ids that a floor skips go to its wish, which can then give them back too.
            for wish in served:
                start = min(start + wish.count, limits.HIGHEST_ID)
                wish.deliver(Grant(range(mark + 1, start + 1), written))
                mark = start
        del self._waiting[counter]

    async def _agree(self, counter: int, floor: int, count: int) -> tuple[int, int, int]:
        """Have a majority grant the same ids.

        Return its mark, the id that they follow, and the highest that a commit has written.
        """
        peers = self._peers
        failover = Failover(peers, self._groups, peers.deadline())
        tries = 0
        while True:
            await failover.reach()
            request = ReserveIds(next(self._request_ids), counter, floor, count)
            # With this number, a notice that undoes the request cannot undo a later one too.
            undoing = next(self._request_ids)
            result = await peers.poll(
                dict.fromkeys(self._council, request), self._groups, partial(self._agrees, floor)
            )
            if agreed := self._agreement(floor, result.answers):
                result.on_late = partial(self._hold_back, request, undoing, agreed[0])
                for member, answer in result.answers.items():
                    result.on_late(member, answer)
                return *agreed, max(answer.before.written for answer in result.answers.values())
            tries += 1
            floor = self._next_floor(request, undoing, result.answers)
            if tries > QUICK_TRIES or not has_majority(self._council, result.answers):
                await failover.pause()

    def _hold_back(
        self, request: ReserveIds, undoing: TxnId, mark: int, member: str, answer: Reserved
    ) -> None:
        """Undo the grant of a member that is ahead of an idle majority, which then catches up.

        That happens when ids that were given back reach a member after the next request.
        """
        state = answer.before
        if state.written == mark and state.mark > max(mark, request.floor):
            self._undo(request, undoing, member, state.mark)

    def _undo(self, request: ReserveIds, undoing: TxnId, member: str, mark: int) -> None:
        last = min(max(mark, request.floor) + request.count, limits.HIGHEST_ID)
        self._peers.tell([member], ReturnIds(undoing, request.counter, mark + 1, last))

    def _agrees(self, floor: int, answers: Mapping[str, Reserved]) -> bool:
        return self._agreement(floor, answers) is not None

    def _agreement(self, floor: int, answers: Mapping[str, Reserved]) -> tuple[int, int] | None:
        marks_by_start: defaultdict[int, dict[str, int]] = defaultdict(dict)
        for member, answer in answers.items():
            state = answer.before
            if (start := max(state.mark, floor)) >= state.doubt:
                marks_by_start[start][member] = max(state.mark, state.doubt)
        for start, marks in marks_by_start.items():
            if has_majority(self._council, marks):
                return max(marks.values()), start
        return None

    def _next_floor(
        self, failed: ReserveIds, undoing: TxnId, answers: Mapping[str, Reserved]
    ) -> int:
        """Return the floor for another try, after the members have granted different ids."""
        states = {member: answer.before for member, answer in answers.items()}
        starts = {m: max(state.mark, state.doubt, failed.floor) for m, state in states.items()}
        heard = has_majority(self._council, answers)
        if heard and any(state.mark > state.written for state in states.values()):
            # Others are reserving too. Of two that try again, the one that skips further wins.
            skipped = self._random.randint(1, MOST_SKIPPED) * failed.count
            return min(max(starts.values()) + skipped, limits.HIGHEST_ID)
        for member, state in states.items():
            self._undo(failed, undoing, member, state.mark)
        # Some member has missed a commit or has crashed. Skip no more than a majority needs.
        for floor in sorted(starts.values()):
            if has_majority(self._council, [m for m, start in starts.items() if start <= floor]):
                return floor
        return failed.floor
