"""A node's SQLite database, and the one way in which anything becomes durable.

All changes join one open SQLite transaction, in the order they were made, and a sync commits
all of them. A crash therefore loses a suffix of the changes and never one from the middle: no
prepare survives the apply that freed its locks. One fsync serves everyone who was waiting.
"""

import asyncio
import sqlite3
from collections.abc import Callable
from typing import TypeVar

import msgspec

from quorlite.protocol.errors import StartupError
from quorlite.protocol.runtime import Disk
from quorlite.protocol.supervisor import Supervisor, fulfil

APPLICATION_ID = int.from_bytes(b"Qrlt")
STORAGE_FORMAT = 1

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
"""


def check_format(connection: sqlite3.Connection) -> bool:
    """Refuse a database that this version cannot use. Return whether it is still blank."""
    (application,) = connection.execute("PRAGMA application_id").fetchone()
    (storage_format,) = connection.execute("PRAGMA user_version").fetchone()
    if application == 0 and not connection.execute("SELECT 1 FROM sqlite_master").fetchall():
        return True
    if application != APPLICATION_ID:
        raise StartupError("The data directory holds a database that is not Quorlite's.")
    if storage_format != STORAGE_FORMAT:
        raise StartupError(
            f"The data directory has storage format {storage_format}, and this version of "
            f"Quorlite reads format {STORAGE_FORMAT}; upgrade Quorlite."
        )
    return False


class Database:
    def __init__(self, disk: Disk, supervisor: Supervisor) -> None:
        self._disk = disk
        self._supervisor = supervisor
        self._waiting: list[Callable[[], None]] = []
        self._syncing = False
        supervisor.on_stop(disk.close)
        self.connection = disk.open()
        self.execute = self.connection.execute
        self.execute_many = self.connection.executemany
        if check_format(self.connection):
            self.connection.executescript(
                f"BEGIN; {SCHEMA} PRAGMA application_id = {APPLICATION_ID};"
                f"PRAGMA user_version = {STORAGE_FORMAT}; COMMIT;"
            )

    def recall(self, name: str, kind: type[Fact]) -> Fact | None:
        found = self.execute("SELECT value FROM facts WHERE name = ?", (name,)).fetchone()
        return msgspec.msgpack.decode(found[0], type=kind) if found else None

    def remember(self, name: str, fact: object) -> None:
        self.execute("REPLACE INTO facts VALUES (?, ?)", (name, msgspec.msgpack.encode(fact)))

    def after_sync(self, callback: Callable[[], None]) -> None:
        """Call back once every change made so far is on disk. Never, if the disk fails."""
        self._waiting.append(callback)
        if not self._syncing:
            self._syncing = True
            self._supervisor.soon(self._sync)

    async def synced(self) -> None:
        future: asyncio.Future[None] = self._supervisor.loop.create_future()
        self.after_sync(lambda: fulfil(future, None))
        await future

    def _sync(self) -> None:
        served, self._waiting = self._waiting, []
        self.connection.commit()
        self._disk.sync(lambda failure: self._supervisor.run(self._finish, served, failure))

    def _finish(self, served: list[Callable[[], None]], failure: OSError | None) -> None:
        if failure:
            raise failure
        for callback in served:
            callback()
        if self._waiting:
            self._supervisor.soon(self._sync)
        else:
            self._syncing = False
