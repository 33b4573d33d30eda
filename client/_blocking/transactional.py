"""Implements `@transactional`, which reruns a function until its transaction commits."""

import functools
import inspect
import time
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, TypeVar, overload

from quorlite._blocking.database import Database
from quorlite._blocking.transaction import Transaction
from quorlite._core.database import AsyncDatabase
from quorlite._core.transaction import AsyncTransaction
from quorlite._transport.blocking import run_inline
from quorlite._transport.router import backoff_seconds
from quorlite.protocol.errors import (
    Overloaded,
    QuorliteError,
    RolledBack,
    Unavailable,
    UnknownTransaction,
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
        before, target, after = _split(function, arguments, Database, Transaction)
        if isinstance(target, Transaction):
            return function(*arguments, **keywords)
        attempts = _Attempts(target._core, deferred)
        while True:
            try:
                with Transaction(attempts.next()) as transaction:
                    return function(*before, transaction, *after, **keywords)
            except QuorliteError as error:
                if not run_inline(attempts.prepare_rerun(error)):
                    raise

    @functools.wraps(function)
    async def run_async(*arguments: Any, **keywords: Any) -> Any:
        before, target, after = _split(function, arguments, AsyncDatabase, AsyncTransaction)
        if isinstance(target, AsyncTransaction):
            return await function(*arguments, **keywords)
        attempts = _Attempts(target, deferred)
        while True:
            try:
                async with attempts.next() as transaction:
                    return await function(*before, transaction, *after, **keywords)
            except QuorliteError as error:
                if not await attempts.prepare_rerun(error):
                    raise

    return run_async if inspect.iscoroutinefunction(function) else run_blocking


def _split(
    function: Callable[..., Any], arguments: tuple[Any, ...], database: type, transaction: type
) -> tuple[tuple[Any, ...], Any, tuple[Any, ...]]:
    """Cut the arguments at the database or transaction, which in a method comes after `self`."""
    for position, argument in enumerate(arguments[:2]):
        if isinstance(argument, (database, transaction)):
            return arguments[:position], argument, arguments[position + 1 :]
    raise TypeError(
        f"The first positional argument of {function.__qualname__}() must be a "
        f"quorlite.{database.__name__} or a quorlite.{transaction.__name__}."
    )


class _Attempts:
    """Makes the attempts of one call, and passes on to each what the earlier ones learned."""

    _current: AsyncTransaction

    def __init__(self, database: AsyncDatabase, deferred: bool) -> None:
        self._deferred = deferred
        self._router = database._router
        self._connection = database._connection.for_transaction()
        self._deadline = time.monotonic() + self._router.timeout
        self._reruns = 0
        self._retry_of: str | None = None
        self._written_keys: set[str] = set()
        self._refused_by: set[str] = set()

    def next(self) -> AsyncTransaction:
        # Two reruns that both took a shared lock before writing would only deadlock again.
        self._current = AsyncTransaction(
            self._router,
            retry_of=self._retry_of,
            keys_to_lock=self._written_keys,
            deferred=self._deferred,
            connection=self._connection.for_transaction(),
        )
        return self._current

    async def prepare_rerun(self, error: QuorliteError) -> bool:
        """Say whether the error allows another attempt, and if so, first pause before it."""
        attempt = self._current
        # Unless this error ended the attempt, it may have committed, or the error is unrelated.
        if type(attempt._failure) is not type(error) or time.monotonic() >= self._deadline:
            return False
        if isinstance(error, Unavailable) and error.retryable:
            # This coordinator may be the only node that is cut off, so try the others.
            if attempt._coordinator in self._refused_by:
                return False
            self._refused_by.add(attempt._coordinator)
        elif not isinstance(error, RolledBack | UnknownTransaction | Overloaded):
            return False
        # A rerun that locks as it reads cannot be overtaken again, so the call ends in time.
        self._deferred &= not isinstance(error, RolledBack)
        self._retry_of = attempt._id
        self._written_keys |= attempt._written_keys
        await self._router.transport.sleep(backoff_seconds(self._reruns))
        self._reruns += 1
        return True
