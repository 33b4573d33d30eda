"""Serves a node's change feed. A watcher keeps its own place, and asks for what comes after it.

For each table that is being watched, one tail takes snapshot after snapshot and keeps the latest
commits in memory. A watcher that is further behind reads the replicas' history, at its own pace.
So nothing is queued for a slow one, and it gets `snapshot_too_old` once that history is gone.
"""

import asyncio
from weakref import WeakValueDictionary

from quorlite.coordinator.cluster import Cluster
from quorlite.coordinator.snapshot import Snapshot
from quorlite.coordinator.watch.batches import ChangeBatch, ChangeSource, batch_of
from quorlite.coordinator.watch.tail import Tail
from quorlite.protocol.errors import QuorliteError, Unavailable
from quorlite.protocol.supervisor import fulfil

# A read of history that finds nothing reports its progress after this many pages.
EMPTY_PAGES = 16
READS_OF_HISTORY_AT_ONCE = 8


class ChangeFeed:
    """Answers each watcher from a tail in memory, or else from the replicas' history."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._tails: dict[ChangeSource, Tail] = {}
        self._readers: dict[tuple[ChangeSource, bytes, int], list[asyncio.Future[ChangeBatch]]] = {}
        # Each source has its own, so that one whose shards are down holds up no other.
        self._read_slots: WeakValueDictionary[ChangeSource, asyncio.Semaphore] = (
            WeakValueDictionary()
        )

    async def next(
        self, source: ChangeSource, prefix: bytes, after: int | None, wait: float
    ) -> ChangeBatch:
        """Return the commits that follow `after`, or now. It waits at most until a heartbeat."""
        if after is None or after > self._cluster.council.reached:
            after = (await Snapshot.take(self._cluster, after)).version
        while True:
            tail = self._tails.get(source)
            if tail and not tail.ended and prefix.startswith(tail.prefix) and after >= tail.floor:
                batch = tail.batch(prefix, after)
                if wait and not batch.lines:
                    after, wait = max(batch.through, await tail.news(prefix, wait)), 0
                    continue
                return batch
            batch = await self._from_history(source, prefix, after)
            if batch.lines or not wait or batch.through > after:
                return batch

    def _from_history(
        self, source: ChangeSource, prefix: bytes, after: int
    ) -> asyncio.Future[ChangeBatch]:
        """Read a batch from the replicas' history. Watchers that resume together share one read."""
        supervisor, place = self._cluster.supervisor, (source, prefix, after)

        async def read() -> None:
            outcome: ChangeBatch | QuorliteError
            try:
                outcome = await self._read_with_slot(*place)
            except QuorliteError as failure:
                outcome = failure
            for reader in self._readers.pop(place):
                fulfil(reader, outcome)

        if place not in self._readers:
            self._readers[place] = []
            supervisor.spawn(read())
        self._readers[place].append(supervisor.loop.create_future())
        return self._readers[place][-1]

    async def _read_with_slot(self, source: ChangeSource, prefix: bytes, after: int) -> ChangeBatch:
        slots = self._read_slots.setdefault(source, asyncio.Semaphore(READS_OF_HISTORY_AT_ONCE))
        try:
            async with asyncio.timeout_at(self._cluster.peers.deadline()):
                await slots.acquire()
        except TimeoutError:
            raise Unavailable(
                f"Node {self._cluster.peers.name} has too many watchers catching up, or no "
                "majority for them. Try again, or try another node."
            ) from None
        try:
            return await self._read(source, prefix, after)
        finally:
            slots.release()

    async def _read(self, source: ChangeSource, prefix: bytes, after: int) -> ChangeBatch:
        through = max(after, await self._cluster.council.snapshot())
        batch, pages = ChangeBatch([], after), 0
        async for commits, reached in source.commits(prefix, after, through):
            batch, pages = batch_of(commits, prefix, reached), pages + 1
            if batch.lines or pages == EMPTY_PAGES:
                break
        if batch.through == through:
            self._follow(source, prefix, through)
        return batch

    def _follow(self, source: ChangeSource, prefix: bytes, position: int) -> None:
        """Start a tail that covers this prefix, widening the source's tail if it has one."""
        if (narrower := self._tails.get(source)) and not narrower.ended:
            if prefix.startswith(narrower.prefix):
                return
            while not narrower.prefix.startswith(prefix):
                prefix = prefix[:-1]
            narrower.end()
        tail = self._tails[source] = Tail(self._cluster, source, prefix, position)
        self._cluster.supervisor.spawn(self._run(source, tail))

    async def _run(self, source: ChangeSource, tail: Tail) -> None:
        await tail.run()
        if self._tails.get(source) is tail:
            del self._tails[source]
