"""A node with Quorlite's libraries, rounds and fsyncs, and nothing else. It shows their cost.

It has no history, checksums, limits, tokens, timeouts or recovery, and SQL has no isolation, so it
is no database. Its arguments are its file, its number, and each node's HTTP port and peer port.
"""

import asyncio
import sys
from collections import defaultdict
from collections.abc import Awaitable, Callable
from itertools import count
from typing import Any

import msgspec
import uvloop
from aiohttp import web
from links import Link, OwnLink, dial
from replica import Replica

HOME = 0
HEALTHY = {"can_commit": True, "idempotency_seconds": 600}
STATS = dict.fromkeys(("bytes_moved", "statistics_bytes", "rows_read", "rounds", "locks"), 0)
RESULT = {"changes": 0, "last_insert_id": None, "version": 1, "stats": {"strategies": [], **STATS}}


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


class Coordinator:
    def __init__(self, number: int, links: list[Link | OwnLink], http_ports: list[int]) -> None:
        self._home = links[HOME]
        self._own, *self._peers = links[number:] + links[:number]
        self._names = (f"{number}-{serial}" for serial in count())
        self._commits, self._reads = Batches(self._commit), Batches(self._read)
        self._written: defaultdict[str, list[Any]] = defaultdict(list)
        nodes = [
            {"name": f"n{n}", "up": True, "http": f"127.0.0.1:{port}", "state": "member"}
            for n, port in enumerate(http_ports)
        ]
        self._status = {"node": f"n{number}", "cluster": "-", "nodes": nodes, **HEALTHY}

    async def answer(self, request: web.BaseRequest) -> web.Response:
        path, body = request.raw_path, request.body_exists and await request.read()
        if path.startswith("/v1/kv/"):
            key = path.removeprefix("/v1/kv/").removeprefix("?key=")
            work = self._commits.add(({key: body}, ())) if body else self._reads.add(key)
            answer = await work
        elif body:
            answer = msgspec.json.encode(await self._transact(path, msgspec.json.decode(body)))
        else:
            answer = msgspec.json.encode(self._status)
        return web.Response(body=answer, headers={"Content-Type": "application/json"})

    async def _transact(self, path: str, body: Any) -> Any:
        """Run a request's ops in one round, and commit if it ends their transaction."""
        _, _, route, *rest = path.split("/")
        txn = rest[0] if rest else next(self._names)
        ops = [{"op": "sql", **body}] if route == "sql" else body.get("ops", ())
        results = []
        if keys := [op["key"] for op in ops if op["op"] == "get"]:
            values = map(msgspec.Raw, await self._home.ask("lock", keys))
            results = [{"key": k, "value": value} for k, value in zip(keys, values, strict=True)]
        if statements := [(op["sql"], op.get("params")) for op in ops if op["op"] == "sql"]:
            results = list(map(_result_of, await self._home.ask("run", statements)))
            self._written[txn] += [s for s in statements if not s[0].lstrip().startswith("SELECT")]
        if route != "txns" or rest[1:]:
            puts = {op["key"]: msgspec.json.encode(op["value"]) for op in ops if op["op"] == "put"}
            if (written := self._written.pop(txn, ())) or puts:
                await self._commits.add((puts, written))
        return results[0] if route == "sql" else {"txn": txn, "version": 1, "results": results}

    async def _round(self, asked: list[Link | OwnLink], *message: Any) -> Any:
        """Wait for this node and for any one peer, and give this node's answer."""
        answers, own = [peer.ask(*message) for peer in asked], self._own.ask(*message)
        await asyncio.wait(answers, return_when=asyncio.FIRST_COMPLETED)
        return await own

    async def _commit(self, changes: list[Any]) -> list[bytes]:
        name = next(self._names)
        await self._round(self._peers, "prepare", name, changes)
        await self._round(self._peers, "accept", name)
        for link in (*self._peers, self._own):
            link.tell("apply", name)
        return [b'{"version":1}'] * len(changes)

    async def _read(self, keys: list[str]) -> list[bytes]:
        values = await self._round(self._peers[:1], "read", keys)
        return [b'{"key":"","value":%s,"version":1}' % value for value in values]


def _result_of(rows: list[Any]) -> dict[str, Any]:
    columns = [""] * len(rows[0]) if rows else []
    return {"columns": columns, "declared_types": columns, "rows": rows, **RESULT}


async def serve(path: str, number: int, *ports: int) -> None:
    loop, replica = asyncio.get_running_loop(), Replica(path, number == HOME)
    http_ports, peer_ports = list(ports[::2]), ports[1::2]
    await loop.create_server(lambda: Link(replica), "127.0.0.1", peer_ports[number])
    links = [OwnLink(replica) if n == number else await dial(p) for n, p in enumerate(peer_ports)]
    server = web.Server(Coordinator(number, links, http_ports).answer, access_log=None)
    await loop.create_server(server, "127.0.0.1", http_ports[number])
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(serve(sys.argv[1], *map(int, sys.argv[2:])))
