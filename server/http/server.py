"""Serves HTTP: admits a request, reads its body within the limits, and writes the answer."""

import asyncio
import logging
import ssl
from http import HTTPStatus
from typing import cast
from urllib.parse import quote

from aiohttp import StreamReader, web
from aiohttp.abc import AbstractStreamWriter
from aiohttp.http import HttpProcessingError, RawRequestMessage

from quorlite.protocol import limits
from quorlite.protocol.errors import BadRequest, Overloaded, QuorliteError, TooLarge, Unavailable
from quorlite.server.api.dispatch import Response, dispatch
from quorlite.server.api.headers import conditions_of
from quorlite.server.api.route import Document, Lines, Tagged
from quorlite.server.api.watch_routes import CHANGES, WATCH
from quorlite.server.host import Host
from quorlite.server.http.auth import Authenticator
from quorlite.server.http.connections import (
    JSON_HEADERS,
    METRICS,
    SMALL_ANSWER_BYTES,
    UNLIMITED,
    Connection,
    Connections,
    error_response,
)
from quorlite.server.http.lines import send_lines
from quorlite.server.http.pacing import Pacer
from quorlite.server.http.streaming import Streamer, wants_events

log = logging.getLogger("quorlite")

DRAIN_SECONDS = 2.0


def _request(
    message: RawRequestMessage,
    payload: StreamReader,
    protocol: web.RequestHandler,
    writer: AbstractStreamWriter,
    task: asyncio.Task[None],
) -> web.BaseRequest:
    cast(Connection, protocol).begin_request(message, payload)
    # aiohttp would decode the host of an absolute URL, and never answer if that failed.
    if message.url.absolute:
        message = message._replace(url=message.url.relative())
    return web.BaseRequest(message, payload, protocol, writer, task, asyncio.get_running_loop())


def _tagged_response(answer: Tagged) -> web.Response:
    headers = {"ETag": f'"{answer.version}"'}
    if answer.expires:
        headers["Cache-Control"] = "no-store"
    if answer.body is None:
        return web.Response(status=HTTPStatus.NOT_MODIFIED, headers=headers)
    return web.Response(body=answer.body, headers=JSON_HEADERS | headers)


def _is_event_source(request: web.BaseRequest) -> bool:
    return request.method == "GET" and request.path == WATCH and wants_events(request)


class HttpApi:
    """Takes requests from sockets, passes them to `dispatch`, and sends back the answers."""

    def __init__(self, host: Host, gate: Authenticator, tls: ssl.SSLContext | None) -> None:
        self._host = host
        self._gate = gate
        self._limits = host.config.limits
        self._requests = 0
        self._watchers = 0
        self._request_bytes = 0
        self._draining = False
        self._server = web.Server(self._handle, request_factory=_request)
        pacer = Pacer(lambda: self._limits.concurrent_requests - self._requests)
        self._connections = Connections(self._server, pacer, self._limits, tls)
        self._streamer = Streamer(host, lambda: self._draining)

    def accept(self) -> asyncio.Protocol:
        return self._connections.accept()

    async def drain(self) -> None:
        """Refuse new requests, and give those under way a moment to finish."""
        self._draining = True
        deadline = asyncio.get_running_loop().time() + DRAIN_SECONDS
        while self._requests and asyncio.get_running_loop().time() < deadline:
            await asyncio.sleep(limits.RETRY_SECONDS)

    async def close(self) -> None:
        self._server.pre_shutdown()
        await self._server.shutdown(timeout=limits.HEARTBEAT_SECONDS)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        # Watchers wait for long, so they are counted apart and cannot crowd out the rest.
        watches = request.raw_path.startswith((WATCH, CHANGES))
        self._requests += not watches
        self._watchers += watches
        try:
            answer = await self._answer(request, watches)
            if isinstance(answer, Tagged):
                return _tagged_response(answer)
            if isinstance(answer, bytes):
                return web.Response(body=answer, headers=JSON_HEADERS)
            if isinstance(answer, Document):
                return web.Response(body=answer.body, headers=answer.headers)
            if isinstance(answer, Lines):
                return await send_lines(request, answer, self._host, self._connections)
            return await self._streamer.send(request, answer)
        except QuorliteError as error:
            self._host.metrics.failed(error.code)
            if error.retryable and _is_event_source(request):
                return self._streamer.put_off(request, error)
            response = error_response(error, request.path)
            if request.content.exception():
                response.force_close()
            return response
        except Exception:
            log.exception("a request failed")
            return error_response(
                QuorliteError("The node hit a bug, which its log shows. The outcome is unknown."),
                request.path,
            )
        finally:
            self._requests -= not watches
            self._watchers -= watches

    async def _answer(self, request: web.BaseRequest, watches: bool) -> Response:
        caller = self._gate.admit(request)
        self._admit(request)
        target = self._admit_watcher(request) if watches else request.raw_path
        body = await self._read(request) if request.body_exists else b""
        self._request_bytes += len(body)
        try:
            key, conditions = request.headers.get("Idempotency-Key"), conditions_of(request)
            answer = await dispatch(
                self._host, request.method, target, body, key, conditions, caller
            )
        finally:
            self._request_bytes -= len(body)
        # Any other request may have written by now, and is owed its answer.
        if request.method == "GET":
            text = answer.body if isinstance(answer, Tagged) else answer
            if isinstance(text, bytes) and len(text) > SMALL_ANSWER_BYTES:
                self._check_room(len(text), 0)
        return answer

    def _admit(self, request: web.BaseRequest) -> None:
        if self._draining:
            raise Unavailable(f"Node {self._host.name} is stopping. Nothing was written.")
        connection = cast(Connection, request.protocol)
        if connection.is_spare and request.path != METRICS:
            raise self._connections.too_many()
        full = self._requests > self._limits.concurrent_requests
        if (full or not connection.has_place) and request.path not in UNLIMITED:
            raise Overloaded(
                f"Node {self._host.name} is serving {self._limits.concurrent_requests:,} requests "
                "(concurrent_requests). Nothing was written; wait and try again."
            )

    def _admit_watcher(self, request: web.BaseRequest) -> str:
        """Admit a watch, and give its target, which a reconnecting browser amends in a header."""
        if self._watchers > self._limits.watchers:
            raise Overloaded(
                f"Node {self._host.name} has {self._limits.watchers:,} watchers (watchers); "
                "try another node, or wait."
            )
        if not (last_event := request.headers.get("Last-Event-ID")):
            return request.raw_path
        path, _, query = request.raw_path.partition("?")
        options = [option for option in query.split("&") if not option.startswith("after=")]
        return f"{path}?{'&'.join(options)}&after={quote(last_event, errors='replace')}"

    async def _read(self, request: web.BaseRequest) -> bytes:
        self._check_size(request.content_length or 0, 0)
        content = request.content
        if content.is_eof() and not content.exception():
            body = content.read_nowait()
            self._check_size(len(body), 0)
            return body
        chunks, size = [], 0
        try:
            if request.headers.get("Expect", "").lower() == "100-continue":
                await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                request.writer.output_size = 0
            async with asyncio.timeout(self._limits.transfer_seconds):
                async for chunk in content.iter_any():
                    chunks.append(chunk)
                    size += len(chunk)
                    self._request_bytes += len(chunk)
                    self._check_size(size, size)
        except TimeoutError:
            raise BadRequest(
                "The body did not arrive in time (transfer_seconds). Nothing was written."
            ) from None
        except (OSError, HttpProcessingError, web.RequestPayloadError):
            raise BadRequest("The body did not arrive whole. Nothing was written.") from None
        finally:
            self._request_bytes -= size
        return b"".join(chunks)

    def _check_size(self, size: int, counted: int) -> None:
        if size > self._limits.request_bytes:
            raise TooLarge(
                f"A request may have {self._limits.request_bytes:,} bytes (request_bytes).",
                "request_bytes",
            )
        self._check_room(size, counted)

    def _check_room(self, size: int, counted: int) -> None:
        others = self._request_bytes - counted + self._connections.unread_answer_bytes
        if others and others + size > self._limits.concurrent_request_bytes:
            raise Overloaded(
                f"Node {self._host.name} holds {others:,} bytes of other requests and answers "
                "(concurrent_request_bytes). Nothing was written; wait and try again."
            )
