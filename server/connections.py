"""Clients' connections: how many there may be, and what they may hold before a request is whole.

aiohttp bounds one header, but not their sum, the number of connections or the wait for a request.
"""

import asyncio
import resource
import ssl
from collections import OrderedDict
from contextlib import suppress
from http import HTTPStatus
from typing import Any, cast

import msgspec
from aiohttp import StreamReader, web
from aiohttp.http import RawRequestMessage
from aiohttp.http_exceptions import HttpProcessingError, LineTooLong

from quorlite.protocol.errors import BadRequest, Overloaded, QuorliteError, TooLarge, Unauthorized
from quorlite.protocol.limits import KIB, MIB, Limits
from quorlite.server.https import Arrival, Https
from quorlite.server.pacing import Pacer

# A scan's URL can hold three percent-encoded keys and a cursor with two more.
URL_BYTES_PER_KEY_BYTE = 16
HEADER_BYTES = 32 * KIB
HEADERS = 64
# The heads, that is URLs and headers, of all the requests that are still arriving.
UNFINISHED_HEAD_BYTES = 16 * MIB
# An answer this small goes straight into the kernel's buffer.
SMALL_ANSWER_BYTES = 64 * KIB
# Clients must never take the descriptors that SQLite and the peers need.
RESERVED_FILES = 1024
# A connection that has been quiet for less is likely to have a request on its way.
IDLE_SECONDS = 1.0

# An overloaded node must still be able to say how it is.
UNLIMITED = ("/v1/health", "/v1/status")
_URGENT = tuple(f"GET {path}".encode() for path in UNLIMITED)

JSON_HEADERS = {"Content-Type": "application/json"}
_CHALLENGE_HEADERS = JSON_HEADERS | {"WWW-Authenticate": "Bearer"}


def error_response(error: QuorliteError) -> web.Response:
    headers = _CHALLENGE_HEADERS if isinstance(error, Unauthorized) else JSON_HEADERS
    return web.Response(body=error_body(error), status=error.status, headers=headers)


def error_body(error: QuorliteError) -> bytes:
    detail = {"code": error.code, "message": error.message, "retryable": error.retryable}
    return msgspec.json.encode({"error": detail})


def _last_answer(error: QuorliteError) -> bytes:
    """For a request that aiohttp has not seen whole, and never will."""
    body = error_body(error)
    head = (
        f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}\r\nConnection: close\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    return head.encode() + body


def _turn_away(transport: asyncio.Transport, error: QuorliteError) -> None:
    transport.write(_last_answer(error))
    transport.close()


def _head_too_long() -> TooLarge:
    return TooLarge("The URL or the headers are too long; is a key past its limit (key_bytes)?")


def _room_for_connections(wanted: int) -> int:
    """Raise the limit on open files, which is commonly 1,024 or 256, as far as is needed."""
    files, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = wanted + RESERVED_FILES
    if files == resource.RLIM_INFINITY or files >= needed:
        return wanted
    # macOS has a ceiling of its own, below the one that it reports.
    for more in (needed, most, 10_240):
        with suppress(ValueError, OSError):
            if files < more <= needed:
                resource.setrlimit(resource.RLIMIT_NOFILE, (more, most))
                files = more
    return min(wanted, max(files - RESERVED_FILES, files // 2))


class Connections:
    def __init__(
        self, server: web.Server, pacer: Pacer, allowed: Limits, tls: ssl.SSLContext | None
    ) -> None:
        self.server = server
        self.pacer = pacer
        self.loop = asyncio.get_running_loop()
        self.transfer_seconds = allowed.transfer_seconds
        self.url_bytes = URL_BYTES_PER_KEY_BYTE * max(allowed.key_bytes, 4 * KIB)
        self.open: set[Connection | Arrival] = set()
        # Those that are owed no answer, and since when. The oldest is first.
        self.idle: OrderedDict[Connection | Arrival, float] = OrderedDict()
        self.head_bytes = 0
        self.unread_answer_bytes = 0
        self._most = _room_for_connections(allowed.connections)
        not_tls = _last_answer(BadRequest("This port speaks TLS; begin the URL with https://."))
        self._https = Https(tls, allowed.transfer_seconds, not_tls) if tls else None

    def accept(self) -> asyncio.Protocol:
        if len(self.open) >= self._most:
            oldest = next(iter(self.idle), None)
            if oldest is None or self.loop.time() - self.idle[oldest] < IDLE_SECONDS:
                return _HangUp() if self._https else _Unwelcome(self._most)
            oldest.drop()
        if self._https is None:
            return self._connection()
        self.open.add(arrival := Arrival(self._https, self._connection, self.forget))
        self.idle[arrival] = self.loop.time()
        return arrival

    def forget(self, connection: "Connection | Arrival") -> None:
        self.open.discard(connection)
        self.idle.pop(connection, None)

    def _connection(self) -> "Connection":
        self.open.add(connection := Connection(self))
        return connection


class _HangUp(asyncio.Protocol):
    """To tell a TLS client why, the node would have to keep its connection for a handshake."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        transport.close()


class _Unwelcome(asyncio.Protocol):
    def __init__(self, most: int) -> None:
        self._error = Overloaded(
            f"The node has {most:,} connections in use (connections, or the system's limit on "
            "open files). Nothing was written; wait and try again."
        )

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        _turn_away(cast(asyncio.Transport, transport), self._error)


class Connection(web.RequestHandler):
    def __init__(self, connections: Connections) -> None:
        super().__init__(
            connections.server,
            loop=connections.loop,
            access_log=None,  # type: ignore[arg-type]
            max_line_size=connections.url_bytes,
            max_headers=HEADERS,
            auto_decompress=False,
        )
        # False if the node was full when the request came, whatever it is by its turn.
        self.has_place = True
        self._all = connections
        # That of the last request whose head is whole.
        self._body: StreamReader | None = None
        self._owed = False
        self._head_bytes = 0
        self._head_timer: asyncio.TimerHandle | None = None

    def drop(self, error: QuorliteError | None = None) -> None:
        # With an answer still owed, the error would be taken for that answer.
        if self.transport and error and not self._owed:
            _turn_away(self.transport, error)
        if self.transport:
            self.transport.abort()
        self.force_close()
        self._forget()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._all.idle[self] = self._all.loop.time()

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        self._forget()

    def data_received(self, data: bytes) -> None:
        connections = self._all
        connections.pacer.hurry(self)
        begins = data and self in connections.idle and not (self._head_bytes or self._in_body())
        if not begins or data.startswith(_URGENT):
            self.parse(data, self.has_place)
        else:
            # A client that waits for its turn is not to be dropped for being idle.
            del connections.idle[self]
            connections.pacer.offer(self, data)

    def parse(self, data: bytes, has_place: bool) -> None:
        if self.transport is None:
            return
        self.has_place = has_place
        in_body = self._in_body()
        queued = len(self._messages)
        super().data_received(data)
        if len(self._messages) > queued:
            self._owed = True
            self._all.idle.pop(self, None)
            self._end_head()
            message, body = self._messages[-1]
            if in_body and self._body and not isinstance(message, RawRequestMessage):
                # The parser does not tell a body's reader of a bad chunk, so it would wait on.
                self._body.set_exception(web.RequestPayloadError())
                self._body.feed_eof()
            self._body = body
        elif data and not in_body:
            if not self._owed:
                self._all.idle.setdefault(self, self._all.loop.time())
            # A blank line between requests begins nothing.
            if self._head_bytes or not data.isspace():
                self._extend_head(len(data))

    async def finish_response(
        self, request: web.BaseRequest, resp: web.StreamResponse, start_time: float | None
    ) -> tuple[web.StreamResponse, bool]:
        connections, size = self._all, resp.content_length or 0
        timer = None
        if size > SMALL_ANSWER_BYTES:
            connections.unread_answer_bytes += size
            timer = connections.loop.call_later(connections.transfer_seconds, self.drop)
        try:
            return await super().finish_response(request, resp, start_time)
        finally:
            if timer:
                timer.cancel()
                connections.unread_answer_bytes -= size
                # aiohttp keeps a connection's last response for as long as it is idle.
                cast(web.Response, resp).body = None
            self.has_place = True
            self._owed = bool(self._messages)
            if self.transport and not self._owed:
                connections.idle[self] = connections.loop.time()

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        """Answer what aiohttp cannot parse in the API's own shape, and log no traceback."""
        if not isinstance(exc, HttpProcessingError):
            return super().handle_error(request, status, exc, message)
        response = error_response(
            _head_too_long()
            if isinstance(exc, LineTooLong)
            else BadRequest("The request is not valid HTTP; percent-encode the key in the URL.")
        )
        response.force_close()
        return response

    def log_exception(self, *args: Any, **options: Any) -> None:
        # A refused body is still read, to be thrown away. That it is broken too is no news.
        if not isinstance(options.get("exc_info"), (web.RequestPayloadError, HttpProcessingError)):
            super().log_exception(*args, **options)

    def _in_body(self) -> bool:
        return self._body is not None and not self._body.is_eof()

    def _extend_head(self, size: int) -> None:
        connections = self._all
        self._head_bytes += size
        connections.head_bytes += size
        if self._head_bytes > connections.url_bytes + HEADER_BYTES:
            self.drop(_head_too_long())
        elif connections.head_bytes > UNFINISHED_HEAD_BYTES:
            self.drop(
                Overloaded("Too many requests are half sent. Nothing was written; try again.")
            )
        elif self._head_timer is None:
            late = BadRequest("The request did not arrive in time (transfer_seconds).")
            seconds = connections.transfer_seconds
            self._head_timer = connections.loop.call_later(seconds, self.drop, late)

    def _end_head(self) -> None:
        self._all.head_bytes -= self._head_bytes
        self._head_bytes = 0
        if self._head_timer:
            self._head_timer.cancel()
            self._head_timer = None

    def _forget(self) -> None:
        self._end_head()
        self._all.forget(self)
