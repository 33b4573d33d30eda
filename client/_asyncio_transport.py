"""HTTP on aiohttp. Imported only by `connect_async`, because aiohttp is slow to import."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from io import BytesIO

import aiohttp
from yarl import URL

from quorlite._transport import CONNECT_SECONDS, Answer, NoAnswer, NotSent, Request, WaitForAnswer

# Gathering ten thousand puts must not run the process out of file descriptors.
CONCURRENT_CALLS = 128


class AsyncioTransport:
    def __init__(self) -> None:
        self._turns = asyncio.Semaphore(CONCURRENT_CALLS)
        self._session = aiohttp.ClientSession(
            # With a limit here, a commit could queue behind the requests that wait for its locks.
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            middlewares=[_send_once],
        )

    @contextmanager
    def exchange(
        self, node: str, request: Request, stall_seconds: float
    ) -> Iterator[WaitForAnswer]:
        fetching = asyncio.create_task(self._fetch(node, request))

        async def wait(seconds: float) -> Answer | None:
            await asyncio.wait([fetching], timeout=seconds)
            return fetching.result() if fetching.done() else None

        try:
            yield wait
        finally:
            # This also keeps asyncio from logging a failure that came after the last wait.
            fetching.cancel()

    async def _fetch(self, node: str, request: Request) -> Answer:
        with _translating_errors():
            async with self._session.request(
                request.method,
                URL(node + request.target, encoded=True),  # Or the key `..` would be resolved.
                data=BytesIO(request.body) if request.body else None,
                headers=request.headers,
                allow_redirects=False,
            ) as response:
                return Answer(response.status, await response.read())

    def turn(self) -> AbstractAsyncContextManager[object]:
        return self._turns

    def new_lock(self) -> AbstractAsyncContextManager[object]:
        return asyncio.Lock()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def close(self) -> None:
        await self._session.close()


async def _send_once(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """Hide a dropped connection from aiohttp, which would send a PUT or a DELETE again.

    If the node had died after committing, that second try would be refused, and the write would
    look as though it had never been sent.
    """
    with _translating_errors():
        return await send(request)


@contextmanager
def _translating_errors() -> Iterator[None]:
    try:
        yield
    except aiohttp.ClientConnectorError as error:
        # asyncio replaces the system's wording with "Connect call failed".
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise NotSent(f"cannot be reached ({reason or 'no address accepts'})") from error
    except aiohttp.ConnectionTimeoutError as error:
        raise NotSent("cannot be reached (timed out)") from error
    except (aiohttp.ClientConnectionError, OSError) as error:
        raise NoAnswer("closed the connection") from error
    except aiohttp.ClientError as error:
        raise NoAnswer("sent something that is not a Quorlite answer") from error
