"""Gets a request answered by some node. Only `Router._try_nodes` ever sends a request twice.

Once an attempt at a write has gone unanswered, no later refusal proves that nothing was written.
From then on the call ends with the write's own outcome or `OutcomeUnknown`.
"""

import itertools
import math
import random
import time
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

from quorlite._transport.nodes import Discovery, Nodes
from quorlite._wire.answers import parse
from quorlite._wire.exchange import NoAnswer, NotSent, Rejected, Request, TokenRefused, Transport
from quorlite.protocol import errors
from quorlite.protocol.errors import (
    BadRequest,
    DataLost,
    Overloaded,
    QuorliteError,
    TransactionExpired,
    Unauthorized,
    Unavailable,
    UnknownTransaction,
)

Shape = TypeVar("Shape")

DEFAULT_TIMEOUT_SECONDS = 60.0
# Once every node has failed, a call that wrote nothing goes on only for this long.
UNAVAILABLE_SECONDS = 2.0
# A resend could apply twice once the cluster has forgotten its key, so it keeps well within that.
RESEND_FRACTION = 0.9
REMEMBERED_DOUBTS = 10_000
FIRST_PAUSE_SECONDS = 0.005
LONGEST_PAUSE_SECONDS = 0.5

# While a token is being replaced, some nodes may take it and others not.
_FAULTS_OF_ONE_NODE = (Unavailable, Overloaded, errors.OutcomeUnknown, Unauthorized)


class OutcomeUnknown(errors.OutcomeUnknown):
    """The write may have committed. Repeat it with `idempotency_key` to find out."""

    def __init__(self, message: str, idempotency_key: str | None = None) -> None:
        super().__init__(message)
        self.idempotency_key = idempotency_key


@dataclass(slots=True)
class _Doubt:
    """Records since when a write has been in doubt."""

    # This is when the first attempt that may have committed was sent, or infinity if none was.
    since: float = math.inf


class Router:
    """Sends requests to a cluster, and fails over from one node to the next."""

    def __init__(
        self, transport: Transport, urls: list[str], timeout: float, discover: Discovery | None
    ) -> None:
        self.transport = transport
        self.timeout = timeout
        self.nodes = Nodes(transport, urls, discover)
        self.closed = False
        # This maps each write that was left in doubt, by its idempotency key, to when it was sent.
        self._left_in_doubt: OrderedDict[str, float] = OrderedDict()

    async def connect(self) -> None:
        """Find one node that answers, trying each once."""
        if not isinstance(self.timeout, int | float) or not self.timeout > 0:
            raise BadRequest(f"timeout must be a positive number of seconds, not {self.timeout!r}.")
        if silent := await self.nodes.find_first(self.timeout):
            raise _unreachable(silent)

    async def call(self, request: Request, shape: type[Shape]) -> Shape:
        """Send a request to any node, and return its answer parsed as `shape`."""
        return (await self.call_any(request, shape))[1]

    async def call_any(self, request: Request, shape: type[Shape]) -> tuple[str, Shape]:
        """Send a request to any node, and return that node together with its answer."""
        async with self.transport.call_slot():
            return await self._resend(request, shape, self.timeout, None)

    async def call_unqueued(self, request: Request, shape: type[Shape]) -> Shape:
        """Send a request without queueing for a call slot.

        A watch would hold its slot for long enough to starve other calls, and a lock's renewal
        cannot afford to wait for one.
        """
        seconds = self.timeout + request.wait_seconds
        return (await self._resend(request, shape, seconds, None))[1]

    async def call_coordinator(
        self,
        coordinator: str,
        request: Request,
        shape: type[Shape],
        *,
        timeout: float | None = None,
        in_doubt: bool = False,
    ) -> Shape:
        """Continue a transaction. Other nodes are asked only how an unanswered commit ended."""
        seconds = timeout or self.timeout
        if in_doubt and request.idempotency_key:
            self._left_in_doubt.setdefault(request.idempotency_key, time.monotonic())
        return (await self._resend(request, shape, seconds, coordinator))[1]

    async def close(self) -> None:
        self.closed = True
        await self.transport.close()

    async def _resend(
        self,
        request: Request,
        shape: type[Shape],
        timeout: float,
        coordinator: str | None,
    ) -> tuple[str, Shape]:
        """Try the nodes, and remember a write that is left in doubt in case it is repeated."""
        key, doubts = request.idempotency_key, self._left_in_doubt
        doubt = _Doubt(doubts.get(key, math.inf) if key else math.inf)
        is_settled = True
        try:
            return await self._try_nodes(request, shape, timeout, coordinator, doubt)
        except BaseException as error:
            is_settled = isinstance(error, QuorliteError) and not isinstance(error, OutcomeUnknown)
            raise
        finally:
            if key and is_settled:
                doubts.pop(key, None)
            elif key and doubt.since < math.inf:
                doubts.setdefault(key, doubt.since)
                if len(doubts) > REMEMBERED_DOUBTS:
                    doubts.popitem(last=False)

    async def _try_nodes(
        self,
        request: Request,
        shape: type[Shape],
        timeout: float,
        coordinator: str | None,
        doubt: _Doubt,
    ) -> tuple[str, Shape]:
        """Send the request to one node after another, until it has an outcome or time runs out."""
        started = time.monotonic()
        deadline = started + timeout
        is_write, in_doubt = request.idempotency_key is not None, doubt.since < math.inf
        silent: dict[str, NoAnswer] = {}
        refusals: dict[str, QuorliteError] = {}

        for attempt in itertools.count():
            if self.closed:
                closed = BadRequest("This client is closed.")
                raise _outcome_unknown(request, closed.message) if in_doubt else closed
            node = self.nodes.best() if coordinator is None or in_doubt else coordinator
            try:
                if node != coordinator:
                    await self.nodes.identify(node, deadline, request.silence_seconds)
                if in_doubt and self._is_too_late(doubt):
                    break
                if is_write and not in_doubt:
                    doubt.since = time.monotonic()
                return node, parse(await self.nodes.ask(node, request, deadline), shape)
            except NoAnswer as error:
                if isinstance(error, Rejected) and not in_doubt:
                    raise BadRequest(
                        f"Nothing was written: {node} {error}. The URL or the body may be too long."
                    ) from error
                self.nodes.avoid(node)
                silent[node] = error
                in_doubt |= is_write and not isinstance(error, NotSent)
                if coordinator is not None and not in_doubt:
                    raise TransactionExpired(
                        f"Nothing was written: the transaction's coordinator {node} {error}."
                    ) from error
            except QuorliteError as error:
                if is_write and type(error) is QuorliteError:
                    # The node failed at an unknown step, and a resend would only fail again.
                    raise _outcome_unknown(request, error.message) from error
                in_doubt |= is_write and isinstance(error, errors.OutcomeUnknown)
                blames_node = isinstance(error, _FAULTS_OF_ONE_NODE) and type(error) is not DataLost
                # It may be only this node's TMPDIR that is full, so the next call goes elsewhere.
                if blames_node or isinstance(error, errors.DiskFull):
                    self.nodes.avoid(node)
                if in_doubt:
                    if _settles_doubt(error, is_commit=coordinator is not None):
                        raise
                    if isinstance(error, DataLost | errors.DiskFull):
                        raise _outcome_unknown(request, error.message) from error
                elif coordinator is not None or not blames_node:
                    raise
                refusals[node] = error

            if not in_doubt:
                doubt.since = math.inf
            if attempt == 0 and (request.statement_id or request.ends_sql):
                # However long the statement ran, there must be time to try it elsewhere.
                deadline = time.monotonic() + timeout
            all_failed = {*silent, *refusals}.issuperset(self.nodes.known())
            if all_failed:
                await self.transport.sleep(backoff_seconds(attempt))
                # The nodes may be slow and not silent.
                request = request._replace(silence_seconds=None)
            retry_seconds = _retry_seconds(in_doubt, all_failed, refusals.values())
            if time.monotonic() >= min(deadline, started + retry_seconds) or self._is_too_late(
                doubt
            ):
                break

        # What a node said about the cluster explains more than a refused connection.
        cause = next(reversed(refusals.values()), None) or _unreachable(silent)
        if in_doubt and self._is_too_late(doubt):
            raise OutcomeUnknown(
                "The write may or may not have committed, and the cluster may since have forgotten "
                "its idempotency key (idempotency_seconds). Read what it wrote to find out.",
                request.idempotency_key,
            ) from (cause if refusals or silent else None)
        if in_doubt:
            raise _outcome_unknown(request, "No node could say in time.") from cause
        raise cause

    def _is_too_late(self, doubt: _Doubt) -> bool:
        """Say whether the cluster may have forgotten the idempotency key of a write in doubt."""
        return time.monotonic() - doubt.since >= RESEND_FRACTION * self.nodes.idempotency_seconds


def backoff_seconds(attempt: int) -> float:
    """Return a random pause, whose upper bound doubles with each attempt up to a limit."""
    longest = min(LONGEST_PAUSE_SECONDS, FIRST_PAUSE_SECONDS * 2.0 ** min(attempt, 20))
    return random.uniform(0, longest)


def _retry_seconds(in_doubt: bool, all_failed: bool, refusals: Iterable[QuorliteError]) -> float:
    """Return how long a call may go on trying, if its timeout does not end it sooner."""
    is_busy = any(isinstance(refusal, Overloaded) for refusal in refusals)
    return UNAVAILABLE_SECONDS if all_failed and not (in_doubt or is_busy) else math.inf


def _settles_doubt(error: QuorliteError, is_commit: bool) -> bool:
    """Say whether the error gives the outcome of the write, and not merely of this attempt."""
    if is_commit and isinstance(error, TransactionExpired):
        return True
    return not error.retryable and not isinstance(
        error, UnknownTransaction | Unauthorized | DataLost | errors.DiskFull
    )


def _unreachable(silent: dict[str, NoAnswer]) -> Unavailable | Unauthorized:
    reasons = "; ".join(f"{node} {error}" for node, error in silent.items())
    if any(isinstance(error, TokenRefused) for error in silent.values()):
        return Unauthorized(f"{reasons}.")
    return Unavailable(f"No Quorlite node answered: {reasons}.")


def _outcome_unknown(request: Request, reason: str) -> OutcomeUnknown:
    return OutcomeUnknown(
        f"The write may or may not have committed. {reason} "
        f"Repeat it with the idempotency key {request.idempotency_key} to find out.",
        request.idempotency_key,
    )
