"""HTTP on blocking sockets. These coroutines never suspend, so `run_inline` can run them."""

import os
import select
import threading
import time
from collections import defaultdict, deque
from collections.abc import Coroutine, Iterator
from contextlib import AbstractAsyncContextManager, ExitStack, contextmanager, nullcontext, suppress
from http.client import HTTPConnection, HTTPException
from io import BytesIO
from typing import Any, TypeVar, cast

from quorlite._transport import CONNECT_SECONDS, Answer, NoAnswer, NotSent, Request, WaitForAnswer

Result = TypeVar("Result")

SEND_BLOCK_BYTES = 256 * 1024


def run_inline(coroutine: Coroutine[Any, Any, Result]) -> Result:
    try:
        coroutine.send(None)
    except StopIteration as finished:
        return cast(Result, finished.value)
    raise AssertionError("A coroutine of the blocking client suspended.")


class BlockingTransport:
    """Keeps idle connections in deques and takes no lock, so a fork cannot inherit a held one."""

    def __init__(self) -> None:
        # Keyed by process too: a child that used its parent's sockets would take its answers.
        self._idle: defaultdict[tuple[int, str], deque[HTTPConnection]] = defaultdict(deque)

    @contextmanager
    def exchange(
        self, node: str, request: Request, stall_seconds: float
    ) -> Iterator[WaitForAnswer]:
        idle = self._idle[os.getpid(), node]
        connection = _take_live(idle) or _connect(node, min(CONNECT_SECONDS, stall_seconds))

        async def wait(seconds: float) -> Answer | None:
            if not _readable(connection, seconds):
                return None
            with _losing_the_answer(), connection.getresponse() as response:
                answer = Answer(response.status, response.read())
            if not response.will_close:
                unfinished.pop_all()
                idle.append(connection)
            return answer

        with ExitStack() as unfinished:
            unfinished.callback(connection.close)
            with _losing_the_answer():
                connection.sock.settimeout(stall_seconds)
                _send(connection, request)
            yield wait

    def turn(self) -> AbstractAsyncContextManager[object]:
        return nullcontext()  # The caller's threads are the bound.

    def new_lock(self) -> AbstractAsyncContextManager[object]:
        return _ThreadLock()

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def close(self) -> None:
        for idle in list(self._idle.values()):
            with suppress(IndexError):
                while True:
                    idle.pop().close()


class _ThreadLock:
    def __init__(self) -> None:
        self._lock = threading.Lock()

    async def __aenter__(self) -> None:
        self._lock.acquire()

    async def __aexit__(self, *_: object) -> None:
        self._lock.release()


def _take_live(idle: deque[HTTPConnection]) -> HTTPConnection | None:
    """Skip connections that the node has closed: a write sent on one would be left in doubt."""
    with suppress(IndexError):
        while _readable(connection := idle.pop(), 0):
            connection.close()
        return connection
    return None


def _connect(node: str, seconds: float) -> HTTPConnection:
    address = node.removeprefix("http://")
    connection = HTTPConnection(address, timeout=seconds, blocksize=SEND_BLOCK_BYTES)
    try:
        connection.connect()
    except OSError as error:
        raise NotSent(f"cannot be reached ({error.strerror or error})") from error
    return connection


def _send(connection: HTTPConnection, request: Request) -> None:
    headers = request.headers
    body = None
    if request.body is not None:
        # A stream goes out in blocks, so the timeout bounds a stall and not the whole upload.
        headers["Content-Length"] = str(len(request.body))
        body = BytesIO(request.body)
    connection.request(request.method, request.target, body, headers)


def _readable(connection: HTTPConnection, seconds: float) -> bool:
    poller = select.poll()
    poller.register(connection.sock, select.POLLIN)
    return bool(poller.poll(seconds * 1000))


@contextmanager
def _losing_the_answer() -> Iterator[None]:
    try:
        yield
    except TimeoutError as error:
        raise NoAnswer("does not answer") from error
    except OSError as error:
        raise NoAnswer("closed the connection") from error
    except HTTPException as error:
        raise NoAnswer("sent something that is not a Quorlite answer") from error
