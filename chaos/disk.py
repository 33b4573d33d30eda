"""A disk that loses whatever was not synced."""

import asyncio
import errno
import os
from collections.abc import Callable
from random import Random

import apsw

from quorlite.nodes.sqlite import connect

SYNC_SECONDS = (0.0002, 0.002)


class SimulatedDisk:
    def __init__(self, random: Random) -> None:
        self.durable: bytes | None = None
        # A sync that fails for any other reason may have written its pages all the same.
        self.failing = False
        self.extra_sync_seconds = 0.0
        self._random = random
        self._full = False
        self._connection: apsw.Connection | None = None
        # What a sync under way is writing. A crash may or may not keep it.
        self._syncing: bytes | None = None

    @property
    def full(self) -> bool:
        return self._full

    @full.setter
    def full(self, full: bool) -> None:
        """Syncs fail, and so does any statement that would grow the database."""
        self._full = full
        if self._connection:
            self._connection.execute(f"PRAGMA max_page_count = {1 if full else 2**30}")

    def open(self) -> apsw.Connection:
        self._connection = connect()
        if self.durable:
            self._connection.deserialize("main", self.durable)
        return self._connection

    def sync(self, done: Callable[[OSError | None], None]) -> None:
        connection = self._connection
        assert connection and connection.txn_state() != apsw.SQLITE_TXN_WRITE
        image = self._syncing = connection.serialize("main")

        def finish() -> None:
            if connection is not self._connection:
                return
            if self.full:
                done(OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))
            elif self.failing:
                done(OSError(errno.EIO, os.strerror(errno.EIO)))
            else:
                self.durable, self._syncing = image, None
                done(None)

        seconds = self._random.uniform(*SYNC_SECONDS) + self.extra_sync_seconds
        asyncio.get_running_loop().call_later(seconds, finish)

    def open_reader(self) -> apsw.Connection:
        assert self._connection and self._connection.txn_state() != apsw.SQLITE_TXN_WRITE
        reader = connect()
        reader.deserialize("main", self._connection.serialize("main"))
        return reader

    def close_reader(self, reader: apsw.Connection, reusable: bool) -> None:
        reader.close()

    def close(self, power_lost: bool = True) -> None:
        if self._syncing and not self.full and (self._random.random() < 0.5 or not power_lost):
            self.durable = self._syncing
        if self._connection:
            self._connection.close()
        self._connection = self._syncing = None
