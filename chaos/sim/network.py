"""Simulates TCP between processes: data stays in order, and is delayed but never dropped."""

import asyncio
import struct
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random
from typing import Any

from xxhash import xxh3_64

from quorlite.chaos.sim.scheduler import ProcessLoop, Scheduler
from quorlite.protocol.channel import HEADER, HEADER_BYTES, decode_message
from quorlite.protocol.messages import Message
from quorlite.protocol.runtime import ProtocolFactory

LATENCY_SECONDS = (0.0001, 0.001)
# Stands for the end of the connection among the data in flight.
_CLOSE = b""

_moment = struct.Struct("<d").pack


@dataclass(eq=False)
class HeldTraffic:
    """A hold stops a connection's traffic at the first message that matches, until released."""

    matches: Callable[[str, str, Message], bool]
    caught: list[Message] = field(default_factory=list)


class SimulatedNetwork:
    """The network carries every simulated connection, and can cut, delay or hold it."""

    def __init__(self, scheduler: Scheduler, random: Random) -> None:
        self.scheduler = scheduler
        self.random = random
        self.latency_seconds = LATENCY_SECONDS
        self.extra_delay: Callable[[tuple[str, str]], float] = lambda route: 0
        self.trace = xxh3_64()
        self.bytes_sent = 0
        self.holds: list[HeldTraffic] = []
        # (source, target) pairs between which nothing passes, in that direction.
        self.cut: set[tuple[str, str]] = set()
        self.listeners: dict[str, tuple[Interface, ProtocolFactory]] = {}
        self.sockets: dict[_Socket, None] = {}

    def hold(self, matches: Callable[[str, str, Message], bool]) -> HeldTraffic:
        self.holds.append(HeldTraffic(matches))
        return self.holds[-1]

    def release(self, hold: HeldTraffic) -> None:
        self.holds.remove(hold)
        self.resume()

    def resume(self) -> None:
        for socket in list(self.sockets):
            socket.pump()

    def reset(self, node: str) -> None:
        """End a node's connections, as its kernel does when the process dies."""
        for socket in list(self.sockets):
            if socket.interface.node == node:
                socket.abort()


class Interface:
    """An interface is the network as one process sees it."""

    def __init__(self, network: SimulatedNetwork, node: str, loop: ProcessLoop) -> None:
        self.network = network
        self.node = node
        self.loop = loop

    async def listen(self, address: str, factory: ProtocolFactory) -> Callable[[], None]:
        self.network.listeners[address] = (self, factory)

        def stop() -> None:
            del self.network.listeners[address]

        return stop

    async def connect(self, address: str, factory: ProtocolFactory) -> None:
        network = self.network
        await asyncio.sleep(2 * network.random.uniform(*network.latency_seconds))
        remote, accept = network.listeners.get(address, (None, factory))
        if remote and {(self.node, remote.node), (remote.node, self.node)} & network.cut:
            await self.loop.create_future()
        if remote is None or remote.loop.crashed:
            raise ConnectionRefusedError(address)
        near, far = _Socket(self), _Socket(remote)
        near.peer, far.peer = far, near
        remote.loop.call_soon(far.open, accept)
        near.open(factory)


class _Socket(asyncio.Transport):
    peer: "_Socket"

    def __init__(self, interface: Interface) -> None:
        super().__init__()
        self.interface = interface
        self._network = interface.network
        self._protocol: Any = None
        self._closed = False
        self._in_flight: deque[tuple[float, bytes]] = deque()
        self._network.sockets[self] = None

    def open(self, factory: ProtocolFactory) -> None:
        self._protocol = factory()
        self._protocol.connection_made(self)

    def write(self, data: bytes | bytearray | memoryview) -> None:
        if not self._closed:
            self._send(bytes(data))

    def abort(self) -> None:
        if not self._closed:
            self._closed = True
            self._send(_CLOSE)
            self.interface.loop.call_soon(lambda: self._protocol.connection_lost(None))

    def is_closing(self) -> bool:
        return self._closed

    def get_write_buffer_size(self) -> int:
        return sum(len(data) for _, data in self._in_flight)

    def pump(self) -> None:
        """Deliver the data that is due, unless its route is cut or a hold stops it."""
        network, now = self._network, self._network.scheduler.now
        route = (self.interface.node, self.peer.interface.node)
        while self._in_flight and self._in_flight[0][0] <= now and route not in network.cut:
            _, data = self._in_flight.popleft()
            passing = self._passing(data, route) if network.holds else len(data)
            if passing or data == _CLOSE:
                network.trace.update(_moment(now) + "".join(route).encode() + data[:passing])
                self.peer.interface.loop.call_soon(self.peer.receive, data[:passing])
            if data == _CLOSE:
                del network.sockets[self]
            elif passing < len(data):
                self._in_flight.appendleft((now, data[passing:]))
                return

    def receive(self, data: bytes) -> None:
        if data == _CLOSE:
            self.abort()
        elif not self._closed:
            self._protocol.data_received(data)

    def _send(self, data: bytes) -> None:
        network = self._network
        arrival = network.scheduler.now + network.random.uniform(*network.latency_seconds)
        arrival += network.extra_delay((self.interface.node, self.peer.interface.node))
        self._in_flight.append((arrival, data))
        network.bytes_sent += len(data)
        network.scheduler.outside.call_at(arrival, self.pump)

    def _passing(self, data: bytes, route: tuple[str, str]) -> int:
        """Return how many bytes of the data come before the first message that is held."""
        start = 0
        while start < len(data):
            body = start + HEADER_BYTES
            end = body + HEADER.unpack_from(data, start)[0]
            _, message = decode_message(data[body:end])
            for hold in self._network.holds:
                if hold.matches(*route, message):
                    if message not in hold.caught:
                        hold.caught.append(message)
                    return start
            start = end
        return start
