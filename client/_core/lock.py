"""Implements a lock as a key on a lease of its own, so that renewals leave the key alone.

The version of the holder's write is its fencing token.
"""

import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, Self

from quorlite._core.lease import AsyncHolder, Grant, Holder
from quorlite._core.transaction import AsyncTransaction, State
from quorlite._core.watch import AsyncWatch
from quorlite._transport.router import Router
from quorlite._wire import requests
from quorlite._wire.answers import Item, item_in
from quorlite._wire.values import RawJSON, encode
from quorlite.protocol.answers.data import Entry
from quorlite.protocol.errors import CheckFailed, NotFound, QuorliteError, SnapshotTooOld


class Acquisition(Grant):
    """Takes, renews and releases the lock for one holder, which the key's lease identifies."""

    def __init__(self, router: Router, key: str, ttl: float) -> None:
        super().__init__(router, ttl)
        self.token = 0
        self._key = key

    async def acquire(self, value: RawJSON, timeout: float | None) -> bool:
        give_up = math.inf if timeout is None else time.monotonic() + timeout
        absent = {"op": "check", "key": self._key, "version": 0}
        put = requests.put_op(self._key, value, None, lease=self.name)
        while True:
            with suppress(CheckFailed, SnapshotTooOld):
                if await self._until_free(give_up):
                    self.token = await self.start([absent, put])
                    return True
                return False

    async def end(self) -> None:
        try:
            entry, _ = await self._revoke_after(
                [{"op": "get", "key": self._key, "for_update": True}]
            )
        except CheckFailed:
            raise self._loss() from None
        if entry.get("lease") != self.name:
            raise self._loss()

    async def check(self, txn: AsyncTransaction) -> None:
        """Check that the lock is held now, and again when the transaction commits.

        The transaction reads the key only then. Its read lock would otherwise keep a paused
        holder's lock from expiring.
        """

        async def verify(read: Callable[[], Awaitable[Item | None]]) -> None:
            try:
                self._check_owned(await read())
            except QuorliteError as error:
                if txn._state is State.OPEN:
                    await txn._fail(error)
                raise

        def read_at_commit() -> Awaitable[Item | None]:
            # A snapshot may be from before the lock was taken.
            return self._read() if txn._reads_a_snapshot else txn.get_item(self._key)

        # This comes before any wait, so that a commit which starts meanwhile cannot overtake it.
        txn._commit_checks.append(partial(verify, read_at_commit))
        await txn._open()
        await verify(self._read)

    async def _check_still_wanted(self) -> None:
        self._check_owned(await self._read(urgently=True))

    async def _until_free(self, give_up: float) -> bool:
        """Wait until the key is absent or is deleted, and say whether that was before `give_up`."""
        watch = await AsyncWatch(self.router, self._key, None, None)
        if await self._read(as_of=watch.version) is None:
            return True
        while (left := give_up - time.monotonic()) > 0:
            commit = await watch.poll(left)
            if commit and any(c.key == self._key and c.deleted for c in commit.changes):
                return True
        return False

    async def _read(self, *, urgently: bool = False, as_of: int | None = None) -> Item | None:
        """Read the key. If `urgently`, it does not queue, and soon leaves a silent node."""
        call = self._call_urgently if urgently else self.router.call
        with suppress(NotFound):
            return item_in(await call(requests.get(self._key, False, as_of), Entry))
        return None

    def _check_owned(self, item: Item | None) -> None:
        if item is None or item.lease != self.name:
            raise self._loss()

    def _loss(self) -> CheckFailed:
        """Note that the lock is lost, and return the error that says so."""
        self.lost = True
        return CheckFailed(
            f"The lock {self._key!r} was lost: it expired, or its key was changed. Another "
            "may have held it since."
        )


class BaseLock(Holder[Acquisition]):
    """Holds what `Lock` and `AsyncLock` share, which is everything but the renewal loop."""

    def __init__(self, router: Router, key: str, value: Any, ttl: float) -> None:
        super().__init__(router, ttl, f"The lock {key!r}")
        # A value that cannot be stored is refused now, and not after a long wait.
        self._key, self._value = key, RawJSON(encode(value).decode())

    @property
    def token(self) -> int:
        """Return the fencing token, which is higher than that of every earlier holder."""
        return self._current().token

    async def _acquire(self, timeout: float | None) -> Acquisition | None:
        self._check_not_held()
        acquisition = Acquisition(self._router, self._key, self._ttl)
        if not await acquisition.acquire(self._value, timeout):
            return None
        self._grant = acquisition
        return acquisition


class AsyncLock(BaseLock, AsyncHolder[Acquisition]):
    """Offers the methods of `Lock` to asyncio. A background task keeps it from expiring."""

    async def acquire(self, timeout: float | None = None) -> bool:
        if acquisition := await self._acquire(timeout):
            self._keep(acquisition)
        return acquisition is not None

    async def check(self, txn: AsyncTransaction) -> None:
        await self._current().check(txn)

    async def __aenter__(self) -> Self:
        await self.acquire()
        return self
