"""Defines the operations of a transaction, as users write them."""

from typing import Annotated, Literal, Self

from msgspec import Raw
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    GetPydanticSchema,
    WithJsonSchema,
    model_validator,
)
from pydantic_core import core_schema

from quorlite.protocol.answers.plan import Strategy

# JSON is kept as the text that was sent, since parsing it would round its numbers.
_RAW = GetPydanticSchema(lambda _, __: core_schema.is_instance_schema(Raw))
JsonValue = Annotated[Raw, _RAW, WithJsonSchema({"description": "Any JSON value"})]
JsonNumber = Annotated[Raw, _RAW, WithJsonSchema({"type": "number"})]
RAW_FIELDS = frozenset({"value", "by", "min", "max", "params"})

Key = Annotated[str, Field(min_length=1)]
LeaseName = Annotated[str, Field(min_length=1, max_length=255)]
Version = Annotated[int, Field(ge=0, lt=2**63)]
AsOf = Annotated[Version, Field(description="Read the database as it was at this version")]
Ttl = Annotated[
    float,
    Field(gt=0, le=1e10, allow_inf_nan=False, description="Seconds until the key is deleted"),
]


class Model(BaseModel):
    """Is the base of everything that is validated. It refuses unknown fields and wrong types."""

    model_config = ConfigDict(extra="forbid", strict=True)


class Get(Model):
    """Read a key. With `for_update`, take the lock that a write will need."""

    op: Literal["get"]
    key: Key
    for_update: bool = False


class TtlOptions(Model):
    """Says what a put does to its key's deadline. With none of these, the put clears it."""

    ttl: Ttl | None = None
    keep_ttl: Annotated[bool, Field(description="Keep the key's deadline, if it has one")] = False
    lease: Annotated[LeaseName | None, Field(description="Delete the key when this ends")] = None

    @model_validator(mode="after")
    def _at_most_one(self) -> Self:
        if self.keep_ttl + (self.ttl is not None) + (self.lease is not None) > 1:
            raise ValueError("give only one of `ttl`, `keep_ttl` and `lease`")
        return self


class Put(TtlOptions):
    """Write a key."""

    op: Literal["put"]
    key: Key
    value: JsonValue


class Delete(Model):
    """Delete a key, and say whether it was there."""

    op: Literal["delete"]
    key: Key


class Check(Model):
    """Fail the transaction unless the key has this version. Version 0 means absent."""

    op: Literal["check"]
    key: Key
    version: Version


class Add(Model):
    """Add to a number. An absent key counts as 0. Crossing a bound fails the transaction.

    The key keeps its deadline. `ttl` applies only if the key was absent.
    """

    op: Literal["add"]
    key: Key
    by: JsonNumber
    min: JsonNumber | None = None
    max: JsonNumber | None = None
    ttl: Ttl | None = None


class LeaseOperation(Model):
    """Names a lease, which gives many keys one deadline."""

    lease: LeaseName


class Grant(LeaseOperation):
    """Start a lease. It ends `ttl` seconds after its last renewal, and its keys are deleted."""

    op: Literal["grant"]
    ttl: Ttl


class Renew(LeaseOperation):
    """Start a lease's ttl again."""

    op: Literal["renew"]


class Revoke(LeaseOperation):
    """End a lease now, and count the keys that go with it."""

    op: Literal["revoke"]


class Range(Model):
    """Selects the keys that have the prefix, from `start` up to but not including `end`."""

    prefix: str | None = None
    start: str | None = None
    end: str | None = None
    limit: Annotated[int, Field(gt=0)] | None = None
    reverse: bool = False


class Scan(Range):
    """Read a range of keys."""

    op: Literal["scan"]


class DeleteRange(Range):
    """Delete a range of keys, and count them."""

    op: Literal["delete_range"]


Parameters = Annotated[
    Raw, _RAW, WithJsonSchema({"anyOf": [{"type": "array"}, {"type": "object"}]})
]


MOST_ATTACHED = 10


class Settings(Model):
    """Holds what SQLite would keep for the connection that runs a statement."""

    foreign_keys: Annotated[
        bool | None, Field(description="Enforce foreign keys. Null leaves that to the cluster.")
    ] = None
    defer_foreign_keys: bool = False
    recursive_triggers: bool = False
    legacy_alter_table: bool = False
    query_only: bool = False
    for_update: Annotated[
        bool, Field(description="A query with no FOR UPDATE locks as if it ended in one")
    ] = False
    busy_timeout: Annotated[
        int | None, Field(ge=0, lt=2**31, description="The most milliseconds to wait for a lock")
    ] = None
    statement_timeout: Annotated[
        int, Field(ge=0, lt=2**31, description="The most milliseconds to run for. 0 sets no limit.")
    ] = 0
    own_functions: Annotated[
        list[str],
        Field(max_length=1000, description="Refuse a statement that needs one of these functions"),
    ] = []
    own_collations: Annotated[
        list[str],
        Field(max_length=1000, description="Refuse a statement that needs one of these collations"),
    ] = []
    attached: Annotated[
        dict[str, str],
        Field(max_length=MOST_ATTACHED, description="What ATTACH has made each alias stand for"),
    ] = {}
    database: Annotated[
        str | None, Field(description="Use this database as `main`, and not the cluster's own")
    ] = None
    lease: Annotated[
        LeaseName | None, Field(description="Temporary objects last for as long as this lease")
    ] = None


class Counters(Model):
    """Holds the values of a connection's last_insert_rowid(), changes() and total_changes()."""

    last_insert_rowid: Annotated[int, Field(ge=-(2**63), lt=2**63)] = 0
    changes: Annotated[int, Field(ge=0, lt=2**62)] = 0
    total_changes: Annotated[int, Field(ge=0, lt=2**62)] = 0


class SqlStatement(Model):
    """Holds one SQL statement and its parameters."""

    sql: str
    params: Parameters | None = None
    settings: Settings | None = None
    counters: Annotated[
        Counters | None, Field(description="The transaction's later statements go on from these")
    ] = None
    strategy: Annotated[
        Strategy | None, Field(description="Join this way wherever that keeps the meaning")
    ] = None
    id: Annotated[
        str | None, Field(min_length=1, max_length=255, description="A name to cancel it by")
    ] = None
    stream: Annotated[
        bool,
        Field(
            description="Let a large result's rows follow the answer as lines. This has no effect "
            "in a request that writes, or that has an Idempotency-Key."
        ),
    ] = False
    separate_rows: Annotated[
        bool, Field(description="Refuse an INSERT whose rows could be each other's parents")
    ] = False
    separate_commit: Annotated[
        bool, Field(description="Check deferred foreign keys as this statement ends")
    ] = False
    report_shown: Annotated[
        bool, Field(description="Name the stored rows that a query's result shows")
    ] = False
    report_overwritten_after: Annotated[
        Version | None, Field(description="Name the rows above this version that a write replaces")
    ] = None


class Sql(SqlStatement):
    """Run a SQL statement."""

    op: Literal["sql"]


KeyOperation = Get | Put | Delete | Check | Add | Scan | DeleteRange | Grant | Renew | Revoke
Operation = Annotated[KeyOperation | Sql, Field(discriminator="op")]
