"""A lock: a key with a ttl, which its holder keeps rewriting. Its first version is the token."""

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
# This share of the ttl is waited for a sign of life. A node is given up on after three such waits.
SILENCE_SHARE = 1 / 15

Shape = TypeVar("Shape")


class Tenure:
    """One attempt to hold the lock. The key's value tells it from every other."""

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
    def is_renewed(self) -> bool:
        return not (self.lost or self._router.closed)

    def seconds_until_renewal(self) -> float:
        due = self.safe_until - self._ttl * (1 - 1 / RENEWALS_PER_TTL)
        return max(due - time.monotonic(), min(self._ttl / RENEWALS_PER_TTL, RETRY_SECONDS))

    async def renew(self) -> None:
        # A renewal that fails is tried again in time, and `held` tells if none gets through.
        with suppress(QuorliteError):
            await self._if_ours(self._write)

    async def release(self) -> None:
        self.safe_until = -math.inf
        await self._if_ours(self._delete)

    async def check(self, txn: AsyncTransaction) -> None:
        """Look now, and again as the transaction commits. Its read lock would hold up renewals."""

        async def look(read: Callable[[], Awaitable[Item | None]]) -> None:
            try:
                self._ours(await read())
            except QuorliteError as error:
                if txn._state is State.OPEN:
                    await txn._fail(error)
                raise

        # A snapshot may be from before the lock was taken. This comes before any wait, so that a
        # commit which was started meanwhile cannot overtake it.
        read_at_commit = self._read if txn._read_only else partial(txn.get_item, self._key)
        txn._last_checks.append(partial(look, read_at_commit))
        await txn._open()
        await look(self._read)

    async def _until_free(self, give_up: float) -> bool:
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

    async def _if_ours(self, write: Callable[[int], Awaitable[object]]) -> None:
        while True:
            # Read afresh, since a renewal whose answer was lost may have changed the version.
            version = self._ours(await self._read(urgently=True))
            with suppress(CheckFailed):
                await write(version)
                return

    async def _read(self, *, urgently: bool = False, as_of: int | None = None) -> Item | None:
        call = self._call_urgently if urgently else self._router.call
        with suppress(NotFound):
            return item_in(await call(requests.get(self._key, False, as_of), Entry))
        return None

    async def _delete(self, version: int) -> None:
        await self._router.call(requests.write("DELETE", self._key, None, version, None), Empty)

    async def _call_urgently(self, request: Request, shape: type[Shape]) -> Shape:
        """Leave a frozen node while there is still time to renew through another."""
        silence = min(self._ttl * SILENCE_SHARE, SILENCE_SECONDS)
        return await self._router.call_at_once(request._replace(silence_seconds=silence), shape)

    def _ours(self, item: Item | None) -> int:
        if item is None or item.value != self._value:
            self.lost = True
            raise CheckFailed(
                f"The lock {self._key!r} was lost: it expired, or its key was changed. Another "
                "may have held it since."
            )
        return item.version


class BaseLock:
    def __init__(self, router: Router, key: str, ttl: float) -> None:
        if not (isinstance(ttl, int | float) and ttl > 0):
            raise BadRequest(f"ttl must be a positive number of seconds, not {ttl!r}.")
        self._router, self._key, self._ttl = router, key, ttl
        self._tenure: Tenure | None = None

    @property
    def token(self) -> int:
        """Higher than that of every earlier holder."""
        return self._acquired().token

    @property
    def held(self) -> bool:
        """Whether it cannot have expired yet, by this machine's steady clock."""
        tenure = self._tenure
        return tenure is not None and not tenure.lost and time.monotonic() < tenure.safe_until

    def _acquired(self) -> Tenure:
        if self._tenure is None:
            raise BadRequest(f"The lock {self._key!r} has not been acquired.")
        return self._tenure

    async def _take(self, timeout: float | None) -> Tenure | None:
        if self._tenure:
            raise BadRequest(f"The lock {self._key!r} is already acquired; release it first.")
        tenure = Tenure(self._router, self._key, self._ttl)
        if not await tenure.acquire(timeout):
            return None
        self._tenure = tenure
        return tenure

    async def _give_back(self) -> None:
        tenure, self._tenure = self._acquired(), None
        await tenure.release()


class AsyncLock(BaseLock):
    """`Lock` for asyncio. A task keeps it from expiring."""

    _keeper: "asyncio.Task[None]"

    async def acquire(self, timeout: float | None = None) -> bool:
        import asyncio

        if tenure := await self._take(timeout):
            self._keeper = asyncio.create_task(self._keep(tenure))
        return tenure is not None

    async def release(self) -> None:
        self._acquired()
        self._keeper.cancel()
        await self._give_back()

    async def check(self, txn: AsyncTransaction) -> None:
        await self._acquired().check(txn)

    async def __aenter__(self) -> Self:
        await self.acquire()
        return self

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with suppress(QuorliteError) if error_type else nullcontext():
            await self.release()

    async def _keep(self, tenure: Tenure) -> None:
        while tenure.is_renewed:
            await self._router.transport.sleep(tenure.seconds_until_renewal())
            await tenure.renew()
