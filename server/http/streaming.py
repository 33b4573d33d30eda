"""Sends a watch as one endless answer, in JSON Lines or as server-sent events.

A browser's EventSource gives up for good on any status but 200, and reconnects whenever a stream
ends. So a failure that may pass is always an event, whose id says where to resume.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress

from aiohttp import hdrs, web

from quorlite.coordinator.watch.batches import ChangeBatch, line_of
from quorlite.protocol import limits
from quorlite.protocol.errors import QuorliteError, Unavailable
from quorlite.server.api.route import NDJSON, StreamAnswer
from quorlite.server.host import Host
from quorlite.server.http.connections import SMALL_ANSWER_BYTES, error_body

EVENTS = "text/event-stream"
NO_ROOM_SECONDS = 0.5
RECONNECT_MILLISECONDS = 1000


def wants_events(request: web.BaseRequest) -> bool:
    return EVENTS in request.headers.get(hdrs.ACCEPT, "")


class Streamer:
    """Writes batches of commits to watchers, within the memory that they may share."""

    def __init__(self, host: Host, stopping: Callable[[], bool]) -> None:
        self._host = host
        self._limits = host.config.limits
        self._stopping = stopping
        # Large lines that are on their way out. Watchers share them, so each counts once.
        self._senders: Counter[int] = Counter()
        self._large_bytes = 0
        # A recent version of the cluster. It outlasts a run of the node, as no council does.
        self._reached = 0
        self._keep_up()

    async def send(self, request: web.BaseRequest, stream: StreamAnswer) -> web.StreamResponse:
        events = wants_events(request)
        response = web.StreamResponse(headers=_headers(events))
        response.force_close()
        if request.method == "HEAD":
            return response
        with suppress(OSError):
            await response.prepare(request)
            try:
                while request.transport:
                    pause = await self._send_batch(request.transport, response, stream, events)
                    # Even with no pause, so that every watcher has a commit before any asks again.
                    await asyncio.sleep(pause)
            except QuorliteError as error:
                self._host.metrics.failed(error.code)
                last = (
                    _error_event(error, str(stream.after)) if events else error_body(error) + b"\n"
                )
                await response.write(last)
        return response

    def put_off(self, request: web.BaseRequest, error: QuorliteError) -> web.Response:
        """Answer an event stream that cannot start yet, so that its reader tries again."""
        position = request.headers.get("Last-Event-ID", "")
        if not position and "after" not in request.query:
            # By the next attempt, "now" would have moved past the commits in between.
            position = str(self._latest_version() or "")
        response = web.Response(body=_error_event(error, position), headers=_headers(events=True))
        response.force_close()
        return response

    def _latest_version(self) -> int:
        if self._host.node and (node := self._host.node.coordinator):
            self._reached = max(self._reached, node.cluster.council.reached)
        return self._reached

    def _keep_up(self) -> None:
        self._latest_version()
        asyncio.get_running_loop().call_later(limits.REPAIR_SECONDS, self._keep_up)

    async def _send_batch(
        self,
        transport: asyncio.Transport,
        response: web.StreamResponse,
        stream: StreamAnswer,
        events: bool,
    ) -> float:
        """Send one batch, and give the seconds to wait before the next."""
        if self._stopping():
            raise Unavailable(
                f"Node {self._host.name} is stopping; watch another, after version {stream.after}."
            )
        batch, stream.first = stream.first, None
        try:
            batch = batch or await self._host.serve(stream.following(stream.after), writes=False)
        except Unavailable as error:
            if not error.retryable:
                raise
            # Without a majority there is silence, and no gap.
            return limits.HEARTBEAT_SECONDS
        # Only the last line of a batch can be large.
        last = batch.lines[-1][1] if batch.lines else b""
        if len(last) <= SMALL_ANSWER_BYTES:
            await self._write(transport, response, b"".join(_pieces(batch, events)))
        elif self._take_room(last):
            try:
                for piece in _pieces(batch, events):
                    for start in range(0, len(piece), SMALL_ANSWER_BYTES):
                        part = piece[start : start + SMALL_ANSWER_BYTES]
                        await self._write(transport, response, part)
                        await asyncio.sleep(0)
            finally:
                self._give_room_back(last)
        else:
            if events:
                # This may be the first batch, and the reader would not know where to resume.
                await self._write(transport, response, b"id: %d\n\n" % stream.after)
            return NO_ROOM_SECONDS
        stream.after = batch.through
        return 0

    def _take_room(self, line: bytes) -> bool:
        if id(line) not in self._senders:
            taken = self._large_bytes
            if taken and taken + len(line) > self._limits.concurrent_request_bytes:
                return False
            self._large_bytes += len(line)
        self._senders[id(line)] += 1
        return True

    def _give_room_back(self, line: bytes) -> None:
        self._senders[id(line)] -= 1
        if not self._senders[id(line)]:
            del self._senders[id(line)]
            self._large_bytes -= len(line)

    async def _write(
        self, transport: asyncio.Transport, response: web.StreamResponse, text: bytes
    ) -> None:
        await write_in_time(transport, response, text, self._limits.transfer_seconds)


async def write_in_time(
    transport: asyncio.Transport, response: web.StreamResponse, text: bytes, seconds: float
) -> None:
    """Write part of an answer. If its client does not make room in time, hang up and raise."""
    # That cannot have to wait, and a timer would be much of its cost.
    if len(text) < SMALL_ANSWER_BYTES and not transport.get_write_buffer_size():
        await response.write(text)
        return
    try:
        async with asyncio.timeout(seconds):
            await response.write(text)
    except TimeoutError:
        transport.abort()
        raise


def _headers(events: bool) -> dict[str, str]:
    return {
        hdrs.CONTENT_TYPE: EVENTS if events else NDJSON,
        hdrs.CACHE_CONTROL: "no-store",
        # nginx would hold the lines back.
        "X-Accel-Buffering": "no",
    }


def _error_event(error: QuorliteError, position: str) -> bytes:
    event = b"event: error\ndata: %s\nretry: %d\n" % (error_body(error), RECONNECT_MILLISECONDS)
    if position.isascii() and position.isdigit():
        event += b"id: %s\n" % position.encode()
    return event + b"\n"


def _pieces(batch: ChangeBatch, events: bool) -> Iterator[bytes]:
    for version, line in batch.lines or [(batch.through, line_of(batch.through))]:
        yield from (b"id: %d\ndata: " % version, line, b"\n\n") if events else (line, b"\n")
