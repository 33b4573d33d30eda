"""Implements the blocking client's lock, which a background thread renews."""

import threading
from contextlib import nullcontext, suppress
from typing import Self

from quorlite._blocking.transaction import Transaction
from quorlite._core.lock import Acquisition, BaseLock
from quorlite._transport.blocking import run_inline
from quorlite.protocol.errors import QuorliteError


class Lock(BaseLock):
    """Excludes every other holder of the same key, on any machine.

    It is made by `Database.lock`, and is for one thread at a time. A background thread keeps it
    from expiring.
    """

    def acquire(self, timeout: float | None = None) -> bool:
        """Wait for the lock, for at most `timeout` seconds if given, and say if it was taken."""
        if acquisition := run_inline(self._acquire(timeout)):
            self._released = threading.Event()
            threading.Thread(
                target=self._keep_renewing, args=(acquisition, self._released), daemon=True
            ).start()
        return acquisition is not None

    def release(self) -> None:
        """Release the lock, or raise `CheckFailed` if it had been lost."""
        self._current()
        self._released.set()
        run_inline(self._release())

    def check(self, txn: "Transaction") -> None:
        """Let the transaction commit only while this lock is held, or else raise `CheckFailed`."""
        run_inline(self._current().check(txn._core))

    def __enter__(self) -> Self:
        self.acquire()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with suppress(QuorliteError) if error_type else nullcontext():
            self.release()

    def _keep_renewing(self, acquisition: Acquisition, released: threading.Event) -> None:
        while acquisition.needs_renewal and not released.wait(acquisition.seconds_until_renewal()):
            run_inline(acquisition.renew())
