"""Runs statements one after another, BEGIN and COMMIT among them, as an SQLite connection does."""

from collections.abc import Sequence

from quorlite._blocking.database import Database
from quorlite._blocking.transaction import Transaction
from quorlite._core.transaction import State
from quorlite._transport.blocking import run_inline
from quorlite._wire.answers import SqlResult
from quorlite._wire.requests import Op
from quorlite._wire.statements import sql_op
from quorlite.protocol.connection import (
    ConnectionState,
    SavepointNames,
    for_update,
    savepoint_statement,
)
from quorlite.protocol.errors import SqlError
from quorlite.protocol.statement_kinds import savepoint_control, verb_of


class SqlSession:
    """Runs each statement in the open transaction, or by itself if none is open.

    A transaction that has failed stays until it is ended, and refuses every statement. Otherwise
    the rest of its statements would run outside it, and commit one by one.
    """

    def __init__(self, database: Database) -> None:
        self.database = database
        self.transaction: Transaction | None = None
        # The session is one connection, whichever thread uses it and in whatever transaction.
        self.connection = database._core._connection = ConnectionState(
            database._core._connection.lease
        )
        # If a SAVEPOINT began the transaction, these are the names of the open savepoints.
        self._savepoints = SavepointNames()
        self._is_immediate = False

    @property
    def target(self) -> Database | Transaction:
        """Return the open transaction, or the database if none is open."""
        return self.transaction or self.database

    @property
    def state(self) -> State | None:
        return self.transaction._core._state if self.transaction else None

    def run(self, ops: Sequence[Op]) -> list[SqlResult]:
        """Run statements in one request, all or none."""
        control = savepoint_control(ops[0]["sql"]) if len(ops) == 1 else None
        if control and (self._savepoints or (control[0] == "SAVEPOINT" and not self.transaction)):
            return self._run_savepoint(ops, *control)
        if self.transaction and verb_of(ops[0]["sql"]) == "VACUUM":
            raise SqlError("cannot VACUUM from within a transaction")
        if self.transaction and self._is_immediate:
            ops = list(map(for_update, ops))
        return run_inline(self.target._core._statements(ops))

    def _run_savepoint(self, ops: Sequence[Op], verb: str, name: bytes) -> list[SqlResult]:
        """Run a statement on a savepoint, where the outermost one stands for BEGIN and COMMIT."""
        names = self._savepoints
        if verb == "RELEASE" and names.is_outermost(name):
            self._commit()
            return [SqlResult([], [], 0, None, 1, {})]
        if verb == "ROLLBACK" and self.state is State.FAILED and names.is_outermost(name):
            # All of it is undone already, so the program may go on as it would in SQLite.
            self._rollback()
            return self._run_savepoint([sql_op(savepoint_statement(name))], "SAVEPOINT", name)
        if not names:
            self.begin(deferred=True)
        try:
            results = run_inline(self.target._core._statements(ops))
        except BaseException:
            if not names:
                self._rollback()
            raise
        names.note(verb, name)
        return results

    def control(self, action: str) -> None:
        """Carry out a BEGIN, COMMIT or ROLLBACK that `transaction_control` has recognized."""
        if action.startswith("BEGIN"):
            self.begin(read_only=action == "BEGIN READ ONLY", deferred=action == "BEGIN")
        elif self.transaction is None:
            raise SqlError(f"There is no transaction for {action} to end.")
        elif action == "COMMIT":
            self.commit()
        else:
            self.rollback()

    def begin(self, read_only: bool = False, deferred: bool = False) -> None:
        if self.transaction:
            raise SqlError("A transaction is already open; end it with COMMIT or ROLLBACK.")
        self.transaction = self.database.transaction(read_only, deferred=deferred).__enter__()
        self._is_immediate = not (read_only or deferred)

    def commit(self) -> None:
        self._commit()

    def rollback(self) -> None:
        self._rollback()

    def _commit(self) -> None:
        try:
            self._commit_or_keep()
        finally:
            # A transaction in doubt is kept, since committing it again finds out how it ended.
            if self.state not in (State.IN_DOUBT, State.OPEN):
                self._end_transaction()

    def _commit_or_keep(self) -> None:
        """Commit. As in SQLite, a broken deferred foreign key leaves the transaction open."""
        if self.transaction:
            run_inline(self.transaction._core._commit(stay_open=True))
            self._end_transaction()

    def _rollback(self) -> None:
        if transaction := self.transaction:
            self._end_transaction()
            transaction.rollback()

    def _end_transaction(self) -> None:
        if self.transaction:
            self.transaction, self._savepoints = None, SavepointNames()
            self.connection.end_transaction()

    def close(self) -> None:
        try:
            if self.state is not State.IN_DOUBT:
                self.rollback()
        finally:
            self.database.close()
