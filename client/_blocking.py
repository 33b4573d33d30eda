"""The blocking API: each method runs the coroutine of the same name to its end."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

from quorlite._access import CaFile, access_to
from quorlite._answers import AtomicResult, Item, SqlResult
from quorlite._blocking_transport import BlockingTransport, run_inline
from quorlite._database import AsyncDatabase, Pages, open_database
from quorlite._lock import DEFAULT_TTL_SECONDS, Lock
from quorlite._requests import Op
from quorlite._router import DEFAULT_TIMEOUT_SECONDS, Router
from quorlite._statements import Params
from quorlite._transaction import AsyncTransaction
from quorlite._urls import node_urls
from quorlite._values import Number
from quorlite._watch import Watch


def connect(
    url: str | Sequence[str] | None = None,
    *,
    token: str | None = None,
    ca_file: CaFile | None = None,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
    discover: bool = True,
) -> "Database":
    """Connect to a cluster, or raise `Unavailable` if none of the given nodes answers.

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
    return Database(run_inline(open_database(router)))


class Database:
    """A client of one cluster, made by `connect`. Threads and forked children may share it."""

    def __init__(self, core: AsyncDatabase) -> None:
        self._core = core

    def get(
        self, key: str, default: Any = None, *, stale: bool = False, as_of: int | None = None
    ) -> Any:
        """The key's value, or `default`. A `stale` read needs no majority and may be old."""
        return run_inline(self._core.get(key, default, stale=stale, as_of=as_of))

    def get_item(self, key: str, *, stale: bool = False, as_of: int | None = None) -> Item | None:
        """The value with its version, or None if the key is absent."""
        return run_inline(self._core.get_item(key, stale=stale, as_of=as_of))

    def put(
        self,
        key: str,
        value: Any,
        *,
        if_version: int | None = None,
        ttl: float | None = None,
        keep_ttl: bool = False,
        idempotency_key: str | None = None,
    ) -> int:
        """Store a value and give its version. `if_version=0` requires the key to be absent."""
        return run_inline(
            self._core.put(
                key,
                value,
                if_version=if_version,
                ttl=ttl,
                keep_ttl=keep_ttl,
                idempotency_key=idempotency_key,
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
        """Add to a number (0 if absent) and give the sum. Past a bound it is `CheckFailed`.

        The key keeps its deadline. `ttl` applies only if the key was absent.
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
        pages = Pages(self._core._router, prefix, start, end, limit, reverse, as_of)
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

    def transaction(self, read_only: bool = False, *, as_of: int | None = None) -> "Transaction":
        """One attempt, for a `with` block. `@transactional` also reruns it after a conflict."""
        return Transaction(self._core.transaction(read_only, as_of=as_of))

    def watch(
        self, prefix: str = "", *, table: str | None = None, after: int | None = None
    ) -> Watch:
        """Every commit to a prefix or a table, in order, from now or `after` a version."""
        return Watch(self._core.watch(prefix, table=table, after=after))

    def lock(self, key: str, *, ttl: float = DEFAULT_TTL_SECONDS) -> Lock:
        """A lock for a `with` block. It comes free `ttl` seconds after its holder is lost."""
        return Lock(self._core, key, ttl)

    def status(self) -> dict[str, Any]:
        """The cluster's members and their health, as one node sees them."""
        return run_inline(self._core.status())

    def locate(self, key: str) -> dict[str, Any]:
        """The key's shard, and the nodes that hold it."""
        return run_inline(self._core.locate(key))

    def close(self) -> None:
        run_inline(self._core.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Transaction:
    """One attempt at a transaction. Its `with` block commits, or rolls back on an exception.

    Each operation takes its locks at once. Any error ends the transaction, even if it is caught,
    except a SQL statement's own.
    """

    def __init__(self, core: AsyncTransaction) -> None:
        self._core = core

    @property
    def version(self) -> int | None:
        """The commit's version, or None until then."""
        return self._core.version

    def get(self, key: str, default: Any = None, *, for_update: bool = False) -> Any:
        """The key's value, or `default`. `for_update` takes the lock that a write will need."""
        return run_inline(self._core.get(key, default, for_update=for_update))

    def get_item(self, key: str, *, for_update: bool = False) -> Item | None:
        return run_inline(self._core.get_item(key, for_update=for_update))

    def put(
        self, key: str, value: Any, *, ttl: float | None = None, keep_ttl: bool = False
    ) -> None:
        run_inline(self._core.put(key, value, ttl=ttl, keep_ttl=keep_ttl))

    def delete(self, key: str) -> bool:
        return run_inline(self._core.delete(key))

    def add(
        self,
        key: str,
        by: Number,
        *,
        min: Number | None = None,
        max: Number | None = None,
        ttl: float | None = None,
    ) -> Any:
        return run_inline(self._core.add(key, by, min=min, max=max, ttl=ttl))

    def check(self, key: str, version: int) -> None:
        """Fail with `CheckFailed` unless the key is at this version. 0 means absent."""
        run_inline(self._core.check(key, version))

    def scan(
        self,
        prefix: str = "",
        *,
        start: str | None = None,
        end: str | None = None,
        limit: int | None = None,
        reverse: bool = False,
    ) -> Iterator[Item]:
        """Lock a range and read it in one request."""
        return iter(run_inline(self._core._scan(prefix, start, end, limit, reverse)))

    def delete_range(
        self, prefix: str | None = None, *, start: str | None = None, end: str | None = None
    ) -> int:
        return run_inline(self._core.delete_range(prefix, start=start, end=end))

    def sql(
        self, sql: str, params: Params | None = None, *, strategy: str | None = None
    ) -> SqlResult:
        """Run one statement. If it fails by its own fault, the transaction stays open."""
        return run_inline(self._core.sql(sql, params, strategy=strategy))

    def commit(self) -> int:
        """Commit and give the version. After `OutcomeUnknown`, call it again to find out."""
        return run_inline(self._core.commit())

    def rollback(self) -> None:
        run_inline(self._core.rollback())

    def __enter__(self) -> Self:
        run_inline(self._core.__aenter__())
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        run_inline(self._core.__aexit__(error_type))
