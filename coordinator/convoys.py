"""Runs small one-request transactions that arrive together as one, called a convoy.

A convoy takes all their keys at once, runs them in order, and commits once. Each member sees
the earlier ones and gets a version of its own, so a hot key costs one commit for many writers.
A member's own failure undoes only its writes, and those that must wait for a key go on apart. If
anything else goes wrong, nothing has been written, and each member is left to run alone.
"""

import asyncio
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from quorlite.coordinator.cluster import Cluster
from quorlite.coordinator.contention import Contention
from quorlite.coordinator.convoy_transaction import ConvoyTransaction
from quorlite.coordinator.group_commit import Batcher
from quorlite.coordinator.operations import Program
from quorlite.coordinator.outcome import (
    DRAWN_FROM_READS,
    Idempotency,
    Outcome,
    PartialViolation,
    outcome_at,
    record_answer,
    repeat,
)
from quorlite.coordinator.transaction_ids import IdsWanted
from quorlite.protocol import fallbacks, limits
from quorlite.protocol.catalog import ANSWERS, MARKERS
from quorlite.protocol.errors import Conflict, OutcomeUnknown, QuorliteError, TooLarge, Unavailable
from quorlite.protocol.fallbacks import Fallback
from quorlite.protocol.items import Item
from quorlite.protocol.messages import Claim
from quorlite.protocol.supervisor import fulfil

# The event loop is held for as long as these take to run.
MEMBER_OPS, CONVOY_OPS = 16, 128
# Each wait is longer by so many round trips, which is a few rivals' turns at a key.
PATIENCE_ROUND_TRIPS = 20
# Alone, a member can be cancelled, and is told what it waited for.
GIVE_UP_SECONDS = 1.0
# A request can spare that time if it may wait for a lock this many times as long.
PATIENT_FACTOR = 5


@dataclass(slots=True)
class _Member:
    program: Program
    claims: list[Claim]
    idempotency: Idempotency | None
    # None tells it to run alone.
    outcome: asyncio.Future[Outcome | None]


class _MemberBug(Exception):
    """A member hit a bug. Alone, it will fail only its own request."""


def convoy_claims(program: Program) -> list[Claim] | None:
    """Return all that a program will claim, or None if it cannot join a convoy."""
    # A convoy's wait for its keys comes on top of a member's `busy_timeout`.
    if len(program.ops) > MEMBER_OPS or program.busy_seconds < PATIENT_FACTOR * GIVE_UP_SECONDS:
        return None
    return program.all_claims()


def give_up_seconds(cluster: Cluster, programs: Iterable[Program]) -> float:
    """Return how long a convoy may wait. Slow links add only as much as every member can spare."""
    allowed = min([cluster.limits.lock_timeout_seconds, *(each.busy_seconds for each in programs)])
    return max(GIVE_UP_SECONDS, min(_patience(cluster, GIVE_UP_SECONDS), allowed / PATIENT_FACTOR))


def _patience(cluster: Cluster, seconds: float) -> float:
    return seconds + PATIENCE_ROUND_TRIPS * cluster.peers.usual_delay


class Convoys:
    """Gathers requests into convoys, and runs each convoy as one transaction."""

    def __init__(self, cluster: Cluster, contention: Contention) -> None:
        self._cluster = cluster
        self._contention = contention
        self._batcher = Batcher(
            cluster.supervisor, _take_members, self._start_convoy, 2 * limits.STRAGGLER_SECONDS
        )
        # For each key that a convoy is committing, the members that wait to be in the next.
        self._behind: dict[Item, list[_Member]] = {}

    async def run(
        self, program: Program, claims: list[Claim], idempotency: Idempotency | None
    ) -> Outcome | None:
        """Run a request in the next convoy. Return None if it has not run, and must run alone."""
        if idempotency:
            claims = [*claims, Claim(idempotency.item(self._cluster), exclusive=True, fetch=True)]
        member = _Member(
            program, claims, idempotency, self._cluster.supervisor.loop.create_future()
        )
        self._batcher.add(member)
        return await member.outcome

    async def _start_convoy(self, members: list[_Member]) -> None:
        """Run the members that want no key of an earlier convoy, which a slow link can prolong."""
        ready: list[_Member] = []
        for member in members:
            taken = (claim.item for claim in member.claims if claim.item in self._behind)
            item = next(taken, None) if self._behind else None
            (self._behind[item] if item else ready).append(member)
        wanted = {c.item: None for member in ready for c in member.claims if c.exclusive}
        behind: list[_Member] = []
        self._behind.update(dict.fromkeys(wanted, behind))

        def let_others_go() -> None:
            for item in wanted:
                del self._behind[item]
            wanted.clear()
            for member in behind:
                self._batcher.add(member)
            behind.clear()

        # A convoy that waits this long may be waiting for one key, or for a node that has failed.
        seconds = min(_patience(self._cluster, 2 * limits.STRAGGLER_SECONDS), GIVE_UP_SECONDS)
        timer = self._cluster.supervisor.later(seconds, let_others_go)
        if ready:
            await self._run_convoy(ready, may_peek=True)
        timer.cancel()
        let_others_go()

    async def _run_convoy(self, members: list[_Member], may_peek: bool) -> None:
        ids = [wanted for member in members for wanted in member.program.ids_wanted()]
        # Transactions that take turns at a row get their ids in that order, so after its lock.
        in_turns = bool(ids) and any(
            claim.exclusive and claim.item.table != ANSWERS.id
            for m in members
            for claim in m.claims
        )
        txn = ConvoyTransaction(self._cluster, self._contention, may_peek and not in_turns)
        lost = False
        ran: list[tuple[_Member, bytes | QuorliteError]] = []
        try:
            async with asyncio.timeout(
                give_up_seconds(self._cluster, (m.program for m in members))
            ):
                if parts := await self._lock(txn, members, ids, in_turns):
                    for part in parts:
                        self._cluster.supervisor.spawn(self._run_convoy(part, may_peek))
                    return
                for place, member in enumerate(members, 1):
                    txn.ids.statements_ahead = len(members) - place + len(member.program.ops) - 1
                    if (result := await self._run_member(txn, member)) is not None:
                        ran.append((member, result))
                await txn.write_deferred()
            last = await txn.commit()
        except OutcomeUnknown as unknown:
            for member, _ in ran:
                fulfil(member.outcome, unknown)
        except Unavailable as failure:
            # Without the council none could commit, and each would only wait for it again.
            for member in () if self._cluster.council.reachable else members:
                fulfil(member.outcome, failure)
            fallbacks.expected(Fallback.CONVOY, type(failure).__name__)
        except (QuorliteError, TimeoutError) as failure:
            lost = isinstance(failure, Conflict) and bool(txn.peeked)
            fallbacks.expected(Fallback.CONVOY, type(failure).__name__)
        except _MemberBug as bug:
            fallbacks.unexpected(Fallback.CONVOY, bug)
        else:
            for place, (member, result) in enumerate(ran, 1):
                version = last - (len(ran) - place) * txn.has_writes
                fulfil(
                    member.outcome,
                    outcome_at(version, result) if isinstance(result, bytes) else result,
                )
        finally:
            txn.release()
        if lost and (unanswered := [member for member in members if not member.outcome.done()]):
            self._contention.note_loss(txn.peeked)
            await self._run_convoy(unanswered, may_peek=False)
            return
        for member in members:
            fulfil(member.outcome, None)

    async def _lock(
        self, txn: ConvoyTransaction, members: list[_Member], ids: list[IdsWanted], in_turns: bool
    ) -> list[list[_Member]]:
        """Take every lock, or return the members in two lists if one key holds some of them up."""
        claims, supervisor = _merged_claims(members), self._cluster.supervisor
        parts: list[list[_Member]] = []
        timer: asyncio.TimerHandle
        pause = limits.STRAGGLER_SECONDS + 2 * self._cluster.peers.usual_delay

        def look(before: Item | None) -> None:
            nonlocal timer
            awaited = next((claim.item for claim in claims if not txn.has(claim)), None)
            needing = [any(claim.item == awaited for claim in m.claims) for m in members]
            if awaited == before and any(needing) and not all(needing):
                for side in (False, True):
                    parts.append(
                        [m for m, needs in zip(members, needing, strict=True) if needs == side]
                    )
                timeout.reschedule(0)
            else:
                timer = supervisor.later(pause, look, awaited)

        if not in_turns:
            txn.ids.ask_ahead(ids)
        timer = supervisor.later(pause, look, None)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(None) as timeout:
                    await txn.lock(claims)
                    txn.ids.ask_ahead(ids if in_turns else ())
        finally:
            timer.cancel()
        return parts

    async def _run_member(
        self, txn: ConvoyTransaction, member: _Member
    ) -> bytes | QuorliteError | None:
        """Run one member, and return its results or its own failure.

        None means that it is answered already, or must run alone.
        """
        idempotency = member.idempotency
        if idempotency and txn.wrote(answer := idempotency.item(self._cluster)):
            return None
        if idempotency and txn.seen(answer).values:
            try:
                fulfil(member.outcome, repeat(txn.seen(answer), idempotency))
            except QuorliteError as first_answer:
                fulfil(member.outcome, first_answer)
            return None
        result: bytes | QuorliteError
        txn.begin_member()
        try:
            result = await member.program.run(txn)
        except DRAWN_FROM_READS as failure:
            txn.undo()
            # The limit may have been passed only by all the members together. A statement that
            # fails and keeps some of its writes can do so only in a commit of its own.
            if isinstance(failure, (TooLarge, PartialViolation)):
                return None
            result = failure
        except QuorliteError as failure:
            # Whatever it says of this member, such as an unknown outcome, is not true of the rest.
            raise QuorliteError("A member of a convoy failed.") from failure
        except Exception as failure:
            raise _MemberBug from failure
        if idempotency:
            record_answer(self._cluster, txn, idempotency, result)
        txn.end_member()
        return result


def _take_members(waiting: deque[_Member]) -> list[_Member]:
    members, ops = [], 0
    while waiting and ops < CONVOY_OPS:
        members.append(waiting.popleft())
        ops += len(members[-1].program.ops)
    return members


def _merged_claims(members: list[_Member]) -> list[Claim]:
    """Merge the members' claims into one sorted list. One marker is enough for a table."""
    claims: dict[Item, Claim] = {}
    markers: dict[bytes, Item] = {}
    for member in members:
        for claim in member.claims:
            item = claim.item
            if item.table == MARKERS.id and markers.setdefault(item.key, item) != item:
                continue
            if (first := claims.setdefault(item, claim)) is not claim:
                claims[item] = Claim(
                    item, claim.exclusive or first.exclusive, claim.fetch or first.fetch
                )
    return [claims[item] for item in sorted(claims)]
