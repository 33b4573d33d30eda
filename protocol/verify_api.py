"""Defines the requests that `quorlite verify` makes. Each does a moment's work."""

from typing import Annotated

from pydantic import Field

from quorlite.protocol.operations import Model

Start = Annotated[int, Field(ge=0, lt=2**40)]
Cursor = Annotated[str, Field(pattern="^([0-9a-f]{2})*$", max_length=300_000)]


class PagesToCheck(Model):
    """Asks a node to check its pages against their checksums, from `start` on."""

    node: Annotated[str, Field(max_length=255)]
    start: Start = 0


class RowsToCompare(Model):
    """Asks for the next rows to be compared between their replicas."""

    cursor: Cursor = ""
