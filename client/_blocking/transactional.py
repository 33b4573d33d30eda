"""Implements `@transactional`, which reruns a function until its transaction commits."""

import functools
import inspect
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, TypeVar, overload

from quorlite._blocking.database import Database
from quorlite._blocking.transaction import Transaction
from quorlite._core.database import AsyncDatabase
from quorlite._core.reruns import (
    Reruns,
    is_refusal,
    split_arguments,
)
from quorlite._core.transaction import AsyncTransaction
from quorlite.protocol.errors import (
    QuorliteError,
    Unavailable,
)

Rest = ParamSpec("Rest")
Result = TypeVar("Result")
Owner = TypeVar("Owner")


# These overlap if a function's first two arguments are both transactions. The first is used.
@overload
def transactional(  # type: ignore[overload-overlap]
    function: Callable[Concatenate[Transaction, Rest], Result],
) -> Callable[Concatenate[Database | Transaction, Rest], Result]: ...
@overload
def transactional(  # type: ignore[overload-overlap]
    function: Callable[Concatenate[AsyncTransaction, Rest], Coroutine[Any, Any, Result]],
) -> Callable[Concatenate[AsyncDatabase | AsyncTransaction, Rest], Coroutine[Any, Any, Result]]: ...
@overload
def transactional(
    function: Callable[Concatenate[Owner, Transaction, Rest], Result],
) -> Callable[Concatenate[Owner, Database | Transaction, Rest], Result]: ...
@overload
def transactional(
    function: Callable[Concatenate[Owner, AsyncTransaction, Rest], Coroutine[Any, Any, Result]],
) -> Callable[
    Concatenate[Owner, AsyncDatabase | AsyncTransaction, Rest], Coroutine[Any, Any, Result]
]: ...
@overload
def transactional(
    *, deferred: bool = False
) -> Callable[[Callable[..., Result]], Callable[..., Result]]: ...
def transactional(
    function: Callable[..., Any] | None = None, *, deferred: bool = False
) -> Callable[..., Any]:
    """Let a function or method whose first argument is a transaction take a database too.

    Given a database, it runs in a new transaction, and runs again if that is rolled back, until
    the client's timeout. Given a transaction, it simply becomes part of that one.

    With `deferred`, the first attempt locks nothing until it writes.
    """
    if function is None:
        return functools.partial(_transactional, deferred=deferred)
    return _transactional(function, deferred)


def _transactional(function: Callable[..., Any], deferred: bool) -> Callable[..., Any]:
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError("A generator cannot be transactional: it would run after the commit.")

    @functools.wraps(function)
    def run_blocking(*arguments: Any, **keywords: Any) -> Any:
        before, target, after = split_arguments(function, arguments, Database, Transaction)
        if isinstance(target, Transaction):
            return function(*arguments, **keywords)
        attempts = _Attempts(target._core, deferred)

        def attempt() -> Any:
            with Transaction(attempts.next()) as transaction:
                return function(*before, transaction, *after, **keywords)

        return attempts.call(attempt)

    @functools.wraps(function)
    async def run_async(*arguments: Any, **keywords: Any) -> Any:
        before, target, after = split_arguments(
            function, arguments, AsyncDatabase, AsyncTransaction
        )
        if isinstance(target, AsyncTransaction):
            return await function(*arguments, **keywords)
        attempts = _Attempts(target, deferred)

        async def attempt() -> Any:
            async with attempts.next() as transaction:
                return await function(*before, transaction, *after, **keywords)

        return await attempts.call_async(attempt, target._router.transport.sleep)

    return run_async if inspect.iscoroutinefunction(function) else run_blocking


class _Attempts(Reruns):
    """Makes the attempts of one call, and passes on to each what the earlier ones learned."""

    _current: AsyncTransaction

    def __init__(self, database: AsyncDatabase, deferred: bool) -> None:
        super().__init__(database, database._router.timeout)
        self._deferred = deferred
        self._router = database._router
        self._connection = database._connection.for_transaction()
        self._retry_of: str | None = None
        self._written_keys: set[str] = set()
        self._refused_by: set[str] = set()

    def next(self) -> AsyncTransaction:
        # Two reruns that both took a shared lock before writing would only deadlock again.
        self._current = AsyncTransaction(
            self._router,
            retry_of=self._retry_of,
            keys_to_lock=self._written_keys,
            deferred=self._deferred and not self.was_overtaken,
            connection=self._connection.for_transaction(),
        )
        return self._current

    def refusal_in(self, error: Exception) -> BaseException | None:
        attempt = self._current
        # Unless this error ended the attempt, it may have committed, or the error is unrelated.
        is_own = isinstance(error, QuorliteError) and type(attempt._failure) is type(error)
        if not (is_own and is_refusal(error)):
            return None
        if isinstance(error, Unavailable):
            # This coordinator may be the only node that is cut off, so try the others.
            if attempt._coordinator in self._refused_by:
                return None
            self._refused_by.add(attempt._coordinator)
        self._retry_of = attempt._id
        self._written_keys |= attempt._written_keys
        return error
