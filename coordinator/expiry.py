"""Deleting keys whose ttl has run out.

Every replica of a key has a timer for it, and they act in turn, so the loss of one costs a moment.
The delete is a transaction that checks the key's version, so a rewrite cancels it.
"""

import asyncio
import math
from contextlib import suppress

from quorlite.coordinator.cluster import Cluster
from quorlite.coordinator.commit import Failure, Proposal
from quorlite.coordinator.requests import Requests
from quorlite.nodes.leases import Lease
from quorlite.nodes.locks import LockTable
from quorlite.nodes.store import Store
from quorlite.protocol import limits
from quorlite.protocol.calls import Call, Dispatcher
from quorlite.protocol.catalog import KV
from quorlite.protocol.errors import CheckFailed, QuorliteError
from quorlite.protocol.items import Item, Write
from quorlite.protocol.messages import AskTimers, Backlog, Piece, Remaining, Seen, Timer
from quorlite.protocol.operations import Check, Delete
from quorlite.replication.placement import Group, covers

TICK_SECONDS = 0.05
# The first replica allows for its timer having started before the writer had its answer.
FIRST_TURN_SECONDS = 0.02
TURN_SECONDS = 0.15
# A replica that is working through a backlog keeps its turn for this long after it says so.
BACKLOG_SECONDS = 0.4
STUCK_SECONDS = 1.0
TIMERS_A_TICK = 2000
DELETES_AT_ONCE = 1000
DELETES_A_TRANSACTION = 250
WAITERS_AT_ONCE = 100


def _seen(timer: Timer) -> Seen:
    key, shard, version = timer
    return Seen(Item(KV.id, key, shard), version, live=True)


class Expiry:
    def __init__(
        self,
        cluster: Cluster,
        requests: Requests,
        store: Store,
        locks: LockTable[Lease],
        dispatcher: Dispatcher,
    ) -> None:
        self._cluster = cluster
        self._requests = requests
        self._store = store
        self._timers = store.timers
        self._locks = locks
        self._now = cluster.supervisor.loop.time
        self._deleting: set[Timer] = set()
        self._waiting: set[Timer] = set()
        self._progressed_at = 0.0
        self._busy_until: dict[str, float] = {}
        dispatcher.handle(AskTimers, self._tell_remaining)
        dispatcher.handle(Backlog, self._note_backlog)

    async def delete_what_is_due(self) -> None:
        while True:
            await self._timers.until_any()
            await asyncio.sleep(TICK_SECONDS)
            self._timers.save_running_time()
            for group, timers in self._choose().items():
                for start in range(0, len(timers), DELETES_A_TRANSACTION):
                    some = timers[start : start + DELETES_A_TRANSACTION]
                    self._cluster.supervisor.spawn(self._delete_together(group, some))
            self._claim_turn()

    async def compare_timers(self) -> None:
        """A replica that was away, or got a key late, learns from the others how long is left."""
        peers, group_of = self._cluster.peers, self._cluster.placement.group_of
        compared = {peer: 0 for peer in peers.links if peer != peers.name}
        while compared:
            await self._timers.until_any()
            await asyncio.sleep(limits.HEARTBEAT_SECONDS)
            for peer in compared:
                while page := self._timers.started_after(compared[peer], limits.SLICE_ROWS):
                    shared = [timer for timer in page.values() if peer in group_of[timer[1]]]
                    answer = await peers.ask(peer, AskTimers(shared))
                    if not isinstance(answer, Remaining):
                        break
                    self._timers.shorten(shared, answer.seconds)
                    compared[peer] = max(page)
                    if len(page) < limits.SLICE_ROWS:
                        break

    def _tell_remaining(self, request: AskTimers, call: Call) -> None:
        call.reply(Remaining(list(map(self._timers.remaining, request.timers))))

    def _note_backlog(self, _: Backlog, call: Call) -> None:
        self._busy_until[call.session.peer] = self._now() + BACKLOG_SECONDS

    def _choose(self) -> dict[Group, list[Timer]]:
        """The latest first, so that a backlog, or keys that are stuck, make no others late."""
        chosen: dict[Group, list[Timer]] = {}
        name, placement = self._cluster.peers.name, self._cluster.placement
        if len(self._deleting) > DELETES_AT_ONCE // 2 or not self._timers.any_overdue():
            return chosen
        patience = {shard: self._patience(shard) for shard in range(len(placement.catalog.shards))}
        shards = [shard for shard, seconds in patience.items() if seconds < math.inf]
        for timer, late in self._timers.overdue(shards, TIMERS_A_TICK):
            if late < patience[timer[1]] or timer in self._waiting or timer in self._deleting:
                continue
            if len(self._deleting) >= DELETES_AT_ONCE:
                break
            seen, group = _seen(timer), placement.group_of[timer[1]]
            if holders := list(self._locks.holders_against(seen.item, True)):
                # One that is prepared is about to let go, and may be this very delete.
                if not all(lease.commit for lease in holders):
                    self._wait_in_line(timer)
            elif name in group and self._store.unchanged_since(seen, throughout=True):
                if not self._deleting:
                    self._progressed_at = self._now()
                self._deleting.add(timer)
                chosen.setdefault(group, []).append(timer)
            else:
                self._timers.stop(timer)
        return chosen

    def _claim_turn(self) -> None:
        """Others would compete for the same keys, and all would be refused again and again."""
        peers, stuck = self._cluster.peers, self._now() > self._progressed_at + STUCK_SECONDS
        if len(self._deleting) >= min(DELETES_A_TRANSACTION, DELETES_AT_ONCE) and not stuck:
            peers.tell(peers.links, Backlog())

    def _patience(self, shard: int) -> float:
        """How late a timer of this shard must be for this node to act on it."""
        peers, placement = self._cluster.peers, self._cluster.placement
        up = [node for node in placement.queue_order[shard] if node in peers.up]
        earlier = up[: up.index(peers.name)] if peers.name in up else []
        in_hand = any(self._now() < self._busy_until.get(node, 0) for node in earlier)
        if in_hand or not covers([placement.council, placement.group_of[shard]], peers.up):
            return math.inf
        return FIRST_TURN_SECONDS + len(earlier) * TURN_SECONDS

    async def _delete_together(self, group: Group, timers: list[Timer]) -> None:
        """With no locks before prepare, which refuses all if any key is locked or has changed."""
        cluster, reads = self._cluster, list(map(_seen, timers))
        txn, items = next(cluster.txn_ids), [seen.item for seen in reads]
        piece = Piece(txn, reads, [Write(item, None) for item in items], None, True)
        size = sum(len(item.key) for item in items)
        outcome: int | Failure = Failure.INTERRUPTED
        with suppress(QuorliteError):
            proposal = Proposal(txn, [[(group, piece)]], len(items), size, items)
            outcome = await cluster.committer.commit(proposal)
        if outcome is Failure.REFUSED and len(timers) > 1:
            for part in range(min(4, len(timers))):
                cluster.supervisor.spawn(self._delete_together(group, timers[part::4]))
            return
        self._deleting.difference_update(timers)
        if outcome is Failure.REFUSED:
            self._wait_in_line(timers[0])
        elif isinstance(outcome, int):
            for timer in timers:
                self._timers.stop(timer)
            self._progressed_at = self._now()

    def _wait_in_line(self, timer: Timer) -> None:
        """Or a key that is always locked by someone would never go."""
        if len(self._waiting) < WAITERS_AT_ONCE:
            self._waiting.add(timer)
            self._cluster.supervisor.spawn(self._delete_under_lock(timer))

    async def _delete_under_lock(self, timer: Timer) -> None:
        key = timer[0].decode()
        unchanged = Check(op="check", key=key, version=_seen(timer).version)
        with suppress(QuorliteError):
            with suppress(CheckFailed):
                await self._requests.atomic([unchanged, Delete(op="delete", key=key)])
            self._timers.stop(timer)
        self._waiting.remove(timer)
