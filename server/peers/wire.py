"""Reads from a peer's connection during the handshake, and then hands the connection over."""

import asyncio
import ssl
from collections.abc import Callable
from typing import cast

from quorlite.protocol.limits import KIB
from quorlite.protocol.runtime import ProtocolFactory

# A handshake is far shorter. The rest is for the first messages, which may come on its heels.
UNREAD_BYTES = 16 * KIB


class HandshakeWire(asyncio.Protocol):
    """Lets the handshake read and write a connection as a stream of bytes."""

    def __init__(self, on_open: Callable[["HandshakeWire"], None] = lambda _: None) -> None:
        self._on_open = on_open
        self._tcp: asyncio.Transport | None = None
        # The same, or TLS over it.
        self._transport: asyncio.Transport | None = None
        self._unread = bytearray()
        self._changed = asyncio.Event()

    async def read(self, count: int) -> bytes:
        while len(self._unread) < count:
            self._open_transport()
            self._changed.clear()
            await self._changed.wait()
        data = bytes(self._unread[:count])
        del self._unread[:count]
        return data

    def write(self, data: bytes) -> None:
        if self._transport and not self._transport.is_closing():
            self._transport.write(data)

    async def start_tls(self, context: ssl.SSLContext, host: str | None) -> None:
        """Secure the connection. Without a `host` to expect, this end is the server."""
        # Bytes that came in the clear must not pass for bytes that came through TLS.
        if self._unread:
            raise ConnectionAbortedError
        self._transport = await asyncio.get_running_loop().start_tls(
            self._open_transport(), self, context, server_side=host is None, server_hostname=host
        )

    def hand_over(self, factory: ProtocolFactory) -> None:
        transport, protocol = self._open_transport(), factory()
        self._tcp = self._transport = None
        transport.set_protocol(protocol)
        protocol.connection_made(transport)
        if self._unread:
            protocol.data_received(bytes(self._unread))

    def close(self) -> None:
        """Drop the connection unless it was handed over. A clean close of TLS would wait."""
        if self._tcp:
            self._tcp.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._tcp = self._transport = cast(asyncio.Transport, transport)
        self._on_open(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = None
        self._changed.set()

    def data_received(self, data: bytes) -> None:
        if len(self._unread) + len(data) > UNREAD_BYTES:
            self._transport = None
            self.close()
        else:
            self._unread += data
        self._changed.set()

    @property
    def remote_host(self) -> str:
        name = self._tcp and self._tcp.get_extra_info("peername")
        return str(name[0]) if name else "an unknown address"

    def _open_transport(self) -> asyncio.Transport:
        if self._transport is None or self._transport.is_closing():
            raise ConnectionResetError
        return self._transport
