"""Spreads a burst of requests over turns of the event loop.

Even a refusal costs a tenth of a millisecond. Ten thousand in one turn would hold up the
heartbeats, and every step of the commits under way, so that the node did nothing but refuse.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Callable
from typing import Protocol

from quorlite.protocol.limits import MIB

# This many of each kind begin in a turn: those that have a place, and those that do not.
REQUESTS_PER_TURN = 128
WAITING_BYTES = 64 * MIB


class Client(Protocol):
    """Describes a connection whose bytes can be parsed later."""

    def parse(self, data: bytes, has_place: bool) -> None: ...


class Pacer:
    """Starts a few requests in each turn of the event loop, so that heartbeats keep flowing."""

    def __init__(self, free_places: Callable[[], int]) -> None:
        self._loop = asyncio.get_running_loop()
        self._free_places = free_places
        self._placed: OrderedDict[Client, bytes] = OrderedDict()
        self._unplaced: OrderedDict[Client, bytes] = OrderedDict()
        self._waiting_bytes = 0
        self._begun = 0

    def offer(self, client: Client, data: bytes) -> None:
        """Have the first bytes of a request parsed, now or in a later turn."""
        if self._begun < REQUESTS_PER_TURN or self._waiting_bytes > WAITING_BYTES:
            self._begin(client, data, True)
            return
        line = self._placed if len(self._placed) < self._free_places() else self._unplaced
        line[client] = data
        self._waiting_bytes += len(data)

    def hurry(self, client: Client) -> None:
        """Let a client go ahead, if it is waiting."""
        line = self._placed if client in self._placed else self._unplaced
        if (data := line.pop(client, None)) is None:
            return
        self._waiting_bytes -= len(data)
        self._begin(client, data, line is self._placed)

    def _begin(self, client: Client, data: bytes, has_place: bool) -> None:
        if not self._begun:
            self._loop.call_soon(self._next_turn)
        self._begun += 1
        client.parse(data, has_place)

    def _next_turn(self) -> None:
        self._begun = 0
        for line in (self._placed, self._unplaced):
            for _ in range(min(len(line), REQUESTS_PER_TURN)):
                self.hurry(next(iter(line)))
