"""Defines a request, its answer, and the transport that exchanges one for the other."""

import os
import ssl
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import NamedTuple, Protocol

from quorlite.protocol.credentials import CA_FILE_VARIABLE
from quorlite.protocol.spool import Spool

CONNECT_SECONDS = 2.0


class Request(NamedTuple):
    """Describes an HTTP request, and how the client should wait for it and resend it."""

    method: str
    target: str  # It is already percent-encoded, so a transport must not touch it.
    body: bytes | None = None
    idempotency_key: str | None = None  # Every request that can commit a write has one.
    statement_id: str | None = None  # Every request that runs SQL has one, to be cancelled by.
    wait_seconds: float = 0  # The node is asked to hold its answer for up to this long.
    silence_seconds: float | None = None  # An urgent request leaves a silent node this soon.
    ends_sql: bool = False  # It commits statements, and is waited for as they are.


class Answer(NamedTuple):
    """Holds the status and the body of an HTTP response."""

    status: int
    body: bytes
    # If the body came as lines, it is the first. These are the rest, or why they were not kept.
    lines: Spool | OSError | None = None


class NoAnswer(Exception):
    """The node may or may not have acted. The message continues a sentence that names the node."""


class NotSent(NoAnswer):
    """The request certainly did not reach the node."""


class Rejected(NotSent):
    """An HTTP server turned the request away for its form, before any Quorlite code saw it."""


class TokenRefused(NotSent):
    """The node would not even give its status."""


def unreachable(error: OSError) -> NotSent:
    """Return the error that explains why a connection could not be opened."""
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


# This waits for at most so many seconds, and returns None if the answer has not come by then.
WaitForAnswer = Callable[[float], Awaitable[Answer | None]]


class Transport(Protocol):
    """Does all of the client's I/O and waiting. There is a blocking and an asyncio version."""

    def exchange(
        self, node: str, request: Request, stall_seconds: float
    ) -> AbstractContextManager[WaitForAnswer]:
        """Send a request exactly once, or raise `NoAnswer`. Leaving the block abandons it.

        A transport that blocks gives up on a transfer that makes no progress for `stall_seconds`.
        """

    def call_slot(self) -> AbstractAsyncContextManager[object]:
        """Hold one of the call slots, which bound the number of connections."""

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
