"""What the client needs from the outside world. There is a blocking and an asyncio version."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import NamedTuple, Protocol

CONNECT_SECONDS = 2.0


class Request(NamedTuple):
    method: str
    target: str  # Already percent-encoded. A transport must not touch it.
    body: bytes | None = None
    idempotency_key: str | None = None  # Set on every request that can commit a write.
    statement_id: str | None = None  # Set on every request that runs SQL, to cancel it by.

    @property
    def headers(self) -> dict[str, str]:
        headers = {"Content-Type": "application/json"} if self.body else {}
        if self.idempotency_key is not None:
            headers["Idempotency-Key"] = self.idempotency_key
        return headers


class Answer(NamedTuple):
    status: int
    body: bytes


class NoAnswer(Exception):
    """The node may or may not have acted. The message continues a sentence that names the node."""


class NotSent(NoAnswer):
    """The request certainly did not reach the node."""


class Rejected(NotSent):
    """An HTTP server turned the request away for its form, before any Quorlite code saw it."""


# Waits for at most so many seconds, and gives None if the answer has not come by then.
WaitForAnswer = Callable[[float], Awaitable[Answer | None]]


class Transport(Protocol):
    def exchange(
        self, node: str, request: Request, stall_seconds: float
    ) -> AbstractContextManager[WaitForAnswer]:
        """Send a request exactly once, or raise `NoAnswer`. Leaving the block abandons it.

        A transport that blocks gives up on a transfer that makes no progress for `stall_seconds`.
        """

    def turn(self) -> AbstractAsyncContextManager[object]:
        """Hold one of the places that bound the number of connections."""

    def new_lock(self) -> AbstractAsyncContextManager[object]: ...

    async def sleep(self, seconds: float) -> None: ...

    async def close(self) -> None: ...
