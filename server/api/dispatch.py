"""Takes a request from its method, target and body to its answer, with no sockets involved.

Routing works on the path as it was sent, because a key's slashes and dots are its own.
"""

from collections.abc import Sequence
from contextlib import closing
from functools import cache, partial
from inspect import isawaitable
from typing import cast

import msgspec
from xxhash import xxh3_128

from quorlite.coordinator.outcome import Idempotency
from quorlite.coordinator.preconditions import Precondition
from quorlite.protocol.api import KeyQuery
from quorlite.protocol.credentials import Caller
from quorlite.protocol.errors import BadRequest, MethodNotAllowed, NotFound
from quorlite.protocol.limits import Limits
from quorlite.protocol.operations import Model
from quorlite.server.api.data_routes import CANCEL, KEY, KEY_IN_QUERY, TXN
from quorlite.server.api.headers import Conditions, idempotency_key_in
from quorlite.server.api.openapi import openapi_document
from quorlite.server.api.parsing import parse_body, parse_query, parse_value, percent_decoded
from quorlite.server.api.read_only import forbidden
from quorlite.server.api.route import (
    NDJSON,
    READING_METHODS,
    Document,
    Lines,
    Route,
    RouteInput,
    StreamAnswer,
    Tagged,
)
from quorlite.server.api.routes import ROUTES
from quorlite.server.host import Host

_ROUTES = {(method, route.path): route for route in ROUTES for method in route.methods}
_FIXED_PATHS = {route.path for route in ROUTES if "{" not in route.path}
_encode = msgspec.json.Encoder().encode


Response = bytes | Tagged | Document | Lines | StreamAnswer


async def respond(
    host: Host, method: str, target: str, body: bytes, idempotency_key: str | None
) -> bytes | Document | StreamAnswer:
    """Answer a caller that has no use for conditions and tags, such as the simulator."""
    answer = await dispatch(host, method, target, body, idempotency_key, None, Caller())
    if isinstance(answer, Lines):
        with closing(answer):
            return Document(b"".join(answer.pieces), {"Content-Type": NDJSON})
    return cast(bytes, answer.body) if isinstance(answer, Tagged) else answer


async def dispatch(
    host: Host,
    method: str,
    target: str,
    body: bytes,
    idempotency_key: str | None,
    conditions: Conditions | None,
    caller: Caller,
) -> Response:
    """Give a request's answer, which is JSON if it is bytes, or raise its QuorliteError."""
    path, _, options = target.partition("?")
    if path == "/openapi.json":
        if method not in READING_METHODS:
            raise _wrong_method(method, path, READING_METHODS)
        return _description()
    route, subject = _find_route(method, path)
    read_only = caller.read_only
    with host.metrics.request(route.method, route.path):
        if read_only and not route.takes_read_token:
            raise forbidden(f"use {route.method} {route.path}")
        if idempotency_key is not None and route.on_stream:
            raise BadRequest("Hrana has no Idempotency-Key, so a repeat would run again.")
        if idempotency_key is not None and not _uses_idempotency_key(route, read_only):
            idempotency_key = None
        query = parse_query(options, route.query) if options else _no_options(route.query)
        if route.path == KEY_IN_QUERY:
            subject = cast(KeyQuery, query).key
        parsed = body if route.on_stream else await _parse(body, route, host.config.limits)
        request = RouteInput(subject, query, parsed, None, caller)
        if conditions:
            request.precondition = _precondition(route, subject, conditions)
        if idempotency_key is not None:
            digest = _digest(route, subject, options, conditions, body)
            request.idempotency = Idempotency(
                idempotency_key_in(idempotency_key), digest, read_only
            )
        return await _run(host, route, request)


async def _run(host: Host, route: Route, request: RouteInput) -> Response:
    if route.on_stream:
        return await route.on_stream(host, request)
    if route.on_host:
        answer = route.on_host(host)
        answer = await answer if isawaitable(answer) else answer
        return answer if isinstance(answer, Document) else _encode(answer)
    handler = route.handler
    assert handler
    # A transaction that is open across requests ends with any such failure.
    repeatable = not route.path.startswith(TXN)
    result = await host.serve(
        lambda node: node.sql.rebuilder.patiently(partial(handler, node, request), repeatable),
        route.commits,
    )
    return result if isinstance(result, (Tagged, Lines, StreamAnswer)) else _encode(result)


def _precondition(route: Route, key: str, conditions: Conditions) -> Precondition | None:
    """Give what the route must check. Only a GET may pass over a condition that it cannot."""
    if route.method != "GET" and (conditions.dated or not route.takes_conditions):
        raise BadRequest(
            "The conditions that a write can have are If-Match and If-None-Match, on the PUT or "
            "DELETE of a key. In a transaction, use the operation `check`. Nothing was written."
        )
    return conditions.on(key) if route.takes_conditions else None


def _uses_idempotency_key(route: Route, read_only: bool) -> bool:
    """Say whether a key is needed to make a repeat harmless. On other routes it is so anyway."""
    # A commit's key is a row, which the read-only token may not write.
    return route.takes_idempotency_key and (route.remembers or not read_only)


def _digest(
    route: Route, subject: str, options: str, conditions: Conditions | None, body: bytes
) -> bytes:
    """Sum up a request, to tell its repeats from others. Both ways to name a key are alike."""
    path = route.path
    if path == KEY_IN_QUERY:
        others = [o for o in options.split("&") if percent_decoded(o.partition("=")[0]) != "key"]
        path, options = KEY, "&".join(others)
    head = [route.method, path, subject, percent_decoded(options)]
    digest = xxh3_128(_encode([*head, *map(ascii, conditions)] if conditions else head))
    digest.update(body)
    return digest.digest()


@cache
def _no_options(model: type[Model]) -> Model:
    return parse_query("", model)


@cache
def _description() -> bytes:
    return _encode(openapi_document())


def _find_route(method: str, path: str) -> tuple[Route, str]:
    template, subject = path, ""
    if path in _FIXED_PATHS:
        pass
    elif path.startswith("/v1/kv/"):
        template, subject = KEY, percent_decoded(path.removeprefix("/v1/kv/"))
    elif path.startswith("/v1/txns/"):
        token, slash, action = path.removeprefix("/v1/txns/").partition("/")
        template, subject = TXN + slash + action, percent_decoded(token)
        if not subject:
            raise NotFound("A transaction's id cannot be empty. POST /v1/txns begins one.")
    elif path.startswith("/v1/sql/") and path.endswith("/cancel"):
        template, subject = CANCEL, percent_decoded(path[len("/v1/sql/") : -len("/cancel")])
        if not subject:
            raise BadRequest("A statement's id cannot be empty.")
    if route := _ROUTES.get((method, template)):
        return route, subject
    if methods := [taken for taken, its_path in _ROUTES if its_path == template]:
        raise _wrong_method(method, template, methods)
    raise NotFound(f"There is no route {path[:200]!r}; /openapi.json lists them.")


def _wrong_method(method: str, path: str, allowed: Sequence[str]) -> MethodNotAllowed:
    return MethodNotAllowed(f"{path} takes {' or '.join(allowed)}, not {method}.", allowed)


async def _parse(body: bytes, route: Route, allowed: Limits) -> object:
    if route.body is None:
        if body.strip():
            raise BadRequest(f"{route.method} {route.path} takes no body.")
        return None
    if issubclass(route.body, Model):
        return await parse_body(body, route.body, allowed)
    return parse_value(body, allowed)
