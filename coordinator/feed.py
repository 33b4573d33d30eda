"""A node's change feed. A watcher keeps its own place, and asks for what comes after it.

For each table that is being watched, one tail takes snapshot after snapshot and keeps the latest
commits in memory. A watcher that is further behind reads the replicas' history, at its own pace.
So nothing is queued for a slow one, and it gets `snapshot_too_old` once that history is gone.
"""

import asyncio
from bisect import bisect_right
from collections import Counter
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import Protocol

from quorlite.coordinator.cluster import Cluster
from quorlite.coordinator.snapshot import Snapshot
from quorlite.protocol import limits
from quorlite.protocol.errors import QuorliteError, Unavailable
from quorlite.protocol.supervisor import fulfil

POLL_SECONDS = 0.01
TAIL_BYTES = 8 * limits.MIB
# What Python adds to each change that is kept.
CHANGE_OVERHEAD_BYTES = 200
# A batch ends with the commit that takes it past this.
BATCH_BYTES = 64 * limits.KIB
# A tail that nobody has asked for in this many heartbeats is dropped.
UNUSED_HEARTBEATS = 3
# A read of history that finds nothing reports its progress after this many pages.
EMPTY_PAGES = 16
READS_OF_HISTORY_AT_ONCE = 8


def line_of(version: int, changes: Iterable[bytes] = ()) -> bytes:
    return b'{"version":%d,"changes":[%s]}' % (version, b",".join(changes))


@dataclass
class Commit:
    """All the changes of one version, as JSON, and their keys in order."""

    version: int
    keys: list[bytes]
    changes: list[bytes]

    @cached_property
    def whole(self) -> bytes:
        return line_of(self.version, self.changes)

    @cached_property
    def size(self) -> int:
        return sum(2 * len(change) + CHANGE_OVERHEAD_BYTES for change in self.changes)

    def line(self, prefix: bytes) -> bytes | None:
        keys = self.keys
        if keys[0].startswith(prefix) and keys[-1].startswith(prefix):
            return self.whole
        pairs = zip(keys, self.changes, strict=True)
        changes = [change for key, change in pairs if key.startswith(prefix)]
        return line_of(self.version, changes) if changes else None


@dataclass(slots=True)
class Batch:
    """Commits as lines of JSON, and the version through which there is no other."""

    lines: list[tuple[int, bytes]]
    through: int


class Source(Protocol):
    """The keys, or a table. Those that are equal share a tail."""

    def commits(
        self, prefix: bytes, after: int, through: int
    ) -> AsyncIterator[tuple[list[Commit], int]]:
        """Pages, each with the version that it reaches."""


def _batch_of(commits: Iterable[Commit], prefix: bytes, through: int) -> Batch:
    lines, size = [], 0
    for commit in commits:
        if line := commit.line(prefix):
            lines.append((commit.version, line))
            size += len(line)
            if size >= BATCH_BYTES:
                return Batch(lines, commit.version)
    return Batch(lines, through)


class _Tail:
    """It has every commit under its prefix that is after `floor` and not after `position`."""

    def __init__(self, cluster: Cluster, source: Source, prefix: bytes, position: int) -> None:
        self.prefix = prefix
        self.floor = self.position = position
        self.ended = False
        self._cluster = cluster
        self._source = source
        self._commits: list[Commit] = []
        self._size = 0
        self._unused_heartbeats = 0
        self._waiters: dict[bytes, list[asyncio.Future[int]]] = {}
        self._prefix_lengths: Counter[int] = Counter()

    def batch(self, prefix: bytes, after: int) -> Batch:
        self._unused_heartbeats = 0
        commits = self._commits
        start = bisect_right(commits, after, key=attrgetter("version"))
        later = map(commits.__getitem__, range(start, len(commits)))
        return _batch_of(later, prefix, max(after, self.position))

    def news(self, prefix: bytes, seconds: float) -> asyncio.Future[int]:
        """Ends with a change or a heartbeat, and gives a version through which there was none."""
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

    def _take(self, commits: list[Commit], reached: int) -> None:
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


class Feed:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._tails: dict[Source, _Tail] = {}
        self._reads_of_history = asyncio.Semaphore(READS_OF_HISTORY_AT_ONCE)

    async def next(self, source: Source, prefix: bytes, after: int | None, wait: float) -> Batch:
        """What follows `after`, or now. It waits at most until the next heartbeat."""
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

    async def _from_history(self, source: Source, prefix: bytes, after: int) -> Batch:
        through = max(after, await self._cluster.council.snapshot())
        batch, pages = Batch([], after), 0
        async with self._reads_of_history:
            async for commits, reached in source.commits(prefix, after, through):
                batch, pages = _batch_of(commits, prefix, reached), pages + 1
                if batch.lines or pages == EMPTY_PAGES:
                    break
        if batch.through == through:
            self._follow(source, prefix, through)
        return batch

    def _follow(self, source: Source, prefix: bytes, position: int) -> None:
        if (narrower := self._tails.get(source)) and not narrower.ended:
            if prefix.startswith(narrower.prefix):
                return
            while not narrower.prefix.startswith(prefix):
                prefix = prefix[:-1]
            narrower.end()
        tail = self._tails[source] = _Tail(self._cluster, source, prefix, position)
        self._cluster.supervisor.spawn(self._run(source, tail))

    async def _run(self, source: Source, tail: _Tail) -> None:
        await tail.run()
        if self._tails.get(source) is tail:
            del self._tails[source]
