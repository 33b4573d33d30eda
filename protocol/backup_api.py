"""Defines the requests that `quorlite backup` and `quorlite restore` make."""

from typing import Annotated

from pydantic import Field

from quorlite.protocol.api import Query
from quorlite.protocol.operations import Model, Version

# The year 2223. It leaves 10**15 commits before a version outgrows a JavaScript number.
HIGHEST_RAISED_VERSION = 8 * 10**15
# A cluster has this table from the first write of a restore until the last.
UNFINISHED_TABLE = "quorlite_unfinished_restore"

DatabaseName = Annotated[str, Field(description="Empty for the cluster's own")]


class ManifestQuery(Query):
    """Asks for the schema of a snapshot."""

    version: Annotated[Version, Field(description="A snapshot's")]


class RowsQuery(ManifestQuery):
    """Asks for one page of a table in a snapshot."""

    table: str
    database: DatabaseName = ""
    cursor: Annotated[str, Field(pattern="^([0-9a-f]{2})*$")] = ""


class ClockFloor(Model):
    """Asks that later commits get versions above this one."""

    version: Annotated[int, Field(ge=0, le=HIGHEST_RAISED_VERSION)]


class IdFloor(Model):
    """Asks that a table's automatic ids start above this one."""

    table: str
    database: DatabaseName = ""
    highest_id: Annotated[int, Field(ge=0, lt=2**63)]
