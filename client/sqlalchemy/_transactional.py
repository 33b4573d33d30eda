"""Implements `@transactional`, which reruns a unit of work until its transaction commits."""

import asyncio
import functools
import inspect
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from sqlalchemy import Connection, Engine
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session, sessionmaker

from quorlite import dbapi
from quorlite._core.reruns import (
    Reruns,
    split_arguments,
)
from quorlite.sqlalchemy._dialect import QuorliteDialect
from quorlite.sqlalchemy._session import EngineSession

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
        before, source, after = split_arguments(
            call, arguments, Engine, sessionmaker, Connection, Session
        )
        if isinstance(source, Connection | Session):
            return call(*arguments, **keywords)
        reruns = _Reruns(EngineSession)

        def attempt() -> Any:
            with source.begin() as unit:
                reruns.prepare(unit)
                return call(*before, unit, *after, **keywords)

        return reruns.call(attempt)

    @functools.wraps(function)
    async def run_async(*arguments: Any, **keywords: Any) -> Any:
        # This needs greenlet, which a blocking program may not have.
        from sqlalchemy.ext import asyncio as extension

        units = (extension.AsyncConnection, extension.AsyncSession)
        makers = (extension.AsyncEngine, extension.async_sessionmaker)
        before, source, after = split_arguments(call, arguments, *makers, *units)
        if isinstance(source, units):
            return await call(*arguments, **keywords)
        reruns = _Reruns(EngineSession)

        async def attempt() -> Any:
            # A maker's own `begin()` would drop the note on a commit that is cancelled.
            opened = source.connect() if isinstance(source, extension.AsyncEngine) else source()
            async with opened as unit, unit.begin():
                await unit.run_sync(reruns.prepare)
                return await call(*before, unit, *after, **keywords)

        return await reruns.call_async(attempt, asyncio.sleep)

    return cast(Any, run_async if inspect.iscoroutinefunction(function) else run_blocking)  # type: ignore[no-any-return]


class _Reruns(Reruns):
    """Reruns after the errors that SQLAlchemy has wrapped, SQLite's own among them."""

    def refusal_in(self, error: Exception) -> BaseException | None:
        original = error.orig if isinstance(error, DBAPIError) else None
        if isinstance(original, dbapi.Error):
            return super().refusal_in(original)
        # The same program may run on SQLite.
        is_busy = str(getattr(original, "sqlite_errorname", "")).startswith("SQLITE_BUSY")
        return original if is_busy else None

    def prepare(self, unit: Connection | Session) -> None:
        """Have a rerun after a conflict lock as it reads, so that it is not overtaken again."""
        if not self.was_overtaken or (isinstance(unit, Session) and unit.bind is None):
            return
        connection = unit.connection() if isinstance(unit, Session) else unit
        if isinstance(connection.dialect, QuorliteDialect):
            with connection.connection._locked_session() as session:
                session.lock_as_it_reads()
