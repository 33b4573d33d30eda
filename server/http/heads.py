"""Finds the connections that have sent part of a request's head, and no more.

aiohttp shows a request only when it begins to serve it, a turn of the loop after its head is
whole. So bytes are taken for an unfinished head if no request has come of them by the next sweep.
"""

import asyncio
from typing import Protocol

# No more than the network delivers in this time can be held without being counted.
SWEEP_SECONDS = 0.01


class Sender(Protocol):
    """Describes a connection that can be told how much of a request's head it has sent."""

    def extend_head(self, size: int) -> None: ...


class HeadSweeper:
    """Looks again at connections that have sent bytes, to find those that made no request."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._fresh: dict[Sender, int] = {}
        # These have their turn before the sweep. What comes meanwhile waits for the next one.
        self._due: dict[Sender, int] = {}
        self._scheduled = False

    def note(self, sender: Sender, size: int) -> None:
        self._fresh[sender] = self._fresh.get(sender, 0) + size
        if not self._scheduled:
            self._schedule()

    def forget(self, sender: Sender) -> None:
        self._fresh.pop(sender, None)
        self._due.pop(sender, None)

    def _schedule(self) -> None:
        self._scheduled = True
        self._loop.call_later(SWEEP_SECONDS, self._close_the_list)

    def _close_the_list(self) -> None:
        self._due, self._fresh = self._fresh, {}
        self._loop.call_soon(self._sweep)

    def _sweep(self) -> None:
        due, self._due, self._scheduled = self._due, {}, False
        if self._fresh:
            self._schedule()
        for sender, size in due.items():
            sender.extend_head(size)
