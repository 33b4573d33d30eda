"""The shapes of the HTTP API. Requests are validated with these, and all of them describe it."""

from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from quorlite.protocol.operations import (
    AsOf,
    Key,
    Model,
    Operation,
    Range,
    SqlStatement,
    Strategy,
    TtlOptions,
    Version,
)
from quorlite.protocol.plan_api import QueryPlan

DEFAULT_PAGE_ITEMS = 1000


class Query(Model):
    """A query string, where numbers and booleans arrive as text."""

    model_config = ConfigDict(strict=False)


class GetQuery(Query):
    consistency: Literal["strict", "stale"] = "strict"
    as_of: AsOf | None = None


class DeleteQuery(Query):
    if_version: Version | None = None


class PutQuery(TtlOptions, DeleteQuery):
    model_config = ConfigDict(strict=False)


class KeyQuery(Query):
    key: Key

    @model_validator(mode="before")
    @classmethod
    def _with_a_key(cls, options: dict[str, str]) -> dict[str, str]:
        if not options.get("key"):
            raise ValueError("`key` cannot be missing or empty; GET /v1/kv lists the keys")
        return options


class KeyedGetQuery(GetQuery, KeyQuery):
    pass


class KeyedDeleteQuery(DeleteQuery, KeyQuery):
    pass


class KeyedPutQuery(PutQuery, KeyQuery):
    pass


class ScanQuery(Range, Query):
    model_config = ConfigDict(strict=False)

    cursor: str | None = None
    as_of: AsOf | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, options: dict[str, str]) -> dict[str, str]:
        # `cursor=` is how a paging loop asks for its first page.
        return {
            name: text for name, text in options.items() if text or name not in cls.model_fields
        }


class WatchQuery(Query):
    prefix: str | None = None
    table: str | None = None
    after: Annotated[
        Version | None, Field(description="Begin with the commit after this version, and not now")
    ] = None

    @model_validator(mode="after")
    def _of_one_thing(self) -> Self:
        if self.prefix and self.table is not None:
            raise ValueError("watch either a prefix or a table")
        return self


class ChangesQuery(WatchQuery):
    wait: Annotated[
        float, Field(ge=0, allow_inf_nan=False, description="The most seconds to wait for a commit")
    ] = 0


class Operations(Model):
    ops: list[Operation] = Field(default_factory=list)


class Atomic(Model):
    ops: list[Operation]


class AtomicAsOf(Atomic):
    as_of: AsOf | None = None


class SqlAsOf(SqlStatement):
    as_of: AsOf | None = None


class Begin(Operations):
    read_only: bool = False
    as_of: AsOf | None = None
    hold: Annotated[
        bool, Field(description="Keep a read-only transaction's history for as long as it is open")
    ] = False
    retry_of: Annotated[
        str | None, Field(description="An earlier attempt's id, whose age this one keeps")
    ] = None


class Empty(Model):
    pass


class Entry(Model):
    key: str
    value: Any
    version: Annotated[
        int, Field(description="0 if absent; 1 if written by a transaction still open")
    ]
    ttl: Annotated[float | None, Field(description="Seconds left, if the key expires")] = None


class Written(Model):
    version: int


class Deleted(Written):
    deleted: bool


class ScanPage(Model):
    items: list[Entry]
    version: int
    cursor: str | None


class Change(Model):
    key: Annotated[Any, Field(description="A key, or an object of the columns that name a row")]
    value: Any = None
    deleted: Literal[True] | None = None


class Commit(Model):
    version: int
    changes: list[Change]


class Changes(Model):
    commits: list[Commit]
    version: Annotated[int, Field(description="The `after` of the next request")]


class DeleteResult(Model):
    deleted: bool | int


class AddResult(Model):
    value: int | float


class ScanResult(Model):
    items: list[Entry]


class SqlStats(Model):
    strategies: list[Strategy]
    bytes_moved: Annotated[int, Field(description="What reading the rows sent between nodes")]
    statistics_bytes: Annotated[int, Field(description="What measuring the tables sent besides")]


class SqlResult(Model):
    columns: list[str]
    declared_types: Annotated[
        list[str | None], Field(description="Each column's type in its table, or null if none")
    ]
    rows: list[list[Any]]
    changes: int
    last_insert_id: int | None
    version: int
    stats: SqlStats
    plan: Annotated[QueryPlan | None, Field(description="In the answer to an EXPLAIN")] = None


class StatementToCancel(Model):
    id: str


class Cancellation(Model):
    cancelled: Annotated[bool, Field(description="Whether such a statement was running")]


class Results(Model):
    results: list[Entry | DeleteResult | AddResult | ScanResult | SqlResult | Empty]


class Committed(Results):
    version: int


class Begun(Results):
    txn: str


class Location(Model):
    shard: int
    replicas: list[str]


class Health(Model):
    status: Literal["ok"] = "ok"
    node: str


class NodeStatus(Model):
    name: str
    up: Annotated[bool, Field(description="Whether the answering node can get its vote")]
    http: str
    shards: Annotated[int, Field(description="How many shards it has a replica of")]
    council: bool
    lag_seconds: Annotated[
        float | None, Field(description="It has every write that is older than this")
    ]
    problem: str | None
    peer: str
    state: Literal["member", "joining", "rebuilding", "leaving"]
    rows_copied: Annotated[int, Field(description="What it has copied in this step of a change")]
    mended: Annotated[
        str | None, Field(description="The latest damage that it has found since it was started")
    ]


class Status(Model):
    node: str
    cluster: str | None
    replicas: int
    shards: int
    can_commit: bool
    problem: str | None
    nodes: list[NodeStatus]
    summary: str
    problems: list[str]
    can_lose: Annotated[
        int, Field(description="How many more nodes may be lost, whichever they are")
    ]
    changing: Annotated[bool, Field(description="Whether a change of members is unfinished")]
    moving: Annotated[int, Field(description="The shards that are still to be copied somewhere")]
    sqlite: Annotated[str, Field(description="The build of SQLite that this node runs")]
    damaged: Annotated[bool, Field(description="Whether `problems` names damage or lost writes")]
    idempotency_seconds: Annotated[
        float, Field(description="How long this node remembers an idempotency key")
    ]
    placement: Annotated[list[list[str]], Field(description="Each shard's replicas")]


class Removal(Model):
    node: str


class Redundancy(Model):
    replicas: Literal[1, 3, 5]


class ErrorDetail(Model):
    code: str
    message: str
    retryable: bool


class Error(Model):
    error: ErrorDetail
