"""The least HTTP client that will do. The load shares its cores with the servers."""

import asyncio
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from typing import Any, NamedTuple

import msgspec
import uvloop
from measures import WrongAnswer

_CONTENT_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)


class Request(NamedTuple):
    method: str
    path: str
    body: bytes = b""


def post(path: str, body: object) -> Request:
    return Request("POST", path, msgspec.json.encode(body))


class Refused(WrongAnswer):
    def __init__(self, status: int, body: bytes) -> None:
        super().__init__(f"HTTP {status}: {body.decode(errors='replace')}")
        # After a 504 the outcome is unknown, and a second try could apply twice.
        self.is_retryable = status != 504 and b'"retryable":true' in body


class Connection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def open(cls, port: int) -> "Connection":
        return cls(*await asyncio.open_connection("127.0.0.1", port))

    async def send(self, request: Request) -> Any:
        method, path, body = request
        head = f"{method} {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(body)}\r\n\r\n"
        self._writer.write(head.encode() + body)
        headers = await self._reader.readuntil(b"\r\n\r\n")
        if length := _CONTENT_LENGTH.search(headers):
            answer = await self._reader.readexactly(int(length[1]))
        else:
            answer = await self._read_chunks()
        if (status := int(headers[9:12])) != 200:
            raise Refused(status, answer)
        return msgspec.json.decode(answer)

    async def send_until_accepted(self, request: Request) -> Any:
        while True:
            try:
                return await self.send(request)
            except Refused as refusal:
                if not refusal.is_retryable:
                    raise

    async def _read_chunks(self) -> bytes:
        chunks = []
        while size := int(await self._reader.readuntil(b"\r\n"), 16):
            chunks.append((await self._reader.readexactly(size + 2))[:-2])
        while await self._reader.readuntil(b"\r\n") != b"\r\n":
            pass
        return b"".join(chunks)

    async def aclose(self) -> None:
        self._writer.close()


@asynccontextmanager
async def connections(ports: Sequence[int], count: int) -> AsyncIterator[list[Connection]]:
    """Dealt round the ports."""
    async with AsyncExitStack() as stack:
        opening = (Connection.open(ports[number % len(ports)]) for number in range(count))
        yield [await stack.enter_async_context(aclosing(await each)) for each in opening]


def send_all(port: int, requests: Sequence[Request], at_once: int = 4) -> list[Any]:
    """Give the answers, in the order of the requests."""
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
