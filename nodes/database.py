"""A node's SQLite database, and the one way in which anything becomes durable.

All changes join one open SQLite transaction, in the order they were made, and a sync commits
all of them. A crash therefore loses a suffix of the changes and never one from the middle: no
prepare survives the apply that freed its locks. One fsync serves everyone who was waiting.
"""

import asyncio
import sqlite3
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from quorlite.nodes import formats
from quorlite.protocol import limits
from quorlite.protocol.runtime import Disk
from quorlite.protocol.supervisor import Supervisor, fulfil

Fact = TypeVar("Fact")

SCHEMA = """
CREATE TABLE facts (name TEXT PRIMARY KEY, value BLOB NOT NULL) WITHOUT ROWID;
CREATE TABLE log (
    version INTEGER, tbl INTEGER, key BLOB, shard INTEGER,
    PRIMARY KEY (version, tbl, key, shard)
) WITHOUT ROWID;
CREATE TABLE tables (id INTEGER PRIMARY KEY, definition BLOB NOT NULL);
CREATE TABLE prepared (id INTEGER PRIMARY KEY, record BLOB NOT NULL);
CREATE TABLE decisions (
    coordinator TEXT, boot INTEGER, number INTEGER,
    promised INTEGER NOT NULL, accepted INTEGER NOT NULL, decision BLOB,
    PRIMARY KEY (coordinator, boot, number)
) WITHOUT ROWID;
CREATE TABLE timers (
    id INTEGER PRIMARY KEY AUTOINCREMENT, key BLOB, shard INTEGER, version INTEGER, due REAL,
    UNIQUE (key, shard)
);
CREATE INDEX timers_by_due ON timers (due);
"""


def check_format(connection: sqlite3.Connection) -> None:
    """Refuse a file that this version cannot use, before the connection has read any of it.

    Once it had, closing it would move the write-ahead log into a file that is not ours to change.
    """
    (_, _, path) = connection.execute("PRAGMA database_list").fetchone()
    # What cannot be read as it stands is left for the connection to recover, or to call damaged.
    with suppress(sqlite3.DatabaseError), closing(formats.open_untouched(Path(path))) as reader:
        formats.stored_format(reader)


class Database:
    def __init__(self, disk: Disk, supervisor: Supervisor) -> None:
        self._disk = disk
        self._supervisor = supervisor
        self._waiting: list[Callable[[], None]] = []
        self._syncing = self._wanted = False
        self._spare_timer: asyncio.TimerHandle | None = None
        supervisor.on_stop(disk.close)
        self.connection = disk.open()
        self.execute = self.connection.execute
        self.execute_many = self.connection.executemany
        stored, current = formats.stored_format(self.connection), formats.current_format()
        if stored == formats.BLANK:
            self.connection.executescript(
                f"BEGIN; {SCHEMA} PRAGMA application_id = {formats.APPLICATION_ID};"
                f"PRAGMA user_version = {current}; COMMIT;"
            )
        elif stored < current:
            formats.migrate(self.connection, stored)

    def recall(self, name: str, kind: type[Fact]) -> Fact | None:
        found = self.execute("SELECT value FROM facts WHERE name = ?", (name,)).fetchone()
        return msgspec.msgpack.decode(found[0], type=kind) if found else None

    def remember(self, name: str, fact: object) -> None:
        self.execute("REPLACE INTO facts VALUES (?, ?)", (name, msgspec.msgpack.encode(fact)))

    def after_sync(self, callback: Callable[[], None], spare: bool = False) -> None:
        """Call back once every change made so far is on disk. Never, if the disk fails.

        A `spare` answer is unlikely to be needed, and waits a little for someone else's sync.
        """
        self._waiting.append(callback)
        if not spare:
            self._hurry()
        elif self._spare_timer is None:
            self._spare_timer = self._supervisor.later(limits.SPARE_SECONDS, self._hurry)

    async def synced(self) -> None:
        future: asyncio.Future[None] = self._supervisor.loop.create_future()
        self.after_sync(lambda: fulfil(future, None))
        await future

    def _hurry(self) -> None:
        self._wanted = True
        if not self._syncing:
            self._syncing = True
            self._supervisor.soon(self._sync)

    def _sync(self) -> None:
        if self._spare_timer:
            self._spare_timer.cancel()
        self._wanted, self._spare_timer = False, None
        served, self._waiting = self._waiting, []
        self.connection.commit()
        self._disk.sync(lambda failure: self._supervisor.run(self._finish, served, failure))

    def _finish(self, served: list[Callable[[], None]], failure: OSError | None) -> None:
        if failure:
            raise failure
        for callback in served:
            callback()
        if self._wanted:
            self._supervisor.soon(self._sync)
        else:
            self._syncing = False
