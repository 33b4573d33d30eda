"""Gathers work that arrives together into batches, for both commits and convoys.

One batch runs while the next fills. Most of a batch's cost is the same whatever it carries, so
overlapping them would only make more and smaller ones.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

from quorlite.protocol.supervisor import Supervisor

Entry = TypeVar("Entry")

# The group-commit delay lasts for up to this fraction of the time that the last batch took.
DELAY_FRACTION = 0.5
# Only a batch of this size is followed by a delay, so a client or two alone never wait.
DELAY_FROM_BATCH = 3


class Batcher(Generic[Entry]):
    """Queues entries, and runs them a batch at a time in tasks of the node's."""

    def __init__(
        self,
        supervisor: Supervisor,
        take: Callable[[deque[Entry]], list[Entry]],
        run: Callable[[list[Entry]], Coroutine[Any, Any, None]],
        stalled_seconds: float,
    ) -> None:
        """`take` removes the next batch from the queue, and `run` answers its entries.

        A batch that runs for `stalled_seconds`, as when a node is lost, stops holding up the next.
        """
        self._supervisor = supervisor
        self._take = take
        self._run = run
        self._stalled_seconds = stalled_seconds
        self._queue: deque[Entry] = deque()
        self._running = False
        self._expected = 0
        self._filled = asyncio.Event()

    def add(self, entry: Entry) -> None:
        self._queue.append(entry)
        if len(self._queue) == self._expected:
            self._filled.set()
        if not self._running:
            self._running = True
            self._supervisor.spawn(self._run_batches())

    async def _run_batches(self) -> None:
        now = self._supervisor.loop.time
        while self._queue:
            batch, started = self._take(self._queue), now()
            running = self._supervisor.spawn(self._run(batch))
            await asyncio.wait([running], timeout=self._stalled_seconds)
            if len(batch) >= DELAY_FROM_BATCH:
                await self._delay(len(batch), (now() - started) * DELAY_FRACTION)
        self._running = False

    async def _delay(self, answered: int, seconds: float) -> None:
        """Wait a little for the clients that the last batch answered, so that they share one."""
        self._expected = len(self._queue) + answered
        self._filled.clear()
        timer = self._supervisor.later(seconds, self._filled.set)
        await self._filled.wait()
        timer.cancel()
