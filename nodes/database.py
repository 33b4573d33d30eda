"""Holds a node's SQLite database, and the one way in which anything becomes durable.

All changes join one open SQLite transaction, in the order they were made, and a sync commits
all of them. A crash therefore loses a suffix of the changes and never one from the middle: no
prepare survives the apply that freed its locks. One fsync serves everyone who was waiting.
"""

import asyncio
import logging
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Protocol, TypeVar

import apsw
import msgspec

from quorlite.nodes import spare_schema, sqlite
from quorlite.protocol import limits
from quorlite.protocol.runtime import Disk
from quorlite.protocol.supervisor import Supervisor, fulfil

log = logging.getLogger("quorlite")

Fact = TypeVar("Fact")

# The fact that counts commits, by which a database shows that it has lost none.
COMMITS = "commits"
# The fact that names the SQLite which last ran here, and computed the expression indexes.
SQLITE_BUILD = "sqlite"


def recall(connection: apsw.Connection, name: str, kind: type[Fact]) -> Fact | None:
    found = connection.execute("SELECT value FROM facts WHERE name = ?", (name,)).get
    return msgspec.msgpack.decode(found, type=kind) if found else None


def recall_all(connection: apsw.Connection, prefix: str, kind: type[Fact]) -> dict[str, Fact]:
    """Read the facts whose names have a prefix, by the rest of their names."""
    found: Iterable[Any] = connection.execute(
        "SELECT name, value FROM facts WHERE name GLOB ?", (f"{prefix}*",)
    )
    return {name[len(prefix) :]: msgspec.msgpack.decode(fact, type=kind) for name, fact in found}


def remember(connection: apsw.Connection, name: str, fact: object, table: str = "facts") -> None:
    connection.execute(f"REPLACE INTO {table} VALUES (?, ?)", (name, msgspec.msgpack.encode(fact)))


class Cursor(Protocol):
    """Types APSW's cursor loosely, for callers who know which types their own tables hold."""

    def __iter__(self) -> Iterator[Any]: ...

    def fetchone(self) -> Any: ...

    def fetchall(self) -> list[Any]: ...

    def close(self) -> None: ...

    @property
    def get(self) -> Any:
        """Return the only value of the only row, or None without a row."""


class Database:
    """Keeps one SQLite transaction open, and commits and fsyncs it for whoever is waiting."""

    def __init__(self, disk: Disk, supervisor: Supervisor) -> None:
        self._disk = disk
        self._supervisor = supervisor
        self._waiting: list[Callable[[], None]] = []
        self._syncing = self._wanted = False
        self._last_sync_seconds = 0.0
        self._sync_began: float | None = None
        self._spare_timer: asyncio.TimerHandle | None = None
        supervisor.on_stop(lambda: disk.close(supervisor.failure is not None))
        self.connection = disk.open()
        self.execute: Callable[..., Cursor] = self.connection.execute
        self.execute_many = self.connection.executemany
        self.commits = self.recall(COMMITS, int) or 0
        self._committing = False
        self._schema_version = 0
        # After an error has rolled the transaction back, each later change would commit by itself.
        self.connection.set_commit_hook(lambda: not self._committing)
        self.execute("BEGIN")
        if (build := self.recall(SQLITE_BUILD, str)) != sqlite.BUILD:
            if build:
                log.info("SQLite has changed from %s to %s", build, sqlite.BUILD)
            self.remember(SQLITE_BUILD, sqlite.BUILD)

    def commit(self, checkpoint: bool = False) -> None:
        """Let other connections see every change so far. That does not make them durable.

        With `checkpoint`, the next sync also takes them from the write-ahead log to the database.
        """
        if self.connection.txn_state() == apsw.SQLITE_TXN_WRITE:
            if (version := self.execute("PRAGMA schema_version").get) != self._schema_version:
                self._schema_version = version
                spare_schema.store(self.connection)
            self.commits += 1
            self.remember(COMMITS, self.commits)
        self._committing = True
        try:
            if checkpoint:
                self.execute("COMMIT; PRAGMA wal_checkpoint; BEGIN").fetchall()
            else:
                self.execute("COMMIT; BEGIN")
        finally:
            self._committing = False

    def recall(self, name: str, kind: type[Fact]) -> Fact | None:
        """Read a named value from the `facts` table, or None if there is none."""
        return recall(self.connection, name, kind)

    def remember(self, name: str, fact: object, with_spare: bool = False) -> None:
        """Store a named value in the `facts` table.

        `with_spare` keeps a copy on another page, for a fact without which no row could be served.
        """
        remember(self.connection, name, fact)
        if with_spare:
            remember(self.connection, name, fact, "spare_facts")

    def forget(self, name: str) -> None:
        for table in ("facts", "spare_facts"):
            self.execute(f"DELETE FROM {table} WHERE name = ?", (name,))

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

    @property
    def sync_seconds(self) -> float:
        """Return how long the latest sync took, or one that has stalled has taken so far."""
        began = self._sync_began
        running = 0 if began is None else self._supervisor.loop.time() - began
        return max(self._last_sync_seconds, running)

    def _hurry(self) -> None:
        self._wanted = True
        if not self._syncing:
            self._syncing = True
            self._supervisor.soon(self._sync)

    def _sync(self) -> None:
        """Commit the open transaction and start the fsync, on behalf of all who wait so far."""
        if self._spare_timer:
            self._spare_timer.cancel()
        self._wanted, self._spare_timer = False, None
        served, self._waiting = self._waiting, []
        self.commit()
        self._sync_began = began = self._supervisor.loop.time()
        finish = partial(self._finish, served, self.commits, began)
        self._disk.sync(lambda failure: self._supervisor.run(finish, failure))

    def _finish(
        self, served: list[Callable[[], None]], commits: int, began: float, failure: OSError | None
    ) -> None:
        if failure:
            raise failure
        self._last_sync_seconds, self._sync_began = self._supervisor.loop.time() - began, None
        # Before any answer leaves, so that every vote is counted there.
        self._disk.note_synced(commits)
        for callback in served:
            callback()
        if self._wanted:
            self._supervisor.soon(self._sync)
        else:
            self._syncing = False
