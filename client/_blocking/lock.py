"""Implements the blocking client's lock, which a background thread renews."""

from typing import Self

from quorlite._blocking.lease import ThreadHolder
from quorlite._blocking.transaction import Transaction
from quorlite._core.lock import Acquisition, BaseLock
from quorlite._transport.blocking import run_inline


class Lock(BaseLock, ThreadHolder[Acquisition]):
    """Excludes every other holder of the same key, on any machine.

    It is made by `Database.lock`, and is for one thread at a time. A background thread keeps it
    from expiring.
    """

    def acquire(self, timeout: float | None = None) -> bool:
        """Wait for the lock, for at most `timeout` seconds if given, and say if it was taken."""
        if acquisition := run_inline(self._acquire(timeout)):
            self._keep(acquisition)
        return acquisition is not None

    def check(self, txn: "Transaction") -> None:
        """Let the transaction commit only while this lock is held, or else raise `CheckFailed`."""
        run_inline(self._current().check(txn._core))

    def __enter__(self) -> Self:
        self.acquire()
        return self
