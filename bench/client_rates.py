"""Puts and gets from an asyncio program: our client beside aetcd, which speaks gRPC to the leader.

The program shares one client among its tasks, on asyncio's own event loop.
"""

import asyncio
import os
import random
import time
from collections.abc import Awaitable, Callable
from functools import partial

from closed_loop import repeat
from measures import Figures, Measure, Row, Trial, WrongAnswer
from processes import CpuMeter
from systems import Etcd, Quorlite, System, on_fresh, value_of

import quorlite

TASKS = 64
PUTS = Row("puts from an asyncio program", "/s", at_least=1.3)
GETS = Row("gets from an asyncio program", "/s", at_least=1)
PUT_CPU = Row("that program's CPU time for a put", "µs")
GET_CPU = Row("that program's CPU time for a get", "µs")


async def _rates(
    system: System,
    trial: Trial,
    put: Callable[[str, str], Awaitable[object]],
    get: Callable[[str], Awaitable[str]],
) -> Figures:
    written: list[str] = []

    async def put_one(_: int) -> None:
        written.append(key := f"key{len(written):07}")
        await put(key, value_of(key, "new"))

    async def get_one(_: int) -> None:
        key = random.choice(written)
        if await get(key) != value_of(key, "new"):
            raise WrongAnswer(f"{key} does not hold what was put")

    # Connections are opened before the clock starts.
    await asyncio.gather(*map(put_one, range(TASKS)))
    figures = {}
    for operation, rate, cpu in ((put_one, PUTS, PUT_CPU), (get_one, GETS, GET_CPU)):
        meter, before = CpuMeter(system.pids), time.process_time()
        timings = await repeat(operation, range(TASKS), trial.seconds / 2)
        figures |= {rate: timings.rate, cpu: (time.process_time() - before) / timings.count * 1e6}
        trial.cpu_microseconds[rate] = meter.microseconds_each(timings.count)
    return figures


def with_our_client(system: Quorlite, trial: Trial) -> Figures:
    async def main() -> Figures:
        async with await quorlite.connect_async(",".join(system.urls)) as db:
            return await _rates(system, trial, db.put, db.get)

    return asyncio.run(main())


def with_aetcd(system: Etcd, trial: Trial) -> Figures:
    # Otherwise gRPC's threads meddle in every later start of a server.
    os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
    import aetcd

    async def main(port: int) -> Figures:
        async with aetcd.Client("127.0.0.1", port, options={"grpc.enable_http_proxy": 0}) as etcd:

            async def get(key: str) -> str:
                return (await etcd.get(key.encode())).value.decode()

            return await _rates(system, trial, lambda k, v: etcd.put(k.encode(), v.encode()), get)

    return asyncio.run(main(system.ports[system.fastest_node()]))


MEASURES = [
    Measure(
        "client",
        "etcd, aetcd",
        [PUTS, GETS, PUT_CPU, GET_CPU],
        partial(on_fresh, Quorlite, with_our_client),
        partial(on_fresh, Etcd, with_aetcd),
        ["etcd"],
    )
]
