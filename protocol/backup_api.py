"""The shapes of the routes that `quorlite backup` and `quorlite restore` use."""

from typing import Annotated, Any, Literal

from pydantic import Field

from quorlite.protocol.api import Query
from quorlite.protocol.operations import Model, Version

# The year 2223. It leaves 10**15 commits before a version outgrows a JavaScript number.
HIGHEST_RAISED_VERSION = 8 * 10**15
# A cluster has this table from the first write of a restore until the last.
UNFINISHED_TABLE = "quorlite_unfinished_restore"


class ManifestQuery(Query):
    version: Annotated[Version, Field(description="A snapshot's")]


class RowsQuery(ManifestQuery):
    table: str
    cursor: Annotated[str, Field(pattern="^([0-9a-f]{2})*$")] = ""


class TableFacts(Model):
    """What a table's SQL does not say of it."""

    name: str
    columns: Annotated[list[str], Field(description="Those that are stored, the rowid included")]
    rowid: str | None
    autoincrement: bool
    highest_id: Annotated[int, Field(description="No automatic id above it has been handed out")]
    shard_key: list[str]
    replicas: Annotated[int | Literal["all"] | None, Field(description="Null if the cluster's")]
    nodes: Annotated[list[str], Field(description="Empty if any")]
    disabled: Annotated[
        str | None, Field(description="Why a materialized view cannot be worked out, if it cannot")
    ] = None


class Manifest(Model):
    cluster: str
    version: int
    definitions: Annotated[list[str], Field(description="The SQL of the tables, indexes and views")]
    tables: list[TableFacts]


class RowsPage(Model):
    rows: list[list[Any]]
    cursor: str | None


class ClockFloor(Model):
    version: Annotated[int, Field(ge=0, le=HIGHEST_RAISED_VERSION)]


class IdFloor(Model):
    table: str
    highest_id: Annotated[int, Field(ge=0, lt=2**63)]
