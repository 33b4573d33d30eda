"""From a request's method, target and body to its answer, with no sockets involved.

Routing works on the path as it was sent, because a key's slashes and dots are its own.
"""

from functools import cache, partial
from inspect import isawaitable
from typing import cast

import msgspec
from xxhash import xxh3_128

from quorlite.coordinator.outcome import Idempotency
from quorlite.protocol.api import KeyQuery
from quorlite.protocol.errors import BadRequest, NotFound
from quorlite.protocol.limits import Limits
from quorlite.protocol.operations import Model
from quorlite.server.data_routes import CANCEL, KEY, KEY_IN_QUERY, TXN
from quorlite.server.host import Host
from quorlite.server.openapi import MAX_IDEMPOTENCY_KEY, openapi_document
from quorlite.server.parsing import parse_body, parse_query, parse_value, percent_decoded
from quorlite.server.read_only import forbidden
from quorlite.server.route import Document, Input, Route, Stream
from quorlite.server.routes import ROUTES

_ROUTES = {(route.method, route.path): route for route in ROUTES}
_FIXED_PATHS = {route.path for route in ROUTES if "{" not in route.path}
_encode = msgspec.json.Encoder().encode


async def respond(
    host: Host,
    method: str,
    target: str,
    body: bytes,
    idempotency_key: str | None,
    read_only: bool = False,
) -> bytes | Document | Stream:
    """A 200 answer, as JSON if it is bytes. Any other is raised as a QuorliteError."""
    path, _, options = target.partition("?")
    if path == "/openapi.json" and method == "GET":
        return _description()
    route, subject = _find_route(method, path)
    with host.metrics.request(route.method, route.path):
        return await _run(host, route, subject, options, body, idempotency_key, read_only)


async def _run(
    host: Host,
    route: Route,
    subject: str,
    options: str,
    body: bytes,
    idempotency_key: str | None,
    read_only: bool,
) -> bytes | Document | Stream:
    if read_only and not route.takes_read_token:
        raise forbidden(f"use {route.method} {route.path}")
    query = parse_query(options, route.query) if options else _no_options(route.query)
    if route.path == KEY_IN_QUERY:
        subject = cast(KeyQuery, query).key
    request = Input(subject, query, await _parse(body, route, host.config.limits), None, read_only)
    if route.on_host:
        answer = route.on_host(host)
        answer = await answer if isawaitable(answer) else answer
        return answer if isinstance(answer, Document) else answer.model_dump_json().encode()
    # An idempotency key is a row, and with somebody else's a commit could be fenced off.
    if route.commits and idempotency_key is not None and not read_only:
        if not (0 < len(idempotency_key) <= MAX_IDEMPOTENCY_KEY and idempotency_key.isascii()):
            raise BadRequest(f"An Idempotency-Key is 1 to {MAX_IDEMPOTENCY_KEY} ASCII characters.")
        request.idempotency = Idempotency(idempotency_key, _digest(route, subject, options, body))
    handler = route.handler
    assert handler
    # A transaction that is open across requests ends with any such failure.
    repeatable = not route.path.startswith(TXN)
    result = await host.serve(
        lambda node: node.sql.rebuilder.patiently(partial(handler, node, request), repeatable),
        route.commits,
    )
    return result if type(result) is Stream else _encode(result)


def _digest(route: Route, subject: str, options: str, body: bytes) -> bytes:
    """Sum up a request, to tell its repeats from others. Both ways to name a key are alike."""
    path = route.path
    if path == KEY_IN_QUERY:
        others = [o for o in options.split("&") if percent_decoded(o.partition("=")[0]) != "key"]
        path, options = KEY, "&".join(others)
    digest = xxh3_128(_encode([route.method, path, subject, percent_decoded(options)]))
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
    elif path.startswith("/v1/sql/") and path.endswith("/cancel"):
        template, subject = CANCEL, percent_decoded(path[len("/v1/sql/") : -len("/cancel")])
        if not subject:
            raise BadRequest("A statement's id cannot be empty.")
    if route := _ROUTES.get((method, template)):
        return route, subject
    if methods := [route.method for route in ROUTES if route.path == template]:
        raise BadRequest(f"{template} takes {' or '.join(methods)}, not {method}.")
    raise NotFound(f"There is no route {path[:200]!r}; /openapi.json lists them.")


async def _parse(body: bytes, route: Route, allowed: Limits) -> object:
    if route.body is None:
        if body.strip():
            raise BadRequest(f"{route.method} {route.path} takes no body.")
        return None
    if issubclass(route.body, Model):
        return await parse_body(body, route.body, allowed)
    return parse_value(body, allowed)
