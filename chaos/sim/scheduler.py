"""Keeps virtual time, and runs an event loop for each simulated process, all on one thread.

A crash throws a process's loop away, so none of its code runs again, not even a `finally`.
"""

import asyncio
import heapq
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from contextvars import Context
from itertools import count
from typing import Any, TypeVar, TypeVarTuple

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")


class Stalled(Exception):
    """The scenario did not finish in the virtual time that it was given."""


class Scheduler:
    """The scheduler runs the callbacks of all the loops in order of virtual time."""

    def __init__(self) -> None:
        self.now = 0.0
        # The loop of the scenario itself, and of the network. It never crashes.
        self.outside = ProcessLoop(self)
        self._events: list[tuple[float, int, ProcessLoop, asyncio.Handle]] = []
        # What is due now goes first, and needs no sorting.
        self.ready: deque[tuple[ProcessLoop, asyncio.Handle]] = deque()
        self._order = count()
        self._loops = [self.outside]
        self._failure: BaseException | None = None

    def new_loop(self) -> "ProcessLoop":
        self._loops.append(ProcessLoop(self))
        return self._loops[-1]

    def add(self, when: float, loop: "ProcessLoop", handle: asyncio.Handle) -> None:
        heapq.heappush(self._events, (max(when, self.now), next(self._order), loop, handle))

    def fail(self, failure: BaseException) -> None:
        self._failure = self._failure or failure

    def run(self, scenario: Coroutine[Any, Any, Result], seconds: float = 600) -> Result:
        """Run until the scenario returns. An exception in any process ends the run."""
        task: asyncio.Task[Result] = self.outside.create_task(scenario)
        deadline = self.now + seconds
        ready, events, running = self.ready, self._events, None
        with _running_loop_restored():
            while not task.done():
                if ready:
                    loop, handle = ready.popleft()
                elif events and self.now <= deadline:
                    self.now, _, loop, handle = heapq.heappop(events)
                else:
                    raise Stalled(f"not finished after {seconds:g} s of virtual time")
                if loop.crashed or handle.cancelled():
                    continue
                if loop is not running:
                    asyncio._set_running_loop(running := loop)
                loop.step(handle)
                if self._failure:
                    raise self._failure
        return task.result()

    def close(self) -> None:
        """End the coroutines that were left waiting, here and not at the collector's whim."""
        for loop in self._loops:
            loop.crashed = True
        with _running_loop_restored():
            for loop in self._loops:
                asyncio._set_running_loop(loop)
                for task in list(loop.tasks):
                    with suppress(Exception):
                        task.get_coro().close()
        for loop in self._loops:
            loop.close()
        self._events.clear()
        self.ready.clear()


@contextmanager
def _running_loop_restored() -> Iterator[None]:
    before = asyncio._get_running_loop()
    try:
        yield
    finally:
        asyncio._set_running_loop(before)


class ProcessLoop(asyncio.BaseEventLoop):
    """This is the event loop of one simulated process, which can be frozen or crashed."""

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__()
        self.set_debug(False)
        self.crashed = False
        self.steps = 0
        # Called after each step, to crash a process at an exact point.
        self.after_step: Callable[[], None] | None = None
        # Held so that a crashed process's coroutines are not finalized in the middle of a run.
        self.tasks: dict[asyncio.Task[Any], None] = {}
        self._scheduler = scheduler
        self._frozen: list[asyncio.Handle] | None = None

    def step(self, handle: asyncio.Handle) -> None:
        if self._frozen is not None:
            self._frozen.append(handle)
            return
        handle._run()
        self.steps += 1
        if self.after_step:
            self.after_step()

    def freeze(self) -> None:
        self._frozen = self._frozen or []

    def thaw(self) -> None:
        due, self._frozen = self._frozen or [], None
        self._scheduler.ready.extend((self, handle) for handle in due)

    def time(self) -> float:
        return self._scheduler.now

    def call_soon(
        self,
        callback: Callable[[*Arguments], object],
        *args: *Arguments,
        context: Context | None = None,
    ) -> asyncio.Handle:
        handle = asyncio.Handle(callback, args, self, context)
        self._scheduler.ready.append((self, handle))
        return handle

    def call_at(
        self,
        when: float,
        callback: Callable[[*Arguments], object],
        *args: *Arguments,
        context: Context | None = None,
    ) -> asyncio.TimerHandle:
        handle = asyncio.TimerHandle(when, callback, args, self, context)
        self._scheduler.add(when, self, handle)
        return handle

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        task = asyncio.Task(coro, loop=self, **options)
        self.tasks[task] = None
        task.add_done_callback(self.tasks.pop)
        return task

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        # Reports without a handle come from the garbage collector, at no reproducible moment.
        if "handle" in context and not self.crashed:
            self._scheduler.fail(context["exception"])
