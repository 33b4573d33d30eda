"""What is measured. Every workload checks the answers that it counts."""

import asyncio
import os
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count, pairwise
from pathlib import Path

import aiohttp
from systems import HttpRequest, System

import quorlite

KEYS = [f"key{number:05}" for number in range(10_000)]
VALUE_BYTES = 100
# wrk gives every thread the same share: 16 threads of 4 connections, dealt round the nodes.
CONNECTIONS, THREADS = 64, 16
WRITE_EVERY_SECONDS = 0.002
BEFORE_KILL_SECONDS, AFTER_KILL_SECONDS = 1, 4


def value_of(key: str, label: str) -> str:
    return f"{label} {key} ".ljust(VALUE_BYTES, "x")


async def _send(session: aiohttp.ClientSession, url: str, request: HttpRequest) -> object:
    async with session.request(request.method, url + request.path, data=request.body) as response:
        response.raise_for_status()
        return await response.json()


def _send_all(system: System, requests: list[HttpRequest]) -> list[object]:
    async def send_all() -> list[object]:
        async with aiohttp.ClientSession() as session:
            return await asyncio.gather(*(_send(session, system.urls[0], r) for r in requests))

    return asyncio.run(send_all())


def _rate(system: System, requests: list[HttpRequest], seconds: int) -> float:
    with tempfile.NamedTemporaryFile("w") as file:
        file.writelines(f"{r.method} {r.path} {r.body}\n" for r in requests)
        file.flush()
        script = Path(__file__).with_name("requests.lua")
        ports = " ".join(url.rpartition(":")[2] for url in system.urls)
        output = subprocess.check_output(
            [
                "wrk",
                f"-t{THREADS}",
                f"-c{CONNECTIONS}",
                f"-d{seconds}s",
                "-s",
                script,
                system.urls[0],
            ],
            env=os.environ | {"REQUESTS": file.name, "PORTS": ports},
        )
    answered, failed, micros = map(int, output.splitlines()[-1].split())
    if failed:
        raise RuntimeError(f"{failed} of {system.name}'s requests failed")
    return answered / micros * 1e6


def throughput(system: System, seconds: int) -> tuple[float, float]:
    """Puts and gets a second, over keys that all exist."""
    _send_all(system, [system.put(key, value_of(key, "old")) for key in KEYS])
    puts = _rate(system, [system.put(key, value_of(key, "new")) for key in KEYS], seconds)
    reads = [system.get(key) for key in KEYS]
    gets = _rate(system, reads, seconds)
    values = [system.value_in(answer) for answer in _send_all(system, reads)]
    new = sum(value == value_of(key, "new") for key, value in zip(KEYS, values, strict=True))
    old = sum(value == value_of(key, "old") for key, value in zip(KEYS, values, strict=True))
    if new + old < len(KEYS) or not new:
        raise RuntimeError(f"{system.name} did not return what was written")
    return puts, gets


async def longest_pause(system: System, victim: int) -> float:
    """The longest time with no write acknowledged, once a node is killed.

    Writes start at a fixed pace on all three nodes and do not wait for one another, so a
    request that hangs on the dead node hides no recovery.
    """
    acknowledged: dict[str, float] = {}

    async def write(session: aiohttp.ClientSession, number: int) -> None:
        key = f"pause{number}"
        with suppress(aiohttp.ClientError, TimeoutError):
            await _send(session, system.urls[number % 3], system.put(key, key))
            acknowledged[key] = time.monotonic()

    timeout = aiohttp.ClientTimeout(total=AFTER_KILL_SECONDS)
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
        killed = time.monotonic() + BEFORE_KILL_SECONDS
        end = killed + AFTER_KILL_SECONDS
        asyncio.get_running_loop().call_later(BEFORE_KILL_SECONDS, system.kill, victim)
        async with asyncio.TaskGroup() as writes:
            for number in count():
                if time.monotonic() > end:
                    break
                writes.create_task(write(session, number))
                await asyncio.sleep(WRITE_EVERY_SECONDS)
        for key in acknowledged:
            if (
                system.value_in(await _send(session, system.urls[victim - 1], system.get(key)))
                != key
            ):
                raise RuntimeError(f"{system.name} lost an acknowledged write")
    times = [killed, *sorted(at for at in acknowledged.values() if killed < at < end), end]
    return max(later - earlier for earlier, later in pairwise(times))


def deadlock_seconds(urls: list[str], attempt: int) -> float:
    """From the request that closes a cycle between two coordinators until both are answered."""
    a, b = f"deadlock{attempt}/a", f"deadlock{attempt}/b"
    with (
        quorlite.connect(urls[0], discover=False) as one,
        quorlite.connect(urls[1], discover=False) as other,
        ThreadPoolExecutor() as pool,
        one.transaction() as older,
    ):
        older.put(a, 1)
        younger = other.transaction()
        younger.put(b, 2)
        waiting = pool.submit(older.put, b, 1)
        time.sleep(0.05)
        started = time.monotonic()
        try:
            younger.put(a, 2)
        except quorlite.Deadlock:
            waiting.result()
            return time.monotonic() - started
    raise RuntimeError("the deadlock had no victim")
