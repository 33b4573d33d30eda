"""Keeps up light traffic from a process of its own, and notes each kind's longest wait."""

import asyncio
import multiprocessing
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from itertools import count
from threading import Event

import uvloop
from light_http import Connection, connections

from quorlite._wire.exchange import Request

PAUSE_SECONDS = 0.02
# Each makes a request from its number. A request that fails ends the benchmark.
Kinds = Mapping[str, Callable[[int], Request]]


def _keep_up(ports: Sequence[int], kinds: Kinds, begun: Event, ended: Event) -> dict[str, float]:
    longest, numbers = dict.fromkeys(kinds, 0.0), count()

    async def repeat(kind: str, connection: Connection) -> None:
        while True:
            sent = time.perf_counter()
            await connection.send(kinds[kind](next(numbers)))
            longest[kind] = max(longest[kind], 1000 * (time.perf_counter() - sent))
            await asyncio.sleep(PAUSE_SECONDS)
            if stopping.is_set():
                return

    async def of_kind(kind: str) -> None:
        async with connections(ports, len(ports)) as opened:
            await asyncio.gather(*(repeat(kind, connection) for connection in opened))

    async def main() -> None:
        begun.set()
        waiting = asyncio.create_task(asyncio.to_thread(ended.wait))
        waiting.add_done_callback(lambda _: stopping.set())
        await asyncio.gather(*map(of_kind, kinds))

    stopping = asyncio.Event()
    uvloop.run(main())
    return longest


@contextmanager
def steady_traffic(ports: Sequence[int], kinds: Kinds) -> Iterator[dict[str, float]]:
    """Give the longest waits in milliseconds, which are filled in when the block ends."""
    longest: dict[str, float] = {}
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(1, context) as pool:
        begun, ended = manager.Event(), manager.Event()
        running = pool.submit(_keep_up, ports, kinds, begun, ended)
        try:
            while not (begun.wait(PAUSE_SECONDS) or running.done()):
                pass
            yield longest
        finally:
            ended.set()
        longest |= running.result()
