"""Provides the real network. A name is looked up again at every dial, since its host may have
moved.
"""

import asyncio
import errno
import os
import random
import socket
from collections.abc import Callable
from contextlib import suppress

from quorlite.protocol.addresses import split_address
from quorlite.protocol.errors import StartupError
from quorlite.protocol.runtime import ProtocolFactory


class TcpNetwork:
    """Listens for and opens TCP connections on the event loop."""

    def __init__(self) -> None:
        self._lookups: dict[str, asyncio.Future[list[str]]] = {}

    async def listen(self, address: str, factory: ProtocolFactory) -> Callable[[], None]:
        host, port = split_address(address)
        # The loop would take `::` to mean IPv6 alone.
        hosts = ["::", "0.0.0.0"] if host == "::" else [host]
        loop = asyncio.get_running_loop()
        try:
            server = await loop.create_server(factory, hosts, port, backlog=4096)
        except OSError as failure:
            raise StartupError(f"Cannot listen on {address}: {_reason(failure)}.") from None
        return server.close

    async def connect(self, address: str, factory: ProtocolFactory) -> None:
        host, port = split_address(address)
        found = await self._resolve(host)
        # In a fixed order, one that never answers would use up the time of every dial.
        *others, last = random.sample(found, len(found))
        loop = asyncio.get_running_loop()
        for other in others:
            with suppress(OSError):
                await loop.create_connection(factory, other, port)
                return
        await loop.create_connection(factory, last, port)

    async def _resolve(self, host: str) -> list[str]:
        """Look a host up, sharing a lookup under way. Slow ones cannot be cancelled, and would pile
        up.
        """

        def forget(lookup: asyncio.Future[list[str]]) -> None:
            if self._lookups.get(host) is lookup:
                del self._lookups[host]
            # By now every dial may have given up, and the loop would log an unread error.
            lookup.exception()

        # A lookup can be done before `forget` has run, and its answer must not be used again.
        if host not in self._lookups or self._lookups[host].done():
            self._lookups[host] = asyncio.get_running_loop().run_in_executor(None, _look_up, host)
            self._lookups[host].add_done_callback(forget)
        return await asyncio.shield(self._lookups[host])


def _look_up(host: str) -> list[str]:
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return [socket.getnameinfo(each[4], socket.NI_NUMERICHOST)[0] for each in found]


def _reason(failure: OSError) -> str:
    if isinstance(failure, socket.gaierror):
        return "the name does not resolve; set listen_http and listen_peer"
    reason = os.strerror(failure.errno) if failure.errno else str(failure)
    if failure.errno == errno.EADDRNOTAVAIL:
        return f"{reason}; if it is not this machine's own, set listen_http and listen_peer"
    return reason
