"""Asks the council for a commit's version, for a snapshot's, and for a decision."""

import asyncio
from collections.abc import Callable, Mapping
from random import Random

from quorlite.protocol.errors import Unavailable
from quorlite.protocol.messages import (
    ABORT,
    Accept,
    Clock,
    CommitId,
    Decision,
    Promise,
    RaiseClock,
    ReadClock,
    Reason,
)
from quorlite.protocol.supervisor import Supervisor, fulfil
from quorlite.replication.peers import Peers
from quorlite.replication.placement import Group, has_majority

FIRST_BACKOFF_SECONDS = 0.01
LONGEST_BACKOFF_SECONDS = 0.5


class Council:
    """Reads the council's clock and proposes to its Paxos registers, through majorities."""

    def __init__(
        self, members: Group, peers: Peers, supervisor: Supervisor, random: Random
    ) -> None:
        self.members = members
        # A version that a majority's clocks are known to have reached, so a snapshot there is
        # safe to read, though not fresh.
        self.reached = 0
        # The first snapshot of this run, which is later than any change of members so far.
        self.first_snapshot: int | None = None
        # A member sets this.
        self.read_own_clock: Callable[[], Clock] | None = None
        self._groups = [members]
        self._peers = peers
        self._supervisor = supervisor
        self._random = random
        self._awaiting_clocks: list[asyncio.Future[dict[str, Clock]]] = []
        self._reading_clocks = False

    @property
    def reachable(self) -> bool:
        return has_majority(self.members, self._peers.up)

    def own_reading(self) -> Clock | None:
        """Read this node's clock, if it is a member that votes."""
        votes = self._peers.name in self._peers.up
        return self.read_own_clock() if self.read_own_clock and votes else None

    async def stamp(self, readings: Mapping[str, Clock], floor: int) -> int:
        """Return a version above `floor`, and above the clocks of a majority.

        Call it once a commit is prepared, with any `readings` that were taken after that. It needs
        no round if those and this node's own, which is taken now, make a majority.
        """
        if own := self.own_reading():
            readings = {**readings, self._peers.name: own}
        if not has_majority(self.members, readings):
            readings = await self._clocks()
        # The lowest wall clock, so that one fast clock cannot drag versions ahead.
        wall_micros = min(clock.wall_micros for clock in readings.values())
        return max(max(floor, *(clock.version for clock in readings.values())) + 1, wall_micros)

    async def snapshot(self) -> int:
        """Return a version that has every finished commit, and below which none can be stamped."""
        clocks = await self._clocks()
        version = max(clock.version for clock in clocks.values())
        holders = [member for member, clock in clocks.items() if clock.version == version]
        if version > self.reached and not has_majority(self.members, holders):
            # Otherwise a later stamp could miss the one member that has it, and fall below it.
            await self._peers.quorum(RaiseClock(version), self._groups)
        self.note_snapshot(version)
        return version

    def note_snapshot(self, version: int) -> None:
        self.reached = max(self.reached, version)
        if self.first_snapshot is None:
            self.first_snapshot = version

    async def propose(self, commit: CommitId, ballot: int, decision: Decision) -> bool:
        """Propose a decision, and say whether a majority accepted.

        If not, some members may have.
        """
        needed = self._peers.enough_for(self._groups)
        requests = {m: Accept(commit, ballot, decision, m not in needed) for m in self.members}
        result = await self._peers.poll(requests, self._groups)
        chosen = has_majority(self.members, result.answers)
        if chosen:
            self.reached = max(self.reached, decision.version)
        return chosen

    async def resolve(self, commit: CommitId, otherwise: Decision = ABORT) -> Decision | None:
        """Learn a register's decision, making one if there is none yet. None: forgotten.

        This goes on until a majority of the council can be reached.
        """
        ballot, backoff = 1, FIRST_BACKOFF_SECONDS
        while True:
            # Before an abort, all that are up are heard. If a member has been put back from an
            # older copy, the one that is left out may be the only one to know of a commit.
            result = await self._peers.poll(
                dict.fromkeys(self.members, Promise(commit, ballot)),
                self._groups,
                settled=lambda answers: any(answer.decision for answer in answers.values()),
            )
            if result.refusing(Reason.FORGOTTEN):
                return None
            if has_majority(self.members, result.answers):
                latest = max(result.answers.values(), key=lambda answer: answer.accepted_ballot)
                decision = latest.decision or otherwise
                if await self.propose(commit, ballot, decision):
                    return decision
            ballot = max([ballot, *(refusal.ballot for refusal in result.refusals.values())]) + 1
            await asyncio.sleep(self._random.uniform(0, backoff))
            backoff = min(2 * backoff, LONGEST_BACKOFF_SECONDS)

    async def _clocks(self) -> dict[str, Clock]:
        """Return the clock readings of a majority, all taken after this call began."""
        if not self.reachable:
            await self._peers.reach(self._groups, self._peers.deadline())
        readings: asyncio.Future[dict[str, Clock]] = self._supervisor.loop.create_future()
        self._awaiting_clocks.append(readings)
        if not self._reading_clocks:
            self._reading_clocks = True
            self._supervisor.spawn(self._read_clocks())
        return await readings

    async def _read_clocks(self) -> None:
        while self._awaiting_clocks:
            # Whoever comes after the request has left waits for the next one.
            served, self._awaiting_clocks = self._awaiting_clocks, []
            outcome: dict[str, Clock] | Unavailable
            try:
                outcome = dict(await self._peers.quorum(ReadClock(), self._groups, thrifty=True))
            except Unavailable as failure:
                outcome = failure
                served, self._awaiting_clocks = served + self._awaiting_clocks, []
            for readings in served:
                fulfil(readings, outcome)
        self._reading_clocks = False
