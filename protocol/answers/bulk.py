"""Defines the answers with which backups and Dask read whole tables."""

from typing import Annotated, Any, Literal

from msgspec import Meta, field

from quorlite.protocol.answers import Answer


class SelectedColumn(Answer):
    """Describes a column that is read."""

    name: str
    affinity: Annotated[str, Meta(description="INTEGER, REAL, NUMERIC, TEXT or BLOB")]


class Partition(Answer):
    """Lists some shards that one node can read from its own replicas."""

    shards: list[int]
    nodes: Annotated[list[str], Meta(description="Those that store it, the one to ask first")]


class Partitions(Answer):
    """Describes how a table is divided for reading in parallel."""

    columns: list[SelectedColumn]
    partitions: list[Partition]


class PartitionPage(Answer):
    """Holds one page of a partition's rows."""

    rows: list[list[Any]]
    cursor: str | None
    read_from: Annotated[list[str], Meta(description="The nodes whose replicas were read")]


class RowsPage(Answer):
    """Holds one page of a table's stored rows."""

    rows: list[list[Any]]
    cursor: str | None


# What a backup does not know of, it would leave out. So these two ignore nothing.
class TableFacts(Answer, forbid_unknown_fields=True):
    """Holds what a backup must know of a table beyond its SQL."""

    name: str
    columns: Annotated[list[str], Meta(description="Those that are stored, the rowid included")]
    rowid: str | None
    autoincrement: bool
    highest_id: Annotated[int, Meta(description="No row has had an id above it")]
    shard_key: list[str]
    replicas: Annotated[int | Literal["all"] | None, Meta(description="Null if the cluster's")]
    nodes: Annotated[list[str], Meta(description="Empty if any")]
    disabled: Annotated[
        str | None, Meta(description="Why a materialized view cannot be worked out, if it cannot")
    ] = None


class Manifest(Answer, forbid_unknown_fields=True):
    """Holds the schema of a snapshot."""

    cluster: str
    version: int
    definitions: Annotated[list[str], Meta(description="The SQL of each object, oldest first")]
    tables: list[TableFacts]
    foreign_keys: Annotated[bool, Meta(description="Whether they are enforced by default")] = False
    user_version: int = 0
    application_id: int = 0
    databases: Annotated[
        dict[str, "Manifest"], Meta(description="The cluster's other databases, by name")
    ] = field(default_factory=dict)
