"""Defines the requests that `quorlite verify` makes. Each does a moment's work."""

from typing import Annotated

from pydantic import Field

from quorlite.protocol.operations import Model

Start = Annotated[int, Field(ge=0, lt=2**40)]
Cursor = Annotated[str, Field(pattern="^([0-9a-f]{2})*$", max_length=300_000)]


class PagesToCheck(Model):
    node: Annotated[str, Field(max_length=255)]
    start: Start = 0


class RowsToCompare(Model):
    cursor: Cursor = ""
