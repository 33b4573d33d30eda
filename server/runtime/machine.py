"""Builds the real runtime of a node: files, sockets and threads."""

import asyncio
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import apsw

from quorlite.protocol.limits import Limits
from quorlite.protocol.runtime import Result, Runtime
from quorlite.server.runtime.disk import FileDisk
from quorlite.server.runtime.tcp import TcpNetwork

# Enough that a few long queries do not hold up the short ones.
WORKER_THREADS = 32
# When the cores are all busy, the event loop then gets three times the share of a job.
WORKER_NICENESS = 5
# A job can take a few MiB more between two looks at SQLite's memory.
CHECK_SECONDS = 0.005
# How long the event loop stands still for jobs that it has kept from running since the last look.
TURN_SECONDS = 0.003
# How long the event loop stands still for a job to run into the limit.
MEMORY_WAIT_SECONDS, MEMORY_POLL_SECONDS = 0.02, 0.001


class _Usage(NamedTuple):
    """Holds the seconds by the clock, and of CPU time on this thread and on all the others."""

    elapsed: float
    own: float
    others: float

    @classmethod
    def now(cls) -> "_Usage":
        own = time.thread_time()
        return cls(time.perf_counter(), own, time.process_time() - own)

    def starved_others_since(self, before: "_Usage") -> bool:
        elapsed, own, others = (now - then for now, then in zip(self, before, strict=True))
        return own > elapsed / 2 > others


def _lower_priority() -> None:
    # Only Linux gives each thread a niceness of its own, and a sandbox may forbid changing it.
    if sys.platform == "linux":
        with suppress(PermissionError):
            os.nice(WORKER_NICENESS)


class Threads:
    """Runs jobs, and fails those that take SQLite's memory past a limit.

    SQLite's own limit is the process's, and would fail the store as readily as a statement. So it
    is in force only while the event loop, on which the store runs, is standing still.

    A job needs the interpreter's lock for every page that it checks and every row that it gives.
    A busy loop takes that lock back before a waiting thread has woken, so it must step aside.
    """

    def __init__(self, memory_bytes: int) -> None:
        self._pool = ThreadPoolExecutor(WORKER_THREADS, "sql", _lower_priority)
        self._memory_bytes = memory_bytes
        self._jobs: set[asyncio.Future[Any]] = set()
        self._watching = False

    def start(self, job: Callable[[], Result]) -> asyncio.Future[Result]:
        loop = asyncio.get_running_loop()
        running = loop.run_in_executor(self._pool, job)
        self._jobs.add(running)
        running.add_done_callback(self._jobs.discard)
        if not self._watching:
            self._watching = True
            self._watch_later(CHECK_SECONDS)
        return running

    def clock(self) -> float:
        return time.perf_counter()

    def _watch_later(self, seconds: float) -> None:
        asyncio.get_running_loop().call_later(seconds, self._watch, {*self._jobs}, _Usage.now())

    def _watch(self, jobs_before: set[asyncio.Future[Any]], before: _Usage) -> None:
        if jobs_before & self._jobs and _Usage.now().starved_others_since(before):
            time.sleep(TURN_SECONDS)
        pause = CHECK_SECONDS
        if apsw.memory_used() > self._memory_bytes and not self._enforce_limit():
            # Whoever holds the memory is asking for no more, and the loop has other work.
            pause = 4 * MEMORY_WAIT_SECONDS
        self._watching = bool(self._jobs)
        if self._watching:
            self._watch_later(pause)

    def _enforce_limit(self) -> bool:
        """Fail the jobs that ask for memory in the next moment, and say whether that was enough."""
        give_up = time.monotonic() + MEMORY_WAIT_SECONDS
        apsw.hard_heap_limit(self._memory_bytes)
        try:
            while apsw.memory_used() > self._memory_bytes:
                if time.monotonic() > give_up:
                    return False
                time.sleep(MEMORY_POLL_SECONDS)
            return True
        finally:
            apsw.hard_heap_limit(0)
            apsw.soft_heap_limit(0)


def machine_runtime(directory: Path, limits: Limits) -> Runtime:
    return Runtime(
        FileDisk(directory),
        TcpNetwork(),
        Threads(limits.sqlite_memory_bytes),
        Random(),
        lambda: time.time_ns() // 1000,
    )
