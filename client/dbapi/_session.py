"""Runs a DB-API connection's statements, and begins and ends transactions where `sqlite3` does.

It departs from `sqlite3` only where that would drop writes without an error: `commit()` always
commits what is open, and a transaction that is lost refuses statements until it is rolled back.
Under the default settings, a write also fails rather than overwrite a change that was never read.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import msgspec

from quorlite._blocking.batch import Batch
from quorlite._blocking.database import Database
from quorlite._blocking.session import SqlSession
from quorlite._core.reruns import (
    is_refusal,
    note_commit,
)
from quorlite._core.transaction import State
from quorlite._transport.blocking import run_inline
from quorlite._wire.answers import SqlResult
from quorlite._wire.requests import Op
from quorlite._wire.statements import sql_op, with_parameters
from quorlite._wire.streams import streamed
from quorlite.dbapi._conversions import Conversion, conversion_in
from quorlite.dbapi._errors import ProgrammingError
from quorlite.dbapi._own_functions import OwnFunctions, folded
from quorlite.dbapi._row_memory import RowMemory
from quorlite.dbapi._values import bound, literal
from quorlite.protocol.answers.data import OverwrittenRows
from quorlite.protocol.connection import Counters
from quorlite.protocol.errors import (
    Conflict,
    ConstraintViolation,
    QuorliteError,
    SqlError,
    Unsupported,
)
from quorlite.protocol.sql_lexer import split_statements
from quorlite.protocol.sql_values import from_json
from quorlite.protocol.statement_kinds import (
    calls_function,
    changes_rows,
    has_word,
    locks_for_update,
    may_write,
    transaction_control,
    verb_of,
)

LEGACY_TRANSACTION_CONTROL = -1
_CONVERSION = '"quorlite conversion"'


class LostUpdate(Conflict):
    """A write would have overwritten a change that came after the connection's read of the row."""


class DbapiSession(SqlSession):
    """Adds `sqlite3`'s implicit transactions, counters and tracing to a session."""

    def __init__(self, database: Database) -> None:
        super().__init__(database)
        self.autocommit: int = LEGACY_TRANSACTION_CONTROL
        self.isolation_level: str | None = ""
        self.trace: Callable[[str], object] | None = None
        # A library that reruns work sets this, to hear of the commits that forbid that.
        self.owner: object = None
        self._own = OwnFunctions()
        self._built_in: dict[str, set[str]] = {}
        self._batch: Batch | None = None
        # The program has read that foreign keys are on, and has not turned them on itself.
        self._has_read_default = False
        # This has the rows read since the last commit, and is None once a setting is made by hand.
        self._memory: RowMemory | None = RowMemory()

    def configure(self, autocommit: int, isolation_level: str | None) -> None:
        """Take the program's own settings, which leave lost updates to it, as in `sqlite3`."""
        self.autocommit, self.isolation_level, self._memory = autocommit, isolation_level, None

    @property
    def in_transaction(self) -> bool:
        # Without autocommit one is always open, but no node hears of it before its first statement.
        return self.autocommit is False or self.transaction is not None

    @property
    def counters(self) -> Counters:
        return self.connection.counters or Counters()

    def execute(self, sql: str, params: Any) -> SqlResult | None:
        """Run one statement. There is no result if it is empty, or begins or ends a transaction."""
        if not (statement := _only_statement(sql)):
            return None
        if action := transaction_control(statement):
            if bound(sql, params).get("params"):
                raise ProgrammingError(f"{action} takes no parameters.")
            self._control(statement, action)
            return None
        with self._implicit_transaction(sql):
            op = self._traced(bound(sql, params))
            if not may_write(sql):
                op = streamed({**op, "report_shown": True} if self._memory else op)
            result = self._run_one(op)
        if self._memory and result.shown:
            self._memory.add(result.shown)
        return result

    def _run_one(self, op: Op) -> SqlResult:
        conversion = conversion_in(op["sql"], self._own)
        if conversion and (result := self._convert(conversion, op.get("params"))):
            return result
        was_off = self.connection.settings.get("foreign_keys") is False
        [result] = self.run([op])
        if verb_of(op["sql"]) == "PRAGMA":
            self._keep_default_foreign_keys(result, was_off)
        return result

    def _keep_default_foreign_keys(self, result: SqlResult, was_off: bool) -> None:
        """Go back to the cluster's default if the program is only putting back what it found.

        Migration tools read the setting, turn it off, and turn it on again if it was. ON would let
        a later REPLACE delete children, in a program that has never had foreign keys enforced.
        """
        settings = self.connection.settings
        if result.columns == ["foreign_keys"] and "foreign_keys" not in settings:
            self._has_read_default = result.rows == [[1]]
        elif result.settings and result.settings.get("foreign_keys"):
            if was_off and self._has_read_default:
                self.connection.settings = {
                    k: v for k, v in settings.items() if k != "foreign_keys"
                }
            self._has_read_default = False

    def _convert(self, conversion: Conversion, params: Any) -> SqlResult | None:
        """Run the several statements of a conversion so that they count, and fail, as one."""

        def query(sql: str, values: Any = None) -> SqlResult:
            return self.run([sql_op(sql, values)])[0]

        if isinstance(params, dict):
            params = {name: from_json(value) for name, value in params.items()}
        elif params:
            params = list(map(from_json, params))
        alone, counters = self.transaction is None, self.counters
        query(f"SAVEPOINT {_CONVERSION}")
        try:
            changes = conversion.run(query, params)
            query(f"RELEASE {_CONVERSION}")
        except BaseException:
            self.connection.count(counters)
            if alone:
                self._rollback()
            elif self.state is State.OPEN:
                query(f"ROLLBACK TO {_CONVERSION}")
                query(f"RELEASE {_CONVERSION}")
            raise
        if changes is None:
            return None
        self.connection.count(self.counters._replace(changes=changes))
        return SqlResult([], [], changes, None, 1, {})

    @contextmanager
    def defining(self) -> Iterator[OwnFunctions]:
        """Let a block change the program's definitions, and name to the nodes any that they have.

        Other names are left out, since a program may define any number of them.
        """
        if not self._built_in:
            ops = [sql_op("PRAGMA function_list"), sql_op("PRAGMA collation_list")]
            functions, collations = run_inline(self.database._core._statements(ops))
            self._built_in = {
                "function": {folded(row[0]) for row in functions.rows},
                "collation": {folded(row[1]) for row in collations.rows},
            }
        yield self._own
        shared: dict[str, Any] = {
            f"own_{kind}s": sorted(names & self._own.names(kind))
            for kind, names in self._built_in.items()
        }
        self.connection.settings = {**self.connection.settings, **shared}

    @contextmanager
    def without_foreign_keys(self) -> Iterator[None]:
        """Turn foreign keys off for a block, and then put back the setting, or the lack of one."""
        settings = self.connection.settings
        self.connection.settings = {**settings, "foreign_keys": False}
        try:
            yield
        finally:
            self.connection.settings = settings

    @contextmanager
    def one_snapshot(self) -> Iterator[None]:
        """Have a block's queries read in one transaction, which is the open one if there is one."""
        if self.transaction:
            yield
            return
        self.begin(read_only=True)
        try:
            yield
        finally:
            self._rollback()

    def execute_many(self, sql: str, rows: Iterable[Any]) -> int:
        """Run a write once for each set of parameters, and count the rows that it changed."""
        if not changes_rows(_only_statement(sql)):
            raise ProgrammingError("executemany() can only execute DML statements.")
        with self._implicit_transaction(sql), self._batching() as batch:
            for params in rows:
                batch.add(self._traced(bound(sql, params)))
                if batch.full:
                    batch.run()
        return batch.changes

    def execute_script(self, script: str) -> None:
        """Run statements up to the first that fails, sending neighbouring writes together."""
        if self.autocommit == LEGACY_TRANSACTION_CONTROL and self.transaction:
            self.commit()
        with self._batching() as batch:
            for sql in split_statements(script):
                # After inserts that a batch has merged, changes() would count the rows of them all.
                batched = changes_rows(sql) and not calls_function(sql, "CHANGES")
                if batch.full or not batched:
                    batch.run()
                if action := transaction_control(sql):
                    self._control(sql, action)
                    continue
                if self.autocommit is False and not self.transaction:
                    self._begin_implicitly()
                op = self._traced(sql_op(sql))
                if batched:
                    batch.add(op)
                else:
                    self.run([streamed(op)])

    def send_batched(self) -> None:
        """Send the writes that are waiting in a batch.

        The iterator that `execute_many` reads may itself use the connection, and must see them.
        """
        if self._batch:
            self._batch.run()

    def run(self, ops: Sequence[Op]) -> list[SqlResult]:
        commits = (
            self.owner is not None
            and not self.transaction
            and any(may_write(op["sql"]) for op in ops)
        )
        try:
            return self._run_guarded(ops)
        except QuorliteError as error:
            commits &= not is_refusal(error)
            raise
        finally:
            if commits:
                note_commit(self.owner)

    def _run_guarded(self, ops: Sequence[Op]) -> list[SqlResult]:
        memory = self._memory
        try:
            if memory and memory.oldest is not None and any(changes_rows(op["sql"]) for op in ops):
                return self._run_checked(ops, memory)
            return super().run(ops)
        except SqlError as error:
            self._own.explain(error)
            raise

    def _run_checked(self, ops: Sequence[Op], memory: RowMemory) -> list[SqlResult]:
        """Run writes, and fail their transaction if one overwrites a change that was not read."""
        # Outside a transaction, as in a script, they would commit before they could be checked.
        alone, counters = self.transaction is None, self.counters
        transaction = self.transaction or self.database.transaction()
        asking = [{**op, "report_overwritten_after": memory.oldest} for op in ops]
        partial: ConstraintViolation | None = None
        with transaction if alone else nullcontext():
            try:
                results = run_inline(transaction._core._statements(asking))
                overwritten = [result.overwritten for result in results]
            except ConstraintViolation as failure:
                if failure.kept is None:
                    raise
                partial, named = failure, failure.kept.get("overwritten")
                overwritten = [msgspec.convert(named, OverwrittenRows | None)]
            if any(rows and memory.has_stale(rows) for rows in overwritten):
                error = LostUpdate(
                    "The statement would overwrite a row that another transaction has changed "
                    "since this connection read it. Roll back, and read the row again."
                )
                self.connection.count(counters)
                run_inline(transaction._core._fail(error))
                raise error
        if alone:
            self.connection.end_transaction()
            self._forget_reads()
        if partial:
            raise partial
        return results

    def _forget_reads(self) -> None:
        self._memory = self._memory and RowMemory()

    def commit(self) -> None:
        if self.transaction:
            self._traced(sql_op("COMMIT"))
        self._commit()

    def rollback(self) -> None:
        was_open = self.transaction is not None
        # This comes first, so that a callback which fails cannot keep the locks held.
        super().rollback()
        if was_open:
            self._traced(sql_op("ROLLBACK"))

    def _commit(self) -> None:
        """Commit, and keep a transaction that fails to until it is rolled back.

        Programs repeat a commit that SQLite refused as busy. With nothing open, that would succeed.
        """
        was_open = self.transaction is not None
        try:
            self._commit_or_keep()
        finally:
            if was_open and self.state not in (State.OPEN, State.FAILED):
                note_commit(self.owner)
        self._forget_reads()

    def _control(self, sql: str, action: str) -> None:
        """Carry out a BEGIN, COMMIT or ROLLBACK statement, with SQLite's errors."""
        self._traced(sql_op(sql))
        if action.startswith("BEGIN"):
            if self.transaction:
                raise SqlError("cannot start a transaction within a transaction")
            self.control(action)
        elif not self.in_transaction:
            raise SqlError(f"cannot {action.lower()} - no transaction is active")
        elif action == "COMMIT":
            self._commit()
        else:
            super().rollback()

    def _begin_implicitly(self) -> None:
        sql = "BEGIN" if self.autocommit is False else f"BEGIN {self.isolation_level}"
        self._traced(sql_op(sql))
        self.begin(deferred=transaction_control(sql) == "BEGIN")

    @contextmanager
    def _implicit_transaction(self, sql: str) -> Iterator[None]:
        """Begin a transaction for a statement if one is due, and end one that its failure ends."""
        opens = not self.transaction and self._needs_transaction(sql)
        if opens:
            self._begin_implicitly()
        was_open, changes_before = self.state is State.OPEN, self.counters.total_changes
        try:
            yield
        except ConstraintViolation as error:
            # The program asked for this rollback, so it does not expect to find the transaction.
            asked = has_word(sql, "ROLLBACK") or error.sqlite_code == "SQLITE_CONSTRAINT_TRIGGER"
            if was_open and error.rolled_back and asked:
                super().rollback()
            raise
        except LostUpdate:
            # With no earlier write to lose, the program may simply read the row again.
            if opens and self.counters.total_changes == changes_before:
                super().rollback()
            raise
        except (SqlError, Unsupported) as refusal:
            # `sqlite3` begins none for a statement that does not compile. One left open here would
            # swallow a later change of schema, which the program expects to commit by itself.
            if opens and self.counters.total_changes == changes_before and not refusal.sqlite_code:
                super().rollback()
            raise

    def _needs_transaction(self, sql: str) -> bool:
        if self.autocommit != LEGACY_TRANSACTION_CONTROL:
            return not self.autocommit
        # A plain query opens none: nobody commits after one, and its locks would hold up writers.
        return self.isolation_level is not None and (changes_rows(sql) or locks_for_update(sql))

    @contextmanager
    def _batching(self) -> Iterator[Batch]:
        """Give a batch, and send what is left in it at the end of the block."""
        outer = self._batch
        batch = self._batch = Batch(self)
        try:
            yield batch
            batch.run()
        except Exception:
            batch.run()  # What is kept must not depend on where a batch happened to end.
            raise
        finally:
            self._batch = outer

    def _traced(self, op: Op) -> Op:
        """Pass a statement to the trace callback, if there is one, and return it."""
        if self.trace:
            self.trace(with_parameters(op["sql"], op.get("params", []), literal))
        return op


def _only_statement(sql: str) -> str:
    """Return the statement that a text holds, or an empty string if it holds none."""
    if "\0" in sql:
        raise ProgrammingError("the query contains a null character")
    if ";" not in sql and verb_of(sql):
        return sql
    statements = split_statements(sql)
    first = next(statements, "")
    if next(statements, None):
        raise ProgrammingError("You can only execute one statement at a time.")
    return first
