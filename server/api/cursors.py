"""Encodes a scan's position, so that any node can give its next page."""

import base64

import msgspec

from quorlite.protocol.errors import BadRequest
from quorlite.protocol.items import Record, Span


class Cursor(Record, frozen=True):
    """Holds a scan's snapshot, its direction, and the keys that it has left."""

    version: int
    reverse: bool
    rest: Span

    def encode(self) -> str:
        return base64.urlsafe_b64encode(msgspec.msgpack.encode(self)).decode().rstrip("=")

    @classmethod
    def decode(cls, text: str) -> "Cursor":
        try:
            cursor = msgspec.msgpack.decode(base64.urlsafe_b64decode(text + "=="), type=cls)
            if cursor.version >= 0:
                return cursor
        except (ValueError, RecursionError, msgspec.DecodeError):
            pass
        raise BadRequest("`cursor` must be the one from the page before, unchanged.")
