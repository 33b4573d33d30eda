"""Defines the shape of every answer of the HTTP API, once.

The OpenAPI document is made from these, and the client decodes into them. So they use msgspec, and
import nothing that is slow to load. Requests, which need validation, are in `protocol/api.py`.
"""

from typing import Any

from msgspec import Struct


class Answer(Struct):
    """A JSON object that a node sends. A client ignores any member that it does not know."""


class Empty(Answer):
    """The answer of a request that has nothing to tell."""


class ErrorDetail(Answer, omit_defaults=True):
    """An error, with the facts that a program might otherwise have to find in its message."""

    code: str
    message: str
    retryable: bool
    limit: str | None = None
    line: int | None = None
    column: int | None = None
    # This is SQLite's extended result code, such as SQLITE_CONSTRAINT_UNIQUE.
    sqlite_code: str | None = None
    # A statement that kept some of its writes has the members of its result that count them.
    kept: dict[str, Any] | None = None
    # The statement asked for its whole transaction to be rolled back, and it has been.
    rolled_back: bool = False


class Error(Answer):
    """The body of any answer whose status is an error's."""

    error: ErrorDetail
