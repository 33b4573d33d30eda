"""The shapes of the routes that `quorlite verify` uses. Each request does a moment's work."""

from typing import Annotated

from pydantic import Field

from quorlite.protocol.monitoring_api import Unreachable
from quorlite.protocol.operations import Model

Start = Annotated[int, Field(ge=0, lt=2**40)]
Cursor = Annotated[str, Field(pattern="^([0-9a-f]{2})*$", max_length=300_000)]


class PagesToCheck(Model):
    node: Annotated[str, Field(max_length=255)]
    start: Start = 0


class PagesChecked(Model):
    next: Annotated[int | None, Field(description="Where to go on, or null at the end")]


class RowsToCompare(Model):
    cursor: Cursor = ""


class RowsCompared(Model):
    rows: int
    outvoted: Annotated[dict[str, int], Field(description="The rows that each node is mending")]
    unreachable: Unreachable
    cursor: Annotated[str | None, Field(description="Where to go on, or null at the end")]


class Damage(Model):
    problems: Annotated[list[str], Field(description="What is damaged or lost, by name")]
    unreachable: Unreachable
