"""Provides a node's real disk: SQLite in WAL mode behind checksums, and fsync."""

import asyncio
import fcntl
import os
import resource
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from threading import Thread

import apsw

from quorlite.nodes.checksums import PAGE_BYTES, ChecksumVfs, Damaged
from quorlite.nodes.directory import (
    DATABASE_FILE,
    SYNCED_FILE,
    DataDirectory,
    sync_path,
    synced_record,
)
from quorlite.nodes.images import ImageVfs
from quorlite.nodes.orderings import connect_replica
from quorlite.nodes.reserve import RESERVE_FILE, Reserve
from quorlite.nodes.sqlite import READ_ONLY
from quorlite.nodes.write_queue import WriteQueue
from quorlite.protocol.errors import StartupError
from quorlite.protocol.limits import MIB
from quorlite.protocol.private_files import make_private_directory
from quorlite.protocol.runtime import Space

PAGE_CACHE_KIB = 64 * 1024
READER_CACHE_KIB = 8 * 1024
IDLE_READERS = 4
CHECKPOINT_PAGES, WAL_KEPT_BYTES = 2000, 16 * MIB
# While recent syncs are this quick on average, handing one to a thread costs more than it saves.
QUICK_SYNC_SECONDS, RECENT_SYNCS = 0.002, 16
# A disk that has stalled may do so again, and would then hold up heartbeats.
STALL_SECONDS, WARY_SECONDS = 0.1, 600
# The files that `Connection.read` can be asked for.
_DATABASE, _WAL = 0, 1

_Done = Callable[[OSError | None], None]
# This is whom to tell of a sync, and whether a checkpoint comes with it.
_Sync = tuple[_Done, bool]


class FileDisk:
    """Opens a node's database, and makes commits durable by an fsync of its write-ahead log.

    That is what `synchronous = FULL` would do, but a slow disk is waited for by a thread, and so
    is every checkpoint.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = DataDirectory(directory)
        self.rewrite = self._directory.rewrite
        self.discard_damaged = self._directory.discard_damaged
        self._reserve = Reserve(directory)
        self._vfs = ChecksumVfs()
        self._images: ImageVfs | None = None
        self._connection: apsw.Connection | None = None
        self._syncs: SimpleQueue[_Sync | None] = SimpleQueue()
        self._synced = -1
        self._wal = ""
        self._sync_seconds = self._wary_until = 0.0
        self._idle_readers: list[apsw.Connection] = []
        try:
            created = [path for path in (directory, *directory.parents) if not path.exists()]
            make_private_directory(
                directory, ("lock", RESERVE_FILE, f"{DATABASE_FILE}*", "damaged-*")
            )
            for path in created:
                sync_path(path.parent)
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
        path = self._directory.database
        self._reserve.leave_free()
        self._directory.check()
        queue = self._vfs.queue = WriteQueue(self._reserve.give_up)
        self._vfs.restart_log()
        self._vfs.size_bytes = path.stat().st_size
        connection = self._connection = connect_replica(
            path, vfs=self._vfs.name, cached_statements=512
        )
        connection.execute(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
            "PRAGMA checkpoint_fullfsync = ON; PRAGMA temp_store = MEMORY;"
            f"PRAGMA wal_autocheckpoint = {CHECKPOINT_PAGES};"
            f"PRAGMA cache_size = -{PAGE_CACHE_KIB}; PRAGMA journal_size_limit = {WAL_KEPT_BYTES};"
        ).fetchall()
        # After a kill or a failed fsync, the WAL may hold pages that are only in the kernel's
        # cache. The checkpoint writes them again, and syncs them.
        [(blocked, _, _)] = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        if blocked:
            raise OSError(f"another program has {path} open")
        self._images = ImageVfs(self._vfs, Path(connection.filename))
        self._synced = os.open(path.with_name(SYNCED_FILE), os.O_WRONLY | os.O_CREAT, 0o666)
        self._wal, queue.is_deferring = connection.filename_wal, True
        self._syncs = SimpleQueue()
        loop = asyncio.get_running_loop()
        Thread(target=self._sync_forever, args=(queue, self._syncs, loop), daemon=True).start()
        sync_path(path.parent)
        return connection

    def sync(self, done: _Done) -> None:
        queue = self._vfs.queue
        is_quick = self._sync_seconds < QUICK_SYNC_SECONDS and time.monotonic() > self._wary_until
        is_checkpoint = queue.has_ended_batches
        queue.sync(self._wal)
        if is_quick and not is_checkpoint:
            asyncio.get_running_loop().call_soon(done, self._timed(queue))
        else:
            self._syncs.put((done, is_checkpoint))

    def note_synced(self, commits: int) -> None:
        os.pwrite(self._synced, synced_record(commits), 0)

    def scrub(self, start: int, count: int) -> int | None:
        """Check some pages against their checksums: the database's first, and then the log's."""
        assert self._connection
        # Not the file's size now. SQLite's cache may hide that it has been cut short.
        pages = self._vfs.size_bytes // PAGE_BYTES
        logged = list(self._vfs.logged) if start + count > pages else []
        for number in range(start, min(start + count, pages + len(logged))):
            in_wal = number >= pages
            offset = logged[number - pages] if in_wal else number * PAGE_BYTES
            self._connection.read("main", _WAL if in_wal else _DATABASE, offset, PAGE_BYTES)
        return start + count if start + count <= pages + len(logged) else None

    def space(self) -> Space:
        assert self._connection
        capacity, free = self._reserve.refill()
        reserve, log = self._reserve.size, os.stat(self._wal).st_size
        database = self._directory.database.stat().st_size
        largest, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
        if largest != resource.RLIM_INFINITY and (left := max(0, largest - database)) < free:
            # No reserve helps against a limit on the size of one file.
            capacity, free, reserve = largest, left, 0
        # The log must fit in what is left, several times over.
        pages = min(CHECKPOINT_PAGES, max(1, (free + reserve + log) // 8 // PAGE_BYTES))
        self._connection.wal_autocheckpoint(pages)
        return Space(capacity, free, reserve, database, log)

    def open_reader(self) -> apsw.Connection:
        if self._idle_readers:
            return self._idle_readers.pop()
        assert self._images
        reader = connect_replica(self._directory.database, READ_ONLY, self._images.name)
        reader.execute(f"PRAGMA cache_size = -{READER_CACHE_KIB}")
        return reader

    def close_reader(self, reader: apsw.Connection, reusable: bool) -> None:
        if reusable and self._connection and len(self._idle_readers) < IDLE_READERS:
            self._idle_readers.append(reader)
        else:
            reader.close()

    def close(self, failed: bool = False) -> None:
        self._syncs.put(None)
        while self._idle_readers:
            self._idle_readers.pop().close()
        if self._synced >= 0:
            os.close(self._synced)
        connection, self._connection, self._synced = self._connection, None, -1
        queue = self._vfs.queue
        queue.is_deferring = False
        if connection:
            # After a failure the files stay as they are, for the next start to examine.
            failed = failed or bool(_failure_of(queue.drain))
            connection.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, int(failed))
            # A checkpoint that fails leaves the log in place too.
            with suppress(Damaged, OSError, apsw.Error):
                connection.close()
        queue.close()
        if self._images:
            self._images.close()
            self._images = None

    def _timed(self, queue: WriteQueue) -> OSError | None:
        started = time.perf_counter()
        failure = _failure_of(queue.make_ended)
        took = time.perf_counter() - started
        self._sync_seconds += (took - self._sync_seconds) / RECENT_SYNCS
        if took > STALL_SECONDS:
            self._wary_until = time.monotonic() + WARY_SECONDS
        return failure

    def _sync_forever(
        self, queue: WriteQueue, syncs: SimpleQueue[_Sync | None], loop: asyncio.AbstractEventLoop
    ) -> None:
        for done, is_checkpoint in iter(syncs.get, None):
            # A checkpoint's time says little about that of the next commit.
            failure = _failure_of(queue.make_ended) if is_checkpoint else self._timed(queue)
            if not loop.is_closed():
                loop.call_soon_threadsafe(done, failure)


def _failure_of(work: Callable[[], None]) -> OSError | None:
    try:
        work()
    except OSError as failure:
        return failure
    return None
