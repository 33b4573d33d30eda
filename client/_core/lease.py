"""Keeps a lease alive for as long as its holder lives, so that its keys go when the holder does."""

import math
import secrets
import time
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from typing import Any, Generic, Self, TypeVar

from quorlite._transport.nodes import SILENCE_SECONDS
from quorlite._transport.router import Router
from quorlite._wire import requests
from quorlite._wire.answers import decode_raw
from quorlite._wire.exchange import Request
from quorlite._wire.requests import Op
from quorlite.protocol.answers.data import Committed
from quorlite.protocol.errors import BadRequest, CheckFailed, QuorliteError

DEFAULT_TTL_SECONDS = 10.0
RENEWALS_PER_TTL = 3
RETRY_SECONDS = 0.1
# A sign of life is awaited for this fraction of the ttl. A node is left after three such waits.
SILENCE_FRACTION = 1 / 15

Shape = TypeVar("Shape")


class Grant:
    """Grants, renews and revokes one lease, under a random name."""

    def __init__(self, router: Router, ttl: float) -> None:
        self.name = secrets.token_hex(16)
        # The ttl runs from a commit, which is after its request was sent.
        self.safe_until = -math.inf
        self.lost = False
        self.router, self._ttl = router, ttl

    async def start(self, ops: Sequence[Op] = ()) -> int:
        """Grant the lease in one transaction with these operations, and return its version."""
        return await self._extend([{"op": "grant", "lease": self.name, "ttl": self._ttl}, *ops])

    @property
    def needs_renewal(self) -> bool:
        """Say whether renewals should go on."""
        return not (self.lost or self.router.closed)

    def seconds_until_renewal(self) -> float:
        due = self.safe_until - self._ttl * (1 - 1 / RENEWALS_PER_TTL)
        return max(due - time.monotonic(), min(self._ttl / RENEWALS_PER_TTL, RETRY_SECONDS))

    async def renew(self) -> None:
        # A renewal that fails is tried again in time, and `held` tells if none gets through.
        with suppress(QuorliteError):
            try:
                await self._check_still_wanted()
                await self._extend([{"op": "renew", "lease": self.name}])
            except CheckFailed:
                self.lost = True

    async def end(self) -> None:
        """Delete the lease and its keys, or raise `CheckFailed` if it had been lost."""
        await self._revoke_after([])

    async def _check_still_wanted(self) -> None:
        """Raise `CheckFailed` if the lease has lost its purpose."""

    async def _revoke_after(self, ops: Sequence[Op]) -> Any:
        self.safe_until = -math.inf
        request = requests.atomic([*ops, {"op": "revoke", "lease": self.name}], None)
        return decode_raw((await self.router.call(request, Committed)).results)

    async def _extend(self, ops: Sequence[Op]) -> int:
        sent = time.monotonic()
        committed = await self._call_urgently(requests.atomic(ops, None), Committed)
        self.safe_until = sent + self._ttl
        return committed.version

    async def _call_urgently(self, request: Request, shape: type[Shape]) -> Shape:
        """Send a request, and leave a frozen node while there is time to renew through another."""
        silence = min(self._ttl * SILENCE_FRACTION, SILENCE_SECONDS)
        return await self.router.call_unqueued(request._replace(silence_seconds=silence), shape)


Held = TypeVar("Held", bound=Grant)


class Holder(Generic[Held]):
    """Holds what leases and locks share, whether they block or not: one grant at a time."""

    def __init__(self, router: Router, ttl: float, title: str) -> None:
        if not (isinstance(ttl, int | float) and ttl > 0):
            raise BadRequest(f"ttl must be a positive number of seconds, not {ttl!r}.")
        self._router, self._ttl, self._title = router, ttl, title
        self._grant: Held | None = None

    @property
    def held(self) -> bool:
        """Say whether it cannot have expired yet, by this machine's monotonic clock."""
        grant = self._grant
        return grant is not None and not grant.lost and time.monotonic() < grant.safe_until

    def _current(self) -> Held:
        if self._grant is None:
            raise BadRequest(f"{self._title} has not been acquired.")
        return self._grant

    def _check_not_held(self) -> None:
        if self._grant:
            raise BadRequest(f"{self._title} is already acquired; release it first.")

    async def _release(self) -> None:
        grant, self._grant = self._current(), None
        await grant.end()


class BaseLease(Holder[Grant]):
    """Holds what `Lease` and `AsyncLease` share, which is everything but the renewal loop."""

    def __init__(self, router: Router, ttl: float) -> None:
        super().__init__(router, ttl, "The lease")

    async def _acquire(self) -> Grant:
        self._check_not_held()
        grant = Grant(self._router, self._ttl)
        await grant.start()
        self._grant = grant
        return grant

    @property
    def name(self) -> str:
        """Return the name by which any client can attach keys to it."""
        return self._current().name


class AsyncHolder(Holder[Held]):
    """Renews a grant in a background task."""

    def _keep(self, grant: Held) -> None:
        import asyncio

        async def keep_renewing() -> None:
            while grant.needs_renewal:
                await self._router.transport.sleep(grant.seconds_until_renewal())
                await grant.renew()

        self._renewer = asyncio.create_task(keep_renewing())

    async def release(self) -> None:
        self._current()
        self._renewer.cancel()
        await self._release()

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with suppress(QuorliteError) if error_type else nullcontext():
            await self.release()


class AsyncLease(BaseLease, AsyncHolder[Grant]):
    """Offers the methods of `Lease` to asyncio."""

    async def acquire(self) -> None:
        self._keep(await self._acquire())

    async def __aenter__(self) -> Self:
        await self.acquire()
        return self


# A put can be tied to a lease, to the lease of a lock, or to one that is named.
LeaseArgument = Holder[Any] | str | None


def lease_name(lease: LeaseArgument) -> str | None:
    return lease._current().name if isinstance(lease, Holder) else lease
