"""Limits clients' connections: their number, and what each may hold before its request is whole.

aiohttp bounds one header, but not their sum, the number of connections or the wait for a request.
"""

import asyncio
import resource
import ssl
from collections import OrderedDict
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from typing import Any, cast

import msgspec
from aiohttp import StreamReader, web
from aiohttp.http import RawRequestMessage
from aiohttp.http_exceptions import HttpProcessingError, LineTooLong

from quorlite.protocol.answers import Error
from quorlite.protocol.errors import (
    BadRequest,
    MethodNotAllowed,
    Overloaded,
    QuorliteError,
    TooLarge,
    Unauthorized,
)
from quorlite.protocol.limits import KIB, MIB, Limits
from quorlite.server.api.hrana_routes import STREAM_PATHS
from quorlite.server.hrana.errors import failure_of
from quorlite.server.http.chunks import ChunkChecker
from quorlite.server.http.heads import HeadSweeper
from quorlite.server.http.https import Https, UnsecuredConnection
from quorlite.server.http.pacing import Pacer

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
# Past the limit, a few more are taken for one short request each. That lets a scraper in, and
# lets a refusal take the form that its request needs.
SPARE_CONNECTIONS = 32
SPARE_SECONDS = 2.0

METRICS = "/metrics"
# An overloaded node must still be able to say how it is.
UNLIMITED = ("/v1/health", "/v1/status", METRICS)
_URGENT = tuple(f"{method} {path}".encode() for path in UNLIMITED for method in ("GET", "HEAD"))

JSON_HEADERS = {"Content-Type": "application/json"}


def error_response(error: QuorliteError, path: str = "") -> web.Response:
    """Answer with an error, in the shape that the clients of this path read."""
    headers = dict(JSON_HEADERS)
    if isinstance(error, Unauthorized):
        headers["WWW-Authenticate"] = "Bearer"
    elif isinstance(error, MethodNotAllowed):
        headers["Allow"] = ", ".join(error.allowed)
    body = msgspec.json.encode(failure_of(error)) if path in STREAM_PATHS else error_body(error)
    return web.Response(body=body, status=error.status, headers=headers)


def error_body(error: QuorliteError) -> bytes:
    return msgspec.json.encode(Error(error.detail))


def _last_answer(error: QuorliteError) -> bytes:
    """Give the bytes of an error for a request that aiohttp has not seen whole, and never will."""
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
    return TooLarge(
        "The URL or the headers are too long; is a key past its limit (key_bytes)?", "key_bytes"
    )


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
    """Accepts clients' connections, and closes an idle one when there are too many."""

    def __init__(
        self, server: web.Server, pacer: Pacer, allowed: Limits, tls: ssl.SSLContext | None
    ) -> None:
        self.server = server
        self.pacer = pacer
        self.loop = asyncio.get_running_loop()
        self.transfer_seconds = allowed.transfer_seconds
        self.url_bytes = URL_BYTES_PER_KEY_BYTE * max(allowed.key_bytes, 4 * KIB)
        self.heads = HeadSweeper()
        self._open: set[Connection | UnsecuredConnection] = set()
        self._spare: dict[Connection | UnsecuredConnection, asyncio.TimerHandle] = {}
        # Those that are owed no answer, and since when. The oldest is first.
        self.idle: OrderedDict[Connection | UnsecuredConnection, float] = OrderedDict()
        self.head_bytes = 0
        self.unread_answer_bytes = 0
        self._most = _room_for_connections(allowed.connections)
        self._most_spare = min(SPARE_CONNECTIONS, (self._most + 1) // 2)
        not_tls = _last_answer(BadRequest("This port speaks TLS; begin the URL with https://."))
        self._https = Https(tls, allowed.transfer_seconds, not_tls) if tls else None

    def accept(self) -> asyncio.Protocol:
        is_spare = len(self._open) >= self._most and not self._drop_an_idle_one()
        if is_spare and len(self._spare) >= self._most_spare:
            return _HangUp() if self._https else _Unwelcome(self.too_many())
        if self._https is None:
            return self._connection(is_spare)
        arrival = UnsecuredConnection(self._https, partial(self._connection, is_spare), self.forget)
        self._count(arrival, is_spare)
        self.idle[arrival] = self.loop.time()
        return arrival

    def forget(self, connection: "Connection | UnsecuredConnection") -> None:
        self._open.discard(connection)
        self.idle.pop(connection, None)
        if timer := self._spare.pop(connection, None):
            timer.cancel()

    def too_many(self) -> Overloaded:
        return Overloaded(
            f"The node has {self._most:,} connections in use (connections, or the system's limit "
            "on open files). Nothing was written; wait and try again."
        )

    def _drop_an_idle_one(self) -> bool:
        oldest = next((idle for idle in self.idle if idle in self._open), None)
        if oldest is None or self.loop.time() - self.idle[oldest] < IDLE_SECONDS:
            return False
        oldest.drop()
        return True

    def _connection(self, is_spare: bool) -> "Connection":
        self._count(connection := Connection(self, is_spare), is_spare)
        return connection

    def _count(self, connection: "Connection | UnsecuredConnection", is_spare: bool) -> None:
        if is_spare:
            self._spare[connection] = self.loop.call_later(SPARE_SECONDS, connection.drop)
        else:
            self._open.add(connection)


class _HangUp(asyncio.Protocol):
    """Closes a TLS connection at once. To say why, the node would need a handshake first."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        transport.close()


class _Unwelcome(asyncio.Protocol):
    def __init__(self, error: Overloaded) -> None:
        self._error = error

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        _turn_away(cast(asyncio.Transport, transport), self._error)


class Connection(web.RequestHandler):
    """Serves one client's connection, and cuts it off if it is too slow or sends too much."""

    def __init__(self, connections: Connections, is_spare: bool) -> None:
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
        self.is_spare = is_spare
        self._all = connections
        # That of the last request that has begun.
        self._body: StreamReader | None = None
        self._chunks: ChunkChecker | None = None
        self._owed = False
        # What has come of the next request: while an answer was owed, and since.
        self._pipelined_bytes = 0
        self._received: list[bytes] = []
        self._head_bytes = 0
        self._head_timer: asyncio.TimerHandle | None = None

    def drop(self, error: QuorliteError | None = None) -> None:
        # A request whose head has only just become whole must not run after all.
        self.has_place = False
        if self.is_spare and self._body is None:
            error = error or self._all.too_many()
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
        if begins:
            # A client that waits for its turn is not to be dropped for being idle.
            del connections.idle[self]
        if not begins or self.is_spare or data.startswith(_URGENT):
            self.parse(data, self.has_place)
        else:
            connections.pacer.offer(self, data)

    def parse(self, data: bytes, has_place: bool) -> None:
        if self.transport is None:
            return
        self.has_place = has_place
        in_body = self._in_body()
        super().data_received(data)
        if not data:
            return
        if in_body:
            self._check_chunks([data])
        elif self._owed:
            self._pipelined_bytes += 0 if data.isspace() else len(data)
        else:
            # A blank line between requests begins nothing.
            is_blank = not self._received and data.isspace()
            if not is_blank:
                self._received.append(data)
            self._all.heads.note(self, 0 if is_blank else len(data))

    def begin_request(self, message: RawRequestMessage, body: StreamReader) -> None:
        """Note that a request's head is whole, and that it is about to be served."""
        self._owed, self._body, self._chunks = True, body, None
        self._all.idle.pop(self, None)
        if message.chunked:
            self._chunks = ChunkChecker(message, self._all.url_bytes)
            self._check_chunks(self._received)
        self._end_head()

    def extend_head(self, size: int) -> None:
        """Count bytes of which no request has come, and hold them to the limits."""
        connections = self._all
        connections.idle.setdefault(self, connections.loop.time())
        if not size:
            return
        if len(self._received) > HEADERS:
            # A head that comes a few bytes at a time would cost many times its size.
            self._received = [b"".join(self._received)]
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

    async def finish_response(
        self, request: web.BaseRequest, resp: web.StreamResponse, start_time: float | None
    ) -> tuple[web.StreamResponse, bool]:
        connections, size = self._all, resp.content_length or 0
        timer = None
        if self.is_spare:
            resp.force_close()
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
            self.has_place, self._owed = True, False
            if self.transport:
                connections.idle[self] = connections.loop.time()
                if self._pipelined_bytes:
                    connections.heads.note(self, self._pipelined_bytes)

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

    def _check_chunks(self, received: list[bytes]) -> None:
        body = self._body
        if self._chunks and body and not body.is_eof() and self._chunks.is_broken_by(received):
            body.set_exception(web.RequestPayloadError())
            body.feed_eof()

    def _end_head(self) -> None:
        self._all.head_bytes -= self._head_bytes
        self._all.heads.forget(self)
        self._head_bytes = self._pipelined_bytes = 0
        self._received.clear()
        if self._head_timer:
            self._head_timer.cancel()
            self._head_timer = None

    def _forget(self) -> None:
        self._end_head()
        self._all.forget(self)
