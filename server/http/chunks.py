"""Notices that a chunked body is broken, which aiohttp does not tell the body's reader.

Its parser queues the error as the next request, so the reader would wait until its time ran out.
A second parser therefore reads along. Only chunked requests pay for that.
"""

import asyncio
from collections.abc import Iterable

from aiohttp import StreamReader
from aiohttp.base_protocol import BaseProtocol
from aiohttp.http import HttpProcessingError, HttpRequestParser, RawRequestMessage


class _Unpaced(BaseProtocol):
    """Stands in for a protocol that is never paused, since the real parser does that."""

    def pause_reading(self) -> None:
        pass

    def resume_reading(self, resume_parser: bool = True) -> None:
        pass


class ChunkChecker:
    """Parses a chunked request a second time, only to see whether it is broken."""

    def __init__(self, message: RawRequestMessage, url_bytes: int) -> None:
        loop = asyncio.get_running_loop()
        self._message = message
        self._parser = HttpRequestParser(
            _Unpaced(loop), loop, url_bytes, max_line_size=url_bytes, auto_decompress=False
        )
        # It stays None if the bytes do not begin with the request, as with a pipelined one.
        self._body: StreamReader | None = None

    def is_broken_by(self, received: Iterable[bytes]) -> bool:
        """Take the next bytes of the request, and say whether its body can no longer end."""
        for data in received:
            try:
                parsed = self._parser.feed_data(data)[0]
            except HttpProcessingError:
                return self._body is not None and not self._body.is_eof()
            if parsed and self._body is None and parsed[0][0].headers == self._message.headers:
                self._body = parsed[0][1]
            for body in (self._body, *(body for _, body in parsed)):
                if body and not body.exception():
                    body.read_nowait()
        return False
