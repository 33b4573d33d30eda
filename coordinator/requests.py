"""Requests that are a whole transaction each: gets, pages of a scan, and `atomic`."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from quorlite.coordinator import keys
from quorlite.coordinator.cluster import Cluster
from quorlite.coordinator.locking import lock_timeout
from quorlite.coordinator.operations import Program
from quorlite.coordinator.outcome import Idempotency, Outcome, repeat, run_and_commit
from quorlite.coordinator.snapshot import Snapshot
from quorlite.coordinator.transaction import Transaction
from quorlite.nodes.locks import LockTable
from quorlite.protocol import limits
from quorlite.protocol.errors import BadRequest, Conflict, Deadlock
from quorlite.protocol.items import Item, Row, Span, size_of
from quorlite.protocol.messages import Claim
from quorlite.protocol.operations import Operation
from quorlite.protocol.supervisor import fulfil


class Requests:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        # Writers of one key take turns here, so that they do not fight at the replicas. They
        # hold nothing else while they wait, and come in key order, so this cannot deadlock.
        self._turns: LockTable[Program] = LockTable()

    async def get(self, key: str, stale: bool = False) -> Row:
        item = keys.item_of(self._cluster, key)
        return await (self._cluster.reads.stale(item) if stale else self._cluster.reads.item(item))

    async def page(
        self, span: Span, reverse: bool, limit: int, version: int | None
    ) -> tuple[list[dict[str, Any]], int, Span | None]:
        """Up to `limit` entries, their snapshot's version, and the span that is left, if any."""
        council = self._cluster.council
        if version is None:
            version = await council.snapshot()
        elif version > council.reached and version > await council.snapshot():
            raise BadRequest("The cursor is not from this cluster; start the scan again.")
        entries: list[dict[str, Any]] = []
        size, last = 0, b""
        async for page in Snapshot(self._cluster, version).scan(span, reverse, limit + 1):
            for change in page:
                size += size_of(change.row.values) + keys.ENTRY_BYTES
                if len(entries) == limit or (entries and size > self._cluster.limits.result_bytes):
                    return entries, version, span.past(last, reverse)
                last = change.item.key
                entries.append(keys.entry(last.decode(), change.row))
        return entries, version, None

    async def atomic(
        self, ops: Sequence[Operation], idempotency: Idempotency | None = None
    ) -> Outcome:
        cluster = self._cluster
        program = Program(cluster, ops)
        if not program.locks_exclusively:
            snapshot = await Snapshot.take(cluster)
            return Outcome(snapshot.version, await program.run(snapshot))
        if not program.writes:
            idempotency = None
        age = cluster.wall_micros()
        give_up = cluster.supervisor.loop.time() + cluster.limits.lock_timeout_seconds
        try:
            if len(ops) <= limits.SLICE_ROWS:
                for claim in program.claims():
                    if claim.exclusive and not self._turns.take(program, claim.item, True):
                        await self._wait_for_turn(program, claim.item, give_up)
            if program.blind:
                with suppress(Conflict):
                    return await self._attempt(program, idempotency, age, optimistic=True)
            while True:
                try:
                    return await self._attempt(program, idempotency, age, optimistic=False)
                except (Conflict, Deadlock):
                    if cluster.supervisor.loop.time() >= give_up:
                        raise
        finally:
            self._turns.release(program)

    async def _wait_for_turn(self, program: Program, item: Item, give_up: float) -> None:
        cluster = self._cluster
        turn: asyncio.Future[None] = cluster.supervisor.loop.create_future()
        granted = False

        def grant() -> None:
            nonlocal granted
            granted = True
            fulfil(turn, None)

        waiter = self._turns.enqueue(program, item, True, grant)
        # Waiting in line and waiting for a majority overlap, so that a queue fails together.
        groups = [cluster.placement.group_of[item.shard], cluster.council.members]
        try:
            await cluster.peers.reach(groups, cluster.peers.deadline())
            async with asyncio.timeout_at(give_up):
                await turn
        except TimeoutError:
            await cluster.peers.reach(groups, 0)
            what = f"the key {item.key.decode()!r}"
            raise lock_timeout(what, cluster.limits.lock_timeout_seconds) from None
        finally:
            if not granted:
                self._turns.cancel(waiter)

    async def _attempt(
        self, program: Program, idempotency: Idempotency | None, age: int, optimistic: bool
    ) -> Outcome:
        txn = Transaction(self._cluster, age, optimistic)
        try:
            if idempotency:
                item = idempotency.item(self._cluster)
                # Locked with the keys, and after them as the sorted order has it, to save a round.
                await txn.lock([*program.claims(), Claim(item, exclusive=True, fetch=True)])
                if (answer := await txn.read(item)).values:
                    return repeat(answer, idempotency)
            return await run_and_commit(self._cluster, txn, program, idempotency)
        finally:
            txn.release()
