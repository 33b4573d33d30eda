"""Holds back SQLite's writes and syncs, so that a thread can make them.

A checkpoint syncs the log, copies it to the database and syncs that, all inside one call that the
event loop makes. Here the call only queues those steps. No write passes a sync, so a crash leaves
the files as an earlier one could have without the queue. No step follows one that has failed.
"""

import errno
import fcntl
import os
from collections.abc import Callable, Iterator
from itertools import zip_longest
from threading import Lock

from quorlite.nodes.reserve import NO_ROOM
from quorlite.protocol.limits import MIB

# Past either of these, SQLite waits for the disk after all. A checkpoint makes five batches, and
# one of them has all that a large write has scattered over its table's indexes.
BATCH_BYTES, BATCHES = 64 * MIB, 12


def _fsync(descriptor: int) -> None:
    # On macOS, only this flag makes the drive empty its cache.
    if hasattr(fcntl, "F_FULLFSYNC"):
        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    else:
        os.fdatasync(descriptor)


class _Batch:
    """Holds writes that may be made in any order, and the sync or truncation that follows them."""

    def __init__(self) -> None:
        self.writes: dict[tuple[str, int], bytes] = {}
        self.size = 0
        self.ending: Callable[[], None] | None = None

    def runs(self) -> Iterator[tuple[str, int, bytes]]:
        """Give the writes in order, with those that touch joined into one."""
        places = sorted(self.writes)
        run: list[bytes] = []
        size = 0
        for (path, offset), following in zip_longest(places, places[1:]):
            run.append(data := self.writes[path, offset])
            if following == (path, offset + len(data)):
                size += len(data)
            else:
                yield path, offset - size, b"".join(run)
                run, size = [], 0


class WriteQueue:
    """Writes to one database's files. One thread adds writes, and any may read or make them."""

    def __init__(self, make_room: Callable[[int], bool] = lambda _: False) -> None:
        """`make_room` frees some of the disk for a write of a size, and says whether it could."""
        self._make_room = make_room
        # While this is false, each step is made at once, and its caller gets its error.
        self.is_deferring = False
        self._open = _Batch()
        # These come before the open batch, and the oldest is first.
        self._ended: list[_Batch] = []
        self._descriptors: dict[str, int] = {}
        self._failure: OSError | None = None
        self._making = Lock()

    @property
    def has_ended_batches(self) -> bool:
        return bool(self._ended)

    def write(self, path: str, data: bytes, offset: int) -> None:
        batch = self._open
        batch.writes[path, offset] = data
        batch.size += len(data)
        if batch.size > BATCH_BYTES or not self.is_deferring:
            self.drain()

    def sync(self, path: str) -> None:
        self._end_batch(lambda: _fsync(self._descriptor(path)))

    def truncate(self, path: str, size: int) -> None:
        self._end_batch(lambda: os.ftruncate(self._descriptor(path), size))

    def queued(self, path: str, offset: int) -> bytes | None:
        """Return the latest write that began at this place, unless it is in the file by now."""
        place = (path, offset)
        if data := self._open.writes.get(place):
            return data
        for batch in self._ended[::-1]:
            if data := batch.writes.get(place):
                return data
        return None

    def make_ended(self) -> None:
        """Work through the batches that have ended. Once one has failed, all later ones do."""
        with self._making:
            for batch in self._ended[:]:
                try:
                    self._make(batch)
                except OSError as failure:
                    self._failure = failure
                    raise
                del self._ended[0]

    def drain(self) -> None:
        self._end_batch(None)
        self.make_ended()

    def close(self) -> None:
        """Give up the batches that are left, and wait for the one that is being made."""
        self._failure = self._failure or OSError(errno.EBADF, "the database is closed")
        with self._making:
            while self._descriptors:
                os.close(self._descriptors.popitem()[1])

    def _end_batch(self, ending: Callable[[], None] | None) -> None:
        self._open.ending = ending
        # A reader looks at the open batch first, so this order hides nothing from it.
        self._ended.append(self._open)
        self._open = _Batch()
        if len(self._ended) > BATCHES or not self.is_deferring:
            self.make_ended()

    def _make(self, batch: _Batch) -> None:
        if self._failure:
            raise self._failure
        for path, offset, data in batch.runs():
            left = memoryview(data)
            while left:
                try:
                    written = os.pwrite(self._descriptor(path), left, offset)
                except OSError as failure:
                    # Unlike a sync, a write that has failed can simply be made again.
                    if failure.errno not in NO_ROOM or not self._make_room(len(left)):
                        raise
                else:
                    left, offset = left[written:], offset + written
        if batch.ending:
            batch.ending()

    def _descriptor(self, path: str) -> int:
        if path not in self._descriptors:
            self._descriptors[path] = os.open(path, os.O_RDWR)
        return self._descriptors[path]
