"""Runs two-phase commit at the coordinator: prepare, stamp, decide, apply.

The stamp needs a round of its own only if the clock readings in the votes will not do.

Small transactions that are ready together share one commit: one vote, one version, one decision
and one fsync a step. They cannot conflict with each other, since each holds its own locks on a
majority. One that is refused is left out of the decision, and the rest go on.
"""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import partial

from quorlite.coordinator.group_commit import Batcher
from quorlite.coordinator.proposal import AddressedVoteUnit, Proposal
from quorlite.coordinator.settlement import DecisionCollector
from quorlite.coordinator.stalls import wait_for_silent
from quorlite.nodes.participant import changes_of
from quorlite.protocol import limits
from quorlite.protocol.errors import DiskFull, OutcomeUnknown, Unavailable
from quorlite.protocol.items import Item
from quorlite.protocol.messages import (
    ABORT,
    Abandon,
    Apply,
    Clock,
    CommitId,
    Decision,
    Prepare,
    Reason,
    Repair,
    Request,
    TxnId,
    Validate,
    Votes,
    VoteUnit,
)
from quorlite.protocol.supervisor import Supervisor, fulfil
from quorlite.replication.council import Council
from quorlite.replication.peers import Peers, Replies
from quorlite.replication.placement import Group, covers, has_majority


class CommitFailure(Enum):
    """Says why a transaction did not commit. Either way nothing was written."""

    REFUSED = "a replica voted no"
    INTERRUPTED = "a node was lost on the way, so the same proposal can be tried again"


@dataclass(slots=True)
class _Voting:
    """Collects the votes of one commit, or of one validation."""

    failures: dict[TxnId, CommitFailure | DiskFull] = field(default_factory=dict)
    # What each node was asked in the latest round, and what it has answered.
    asked: dict[str, list[VoteUnit]] = field(default_factory=dict)
    answers: dict[str, Votes] = field(default_factory=dict)
    involved: dict[str, None] = field(default_factory=dict)
    # The vote units of the latest round, and the highest clock in any vote so far.
    units: list[AddressedVoteUnit] = field(default_factory=list)
    highest_clock: int = 0

    def undecided(self, replies: Replies[Votes]) -> set[TxnId]:
        """Return the transactions that lack a majority which the silent nodes could make."""
        refusals, full = _refusals_of(self.asked, self.answers), replies.refusing(Reason.FULL)
        lacking, hopeless = set(), set()
        for group, unit in self.units:
            willing = {n for n in group if n not in full and (n, id(unit)) not in refusals}
            if not has_majority(group, willing):
                hopeless.add(unit.txn)
            elif not has_majority(group, willing & self.answers.keys()):
                lacking.add(unit.txn)
        return lacking - hopeless

    def readings_after_prepare(self, coordinator: str) -> dict[str, Clock]:
        """Return the clocks that peers read when the commit was already prepared on majorities.

        The coordinator's own replica prepares before any peer. So that holds for a peer which
        makes a majority with it, for every vote unit that is to commit.
        """
        refusals = _refusals_of(self.asked, self.answers)
        units = [(group, unit) for group, unit in self.units if unit.txn not in self.failures]

        def makes_majorities(peer: str) -> bool:
            pair = [node for node in (coordinator, peer) if node in self.answers]
            if not refusals:
                return covers(dict.fromkeys(group for group, _ in units), pair)
            return all(
                has_majority(group, [node for node in pair if (node, id(unit)) not in refusals])
                for group, unit in units
            )

        return {
            peer: votes.clock
            for peer, votes in self.answers.items()
            if votes.clock and peer != coordinator and makes_majorities(peer)
        }


_Entry = tuple[Proposal, asyncio.Future[int | CommitFailure]]


class Committer:
    """Takes proposals through two-phase commit, a batch at a time."""

    def __init__(
        self, peers: Peers, council: Council, decisions: DecisionCollector, supervisor: Supervisor
    ) -> None:
        self._peers = peers
        self._council = council
        self._decisions = decisions
        self._supervisor = supervisor
        # The replicas that had no room in the latest round.
        self._full: list[str] = []
        self._batcher = Batcher(
            supervisor, _take_batch, self._commit_batch, limits.STRAGGLER_SECONDS
        )

    async def validate(self, proposal: Proposal) -> CommitFailure | None:
        """Check a transaction that writes nothing. This needs no disk and no council."""
        voting = await self._vote(
            proposal.slices, lambda vote_units, _: Validate(vote_units), (), [(proposal, None)]
        )
        failure = voting.failures.get(proposal.txn)
        assert not isinstance(failure, DiskFull)
        return failure

    def commit(self, proposal: Proposal) -> asyncio.Future[int | CommitFailure]:
        """Commit a proposal, and return a future of its version or of its failure.

        This is the one way into a commit. The work runs in a task of the node's, so it ends
        whatever becomes of the caller.
        """
        entry: _Entry = (proposal, self._supervisor.loop.create_future())
        if len(proposal.slices) > 1:
            self._supervisor.spawn(self._commit([entry], proposal.slices))
        else:
            self._batcher.add(entry)
        return entry[1]

    async def _commit_batch(self, batch: list[_Entry]) -> None:
        await self._commit(batch, [[unit for proposal, _ in batch for unit in proposal.slices[0]]])

    async def _vote(
        self,
        slices: list[list[AddressedVoteUnit]],
        ask: Callable[[list[VoteUnit], bool], Request[Votes]],
        voters: Collection[str],
        batch: Sequence[tuple[Proposal, object]],
    ) -> _Voting:
        """Have a majority of each group vote, slice by slice, until a transaction fails."""
        voting = _Voting()
        for units in slices:
            voting.asked = defaultdict(list)
            for group, vote_unit in units:
                for node in group:
                    voting.asked[node].append(vote_unit)
            voting.involved.update(dict.fromkeys(voting.asked))
            groups = dict.fromkeys(group for group, _ in units)
            # A replica that is thought spare puts off its fsync, which a full one makes a wait.
            needed = voting.asked if self._full else self._peers.enough_for(groups, voters)
            requests = {
                node: ask(vote_units, node not in needed)
                for node, vote_units in voting.asked.items()
            }
            result = await self._peers.poll(requests, groups, settled=partial(_unopposed, groups))
            voting.units, voting.answers = units, result.answers
            if not _unopposed(groups, result.answers):
                # An attempt that is given up frees its locks, and a range cannot get its own back.
                undecided = partial(voting.undecided, result)
                txns = undecided()
                if times := [p.locked_at for p, _ in batch if p.locked_at and p.txn in txns]:
                    await wait_for_silent(self._peers, requests, result, min(times), undecided)
                voting.failures = _failures_of(units, voting.asked, result, self._peers.up)
            self._full = result.refusing(Reason.FULL) if result.refusals else []
            clocks = (votes.clock.version for votes in result.answers.values() if votes.clock)
            voting.highest_clock = max(voting.highest_clock, max(clocks, default=0))
            if voting.failures:
                break
        return voting

    async def _commit(self, batch: list[_Entry], slices: list[list[AddressedVoteUnit]]) -> None:
        """Prepare a batch, decide it, tell the replicas, and answer each of its transactions."""
        commit = self._decisions.begin()
        voters = [node for proposal, _ in batch for node in proposal.voters]
        voting = await self._vote(slices, partial(Prepare, commit), voters, batch)
        decision = ABORT
        if len(voting.failures) < len(batch):
            decision = await self._decide(commit, batch, voting)
        groups = {group: None for units in slices for group, _ in units}
        self._decisions.decided(commit, decision.version, groups)
        # The clients are woken first. Whatever they send next still follows `Apply` on each link.
        for proposal, outcome in batch:
            failure = voting.failures.get(proposal.txn)
            fulfil(outcome, failure or decision.version or CommitFailure.INTERRUPTED)
        self._peers.tell(voting.involved, Apply(commit, decision))
        if len(slices) == 1:
            self._send_refused_writes(voting, decision)

    async def _decide(self, commit: CommitId, batch: list[_Entry], voting: _Voting) -> Decision:
        """Stamp a batch that has its votes, and return the decision that the council has chosen.

        Every decision to commit is made here. It is returned only once a majority of the council
        has it on disk, so no replica or client hears of a commit that could be lost.
        """
        try:
            # A snapshot at or above this version relies on finding the writes prepared.
            readings = voting.readings_after_prepare(self._peers.name)
            version = await self._council.stamp(readings, voting.highest_clock)
        except Unavailable as failure:
            for _, outcome in batch:
                fulfil(outcome, failure)
            return ABORT
        version += max(proposal.earlier for proposal, _ in batch)
        omitted = tuple(number for _, _, number in voting.failures)
        ids = (pair for each, _ in batch if each.txn not in voting.failures for pair in each.ids)
        decision = Decision(version, omitted, ids=tuple(dict(sorted(ids)).items()))
        deadline = self._peers.deadline()
        if await self._council.propose(commit, 0, decision):
            return decision

        # Some member may have accepted it, so aborting is no longer ours to decide.
        self._peers.tell(voting.involved, Abandon(commit))
        seconds_left = deadline - self._supervisor.loop.time()
        timer = self._supervisor.later(max(seconds_left, 0), self._give_up, batch, voting)
        learned = await self._council.resolve(commit)
        timer.cancel()
        if learned is None:
            self._give_up(batch, voting)
        return learned or ABORT

    def _give_up(self, batch: list[_Entry], voting: _Voting) -> None:
        """Tell a batch's transactions that their outcome is unknown, unless they were refused."""
        for proposal, outcome in batch:
            unknown = OutcomeUnknown(
                f"Node {self._peers.name} lost the council in the middle of the commit, which "
                "may have happened. Repeat the request with the same Idempotency-Key."
            )
            fulfil(outcome, voting.failures.get(proposal.txn) or unknown)

    def _send_refused_writes(self, voting: _Voting, decision: Decision) -> None:
        """Send the committed writes to replicas that voted no, ahead of anti-entropy."""
        for node, votes in voting.answers.items():
            refused = [voting.asked[node][place] for place in votes.refused]
            if refused and (changes := changes_of(refused, decision)):
                self._peers.tell([node], Repair(changes))


def _take_batch(ready: deque[_Entry]) -> list[_Entry]:
    """Take as many proposals as fit a message, and refuse an optimistic one that overlaps."""
    batch, rows, size = [], 0, 0
    taken: set[Item] = set()
    while ready and rows < limits.SLICE_ROWS and size < limits.SLICE_BYTES:
        proposal, outcome = entry = ready.popleft()
        if taken.isdisjoint(proposal.unlocked):
            taken.update(proposal.unlocked)
            batch.append(entry)
            rows, size = rows + proposal.rows, size + proposal.size
        else:
            fulfil(outcome, CommitFailure.REFUSED)
    return batch


def _unopposed(groups: Collection[Group], answers: dict[str, Votes]) -> bool:
    return covers(groups, [node for node, votes in answers.items() if not votes.refused])


def _refusals_of(
    asked: dict[str, list[VoteUnit]], answers: dict[str, Votes]
) -> set[tuple[str, int]]:
    """Return each node that voted no, paired with the identity of each unit that it refused."""
    return {
        (node, id(asked[node][place])) for node, votes in answers.items() for place in votes.refused
    }


def _failures_of(
    units: list[AddressedVoteUnit],
    asked: dict[str, list[VoteUnit]],
    replies: Replies[Votes],
    up: set[str],
) -> dict[TxnId, CommitFailure | DiskFull]:
    """Return the transactions that have a vote unit which no majority accepted."""
    answers, all_refused = replies.answers, replies.refusing(Reason.FULL)
    refusals = _refusals_of(asked, answers)
    without_room = {
        (node, id(asked[node][place])) for node in answers for place in answers[node].without_room
    }
    failures: dict[TxnId, CommitFailure | DiskFull] = {}
    for group, vote_unit in units:
        against = [node for node in group if (node, id(vote_unit)) in refusals]
        if has_majority(group, answers.keys() - against):
            continue
        full = [n for n in group if n in all_refused or (n, id(vote_unit)) in without_room]
        if full and has_majority(group, up) and not has_majority(group, up.difference(full)):
            failures[vote_unit.txn] = _disk_full(full, [n for n in group if n not in up])
        else:
            failures.setdefault(
                vote_unit.txn, CommitFailure.REFUSED if against else CommitFailure.INTERRUPTED
            )
    return failures


def _disk_full(full: list[str], down: list[str]) -> DiskFull:
    # Programs look for SQLite's own words.
    also = f", and there is no vote from {', '.join(down)}" if down else ""
    return DiskFull(
        f"database or disk is full: there is no room for this write on {', '.join(full)}{also}. "
        "Nothing was written. Delete rows, in smaller steps if this was a delete, drop a table, "
        "or give the disks more room."
    )
