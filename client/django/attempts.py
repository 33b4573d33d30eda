"""Tracks the attempts that are under way, and whether anything may have committed during each."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from quorlite.protocol.errors import (
    DataLost,
    Overloaded,
    QuorliteError,
    RolledBack,
    Unavailable,
    UnknownTransaction,
)

_REFUSALS = (RolledBack, UnknownTransaction, Overloaded, Unavailable)


@dataclass
class Attempt:
    """Is one run of a function or a request."""

    is_rerun: bool
    may_have_committed: bool = False


# The outermost comes first. A function's attempt may be inside a request's.
_under_way: ContextVar[tuple[Attempt, ...]] = ContextVar("attempts", default=())


@contextmanager
def attempting(attempt: Attempt) -> Iterator[None]:
    token = _under_way.set((*_under_way.get(), attempt))
    try:
        yield
    finally:
        _under_way.reset(token)


def is_rerun() -> bool:
    return any(attempt.is_rerun for attempt in _under_way.get())


@contextmanager
def committing(commits: bool, at_once: bool = True) -> Iterator[None]:
    """Note that a block may have committed, unless it commits all `at_once` and was refused."""
    try:
        yield
    except Exception as error:
        commits &= not (at_once and is_refusal(error))
        raise
    finally:
        for attempt in _under_way.get() if commits else ():
            attempt.may_have_committed = True


def is_refusal(error: BaseException) -> bool:
    """Say whether the cluster wrote nothing, and might take the same work another time."""
    cause = client_error(error)
    return isinstance(cause, _REFUSALS) and not isinstance(cause, DataLost)


def client_error(error: BaseException | None) -> QuorliteError | None:
    """Return the client's own error, which is the cause of the DB-API's and so of Django's."""
    while error is not None and not isinstance(error, QuorliteError):
        error = error.__cause__
    return error
