"""Writes HTTP/1.1 requests as bytes and reads answers from bytes, with no I/O.

A node's answer nearly always comes in one read, with a Content-Length. Chunks, interim answers and
bodies that end with the connection are here for the proxies that may stand in front of one.
"""

import re
from collections.abc import Generator, Iterator
from functools import lru_cache

from quorlite._wire.exchange import Answer, NoAnswer, Request

# Whatever else listens on a port must not fill our memory with one endless line.
HEAD_BYTES = 64 * 1024

_PROTOCOL = b"HTTP/1."
_STATUS_LINE = re.compile(rb"HTTP/1\.([01]) (\d{3})[ \r]")
_FRAMING = re.compile(rb"\r\n(content-length|transfer-encoding|connection):[ \t]*([^\r]*)")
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


class AnswerReader:
    """Reads the answers of one connection, one at a time."""

    def __init__(self) -> None:
        # This says whether the connection may carry another request after the last answer.
        self.is_reusable = False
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

    def _answer(self) -> Iterator[Answer | None]:
        """Read one answer, yielding None whenever more bytes are needed."""
        buffer, status = self._buffer, 100
        while status < 200:
            while not buffer.startswith(_PROTOCOL):
                if not _PROTOCOL.startswith(buffer):
                    raise _not_http()
                yield None
            head = yield from self._read_through(b"\r\n\r\n")
            status, length, is_chunked, stays_open = _framing(head)
        if is_chunked:
            body = yield from self._chunks()
        elif length is not None:
            body = yield from self._take(length)
        else:
            while not self._ended:
                yield None
            body = bytes(buffer)
        # Bytes left over would be taken for the next request's answer.
        self.is_reusable = stays_open and not buffer and not self._ended
        yield Answer(status, body)

    def _chunks(self) -> Generator[None, None, bytes]:
        chunks = []
        while True:
            if not (size_line := _CHUNK_SIZE.fullmatch((yield from self._read_through(b"\r\n")))):
                raise _not_http()
            if not (size := int(size_line[1], 16)):
                break
            chunks.append((yield from self._take(size)))
            if (yield from self._take(2)) != b"\r\n":
                raise _not_http()
        while (yield from self._read_through(b"\r\n")) != b"\r\n":
            pass  # Trailers are ignored.
        return b"".join(chunks)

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


# Similar answers have identical heads until their Date changes, so a cache saves most parsing.
@lru_cache(maxsize=64)
def _framing(head: bytes) -> tuple[int, int | None, bool, bool]:
    """Return the status, the body's length, whether it is chunked, and whether to keep alive."""
    fields = dict(_FRAMING.findall(head.lower()))
    status_line, length = _STATUS_LINE.match(head), fields.get(b"content-length")
    if not status_line or not (length is None or _LENGTH.fullmatch(length)):
        raise _not_http()
    status = int(status_line[2])
    stays_open = status_line[1] == b"1" and b"close" not in fields.get(b"connection", b"")
    if status in _BODILESS_STATUSES:
        return status, 0, False, stays_open
    is_chunked = b"chunked" in fields.get(b"transfer-encoding", b"")
    return status, None if length is None else int(length), is_chunked, stays_open


def _not_http() -> NoAnswer:
    return NoAnswer("sent something that is not a Quorlite answer")
