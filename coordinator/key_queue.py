"""Transactions that want the same keys take turns at their coordinator, in order of arrival.

They then do not fight at the replicas, and none starves. One joins the line of every key at once,
before it holds any lock, so these waits are never part of a deadlock.
"""

import asyncio
from collections.abc import Sequence

from quorlite.coordinator.cluster import Cluster
from quorlite.coordinator.locking import lock_timeout
from quorlite.protocol import limits
from quorlite.protocol.items import Item
from quorlite.protocol.messages import Claim
from quorlite.protocol.supervisor import fulfil

# One that has waited this long for a key lets others have the keys that it is first in line for.
STEP_ASIDE_SECONDS = 0.25


class QueuePlace:
    __slots__ = ("behind", "come", "items")

    def __init__(self, items: list[Item]) -> None:
        self.items = items
        # The keys for which it is not yet first in line.
        self.behind: dict[Item, None] = {}
        self.come: asyncio.Future[None] | None = None


class KeyQueue:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._lines: dict[Item, dict[QueuePlace, None]] = {}

    async def take(self, claims: Sequence[Claim]) -> QueuePlace:
        """Wait to be first in line for each exclusive claim. The turn must then be ended."""
        few = len(claims) <= limits.SLICE_ROWS
        turn = QueuePlace([claim.item for claim in claims if claim.exclusive and few])
        for item in turn.items:
            line = self._lines.setdefault(item, {})
            if line:
                turn.behind[item] = None
            line[turn] = None
        try:
            if turn.behind:
                await self._wait(turn)
        except BaseException:
            self.end(turn)
            raise
        return turn

    def end(self, turn: QueuePlace) -> None:
        self._leave(turn, turn.items)

    def _leave(self, turn: QueuePlace, items: list[Item]) -> None:
        for item in items:
            line = self._lines[item]
            del line[turn]
            if not line:
                del self._lines[item]
                continue
            first = next(iter(line))
            first.behind.pop(item, None)
            if first.come and not first.behind:
                fulfil(first.come, None)

    async def _wait(self, turn: QueuePlace) -> None:
        cluster, seconds = self._cluster, self._cluster.limits.lock_timeout_seconds
        turn.come = cluster.supervisor.loop.create_future()
        give_up = cluster.supervisor.loop.time() + seconds
        # Waiting in line and waiting for a majority overlap, so that a queue fails together.
        shards = (item.shard for item in turn.items)
        groups = [*cluster.placement.groups_of(shards), cluster.council.members]
        await cluster.peers.reach(groups, cluster.peers.deadline())
        try:
            async with asyncio.timeout_at(give_up):
                while not (await asyncio.wait([turn.come], timeout=STEP_ASIDE_SECONDS))[0]:
                    if turn.behind:
                        self._leave(turn, [item for item in turn.items if item not in turn.behind])
                        turn.items = list(turn.behind)
        except TimeoutError:
            awaited = next(iter(turn.behind or turn.items))
            await cluster.peers.reach(groups, 0)
            raise lock_timeout(f"the key {awaited.key.decode()!r}", seconds) from None
