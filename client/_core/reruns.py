"""Runs a unit of work again when the cluster has refused its transaction.

Every `transactional` is built on this: the client's own, and those for Django, peewee and
SQLAlchemy. Each says only how to begin a transaction, and how its library wraps an error.
"""

import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from quorlite._transport.router import DEFAULT_TIMEOUT_SECONDS, backoff_seconds
from quorlite.protocol.errors import (
    Conflict,
    Deadlock,
    Overloaded,
    QuorliteError,
    RolledBack,
    Unavailable,
    UnknownTransaction,
)

Result = TypeVar("Result")

# The running code is inside an attempt of each of these. A function's may be inside a request's.
_under_way: ContextVar[tuple["Reruns", ...]] = ContextVar("reruns", default=())


def client_error(error: BaseException | None) -> QuorliteError | None:
    """Return the client's own error, which is the cause of the DB-API's and so of a library's."""
    while error is not None and not isinstance(error, QuorliteError):
        error = error.__cause__
    return error


def is_refusal(error: BaseException | None) -> bool:
    """Say whether the cluster wrote nothing, and might take the same work another time."""
    if isinstance(cause := client_error(error), Unavailable):
        return cause.retryable
    return isinstance(cause, RolledBack | UnknownTransaction | Overloaded)


def note_commit(owner: object) -> None:
    """Keep an owner's attempts from being run again, since something may have committed."""
    for reruns in _under_way.get():
        reruns.may_have_committed |= reruns.owner == owner


def was_overtaken(owner: object) -> bool:
    """Say whether an owner's attempt is under way after one that lost to another transaction."""
    return any(reruns.was_overtaken and reruns.owner == owner for reruns in _under_way.get())


class Reruns:
    """Makes the attempts of one call, with a growing pause between them.

    None follows a commit on a DB-API connection that has the same `owner`. A subclass says which
    errors are its transaction's, by overriding `refusal_in`.
    """

    def __init__(self, owner: object, seconds: float = DEFAULT_TIMEOUT_SECONDS) -> None:
        self.owner = owner
        self.may_have_committed = False
        # The next attempt should then lock as it reads, so that it cannot be overtaken again.
        self.was_overtaken = False
        self._deadline = time.monotonic() + seconds
        self._count = 0

    def refusal_in(self, error: Exception) -> BaseException | None:
        """Return the refusal that an attempt's error reports, or None if it is not to be rerun."""
        return client_error(error) if is_refusal(error) else None

    def call(self, work: Callable[[], Result]) -> Result:
        while True:
            try:
                with self.attempt():
                    return work()
            except Exception as error:
                if not self.allow(error):
                    raise
            time.sleep(self.next_pause())

    async def call_async(
        self, work: Callable[[], Awaitable[Result]], sleep: Callable[[float], Awaitable[None]]
    ) -> Result:
        while True:
            try:
                with self.attempt():
                    return await work()
            except Exception as error:
                if not self.allow(error):
                    raise
            await sleep(self.next_pause())

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Watch a block for commits."""
        outer = _under_way.set((*_under_way.get(), self))
        try:
            yield
        finally:
            _under_way.reset(outer)

    def allow(self, error: Exception) -> bool:
        """Say whether another attempt may follow the one that raised this error."""
        if self.may_have_committed or time.monotonic() >= self._deadline:
            return False
        refusal = self.refusal_in(error)
        self.was_overtaken |= isinstance(refusal, Conflict | Deadlock)
        return refusal is not None

    def next_pause(self) -> float:
        self._count += 1
        return backoff_seconds(self._count - 1)


def split_arguments(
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
