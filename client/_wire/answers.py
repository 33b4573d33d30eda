"""Turns the HTTP API's answers into what the client gives its callers, or into errors."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Raw, Struct

from quorlite._wire.exchange import Answer, NoAnswer, Rejected
from quorlite._wire.values import decode
from quorlite.protocol.answers import Error
from quorlite.protocol.answers.data import Entry, OverwrittenRows, ShownRows, StreamedRows
from quorlite.protocol.errors import BadRequest, TooLarge, error_in
from quorlite.protocol.spool import Spool
from quorlite.protocol.sql_values import from_json

Shape = TypeVar("Shape")

MALFORMED_STATUSES = (400, 413, 414, 431)


@dataclass(frozen=True)
class Item:
    """A key as it was read. `json` is the value's exact text, and `ttl` its seconds left."""

    key: str
    json: str
    version: int
    ttl: float | None = field(default=None, compare=False)
    lease: str | None = field(default=None, compare=False)

    @cached_property
    def value(self) -> Any:
        return decode(self.json)


@dataclass(frozen=True)
class AtomicResult:
    """The version of a one-request transaction, and one dict for each of its ops."""

    version: int
    results: list[dict[str, Any]]


@dataclass(frozen=True)
class SqlResult:
    """What one statement gave. Each row is a list, in the order of `columns`."""

    columns: list[str]
    rows: list[list[Any]]
    changes: int
    last_insert_id: int | None
    version: int
    stats: dict[str, Any]
    declared_types: list[str | None] = field(default_factory=list)
    # The connection takes these in.
    total_changes: int | None = field(default=None, repr=False)
    settings: dict[str, Any] | None = field(default=None, repr=False)
    # Only the DB-API asks for these.
    shown: ShownRows | None = field(default=None, repr=False)
    overwritten: OverwrittenRows | None = field(default=None, repr=False)
    # Only a statement that may be streamed has these, and then has its rows in the second.
    streamed: StreamedRows | None = field(default=None, repr=False)
    pages: Spool | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        decode_values(self.rows)


def decode_values(rows: list[list[Any]]) -> list[list[Any]]:
    """Put blobs and infinities in the place of the JSON objects that they arrive as."""
    for row in rows:
        if dict in map(type, row):
            row[:] = map(from_json, row)
    return rows


def decode_raw(raw: Raw) -> Any:
    return decode(str(raw, "utf-8"))


def item_in(entry: Entry) -> Item:
    return Item(entry.key, str(entry.value, "utf-8"), entry.version, entry.ttl, entry.lease)


def values_in(entries: list[Entry]) -> dict[str, Any]:
    """Map the keys that exist to their values."""
    return {entry.key: decode_raw(entry.value) for entry in entries if entry.version}


class Results(Struct, Generic[Shape]):
    """The results of operations that all give one shape."""

    results: list[Shape]


class Member(Struct):
    http: str
    up: bool


class Membership(Struct):
    """What routing needs of a status. The rest may differ in a node of another version."""

    cluster: str | None
    nodes: list[Member]
    idempotency_seconds: float | None = None


def parse(answer: Answer, shape: type[Shape]) -> Shape:
    """Give the answer's content, or raise the error that it reports."""
    try:
        if answer.status == 200:
            content = msgspec.json.decode(answer.body, type=shape)
            if answer.lines is not None:
                _give_lines(content, answer.lines)
            return content
        detail = msgspec.json.decode(answer.body, type=Error).error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        # A gateway's error page, for one, does not say whether the node behind it acted.
        error_type = Rejected if answer.status in MALFORMED_STATUSES else NoAnswer
        raise error_type(
            f"sent something that is not a Quorlite answer (HTTP {answer.status})"
        ) from error
    raise error_in(detail)


def _give_lines(content: object, lines: Spool | OSError) -> None:
    """Give a streamed result the lines that followed it, unless any is missing."""
    if isinstance(lines, OSError):
        raise TooLarge(f"This program has no room for the result: {lines.strerror}.") from lines
    match content:
        case Results([SqlResult(streamed=StreamedRows() as streamed) as result]):
            # A proxy may end a body early in a way that looks like its proper end.
            if len(lines) != streamed.lines:
                raise NoAnswer("sent only a part of the result")
            content.results[0] = replace(result, pages=lines)
        case _:
            raise BadRequest("An op cannot ask for `stream`; call stream() or sql() instead.")
