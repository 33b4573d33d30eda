"""Sends HTTP requests on blocking sockets.

These coroutines never suspend, so `run_inline` can run them.
"""

import os
import select
import socket
import threading
import time
from collections import defaultdict, deque
from collections.abc import Coroutine, Iterator
from contextlib import AbstractAsyncContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any, TypeVar, cast

from quorlite._transport.access import Access
from quorlite._transport.urls import address_of
from quorlite._wire.exchange import (
    CONNECT_SECONDS,
    Answer,
    NoAnswer,
    Request,
    WaitForAnswer,
    unreachable,
)
from quorlite._wire.http import AnswerReader, request_bytes
from quorlite.protocol.addresses import split_address

Result = TypeVar("Result")

SEND_BLOCK_BYTES = 256 * 1024
# An idle socket takes this much without waiting.
UNSTALLED_BYTES = 2048
RECEIVE_BLOCK_BYTES = 64 * 1024


def run_inline(coroutine: Coroutine[Any, Any, Result]) -> Result:
    """Run a coroutine that never suspends, with no event loop, and return its result."""
    try:
        coroutine.send(None)
    except StopIteration as finished:
        return cast(Result, finished.value)
    raise AssertionError("A coroutine of the blocking client suspended.")


class BlockingTransport:
    """Implements `Transport` with a pool of blocking sockets.

    It keeps idle connections in deques and takes no lock, so a fork cannot inherit a held one.
    """

    def __init__(self, access: Access) -> None:
        self._access = access
        # The key has the process id, since a child on its parent's sockets would take its answers.
        self._idle: defaultdict[tuple[int, str], deque[socket.socket]] = defaultdict(deque)

    @contextmanager
    def exchange(
        self, node: str, request: Request, stall_seconds: float
    ) -> Iterator[WaitForAnswer]:
        idle = self._idle[os.getpid(), node]
        address, reader = address_of(node), AnswerReader()
        connection = _take_live(idle) or self._connect(address, min(CONNECT_SECONDS, stall_seconds))
        is_receiving = False

        async def wait(seconds: float) -> Answer | None:
            nonlocal is_receiving
            if is_receiving and reader.is_streaming:
                # The last wait was interrupted, and nobody wants the rest of the rows.
                raise NoAnswer("was interrupted")
            is_receiving = True
            with _raising_no_answer():
                answer = _receive(connection, reader, seconds, stall_seconds)
            is_receiving = False
            if answer and reader.is_reusable:
                unfinished.pop_all()
                idle.append(connection)
            return answer

        with ExitStack() as unfinished:
            unfinished.callback(connection.close)
            unfinished.callback(reader.abandon)
            with _raising_no_answer():
                message = request_bytes(request, address, self._access.token)
                _send(connection, message, stall_seconds)
            yield wait

    def call_slot(self) -> AbstractAsyncContextManager[object]:
        return nullcontext()  # The number of threads already bounds the calls.

    def new_lock(self) -> AbstractAsyncContextManager[object]:
        return _ThreadLock()

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def close(self) -> None:
        for idle in list(self._idle.values()):
            with suppress(IndexError):
                while True:
                    idle.pop().close()

    def _connect(self, address: str, seconds: float) -> socket.socket:
        (host, port), tls = split_address(address), self._access.tls
        try:
            connection = socket.create_connection((host, port), seconds)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            return tls.wrap_socket(connection, server_hostname=host) if tls else connection
        except OSError as error:
            raise unreachable(error) from error


class _ThreadLock:
    """Lets `async with` take a thread lock, by blocking."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    async def __aenter__(self) -> None:
        self._lock.acquire()

    async def __aexit__(self, *_: object) -> None:
        self._lock.release()


def _take_live(idle: deque[socket.socket]) -> socket.socket | None:
    """Take an idle connection that the node has not closed, if there is one.

    A write that was sent on a closed one would be left in doubt.
    """
    with suppress(IndexError):
        while _readable(connection := idle.pop()):
            connection.close()
        return connection
    return None


def _send(connection: socket.socket, message: bytes, stall_seconds: float) -> None:
    # Setting a timeout is a system call, which lets other threads in.
    if len(message) > UNSTALLED_BYTES:
        connection.settimeout(stall_seconds)
    # It goes in blocks, so that the timeout bounds a stall and not the whole upload.
    for start in range(0, len(message), SEND_BLOCK_BYTES):
        connection.sendall(message[start : start + SEND_BLOCK_BYTES])


def _receive(
    connection: socket.socket, reader: AnswerReader, seconds: float, stall_seconds: float
) -> Answer | None:
    """Read one answer, or return None if it has not begun within `seconds`.

    None is also for a pause in a streamed answer, which goes on for as long as its node is alive.
    """
    # Polling would not do: TLS has records of its own, which are no sign of an answer.
    if connection.gettimeout() != seconds:
        connection.settimeout(seconds)
    try:
        data = connection.recv(RECEIVE_BLOCK_BYTES)
    except TimeoutError:
        return None
    while data:
        if answer := reader.feed(data):
            return answer
        connection.settimeout(stall_seconds)
        try:
            data = connection.recv(RECEIVE_BLOCK_BYTES)
        except TimeoutError:
            if reader.is_streaming:
                return None
            raise
    if answer := reader.end():
        return answer
    raise NoAnswer("closed the connection")


def _readable(connection: socket.socket) -> bool:
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    return bool(poller.poll(0))


@contextmanager
def _raising_no_answer() -> Iterator[None]:
    try:
        yield
    except TimeoutError as error:
        raise NoAnswer("does not answer") from error
    except OSError as error:
        raise NoAnswer("closed the connection") from error
