"""Implements one attempt at an interactive transaction as coroutines, which `Transaction` runs too.

Any error from an operation ends the transaction, and every later operation or commit raises it
again. Code that catches an error and carries on therefore cannot commit half of its work. The
exception is a SQL statement's own error, which undoes only that statement, as it does in SQLite.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence, Set
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from enum import Enum
from itertools import count
from typing import Any, Self, TypeVar

from quorlite._core.connection import with_state
from quorlite._core.lease import LeaseArgument, lease_name
from quorlite._transport.router import OutcomeUnknown, Router
from quorlite._wire import requests
from quorlite._wire.answers import Item, Results, SqlResult, decode_raw, item_in, values_in
from quorlite._wire.exchange import Request
from quorlite._wire.requests import Op
from quorlite._wire.statements import Params, sql_op
from quorlite._wire.streams import RowStream, pages_of, streamed
from quorlite._wire.values import Number
from quorlite.protocol.answers import Empty
from quorlite.protocol.answers.data import (
    AddResult,
    Begun,
    DeleteResult,
    Entry,
    ScanResult,
    Written,
)
from quorlite.protocol.connection import ConnectionState
from quorlite.protocol.errors import (
    BadRequest,
    ConstraintViolation,
    LockNotAvailable,
    QuorliteError,
    SqlError,
    TooLarge,
    TransactionExpired,
    Unsupported,
)

Shape = TypeVar("Shape")

# A rollback only frees the locks sooner than the coordinator would by itself.
ROLLBACK_SECONDS = 1.0
# These never undo more than their own request.
_STATEMENT_ERRORS = (SqlError, Unsupported, LockNotAvailable)


class State(Enum):
    """Says how far a transaction has got. The values appear in error messages."""

    OPEN = "open"
    FAILED = "failed"
    IN_DOUBT = "being committed"
    COMMITTED = "committed"
    ROLLED_BACK = "rolled back"


async def whole_result(result: SqlResult, router: Router) -> SqlResult:
    """Return a result with all of its rows in `rows`. Other tasks run between its pages."""
    if result.pages is None:
        return result
    whole = replace(result, rows=[], streamed=None, pages=None)
    for page in pages_of(result):
        whole.rows.extend(page)
        await router.transport.sleep(0)
    return whole


class AsyncTransaction:
    """Offers the methods of `Transaction` to asyncio.

    Operations that are started together run one after another.
    """

    def __init__(
        self,
        router: Router,
        read_only: bool = False,
        retry_of: str | None = None,
        keys_to_lock: Set[str] = frozenset(),
        as_of: int | None = None,
        deferred: bool = False,
        connection: ConnectionState | None = None,
    ) -> None:
        self._router = router
        self._connection = connection or ConnectionState()
        self._savepoint_numbers = count(1)
        self._begin_request = requests.begin(read_only, retry_of, as_of, deferred)
        self._read_only = read_only
        self._deferred = deferred
        self._keys_to_lock = keys_to_lock
        # These reads are put off until the commit, so that their locks are held only briefly.
        self._commit_checks: list[Callable[[], Awaitable[None]]] = []
        self._one_at_a_time = router.transport.new_lock()
        self._state = State.OPEN
        self._id = ""
        self._coordinator = ""
        self._may_hold_locks = False
        self._has_writes = self._has_sql = False
        self._written_keys: set[str] = set()
        self._failure: BaseException | None = None
        self._commit_request: Request | None = None
        self._version: int | None = None

    @property
    def version(self) -> int | None:
        return self._version

    @property
    def _reads_a_snapshot(self) -> bool:
        """Say whether a read may give a key as it was some time ago."""
        return self._read_only or (self._deferred and not self._has_writes)

    async def get(self, key: str, default: Any = None, *, for_update: bool = False) -> Any:
        item = await self.get_item(key, for_update=for_update)
        return default if item is None else item.value

    async def get_item(self, key: str, *, for_update: bool = False) -> Item | None:
        row = await self._run(
            lambda: {
                "op": "get",
                "key": key,
                "for_update": for_update or key in self._keys_to_lock,
            },
            Results[Entry],
        )
        return item_in(row) if row.version else None

    async def get_many(self, keys: Iterable[str], *, for_update: bool = False) -> dict[str, Any]:
        def ops() -> list[Op]:
            return [
                {**op, "for_update": for_update or op["key"] in self._keys_to_lock}
                for op in requests.get_ops(keys)
            ]

        return values_in(await self._run_many(ops, Results[Entry]))

    async def put(
        self,
        key: str,
        value: Any,
        *,
        ttl: float | None = None,
        keep_ttl: bool = False,
        lease: LeaseArgument = None,
    ) -> None:
        await self._run(
            lambda: requests.put_op(key, value, ttl, keep_ttl, lease_name(lease)), Results[Empty]
        )

    async def put_many(
        self,
        values: Mapping[str, Any],
        *,
        ttl: float | None = None,
        keep_ttl: bool = False,
        lease: LeaseArgument = None,
    ) -> None:
        await self._run_many(
            lambda: requests.put_ops(values, ttl, keep_ttl, lease_name(lease)), Results[Empty]
        )

    async def delete(self, key: str) -> bool:
        result = await self._run(lambda: {"op": "delete", "key": key}, Results[DeleteResult])
        return bool(result.deleted)

    async def add(
        self,
        key: str,
        by: Number,
        *,
        min: Number | None = None,
        max: Number | None = None,
        ttl: float | None = None,
    ) -> Any:
        result = await self._run(
            lambda: requests.add_op(key, by, min, max, ttl), Results[AddResult]
        )
        return decode_raw(result.value)

    async def check(self, key: str, version: int) -> None:
        await self._run(lambda: {"op": "check", "key": key, "version": version}, Results[Empty])

    async def scan(
        self,
        prefix: str = "",
        *,
        start: str | None = None,
        end: str | None = None,
        limit: int | None = None,
        reverse: bool = False,
    ) -> AsyncIterator[Item]:
        for item in await self._scan(prefix, start, end, limit, reverse):
            yield item

    async def delete_range(
        self, prefix: str | None = None, *, start: str | None = None, end: str | None = None
    ) -> int:
        result = await self._run(
            lambda: requests.delete_range_op(prefix, start, end), Results[DeleteResult]
        )
        return result.deleted

    async def sql(
        self, sql: str, params: Params | None = None, *, strategy: str | None = None
    ) -> SqlResult:
        [result] = await self._statements([streamed(sql_op(sql, params, strategy))])
        return await whole_result(result, self._router)

    async def stream(
        self, sql: str, params: Params | None = None, *, strategy: str | None = None
    ) -> RowStream:
        return RowStream(*await self._statements([streamed(sql_op(sql, params, strategy))]))

    @asynccontextmanager
    async def savepoint(self) -> AsyncIterator[None]:
        name = await self._open_savepoint()
        try:
            yield
        except BaseException as error:
            await self._close_savepoint(name, error)
            raise
        await self._close_savepoint(name, None)

    async def _open_savepoint(self) -> str:
        name = f"quorlite_savepoint_{next(self._savepoint_numbers)}"
        await self.sql(f"SAVEPOINT {name}")
        return name

    async def _close_savepoint(self, name: str, error: BaseException | None) -> None:
        """Release a savepoint, and first roll back to it if its block raised an error."""
        if error is None:
            if self._state not in (State.COMMITTED, State.ROLLED_BACK):
                await self.sql(f"RELEASE {name}")
        elif self._state is State.OPEN:
            try:
                await self._statements([sql_op(f"ROLLBACK TO {name}"), sql_op(f"RELEASE {name}")])
            except QuorliteError as failure:
                # The block's writes are still there, and must never be committed.
                await self._fail(failure)
                raise

    async def commit(self) -> int:
        return await self._commit(stay_open=False)

    async def _commit(self, stay_open: bool) -> int:
        """Commit. With `stay_open`, a broken constraint or a busy lock leaves it open instead."""
        while self._state is State.OPEN and self._commit_checks:
            await self._commit_checks.pop()()
        async with self._one_at_a_time:
            if self._version is not None:
                return self._version
            in_doubt = self._state is State.IN_DOUBT
            if not in_doubt:
                await self._ensure_open()
            request = self._commit_request or requests.commit(self._id, self._has_writes, stay_open)
            request = request._replace(ends_sql=self._has_sql)
            # This is set first, so that an interrupted commit is not taken for a failed one.
            self._commit_request, self._state = request, State.IN_DOUBT
            try:
                committed = await self._router.call_coordinator(
                    self._coordinator, request, Written, in_doubt=in_doubt
                )
            except OutcomeUnknown:
                raise
            except QuorliteError as error:
                refused = isinstance(error, (ConstraintViolation, *_STATEMENT_ERRORS))
                if stay_open and refused and await self._is_still_open():
                    # The node never carries out that request now. The next one has a new key.
                    self._commit_request, self._state = None, State.OPEN
                else:
                    await self._fail(error)
                raise
            self._state, self._version = State.COMMITTED, committed.version
            return committed.version

    async def rollback(self) -> None:
        if self._state in (State.COMMITTED, State.IN_DOUBT):
            raise BadRequest(
                f"It is too late to roll back: the transaction is {self._state.value}."
            )
        self._state = State.ROLLED_BACK
        await self._release_locks()

    async def __aenter__(self) -> Self:
        await self._open()
        return self

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self._state is State.ROLLED_BACK:
            return
        if error_type is None:
            await self.commit()
        elif self._state in (State.OPEN, State.FAILED):
            await self.rollback()

    async def _scan(
        self, prefix: str, start: str | None, end: str | None, limit: int | None, reverse: bool
    ) -> list[Item]:
        if limit == 0:
            return []
        op = requests.present(
            op="scan", prefix=prefix, start=start, end=end, limit=limit, reverse=reverse
        )
        return [item_in(row) for row in (await self._run(lambda: op, Results[ScanResult])).items]

    async def _run(self, build_op: Callable[[], Op], shape: type[Results[Shape]]) -> Shape:
        return (await self._run_many(lambda: [build_op()], shape))[0]

    async def _run_many(
        self, build_ops: Callable[[], list[Op]], shape: type[Results[Shape]]
    ) -> list[Shape]:
        """Run key operations in one request, and end the transaction if one fails.

        They are built in here, so that the client's own refusal of one ends the transaction too.
        """
        try:
            async with self._one_at_a_time:
                await self._ensure_open()
                return await self._send(build_ops(), shape)
        except BaseException as error:
            if self._state is State.OPEN:
                await self._fail(error)
            raise

    async def _statements(self, ops: Sequence[Op]) -> list[SqlResult]:
        """Run statements in one request. If one fails, all of them are undone."""
        survived = False
        try:
            async with self._one_at_a_time:
                await self._ensure_open()
                try:
                    results = await self._send(
                        await with_state(self._connection, ops), Results[SqlResult]
                    )
                except QuorliteError as error:
                    if isinstance(error, ConstraintViolation):
                        self._connection.note_failure(error)
                    survived = await self._survives(error)
                    raise
                self._connection.note_results(map(vars, results))
                return results
        except BaseException as error:
            if self._state is State.OPEN and not survived:
                await self._fail(error)
            raise

    async def _survives(self, error: QuorliteError) -> bool:
        """Say whether the transaction is still open after a statement raised this error."""
        # These end the transaction only sometimes, as under OR ROLLBACK, so ask the coordinator.
        if isinstance(error, ConstraintViolation | BadRequest | TooLarge):
            return await self._is_still_open()
        return isinstance(error, _STATEMENT_ERRORS)

    async def _is_still_open(self) -> bool:
        try:
            await self._send([], Results[Empty])
        except QuorliteError:
            return False
        return True

    async def _send(self, ops: Sequence[Op], shape: type[Results[Shape]]) -> list[Shape]:
        for op in filter(requests.writes, ops):
            if requests.writes_a_key(op):
                self._connection.check_can_write()
            self._has_writes = True
            if isinstance(key := op.get("key"), str):
                self._written_keys.add(key)
        request = requests.run_ops(self._id, ops)
        self._has_sql |= request.statement_id is not None
        return (await self._router.call_coordinator(self._coordinator, request, shape)).results

    async def _open(self) -> None:
        async with self._one_at_a_time:
            await self._ensure_open()

    async def _ensure_open(self) -> None:
        """Begin the transaction if it has not begun, or raise if it has ended."""
        if self._state is State.OPEN and not self._id:
            # No op goes with this, so a transaction whose id never arrives holds no locks.
            self._coordinator, begun = await self._router.call_any(self._begin_request, Begun)
            self._id, self._may_hold_locks = begun.txn, True
        if self._state is State.FAILED:
            await self._release_locks()
            cause = self._failure
            error_type = type(cause) if isinstance(cause, QuorliteError) else TransactionExpired
            reason = cause if isinstance(cause, QuorliteError) else repr(cause)
            raise error_type(f"An earlier error rolled this transaction back: {reason}") from cause
        if self._state is not State.OPEN:
            raise BadRequest(f"The transaction is already {self._state.value}.")

    async def _fail(self, error: BaseException) -> None:
        self._state, self._failure = State.FAILED, error
        if isinstance(error, Exception):  # A cancellation or a Ctrl-C is not kept waiting.
            await self._release_locks()

    async def _release_locks(self) -> None:
        if self._may_hold_locks:
            self._may_hold_locks = False
            with suppress(QuorliteError):
                await self._router.call_coordinator(
                    self._coordinator,
                    requests.rollback(self._id),
                    Empty,
                    timeout=ROLLBACK_SECONDS,
                )
