"""Runs small one-request transactions that arrive together as one, called a convoy.

A convoy locks all their keys in one round, runs them in order, and commits once. Each member sees
the earlier ones and gets a version of its own, so a hot key costs one commit for many writers.
A member's own failure undoes only its writes, and those that must wait for a key go on apart. If
anything else goes wrong, nothing has been written, and each member is left to run alone.
"""

import asyncio
from collections import deque
from contextlib import suppress
from dataclasses import dataclass

from quorlite.coordinator.cluster import Cluster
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
from quorlite.protocol import fallbacks, limits
from quorlite.protocol.catalog import ANSWERS, MARKERS
from quorlite.protocol.errors import OutcomeUnknown, QuorliteError, TooLarge, Unavailable
from quorlite.protocol.fallbacks import Fallback
from quorlite.protocol.items import Item
from quorlite.protocol.messages import Claim
from quorlite.protocol.supervisor import fulfil

# The event loop is held for as long as these take to run.
MEMBER_OPS, CONVOY_OPS = 16, 128
# Alone, a member can be cancelled, and is told what it waited for.
GIVE_UP_SECONDS = 1.0
# A request whose `busy_timeout` is at least this can spare that time.
PATIENT_SECONDS = 5 * GIVE_UP_SECONDS


@dataclass(slots=True)
class _Member:
    program: Program
    claims: list[Claim]
    idempotency: Idempotency | None
    # None tells it to run alone.
    outcome: asyncio.Future[Outcome | None]


class _MemberBug(Exception):
    """A member hit a bug. Alone, it will fail only its own request."""


class Convoys:
    """Gathers requests into convoys, and runs each convoy as one transaction."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._batcher = Batcher(
            cluster.supervisor, _take_members, self._run_convoy, 2 * limits.STRAGGLER_SECONDS
        )

    async def run(self, program: Program, idempotency: Idempotency | None) -> Outcome | None:
        """Run a request in the next convoy. Return None if it has not run, and must run alone."""
        claims = program.all_claims() if len(program.ops) <= MEMBER_OPS else None
        # A convoy's wait for its keys is not bounded by any member's `busy_timeout`.
        if claims is None or program.busy_seconds < PATIENT_SECONDS:
            return None
        if idempotency:
            claims.append(Claim(idempotency.item(self._cluster), exclusive=True, fetch=True))
        member = _Member(
            program, claims, idempotency, self._cluster.supervisor.loop.create_future()
        )
        self._batcher.add(member)
        return await member.outcome

    async def _run_convoy(self, members: list[_Member]) -> None:
        txn = ConvoyTransaction(self._cluster)
        ran: list[tuple[_Member, bytes | QuorliteError]] = []
        try:
            async with asyncio.timeout(GIVE_UP_SECONDS):
                if parts := await self._lock(txn, members):
                    for part in parts:
                        self._cluster.supervisor.spawn(self._run_convoy(part))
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
        for member in members:
            fulfil(member.outcome, None)

    async def _lock(self, txn: ConvoyTransaction, members: list[_Member]) -> list[list[_Member]]:
        """Take every lock, or return the members in two lists if one key holds some of them up."""
        claims, supervisor = _merged_claims(members), self._cluster.supervisor
        parts: list[list[_Member]] = []
        timer: asyncio.TimerHandle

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
                timer = supervisor.later(limits.STRAGGLER_SECONDS, look, awaited)

        ids = [wanted for member in members for wanted in member.program.ids_wanted()]
        # Transactions that take turns at a row get their ids in that order, so after its lock.
        if ids and not any(c.exclusive and c.item.table != ANSWERS.id for c in claims):
            txn.ids.ask_ahead(ids)
            ids = []
        timer = supervisor.later(limits.STRAGGLER_SECONDS, look, None)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(None) as timeout:
                    await txn.lock(claims)
                    txn.ids.ask_ahead(ids)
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
