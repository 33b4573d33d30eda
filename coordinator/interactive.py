"""Runs transactions that stay open across requests.

A SQL statement that fails undoes its own request. Any other failure ends the whole transaction.
A transaction knows the idempotency keys of its requests, and never runs one of them twice.
"""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from random import Random

from quorlite.coordinator.cluster import Cluster
from quorlite.coordinator.deferral import Deferral, outlived_history
from quorlite.coordinator.key_queue import KeyQueue, QueuePlace
from quorlite.coordinator.operations import Operation, Program
from quorlite.coordinator.outcome import (
    DRAWN_FROM_READS,
    STATEMENT_FAILURES,
    Idempotency,
    Outcome,
    PartialViolation,
    TransactionViolation,
    commit_with_answer,
    confirm_failure,
    outcome_at,
    repeat,
    run_and_commit,
    run_program,
)
from quorlite.coordinator.repeats import Repeats
from quorlite.coordinator.snapshot import Snapshot
from quorlite.coordinator.transaction import Transaction
from quorlite.coordinator.write_set import PENDING
from quorlite.protocol import limits
from quorlite.protocol.answers import ErrorDetail
from quorlite.protocol.errors import (
    BadRequest,
    Cancelled,
    Conflict,
    DiskFull,
    OutcomeUnknown,
    Overloaded,
    QuorliteError,
    RolledBack,
    SnapshotTooOld,
    TooLarge,
    TransactionExpired,
    Unavailable,
    UnknownTransaction,
    error_in,
)
from quorlite.protocol.messages import TxnId
from quorlite.protocol.operations import KeyOperation, LeaseOperation, Range

CANCELLED = "The transaction was cancelled by an operator, and wrote nothing."
FORGOTTEN = (
    "The transaction has run a request with this Idempotency-Key, whose answer the node no longer "
    "has. It is rolled back; run all of it again."
)


@dataclass(slots=True)
class InteractiveTransaction:
    """Holds the state of one open transaction between its requests."""

    txn: Transaction | Snapshot
    queue_place: QueuePlace
    # What others know it by. Its token would let them act in it.
    id: TxnId
    began: float
    # Requests for one transaction run one at a time.
    mutex: asyncio.Lock = field(default_factory=asyncio.Lock)
    idle_timer: asyncio.TimerHandle | None = None
    idle_since: float | None = None
    committing: bool = False
    cancelled: bool = False
    # The last operation of its latest request, in words.
    latest: str | None = None
    begun_by: Idempotency | None = None
    idempotency_keys: set[str] = field(default_factory=set)
    # It stayed open after these commits, which a delayed repeat must not carry out after all.
    refused_commits: dict[str, tuple[bytes, ErrorDetail]] = field(default_factory=dict)
    # A deferred transaction has this until it has locked what it read.
    deferral: Deferral | None = None

    @property
    def read_only(self) -> bool:
        return isinstance(self.txn, Snapshot) and self.deferral is None


class InteractiveTransactions:
    """Begins, continues and ends a node's open transactions, each known by its token."""

    def __init__(self, cluster: Cluster, key_queue: KeyQueue, random: Random) -> None:
        self.repeats = Repeats(cluster)
        self._key_queue = key_queue
        self._cluster = cluster
        self._random = random
        self._now = cluster.supervisor.loop.time
        self._open: dict[str, InteractiveTransaction] = {}
        self._begun_by: dict[Idempotency, str] = {}
        # Why recent transactions were rolled back, for their owners' next requests.
        self._rolled_back: dict[str, tuple[type[QuorliteError], str]] = {}

    @property
    def by_token(self) -> Mapping[str, InteractiveTransaction]:
        """Return the open transactions, oldest first."""
        return self._open

    async def begin(
        self,
        ops: Sequence[Operation],
        read_only: bool = False,
        retry_of: str | None = None,
        hold: bool = False,
        as_of: int | None = None,
        idempotency: Idempotency | None = None,
        deferred: bool = False,
    ) -> tuple[str, bytes]:
        """Open a transaction and run its first operations. Return its token and their results."""
        cluster = self._cluster
        if (hold or as_of is not None) and not read_only:
            raise BadRequest("`hold` and `as_of` are for a transaction that is `read_only`.")
        program = Program(cluster, ops)
        if idempotency and (first := self._begun_by.get(idempotency)):
            async with self._use(first, program):
                raise TransactionExpired(FORGOTTEN)
        age = cluster.wall_micros() if retry_of is None else _age_of(retry_of)
        txn = (
            await Snapshot.take(cluster, as_of, program.first_reads())
            if read_only
            else Transaction(cluster, age)
        )
        queue_place = await self._key_queue.take([] if read_only else program.claims())
        if len(self._open) >= cluster.limits.open_transactions:
            self._key_queue.end(queue_place)
            raise Overloaded(
                f"Node {cluster.peers.name} has {len(self._open):,} transactions open "
                "(open_transactions); end some, or wait."
            )
        token = f"{cluster.peers.name}-{self._random.randbytes(12).hex()}-{age}"
        txn_id = txn.id if isinstance(txn, Transaction) else next(cluster.txn_ids)
        deferral = Deferral(cluster, txn) if deferred and isinstance(txn, Transaction) else None
        self._open[token] = InteractiveTransaction(
            txn, queue_place, txn_id, self._now(), begun_by=idempotency, deferral=deferral
        )
        if idempotency:
            self._begun_by[idempotency] = token
        if hold and isinstance(txn, Snapshot):
            cluster.holds.hold(token, txn.version)
        try:
            return token, await self._run(token, program)
        except QuorliteError as failure:
            self._end(token, failure)
            if isinstance(failure, PartialViolation):
                raise failure.undone() from None
            raise

    async def run(
        self, token: str, ops: Sequence[Operation], idempotency: Idempotency | None = None
    ) -> bytes:
        return await self._run(token, Program(self._cluster, ops), idempotency)

    def keep_open(self, token: str) -> None:
        """Start a transaction's idle time again, since its client is still reading an answer."""
        opened = self._open.get(token)
        if opened and opened.idle_since is not None:
            self._start_idling(token, opened)

    def only_reads(self, token: str, ops: Sequence[Operation]) -> bool:
        """Say whether the transaction is open, and would commit these with no write."""
        if (opened := self._open.get(token)) is None:
            return False
        has_writes = isinstance(opened.txn, Transaction) and opened.txn.has_writes
        return opened.read_only or not (has_writes or Program(self._cluster, ops).writes)

    async def commit(
        self,
        token: str,
        ops: Sequence[Operation],
        idempotency: Idempotency | None = None,
        stay_open: bool = False,
    ) -> Outcome:
        """Run the last operations and commit, or give the first answer again to a repeat.

        With `stay_open`, a failure such as a statement has, or a deferred foreign key, undoes only
        this request.
        """
        program = Program(self._cluster, ops)
        try:
            return await self._commit(token, program, idempotency, stay_open)
        except UnknownTransaction:
            if idempotency is None:
                raise
            return await self._repeat_or_fence(idempotency)
        except Conflict:
            # The key was only supposed to be unused, which may be what the replicas refused.
            if idempotency:
                answer = await self._cluster.reads.item(idempotency.item(self._cluster))
                if answer.values:
                    return repeat(answer, idempotency)
            raise

    async def rollback(self, token: str) -> None:
        while (opened := self._open.get(token)) and opened.committing:
            async with opened.mutex:
                pass
        if opened:
            self._end(token, TransactionExpired("The transaction was rolled back by request."))
            if isinstance(opened.txn, Transaction):
                await opened.txn.ids.wait_until_given_back()
            return
        if token not in self._rolled_back:
            raise self._unknown(token)

    def cancel(self, token: str) -> bool:
        """Roll back another's transaction, unless it is committing.

        Its owner gets an error that is not retryable, or a client would run it again at once.
        """
        opened = self._open[token]
        if not opened.committing:
            opened.cancelled = True
            self._end(token, Cancelled(CANCELLED))
        return opened.cancelled

    async def _run(
        self, token: str, program: Program, idempotency: Idempotency | None = None
    ) -> bytes:
        """Run one request in an open transaction, and undo just that one if a statement fails."""
        async with self._use(token, program) as opened:
            if idempotency:
                self._spend(opened, idempotency.key)
            try:
                txn = await self._ready_for(opened, program)
                results = await _run_or_undo(txn, program)
            except TransactionViolation:
                raise
            except STATEMENT_FAILURES as failure:
                undone = failure
            else:
                self._find(token)
                return outcome_at(PENDING, results).results
        raise undone

    async def _ready_for(
        self, opened: InteractiveTransaction, program: Program
    ) -> Transaction | Snapshot:
        """Return what a program is to run in. A deferred transaction may first take its locks."""
        if opened.deferral and program.locks_exclusively:
            opened.txn = opened.deferral.transaction
            await opened.deferral.lock_reads(program)
            opened.deferral = None
        elif opened.deferral and (program.reads or opened.deferral.has_read):
            opened.txn = await opened.deferral.snapshot(program)
        return opened.txn

    def _spend(self, opened: InteractiveTransaction, idempotency_key: str) -> None:
        """Note a key as used. A repeat gets this far only if `repeats` has dropped its answer."""
        if idempotency_key in opened.idempotency_keys:
            raise TransactionExpired(FORGOTTEN)
        most = self._cluster.limits.transaction_rows
        if len(opened.idempotency_keys) >= most:
            raise TooLarge(
                f"A transaction may have {most:,} requests with an Idempotency-Key "
                "(transaction_rows); put more operations in each.",
                "transaction_rows",
            )
        opened.idempotency_keys.add(idempotency_key)

    async def _commit(
        self, token: str, program: Program, idempotency: Idempotency | None, stay_open: bool
    ) -> Outcome:
        async with self._use(token, program) as opened:
            earlier = idempotency and opened.refused_commits.get(idempotency.key)
            if not earlier:
                opened.committing = True
                outcome = await self._try_commit(opened, program, idempotency, stay_open)
                if isinstance(outcome, Outcome):
                    self._end(token, None)
                    return outcome
                opened.committing = False
                if idempotency:
                    self._spend(opened, idempotency.key)
                    opened.refused_commits[idempotency.key] = idempotency.request, outcome.detail
        if idempotency and earlier:
            idempotency.check_repeats(earlier[0])
            raise error_in(earlier[1])
        assert isinstance(outcome, QuorliteError)
        raise outcome

    async def _try_commit(
        self,
        opened: InteractiveTransaction,
        program: Program,
        idempotency: Idempotency | None,
        stay_open: bool,
    ) -> Outcome | QuorliteError:
        """Commit, or return the failure that leaves the transaction open."""
        cluster, results = self._cluster, None
        try:
            txn = await self._ready_for(opened, program)
            if stay_open or isinstance(txn, Snapshot):
                results = await _run_or_undo(txn, program, committing=True)
        except STATEMENT_FAILURES as failure:
            if stay_open and not isinstance(failure, TransactionViolation):
                return failure
            raise
        if isinstance(txn, Snapshot):
            assert results
            return Outcome(txn.version, results)
        if not (txn.has_writes or program.writes):
            idempotency = None
        if idempotency:
            txn.suppose_absent(idempotency.item(cluster))
        if results is None:
            return await run_and_commit(cluster, txn, program, idempotency)
        return await commit_with_answer(cluster, txn, results, idempotency)

    async def _repeat_or_fence(self, idempotency: Idempotency) -> Outcome:
        """Answer for a commit that another node, or an earlier run of this one, was given.

        If it has not committed, taking its idempotency key makes sure that it never will.
        """
        cluster = self._cluster
        txn = Transaction(cluster, cluster.wall_micros())
        expired = TransactionExpired(
            "The transaction did not commit, and its node no longer has it. Run all of it "
            "again, with a new Idempotency-Key."
        )
        try:
            answer = await txn.read(idempotency.item(cluster), exclusive=True)
            if answer.values is None:
                await confirm_failure(cluster, txn, expired, idempotency)
        except (RolledBack, Unavailable, DiskFull) as failure:
            # That describes this lookup. Of the commit itself, nothing is known yet.
            raise OutcomeUnknown(
                f"Node {cluster.peers.name} cannot yet tell whether the transaction committed "
                f"({failure.code}). Repeat the request with the same Idempotency-Key."
            ) from failure
        finally:
            txn.release()
        if answer.values is None:
            raise expired
        return repeat(answer, idempotency)

    @asynccontextmanager
    async def _use(self, token: str, program: Program) -> AsyncIterator[InteractiveTransaction]:
        """Give one request sole use of a transaction, and end the transaction if it raises."""
        opened = self._find(token)
        if opened.read_only and program.locks_exclusively:
            raise BadRequest(
                "A read-only transaction cannot write or read for_update; "
                "begin one without read_only."
            )
        async with opened.mutex:
            self._find(token)
            opened.idle_since = None
            if program.ops:
                opened.latest = _in_words(program.ops[-1])
            try:
                yield opened
            except QuorliteError as failure:
                # Whatever a request met after its locks were taken away, this is the cause.
                if opened.cancelled:
                    raise Cancelled(CANCELLED) from None
                # Nobody asked for this snapshot, and a new attempt gets another.
                if opened.deferral and isinstance(failure, SnapshotTooOld):
                    self._end(token, conflict := outlived_history())
                    raise conflict from None
                self._end(token, failure)
                raise
            except Exception:
                self._end(token, TransactionExpired("The transaction hit a bug in the node."))
                raise
            if token in self._open:
                if isinstance(opened.txn, Transaction):
                    opened.txn.ids.reserve_tried()
                self._start_idling(token, opened)

    def _start_idling(self, token: str, opened: InteractiveTransaction) -> None:
        """Start the idle time. The timer is not set again for each request, but when it is due."""
        opened.idle_since = self._now()
        if opened.idle_timer is None:
            seconds = self._cluster.limits.idle_transaction_seconds
            opened.idle_timer = self._cluster.supervisor.later(seconds, self._expire, token)

    def _find(self, token: str) -> InteractiveTransaction:
        if opened := self._open.get(token):
            return opened
        if token in self._rolled_back:
            kind, message = self._rolled_back[token]
            raise kind(message)
        raise self._unknown(token)

    def _unknown(self, token: str) -> UnknownTransaction:
        return UnknownTransaction(
            f"Node {self._cluster.peers.name} has no open transaction {token[:100]!r}. It has "
            "ended, or belongs to another node, or this node has restarted since it began."
        )

    def _expire(self, token: str) -> None:
        opened, seconds = self._open[token], self._cluster.limits.idle_transaction_seconds
        opened.idle_timer = None
        if opened.idle_since is None:
            return
        if (left := opened.idle_since + seconds - self._now()) > 0:
            opened.idle_timer = self._cluster.supervisor.later(left, self._expire, token)
            return
        self._end(
            token,
            TransactionExpired(
                f"The transaction was idle for {seconds:g} s (idle_transaction_seconds) and is "
                "rolled back; run all of it again."
            ),
        )

    def _end(self, token: str, failure: QuorliteError | None) -> None:
        """Close a transaction, free what it holds, and keep any failure for its next request."""
        opened = self._open.pop(token, None)
        if opened is None:
            return
        if opened.idle_timer:
            opened.idle_timer.cancel()
        txn = opened.deferral.transaction if opened.deferral else opened.txn
        if isinstance(txn, Transaction):
            txn.release()
        if opened.begun_by:
            del self._begun_by[opened.begun_by]
        self._key_queue.end(opened.queue_place)
        self._cluster.holds.release(token)
        # After a commit, whatever came of it, the idempotency key is the one source of truth.
        if failure is None or opened.committing:
            return
        if not (isinstance(failure, RolledBack) or opened.cancelled):
            failure = TransactionExpired(f"The transaction was rolled back: {failure.message}")
        self._rolled_back[token] = (type(failure), failure.message)
        if len(self._rolled_back) > self._cluster.limits.open_transactions:
            del self._rolled_back[next(iter(self._rolled_back))]


async def _run_or_undo(
    txn: Transaction | Snapshot, program: Program, committing: bool = False
) -> bytes:
    """Run a program. If it fails by what it read, undo its writes and confirm those reads."""
    txn.save()
    try:
        if isinstance(txn, Snapshot):
            return await program.run(txn)
        results = await run_program(txn, program, may_keep_part=not committing)
        if committing:
            await txn.write_deferred()
            await txn.lock_arrivals()
        return results
    except DRAWN_FROM_READS as failure:
        if not isinstance(failure, PartialViolation):
            txn.undo()
        if isinstance(txn, Transaction):
            await txn.confirm_reads()
        raise


def _in_words(op: Operation) -> str:
    """Describe an operation for the activity listing, without its values or parameters."""
    if not isinstance(op, KeyOperation):
        return str(op)
    if isinstance(op, LeaseOperation):
        return f"{op.op} a lease"
    key = (op.prefix or op.start or "") if isinstance(op, Range) else op.key
    return f"{op.op} {key[: limits.SHOWN_KEY_BYTES]!r}"


def _age_of(token: str) -> int:
    age = token.rpartition("-")[2]
    if not (age.isascii() and age.isdigit() and len(age) < 19):
        raise BadRequest("`retry_of` must be the id of an earlier transaction.")
    return int(age)
