"""Under load, a batch waits a little for the clients that the last one has just answered."""

import asyncio
from collections.abc import Sized

from quorlite.protocol.supervisor import Supervisor

# It waits for up to this share of the time that the last batch took.
WAITING_SHARE = 0.5
# A client or two alone are never made to wait.
FROM_BATCH = 3


class GroupCommitDelay:
    def __init__(self, supervisor: Supervisor, queue: Sized) -> None:
        self._supervisor = supervisor
        self._queue = queue
        self._expected = 0
        self._filled = asyncio.Event()

    def arrived(self) -> None:
        if len(self._queue) == self._expected:
            self._filled.set()

    async def wait(self, answered: int, took_seconds: float) -> None:
        if answered >= FROM_BATCH:
            self._expected = len(self._queue) + answered
            self._filled.clear()
            timer = self._supervisor.later(took_seconds * WAITING_SHARE, self._filled.set)
            await self._filled.wait()
            timer.cancel()
