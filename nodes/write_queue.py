"""Holds back SQLite's writes and syncs, so that a thread can make them, in the same order.

A checkpoint syncs the log, copies it to the database and syncs that, all inside one call that the
event loop makes. Here the call only queues those steps. Their order is what keeps the files safe,
so a crash loses a suffix of them, just as if it had come earlier. No step follows one that failed.
"""

import errno
import fcntl
import os
from collections.abc import Callable
from functools import partial
from threading import Lock

from quorlite.protocol.limits import MIB

# Past this, SQLite waits for the disk after all.
QUEUED_BYTES = 32 * MIB


def _fsync(descriptor: int) -> None:
    # On macOS, only this flag makes the drive empty its cache.
    if hasattr(fcntl, "F_FULLFSYNC"):
        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    else:
        os.fdatasync(descriptor)


class _Batch:
    """Holds the steps that are made together, and what they write, by file and offset."""

    def __init__(self) -> None:
        self.steps: list[Callable[[], None]] = []
        self.written: dict[tuple[str, int], bytes] = {}
        self.size = 0
        self.has_sync = False
        # Writes that follow one another are one step. This is where the last one ends.
        self.run: list[bytes] = []
        self.run_end: tuple[str, int] | None = None


class WriteQueue:
    """Writes to one database's files. One thread adds steps, and any may read or make them."""

    def __init__(self) -> None:
        # While this is false, each step is made at once, and its caller gets its error.
        self.is_deferring = False
        self._open = _Batch()
        # These come before the open batch, and the oldest is first.
        self._sealed: list[_Batch] = []
        self._descriptors: dict[str, int] = {}
        self._failure: OSError | None = None
        self._making = Lock()

    def write(self, path: str, data: bytes, offset: int) -> None:
        batch, place = self._open, (path, offset)
        if place == batch.run_end:
            batch.run.append(data)
        else:
            batch.run = [data]
            batch.steps.append(partial(self._write, path, batch.run, offset))
        batch.run_end = (path, offset + len(data))
        batch.written[place] = data
        batch.size += len(data)
        if batch.size > QUEUED_BYTES or not self.is_deferring:
            self.drain()

    def sync(self, path: str) -> None:
        self._open.has_sync = True
        self._add(lambda: _fsync(self._descriptor(path)))

    def truncate(self, path: str, size: int) -> None:
        self._add(lambda: os.ftruncate(self._descriptor(path), size))

    def queued(self, path: str, offset: int) -> bytes | None:
        """Return the latest write that began at this place, unless it is in the file by now."""
        place = (path, offset)
        if data := self._open.written.get(place):
            return data
        for batch in self._sealed[::-1]:
            if data := batch.written.get(place):
                return data
        return None

    @property
    def has_sync(self) -> bool:
        """Say whether the steps that are not sealed yet would wait for the disk."""
        return self._open.has_sync

    def seal(self) -> None:
        """Hand the steps so far to the next call of `make_sealed`."""
        # A reader looks at the open batch first, so this order hides nothing from it.
        self._sealed.append(self._open)
        self._open = _Batch()

    def make_sealed(self) -> None:
        """Make the sealed steps. Once one has failed, every call raises its error."""
        with self._making:
            while self._sealed:
                for step in self._sealed[0].steps:
                    if self._failure:
                        raise self._failure
                    try:
                        step()
                    except OSError as failure:
                        self._failure = failure
                        raise
                del self._sealed[0]

    def drain(self) -> None:
        self.seal()
        self.make_sealed()

    def close(self) -> None:
        """Give up the steps that are left, and wait for the one that is being made."""
        self._failure = self._failure or OSError(errno.EBADF, "the database is closed")
        with self._making:
            while self._descriptors:
                os.close(self._descriptors.popitem()[1])

    def _add(self, step: Callable[[], None]) -> None:
        self._open.steps.append(step)
        self._open.run_end = None
        if not self.is_deferring:
            self.drain()

    def _write(self, path: str, run: list[bytes], offset: int) -> None:
        descriptor, left = self._descriptor(path), memoryview(b"".join(run))
        while left:
            written = os.pwrite(descriptor, left, offset)
            left, offset = left[written:], offset + written

    def _descriptor(self, path: str) -> int:
        if path not in self._descriptors:
            self._descriptors[path] = os.open(path, os.O_RDWR)
        return self._descriptors[path]
