"""A node with Quorlite's libraries, rounds and fsyncs, and nothing else. It shows their cost.

It has no locks, history, checksums, limits, tokens, timeouts or recovery, so it is no database.
Its arguments are its file, its HTTP port, its peer port, and the other nodes' peer ports.
"""

import asyncio
import struct
import sys
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import count
from typing import Any

import apsw
import msgspec
import uvloop
from aiohttp import web

LENGTH = struct.Struct("!I")
APPLIED_AT_ONCE = 500


class Replica:
    def __init__(self, path: str) -> None:
        self._sqlite = apsw.Connection(path)
        self._sqlite.execute(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;"
            "CREATE TABLE rows (key TEXT PRIMARY KEY, value BLOB); CREATE TABLE records (record);"
            "BEGIN"
        ).fetchall()
        self._applied: dict[str, bytes] = {}
        self._prepared: dict[str, dict[str, bytes]] = {}
        self._answers: list[Callable[[], None]] = []

    def handle(self, answer: Callable[[Any], None], kind: str, name: str, content: Any) -> None:
        """Act on a message. All the answers of one turn of the loop share an fsync."""
        if kind == "apply":
            self._applied |= self._prepared.pop(name)
            return
        if kind == "prepare":
            self._prepared[name] = content
        if kind != "read":
            self._record(content)
        if not self._answers:
            asyncio.get_running_loop().call_soon(self._sync)
        self._answers.append(partial(answer, kind != "read" or list(map(self._read, content))))

    def _record(self, content: object) -> None:
        if len(self._applied) >= APPLIED_AT_ONCE:
            self._sqlite.executemany("REPLACE INTO rows VALUES (?, ?)", self._applied.items())
            self._sqlite.execute("DELETE FROM records")
            self._applied.clear()
        self._sqlite.execute("INSERT INTO records VALUES (?)", [msgspec.msgpack.encode(content)])

    def _sync(self) -> None:
        if self._sqlite.txn_state() == apsw.SQLITE_TXN_WRITE:
            self._sqlite.execute("COMMIT; BEGIN")
        answers, self._answers = self._answers, []
        for answer in answers:
            answer()

    def _read(self, key: str) -> bytes:
        stored = "SELECT value FROM rows WHERE key = ?"
        return self._applied.get(key) or self._sqlite.execute(stored, (key,)).get


class Peer(asyncio.Protocol):
    """Serves a connection's requests, or collects the answers to them, which come in order."""

    def __init__(self, replica: Replica | None = None) -> None:
        self._replica = replica
        self._received = bytearray()
        self._waiting: deque[asyncio.Future[Any]] = deque()

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def tell(self, message: object) -> None:
        body = msgspec.msgpack.encode(message)
        self._transport.write(LENGTH.pack(len(body)) + body)

    def ask(self, message: object) -> asyncio.Future[Any]:
        self.tell(message)
        self._waiting.append(asyncio.get_running_loop().create_future())
        return self._waiting[-1]

    def data_received(self, data: bytes) -> None:
        received = self._received
        received += data
        while len(received) >= LENGTH.size:
            if len(received) < (end := LENGTH.size + LENGTH.unpack_from(received)[0]):
                return
            message = msgspec.msgpack.decode(received[LENGTH.size : end])
            del received[:end]
            if self._replica is None:
                self._waiting.popleft().set_result(message)
            else:
                self._replica.handle(self.tell, *message)


class Batches:
    """Runs one batch while the next fills."""

    def __init__(self, run: Callable[[list[Any]], Awaitable[list[Any]]]) -> None:
        self._run = run
        self._waiting: list[tuple[Any, asyncio.Future[Any]]] = []
        self._task: asyncio.Task[None] | None = None

    def add(self, entry: object) -> asyncio.Future[Any]:
        self._waiting.append((entry, asyncio.get_running_loop().create_future()))
        self._task = self._task or asyncio.create_task(self._drain())
        return self._waiting[-1][1]

    async def _drain(self) -> None:
        while batch := self._waiting:
            self._waiting = []
            results = await self._run([entry for entry, _ in batch])
            for (_, future), result in zip(batch, results, strict=True):
                future.set_result(result)
        self._task = None


async def dial(port: int) -> Peer:
    while True:
        try:
            return (await asyncio.get_running_loop().create_connection(Peer, "127.0.0.1", port))[1]
        except ConnectionRefusedError:
            await asyncio.sleep(0.02)


async def serve(path: str, http_port: int, peer_port: int, *others: int) -> None:
    loop, replica, numbers = asyncio.get_running_loop(), Replica(path), count()
    await loop.create_server(lambda: Peer(replica), "127.0.0.1", peer_port)
    peers = [await dial(port) for port in others]

    async def round_with(asked: list[Peer], *message: Any) -> Any:
        """Wait for this node and for any one peer, and give this node's answer."""
        answers, own = [peer.ask(message) for peer in asked], loop.create_future()
        replica.handle(own.set_result, *message)
        await asyncio.wait(answers, return_when=asyncio.FIRST_COMPLETED)
        return await own

    async def commit(writes: list[tuple[str, bytes]]) -> list[bytes]:
        name = f"{peer_port} {next(numbers)}"
        await round_with(peers, "prepare", name, dict(writes))
        await round_with(peers, "accept", name, name)
        for peer in peers:
            peer.tell(("apply", name, None))
        replica.handle(lambda _: None, "apply", name, None)
        return [b'{"version":1}'] * len(writes)

    async def read(keys: list[str]) -> list[bytes]:
        return [b'{"value":%s}' % value for value in await round_with(peers[:1], "read", "", keys)]

    puts, gets = Batches(commit), Batches(read)

    async def answer(request: web.BaseRequest) -> web.Response:
        key = request.raw_path.removeprefix("/v1/kv/")
        work = puts.add((key, await request.read())) if request.body_exists else gets.add(key)
        return web.Response(body=await work, headers={"Content-Type": "application/json"})

    await loop.create_server(web.Server(answer, access_log=None), "127.0.0.1", http_port)
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(serve(sys.argv[1], *map(int, sys.argv[2:])))
