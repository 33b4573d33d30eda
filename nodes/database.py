"""A node's SQLite database, and the one way in which anything becomes durable.

All changes join one open SQLite transaction, in the order they were made, and a sync commits
all of them. A crash therefore loses a suffix of the changes and never one from the middle: no
prepare survives the apply that freed its locks. One fsync serves everyone who was waiting.
"""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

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


class Rows(Protocol):
    """APSW's cursor, for callers who know which types their own tables hold."""

    def __iter__(self) -> Iterator[Any]: ...

    def fetchone(self) -> Any: ...

    def fetchall(self) -> list[Any]: ...

    def close(self) -> None: ...

    @property
    def get(self) -> Any:
        """The only value of the only row, or None without a row."""


class Database:
    def __init__(self, disk: Disk, supervisor: Supervisor) -> None:
        self._disk = disk
        self._supervisor = supervisor
        self._waiting: list[Callable[[], None]] = []
        self._syncing = self._wanted = False
        self._spare_timer: asyncio.TimerHandle | None = None
        supervisor.on_stop(disk.close)
        self.connection = disk.open()
        self.execute: Callable[..., Rows] = self.connection.execute
        self.execute_many = self.connection.executemany
        if formats.stored_format(self.connection) == formats.BLANK:
            self.execute(
                f"BEGIN; {SCHEMA} PRAGMA application_id = {formats.APPLICATION_ID};"
                f"PRAGMA user_version = {formats.CURRENT}; COMMIT;"
            )
        self.execute("BEGIN")

    def commit(self) -> None:
        self.execute("COMMIT; BEGIN")

    def count_changes(self, sql: str, rows: Iterable[Sequence[Any]]) -> int:
        """Run a write for each row, and give the rows that it changed, without its triggers'."""
        changed, changes = 0, self.connection.changes

        def counting() -> Iterator[Sequence[Any]]:
            nonlocal changed
            for row in rows:
                yield row
                changed += changes()

        self.execute_many(sql, counting())
        return changed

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
        self.commit()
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
