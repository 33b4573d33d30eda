"""Quorlite's Python client. docs/python.md is its manual.

The client is written once, as coroutines over a transport (`_database`, `_transaction`, `_router`).
The asyncio API is those coroutines. The blocking API (`_blocking`) runs them over a transport that
never suspends, so it needs no event loop and disturbs none.
"""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from quorlite._answers import AtomicResult, Item, SqlResult
from quorlite._blocking import Database, Transaction, connect
from quorlite._database import AsyncDatabase, connect_async
from quorlite._local_cluster import LocalCluster, local_cluster
from quorlite._lock import AsyncLock, Lock
from quorlite._router import OutcomeUnknown
from quorlite._transaction import AsyncTransaction
from quorlite._transactional import transactional
from quorlite._values import RawJSON
from quorlite._watch import AsyncWatch, Change, Commit, Watch
from quorlite.protocol.errors import (
    BadRequest,
    Cancelled,
    CheckFailed,
    Conflict,
    ConstraintViolation,
    DataLost,
    Deadlock,
    Forbidden,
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
    "Forbidden",
    "Item",
    "LocalCluster",
    "Lock",
    "NotFound",
    "OutcomeUnknown",
    "Overloaded",
    "QuorliteError",
    "RawJSON",
    "RolledBack",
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
