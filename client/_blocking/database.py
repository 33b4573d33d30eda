"""Implements the blocking API, whose methods each run the coroutine of the same name to its end."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar

from quorlite._blocking.lease import Lease
from quorlite._blocking.lock import Lock
from quorlite._blocking.transaction import Transaction
from quorlite._blocking.watch import Watch
from quorlite._core.database import AsyncDatabase, ScanPager, open_database
from quorlite._core.lease import DEFAULT_TTL_SECONDS, LeaseArgument
from quorlite._transport.access import CaFile, access_to
from quorlite._transport.blocking import BlockingTransport, run_inline
from quorlite._transport.router import DEFAULT_TIMEOUT_SECONDS, Router
from quorlite._transport.urls import node_urls
from quorlite._wire.answers import AtomicResult, Item, SqlResult
from quorlite._wire.exchange import Request
from quorlite._wire.requests import Op
from quorlite._wire.statements import Params
from quorlite._wire.streams import RowStream
from quorlite._wire.values import Number

Shape = TypeVar("Shape")


def connect(
    url: str | Sequence[str] | None = None,
    *,
    token: str | None = None,
    ca_file: CaFile | None = None,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
    discover: bool = True,
) -> "Database":
    """Connect to a cluster, or raise `Unavailable` if no node answers.

    `url` is one node, several separated by commas, or a list. It defaults to `QUORLITE_URL`, then
    to http://127.0.0.1:7401. `timeout` bounds each call in seconds, resends included. With
    `discover`, the client also fails over to the nodes that the cluster lists.

    `token` defaults to `QUORLITE_TOKEN`. For https URLs, `ca_file` has the authority to trust, and
    defaults to `QUORLITE_CA_FILE`, then to the system's. With either, a URL that has no scheme is
    https.
    """
    urls = node_urls(url, ca_file)
    access = access_to(urls, token, ca_file)
    router = Router(BlockingTransport(access), urls, timeout, access.url_of if discover else None)
    return Database(run_inline(open_database(router, access)))


class Database:
    """Gives blocking access to one cluster.

    It is made by `connect`. Threads and forked children may share it.
    """

    def __init__(self, core: AsyncDatabase) -> None:
        self._core = core

    def get(
        self, key: str, default: Any = None, *, stale: bool = False, as_of: int | None = None
    ) -> Any:
        """Return the key's value, or `default` if it is absent.

        A `stale` read needs no majority, and may be out of date.
        """
        return run_inline(self._core.get(key, default, stale=stale, as_of=as_of))

    def get_item(self, key: str, *, stale: bool = False, as_of: int | None = None) -> Item | None:
        """Return the key's value with its version, or None if the key is absent."""
        return run_inline(self._core.get_item(key, stale=stale, as_of=as_of))

    def get_many(self, keys: Iterable[str], *, as_of: int | None = None) -> dict[str, Any]:
        """Return the values of the keys that exist, all from one snapshot."""
        return run_inline(self._core.get_many(keys, as_of=as_of))

    def put(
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
        """Store a value and return its version.

        With `if_version`, raise `CheckFailed` unless the key is at that version. 0 means absent.
        """
        return run_inline(
            self._core.put(
                key,
                value,
                if_version=if_version,
                ttl=ttl,
                keep_ttl=keep_ttl,
                lease=lease,
                idempotency_key=idempotency_key,
            )
        )

    def put_many(
        self,
        values: Mapping[str, Any],
        *,
        ttl: float | None = None,
        keep_ttl: bool = False,
        lease: LeaseArgument = None,
        idempotency_key: str | None = None,
    ) -> int:
        """Store every value in one transaction, and return their version."""
        return run_inline(
            self._core.put_many(
                values, ttl=ttl, keep_ttl=keep_ttl, lease=lease, idempotency_key=idempotency_key
            )
        )

    def delete(
        self, key: str, *, if_version: int | None = None, idempotency_key: str | None = None
    ) -> bool:
        """Delete a key, and say whether it was there."""
        return run_inline(
            self._core.delete(key, if_version=if_version, idempotency_key=idempotency_key)
        )

    def add(
        self,
        key: str,
        by: Number,
        *,
        min: Number | None = None,
        max: Number | None = None,
        ttl: float | None = None,
        idempotency_key: str | None = None,
    ) -> Any:
        """Add to a key's number, which is 0 if the key is absent, and return the sum.

        A sum below `min` or above `max` raises `CheckFailed`. The key keeps its deadline, and `ttl`
        applies only if the key was absent.
        """
        return run_inline(
            self._core.add(key, by, min=min, max=max, ttl=ttl, idempotency_key=idempotency_key)
        )

    def scan(
        self,
        prefix: str = "",
        *,
        start: str | None = None,
        end: str | None = None,
        limit: int | None = None,
        reverse: bool = False,
        as_of: int | None = None,
    ) -> Iterator[Item]:
        """Yield the items of one snapshot in key order, from `start` up to but not `end`."""
        pages = ScanPager(self._core._router, prefix, start, end, limit, reverse, as_of)
        while not pages.finished:
            yield from run_inline(pages.next())

    def delete_range(
        self,
        prefix: str | None = None,
        *,
        start: str | None = None,
        end: str | None = None,
        idempotency_key: str | None = None,
    ) -> int:
        """Delete the keys that `scan` would give, in one transaction, and count them."""
        return run_inline(
            self._core.delete_range(prefix, start=start, end=end, idempotency_key=idempotency_key)
        )

    def atomic(self, ops: Iterable[Op], *, idempotency_key: str | None = None) -> AtomicResult:
        """Run ops such as `{"op": "put", "key": "a", "value": 1}` as one transaction."""
        return run_inline(self._core.atomic(ops, idempotency_key=idempotency_key))

    def sql(
        self,
        sql: str,
        params: Params | None = None,
        *,
        strategy: str | None = None,
        as_of: int | None = None,
        idempotency_key: str | None = None,
    ) -> SqlResult:
        """Run one statement as its own transaction. `params` is a list or a dict."""
        return run_inline(
            self._core.sql(
                sql, params, strategy=strategy, as_of=as_of, idempotency_key=idempotency_key
            )
        )

    def stream(
        self,
        sql: str,
        params: Params | None = None,
        *,
        strategy: str | None = None,
        as_of: int | None = None,
    ) -> RowStream:
        """Run a query as `sql` does, and return rows that take little memory however many."""
        return run_inline(self._core.stream(sql, params, strategy=strategy, as_of=as_of))

    def transaction(
        self, read_only: bool = False, *, as_of: int | None = None, deferred: bool = False
    ) -> "Transaction":
        """Return one attempt at a transaction, for use in a `with` block.

        Unlike `@transactional`, it is not run again after a conflict. A `deferred` one reads a
        snapshot and locks nothing until it writes, when it fails if what it read has changed.
        """
        return Transaction(self._core.transaction(read_only, as_of=as_of, deferred=deferred))

    def watch(
        self, prefix: str = "", *, table: str | None = None, after: int | None = None
    ) -> Watch:
        """Follow every commit to a prefix or a table, in order, from now or `after` a version."""
        return Watch(self._core.watch(prefix, table=table, after=after))

    def lease(self, *, ttl: float = DEFAULT_TTL_SECONDS) -> Lease:
        """Return a lease for use in a `with` block.

        The keys that are put with it go when the block ends, or `ttl` seconds after this process.
        """
        return Lease(self._core._router, ttl)

    def lock(self, key: str, *, value: Any = True, ttl: float = DEFAULT_TTL_SECONDS) -> Lock:
        """Return a lock for use in a `with` block. The key has `value` while it is held.

        It comes free `ttl` seconds after its holder stops renewing it.
        """
        return Lock(self._core._router, key, value, ttl)

    def status(self) -> dict[str, Any]:
        """Return the cluster's members and their health, as one node sees them."""
        return run_inline(self._core.status())

    def locate(self, key: str) -> dict[str, Any]:
        """Return the key's shard, and the nodes that hold it."""
        return run_inline(self._core.locate(key))

    def close(self) -> None:
        run_inline(self._core.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def send_request(db: Database, request: Request, shape: type[Shape]) -> Shape:
    """Send a request that `Database` has no method for, and return its answer parsed as `shape`.

    It fails over and raises as any method does. It is for Quorlite's own commands and packages.
    """
    return run_inline(db._core._router.call(request, shape))
