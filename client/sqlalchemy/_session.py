"""Gives each of SQLAlchemy's transactions one of the cluster's, from its first statement on.

The DB-API's default would read outside the transaction, and count a row that is read again as seen.
The ORM keeps the values that it loaded first, so it could still lose an update.

A transaction that has only read holds no locks, so it can outlive its node's record of it, as after
the idle limit or a crash. Its queries go on at its snapshot's version. Anything else needs a new
transaction, which takes the old one's place only if every earlier read gives the same answer in it.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec
import xxhash

from quorlite._blocking.database import Database
from quorlite._transport.blocking import run_inline
from quorlite._wire.answers import SqlResult
from quorlite._wire.requests import Op
from quorlite.dbapi._session import DbapiSession
from quorlite.protocol.errors import (
    Conflict,
    SnapshotTooOld,
    SqlError,
    TransactionExpired,
    UnknownTransaction,
)
from quorlite.protocol.sql_lexer import token_texts
from quorlite.protocol.statement_kinds import (
    changes_rows,
    locks_for_update,
    may_write,
    savepoint_control,
    verb_of,
)

_SETS_FOREIGN_KEYS = re.compile(r"\bforeign_keys\W*[=(]", re.IGNORECASE)
# Repeating more than this would keep one statement waiting for seconds.
REPEATABLE_READS = 1000


@dataclass
class _Reads:
    """Holds what a transaction that has taken no locks has run, with a digest of each answer."""

    # It is None once there are too many.
    answers: list[tuple[Sequence[Op], int]] | None = field(default_factory=list)
    snapshot: int | None = None

    def add(self, ops: Sequence[Op], results: list[SqlResult]) -> None:
        if _is_query(ops):
            self.snapshot = results[0].version
        if self.answers is None or len(self.answers) == REPEATABLE_READS:
            self.answers = None
        elif not results[0].settings:
            self.answers.append((ops, _digest(results)))


class EngineSession(DbapiSession):
    """Begins a transaction at any statement, unless `isolation_level` is None."""

    def __init__(self, database: Database) -> None:
        super().__init__(database)
        self.configure(self.autocommit, self.isolation_level)
        self.owner = EngineSession
        # The foreign keys to these tables are to be checked before the transaction commits.
        self.unchecked_parents: set[str] = set()
        # This is None unless the transaction is deferred, and has yet to lock anything.
        self._reads: _Reads | None = None
        # This is true while a transaction is open that `sqlite3` would not have begun yet.
        self._is_early = False

    def begin(self, read_only: bool = False, deferred: bool = False) -> None:
        super().begin(read_only, deferred)
        self._reads = _Reads() if deferred else None

    def lock_as_it_reads(self) -> None:
        """Begin the transaction that is due as an IMMEDIATE one."""
        if self.isolation_level is not None and not self.transaction:
            self._control("BEGIN IMMEDIATE", "BEGIN IMMEDIATE")

    def run(self, ops: Sequence[Op]) -> list[SqlResult]:
        if any(changes_rows(op["sql"]) or savepoint_control(op["sql"]) for op in ops):
            self._is_early = False
        elif self._is_early and _needs_no_transaction(ops[0]["sql"]):
            return run_inline(self.database._core._statements(ops))
        writes = any(may_write(op["sql"]) for op in ops)
        # A transaction that SAVEPOINT began has not recorded that statement.
        if (reads := self._reads) is None or self._savepoints:
            self._reads = None
            return super().run(ops)
        locks = writes or any(locks_for_update(op["sql"]) for op in ops)
        try:
            results = self._run_or_resume(ops, reads, locks)
        finally:
            if locks:
                self._reads = None
        reads.add(ops, results)
        return results

    def _run_or_resume(self, ops: Sequence[Op], reads: _Reads, locks: bool) -> list[SqlResult]:
        try:
            return super().run(ops)
        except (TransactionExpired, UnknownTransaction, Conflict) as loss:
            # A read's only conflict is a snapshot that is older than the cluster's history.
            if locks and isinstance(loss, Conflict):
                raise
            if not locks and _is_query(ops) and reads.snapshot is not None:
                with suppress(SnapshotTooOld):
                    return run_inline(self.database._core._statements(ops, as_of=reads.snapshot))
            if reads.answers is None:
                raise
            self._resume(reads)
        return super().run(ops)

    def _resume(self, reads: _Reads) -> None:
        """Put a new transaction in the lost one's place, or raise if it would read otherwise."""
        assert reads.answers is not None
        successor, snapshot = self.database.transaction(deferred=True), None
        changed = Conflict(
            "The transaction was idle for too long or lost its node, and what it had read has "
            "changed since. It is rolled back; run all of it again."
        )
        try:
            for ops, digest in reads.answers:
                results = run_inline(successor._core._statements(ops))
                if _digest(results) != digest:
                    raise changed
                snapshot = results[0].version if _is_query(ops) else snapshot
        except BaseException as error:
            successor.rollback()
            # A statement that ran before can only be refused because the schema has changed.
            if isinstance(error, SqlError):
                raise changed from error
            raise
        self.transaction, reads.snapshot = successor, snapshot

    def _needs_transaction(self, sql: str) -> bool:
        verb = verb_of(sql)
        # Programs make these settings as they connect, and end no transaction after them.
        is_setting = verb == "PRAGMA" and "=" in sql and not may_write(sql)
        is_setting |= verb in ("ATTACH", "DETACH")
        return self.isolation_level is not None and verb != "VACUUM" and not is_setting

    def _begin_implicitly(self) -> None:
        super()._begin_implicitly()
        self._is_early = True

    def _control(self, sql: str, action: str) -> None:
        # Programs may say BEGIN after a query, since in `sqlite3` that opens no transaction.
        if action.startswith("BEGIN") and self._has_only_queried():
            self._rollback()
        super()._control(sql, action)

    def _has_only_queried(self) -> bool:
        """Say whether the transaction was begun by a query, and has run nothing but queries."""
        return self._is_early and self._reads is not None and self._reads.answers is not None

    def _commit(self) -> None:
        # With nothing written, both come to the same, and a rollback needs no answer from the node.
        if self.transaction and self._reads and not self.transaction._core._has_writes:
            self._rollback()
        elif self.transaction:
            super()._commit()

    def _end_transaction(self) -> None:
        super()._end_transaction()
        self._reads, self.unchecked_parents = None, set()
        self._is_early = False


def _needs_no_transaction(sql: str) -> bool:
    """Say whether SQLite refuses or ignores a statement inside a transaction."""
    if (verb := verb_of(sql)) == "PRAGMA":
        return bool(_SETS_FOREIGN_KEYS.search(" ".join(token_texts(sql))))
    return verb == "VACUUM"


def _is_query(ops: Sequence[Op]) -> bool:
    """Say whether these statements read the snapshot, and do nothing else."""
    return all(verb_of(op["sql"]) in ("SELECT", "VALUES") for op in ops)


def _digest(results: list[SqlResult]) -> int:
    digest = xxhash.xxh3_128()
    for result in results:
        for page in result.pages or [msgspec.msgpack.encode(result.rows)]:
            digest.update(page)
    return digest.intdigest()
