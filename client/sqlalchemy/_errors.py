"""Says what a DB-API error means for the connection that raised it, and for its transaction."""

from sqlalchemy import exc
from sqlalchemy.engine import ExceptionContext

from quorlite.protocol import errors


class OutcomeUnknown(exc.OperationalError):
    """A commit went unanswered, and may have succeeded. Read what it wrote to find out."""


def is_lost_connection(error: BaseException) -> bool:
    """Say whether the error is the loss of a transaction's node, the cluster, or `temp`."""
    cause = error.__cause__
    lost = errors.TransactionExpired | errors.UnknownTransaction | errors.OutcomeUnknown
    if getattr(cause, "sqlite_code", None) == errors.LOST_CONNECTION:
        return True
    return isinstance(cause, lost | errors.Unavailable) and not isinstance(cause, errors.DataLost)


def set_apart_unknown_outcome(context: ExceptionContext) -> OutcomeUnknown | None:
    """Give an unknown outcome a class of its own, so that nobody takes it for a rollback."""
    error, wrapped = context.original_exception, context.sqlalchemy_exception
    if not (wrapped and isinstance(error.__cause__, errors.OutcomeUnknown)):
        return None
    # The client's advice is to repeat the commit, and SQLAlchemy has no way to.
    error.args = ("The write may or may not have committed. Read what it wrote to find out.",)
    return OutcomeUnknown(
        wrapped.statement,
        wrapped.params,
        error,
        hide_parameters=wrapped.hide_parameters,
        connection_invalidated=context.is_disconnect,
        ismulti=wrapped.ismulti,
    )
