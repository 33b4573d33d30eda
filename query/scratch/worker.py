"""Runs jobs on a SQLite connection off the event loop, so that long statements block nobody."""

import asyncio
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, TypeVarTuple

import apsw

from quorlite.protocol.runtime import Result, Workers
from quorlite.query.parse.variables import Bindings, OverflowBindings, suits_sqlite
from quorlite.query.scratch.dice import Dice

Arguments = TypeVarTuple("Arguments")
# A description has the name and the declared type of each column of a result.
Description = list[tuple[str, str | None]]

# SQLite looks at the stop flag after this many steps, which is a millisecond or so.
STEPS_BETWEEN_CHECKS = 100_000


class Worker:
    """Runs one job at a time on its connection, and interrupts the job if it is cancelled."""

    def __init__(self, connection: apsw.Connection, workers: Workers) -> None:
        self.connection = connection
        # This is set once a job has been given up on. The connection's state is then unknown.
        self.stopped = False
        self._workers = workers
        self._job: asyncio.Future[Any] | None = None
        self._job_lock = asyncio.Lock()
        connection.set_progress_handler(self.should_stop, STEPS_BETWEEN_CHECKS)

    @cached_property
    def dice(self) -> Dice:
        """Set up repeatable random numbers. SQLite's own are faster, and serve until then."""
        return Dice(self.connection)

    def should_stop(self) -> bool:
        return self.stopped

    def execute(
        self,
        sql: str,
        bindings: Bindings = (),
        on_compiled: Callable[[Description], bool] | None = None,
        explain: int = -1,
    ) -> apsw.Cursor:
        """Run one statement, which may have any number of parameters.

        `on_compiled` is given its columns, and may say not to run it after all. `explain` gives
        its program (1) or its plan (2) in place of its rows.
        """
        overflows = not suits_sqlite(sql, bindings)
        if not overflows and on_compiled is None and explain < 0:
            return self.connection.execute(sql, bindings)
        cursor = self.connection.cursor()
        as_written: Callable[[str], str] = str
        if overflows:
            overflow = OverflowBindings(sql, bindings)
            sql, bindings, as_written = overflow.sql, overflow.bindings, overflow.as_written
            overflow.define_in(self.connection)
        if on_compiled:
            cursor.exec_trace = lambda compiled, *_: on_compiled(
                [(as_written(name), declared) for name, declared in compiled.get_description()]
            )
        try:
            return cursor.execute(
                sql, bindings, can_cache=not overflows and explain < 0, explain=explain
            )
        except apsw.ExecTraceAbort:
            return cursor
        except apsw.Error as failure:
            if overflows:
                overflow.correct(failure)
            raise

    async def run(self, job: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        """Run a job on a thread, after earlier ones. Cancelling it stops the worker for good."""
        async with self._job_lock:
            if self.stopped:
                raise apsw.InterruptError("interrupted")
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
        if not self._job or self._job.done():
            callback()
            return

        def ended(job: asyncio.Future[Any]) -> None:
            # Nobody is waiting for it, and its being interrupted is no news.
            job.exception()
            callback()

        self.stopped = True
        self._job.add_done_callback(ended)
