"""Keeps the latest commits to one table, read once for all of a node's watchers."""

import asyncio
from bisect import bisect_right
from collections import Counter
from operator import attrgetter

from quorlite.coordinator.cluster import Cluster
from quorlite.coordinator.watch.batches import ChangeBatch, ChangeSource, EncodedCommit, batch_of
from quorlite.protocol import limits
from quorlite.protocol.errors import QuorliteError, Unavailable
from quorlite.protocol.supervisor import fulfil

POLL_SECONDS = 0.01
TAIL_BYTES = 8 * limits.MIB
# A tail that nobody has asked for in this many heartbeats is dropped.
UNUSED_HEARTBEATS = 3


class Tail:
    """Holds every commit under its prefix that is after `floor` and not after `position`."""

    def __init__(
        self, cluster: Cluster, source: ChangeSource, prefix: bytes, position: int
    ) -> None:
        self.prefix = prefix
        self.floor = self.position = position
        self.ended = False
        self._cluster = cluster
        self._source = source
        self._commits: list[EncodedCommit] = []
        self._size = 0
        self._unused_heartbeats = 0
        self._waiters: dict[bytes, list[asyncio.Future[int]]] = {}
        self._prefix_lengths: Counter[int] = Counter()

    def batch(self, prefix: bytes, after: int) -> ChangeBatch:
        self._unused_heartbeats = 0
        commits = self._commits
        start = bisect_right(commits, after, key=attrgetter("version"))
        later = map(commits.__getitem__, range(start, len(commits)))
        return batch_of(later, prefix, max(after, self.position))

    def news(self, prefix: bytes, seconds: float) -> asyncio.Future[int]:
        """Wait for a change or a heartbeat, and give a version through which nothing changed."""
        if prefix not in self._waiters:
            self._waiters[prefix] = []
            self._prefix_lengths[len(prefix)] += 1
        waiter: asyncio.Future[int] = self._cluster.supervisor.loop.create_future()
        self._waiters[prefix].append(waiter)
        if seconds < limits.WATCH_HEARTBEAT_SECONDS:
            self._cluster.supervisor.later(seconds, fulfil, waiter, self.position)
        return waiter

    async def run(self) -> None:
        now = self._cluster.supervisor.loop.time
        heartbeat_due = now() + limits.WATCH_HEARTBEAT_SECONDS
        try:
            while not self.ended and self._unused_heartbeats < UNUSED_HEARTBEATS:
                await asyncio.sleep(POLL_SECONDS)
                through = await self._cluster.council.snapshot()
                if through > self.position and not self.ended:
                    async for page in self._source.commits(self.prefix, self.position, through):
                        self._take(*page)
                if now() >= heartbeat_due:
                    heartbeat_due = now() + limits.WATCH_HEARTBEAT_SECONDS
                    self._unused_heartbeats += 1
                    self._wake(list(self._waiters), self.position)
        except Unavailable as failure:
            self._wake(list(self._waiters), failure)
        except QuorliteError:
            # Whether it concerns a watcher depends on its version. Each finds out from history.
            pass
        self.end()

    def end(self) -> None:
        self.ended = True
        self._wake(list(self._waiters), self.position)

    def _take(self, commits: list[EncodedCommit], reached: int) -> None:
        if self._size > TAIL_BYTES:
            self._drop_older_half()
        keys = [key for commit in commits for key in commit.keys]
        changed = {key[:length]: None for length in self._prefix_lengths for key in keys}
        self._wake([prefix for prefix in changed if prefix in self._waiters], self.position)
        self._commits += commits
        self._size += sum(commit.size for commit in commits)
        self.position = reached

    def _drop_older_half(self) -> None:
        dropped = 0
        while self._size > TAIL_BYTES // 2:
            self._size -= self._commits[dropped].size
            self.floor = self._commits[dropped].version
            dropped += 1
        del self._commits[:dropped]

    def _wake(self, prefixes: list[bytes], outcome: int | Unavailable) -> None:
        for prefix in prefixes:
            self._prefix_lengths[len(prefix)] -= 1
            for waiter in self._waiters.pop(prefix):
                fulfil(waiter, outcome)
        self._prefix_lengths = +self._prefix_lengths
