"""A SQLite connection that is used off the event loop, one job at a time, and can be stopped."""

import asyncio
import sqlite3
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVarTuple

from quorlite.protocol.runtime import Result, Workers

Arguments = TypeVarTuple("Arguments")

# SQLite looks at the stop flag after this many steps, which is a millisecond or so.
STEPS_BETWEEN_CHECKS = 100_000
# What the sqlite3 module raises: the last two for a value that is too large, or is not UTF-8.
SQLITE_FAILURES = (sqlite3.Error, MemoryError, OverflowError, UnicodeError)


class Worker:
    def __init__(self, connection: sqlite3.Connection, workers: Workers) -> None:
        self.connection = connection
        # Set once a job has been given up on. The connection's state is then unknown.
        self.stopped = False
        self._workers = workers
        self._job: asyncio.Future[Any] | None = None
        self._turn = asyncio.Lock()
        connection.set_progress_handler(lambda: self.stopped, STEPS_BETWEEN_CHECKS)

    async def run(self, job: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        async with self._turn:
            if self.stopped:
                raise sqlite3.OperationalError("interrupted")
            running: asyncio.Future[Result] = self._workers.start(partial(job, *arguments))
            self._job = running
            try:
                return await asyncio.shield(running)
            except asyncio.CancelledError:
                self.stopped = True
                self.connection.interrupt()
                raise

    def when_idle(self, callback: Callable[[], None]) -> None:
        """Call back once no thread is using the connection."""

        def ended(job: asyncio.Future[Any]) -> None:
            # Nobody is waiting for it, and its being interrupted is no news.
            job.exception()
            callback()

        if self._job and not self._job.done():
            self.stopped = True
            self._job.add_done_callback(ended)
        else:
            callback()
