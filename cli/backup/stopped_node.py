"""Reads the data directory of a node that is not running, without changing a byte of it."""

import fcntl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import apsw
import msgspec

from quorlite.cli.common.failure import Failure
from quorlite.nodes import formats
from quorlite.nodes.database import Database
from quorlite.nodes.directory import DATABASE_FILE, DataDirectory
from quorlite.nodes.history import History
from quorlite.nodes.readable_rows import UNREADABLE, is_sound
from quorlite.nodes.store import stored_marks
from quorlite.nodes.tables import StoredTable
from quorlite.protocol.catalog import Catalog, Table
from quorlite.protocol.errors import StartupError
from quorlite.protocol.items import Change, Item, Row, Span, Values
from quorlite.protocol.messages import LossKind
from quorlite.replication.counters import stored_counters


class _ReadOnlyDatabase(Database):
    def __init__(self, connection: apsw.Connection) -> None:
        self.connection = connection
        self.execute = connection.execute


class _HistoryByKey(History):
    """Reads the history of storage format 2, which has no chains."""

    def read(self, item: Item, current: int, at: int) -> Values | None:
        stored: Values | None = self._database.execute(
            f"SELECT {self._fields} FROM {self._name} WHERE key = ? AND shard = ? "
            "AND version <= ? ORDER BY version DESC LIMIT 1",
            (item.key, item.shard, at),
        ).fetchone()
        return stored


class StoppedNode:
    """Gives the catalog, marks and rows that a stopped node's directory holds."""

    def __init__(self, directory: Path, cleanup: ExitStack) -> None:
        self.directory = directory
        if not (directory / DATABASE_FILE).is_file():
            raise Failure(f"{directory} has no {DATABASE_FILE}; give a node's data directory.")
        self._lock(cleanup)
        with self._reading():
            file, lacks_commits = DataDirectory(directory).latest_state(cleanup)
            database = self._database = _ReadOnlyDatabase(cleanup.enter_context(file.connection()))
            stored = file.format or file.damage
            catalog = database.recall("catalog", Catalog) if stored else None
            if catalog is None:
                raise Failure(f"{directory} has never joined a cluster; leave it out.")
            self.catalog = catalog
            self.complete = stored_marks(database, "complete")
            if file.format >= formats.FIRST_WITH_CHECKSUMS:
                # A shard that lacks a row would give a snapshot that never was.
                lacking = "SELECT DISTINCT shard FROM losses WHERE kind IN (?, ?)"
                for (shard,) in database.execute(
                    lacking, (LossKind.ROW.value, LossKind.TABLE.value)
                ):
                    del self.complete[shard]
            self.horizon = stored_marks(database, "horizon")
            (logged,) = database.execute("SELECT max(version) FROM log").fetchone()
            clock = database.recall("clock", int)
            # The highest id that it knows to have been written under each counter.
            self.written_ids = {n: each.written for n, each in stored_counters(database).items()}
            self.on_council = clock is not None
            self.latest_version = max(logged or 0, clock or 0, *self.complete.values())
            listed = database.execute("SELECT definition FROM tables")
            tables = (msgspec.msgpack.decode(table, type=Table) for (table,) in listed)
            history = _HistoryByKey if file.format == formats.OLDEST else History
            self._tables = {table.id: StoredTable(database, table, history) for table in tables}
            names = (f"{kind}_{table}" for table in self._tables for kind in ("rows", "history"))
            if lacks_commits and not all(is_sound(database.connection, name) for name in names):
                raise Failure(f"{directory} has a damaged write-ahead log; leave it out.")

    def has(self, shard: int, version: int) -> bool:
        """Say whether the directory can show a shard as of this version."""
        return self.complete[shard] > 0 and self.horizon[shard] <= version <= self.complete[shard]

    def stores(self, table: int) -> bool:
        return table in self._tables

    def read(self, item: Item, version: int) -> Row:
        with self._reading():
            return self._tables[item.table].read(item, version)

    def scan(self, table: int, version: int | None) -> Iterator[Change]:
        with self._reading():
            yield from self._tables[table].scan(Span(table), False, version)

    def _lock(self, cleanup: ExitStack) -> None:
        """Keep the node from starting meanwhile. A copied directory may have no lock file."""
        with suppress(FileNotFoundError):
            lock = cleanup.enter_context((self.directory / "lock").open())
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Failure(f"A node is running on {self.directory}; stop it first.") from None

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except StartupError as error:
            raise Failure(f"{self.directory}: {error}") from None
        except (*UNREADABLE, msgspec.DecodeError) as error:
            raise Failure(f"{self.directory} cannot be read ({error}); leave it out.") from error
