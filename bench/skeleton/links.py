"""The skeleton's connections between nodes."""

import asyncio
import struct
from functools import partial
from itertools import count
from typing import Any

import msgspec
from replica import Replica

LENGTH = struct.Struct("!I")


class OwnLink:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica

    def ask(self, *message: Any) -> asyncio.Future[Any]:
        answer = asyncio.get_running_loop().create_future()
        self._replica.handle(answer.set_result, *message)
        return answer

    tell = ask


class Link(asyncio.Protocol):
    """Serves a connection's requests, or collects the answers. A turn of the loop is one frame."""

    def __init__(self, replica: Replica | None = None) -> None:
        self._replica = replica
        self._loop = asyncio.get_running_loop()
        self._received = bytearray()
        self._unsent: list[Any] = []
        self._numbers = count()
        self._waiting: dict[int, asyncio.Future[Any]] = {}

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def tell(self, *message: Any) -> None:
        self._send(None, message)

    def ask(self, *message: Any) -> asyncio.Future[Any]:
        answer = self._waiting[number := next(self._numbers)] = self._loop.create_future()
        self._send(number, message)
        return answer

    def data_received(self, data: bytes) -> None:
        received = self._received
        received += data
        while len(received) >= LENGTH.size:
            if len(received) < (end := LENGTH.size + LENGTH.unpack_from(received)[0]):
                return
            frame = msgspec.msgpack.decode(received[LENGTH.size : end])
            del received[:end]
            for number, content in frame:
                if self._replica:
                    self._replica.handle(partial(self._send, number), *content)
                else:
                    self._waiting.pop(number).set_result(content)

    def _send(self, number: int | None, content: object) -> None:
        if not self._unsent:
            self._loop.call_soon(self._flush)
        self._unsent.append((number, content))

    def _flush(self) -> None:
        frame, self._unsent = msgspec.msgpack.encode(self._unsent), []
        self._transport.write(LENGTH.pack(len(frame)) + frame)


async def dial(port: int) -> Link:
    while True:
        try:
            return (await asyncio.get_running_loop().create_connection(Link, "127.0.0.1", port))[1]
        except ConnectionRefusedError:
            await asyncio.sleep(0.02)
