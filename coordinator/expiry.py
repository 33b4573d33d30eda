"""Deleting keys whose ttl has run out.

Every replica of a key has a timer for it, and they act in turn, so the loss of one costs a moment.
The delete is a transaction that checks the key's version, so a rewrite cancels it.
"""

import asyncio
from collections.abc import Mapping
from contextlib import suppress

from quorlite.coordinator.cluster import Cluster
from quorlite.coordinator.commit import Failure, Proposal
from quorlite.coordinator.requests import Requests
from quorlite.nodes.store import Store
from quorlite.protocol import limits
from quorlite.protocol.calls import Dispatcher
from quorlite.protocol.catalog import KV
from quorlite.protocol.errors import CheckFailed, QuorliteError
from quorlite.protocol.items import Item, Write
from quorlite.protocol.messages import AskTimers, Piece, Remaining, Seen, Timer
from quorlite.protocol.operations import Check, Delete
from quorlite.replication.placement import covers

TICK_SECONDS = 0.05
# The first replica allows for its timer having started before the writer had its answer.
FIRST_TURN_SECONDS = 0.02
TURN_SECONDS = 0.15
DELETES_AT_ONCE = 2000


class Expiry:
    def __init__(
        self, cluster: Cluster, requests: Requests, store: Store, dispatcher: Dispatcher
    ) -> None:
        self._cluster = cluster
        self._requests = requests
        self._store = store
        self._timers = store.timers
        self._held: Mapping[int, bool] = cluster.placement.held_by(cluster.peers.name)
        self._deleting: set[Timer] = set()
        dispatcher.handle(
            AskTimers,
            lambda ask, call: call.reply(Remaining(list(map(self._timers.remaining, ask.timers)))),
        )

    async def delete_what_is_due(self) -> None:
        placement, peers = self._cluster.placement, self._cluster.peers
        while True:
            await self._timers.until_any()
            await asyncio.sleep(TICK_SECONDS)
            self._timers.save_running_time()
            for timer, late in self._timers.overdue(DELETES_AT_ONCE + len(self._deleting)):
                if timer in self._deleting:
                    continue
                key, shard, version = timer
                turn = self._turn_at(shard)
                if late < FIRST_TURN_SECONDS + turn * TURN_SECONDS:
                    continue
                seen = Seen(Item(KV.id, key, shard), version, live=True)
                if not (self._held[shard] and self._store.unchanged_since(seen, throughout=True)):
                    self._timers.stop(timer)
                elif len(self._deleting) < DELETES_AT_ONCE and covers(
                    [placement.council, placement.group_of[shard]], peers.up
                ):
                    self._deleting.add(timer)
                    self._cluster.supervisor.spawn(self._expire(timer, seen))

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

    def _turn_at(self, shard: int) -> int:
        peers, order = self._cluster.peers, self._cluster.placement.queue_order[shard]
        up = [node for node in order if node in peers.up]
        return up.index(peers.name) if peers.name in up else 0

    async def _expire(self, timer: Timer, seen: Seen) -> None:
        with suppress(QuorliteError):
            with suppress(CheckFailed):
                await self._delete(seen)
            self._timers.stop(timer)
        self._deleting.remove(timer)

    async def _delete(self, seen: Seen) -> None:
        cluster, item = self._cluster, seen.item
        txn = next(cluster.txn_ids)
        piece = Piece(txn, [seen], [Write(item, None)], None, True)
        shares = [(cluster.placement.group_of[item.shard], piece)]
        outcome = await cluster.committer.commit(Proposal(txn, [shares], 1, len(item.key), [item]))
        if isinstance(outcome, Failure):
            # The key is locked or has changed. This way it waits in line, and finds out which.
            key = item.key.decode()
            await self._requests.atomic(
                [Check(op="check", key=key, version=seen.version), Delete(op="delete", key=key)]
            )
