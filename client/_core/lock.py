"""Implements a lock as a key with a ttl, which its holder keeps rewriting.

The version of the holder's first write is its fencing token.
"""

import math
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, Self, TypeVar

from quorlite._core.transaction import AsyncTransaction, State
from quorlite._core.watch import AsyncWatch
from quorlite._transport.nodes import SILENCE_SECONDS
from quorlite._transport.router import Router
from quorlite._wire import requests
from quorlite._wire.answers import Item, item_in
from quorlite._wire.exchange import Request
from quorlite._wire.values import encode
from quorlite.protocol.answers import Empty
from quorlite.protocol.answers.data import Entry, Written
from quorlite.protocol.errors import (
    BadRequest,
    CheckFailed,
    NotFound,
    QuorliteError,
    SnapshotTooOld,
)

if TYPE_CHECKING:
    import asyncio

DEFAULT_TTL_SECONDS = 10.0
RENEWALS_PER_TTL = 3
RETRY_SECONDS = 0.1
# A sign of life is awaited for this fraction of the ttl. A node is left after three such waits.
SILENCE_FRACTION = 1 / 15

Shape = TypeVar("Shape")


class Acquisition:
    """Takes, renews and releases the lock for one holder.

    The key's value is a random id, which tells this holder from every other.
    """

    def __init__(self, router: Router, key: str, ttl: float) -> None:
        self.token = 0
        # The ttl runs from a commit, which is after its request was sent.
        self.safe_until = -math.inf
        self.lost = False
        self._router, self._key, self._ttl = router, key, ttl
        self._value = {"holder": secrets.token_hex(16)}

    async def acquire(self, timeout: float | None) -> bool:
        give_up = math.inf if timeout is None else time.monotonic() + timeout
        while True:
            with suppress(CheckFailed, SnapshotTooOld):
                if await self._until_free(give_up):
                    self.token = await self._write(0)
                    return True
                return False

    @property
    def needs_renewal(self) -> bool:
        """Say whether renewals should go on."""
        return not (self.lost or self._router.closed)

    def seconds_until_renewal(self) -> float:
        due = self.safe_until - self._ttl * (1 - 1 / RENEWALS_PER_TTL)
        return max(due - time.monotonic(), min(self._ttl / RENEWALS_PER_TTL, RETRY_SECONDS))

    async def renew(self) -> None:
        # A renewal that fails is tried again in time, and `held` tells if none gets through.
        with suppress(QuorliteError):
            await self._write_if_owned(self._write)

    async def release(self) -> None:
        self.safe_until = -math.inf
        await self._write_if_owned(self._delete)

    async def check(self, txn: AsyncTransaction) -> None:
        """Check that the lock is held now, and again when the transaction commits.

        The transaction reads the key only then, because its read lock would hold up renewals.
        """

        async def verify(read: Callable[[], Awaitable[Item | None]]) -> None:
            try:
                self._owned_version(await read())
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

    async def _until_free(self, give_up: float) -> bool:
        """Wait until the key is absent or is deleted, and say whether that was before `give_up`."""
        watch = await AsyncWatch(self._router, self._key, None, None)
        if await self._read(as_of=watch.version) is None:
            return True
        while (left := give_up - time.monotonic()) > 0:
            commit = await watch.poll(left)
            if commit and any(c.key == self._key and c.deleted for c in commit.changes):
                return True
        return False

    async def _write(self, version: int) -> int:
        sent = time.monotonic()
        put = requests.write("PUT", self._key, encode(self._value), version, None, self._ttl)
        version = (await self._call_urgently(put, Written)).version
        self.safe_until = sent + self._ttl
        return version

    async def _write_if_owned(self, write: Callable[[int], Awaitable[object]]) -> None:
        """Call `write` with the key's current version, or raise if the lock has been lost."""
        while True:
            # Read afresh, since a renewal whose answer was lost may have changed the version.
            version = self._owned_version(await self._read(urgently=True))
            with suppress(CheckFailed):
                await write(version)
                return

    async def _read(self, *, urgently: bool = False, as_of: int | None = None) -> Item | None:
        """Read the key. If `urgently`, it does not queue, and soon leaves a silent node."""
        call = self._call_urgently if urgently else self._router.call
        with suppress(NotFound):
            return item_in(await call(requests.get(self._key, False, as_of), Entry))
        return None

    async def _delete(self, version: int) -> None:
        await self._router.call(requests.write("DELETE", self._key, None, version, None), Empty)

    async def _call_urgently(self, request: Request, shape: type[Shape]) -> Shape:
        """Send a request, and leave a frozen node while there is time to renew through another."""
        silence = min(self._ttl * SILENCE_FRACTION, SILENCE_SECONDS)
        return await self._router.call_unqueued(request._replace(silence_seconds=silence), shape)

    def _owned_version(self, item: Item | None) -> int:
        """Return the item's version if this holder wrote it, and otherwise raise `CheckFailed`."""
        if item is None or item.value != self._value:
            self.lost = True
            raise CheckFailed(
                f"The lock {self._key!r} was lost: it expired, or its key was changed. Another "
                "may have held it since."
            )
        return item.version


class BaseLock:
    """Holds what `Lock` and `AsyncLock` share, which is everything but the renewal loop."""

    def __init__(self, router: Router, key: str, ttl: float) -> None:
        if not (isinstance(ttl, int | float) and ttl > 0):
            raise BadRequest(f"ttl must be a positive number of seconds, not {ttl!r}.")
        self._router, self._key, self._ttl = router, key, ttl
        self._acquisition: Acquisition | None = None

    @property
    def token(self) -> int:
        """Return the fencing token, which is higher than that of every earlier holder."""
        return self._current().token

    @property
    def held(self) -> bool:
        """Say whether the lock cannot have expired yet, by this machine's monotonic clock."""
        acquisition = self._acquisition
        return (
            acquisition is not None
            and not acquisition.lost
            and time.monotonic() < acquisition.safe_until
        )

    def _current(self) -> Acquisition:
        if self._acquisition is None:
            raise BadRequest(f"The lock {self._key!r} has not been acquired.")
        return self._acquisition

    async def _acquire(self, timeout: float | None) -> Acquisition | None:
        if self._acquisition:
            raise BadRequest(f"The lock {self._key!r} is already acquired; release it first.")
        acquisition = Acquisition(self._router, self._key, self._ttl)
        if not await acquisition.acquire(timeout):
            return None
        self._acquisition = acquisition
        return acquisition

    async def _release(self) -> None:
        acquisition, self._acquisition = self._current(), None
        await acquisition.release()


class AsyncLock(BaseLock):
    """Offers the methods of `Lock` to asyncio. A background task keeps it from expiring."""

    _renewer: "asyncio.Task[None]"

    async def acquire(self, timeout: float | None = None) -> bool:
        import asyncio

        if acquisition := await self._acquire(timeout):
            self._renewer = asyncio.create_task(self._keep_renewing(acquisition))
        return acquisition is not None

    async def release(self) -> None:
        self._current()
        self._renewer.cancel()
        await self._release()

    async def check(self, txn: AsyncTransaction) -> None:
        await self._current().check(txn)

    async def __aenter__(self) -> Self:
        await self.acquire()
        return self

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with suppress(QuorliteError) if error_type else nullcontext():
            await self.release()

    async def _keep_renewing(self, acquisition: Acquisition) -> None:
        while acquisition.needs_renewal:
            await self._router.transport.sleep(acquisition.seconds_until_renewal())
            await acquisition.renew()
