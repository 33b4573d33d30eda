"""Defines the requests that read a table in parallel, some of its shards at a time."""

from typing import Annotated

from pydantic import Field

from quorlite.protocol.api import Query
from quorlite.protocol.operations import Model, Parameters, Version

# The statement is taken apart on the event loop, again for each page.
SELECT_CHARACTERS = 50_000


class Select(Model):
    """Says which columns and rows of a table to read."""

    sql: Annotated[
        str,
        Field(max_length=SELECT_CHARACTERS, description="SELECT columns FROM table [WHERE ...]"),
    ]
    params: Parameters | None = None


class SelectQuery(Query):
    """Names the snapshot to read, and for `kv` a prefix."""

    version: Annotated[Version, Field(description="A snapshot's")]
    prefix: Annotated[str, Field(description="Only the keys of `kv` that begin with it")] = ""


class PartitionsQuery(SelectQuery):
    """Asks for a table to be divided into partitions."""

    count: Annotated[int | None, Field(gt=0, description="How many partitions are wanted")] = None


class PartitionRowsQuery(SelectQuery):
    """Asks for one page of a partition."""

    shards: Annotated[str, Field(pattern="^[0-9]{1,19}(,[0-9]{1,19})*$")]
    cursor: Annotated[str, Field(pattern="^([0-9a-f]{2})*$")] = ""
