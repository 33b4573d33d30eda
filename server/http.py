"""The HTTP server: it admits a request, reads its body within the limits, and writes the answer."""

import asyncio
import logging

import msgspec
from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError, LineTooLong

from quorlite.protocol import limits
from quorlite.protocol.errors import (
    BadRequest,
    Forbidden,
    Overloaded,
    QuorliteError,
    TooLarge,
    Unavailable,
)
from quorlite.server.dispatch import respond
from quorlite.server.host import Host

log = logging.getLogger("quorlite")

# A scan's URL can hold three percent-encoded keys and a cursor with two more.
URL_BYTES_PER_KEY_BYTE = 16
BODY_SECONDS = 60
DRAIN_SECONDS = 2.0
# An overloaded node must still be able to say how it is.
UNLIMITED = ("/v1/health", "/v1/status")

_HEADERS = {"Content-Type": "application/json"}


def _error_response(error: QuorliteError) -> web.Response:
    detail = {"code": error.code, "message": error.message, "retryable": error.retryable}
    body = msgspec.json.encode({"error": detail})
    return web.Response(body=body, status=error.status, headers=_HEADERS)


class _Connection(web.RequestHandler):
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
        response = _error_response(
            TooLarge("The URL or a header is too long; is a key past its limit (key_bytes)?")
            if isinstance(exc, LineTooLong)
            else BadRequest("The request is not valid HTTP; percent-encode the key in the URL.")
        )
        response.force_close()
        return response


class HttpApi:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._limits = host.config.limits
        self._requests = 0
        self._request_bytes = 0
        self._draining = False
        self._url_bytes = URL_BYTES_PER_KEY_BYTE * max(self._limits.key_bytes, 4 * limits.KIB)
        self._server = web.Server(self._handle)

    def accept(self) -> asyncio.Protocol:
        return _Connection(
            self._server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            max_line_size=self._url_bytes,
            auto_decompress=False,
        )

    async def drain(self) -> None:
        """Refuse new requests, and give those under way a moment to finish."""
        self._draining = True
        deadline = asyncio.get_running_loop().time() + DRAIN_SECONDS
        while self._requests and asyncio.get_running_loop().time() < deadline:
            await asyncio.sleep(limits.RETRY_SECONDS)

    async def close(self) -> None:
        self._server.pre_shutdown()
        await self._server.shutdown(timeout=limits.HEARTBEAT_SECONDS)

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
        self._admit(request)
        body = await self._read(request) if request.body_exists else b""
        self._request_bytes += len(body)
        try:
            key = request.headers.get("Idempotency-Key")
            return await respond(self._host, request.method, request.raw_path, body, key)
        finally:
            self._request_bytes -= len(body)

    def _admit(self, request: web.BaseRequest) -> None:
        # Bodies are JSON whatever their type, so without this any web page could post a write.
        if request.method != "GET" and "Origin" in request.headers:
            raise Forbidden("Web pages may not write to Quorlite; send no Origin header.")
        if self._draining:
            raise Unavailable(f"Node {self._host.name} is stopping. Nothing was written.")
        if self._requests > self._limits.concurrent_requests and request.path not in UNLIMITED:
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
