"""Serves the requests that are a whole transaction each: gets, puts, scan pages and `atomic`."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec import Raw

from quorlite.coordinator import keys
from quorlite.coordinator.cluster import Cluster
from quorlite.coordinator.commit import CommitFailure
from quorlite.coordinator.contention import Contention
from quorlite.coordinator.convoys import Convoys, convoy_claims
from quorlite.coordinator.forwarding import Forwarding
from quorlite.coordinator.key_queue import KeyQueue
from quorlite.coordinator.operations import Operation, Program
from quorlite.coordinator.outcome import EarlyLookup, Idempotency, Outcome, repeat, run_and_commit
from quorlite.coordinator.proposal import build_proposal
from quorlite.coordinator.snapshot import Snapshot
from quorlite.coordinator.stalls import reclaim_locks_on_return
from quorlite.coordinator.transaction import LostLocks, Transaction, WrongGuess
from quorlite.protocol import limits
from quorlite.protocol.errors import BadRequest, Conflict, DataLost, Deadlock
from quorlite.protocol.items import Change, Span, Write, size_of
from quorlite.protocol.messages import Claim, Seen
from quorlite.protocol.operations import Put
from quorlite.replication.placement import covers

# A refusal at prepare waits for nothing, so attempts could spin for as long as its cause lasts.
ATTEMPTS_WITHOUT_PAUSE = 20


class Requests:
    """Runs each one-request transaction by the cheapest way that is safe for it."""

    def __init__(self, cluster: Cluster, key_queue: KeyQueue) -> None:
        self._cluster = cluster
        self._key_queue = key_queue
        contention = Contention(cluster.supervisor.loop.time)
        self._convoys = Convoys(cluster, contention)
        self.forwarding = Forwarding(cluster, contention, self._run_forwarded, self._run_alone)
        self._every_majority_is_up = False
        cluster.peers.on_change.append(self._count_majorities)
        self._count_majorities()
        reclaim_locks_on_return(cluster.peers, cluster.lock_holders)

    async def get(
        self, key: str, stale: bool = False, as_of: int | None = None
    ) -> dict[str, Any] | None:
        """Give a key's entry, or None if it is absent."""
        cluster = self._cluster
        item = keys.item_of(cluster, key)
        if as_of is None:
            row = await (cluster.reads.stale(item) if stale else cluster.reads.item(item))
        elif stale:
            raise BadRequest("A read is either `stale` or `as_of` a version, and not both.")
        else:
            row = await (await Snapshot.take(cluster, as_of)).read(item)
        if row.values is None:
            return None
        entries = keys.Entries(cluster, stale)
        entry = entries.entry(item, row)
        await entries.add_ttls()
        return entry

    async def put(self, key: str, value: Raw, idempotency: Idempotency | None = None) -> int:
        """Write one key, and return the commit's version.

        This is the hottest path, so it proposes the write without a `Program` or a `Transaction`.
        If anything is in the way, nothing has been written and `atomic` takes over.
        """
        cluster = self._cluster
        item = keys.item_of(cluster, key)
        if len(value) <= cluster.limits.value_bytes and self._every_majority_is_up:
            reads, writes = [], [Write(item, (key, str(value, "utf-8")))]
            if idempotency:
                answer = idempotency.item(cluster)
                reads.append(Seen(answer, 0, live=False))
                # The value goes last, so that however large it is, it starts no second slice.
                writes.insert(0, Write(answer, (idempotency.request, None, b"[{}]")))
            proposal = build_proposal(cluster.placement, next(cluster.txn_ids), reads, writes)
            version = await cluster.committer.commit(proposal)
            if not isinstance(version, CommitFailure):
                return version
        return (await self.atomic([Put(op="put", key=key, value=value)], idempotency)).version

    async def page(
        self, span: Span, reverse: bool, limit: int, version: int | None
    ) -> tuple[list[dict[str, Any]], int, Span | None]:
        """Return up to `limit` entries, their snapshot's version, and any span that is left."""
        snapshot = await Snapshot.take(self._cluster, version)
        changes, rest = await self._first_of(snapshot, span, reverse, limit)
        entries = keys.Entries(self._cluster)
        items = [entries.entry(change.item, change.row) for change in changes]
        await entries.add_ttls()
        return items, snapshot.version, rest

    async def read_as_of(self, ops: Sequence[Operation], version: int) -> Outcome:
        program = Program(self._cluster, ops)
        if program.locks_exclusively:
            raise BadRequest("The past can only be read; leave out `as_of` to write or to lock.")
        return Outcome(version, await program.run(await Snapshot.take(self._cluster, version)))

    async def atomic(
        self, ops: Sequence[Operation], idempotency: Idempotency | None = None
    ) -> Outcome:
        """Run operations as one transaction: on a snapshot, in a convoy, or else alone."""
        cluster = self._cluster
        program = Program(cluster, ops)
        if not program.locks_exclusively:
            snapshot = await Snapshot.take(cluster, first=program.first_reads())
            return Outcome(snapshot.version, await program.run(snapshot))
        if not program.writes:
            idempotency = None
        if (claims := self._convoy_claims(program)) is not None:
            if outcome := await self.forwarding.run(program, claims, idempotency):
                return outcome
            if outcome := await self._convoys.run(program, claims, idempotency):
                return outcome
        return await self._run_alone(program, idempotency)

    def _convoy_claims(self, program: Program) -> list[Claim] | None:
        fits = program.writes and not program.blind and self._every_majority_is_up
        return convoy_claims(program) if fits else None

    async def _run_forwarded(self, program: Program, idempotency: Idempotency) -> Outcome | None:
        claims = self._convoy_claims(program)
        return None if claims is None else await self._convoys.run(program, claims, idempotency)

    async def _run_alone(self, program: Program, idempotency: Idempotency | None) -> Outcome:
        if idempotency is None:
            return await self._run_with_retries(program, None, None)
        lookup = EarlyLookup(self._cluster, idempotency)
        try:
            return await self._run_with_retries(program, idempotency, lookup)
        except DataLost:
            # The first attempt may have committed before the row was lost.
            lookup.start()
            if outcome := await lookup.first_outcome():
                return outcome
            raise
        finally:
            lookup.cancel()

    async def _run_with_retries(
        self, program: Program, idempotency: Idempotency | None, lookup: EarlyLookup | None
    ) -> Outcome:
        """Run a program in its own transaction, and retry conflicts until the lock timeout.

        A blind one is first tried optimistically, which saves the round for locks. Any other
        may guess on its first attempt that the rows which it inserts are new.
        """
        cluster = self._cluster
        attempt = partial(self._attempt, program, idempotency, lookup, cluster.wall_micros())
        give_up = cluster.supervisor.loop.time() + cluster.limits.lock_timeout_seconds
        place = await self._key_queue.take(program.claims())
        try:
            if program.blind:
                with suppress(Conflict):
                    return await attempt(optimistic=True)
            failures = 0
            while True:
                try:
                    return await attempt(may_guess=not failures)
                except WrongGuess:
                    # It has not yet waited for the locks that it may have been refused for.
                    give_up = cluster.supervisor.loop.time() + cluster.limits.lock_timeout_seconds
                except (Conflict, Deadlock) as failure:
                    # A long statement has used up that time by working, and not by waiting.
                    is_owed_another = isinstance(failure, LostLocks) and not failures
                    if cluster.supervisor.loop.time() >= give_up and not is_owed_another:
                        raise
                if (failures := failures + 1) >= ATTEMPTS_WITHOUT_PAUSE:
                    await asyncio.sleep(limits.RETRY_SECONDS)
        finally:
            self._key_queue.end(place)

    async def _first_of(
        self, snapshot: Snapshot, span: Span, reverse: bool, limit: int
    ) -> tuple[list[Change], Span | None]:
        changes: list[Change] = []
        size = 0
        async for page in snapshot.scan(span, reverse, limit + 1):
            for change in page:
                size += size_of(change.row.values) + keys.ENTRY_BYTES
                if len(changes) == limit or (changes and size > self._cluster.limits.result_bytes):
                    return changes, span.past(changes[-1].item.key, reverse)
                changes.append(change)
        return changes, None

    def _count_majorities(self) -> None:
        placement, up = self._cluster.placement, self._cluster.peers.up
        self._every_majority_is_up = covers([placement.council, *placement.groups], up)

    async def _attempt(
        self,
        program: Program,
        idempotency: Idempotency | None,
        lookup: EarlyLookup | None,
        age: int,
        optimistic: bool = False,
        may_guess: bool = False,
    ) -> Outcome:
        txn = Transaction(self._cluster, age, optimistic)
        txn.may_guess = may_guess
        try:
            if idempotency:
                item = idempotency.item(self._cluster)
                # Locked with the keys, and after them as the sorted order has it, to save a round.
                await txn.lock([*program.claims(), Claim(item, exclusive=True, fetch=True)])
                if (answer := await txn.read(item)).values:
                    return repeat(answer, idempotency)
            if lookup and (outcome := await lookup.first_outcome()):
                return outcome
            return await run_and_commit(
                self._cluster, txn, program, idempotency, may_keep_part=True
            )
        finally:
            txn.release()
