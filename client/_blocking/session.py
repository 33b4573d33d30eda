"""Runs statements one after another, BEGIN and COMMIT among them, as an SQLite connection does."""

from collections.abc import Sequence

from quorlite._blocking.database import Database
from quorlite._blocking.transaction import Transaction
from quorlite._core.transaction import State
from quorlite._transport.blocking import run_inline
from quorlite._wire.answers import SqlResult
from quorlite._wire.requests import Op
from quorlite.protocol.errors import SqlError


class SqlSession:
    """Runs each statement in the open transaction, or by itself if none is open.

    A transaction that has failed stays until it is ended, and refuses every statement. Otherwise
    the rest of its statements would run outside it, and commit one by one.
    """

    def __init__(self, database: Database) -> None:
        self.database = database
        self.transaction: Transaction | None = None

    @property
    def target(self) -> Database | Transaction:
        """Return the open transaction, or the database if none is open."""
        return self.transaction or self.database

    @property
    def state(self) -> State | None:
        return self.transaction._core._state if self.transaction else None

    def run(self, ops: Sequence[Op]) -> list[SqlResult]:
        """Run statements in one request, all or none."""
        return run_inline(self.target._core._statements(ops))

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

    def commit(self) -> None:
        try:
            if self.transaction:
                self.transaction.commit()
        finally:
            # A transaction in doubt is kept, since committing it again finds out how it ended.
            if self.state is not State.IN_DOUBT:
                self.transaction = None

    def rollback(self) -> None:
        transaction, self.transaction = self.transaction, None
        if transaction:
            transaction.rollback()

    def close(self) -> None:
        try:
            if self.state is not State.IN_DOUBT:
                self.rollback()
        finally:
            self.database.close()
