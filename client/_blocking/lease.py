"""Implements the blocking client's lease, which a background thread renews."""

import threading
from contextlib import nullcontext, suppress
from typing import Self

from quorlite._core.lease import BaseLease, Grant, Held, Holder
from quorlite._transport.blocking import run_inline
from quorlite.protocol.errors import QuorliteError


class ThreadHolder(Holder[Held]):
    """Renews a grant in a background thread."""

    def _keep(self, grant: Held) -> None:
        released = self._released = threading.Event()

        def keep_renewing() -> None:
            while grant.needs_renewal and not released.wait(grant.seconds_until_renewal()):
                run_inline(grant.renew())

        threading.Thread(target=keep_renewing, daemon=True).start()

    def release(self) -> None:
        """Give it up and delete its keys, or raise `CheckFailed` if it had been lost."""
        self._current()
        self._released.set()
        run_inline(self._release())

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with suppress(QuorliteError) if error_type else nullcontext():
            self.release()


class Lease(BaseLease, ThreadHolder[Grant]):
    """Keeps the keys that are put with it, until it is released or this process dies.

    It is made by `Database.lease`.
    """

    def acquire(self) -> None:
        """Start the lease, and its renewals."""
        self._keep(run_inline(self._acquire()))

    def __enter__(self) -> Self:
        self.acquire()
        return self
