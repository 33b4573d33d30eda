"""Gives an error the code and the message that libSQL's clients expect.

They show programs only `code`, which on a local file is SQLite's primary result code.
"""

from quorlite.protocol.errors import (
    Conflict,
    Deadlock,
    LockNotAvailable,
    OutcomeUnknown,
    QuorliteError,
    SqlError,
    TransactionExpired,
    UnknownTransaction,
)
from quorlite.protocol.sqlite_codes import sqlite_code_of
from quorlite.server.hrana.messages import Failure

# The API's own message tells of the Idempotency-Key, which these clients do not have.
_UNKNOWN = (
    "The node cannot tell whether the transaction committed. Read the database to find out before "
    "running it again."
)


class StreamExpired(UnknownTransaction):
    """This node has no stream with that baton. Nothing was run."""

    # libSQL's server answers with this status too.
    status = 400


class TransactionClosed(TransactionExpired):
    """An earlier statement's own fault has rolled the transaction back."""


# SQLite has no code for these. The first two are those of libSQL's server and clients.
_OWN_CODES: dict[type[QuorliteError], str] = {
    StreamExpired: "STREAM_EXPIRED",
    TransactionClosed: "TRANSACTION_CLOSED",
    OutcomeUnknown: "OUTCOME_UNKNOWN",
}


def failure_of(error: QuorliteError) -> Failure:
    """Describe an error as Hrana does."""
    if own := _OWN_CODES.get(type(error)):
        return Failure(_message_of(error), own)
    extended = sqlite_code_of(error)
    primary = "_".join(extended.split("_")[:2])
    return Failure(_message_of(error), primary, None if extended == primary else extended)


def _message_of(error: QuorliteError) -> str:
    if isinstance(error, SqlError):
        return error.problem
    if isinstance(error, OutcomeUnknown):
        return _UNKNOWN
    if isinstance(error, Conflict | Deadlock | LockNotAvailable):
        return f"database is locked: {error.message}"
    return error.message
