"""A watch as one endless answer: JSON Lines, or server-sent events."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from aiohttp import hdrs, web

from quorlite.coordinator.feed import Batch, line_of
from quorlite.protocol import limits
from quorlite.protocol.errors import QuorliteError, Unavailable
from quorlite.server.connections import SMALL_ANSWER_BYTES, Connections, error_body
from quorlite.server.host import Host
from quorlite.server.route import Stream

EVENTS, LINES = "text/event-stream", "application/x-ndjson"


class Streamer:
    def __init__(self, host: Host, connections: Connections, stopping: Callable[[], bool]) -> None:
        self._host = host
        self._connections = connections
        self._stopping = stopping

    async def send(self, request: web.BaseRequest, stream: Stream) -> web.StreamResponse:
        events = EVENTS in request.headers.get(hdrs.ACCEPT, "")
        response = web.StreamResponse(
            headers={
                hdrs.CONTENT_TYPE: EVENTS if events else LINES,
                hdrs.CACHE_CONTROL: "no-store",
                # nginx would hold the lines back.
                "X-Accel-Buffering": "no",
            }
        )
        response.force_close()
        batch: Batch | None
        batch, stream.first = stream.first, Batch([], stream.first.through)
        with suppress(OSError):
            await response.prepare(request)
            try:
                while batch:
                    after, text = batch.through, _framed(batch, events)
                    # An idle or slow watcher must not keep its last commit in memory twice.
                    del batch
                    await self._write(request, response, text)
                    del text
                    batch = await self._next(request, stream, after)
            except QuorliteError as error:
                self._host.metrics.failed(error.code)
                body = error_body(error)
                await response.write(
                    b"event: error\ndata: %s\n\n" % body if events else body + b"\n"
                )
        return response

    async def _next(self, request: web.BaseRequest, stream: Stream, after: int) -> Batch | None:
        """None once the client has gone. Without a majority there is silence, and no gap."""
        most = self._host.config.limits.concurrent_request_bytes
        while request.transport:
            if self._stopping():
                raise Unavailable(
                    f"Node {self._host.name} is stopping; watch another, after version {after}."
                )
            # Slow watchers leave half of the room to other requests.
            if self._connections.unread_answer_bytes <= most // 2:
                try:
                    return await self._host.serve(stream.following(after), writes=False)
                except Unavailable:
                    pass
            await asyncio.sleep(limits.HEARTBEAT_SECONDS)
        return None

    async def _write(
        self, request: web.BaseRequest, response: web.StreamResponse, text: bytes
    ) -> None:
        transport = request.transport
        if transport and len(text) <= SMALL_ANSWER_BYTES and not transport.get_write_buffer_size():
            await response.write(text)
            return
        self._connections.unread_answer_bytes += len(text)
        try:
            for start in range(0, len(text), SMALL_ANSWER_BYTES):
                async with asyncio.timeout(self._connections.transfer_seconds):
                    await response.write(text[start : start + SMALL_ANSWER_BYTES])
        except TimeoutError:
            if transport:
                transport.abort()
            raise
        finally:
            self._connections.unread_answer_bytes -= len(text)


def _framed(batch: Batch, events: bool) -> bytes:
    lines = batch.lines or [(batch.through, line_of(batch.through))]
    if events:
        return b"".join([b"id: %d\ndata: %s\n\n" % line for line in lines])
    return b"".join([line + b"\n" for _, line in lines])
