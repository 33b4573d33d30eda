"""Queues transactions that want the same keys at their coordinator, in order of arrival.

They then do not fight at the replicas, and none starves. One joins the line of every key at once,
before it holds any lock, so these waits are never part of a deadlock.
"""

import asyncio
from collections.abc import Sequence

from quorlite.coordinator.cluster import Cluster
from quorlite.coordinator.locking import described, lock_timeout
from quorlite.protocol import limits
from quorlite.protocol.items import Item
from quorlite.protocol.messages import Claim
from quorlite.protocol.supervisor import fulfil

# One that has waited this long for a key lets others have the keys that it is first in line for.
STEP_ASIDE_SECONDS = 0.25


class QueuePlace:
    """Marks one transaction's place in the queue of each key that it wants."""

    __slots__ = ("at_front", "behind", "items")

    def __init__(self, items: list[Item]) -> None:
        self.items = items
        # The keys for which it is not yet first in line.
        self.behind: dict[Item, None] = {}
        self.at_front: asyncio.Future[None] | None = None


class KeyQueue:
    """Lets one of this coordinator's transactions at a time go for each exclusive key."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._lines: dict[Item, dict[QueuePlace, None]] = {}

    async def take(self, claims: Sequence[Claim]) -> QueuePlace:
        """Wait to be first in line for each exclusive claim. The caller must `end` the place."""
        few = len(claims) <= limits.SLICE_ROWS
        place = QueuePlace([claim.item for claim in claims if claim.exclusive and few])
        for item in place.items:
            line = self._lines.setdefault(item, {})
            if line:
                place.behind[item] = None
            line[place] = None
        try:
            if place.behind:
                await self._wait(place)
        except BaseException:
            self.end(place)
            raise
        return place

    def end(self, place: QueuePlace) -> None:
        self._leave(place, place.items)

    def _leave(self, place: QueuePlace, items: list[Item]) -> None:
        for item in items:
            line = self._lines[item]
            del line[place]
            if not line:
                del self._lines[item]
                continue
            first = next(iter(line))
            first.behind.pop(item, None)
            if first.at_front and not first.behind:
                fulfil(first.at_front, None)

    async def _wait(self, place: QueuePlace) -> None:
        cluster, seconds = self._cluster, self._cluster.limits.lock_timeout_seconds
        place.at_front = cluster.supervisor.loop.create_future()
        give_up = cluster.supervisor.loop.time() + seconds
        # Waiting in line and waiting for a majority overlap, so that a queue fails together.
        shards = (item.shard for item in place.items)
        groups = [*cluster.placement.groups_of(shards), cluster.council.members]
        await cluster.peers.reach(groups, cluster.peers.deadline())
        try:
            async with asyncio.timeout_at(give_up):
                while not (await asyncio.wait([place.at_front], timeout=STEP_ASIDE_SECONDS))[0]:
                    if place.behind:
                        self._leave(
                            place, [item for item in place.items if item not in place.behind]
                        )
                        place.items = list(place.behind)
        except TimeoutError:
            awaited = next(iter(place.behind or place.items))
            await cluster.peers.reach(groups, 0)
            raise lock_timeout(described(awaited), seconds) from None
