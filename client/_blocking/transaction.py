"""Implements the blocking transaction, whose methods each run the coroutine of the same name."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

from quorlite._core.lease import LeaseArgument
from quorlite._core.transaction import AsyncTransaction
from quorlite._transport.blocking import run_inline
from quorlite._wire.answers import Item, SqlResult
from quorlite._wire.statements import Params
from quorlite._wire.streams import RowStream
from quorlite._wire.values import Number


class Transaction:
    """Makes one attempt at a transaction. Its `with` block commits, or rolls back on an exception.

    Each operation takes its locks at once, unless the transaction is deferred. Any error ends the
    transaction, even if it is caught, except a SQL statement's own.
    """

    def __init__(self, core: AsyncTransaction) -> None:
        self._core = core

    @property
    def version(self) -> int | None:
        """Return the commit's version, or None before the commit."""
        return self._core.version

    def get(self, key: str, default: Any = None, *, for_update: bool = False) -> Any:
        """Return the key's value, or `default` if it is absent.

        `for_update` takes the lock that a later write will need.
        """
        return run_inline(self._core.get(key, default, for_update=for_update))

    def get_item(self, key: str, *, for_update: bool = False) -> Item | None:
        return run_inline(self._core.get_item(key, for_update=for_update))

    def get_many(self, keys: Iterable[str], *, for_update: bool = False) -> dict[str, Any]:
        """Return the values of the keys that exist, read in one request."""
        return run_inline(self._core.get_many(keys, for_update=for_update))

    def put(
        self,
        key: str,
        value: Any,
        *,
        ttl: float | None = None,
        keep_ttl: bool = False,
        lease: LeaseArgument = None,
    ) -> None:
        run_inline(self._core.put(key, value, ttl=ttl, keep_ttl=keep_ttl, lease=lease))

    def put_many(
        self,
        values: Mapping[str, Any],
        *,
        ttl: float | None = None,
        keep_ttl: bool = False,
        lease: LeaseArgument = None,
    ) -> None:
        run_inline(self._core.put_many(values, ttl=ttl, keep_ttl=keep_ttl, lease=lease))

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

    def stream(
        self, sql: str, params: Params | None = None, *, strategy: str | None = None
    ) -> RowStream:
        """Run a query as `sql` does, and return rows that take little memory however many."""
        return run_inline(self._core.stream(sql, params, strategy=strategy))

    @contextmanager
    def savepoint(self) -> Iterator[None]:
        """Undo what a `with` block writes if it raises an exception. The transaction stays open."""
        name = run_inline(self._core._open_savepoint())
        try:
            yield
        except BaseException as error:
            run_inline(self._core._close_savepoint(name, error))
            raise
        run_inline(self._core._close_savepoint(name, None))

    def commit(self) -> int:
        """Commit and return the version. After `OutcomeUnknown`, call it again to find out."""
        return run_inline(self._core.commit())

    def rollback(self) -> None:
        run_inline(self._core.rollback())

    def __enter__(self) -> Self:
        run_inline(self._core.__aenter__())
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        run_inline(self._core.__aexit__(error_type))
