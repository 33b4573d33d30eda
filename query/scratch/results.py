"""Encodes a statement's result as JSON: whole if it is small, or else in pages."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec
from msgspec import Struct

from quorlite.protocol import limits
from quorlite.protocol.answers.data import OverwrittenRows, SettingValue, ShownRows, StreamedRows
from quorlite.protocol.answers.plan import Strategy
from quorlite.protocol.errors import TooLarge
from quorlite.protocol.items import Values
from quorlite.protocol.spool import Spool
from quorlite.protocol.sql_values import from_json, to_json
from quorlite.query.scratch.streaming import ResultStream

_encoder = msgspec.json.Encoder()


class Work(Struct):
    """Counts what a statement has cost the cluster."""

    bytes_moved: int
    rows_read: int
    rounds: int
    locks: int


class WriteCounts(NamedTuple):
    """Counts what a write has changed, as the members of its result that have these names do."""

    last_insert_id: int | None
    changes: int
    total_changes: int


class Result(Struct):
    """Holds a statement's outcome, with its rows already encoded."""

    columns: Sequence[str] = ()
    # The rows are a JSON list.
    rows: bytes = b"[]"
    count: int = 0
    changes: int = 0
    last_insert_id: int | None = None
    strategies: Sequence[Strategy] = ()
    statistics_bytes: int = 0
    # The answer to an EXPLAIN has its plan here, as a JSON object.
    plan: bytes | None = None
    declared_types: Sequence[str | None] = ()
    shown: ShownRows | None = None
    overwritten: OverwrittenRows | None = None
    total_changes: int | None = None
    # A PRAGMA or an ATTACH has changed these settings.
    settings: dict[str, SettingValue] | None = None
    # A streamed result has its rows here instead, as several JSON lists.
    pages: Spool | None = None

    def decoded_pages(self) -> Iterator[list[Values]]:
        for page in self.pages or [self.rows]:
            yield [
                tuple(map(from_json, row)) if dict in map(type, row) else row
                for row in msgspec.json.decode(page, type=list[Values])
            ]

    def decoded_rows(self) -> list[Values]:
        return [row for page in self.decoded_pages() for row in page]

    def encode(self, version: bytes, work: Work) -> bytes:
        answer: dict[str, object] = {
            "columns": self.columns,
            "declared_types": self.declared_types or [None] * len(self.columns),
            "rows": msgspec.Raw(self.rows),
            "changes": self.changes,
            "last_insert_id": self.last_insert_id,
            "version": msgspec.Raw(version),
            "stats": {
                "strategies": self.strategies,
                "bytes_moved": work.bytes_moved,
                "statistics_bytes": self.statistics_bytes,
                "rows_read": work.rows_read,
                "rounds": work.rounds,
                "locks": work.locks,
            },
        }
        if self.plan:
            answer["plan"] = msgspec.Raw(self.plan)
        if self.pages:
            answer["streamed"] = StreamedRows(self.count, len(self.pages))
        if self.shown:
            answer["shown"] = self.shown
        if self.overwritten:
            answer["overwritten"] = self.overwritten
        if self.total_changes is not None:
            answer["total_changes"] = self.total_changes
        if self.settings:
            answer["settings"] = self.settings
        return _encoder.encode(answer)


def result_of(
    columns: Sequence[str], rows: Iterable[Values], room: int, stream: ResultStream | None = None
) -> Result:
    """Encode rows as they come, and raise `TooLarge` as soon as they pass `room` bytes.

    With a stream, rows that fill more than a page go to that instead.
    """
    # Half of the room is left for the rest of the answer.
    page_bytes = min(limits.CHUNK_BYTES, room // 2) if stream else room
    encoded, pages = bytearray(b"["), None
    count, encode_into, infinity = 0, _encoder.encode_into, math.inf
    for row in rows:
        if bytes in map(type, row) or infinity in row or -infinity in row:
            row = tuple(map(to_json, row))
        start = len(encoded)
        encode_into(row, encoded, -1)
        encoded += b","
        count += 1
        if len(encoded) > page_bytes:
            if stream is None:
                raise _too_large(room)
            if len(encoded) - start > (most := max(room, stream.allowed.result_bytes)):
                raise TooLarge(
                    f"One row of a result may have {most:,} bytes (result_bytes).", "result_bytes"
                )
            pages, page_bytes = pages or stream.new_pages(), limits.CHUNK_BYTES
            stream.add(pages, _closed(encoded))
            encoded = bytearray(b"[")
    if not (stream and pages):
        return Result(columns, _closed(encoded) if count else b"[]", count)
    if len(encoded) > 1:
        stream.add(pages, _closed(encoded))
    return Result(columns, count=count, pages=pages)


def _closed(rows: bytearray) -> bytes:
    """End a JSON list in the place of its last comma."""
    rows[-1:] = b"]"
    return bytes(rows)


def _too_large(room: int) -> TooLarge:
    return TooLarge(
        f"The result passes the {room:,} bytes that a request's results may have (result_bytes). "
        "Give it a LIMIT, or have it streamed, as a query can be in a request that does not write.",
        "result_bytes",
    )
