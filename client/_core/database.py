"""Implements the operations on a database as coroutines, which the blocking `Database` runs too."""

import threading
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from typing import Any, Self, TypeVar

from quorlite._core.connection import SharedState, with_state
from quorlite._core.connection_lease import ConnectionLease
from quorlite._core.lease import DEFAULT_TTL_SECONDS, AsyncLease, LeaseArgument, lease_name
from quorlite._core.lock import AsyncLock
from quorlite._core.transaction import AsyncTransaction, whole_result
from quorlite._core.watch import AsyncWatch
from quorlite._transport.access import Access, CaFile, access_to
from quorlite._transport.router import DEFAULT_TIMEOUT_SECONDS, Router
from quorlite._transport.urls import node_urls
from quorlite._wire import requests
from quorlite._wire.answers import (
    AtomicResult,
    Item,
    Results,
    SqlResult,
    decode_raw,
    item_in,
    values_in,
)
from quorlite._wire.requests import Op
from quorlite._wire.statements import Params, sql_op
from quorlite._wire.streams import RowStream, streamed
from quorlite._wire.values import Number, encode
from quorlite.protocol.answers.data import (
    Committed,
    Deleted,
    Entry,
    ScanPage,
    Written,
)
from quorlite.protocol.connection import ConnectionState
from quorlite.protocol.errors import BadRequest, ConstraintViolation, NotFound
from quorlite.protocol.statement_kinds import verb_of

Shape = TypeVar("Shape")

PAGE_ITEMS = 1000


async def connect_async(
    url: str | Sequence[str] | None = None,
    *,
    token: str | None = None,
    ca_file: CaFile | None = None,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
    discover: bool = True,
) -> "AsyncDatabase":
    """Connect as `connect` does, for use on the running event loop."""
    # The imports are here so that a blocking program does not wait for asyncio to load.
    from asyncio import current_task

    from quorlite._transport.event_loop import AsyncioTransport

    urls = node_urls(url, ca_file)
    access = access_to(urls, token, ca_file)
    discovery = access.url_of if discover else None
    router = Router(AsyncioTransport(access), urls, timeout, discovery)
    return await open_database(router, access, current_task)


async def open_database(
    router: Router, access: Access, caller: Callable[[], object] = threading.current_thread
) -> "AsyncDatabase":
    """Return a database once the router has reached a node, or close the router and raise."""
    try:
        await router.connect()
    except BaseException:
        await router.close()
        raise
    return AsyncDatabase(router, SharedState(caller, ConnectionLease(router, access)))


class AsyncDatabase:
    """Offers the methods of `Database` to asyncio.

    It is made by `connect_async`. Tasks of one event loop may share it.
    """

    def __init__(self, router: Router, connection: ConnectionState) -> None:
        self._router = router
        self._connection = connection

    async def get(
        self, key: str, default: Any = None, *, stale: bool = False, as_of: int | None = None
    ) -> Any:
        try:
            return decode_raw(
                (await self._router.call(requests.get(key, stale, as_of), Entry)).value
            )
        except NotFound:
            return default

    async def get_item(
        self, key: str, *, stale: bool = False, as_of: int | None = None
    ) -> Item | None:
        try:
            return item_in(await self._router.call(requests.get(key, stale, as_of), Entry))
        except NotFound:
            return None

    async def get_many(self, keys: Iterable[str], *, as_of: int | None = None) -> dict[str, Any]:
        read = await self._run_whole(requests.get_ops(keys), None, as_of, Results[Entry])
        return values_in(read.results)

    async def put(
        self,
        key: str,
        value: Any,
        *,
        if_version: int | None = None,
        ttl: float | None = None,
        keep_ttl: bool = False,
        lease: LeaseArgument = None,
        idempotency_key: str | None = None,
    ) -> int:
        self._connection.check_can_write()
        request = requests.write(
            "PUT", key, encode(value), if_version, idempotency_key, ttl, keep_ttl, lease_name(lease)
        )
        return (await self._router.call(request, Written)).version

    async def put_many(
        self,
        values: Mapping[str, Any],
        *,
        ttl: float | None = None,
        keep_ttl: bool = False,
        lease: LeaseArgument = None,
        idempotency_key: str | None = None,
    ) -> int:
        ops = requests.put_ops(values, ttl, keep_ttl, lease_name(lease))
        return (await self._run_whole(ops, idempotency_key, None, Written)).version

    async def delete(
        self, key: str, *, if_version: int | None = None, idempotency_key: str | None = None
    ) -> bool:
        self._connection.check_can_write()
        request = requests.write("DELETE", key, None, if_version, idempotency_key)
        return (await self._router.call(request, Deleted)).deleted

    async def add(
        self,
        key: str,
        by: Number,
        *,
        min: Number | None = None,
        max: Number | None = None,
        ttl: float | None = None,
        idempotency_key: str | None = None,
    ) -> Any:
        op = requests.add_op(key, by, min, max, ttl)
        return (await self.atomic([op], idempotency_key=idempotency_key)).results[0]["value"]

    async def scan(
        self,
        prefix: str = "",
        *,
        start: str | None = None,
        end: str | None = None,
        limit: int | None = None,
        reverse: bool = False,
        as_of: int | None = None,
    ) -> AsyncIterator[Item]:
        pages = ScanPager(self._router, prefix, start, end, limit, reverse, as_of)
        while not pages.finished:
            for item in await pages.next():
                yield item

    async def delete_range(
        self,
        prefix: str | None = None,
        *,
        start: str | None = None,
        end: str | None = None,
        idempotency_key: str | None = None,
    ) -> int:
        op = requests.delete_range_op(prefix, start, end)
        return int((await self.atomic([op], idempotency_key=idempotency_key)).results[0]["deleted"])

    async def atomic(
        self, ops: Iterable[Op], *, idempotency_key: str | None = None
    ) -> AtomicResult:
        listed = list(ops)
        if not all(isinstance(op, Mapping) for op in listed):
            raise BadRequest('atomic() takes a list of dicts, such as [{"op": "get", "key": "a"}].')
        answer = await self._run_whole(listed, idempotency_key, None, Committed)
        results = decode_raw(answer.results)
        # As in any transaction, its PRAGMAs end with it.
        self._connection.for_transaction().note_results(results)
        return AtomicResult(answer.version, results)

    async def sql(
        self,
        sql: str,
        params: Params | None = None,
        *,
        strategy: str | None = None,
        as_of: int | None = None,
        idempotency_key: str | None = None,
    ) -> SqlResult:
        op = streamed(sql_op(sql, params, strategy))
        [result] = await self._statements([op], idempotency_key, as_of)
        return await whole_result(result, self._router)

    async def stream(
        self,
        sql: str,
        params: Params | None = None,
        *,
        strategy: str | None = None,
        as_of: int | None = None,
    ) -> RowStream:
        op = streamed(sql_op(sql, params, strategy))
        return RowStream(*await self._statements([op], as_of=as_of))

    def transaction(
        self, read_only: bool = False, *, as_of: int | None = None, deferred: bool = False
    ) -> AsyncTransaction:
        read_only = read_only or as_of is not None
        return AsyncTransaction(
            self._router,
            read_only,
            as_of=as_of,
            deferred=deferred,
            connection=self._connection.for_transaction(),
        )

    def watch(
        self, prefix: str = "", *, table: str | None = None, after: int | None = None
    ) -> AsyncWatch:
        return AsyncWatch(self._router, prefix, table, after)

    def lease(self, *, ttl: float = DEFAULT_TTL_SECONDS) -> AsyncLease:
        return AsyncLease(self._router, ttl)

    def lock(self, key: str, *, value: Any = True, ttl: float = DEFAULT_TTL_SECONDS) -> AsyncLock:
        return AsyncLock(self._router, key, value, ttl)

    async def status(self) -> dict[str, Any]:
        return await self._router.call(requests.STATUS, dict[str, Any])

    async def locate(self, key: str) -> dict[str, Any]:
        return await self._router.call(requests.locate(key), dict[str, Any])

    async def close(self) -> None:
        if isinstance(lease := self._connection.lease, ConnectionLease):
            await lease.revoke()
        await self._router.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _statements(
        self, ops: Sequence[Op], idempotency_key: str | None = None, as_of: int | None = None
    ) -> list[SqlResult]:
        """Run statements in one request, as one transaction."""
        results = (await self._run_whole(ops, idempotency_key, as_of, Results[SqlResult])).results
        # As in SQLite, `defer_foreign_keys` may be set just before its transaction begins.
        if (
            "defer_foreign_keys" in self._connection.settings
            and verb_of(ops[-1]["sql"]) != "PRAGMA"
        ):
            self._connection.end_transaction()
        self._connection.note_results(map(vars, results))
        return results

    async def _run_whole(
        self, ops: Sequence[Op], idempotency_key: str | None, as_of: int | None, shape: type[Shape]
    ) -> Shape:
        connection = self._connection
        if any(map(requests.writes_a_key, ops)):
            connection.check_can_write()
        request = requests.atomic(await with_state(connection, ops), idempotency_key, as_of)
        try:
            return await self._router.call(request, shape)
        except ConstraintViolation as error:
            connection.note_failure(error)
            connection.end_transaction()
            raise


class ScanPager:
    """Fetches the pages of one scan.

    The cursor names the snapshot, so any node can serve the next page.
    """

    def __init__(
        self,
        router: Router,
        prefix: str,
        start: str | None,
        end: str | None,
        limit: int | None,
        reverse: bool,
        as_of: int | None,
    ) -> None:
        requests.whole_number("limit", limit)
        self._router = router
        self._bounds = requests.present(
            prefix=prefix, start=start, end=end, as_of=requests.whole_number("as_of", as_of)
        )
        self._reverse = reverse
        self._page_items = min(limit or PAGE_ITEMS, PAGE_ITEMS)
        self._wanted = limit
        self._cursor: str | None = None
        self.finished = limit == 0

    async def next(self) -> list[Item]:
        request = requests.scan_page(self._bounds, self._page_items, self._reverse, self._cursor)
        page = await self._router.call(request, ScanPage)
        items = [item_in(row) for row in page.items[: self._wanted]]
        if self._wanted is not None:
            self._wanted -= len(items)
        self._cursor = page.cursor
        self.finished = page.cursor is None or self._wanted == 0
        return items
