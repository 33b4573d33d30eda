"""Runs a stream's statements as an SQLite connection does, BEGIN and COMMIT among them.

A transaction that the cluster has rolled back stays until the program rolls it back too, and
refuses every statement and COMMIT. Otherwise the rest of its statements would commit one by one.

A session outlives runs of its node. Each statement is therefore served apart, so that a node which
starts again in the middle of a request repeats nothing that has already been done.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, TypeVar

import msgspec
from msgspec import Raw, Struct

from quorlite.protocol import limits
from quorlite.protocol.answers.data import SettingValue
from quorlite.protocol.connection import (
    ConnectionState,
    SavepointNames,
    for_update,
    savepoint_statement,
)
from quorlite.protocol.errors import (
    BadRequest,
    ConstraintViolation,
    Forbidden,
    OutcomeUnknown,
    QuorliteError,
    RolledBack,
    SqlError,
    TransactionExpired,
    UnknownTransaction,
    error_in,
    query_only_failure,
)
from quorlite.protocol.operations import Settings, SqlStatement
from quorlite.protocol.spool import Spool
from quorlite.query.engine import BoundStatement
from quorlite.query.parse.statement import Statement as ParsedStatement
from quorlite.query.scratch.streaming import ResultStream
from quorlite.server.hrana.errors import TransactionClosed
from quorlite.server.hrana.preparation import Statement
from quorlite.server.hrana.stream_lease import StreamLease
from quorlite.server.node import Coordinator

Served = TypeVar("Served")

_CONTROL_VERBS = ("BEGIN", "COMMIT", "END", "ROLLBACK")
_NOTHING = Statement.of("SELECT 1")


class Server(Protocol):
    """Describes the host of a node."""

    async def serve(self, work: Callable[[Coordinator], Awaitable[Served]], writes: bool) -> Served:
        """Run a request on the node, and answer for the node if it crashes meanwhile."""


class Result(Struct):
    """Holds the members of the engine's result that a stream needs."""

    columns: list[str] = []
    declared_types: list[str | None] = []
    rows: Raw = Raw(b"[]")
    changes: int = 0
    last_insert_id: int | None = None
    total_changes: int | None = None
    settings: dict[str, SettingValue] | None = None
    # The session sets this if the rows are streamed.
    pages: Spool | None = None


_decode_results = msgspec.json.Decoder(list[Result]).decode


@dataclass(slots=True)
class OpenTransaction:
    """Holds a transaction as its program sees it, from BEGIN until COMMIT or ROLLBACK."""

    read_only: bool
    deferred: bool
    retry_of: str | None = None
    # The node opens it at its first statement, so a BEGIN cannot fail for the cluster's reasons.
    token: str | None = None
    may_have_written: bool = False
    # This is what rolled it back, or left its commit in doubt.
    failure: QuorliteError | None = None
    savepoints: SavepointNames = field(default_factory=SavepointNames)

    def fail(self, failure: QuorliteError) -> None:
        # The error's traceback would keep its whole request in memory.
        self.failure = error_in(failure.detail)


class Session:
    """Runs each statement in the open transaction, or by itself if none is open."""

    def __init__(self, server: Server, read_only: bool) -> None:
        self._server = server
        self._read_only = read_only
        self._lease = StreamLease()
        self.connection = ConnectionState(self._lease)
        self.transaction: OpenTransaction | None = None
        # While this is a list, queries may be streamed. Whoever set it is to close what it gets.
        self.streams: list[ResultStream] | None = None

    async def execute(self, statement: Statement, retry_of: OpenTransaction | None) -> Result:
        """Run one statement. If it begins a transaction, that may be the rerun of another."""
        if statement.control:
            if statement.params:
                raise BadRequest(f"{statement.verb} takes no arguments.")
            await self._control(statement.control, retry_of)
            return Result()
        if statement.verb in _CONTROL_VERBS and not statement.savepoint:
            raise SqlError(f"syntax error in {statement.verb}, or another statement after it")
        if not self.transaction:
            if statement.savepoint and statement.savepoint[0] == "SAVEPOINT":
                return await self._begin_at_savepoint(statement, retry_of)
            return await self._run_alone(statement)
        if statement.savepoint and self.transaction.savepoints:
            return await self._run_savepoint(self.transaction, statement)
        if statement.verb == "VACUUM":
            raise SqlError("cannot VACUUM from within a transaction")
        return await self._run_inside(self.transaction, statement)

    async def commit_whole(self, statements: Sequence[Statement]) -> list[Result]:
        """Run all of a transaction that has only just begun, and commit, as `/v1/atomic` does.

        The caller is to `note` each result. After a failure the transaction is as it was.
        """
        transaction = self.transaction
        assert transaction and not transaction.token

        async def work(node: Coordinator) -> list[Result]:
            ops = await self._bound(node, statements)
            if len(ops) == 1:
                # A lone statement that failed under OR FAIL would commit its earlier rows.
                ops += await self._bound(node, [_NOTHING])
            return _decode_results((await node.requests.atomic(ops)).results)[: len(statements)]

        writes = any(statement.may_write for statement in statements)
        return await self._serve(work, writes, repeatable=True)

    def note(self, result: Result) -> None:
        """Take in what a statement has done to the settings and the counters."""
        self.connection.note_results([msgspec.structs.asdict(result)])

    async def describe(self, statement: Statement) -> tuple[ParsedStatement, Result]:
        """Compile a statement on the schema that the stream sees, and do not run it."""
        transaction = self.transaction

        async def work(node: Coordinator) -> tuple[ParsedStatement, Result]:
            [given] = self.connection.attach([{"op": "sql"}])
            settings = Settings.model_validate(given.get("settings", {}))
            op = await node.sql.description_of(statement.sql, settings)
            if transaction and transaction.token:
                results = await node.transactions.run(transaction.token, [op])
            else:
                results = (await node.requests.atomic([op])).results
            return op.statement, _decode_results(results)[0]

        if transaction and transaction.token:
            return await self._serve_inside(transaction, work, commits=False)
        return await self._serve(work, writes=False, repeatable=True)

    async def roll_back(self) -> None:
        """End any transaction, and free its locks."""
        transaction = self.transaction
        self.end_transaction()
        if transaction and (token := transaction.token) and not transaction.failure:
            # A node that has lost the transaction, or has stopped, will never commit it.
            with suppress(QuorliteError):
                await self._server.serve(lambda node: node.transactions.rollback(token), False)

    async def close(self) -> None:
        """End any transaction, and the temporary objects."""
        await self.roll_back()
        if self._lease.name:
            # A lease that is not revoked ends by itself.
            with suppress(QuorliteError):
                await self._server.serve(self._lease.revoke, False)

    def end_transaction(self) -> None:
        if self.transaction:
            self.transaction = None
            self.connection.end_transaction()

    async def _control(self, action: str, retry_of: OpenTransaction | None) -> None:
        transaction = self.transaction
        if action.startswith("BEGIN"):
            self._begin(action, retry_of)
        elif transaction is None:
            raise SqlError(f"cannot {action.lower()} - no transaction is active")
        elif action == "COMMIT":
            await self._commit(transaction)
        else:
            await self.roll_back()
            if isinstance(transaction.failure, OutcomeUnknown):
                raise OutcomeUnknown(transaction.failure.message)

    def _begin(self, action: str, retry_of: OpenTransaction | None) -> OpenTransaction:
        if self.transaction:
            _check_open(self.transaction)
            raise SqlError("cannot start a transaction within a transaction")
        self.transaction = OpenTransaction(
            # Drivers begin to write by default, so that token is refused only once it does write.
            read_only=self._read_only or action == "BEGIN READ ONLY",
            # A rerun takes its locks as it reads, so that it cannot be overtaken again.
            deferred=action == "BEGIN" and retry_of is None,
            retry_of=retry_of.token if retry_of else None,
        )
        return self.transaction

    async def _commit(self, transaction: OpenTransaction) -> None:
        """Commit. As in SQLite, a broken deferred foreign key leaves the transaction open."""
        _check_open(transaction)
        if token := transaction.token:
            await self._serve_inside(
                transaction,
                lambda node: node.transactions.commit(token, [], stay_open=True),
                commits=transaction.may_have_written,
            )
        self.end_transaction()

    async def _begin_at_savepoint(
        self, statement: Statement, retry_of: OpenTransaction | None
    ) -> Result:
        transaction = self._begin("BEGIN", retry_of)
        try:
            return await self._run_savepoint(transaction, statement)
        except QuorliteError:
            if not transaction.failure:
                await self.roll_back()
            raise

    async def _run_savepoint(self, transaction: OpenTransaction, statement: Statement) -> Result:
        """Run a statement on a savepoint, where the outermost one stands for BEGIN and COMMIT."""
        assert statement.savepoint
        verb, name = statement.savepoint
        if verb == "RELEASE" and transaction.savepoints.is_outermost(name):
            await self._commit(transaction)
            return Result()
        if verb == "ROLLBACK" and transaction.savepoints.is_outermost(name) and transaction.failure:
            # All of it is undone already, so the program may go on as it would in SQLite.
            await self._control("ROLLBACK", None)
            return await self._begin_at_savepoint(Statement.of(savepoint_statement(name)), None)
        result = await self._run_inside(transaction, statement)
        transaction.savepoints.note(verb, name)
        return result

    async def _run_alone(self, statement: Statement) -> Result:
        async def work(node: Coordinator) -> Result:
            [op] = await self._bound(node, [statement])
            self._let_stream(node, op)
            return _result_of(op, (await node.requests.atomic([op])).results)

        try:
            return await self._counted(self._serve(work, statement.may_write, repeatable=True))
        finally:
            # As in SQLite, `defer_foreign_keys` may be set just before its transaction begins.
            if statement.verb != "PRAGMA":
                self.connection.end_transaction()

    async def _run_inside(self, transaction: OpenTransaction, statement: Statement) -> Result:
        async def work(node: Coordinator) -> Result:
            if transaction.token is None:
                transaction.token, _ = await node.transactions.begin(
                    [], transaction.read_only, transaction.retry_of, deferred=transaction.deferred
                )
            is_immediate = not (transaction.read_only or transaction.deferred)
            [op] = await self._bound(node, [statement], is_immediate)
            transaction.may_have_written |= op.writes
            self._let_stream(node, op)
            return _result_of(op, await node.transactions.run(transaction.token, [op]))

        return await self._counted(self._serve_inside(transaction, work, commits=False))

    def _let_stream(self, node: Coordinator, op: BoundStatement) -> None:
        if self.streams is not None and not op.writes:
            op.stream = ResultStream(node.sql.stream_space)
            self.streams.append(op.stream)

    async def _counted(self, running: Awaitable[Result]) -> Result:
        try:
            result = await running
        except ConstraintViolation as failure:
            self.connection.note_failure(failure)
            raise
        self.note(result)
        return result

    async def _bound(
        self, node: Coordinator, statements: Sequence[Statement], is_immediate: bool = False
    ) -> list[BoundStatement]:
        """Parse statements with the connection's state, and refuse those that may not run."""
        ops: list[BoundStatement] = []
        given = [{"op": "sql", "sql": each.sql, "params": each.params} for each in statements]
        if self._lease.name or (self.connection.lacks_lease_for(given) and not self._read_only):
            await self._lease.keep(node)
        for attached in self.connection.attach(
            list(map(for_update, given)) if is_immediate else given
        ):
            fields: dict[str, Any] = {name: attached[name] for name in attached if name != "op"}
            ops.append(op := await node.sql.parse(SqlStatement.model_validate(fields)))
            if op.locks_exclusively and self._read_only:
                raise Forbidden("The read-only token may not write, or lock for an update.")
            if op.locks_exclusively and self.transaction and self.transaction.read_only:
                raise query_only_failure()
            if len(ops) % limits.SLICE_ROWS == 0:
                await asyncio.sleep(0)
        return ops

    async def _serve_inside(
        self,
        transaction: OpenTransaction,
        work: Callable[[Coordinator], Awaitable[Served]],
        commits: bool,
    ) -> Served:
        """Serve a request in a transaction, and note it if a failure has ended that."""
        _check_open(transaction)
        survived = False

        async def watched(node: Coordinator) -> Served:
            nonlocal survived
            try:
                return await work(node)
            except QuorliteError:
                survived = transaction.token in node.transactions.by_token
                raise

        try:
            return await self._serve(watched, commits, repeatable=False)
        except UnknownTransaction:
            lost = TransactionExpired(
                "The transaction is rolled back, since it was idle for too long or its node has "
                "started again; run all of it again."
            )
            transaction.fail(lost)
            raise lost from None
        except QuorliteError as failure:
            if not survived:
                transaction.fail(failure)
            raise

    async def _serve(
        self, work: Callable[[Coordinator], Awaitable[Served]], writes: bool, repeatable: bool
    ) -> Served:
        return await self._server.serve(
            lambda node: node.sql.rebuilder.patiently(partial(work, node), repeatable), writes
        )


def _result_of(op: BoundStatement, results: bytes) -> Result:
    [result] = _decode_results(results)
    result.pages = op.stream.pages if op.stream else None
    return result


def _check_open(transaction: OpenTransaction) -> None:
    """Refuse to go on with a transaction that has failed."""
    if (failure := transaction.failure) is None:
        return
    if isinstance(failure, OutcomeUnknown):
        raise OutcomeUnknown(failure.message)
    kind = TransactionExpired if isinstance(failure, RolledBack) else TransactionClosed
    raise kind(
        f"An earlier error rolled this transaction back; end it with ROLLBACK. {failure.message}"
    )
