"""Lets the blocking client wait on the event loop, through SQLAlchemy's greenlets.

The client's coroutines still never suspend. Where one would block, its whole greenlet is set aside
until the loop has the answer, and a cancellation arrives there as Ctrl-C would.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext

from sqlalchemy.util import await_only, greenlet_spawn

from quorlite._transport.access import Access
from quorlite._transport.event_loop import AsyncioTransport
from quorlite._wire.exchange import Answer, Request, WaitForAnswer

# The loop itself keeps only weak references to its tasks.
_tasks: set[asyncio.Task[None]] = set()


class GreenletTransport:
    """Implements `Transport` for one connection, which runs one call at a time."""

    def __init__(self, access: Access) -> None:
        self._access = access
        self.loop = asyncio.get_running_loop()
        self._sockets = AsyncioTransport(access)

    @contextmanager
    def exchange(
        self, node: str, request: Request, stall_seconds: float
    ) -> Iterator[WaitForAnswer]:
        # An engine may outlive its loop, as when a program calls `asyncio.run` twice.
        if (loop := asyncio.get_running_loop()) is not self.loop:
            self.loop, self._sockets = loop, AsyncioTransport(self._access)
        with self._sockets.exchange(node, request, stall_seconds) as wait_on_loop:

            async def wait(seconds: float) -> Answer | None:
                return await_only(wait_on_loop(seconds))

            yield wait

    def call_slot(self) -> AbstractAsyncContextManager[object]:
        return nullcontext()

    def new_lock(self) -> AbstractAsyncContextManager[object]:
        return nullcontext()

    async def sleep(self, seconds: float) -> None:
        await_only(asyncio.sleep(seconds))

    async def close(self) -> None:
        await_only(self._sockets.close())


def spawn(work: Callable[[], None]) -> asyncio.Task[None]:
    """Run blocking code in a task of its own."""
    task = asyncio.create_task(greenlet_spawn(work))
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    return task


def finish(
    work: Callable[[], None], describe: Callable[[BaseException | None], str] | None = None
) -> None:
    """Run blocking code to its end, and only then let a cancellation of the caller through.

    `describe` is given the code's error or None, and words a note for that cancellation.
    """
    task, cancellation = spawn(work), None
    while not task.done():
        try:
            await_only(asyncio.wait([task]))
        except asyncio.CancelledError as error:
            cancellation = error
    failure: BaseException | None = None
    try:
        task.result()
    except (Exception, asyncio.CancelledError) as error:
        failure = error
    if isinstance(raised := cancellation or failure, asyncio.CancelledError) and describe:
        raised.add_note(describe(failure))
    if raised:
        raise raised
