"""Owns every task and callback in one run of a node.

The first exception anywhere stops all of them at once. Nothing that was computed from a broken
state, such as a vote after a failed write, can then leave the node.
"""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar, TypeVarTuple

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")


class Supervisor:
    """Starts a node's tasks and callbacks, and stops them all when one of them raises."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.stopped = False
        self.failure: BaseException | None = None
        self._tasks: dict[asyncio.Task[Any], None] = {}
        self._cleanups: list[Callable[[], None]] = []

    def spawn(self, work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
        task: asyncio.Task[Result] = self.loop.create_task(work)
        self._tasks[task] = None
        task.add_done_callback(self._finished)
        if self.stopped:
            task.cancel()
        return task

    def run(self, callback: Callable[[*Arguments], object], *arguments: *Arguments) -> None:
        if not self.stopped:
            try:
                callback(*arguments)
            except Exception as failure:
                self.stop(failure)

    def soon(self, callback: Callable[[*Arguments], object], *arguments: *Arguments) -> None:
        self.loop.call_soon(self.run, callback, *arguments)

    def later(
        self, seconds: float, callback: Callable[[*Arguments], object], *arguments: *Arguments
    ) -> asyncio.TimerHandle:
        return self.loop.call_later(seconds, self.run, callback, *arguments)

    def on_stop(self, cleanup: Callable[[], None]) -> None:
        self._cleanups.append(cleanup)

    def stop(self, failure: BaseException | None = None) -> None:
        if self.stopped:
            return
        self.stopped, self.failure = True, failure
        for task in list(self._tasks):
            task.cancel()
        for cleanup in reversed(self._cleanups):
            cleanup()

    def _finished(self, task: asyncio.Task[Any]) -> None:
        del self._tasks[task]
        if not task.cancelled() and (failure := task.exception()):
            self.stop(failure)


def fulfil(future: asyncio.Future[Result], result: Result | Exception) -> None:
    """Hand over a result or an error, unless the waiter has given up."""
    if future.done():
        return
    if isinstance(result, Exception):
        future.set_exception(result)
    else:
        future.set_result(result)
