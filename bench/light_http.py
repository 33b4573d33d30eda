"""Sends the benchmarks' HTTP requests over the client's bare transport, with no router.

Quorlite and etcd are driven by the same code, so neither has the slower client. It has to be light,
because the load shares its cores with the servers.
"""

import asyncio
import math
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from typing import Any

import msgspec
import uvloop
from measures import WrongAnswer

from quorlite._transport.access import PLAIN_HTTP
from quorlite._transport.event_loop import AsyncioTransport
from quorlite._wire.exchange import Request, ask_once


def post(path: str, body: object) -> Request:
    return Request("POST", path, msgspec.json.encode(body))


class Refused(WrongAnswer):
    """The server answered with a status other than 200."""

    def __init__(self, status: int, body: bytes) -> None:
        super().__init__(f"HTTP {status}: {body.decode(errors='replace')}")
        # After a 504 the outcome is unknown, and a second try could apply twice.
        self.is_retryable = status != 504 and b'"retryable":true' in body


class Connection:
    """Sends requests to one port, one at a time, on a connection that the first of them opens."""

    def __init__(self, port: int) -> None:
        self._url = f"http://127.0.0.1:{port}"
        self._transport = AsyncioTransport(PLAIN_HTTP)

    async def send(self, request: Request) -> Any:
        status, answer, _ = await ask_once(self._transport, self._url, request, math.inf)
        if status != 200:
            raise Refused(status, answer)
        return msgspec.json.decode(answer)

    async def send_until_accepted(self, request: Request) -> Any:
        while True:
            try:
                return await self.send(request)
            except Refused as refusal:
                if not refusal.is_retryable:
                    raise

    async def aclose(self) -> None:
        await self._transport.close()


@asynccontextmanager
async def connections(ports: Sequence[int], count: int) -> AsyncIterator[list[Connection]]:
    """Make `count` connections, spread evenly over the ports."""
    async with AsyncExitStack() as stack:
        made = (Connection(ports[number % len(ports)]) for number in range(count))
        yield [await stack.enter_async_context(aclosing(each)) for each in made]


def send_all(port: int, requests: Sequence[Request], at_once: int = 4) -> list[Any]:
    """Return the answers, in the order of the requests."""
    answers: list[Any] = [None] * len(requests)
    queue = enumerate(requests)

    async def drain(connection: Connection) -> None:
        for place, request in queue:
            answers[place] = await connection.send(request)

    async def main() -> None:
        async with connections([port], min(at_once, len(requests))) as opened:
            await asyncio.gather(*map(drain, opened))

    uvloop.run(main())
    return answers


def send(port: int, request: Request) -> Any:
    return send_all(port, [request])[0]
