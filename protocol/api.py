"""Defines the requests of the HTTP API. They validate what arrives, and describe it in OpenAPI."""

from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from quorlite.protocol.operations import (
    AsOf,
    Key,
    Model,
    Operation,
    Range,
    SqlStatement,
    TtlOptions,
    Version,
)

DEFAULT_PAGE_ITEMS = 1000


class Query(Model):
    """Is the base of every query string, in which numbers and booleans arrive as text."""

    model_config = ConfigDict(strict=False)


class GetQuery(Query):
    """Holds the options for reading a key."""

    consistency: Literal["strict", "stale"] = "strict"
    as_of: AsOf | None = None


class DeleteQuery(Query):
    """Holds the options for deleting a key."""

    if_version: Version | None = None


class PutQuery(TtlOptions, DeleteQuery):
    """Holds the options for writing a key."""

    model_config = ConfigDict(strict=False)


class KeyQuery(Query):
    """Names a key in the query string, where no proxy rewrites it."""

    key: Key

    @model_validator(mode="before")
    @classmethod
    def _with_a_key(cls, options: dict[str, str]) -> dict[str, str]:
        if not options.get("key"):
            raise ValueError("`key` cannot be missing or empty; GET /v1/kv lists the keys")
        return options


class KeyedGetQuery(GetQuery, KeyQuery):
    """Holds a key, and the options for reading it."""


class KeyedDeleteQuery(DeleteQuery, KeyQuery):
    """Holds a key, and the options for deleting it."""


class KeyedPutQuery(PutQuery, KeyQuery):
    """Holds a key, and the options for writing it."""


class ScanQuery(Range, Query):
    """Asks for one page of a range of keys."""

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
    """Asks for the commits to a prefix or a table."""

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
    """Asks for the next few commits to a prefix or a table."""

    wait: Annotated[
        float, Field(ge=0, allow_inf_nan=False, description="The most seconds to wait for a commit")
    ] = 0


class Operations(Model):
    """Lists operations to run in an open transaction."""

    ops: list[Operation] = Field(default_factory=list)


class Commit(Operations):
    """Lists a transaction's last operations, and commits it."""

    stay_open: Annotated[
        bool, Field(description="Keep the transaction open if a constraint or a lock is in the way")
    ] = False


class Atomic(Model):
    """Lists the operations of a whole transaction."""

    ops: list[Operation]


class AtomicAsOf(Atomic):
    """Lists the operations of a whole transaction, which may read the past."""

    as_of: AsOf | None = None


class SqlAsOf(SqlStatement):
    """Holds one statement as its own transaction, which may read the past."""

    as_of: AsOf | None = None


class Begin(Operations):
    """Begins a transaction, and may run its first operations."""

    read_only: bool = False
    deferred: Annotated[
        bool, Field(description="Read a snapshot, and lock what was read only at the first write")
    ] = False
    as_of: AsOf | None = None
    hold: Annotated[
        bool, Field(description="Keep a read-only transaction's history for as long as it is open")
    ] = False
    retry_of: Annotated[
        str | None, Field(description="An earlier attempt's id, whose age this one keeps")
    ] = None


class Empty(Model):
    """Stands for a body with no members."""


class StatementQuery(Query):
    """Names a running statement by the id that it was sent with."""

    id: str


class StatementToCancel(Model):
    """Names a running statement by the id that it was sent with."""

    id: str


class Removal(Model):
    """Names a node to remove from the cluster."""

    node: str


class Redundancy(Model):
    """Says how many replicas each shard is to have."""

    replicas: Literal[1, 3, 5]


class ForeignKeysSetting(Model):
    """Says whether foreign keys are enforced for connections that do not choose."""

    foreign_keys: bool


class TransactionToCancel(Model):
    """Names an open transaction to roll back."""

    id: Annotated[str, Field(min_length=1, max_length=255, description="As /v1/activity lists it")]
