"""Runs a function or a request again when the cluster has refused its transaction.

Nothing is run again once anything may have committed during it, on any Quorlite database. That
covers a commit in doubt, an `on_commit` hook that fails, and a write outside `atomic`.
"""

import functools
import inspect
import time
from collections.abc import Callable
from io import BytesIO
from typing import Any, ParamSpec, TypeVar, overload

from django.conf import global_settings, settings
from django.contrib.sessions.backends.base import UpdateError
from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS, connections, transaction
from django.http import HttpResponse

from quorlite._core.reruns import (
    Reruns,
    client_error,
)
from quorlite.protocol.errors import OutcomeUnknown, Unavailable

# No rerun starts later than this after the first attempt did.
RERUN_SECONDS = 30.0
# Every connection of the backend has this, whichever its database.
OWNER = "django"

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def outcome_is_unknown(error: BaseException) -> bool:
    """Say whether an error is that of a write which may or may not have committed."""
    return isinstance(client_error(error), OutcomeUnknown)


class _Reruns(Reruns):
    """Gives up early on a cluster that is down, since somebody is waiting for the request."""

    _was_unavailable = False

    def refusal_in(self, error: Exception) -> BaseException | None:
        # A session reports any error of the database as this one, which says it was deleted.
        hidden = error.__context__ if isinstance(error, UpdateError) else None
        refusal = super().refusal_in(hidden if isinstance(hidden, Exception) else error)
        if isinstance(refusal, Unavailable):
            # One node may be cut off. If the next is too, the cluster is down.
            if self._was_unavailable:
                return None
            self._was_unavailable = True
        return refusal


def _is_in_transaction() -> bool:
    """Say whether the caller has a transaction open, part of which a rerun would repeat."""
    opened = (each for each in connections.all(initialized_only=True) if each.connection)
    return any(not each.get_autocommit() for each in opened)


def _with_reruns(
    function: Callable[..., Result], seconds: float, /, *arguments: Any, **keywords: Any
) -> Result:
    """Call a function that makes one transaction, and again for as long as that is refused."""
    attempt = functools.partial(function, *arguments, **keywords)
    return attempt() if _is_in_transaction() else _Reruns(OWNER, seconds).call(attempt)


@overload
def transactional(function: Callable[Parameters, Result], /) -> Callable[Parameters, Result]: ...
@overload
def transactional(
    *, using: str = ..., seconds: float = ...
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]: ...
def transactional(
    function: Callable[..., Any] | None = None,
    /,
    *,
    using: str = DEFAULT_DB_ALIAS,
    seconds: float = RERUN_SECONDS,
) -> Any:
    """Decorate a function as `atomic` does, and run it again after a conflict or a node's death.

    Inside another transaction it is just `atomic`, since only the whole of that can be run again.
    """
    if function is None:
        return functools.partial(transactional, using=using, seconds=seconds)
    late = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    if any(runs_late(function) for runs_late in late):
        raise TypeError("A coroutine or a generator would run after its transaction has ended.")

    @functools.wraps(function)
    def run(*arguments: Any, **keywords: Any) -> Any:
        return _with_reruns(transaction.atomic(using)(function), seconds, *arguments, **keywords)

    return run


class RerunMiddleware:
    """Handles a request again, from the start, if its view fails on a refused transaction.

    It must come before the middleware that gives a request its session and user. Those are then
    loaded afresh, without the changes that the failed attempt made to them in memory.
    """

    def __init__(self, get_response: Callable[[Any], Any]) -> None:
        self._get_response = get_response

    def __call__(self, request: Any) -> Any:
        if hasattr(request, "session") or hasattr(request, "user"):
            raise ImproperlyConfigured("RerunMiddleware must come before SessionMiddleware.")
        if _is_in_transaction() or not _fits_in_memory(request):
            return self._get_response(request)
        body, headers = request.body, dict(request.META)
        request._quorlite_reruns = reruns = _Reruns(OWNER, RERUN_SECONDS)
        attributes = dict(vars(request))
        while True:
            with reruns.attempt():
                response = self._get_response(request)
            # Other middleware may have written since the view failed.
            if not hasattr(request, "_quorlite_refused") or reruns.may_have_committed:
                return response
            request.close()
            request.__dict__ = {**attributes, "_stream": BytesIO(body)}
            request.META.clear()
            request.META.update(headers)
            time.sleep(reruns.next_pause())

    def process_view(self, request: Any, *view: Any) -> None:
        """Have the session's own transaction rerun by itself.

        It follows the view's commit, so its failure would report a request that was done as failed.
        """
        if (session := getattr(request, "session", None)) is not None:
            session.save = functools.partial(_with_reruns, session.save, RERUN_SECONDS)

    def process_exception(self, request: Any, exception: Exception) -> Any:
        reruns = getattr(request, "_quorlite_reruns", None)
        if reruns is None or not reruns.allow(exception):
            return None
        request._quorlite_refused = True
        return HttpResponse("The database was busy.", content_type="text/plain", status=503)


def _fits_in_memory(request: Any) -> bool:
    """Say whether the body can be kept for a rerun. A large upload goes to disk as it arrives."""
    most = settings.DATA_UPLOAD_MAX_MEMORY_SIZE or global_settings.DATA_UPLOAD_MAX_MEMORY_SIZE
    length = str(request.META.get("CONTENT_LENGTH") or 0)
    is_measured = length.isdecimal() and "HTTP_TRANSFER_ENCODING" not in request.META
    return is_measured and len(length) < 20 and int(length) <= most
