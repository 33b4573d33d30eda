"""Wraps the network so that a connection between nodes exists only once its handshake is done."""

import asyncio
import logging
import socket
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from functools import partial

from quorlite.protocol.addresses import split_address
from quorlite.protocol.errors import PeerRefused
from quorlite.protocol.runtime import Network, ProtocolFactory
from quorlite.server.peers.handshake import Handshake, Mismatch
from quorlite.server.peers.wire import HandshakeWire

log = logging.getLogger("quorlite")

HANDSHAKE_SECONDS = 3.0
# Past this the oldest goes, so that callers who say nothing cannot keep a peer out.
UNPROVEN_CONNECTIONS = 128
# Anyone can call, so only so many callers are complained of in a period, each of them once.
COMPLAINTS, COMPLAINT_SECONDS = 32, 600.0


class PeerNetwork:
    """Listens and dials as the network beneath it does, with a handshake on each connection."""

    def __init__(
        self, network: Network, handshake: Handshake, advertised: Mapping[str, str]
    ) -> None:
        """`advertised` maps each address at which a peer is dialled to that peer's own address."""
        self._network = network
        self._handshake = handshake
        self._advertised = advertised
        # What was last logged about each address that has not been reached since.
        self._refusals: dict[str, str] = {}
        self._complaints: set[str] = set()

    async def listen(self, address: str, factory: ProtocolFactory) -> Callable[[], None]:
        unproven: dict[HandshakeWire, asyncio.Task[None]] = {}

        def begin(wire: HandshakeWire) -> None:
            if len(unproven) >= UNPROVEN_CONNECTIONS:
                end(next(iter(unproven)))
            unproven[wire] = asyncio.create_task(self._accept(wire, wire.remote_host, factory))
            unproven[wire].add_done_callback(lambda _: end(wire))

        def end(wire: HandshakeWire) -> None:
            if (task := unproven.pop(wire, None)) and not task.done():
                task.cancel()
            wire.close()

        def stop() -> None:
            stop_listening()
            for wire in list(unproven):
                end(wire)

        stop_listening = await self._network.listen(address, partial(HandshakeWire, begin))
        return stop

    async def connect(self, address: str, factory: ProtocolFactory) -> None:
        """Dial a peer. Raise `PeerRefused` where the cause is one for the operator to mend."""
        host, _ = split_address(self._advertised.get(address, address))
        try:
            with closing(HandshakeWire()) as wire:
                await self._network.connect(address, lambda: wire)
                async with asyncio.timeout(HANDSHAKE_SECONDS):
                    await self._handshake.dial(wire, host)
                wire.hand_over(factory)
        except socket.gaierror:
            raise self._refusal(address, "its name does not resolve, or not yet") from None
        except Mismatch as mismatch:
            raise self._refusal(address, str(mismatch)) from None
        self._refusals.pop(address, None)

    async def _accept(self, wire: HandshakeWire, caller: str, factory: ProtocolFactory) -> None:
        try:
            with suppress(OSError):
                async with asyncio.timeout(HANDSHAKE_SECONDS):
                    await self._handshake.accept(wire)
                wire.hand_over(factory)
        except Mismatch as mismatch:
            self._complain(f"Refused a peer's connection from {caller}: {mismatch}.")

    def _refusal(self, address: str, reason: str) -> PeerRefused:
        problem = f"Cannot use the peer at {address}: {reason}."
        if self._refusals.get(address) != problem:
            self._refusals[address] = problem
            log.warning("%s", problem)
        return PeerRefused(problem)

    def _complain(self, complaint: str) -> None:
        if complaint not in self._complaints and len(self._complaints) < COMPLAINTS:
            self._complaints.add(complaint)
            loop = asyncio.get_running_loop()
            loop.call_later(COMPLAINT_SECONDS, self._complaints.discard, complaint)
            log.warning("%s", complaint)
