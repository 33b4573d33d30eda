"""A scan's cursor: its snapshot and the keys that it has left. Any node can continue it."""

import base64

import msgspec

from quorlite.protocol.errors import BadRequest
from quorlite.protocol.items import Record, Span


class Cursor(Record, frozen=True):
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
