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
    """A body with no members."""


class StatementToCancel(Model):
    id: str


class Removal(Model):
    node: str


class Redundancy(Model):
    replicas: Literal[1, 3, 5]


class TransactionToCancel(Model):
    id: Annotated[str, Field(min_length=1, max_length=255, description="As /v1/activity lists it")]
