"""Defines the shape of every answer of the HTTP API, once.

The OpenAPI document is made from these, and the client decodes into them. So they use msgspec, and
import nothing that is slow to load. Requests, which need validation, are in `protocol/api.py`.
"""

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


class Error(Answer):
    """The body of any answer whose status is an error's."""

    error: ErrorDetail
