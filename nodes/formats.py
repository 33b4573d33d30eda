"""Storage formats: which one a database has, and the migrations from each to the next.

A change to anything that is stored needs a migration here, and a new fixture (docs/upgrades.md).
"""

import logging
import sqlite3
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from quorlite.protocol.errors import StartupError

if TYPE_CHECKING:
    import sqlite_utils

log = logging.getLogger("quorlite")

APPLICATION_ID = int.from_bytes(b"Qrlt")
BLANK = 0


def _add_expiry(database: "sqlite_utils.Database") -> None:
    database.execute(
        "CREATE TABLE timers (id INTEGER PRIMARY KEY AUTOINCREMENT, key BLOB, shard INTEGER, "
        "version INTEGER, due REAL, UNIQUE (key, shard))"
    )
    database.execute("CREATE INDEX timers_by_due ON timers (due)")
    # A node that has never had a vote has no tables of rows.
    if database["rows_1"].exists():
        for table in ("rows_1", "history_1"):
            database.execute(f"ALTER TABLE {table} ADD c2 REAL COLLATE BINARY DEFAULT NULL")
        columns = [[affinity, "BINARY", None] for affinity in ("TEXT", "TEXT", "REAL")]
        definition = msgspec.msgpack.encode([1, columns, [], 0])
        database.execute("UPDATE tables SET definition = ? WHERE id = 1", [definition])


# The first leads from format 1 to format 2, and so on.
MIGRATIONS: list[Callable[["sqlite_utils.Database"], None]] = [_add_expiry]


def current_format() -> int:
    return 1 + len(MIGRATIONS)


def stored_format(connection: sqlite3.Connection) -> int:
    """The database's format, or BLANK. Refuses one that this version cannot use."""
    (application,) = connection.execute("PRAGMA application_id").fetchone()
    (stored,) = connection.execute("PRAGMA user_version").fetchone()
    if application == 0 and not connection.execute("SELECT 1 FROM sqlite_master").fetchall():
        return BLANK
    if application != APPLICATION_ID or stored < 1:
        raise StartupError("The data directory holds a database that is not Quorlite's.")
    if stored > current_format():
        raise StartupError(
            f"The data directory has storage format {stored}, and this version of "
            f"Quorlite reads format {current_format()}; upgrade Quorlite."
        )
    return int(stored)


def open_untouched(path: Path) -> sqlite3.Connection:
    """For a database that nobody is writing. Its write-ahead log is read and left as it is."""
    # Read-only mode alone would create the log and its index, or rebuild the index on disk.
    if not Path(f"{path}-wal").exists():
        option = "&immutable=1"
    else:
        option = "&readonly_shm=1" if Path(f"{path}-shm").exists() else ""
    return sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro{option}", uri=True)


def migrate(connection: sqlite3.Connection, stored: int) -> None:
    """In one transaction, so that a crash leaves what the earlier version can still open."""
    # Only here, since it imports pandas where that is installed.
    import sqlite_utils

    log.info("upgrading the storage from format %d to %d", stored, current_format())
    database = sqlite_utils.Database(connection, recursive_triggers=False, execute_plugins=False)
    connection.execute("BEGIN IMMEDIATE")
    try:
        with connection:
            connection.set_authorizer(_all_but_commit)
            try:
                for migration in MIGRATIONS[stored - 1 :]:
                    migration(database)
            finally:
                connection.set_authorizer(None)
            connection.execute(f"PRAGMA user_version = {current_format()}")
    except sqlite3.Error as failure:
        raise StartupError(
            f"The data directory could not be upgraded to storage format {current_format()}: "
            f"{failure}. It still has format {stored}, and all of its data."
        ) from failure


def _all_but_commit(action: int, *_: str | None) -> int:
    return sqlite3.SQLITE_DENY if action == sqlite3.SQLITE_TRANSACTION else sqlite3.SQLITE_OK
