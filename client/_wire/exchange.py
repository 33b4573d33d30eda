"""What the client needs from the outside world. There is a blocking and an asyncio version."""

import os
import ssl
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import NamedTuple, Protocol

from quorlite.protocol.credentials import CA_FILE_VARIABLE

CONNECT_SECONDS = 2.0


class Request(NamedTuple):
    method: str
    target: str  # Already percent-encoded. A transport must not touch it.
    body: bytes | None = None
    idempotency_key: str | None = None  # Set on every request that can commit a write.
    statement_id: str | None = None  # Set on every request that runs SQL, to cancel it by.
    wait_seconds: float = 0  # How long the node is asked to hold its answer.
    silence_seconds: float | None = None  # Set on one that must soon leave a silent node.


class Answer(NamedTuple):
    status: int
    body: bytes


class NoAnswer(Exception):
    """The node may or may not have acted. The message continues a sentence that names the node."""


class NotSent(NoAnswer):
    """The request certainly did not reach the node."""


class Rejected(NotSent):
    """An HTTP server turned the request away for its form, before any Quorlite code saw it."""


class TokenRefused(NotSent):
    """The node would not even give its status."""


def unreachable(error: OSError) -> NotSent:
    """For a connection that could not be opened."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return NotSent(
            f"has a certificate that is not trusted ({error.verify_message.rstrip('.')}), which "
            f"must name this host and be signed by the authority in {CA_FILE_VARIABLE}"
        )
    if isinstance(error, ssl.SSLEOFError):
        return NotSent("cannot be reached (it hung up during TLS)")
    if isinstance(error, ssl.SSLError):
        return NotSent(f"failed at TLS ({error.reason}), as a node does whose URL is http://")
    if isinstance(error, TimeoutError):
        return NotSent("cannot be reached (timed out)")
    # asyncio replaces the system's wording with "Connect call failed".
    reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
    return NotSent(f"cannot be reached ({reason or 'no connection was accepted'})")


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


async def ask_once(transport: Transport, node: str, request: Request, seconds: float) -> Answer:
    """Send a request to one node, and raise `NoAnswer` unless it answers within `seconds`."""
    with transport.exchange(node, request, seconds) as wait:
        answer = await wait(seconds)
    if answer is None:
        raise NoAnswer("does not answer")
    return answer
