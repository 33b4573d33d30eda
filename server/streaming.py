"""A watch as one endless answer: JSON Lines, or server-sent events."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress

from aiohttp import hdrs, web

from quorlite.coordinator.feed_batches import Batch, line_of
from quorlite.protocol import limits
from quorlite.protocol.errors import QuorliteError, Unavailable
from quorlite.server.connections import SMALL_ANSWER_BYTES, error_body
from quorlite.server.host import Host
from quorlite.server.route import Stream

EVENTS, LINES = "text/event-stream", "application/x-ndjson"
NO_ROOM_SECONDS = 0.5


class Streamer:
    def __init__(self, host: Host, stopping: Callable[[], bool]) -> None:
        self._host = host
        self._limits = host.config.limits
        self._stopping = stopping
        # Large lines that are on their way out. Watchers share them, so each counts once.
        self._senders: Counter[int] = Counter()
        self._large_bytes = 0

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
        with suppress(OSError):
            await response.prepare(request)
            try:
                while request.transport:
                    pause = await self._send_batch(request.transport, response, stream, events)
                    # Even with no pause, so that every watcher has a commit before any asks again.
                    await asyncio.sleep(pause)
            except QuorliteError as error:
                self._host.metrics.failed(error.code)
                form = b"event: error\ndata: %s\n\n" if events else b"%s\n"
                await response.write(form % error_body(error))
        return response

    async def _send_batch(
        self,
        transport: asyncio.Transport,
        response: web.StreamResponse,
        stream: Stream,
        events: bool,
    ) -> float:
        """Gives the seconds to wait before the next."""
        if self._stopping():
            raise Unavailable(
                f"Node {self._host.name} is stopping; watch another, after version {stream.after}."
            )
        batch, stream.first = stream.first, None
        try:
            batch = batch or await self._host.serve(stream.following(stream.after), writes=False)
        except Unavailable:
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
        # That cannot have to wait, and a timer would be much of its cost.
        if len(text) < SMALL_ANSWER_BYTES and not transport.get_write_buffer_size():
            await response.write(text)
            return
        try:
            async with asyncio.timeout(self._limits.transfer_seconds):
                await response.write(text)
        except TimeoutError:
            transport.abort()
            raise


def _pieces(batch: Batch, events: bool) -> Iterator[bytes]:
    for version, line in batch.lines or [(batch.through, line_of(batch.through))]:
        yield from (b"id: %d\ndata: " % version, line, b"\n\n") if events else (line, b"\n")
