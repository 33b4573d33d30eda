"""Keeps in memory the answers to requests that commit nothing, for their repeats.

An open transaction lives in one node's memory and ends with it, so its answers need no row.
The oldest are dropped to make room. It is the transaction that then keeps a repeat from running.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import msgspec

from quorlite.coordinator.cluster import Cluster
from quorlite.coordinator.outcome import Idempotency
from quorlite.protocol.answers import ErrorDetail
from quorlite.protocol.errors import ERRORS_BY_CODE, QuorliteError, error_in
from quorlite.protocol.limits import KIB, MIB

# That is more than the largest answer, whatever the limits are.
KEPT_BYTES = 80 * MIB
# What an answer costs besides its text: its key, its timer and its place in the table.
OVERHEAD_BYTES = 2 * KIB

_Name = tuple[str, str, bool]


@dataclass(slots=True)
class _Answer:
    request: bytes
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    # The result, or the error as JSON. It stays None if the request may be tried again.
    text: bytes | None = None
    failed: bool = False


class Repeats:
    """Runs each request once, and gives its answer again to a repeat with the same key."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._answers: dict[_Name, _Answer] = {}
        # The size and the timer of each that has ended. The oldest is first.
        self._kept: OrderedDict[_Name, tuple[int, asyncio.TimerHandle]] = OrderedDict()
        self._kept_bytes = 0

    def has(self, scope: str, idempotency: Idempotency) -> bool:
        return _name(scope, idempotency) in self._answers

    async def once(
        self, scope: str, idempotency: Idempotency, work: Callable[[], Awaitable[bytes]]
    ) -> bytes:
        """Do the work, unless this key has an answer in this scope or is about to have one."""
        name = _name(scope, idempotency)
        while first := self._answers.get(name):
            idempotency.check_repeats(first.request)
            await first.ended.wait()
            if first.text is not None:
                if first.failed:
                    raise error_in(msgspec.json.decode(first.text, type=ErrorDetail))
                return first.text
        answer = self._answers[name] = _Answer(idempotency.request)
        try:
            answer.text = await work()
            return answer.text
        except QuorliteError as error:
            if not error.retryable and error.code in ERRORS_BY_CODE:
                answer.text, answer.failed = msgspec.json.encode(error.detail), True
            raise
        finally:
            answer.ended.set()
            if answer.text is None:
                del self._answers[name]
            else:
                self._keep(name, len(answer.text) + len(scope) + OVERHEAD_BYTES)

    def _keep(self, name: _Name, size: int) -> None:
        seconds = self._cluster.limits.idempotency_seconds
        self._kept[name] = size, self._cluster.supervisor.later(seconds, self._forget, name)
        self._kept_bytes += size
        while self._kept_bytes > KEPT_BYTES:
            self._forget(next(iter(self._kept)))

    def _forget(self, name: _Name) -> None:
        size, timer = self._kept.pop(name)
        timer.cancel()
        self._kept_bytes -= size
        del self._answers[name]


def _name(scope: str, idempotency: Idempotency) -> _Name:
    return scope, idempotency.key, idempotency.read_only
