"""This is Quorlite's Python client, and docs/python.md is its manual.

The client is written once, as coroutines over a transport. The asyncio API is those coroutines. The
blocking API runs them over a transport that never suspends, so it needs no event loop and disturbs
none. It may import `protocol`, and each of its parts imports only those listed before it.

    _wire       Builds requests and parses answers, with no sockets involved.
    _transport  Gets a request answered by some node.
    _core       Implements every operation, as coroutines.
    _blocking   Runs those coroutines without an event loop.
    _local      Starts a cluster of real processes on this machine.
    dbapi       Stands in for `sqlite3`.
    dask        Reads and writes Dask's collections.
    django, peewee, sqlalchemy
                Fit the DB-API to those frameworks.
"""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from quorlite._blocking.database import Database, connect
from quorlite._blocking.lease import Lease
from quorlite._blocking.lock import Lock
from quorlite._blocking.transaction import Transaction
from quorlite._blocking.transactional import transactional
from quorlite._blocking.watch import Watch
from quorlite._core.database import AsyncDatabase, connect_async
from quorlite._core.lease import AsyncLease
from quorlite._core.lock import AsyncLock
from quorlite._core.transaction import AsyncTransaction
from quorlite._core.watch import AsyncWatch, Change, Commit
from quorlite._local.cluster import LocalCluster, local_cluster
from quorlite._transport.router import OutcomeUnknown
from quorlite._wire.answers import AtomicResult, Item, SqlResult
from quorlite._wire.streams import RowStream
from quorlite._wire.values import RawJSON
from quorlite.protocol.errors import (
    BadRequest,
    Cancelled,
    CheckFailed,
    Conflict,
    ConstraintViolation,
    DataLost,
    Deadlock,
    DiskFull,
    Forbidden,
    LockNotAvailable,
    NotFound,
    Overloaded,
    QuorliteError,
    RolledBack,
    SnapshotTooOld,
    SqlError,
    StartupError,
    TooLarge,
    TransactionExpired,
    Unauthorized,
    Unavailable,
    UnknownTransaction,
    Unsupported,
)

if TYPE_CHECKING:
    from quorlite import dbapi
else:

    def __getattr__(name: str) -> ModuleType:
        """Import `dbapi` on first use. It loads Python's `sqlite3`, which a node must never do."""
        if name != "dbapi":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return import_module("quorlite.dbapi")


__all__ = [
    "AsyncDatabase",
    "AsyncLease",
    "AsyncLock",
    "AsyncTransaction",
    "AsyncWatch",
    "AtomicResult",
    "BadRequest",
    "Cancelled",
    "Change",
    "CheckFailed",
    "Commit",
    "Conflict",
    "ConstraintViolation",
    "DataLost",
    "Database",
    "Deadlock",
    "DiskFull",
    "Forbidden",
    "Item",
    "Lease",
    "LocalCluster",
    "Lock",
    "LockNotAvailable",
    "NotFound",
    "OutcomeUnknown",
    "Overloaded",
    "QuorliteError",
    "RawJSON",
    "RolledBack",
    "RowStream",
    "SnapshotTooOld",
    "SqlError",
    "SqlResult",
    "StartupError",
    "TooLarge",
    "Transaction",
    "TransactionExpired",
    "Unauthorized",
    "Unavailable",
    "UnknownTransaction",
    "Unsupported",
    "Watch",
    "connect",
    "connect_async",
    "dbapi",
    "local_cluster",
    "transactional",
]
