"""Secures a client's connection with TLS.

A server's own `ssl` option would hide a connection until its handshake was over, and so from the
limit on connections. It would also hang up on plain HTTP without saying why.
"""

import asyncio
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress

from quorlite.protocol.limits import KIB
from quorlite.protocol.runtime import ProtocolFactory
from quorlite.protocol.supervisor import fulfil

# Each costs a signature. A burst of them in one turn of the loop would hold up the heartbeats.
HANDSHAKES_PER_TURN = 16
_TLS_HANDSHAKE_RECORD = b"\x16"


class Https:
    """Runs the TLS handshake of each new connection, within a time limit."""

    def __init__(self, context: ssl.SSLContext, seconds: float, answer_to_http: bytes) -> None:
        self._context = context
        self._seconds = seconds
        self._answer_to_http = answer_to_http
        self._turn = asyncio.Semaphore(HANDSHAKES_PER_TURN)

    async def secure(self, client: socket.socket, factory: ProtocolFactory) -> None:
        """Call the factory if the handshake succeeds, and otherwise close the socket."""
        with client, suppress(OSError):
            async with asyncio.timeout(self._seconds):
                await _readable(client)
                if client.recv(1, socket.MSG_PEEK) != _TLS_HANDSHAKE_RECORD:
                    # Closing with the request unread would reset the connection.
                    client.recv(64 * KIB)
                    client.send(self._answer_to_http)
                    return
                async with self._turn:
                    await asyncio.sleep(0)
                await asyncio.get_running_loop().connect_accepted_socket(
                    lambda: _Secured(factory),
                    socket.socket(fileno=client.detach()),
                    ssl=self._context,
                )


class UnsecuredConnection(asyncio.Protocol):
    """Stands for a connection whose TLS handshake has not finished."""

    def __init__(
        self,
        https: Https,
        factory: ProtocolFactory,
        on_end: Callable[["UnsecuredConnection"], None],
    ) -> None:
        self._https = https
        self._factory = factory
        self._on_end = on_end
        self._handshake: asyncio.Task[None] | None = None

    def drop(self) -> None:
        if self._handshake:
            self._handshake.cancel()
        self._on_end(self)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        # The socket is taken from this transport, which would read the start of the handshake.
        try:
            client = transport.get_extra_info("socket").dup()
        except OSError:
            self._on_end(self)
            return
        finally:
            transport.close()
        self._handshake = asyncio.create_task(self._https.secure(client, self._factory))
        self._handshake.add_done_callback(lambda _: self._on_end(self))


class _Secured(asyncio.Protocol):
    """Makes the real protocol only after the handshake, since none is told of a failed one."""

    def __init__(self, factory: ProtocolFactory) -> None:
        self._factory = factory

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        transport.set_protocol(protocol := self._factory())
        protocol.connection_made(transport)


async def _readable(client: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    ready: asyncio.Future[None] = loop.create_future()
    loop.add_reader(client, fulfil, ready, None)
    try:
        await ready
    finally:
        loop.remove_reader(client)
