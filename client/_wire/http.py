"""Writes HTTP/1.1 requests as bytes and reads answers from bytes, with no sockets involved.

A node's answer nearly always comes in one read, with a Content-Length, and a streamed one in
chunks. Interim answers and bodies that end with the connection are here for proxies.
"""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import NamedTuple

from quorlite._wire.exchange import Answer, NoAnswer, Request
from quorlite.protocol.spool import Spool

# Whatever else listens on a port must not fill our memory with one endless line.
HEAD_BYTES = 64 * 1024
# The lines of a larger answer go to a temporary file. A whole answer may be as large.
MEMORY_BYTES = 32 * 1024 * 1024

_PROTOCOL = b"HTTP/1."
_STATUS_LINE = re.compile(rb"HTTP/1\.([01]) (\d{3})[ \r]")
_FRAMING = re.compile(rb"\r\n(content-(?:length|type)|transfer-encoding|connection):[ \t]*([^\r]*)")
_CHUNK_SIZE = re.compile(rb"([0-9a-fA-F]{1,15})[ \t]*(?:;.*)?\r\n")
_LENGTH = re.compile(rb"\d{1,18}[ \t]*")
_BODILESS_STATUSES = (204, 304)


def request_bytes(request: Request, address: str, token: str | None) -> bytes:
    head = f"{request.method} {request.target} HTTP/1.1\r\nHost: {address}\r\n"
    if token is not None:
        head += f"Authorization: Bearer {token}\r\n"
    if request.idempotency_key is not None:
        head += f"Idempotency-Key: {request.idempotency_key}\r\n"
    if request.body is None:
        return f"{head}\r\n".encode()
    head += f"Content-Type: application/json\r\nContent-Length: {len(request.body)}\r\n\r\n"
    return head.encode() + request.body


class _Lines:
    """Cuts a body into lines as it arrives, and spools all but the first."""

    def __init__(self) -> None:
        self.first = b""
        self.rest = Spool(MEMORY_BYTES)
        self._unended: list[bytes] = []

    def write(self, data: bytes) -> None:
        *ends, start = data.split(b"\n")
        for end in ends:
            line, self._unended = b"".join([*self._unended, end]), []
            if self.first:
                self.rest.append(line)
            else:
                self.first = line
        self._unended.append(start)


class AnswerReader:
    """Reads the answers of one connection, one at a time."""

    def __init__(self) -> None:
        # This says whether the connection may carry another request after the last answer.
        self.is_reusable = False
        # This says whether it is in the middle of an answer that comes as lines.
        self.is_streaming = False
        self._buffer = bytearray()
        self._ended = False
        self._reading = self._answer()

    def feed(self, data: bytes) -> Answer | None:
        """Take more bytes and return the answer once it is whole, or raise `NoAnswer`."""
        self._buffer += data
        if answer := next(self._reading):
            self._reading = self._answer()
        return answer

    def end(self) -> Answer | None:
        """Note that the other side has closed, which completes a body of no stated length."""
        self._ended = True
        return self.feed(b"")

    def _answer(self) -> Generator[Answer | None, None, None]:
        """Read one answer, yielding None whenever more bytes are needed."""
        buffer, status = self._buffer, 100
        while status < 200:
            while not buffer.startswith(_PROTOCOL):
                if not _PROTOCOL.startswith(buffer):
                    raise _not_http()
                yield None
            head = yield from self._read_through(b"\r\n\r\n")
            status, length, is_chunked, stays_open, is_lines = _framing(head)
        if is_lines:
            answer = yield from self._lines(length, is_chunked)
            stays_open &= not isinstance(answer.lines, OSError)
        elif length is not None and not is_chunked:
            answer = Answer(status, (yield from self._take(length)))
        else:
            pieces: list[bytes] = []
            yield from self._body(length, is_chunked, pieces.append)
            answer = Answer(status, b"".join(pieces))
        # Bytes left over would be taken for the next request's answer.
        self.is_reusable = stays_open and not buffer and not self._ended
        yield answer

    def _lines(self, length: int | None, is_chunked: bool) -> Generator[None, None, Answer]:
        lines, self.is_streaming = _Lines(), True
        try:
            yield from self._body(length, is_chunked, lines.write)
            answer = Answer(200, lines.first, lines.rest)
        except OSError as failure:
            lines.rest.close()
            answer = Answer(200, lines.first, failure)
        self.is_streaming = False
        return answer

    def abandon(self) -> None:
        """Free what has come of an answer that will not be finished."""
        self._reading.close()

    def _body(
        self, length: int | None, is_chunked: bool, write: Callable[[bytes], None]
    ) -> Generator[None, None, None]:
        """Pass a body on as it arrives, however its end is marked."""
        if is_chunked:
            yield from self._chunks(write)
        elif length is not None:
            yield from self._pass_on(length, write)
        else:
            while True:
                yield from self._pass_on(len(self._buffer), write)
                if self._ended:
                    return
                yield None

    def _chunks(self, write: Callable[[bytes], None]) -> Generator[None, None, None]:
        while True:
            if not (size_line := _CHUNK_SIZE.fullmatch((yield from self._read_through(b"\r\n")))):
                raise _not_http()
            if not (size := int(size_line[1], 16)):
                break
            yield from self._pass_on(size, write)
            if (yield from self._take(2)) != b"\r\n":
                raise _not_http()
        while (yield from self._read_through(b"\r\n")) != b"\r\n":
            pass  # Trailers are ignored.

    def _pass_on(self, count: int, write: Callable[[bytes], None]) -> Generator[None, None, None]:
        while count:
            piece = yield from self._take(min(count, len(self._buffer) or 1))
            write(piece)
            count -= len(piece)

    def _read_through(self, mark: bytes) -> Generator[None, None, bytes]:
        while (place := self._buffer.find(mark)) < 0:
            if len(self._buffer) > HEAD_BYTES:
                raise _not_http()
            yield None
        return (yield from self._take(place + len(mark)))

    def _take(self, count: int) -> Generator[None, None, bytes]:
        while len(self._buffer) < count:
            yield None
        taken = bytes(self._buffer[:count])
        del self._buffer[:count]
        return taken


class _Framing(NamedTuple):
    status: int
    length: int | None
    is_chunked: bool
    stays_open: bool
    is_lines: bool


# Similar answers have identical heads until their Date changes, so a cache saves most parsing.
@lru_cache(maxsize=64)
def _framing(head: bytes) -> _Framing:
    fields = dict(_FRAMING.findall(head.lower()))
    status_line, length = _STATUS_LINE.match(head), fields.get(b"content-length")
    if not status_line or not (length is None or _LENGTH.fullmatch(length)):
        raise _not_http()
    status = int(status_line[2])
    stays_open = status_line[1] == b"1" and b"close" not in fields.get(b"connection", b"")
    if status in _BODILESS_STATUSES:
        return _Framing(status, 0, False, stays_open, False)
    is_chunked = b"chunked" in fields.get(b"transfer-encoding", b"")
    is_lines = status == 200 and b"ndjson" in fields.get(b"content-type", b"")
    size = None if length is None else int(length)
    return _Framing(status, size, is_chunked, stays_open, is_lines)


def _not_http() -> NoAnswer:
    return NoAnswer("sent something that is not a Quorlite answer")
