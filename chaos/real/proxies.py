"""Carries the traffic between real nodes through TCP proxies on loopback, which can impair it."""

import asyncio
from collections import deque
from collections.abc import Sequence
from functools import partial
from random import Random
from typing import cast

from quorlite.chaos.faults.nemesis import Impairment, Route, extra_delay
from quorlite.server.config.file import split_address

HOST = "127.0.0.1"


class Proxies:
    """This holds one proxy for each node's connections to each of its peers."""

    def __init__(self, random: Random) -> None:
        self.impairments: Sequence[Impairment] = ()
        self.cut: set[Route] = set()
        self.ends: set[_End] = set()
        self.random = random
        self._servers: list[asyncio.Server] = []
        self._connecting: set[asyncio.Task[None]] = set()

    async def open(self, route: Route, address: str) -> str:
        """Give an address at which the route's first node reaches its second."""
        accept = partial(self._accept, route, address)
        self._servers.append(await asyncio.get_running_loop().create_server(accept, HOST, 0))
        return f"{HOST}:{self._servers[-1].sockets[0].getsockname()[1]}"

    def impair(self, impairments: Sequence[Impairment]) -> None:
        self.impairments = list(impairments)
        self.cut = {route for each in impairments if each.cut for route in each.routes}
        for end in list(self.ends):
            end.pump()

    def reset(self, name: str) -> None:
        for end in list(self.ends):
            if name in end.route:
                end.abort()

    def close(self) -> None:
        for server in self._servers:
            server.close()
        for end in list(self.ends):
            end.abort()

    def _accept(self, route: Route, address: str) -> "_End":
        near, far = _End(self, route), _End(self, (route[1], route[0]))
        near.other, far.other = far, near
        task = asyncio.create_task(self._connect(far, address))
        self._connecting.add(task)
        task.add_done_callback(self._connecting.discard)
        return near

    @staticmethod
    async def _connect(far: "_End", address: str) -> None:
        try:
            await asyncio.get_running_loop().create_connection(lambda: far, *split_address(address))
        except OSError:
            far.connection_lost(None)


class _End(asyncio.Protocol):
    """An end is the proxy's connection with one node, whose data travels along `route`."""

    other: "_End"

    def __init__(self, proxies: Proxies, route: Route) -> None:
        self.route = route
        self._proxies = proxies
        self._loop = asyncio.get_running_loop()
        self._transport: asyncio.Transport | None = None
        self._lost = False
        # Each chunk of data has the time when it is due. An empty one is the end of the connection.
        self._in_flight: deque[tuple[float, bytes]] = deque()
        self._timer: asyncio.TimerHandle | None = None
        proxies.ends.add(self)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.other.pump()

    def connection_lost(self, exc: Exception | None) -> None:
        self._lost = True
        self.data_received(b"")
        self.other.pump()

    def data_received(self, data: bytes) -> None:
        delay = extra_delay(self._proxies.impairments, self.route, self._proxies.random)
        self._in_flight.append((self._loop.time() + delay if delay else 0, data))
        self.pump()

    def abort(self) -> None:
        """Drop the connection and the data in flight, even if that leaves half a message."""
        self._in_flight = deque(chunk for chunk in self._in_flight if not chunk[1])
        if self._transport:
            self._transport.abort()

    def pump(self) -> None:
        target = self.other._transport
        if self.route in self._proxies.cut or not (target or self.other._lost):
            return
        while self._in_flight and self._in_flight[0][0] <= self._loop.time():
            _, data = self._in_flight.popleft()
            if not data:
                self._proxies.ends.discard(self)
            if target and not target.is_closing():
                target.write(data) if data else target.close()
        if self._timer:
            self._timer.cancel()
        self._timer = (
            self._loop.call_at(self._in_flight[0][0], self.pump) if self._in_flight else None
        )
