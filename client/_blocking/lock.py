"""The blocking lock, which a thread of its own renews."""

import threading
from contextlib import nullcontext, suppress
from typing import Self

from quorlite._blocking.transaction import Transaction
from quorlite._core.lock import BaseLock, Tenure
from quorlite._transport.blocking import run_inline
from quorlite.protocol.errors import QuorliteError


class Lock(BaseLock):
    """Made by `Database.lock`, for one thread at a time. Another thread keeps it from expiring."""

    def acquire(self, timeout: float | None = None) -> bool:
        """Wait for the lock, for at most `timeout` seconds if given, and say if it was taken."""
        if tenure := run_inline(self._take(timeout)):
            self._released = threading.Event()
            threading.Thread(target=self._keep, args=(tenure, self._released), daemon=True).start()
        return tenure is not None

    def release(self) -> None:
        """Raises `CheckFailed` if the lock had been lost."""
        self._acquired()
        self._released.set()
        run_inline(self._give_back())

    def check(self, txn: "Transaction") -> None:
        """Let the transaction commit only while this lock is held. Else raise `CheckFailed`."""
        run_inline(self._acquired().check(txn._core))

    def __enter__(self) -> Self:
        self.acquire()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with suppress(QuorliteError) if error_type else nullcontext():
            self.release()

    def _keep(self, tenure: Tenure, released: threading.Event) -> None:
        while tenure.is_renewed and not released.wait(tenure.seconds_until_renewal()):
            run_inline(tenure.renew())
