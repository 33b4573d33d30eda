"""Clients that each start an operation as soon as their last one is answered."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import uvloop
from light_http import Connection, connections

Client = TypeVar("Client")


@dataclass(frozen=True)
class Timings:
    sorted_seconds: list[float]
    elapsed_seconds: float

    @property
    def count(self) -> int:
        return len(self.sorted_seconds)

    @property
    def rate(self) -> float:
        return self.count / self.elapsed_seconds

    def milliseconds(self, percentile: float) -> float:
        return 1000 * self.sorted_seconds[math.ceil(self.count * percentile / 100) - 1]


async def repeat(
    operation: Callable[[Client], Awaitable[None]], clients: Iterable[Client], seconds: float
) -> Timings:
    """What is under way at the end is finished and counted, so that every outcome is known."""
    durations: list[float] = []
    started = time.perf_counter()

    async def keep_busy(client: Client) -> None:
        while (before := time.perf_counter()) < started + seconds:
            await operation(client)
            durations.append(time.perf_counter() - before)

    await asyncio.gather(*map(keep_busy, clients))
    elapsed = time.perf_counter() - started
    return Timings(sorted(durations), elapsed)


def repeat_over_http(
    operation: Callable[[Connection], Awaitable[None]],
    ports: Sequence[int],
    clients: int,
    seconds: float,
) -> Timings:
    async def main() -> Timings:
        async with connections(ports, clients) as opened:
            return await repeat(operation, opened, seconds)

    return uvloop.run(main())
