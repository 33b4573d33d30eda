"""Defines the requests that `quorlite backup` and `quorlite restore` make."""

from typing import Annotated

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


class ClockFloor(Model):
    version: Annotated[int, Field(ge=0, le=HIGHEST_RAISED_VERSION)]


class IdFloor(Model):
    table: str
    highest_id: Annotated[int, Field(ge=0, lt=2**63)]
