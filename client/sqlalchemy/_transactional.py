"""Implements `@transactional`, which reruns a unit of work until its transaction commits."""

import asyncio
import functools
import inspect
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from sqlalchemy import Connection, Engine
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session, sessionmaker

from quorlite import dbapi
from quorlite._transport.router import DEFAULT_TIMEOUT_SECONDS, backoff_seconds
from quorlite.dbapi._errors import allows_rerun
from quorlite.sqlalchemy._dialect import QuorliteDialect
from quorlite.sqlalchemy._errors import is_lost_connection
from quorlite.sqlalchemy._session import Attempt, attempts

Rest = ParamSpec("Rest")
Result = TypeVar("Result")


def transactional(
    function: Callable[Concatenate[Any, Rest], Result],
) -> Callable[Concatenate[Any, Rest], Result]:
    """Let a function whose first argument is a session or connection take their maker too.

    Given a `sessionmaker` or an engine, or their asyncio forms, it runs in a new transaction, and
    runs again if that is rolled back through no fault of its own. Given a session or a connection,
    it simply becomes part of that one's transaction.
    """
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError("A generator cannot be transactional: it would run after the commit.")
    call: Callable[..., Any] = function

    @functools.wraps(function)
    def run_blocking(*arguments: Any, **keywords: Any) -> Any:
        before, source, after = _split(call, arguments, Engine, sessionmaker, Connection, Session)
        if isinstance(source, Connection | Session):
            return call(*arguments, **keywords)
        reruns = _Reruns()
        while True:
            with reruns.attempt(), source.begin() as unit:
                reruns.prepare(unit)
                return call(*before, unit, *after, **keywords)
            time.sleep(reruns.pause_seconds)

    @functools.wraps(function)
    async def run_async(*arguments: Any, **keywords: Any) -> Any:
        # This needs greenlet, which a blocking program may not have.
        from sqlalchemy.ext import asyncio as extension

        units = (extension.AsyncConnection, extension.AsyncSession)
        makers = (extension.AsyncEngine, extension.async_sessionmaker)
        before, source, after = _split(call, arguments, *makers, *units)
        if isinstance(source, units):
            return await call(*arguments, **keywords)
        reruns = _Reruns()
        while True:
            with reruns.attempt():
                # A maker's own `begin()` would drop the note on a commit that is cancelled.
                opened = source.connect() if isinstance(source, extension.AsyncEngine) else source()
                async with opened as unit, unit.begin():
                    await unit.run_sync(reruns.prepare)
                    return await call(*before, unit, *after, **keywords)
            await asyncio.sleep(reruns.pause_seconds)

    return cast(Any, run_async if inspect.iscoroutinefunction(function) else run_blocking)  # type: ignore[no-any-return]


def _split(
    function: Callable[..., Any], arguments: tuple[Any, ...], *kinds: type
) -> tuple[tuple[Any, ...], Any, tuple[Any, ...]]:
    """Cut the arguments at the one of these kinds, which in a method comes after `self`."""
    for position, argument in enumerate(arguments[:2]):
        if isinstance(argument, kinds):
            return arguments[:position], argument, arguments[position + 1 :]
    raise TypeError(
        f"The first positional argument of {function.__qualname__}() must be one of "
        f"{', '.join(kind.__name__ for kind in kinds)}."
    )


def _can_rerun(error: BaseException) -> bool:
    if isinstance(error, dbapi.Error):
        return allows_rerun(error)
    # The same program may run on SQLite.
    return str(getattr(error, "sqlite_errorname", "")).startswith("SQLITE_BUSY")


class _Reruns:
    """Decides whether one call is attempted again, and how."""

    def __init__(self) -> None:
        self._deadline = time.monotonic() + DEFAULT_TIMEOUT_SECONDS
        self._count = 0
        self._was_overtaken = False

    @property
    def pause_seconds(self) -> float:
        return backoff_seconds(self._count - 1)

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Swallow the error of a block that can safely be run again."""
        attempt = Attempt()
        outer = attempts.set((*attempts.get(), attempt))
        try:
            yield
        except DBAPIError as error:
            is_late = time.monotonic() >= self._deadline
            if attempt.may_have_committed or is_late or not _can_rerun(error.orig or error):
                raise
            self._count += 1
            self._was_overtaken |= not is_lost_connection(error.orig or error)
        finally:
            attempts.reset(outer)

    def prepare(self, unit: Connection | Session) -> None:
        """Have a rerun after a conflict lock as it reads, so that it is not overtaken again."""
        if not self._was_overtaken or (isinstance(unit, Session) and unit.bind is None):
            return
        connection = unit.connection() if isinstance(unit, Session) else unit
        if isinstance(connection.dialect, QuorliteDialect):
            with connection.connection._locked_session() as session:
                session.lock_as_it_reads()
