"""Ends a transaction, and makes its answer repeatable.

An idempotency key is a row of the table `answers`, written by the transaction itself, so the
two commit together or not at all. A failed check is recorded too. Otherwise a delayed first
attempt could commit after its repeat had been told that nothing was written.
"""

import asyncio
from dataclasses import dataclass

import msgspec

from quorlite.coordinator.cluster import Cluster
from quorlite.coordinator.keys import PENDING_MARK
from quorlite.coordinator.locking import BusyTimeout
from quorlite.coordinator.operations import Program
from quorlite.coordinator.transaction import Transaction
from quorlite.protocol.answers import ErrorDetail
from quorlite.protocol.catalog import ANSWERS
from quorlite.protocol.errors import (
    ERRORS_BY_CODE,
    BadRequest,
    Cancelled,
    CheckFailed,
    ConstraintViolation,
    LockNotAvailable,
    QuorliteError,
    SqlError,
    TooLarge,
    Unsupported,
    error_in,
)
from quorlite.protocol.items import ABSENT, Item, Row

LOOKUP_AFTER_SECONDS = 0.25
# An answer with this in place of an error's code holds the whole error, and not just its message.
_WHOLE_ERROR = "error"
# These undo only their own request, as a failed statement does in SQLite.
STATEMENT_FAILURES = (SqlError, ConstraintViolation, Unsupported, LockNotAvailable, BusyTimeout)
DRAWN_FROM_READS = (CheckFailed, BadRequest, TooLarge, Cancelled, *STATEMENT_FAILURES)


class TransactionViolation(ConstraintViolation):
    """A constraint failed under OR ROLLBACK, which ends the whole transaction."""

    rolled_back = True


class PartialViolation(ConstraintViolation):
    """A constraint failed under OR FAIL, which keeps what the statement had written before."""

    def undone(self) -> ConstraintViolation:
        """Return the error to report if those writes are not kept after all."""
        return ConstraintViolation(self.message, self.sqlite_code)


@dataclass(frozen=True, slots=True)
class Idempotency:
    """Identifies a request by its Idempotency-Key, so that a repeat gets the first answer."""

    key: str
    # A digest of the request, to tell a repeat from another use of the same key.
    request: bytes
    # The read-only token's keys are apart from the writers', and never become rows.
    read_only: bool = False
    # A forwarded request must commit once however late an attempt is, even if its key has been
    # collected. It has this version, above which each attempt would have written the key.
    since: int | None = None

    def check_repeats(self, first_request: bytes) -> None:
        if first_request != self.request:
            raise BadRequest(
                f"The Idempotency-Key {self.key!r} was used for a different request; "
                "give each request a key of its own."
            )

    def item(self, cluster: Cluster) -> Item:
        return cluster.placement.catalog.item(ANSWERS, self.key.encode())


class Outcome(msgspec.Struct):
    """Holds a finished request's version, and its results as JSON."""

    version: int
    results: bytes


def outcome_at(version: int, results: bytes) -> Outcome:
    """Return an outcome whose results have the commit's version in place of the pending mark."""
    return Outcome(version, results.replace(PENDING_MARK, b"%d" % version))


def repeat(answer: Row, idempotency: Idempotency) -> Outcome:
    """Give the recorded answer again, or raise the recorded error."""
    assert answer.values
    request, error, body = answer.values
    idempotency.check_repeats(request)
    if error == _WHOLE_ERROR:
        raise error_in(msgspec.json.decode(body, type=ErrorDetail))
    if error:
        raise ERRORS_BY_CODE[error](body.decode())
    return outcome_at(answer.version, body)


class EarlyLookup:
    """Reads a request's first answer without a lock, if the request is kept waiting for its keys.

    The answer is otherwise read under those locks, and may have been collected by then.
    """

    def __init__(self, cluster: Cluster, idempotency: Idempotency) -> None:
        self._cluster = cluster
        self._idempotency = idempotency
        self._read: asyncio.Task[Row | QuorliteError] | None = None
        self._timer = cluster.supervisor.later(LOOKUP_AFTER_SECONDS, self.start)

    def start(self) -> None:
        self._read = self._read or self._cluster.supervisor.spawn(self._look_up())

    def cancel(self) -> None:
        self._timer.cancel()

    async def first_outcome(self) -> Outcome | None:
        """Give the recorded answer or raise the recorded error, if the lookup has found one."""
        answer = await asyncio.shield(self._read) if self._read else ABSENT
        if isinstance(answer, QuorliteError):
            raise answer
        return repeat(answer, self._idempotency) if answer.values else None

    async def _look_up(self) -> Row | QuorliteError:
        try:
            return await self._cluster.reads.item(self._idempotency.item(self._cluster))
        except QuorliteError as failure:
            return failure


def record_answer(
    cluster: Cluster, txn: Transaction, idempotency: Idempotency, answer: bytes | QuorliteError
) -> None:
    code, body = (
        (None, answer)
        if isinstance(answer, bytes)
        else (_WHOLE_ERROR, msgspec.json.encode(answer.detail))
    )
    txn.write(item := idempotency.item(cluster), (idempotency.request, code, body))
    if idempotency.since is not None:
        txn.unused_since[item] = idempotency.since


async def confirm_failure(
    cluster: Cluster, txn: Transaction, failure: QuorliteError, idempotency: Idempotency | None
) -> None:
    """Check the reads that led to an error, and record it as the answer if there is a key.

    An error drawn from reads may be reported only if those reads pass prepare's check.
    """
    txn.discard_writes()
    if idempotency:
        record_answer(cluster, txn, idempotency, failure)
    await txn.commit()


async def run_program(txn: Transaction, program: Program, may_keep_part: bool) -> bytes:
    """Run a program. A `PartialViolation` comes out only if its writes are to be kept.

    That takes a request of one statement, since a failed request reports no other results.
    """
    try:
        return await program.run(txn)
    except PartialViolation as failure:
        if may_keep_part and len(program.ops) == 1:
            raise
        raise failure.undone() from None


async def run_and_commit(
    cluster: Cluster,
    txn: Transaction,
    program: Program,
    idempotency: Idempotency | None,
    may_keep_part: bool = False,
) -> Outcome:
    """Run a program in a transaction, and commit its writes together with its answer.

    The transaction must have read the idempotency key as absent, or supposed it so.
    """
    answer: bytes | PartialViolation
    try:
        try:
            answer = await run_program(txn, program, may_keep_part)
        except PartialViolation as partial:
            answer = partial
        await txn.write_deferred()
    except DRAWN_FROM_READS as failure:
        await confirm_failure(cluster, txn, failure, idempotency)
        raise
    return await commit_with_answer(cluster, txn, answer, idempotency)


async def commit_with_answer(
    cluster: Cluster,
    txn: Transaction,
    answer: bytes | QuorliteError,
    idempotency: Idempotency | None,
) -> Outcome:
    """Commit a transaction's writes together with its answer, and then give or raise that."""
    if idempotency:
        record_answer(cluster, txn, idempotency, answer)
    version = await txn.commit()
    if isinstance(answer, QuorliteError):
        raise answer
    return outcome_at(version, answer)
