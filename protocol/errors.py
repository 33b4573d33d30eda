"""The errors of the public API. The server raises them and the client raises them again."""

from collections.abc import Sequence
from typing import Any, ClassVar

from msgspec.structs import replace

from quorlite.protocol.answers import ErrorDetail

# A message ends with this where a user might otherwise wonder.
NOTHING_WRITTEN = "Nothing was written."
# This is the `sqlite_code` of each statement of a connection whose temporary objects are lost.
LOST_CONNECTION = "SQLITE_IOERR"


class QuorliteError(Exception):
    """Base of every error. `retryable` says whether sending the same work again can succeed."""

    code: ClassVar[str] = "internal"
    status: ClassVar[int] = 500
    retryable: ClassVar[bool] = False
    # This is SQLite's extended result code, where it says more than the class does.
    sqlite_code: str | None = None

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.message = message

    @property
    def detail(self) -> ErrorDetail:
        """The error as an answer gives it."""
        return ErrorDetail(self.code, self.message, self.retryable, sqlite_code=self.sqlite_code)


class BadRequest(QuorliteError):
    """Nothing was written. Fix the request."""

    code, status = "bad_request", 400


class MethodNotAllowed(BadRequest):
    """The route takes other methods. Nothing was written."""

    code, status = "method_not_allowed", 405

    def __init__(self, message: str, allowed: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.allowed = allowed


class SqlError(QuorliteError):
    """SQLite refused the statement, or it failed or was cancelled. Nothing was written."""

    code, status = "sql_error", 400

    def __init__(self, problem: str, place: tuple[int, int] | None = None) -> None:
        """`place` is a line and a column of the statement, with which the message then ends."""
        super().__init__(problem + _in_words(place))
        self.problem, self.place = problem, place

    @property
    def detail(self) -> ErrorDetail:
        line, column = self.place or (None, None)
        return replace(super().detail, line=line, column=column)


class Unsupported(QuorliteError):
    """Nothing was written. This version lacks the feature."""

    code, status = "unsupported", 400


class Cancelled(QuorliteError):
    """The statement was cancelled by request. Its transaction wrote nothing."""

    code, status = "cancelled", 400


class Unauthorized(QuorliteError):
    """The token is missing or wrong. Nothing was read or written."""

    code, status = "unauthorized", 401


class Forbidden(QuorliteError):
    """The caller may not do this."""

    code, status = "forbidden", 403


class NotFound(QuorliteError):
    """No such key or route."""

    code, status = "not_found", 404


class UnknownTransaction(QuorliteError):
    """This node has no open transaction of that id."""

    code, status = "unknown_txn", 404


class CheckFailed(QuorliteError):
    """A version check or a bound did not hold. Nothing was written."""

    code, status = "check_failed", 409


class PreconditionFailed(CheckFailed):
    """The header `If-Match` or `If-None-Match` did not hold. Nothing was written."""

    code, status = "precondition_failed", 412


class ConstraintViolation(QuorliteError):
    """The statement broke the constraint that the message names.

    Nothing was written, unless `kept` counts what it wrote before an OR FAIL or a RAISE(FAIL).
    """

    code, status = "constraint", 409
    kept: dict[str, Any] | None = None
    # This is true if the statement has ended its transaction, as OR ROLLBACK does.
    rolled_back = False

    def __init__(self, message: str, sqlite_code: str | None = None) -> None:
        super().__init__(message)
        self.sqlite_code = sqlite_code

    @property
    def detail(self) -> ErrorDetail:
        return replace(super().detail, kept=self.kept, rolled_back=self.rolled_back)


class LockNotAvailable(QuorliteError):
    """A statement met a lock, under NOWAIT or for all of `busy_timeout`. Only it is undone."""

    code, status = "lock_not_available", 409


class RolledBack(QuorliteError):
    """The transaction is rolled back. Run all of it again."""

    status, retryable = 409, True


class Deadlock(RolledBack):
    """The transaction was the youngest in a cycle of lock waits."""

    code = "deadlock"


class Conflict(RolledBack):
    """The transaction lost a lock, or waited too long for one."""

    code = "conflict"


class TransactionExpired(RolledBack):
    """The transaction sat idle for too long, or its coordinator is gone."""

    code = "txn_expired"


class SnapshotTooOld(QuorliteError):
    """The history that this read needs has been collected. Start afresh."""

    code, status = "snapshot_too_old", 410


class TooLarge(QuorliteError):
    """The request is past a limit, which the message names."""

    code, status = "too_large", 413

    def __init__(self, message: str, limit: str | None = None) -> None:
        """`limit` is its name in the config file, if it can be set there."""
        super().__init__(message)
        self.limit = limit

    @property
    def detail(self) -> ErrorDetail:
        return replace(super().detail, limit=self.limit)


class Overloaded(QuorliteError):
    """Nothing was written. Wait, then try again."""

    code, status, retryable = "overloaded", 429, True


class Unavailable(QuorliteError):
    """No majority could be reached. Nothing was written."""

    code, status, retryable = "unavailable", 503, True


class DataLost(Unavailable):
    """Damage has taken a row that the request needs from its replicas. Nothing was written."""

    code, status, retryable = "data_lost", 500, False


class DiskFull(QuorliteError):
    """Too many replicas have no room for the write. Its transaction wrote nothing."""

    code, status = "disk_full", 507


class OutcomeUnknown(QuorliteError):
    """The write may have committed. Repeat it with the same idempotency key to find out."""

    code, status, retryable = "outcome_unknown", 504, True


class StartupError(Exception):
    """A node or a local cluster cannot start. The message is one sentence for the operator."""


class NotAMember(StartupError):
    """The cluster does not list the node, which has been removed or has never joined."""

    # The exit status by which a node tells the process that started it.
    EXIT_STATUS = 3


class PeerRefused(OSError):
    """A peer's address cannot be used, for a reason that the message gives and the log has had."""


ERRORS_BY_CODE: dict[str, type[QuorliteError]] = {
    error.code: error
    for error in (
        BadRequest,
        MethodNotAllowed,
        SqlError,
        Unsupported,
        Cancelled,
        Unauthorized,
        Forbidden,
        NotFound,
        UnknownTransaction,
        CheckFailed,
        PreconditionFailed,
        ConstraintViolation,
        LockNotAvailable,
        Deadlock,
        Conflict,
        TransactionExpired,
        SnapshotTooOld,
        TooLarge,
        Overloaded,
        Unavailable,
        DataLost,
        DiskFull,
        OutcomeUnknown,
    )
}


def error_in(detail: ErrorDetail) -> QuorliteError:
    """Give the error that an answer reports."""
    kind = ERRORS_BY_CODE.get(detail.code, QuorliteError)
    if kind is TooLarge:
        return TooLarge(detail.message, detail.limit)
    if kind is SqlError and detail.line and detail.column:
        place = detail.line, detail.column
        return SqlError(detail.message.removesuffix(_in_words(place)), place)
    error = kind(detail.message)
    error.sqlite_code = detail.sqlite_code
    if isinstance(error, ConstraintViolation):
        error.kept, error.rolled_back = detail.kept, detail.rolled_back
    return error


def own_definition_failure(kind: str, name: str) -> Unsupported:
    """Return the error for a statement that needs a client's own function or collation."""
    return Unsupported(
        f"The statement needs the {kind} {name}, which this program has defined on its connection. "
        "SQL runs on the nodes, which cannot call it. Do that work in the program, or remove the "
        f"definition if the nodes have such a {kind} and it will do."
    )


def query_only_failure() -> SqlError:
    """Return SQLite's error for a write on a connection that has set `PRAGMA query_only`."""
    failure = SqlError("attempt to write a readonly database")
    failure.sqlite_code = "SQLITE_READONLY"
    return failure


def _in_words(place: tuple[int, int] | None) -> str:
    return " (line {}, column {})".format(*place) if place else ""
