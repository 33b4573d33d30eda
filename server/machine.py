"""The real runtime: files, fsync and threads."""

import asyncio
import fcntl
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue
from random import Random
from threading import Thread

import apsw

from quorlite.nodes.sqlite import READ_ONLY, connect
from quorlite.protocol.errors import StartupError
from quorlite.protocol.limits import MIB, Limits
from quorlite.protocol.runtime import Result, Runtime
from quorlite.server.tcp import TcpNetwork

DATABASE_FILE = "quorlite.db"
PAGE_CACHE_KIB = 64 * 1024
READER_CACHE_KIB = 8 * 1024
IDLE_READERS = 4
# Enough that a few long queries do not hold up the short ones.
WORKER_THREADS = 32
WAL_KEPT_BYTES = 16 * MIB
# While recent syncs are this quick on average, handing one to a thread costs more than it saves.
QUICK_SYNC_SECONDS, RECENT_SYNCS = 0.002, 16
# A disk that has stalled may do so again, and would then hold up heartbeats.
STALL_SECONDS, WARY_SECONDS = 0.1, 600

_Done = Callable[[OSError | None], None]


def _fsync(descriptor: int) -> None:
    # On macOS, only this flag makes the drive empty its cache.
    if hasattr(fcntl, "F_FULLFSYNC"):
        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    else:
        os.fdatasync(descriptor)


def _sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class FileDisk:
    """SQLite in WAL mode. A commit only appends to the WAL, and that file is then fsynced.

    That is what `synchronous = FULL` would do, but a slow disk is waited for by a thread.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._connection: apsw.Connection | None = None
        self._syncs: SimpleQueue[_Done | None] = SimpleQueue()
        self._wal = -1
        self._sync_seconds = self._wary_until = 0.0
        self._idle_readers: list[apsw.Connection] = []
        try:
            created = [path for path in (directory, *directory.parents) if not path.exists()]
            directory.mkdir(parents=True, exist_ok=True)
            for path in created:
                _sync_directory(path.parent)
            # Held until the process ends, however it ends.
            self._lock = (directory / "lock").open("a")
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(f"Another process is using the directory {directory}.") from None
        except OSError as failure:
            raise StartupError(
                f"Cannot use the directory {directory}: {failure.strerror}."
            ) from None

    def open(self) -> apsw.Connection:
        path = self._directory / DATABASE_FILE
        connection = self._connection = connect(path, cached_statements=512)
        connection.execute(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
            "PRAGMA checkpoint_fullfsync = ON; PRAGMA temp_store = MEMORY;"
            f"PRAGMA cache_size = -{PAGE_CACHE_KIB}; PRAGMA journal_size_limit = {WAL_KEPT_BYTES};"
        ).fetchall()
        # After a kill or a failed fsync, the WAL may hold pages that are only in the kernel's
        # cache. The checkpoint writes them again, and syncs them.
        [(blocked, _, _)] = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        if blocked:
            raise OSError(f"another program has {path} open")
        wal = self._wal = os.open(f"{path}-wal", os.O_RDWR)
        self._syncs = SimpleQueue()
        loop = asyncio.get_running_loop()
        Thread(target=self._sync_forever, args=(wal, self._syncs, loop), daemon=True).start()
        _sync_directory(self._directory)
        return connection

    def sync(self, done: _Done) -> None:
        if self._sync_seconds < QUICK_SYNC_SECONDS and time.monotonic() > self._wary_until:
            asyncio.get_running_loop().call_soon(done, self._timed_sync(self._wal))
        else:
            self._syncs.put(done)

    def open_reader(self) -> apsw.Connection:
        if self._idle_readers:
            return self._idle_readers.pop()
        reader = connect(self._directory / DATABASE_FILE, READ_ONLY)
        reader.execute(f"PRAGMA cache_size = -{READER_CACHE_KIB}")
        return reader

    def close_reader(self, reader: apsw.Connection, reusable: bool) -> None:
        if reusable and self._connection and len(self._idle_readers) < IDLE_READERS:
            self._idle_readers.append(reader)
        else:
            reader.close()

    def close(self) -> None:
        self._syncs.put(None)
        while self._idle_readers:
            self._idle_readers.pop().close()
        if self._connection:
            self._connection.close()
            self._connection = None

    def _timed_sync(self, wal: int) -> OSError | None:
        started = time.perf_counter()
        try:
            _fsync(wal)
        except OSError as failure:
            return failure
        took = time.perf_counter() - started
        self._sync_seconds += (took - self._sync_seconds) / RECENT_SYNCS
        if took > STALL_SECONDS:
            self._wary_until = time.monotonic() + WARY_SECONDS
        return None

    def _sync_forever(
        self, wal: int, syncs: SimpleQueue[_Done | None], loop: asyncio.AbstractEventLoop
    ) -> None:
        while done := syncs.get():
            outcome = self._timed_sync(wal)
            if not loop.is_closed():
                loop.call_soon_threadsafe(done, outcome)
        os.close(wal)


class Threads:
    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(WORKER_THREADS, "sql")

    def start(self, job: Callable[[], Result]) -> asyncio.Future[Result]:
        return asyncio.get_running_loop().run_in_executor(self._pool, job)

    def clock(self) -> float:
        return time.perf_counter()


def _limit_sqlite(memory_bytes: int) -> None:
    apsw.hard_heap_limit(memory_bytes)


def machine_runtime(directory: Path, limits: Limits) -> Runtime:
    _limit_sqlite(limits.sqlite_memory_bytes)
    return Runtime(
        FileDisk(directory), TcpNetwork(), Threads(), Random(), lambda: time.time_ns() // 1000
    )
