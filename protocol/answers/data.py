"""Defines the answers about keys, transactions, SQL and changes. Values stay JSON text."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Raw, field

from quorlite.protocol.answers import Answer, Empty
from quorlite.protocol.answers.plan import QueryPlan, Strategy


class Entry(Answer):
    key: str
    value: Raw
    version: Annotated[
        int, Meta(description="0 if absent; 1 if written by a transaction still open")
    ]
    ttl: Annotated[float | None, Meta(description="Seconds left, if the key expires")] = None


class Written(Answer):
    version: int


class Deleted(Written):
    deleted: bool


class ScanPage(Answer):
    items: list[Entry]
    version: int
    cursor: str | None


class Change(Answer):
    key: Annotated[Raw, Meta(description="A key, or an object of the columns that name a row")]
    value: Raw = field(default_factory=Raw)
    deleted: Literal[True] | None = None


class Commit(Answer):
    version: int
    changes: list[Change]


class Changes(Answer):
    commits: list[Commit]
    version: Annotated[int, Meta(description="The `after` of the next request")]


class DeleteResult(Answer):
    deleted: bool | int


class AddResult(Answer):
    value: Annotated[Raw, Meta(extra_json_schema={"type": "number"})]


class ScanResult(Answer):
    items: list[Entry]


class SqlStats(Answer):
    strategies: list[Strategy]
    bytes_moved: Annotated[int, Meta(description="What reading the rows sent between nodes")]
    statistics_bytes: Annotated[int, Meta(description="What measuring the tables sent besides")]


class SqlResult(Answer):
    columns: list[str]
    declared_types: Annotated[
        list[str | None], Meta(description="Each column's type in its table, or null if none")
    ]
    rows: list[list[Any]]
    changes: int
    last_insert_id: int | None
    version: int
    stats: SqlStats
    plan: Annotated[QueryPlan | None, Meta(description="In the answer to an EXPLAIN")] = None


class Cancellation(Answer):
    cancelled: Annotated[bool, Meta(description="Whether such a statement was running")]


# What one operation can give. msgspec cannot tell these apart, so a client says which it expects.
RESULTS = (Entry, DeleteResult, AddResult, ScanResult, SqlResult, Empty)
_ANY_RESULT = {"anyOf": [{"$ref": f"#/components/schemas/{shape.__name__}"} for shape in RESULTS]}


class Results(Answer):
    results: Annotated[Raw, Meta(extra_json_schema={"type": "array", "items": _ANY_RESULT})]


class Committed(Results):
    version: int


class Begun(Results):
    txn: str
