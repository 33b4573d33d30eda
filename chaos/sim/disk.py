"""Simulates a disk that loses what was not synced, and can be damaged while its node is down.

An image that was changed from outside goes through a real directory's checks and rewrite.
"""

import asyncio
import errno
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import apsw

from quorlite.nodes import formats
from quorlite.nodes.checksums import PAGE_BYTES, Damaged, sealed
from quorlite.nodes.directory import SYNCED_FILE, DataDirectory, synced_record
from quorlite.nodes.orderings import connect_replica
from quorlite.nodes.reserve import reserve_for
from quorlite.nodes.stopped_file import StoppedFile
from quorlite.protocol.runtime import Space

SYNC_SECONDS = (0.0002, 0.002)
CAPACITY_BYTES = 2**40
# These header bytes name the journal mode. A database in memory cannot have a write-ahead log.
_JOURNAL_VERSIONS, _WITHOUT_WAL = slice(18, 20), b"\x01\x01"


class SimulatedDisk:
    """A simulated disk keeps a node's database in memory, as an image taken at each sync."""

    def __init__(self, random: Random) -> None:
        # A sync that fails for any other reason may have written its pages all the same.
        self.failing = False
        self.extra_sync_seconds = 0.0
        self.keeps_damaged = False
        self.capacity = CAPACITY_BYTES
        # Another program takes every byte that is free, and every one that comes free.
        self.crowded = False
        self._taken = 0
        self._random = random
        self._full = False
        self._connection: apsw.Connection | None = None
        # The last two images that were synced. Their checksums are worked out only when needed.
        self._image: bytes | None = None
        self._earlier: bytes | None = None
        # What was put in the image's place from outside, and has not been checked yet.
        self._file: bytes | None = None
        self._synced_commits = 0
        # What a sync under way is writing. A crash may or may not keep it.
        self._syncing: bytes | None = None

    @property
    def durable(self) -> bytes | None:
        """Return the database as a real disk would have it. Setting it replaces the directory."""
        return self._file if self._file is not None else self._image and _sealed(self._image)

    @durable.setter
    def durable(self, file: bytes | None) -> None:
        self._file, self._image, self._earlier, self._synced_commits = file, None, None, 0

    @property
    def full(self) -> bool:
        return self._full

    @full.setter
    def full(self, full: bool) -> None:
        """Make syncs fail, and any statement that would grow the database, or stop doing so."""
        self._full = full
        if self._connection:
            self._connection.pragma("max_page_count", 1 if full else 2**30)

    def damage(self, spoil: Callable[[bytearray], object]) -> None:
        """Change the bytes of the database, while its node is down."""
        spoil(file := bytearray(self.durable or b""))
        self._file = bytes(file)

    def lose_last_sync(self) -> None:
        """Do what damage to the end of a write-ahead log does, while the node is down."""
        self._file = self._earlier and _sealed(self._earlier)

    def open(self) -> apsw.Connection:
        if self._file is not None:
            self._image, self._file = self._checked(), None
        self._connection = connect_replica()
        if self._image:
            self._connection.deserialize("main", self._image)
        else:
            formats.create(self._connection)
        return self._connection

    def sync(self, done: Callable[[OSError | None], None]) -> None:
        connection = self._connection
        image = self._syncing = self._committed()

        def finish() -> None:
            if connection is not self._connection:
                return
            if self.full or len(image) > self.capacity - self._taken:
                done(OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))
            elif self.failing:
                done(OSError(errno.EIO, os.strerror(errno.EIO)))
            else:
                self._earlier, self._image, self._syncing = self._image, image, None
                done(None)

        seconds = self._random.uniform(*SYNC_SECONDS) + self.extra_sync_seconds
        asyncio.get_running_loop().call_later(seconds, finish)

    def note_synced(self, commits: int) -> None:
        self._synced_commits = commits

    def space(self) -> Space:
        """Measure the disk. The database takes from the reserve what it cannot have otherwise."""
        size = len(self._syncing or self._image or b"")
        room = max(0, self.capacity - size - self._taken * self.crowded)
        reserve = min(reserve_for(self.capacity), room)
        free = room - reserve
        self._taken = self._taken + free if self.crowded else 0
        return Space(self.capacity, 0 if self.crowded else free, reserve, size, 0)

    def scrub(self, start: int, count: int) -> int | None:
        """There is nothing to find, since every page was checked when the node opened it."""
        return None

    def rewrite(self, damaged: bool, go_on: Callable[[], bool]) -> bool:
        with self._directory() as directory:
            damaged = directory.rewrite(damaged, go_on)
            self.durable = directory.database.read_bytes()
        self.keeps_damaged |= damaged
        return damaged

    def discard_damaged(self) -> None:
        self.keeps_damaged = False

    def open_reader(self) -> apsw.Connection:
        reader = connect_replica()
        reader.deserialize("main", self._committed())
        return reader

    def close_reader(self, reader: apsw.Connection, reusable: bool) -> None:
        reader.close()

    def close(self, failed: bool = False, power_lost: bool = True) -> None:
        if self._syncing and not self.full and (self._random.random() < 0.5 or not power_lost):
            self._image = self._syncing
        if self._connection:
            self._connection.close()
        self._connection = self._syncing = None

    def _committed(self) -> bytes:
        assert self._connection and self._connection.txn_state() != apsw.SQLITE_TXN_WRITE
        return self._connection.serialize("main")

    def _checked(self) -> bytes:
        with self._directory() as directory, ExitStack() as cleanup:
            directory.check()
            file = StoppedFile(directory.database, cleanup)
            pages = map(file.page, range(1, file.size_bytes // PAGE_BYTES + 1))
            image = bytearray(b"".join(pages))
            if file.damage:
                raise Damaged(file.damage)
        image[_JOURNAL_VERSIONS] = _WITHOUT_WAL
        return bytes(image)

    @contextmanager
    def _directory(self) -> Iterator[DataDirectory]:
        with TemporaryDirectory(prefix="quorlite-") as name:
            directory = DataDirectory(Path(name))
            directory.database.write_bytes(self.durable or b"")
            (directory.path / SYNCED_FILE).write_bytes(synced_record(self._synced_commits))
            yield directory


def _sealed(image: bytes) -> bytes:
    starts = range(0, len(image), PAGE_BYTES)
    return b"".join(sealed(image[start : start + PAGE_BYTES], start) for start in starts)
