"""Sends HTTP requests on the running event loop.

A general-purpose HTTP client would cost several times the CPU.
"""

import asyncio
from collections import defaultdict
from contextlib import AbstractAsyncContextManager

from quorlite._transport.access import Access
from quorlite._transport.event_loop_connection import Connection
from quorlite._transport.urls import address_of
from quorlite._wire.exchange import NotSent, Request
from quorlite._wire.http import request_bytes

# Gathering ten thousand puts must not run the process out of file descriptors.
CONCURRENT_CALLS = 128


class AsyncioTransport:
    """Implements `Transport` with a pool of connections on one event loop."""

    def __init__(self, access: Access) -> None:
        self._access = access
        self._loop = asyncio.get_running_loop()
        self._call_slots = asyncio.Semaphore(CONCURRENT_CALLS)
        # These have no limit, or a commit could queue behind the requests that wait for its locks.
        self._open: set[Connection] = set()
        self._idle: defaultdict[str, dict[Connection, None]] = defaultdict(dict)
        self._is_closed = False

    def exchange(self, node: str, request: Request, stall_seconds: float) -> Connection:
        if asyncio.get_running_loop() is not self._loop:
            raise RuntimeError("This client belongs to the event loop on which it connected.")
        if self._is_closed:
            raise NotSent("was not asked, because this client is closed")
        idle = self._idle[node]
        while idle:
            # Take the one used last, so that those left from a burst expire.
            connection, _ = idle.popitem()
            if not connection.close_if_expired():
                break
        else:
            connection = Connection(address_of(node), self._access.tls, idle, self._open.discard)
            self._open.add(connection)
        connection.send(request_bytes(request, connection.address, self._access.token))
        return connection

    def call_slot(self) -> AbstractAsyncContextManager[object]:
        return self._call_slots

    def new_lock(self) -> AbstractAsyncContextManager[object]:
        return asyncio.Lock()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def close(self) -> None:
        self._is_closed = True
        for connection in list(self._open):
            connection.close()
        # The loop closes their sockets in its next iteration.
        await asyncio.sleep(0)
