"""The HTTP server: it finds a request's route, enforces the limits and writes the answer.

Routing works on the path as it was sent, because a key's slashes and dots are its own.
"""

import asyncio
import logging
from functools import cache

import msgspec
from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError
from xxhash import xxh3_128

from quorlite.coordinator.outcome import Idempotency
from quorlite.protocol import limits
from quorlite.protocol.errors import (
    BadRequest,
    Forbidden,
    NotFound,
    Overloaded,
    QuorliteError,
    TooLarge,
    Unavailable,
    Unsupported,
)
from quorlite.protocol.operations import Model
from quorlite.server.host import Host
from quorlite.server.openapi import MAX_IDEMPOTENCY_KEY, openapi_document
from quorlite.server.parsing import parse_body, parse_query, parse_value, percent_decoded
from quorlite.server.routes import KEY, ROUTES, TXN, Input, Route

log = logging.getLogger("quorlite")

# A scan's URL can hold three percent-encoded keys and a cursor with two more.
URL_BYTES_PER_KEY_BYTE = 16
BODY_SECONDS = 60
DRAIN_SECONDS = 2.0
PLANNED = {"/v1/sql": "SQL", "/v1/watch": "Watching"}

_ROUTES = {(route.method, route.path): route for route in ROUTES}
_HEADERS = {"Content-Type": "application/json"}
_encode = msgspec.json.Encoder().encode


@cache
def _no_options(model: type[Model]) -> Model:
    return parse_query("", model)


@cache
def _description() -> bytes:
    return _encode(openapi_document())


def _error_response(error: QuorliteError) -> web.Response:
    detail = {"code": error.code, "message": error.message, "retryable": error.retryable}
    return web.Response(body=_encode({"error": detail}), status=error.status, headers=_HEADERS)


def _find_route(method: str, path: str) -> tuple[Route, str]:
    template, subject = path, ""
    if path.startswith("/v1/kv/"):
        template, subject = KEY, percent_decoded(path.removeprefix("/v1/kv/"))
        if not subject:
            raise BadRequest("A key cannot be empty. To list keys, use GET /v1/kv.")
    elif path.startswith("/v1/txns/"):
        token, slash, action = path.removeprefix("/v1/txns/").partition("/")
        template, subject = TXN + slash + action, percent_decoded(token)
    if route := _ROUTES.get((method, template)):
        return route, subject
    if path in PLANNED:
        raise Unsupported(f"{PLANNED[path]} is not supported yet.")
    if methods := [route.method for route in ROUTES if route.path == template]:
        raise BadRequest(f"{template} takes {' or '.join(methods)}, not {method}.")
    raise NotFound(f"There is no route {path[:200]!r}; /openapi.json lists them.")


class HttpApi:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._limits = host.config.limits
        self._requests = 0
        self._request_bytes = 0
        self._draining = False
        self._url_bytes = URL_BYTES_PER_KEY_BYTE * max(self._limits.key_bytes, 4 * limits.KIB)
        self.server = web.Server(
            self._handle, access_log=None, max_line_size=self._url_bytes, auto_decompress=False
        )

    async def drain(self) -> None:
        """Refuse new requests, and give those under way a moment to finish."""
        self._draining = True
        deadline = asyncio.get_running_loop().time() + DRAIN_SECONDS
        while self._requests and asyncio.get_running_loop().time() < deadline:
            await asyncio.sleep(limits.RETRY_SECONDS)

    async def close(self) -> None:
        self.server.pre_shutdown()
        await self.server.shutdown(timeout=limits.HEARTBEAT_SECONDS)

    async def _handle(self, request: web.BaseRequest) -> web.Response:
        self._requests += 1
        try:
            return web.Response(body=await self._answer(request), headers=_HEADERS)
        except QuorliteError as error:
            return _error_response(error)
        except Exception:
            log.exception("a request failed")
            return _error_response(
                QuorliteError("The node hit a bug, which its log shows. The outcome is unknown.")
            )
        finally:
            self._requests -= 1

    async def _answer(self, request: web.BaseRequest) -> bytes:
        method, target = request.method, request.raw_path
        path, _, options = target.partition("?")
        if path == "/openapi.json" and method == "GET":
            return _description()
        route, subject = _find_route(method, path)
        query = parse_query(options, route.query) if options else _no_options(route.query)
        self._admit(request, route)
        if route.on_host:
            return route.on_host(self._host).model_dump_json().encode()
        handler = route.handler
        assert handler

        raw = await self._read(request) if request.body_exists else b""
        self._request_bytes += len(raw)
        try:
            body = await self._parse(raw, route)
            idempotency = _idempotency(request, route, subject, options, raw)
            parsed = Input(subject, query, body, idempotency)
            return _encode(await self._host.serve(lambda n: handler(n, parsed), route.commits))
        finally:
            self._request_bytes -= len(raw)

    def _admit(self, request: web.BaseRequest, route: Route) -> None:
        # Bodies are JSON whatever their type, so without this any web page could post a write.
        if route.method != "GET" and "Origin" in request.headers:
            raise Forbidden("Web pages may not write to Quorlite; send no Origin header.")
        if self._draining:
            raise Unavailable(f"Node {self._host.name} is stopping. Nothing was written.")
        if self._requests > self._limits.concurrent_requests and not route.on_host:
            raise Overloaded(
                f"Node {self._host.name} is serving {self._limits.concurrent_requests:,} requests "
                "(concurrent_requests). Nothing was written; wait and try again."
            )

    async def _read(self, request: web.BaseRequest) -> bytes:
        self._check_size(request.content_length or 0, 0)
        content = request.content
        if content.is_eof() and not content.exception():
            body = content.read_nowait()
            self._check_size(len(body), 0)
            return body
        if request.headers.get("Expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            request.writer.output_size = 0
        chunks, size = [], 0
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for chunk in content.iter_any():
                    chunks.append(chunk)
                    size += len(chunk)
                    self._request_bytes += len(chunk)
                    self._check_size(size, size)
        except (OSError, HttpProcessingError, web.RequestPayloadError):
            raise BadRequest("The body did not arrive whole. Nothing was written.") from None
        finally:
            self._request_bytes -= size
        return b"".join(chunks)

    def _check_size(self, size: int, counted: int) -> None:
        if size > self._limits.request_bytes:
            raise TooLarge(
                f"A request may have {self._limits.request_bytes:,} bytes (request_bytes)."
            )
        others = self._request_bytes - counted
        if others and others + size > self._limits.concurrent_request_bytes:
            raise Overloaded(
                f"Node {self._host.name} holds {others:,} bytes of other requests "
                "(concurrent_request_bytes). Nothing was written; wait and try again."
            )

    async def _parse(self, raw: bytes, route: Route) -> object:
        if route.body is None:
            if raw.strip():
                raise BadRequest(f"{route.method} {route.path} takes no body.")
            return None
        if issubclass(route.body, Model):
            return await parse_body(raw, route.body, self._limits)
        return parse_value(raw, self._limits)


def _idempotency(
    request: web.BaseRequest, route: Route, subject: str, options: str, body: bytes
) -> Idempotency | None:
    key = request.headers.get("Idempotency-Key") if route.commits else None
    if key is None:
        return None
    if not (0 < len(key) <= MAX_IDEMPOTENCY_KEY and key.isascii()):
        raise BadRequest(f"An Idempotency-Key is 1 to {MAX_IDEMPOTENCY_KEY} ASCII characters.")
    digest = xxh3_128(_encode([route.method, route.path, subject, percent_decoded(options)]))
    digest.update(body)
    return Idempotency(key, digest.digest())
