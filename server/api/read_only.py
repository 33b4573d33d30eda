"""Limits what the read-only token may do in a route that can both read and write.

All of its work runs on snapshots, so it holds no lock and can make no writer wait.
"""

from collections.abc import Sequence

from quorlite.coordinator.operations import Operation, Program
from quorlite.protocol.errors import Forbidden
from quorlite.protocol.operations import SqlStatement
from quorlite.server.node import Coordinator

# Its statements are named apart, so that it can cancel its own and no writer's.
STATEMENT_PREFIX = "read-only:"


def forbidden(deed: str) -> Forbidden:
    return Forbidden(f"The read-only token may not {deed}. Nothing was written.")


def check_operations(node: Coordinator, ops: Sequence[Operation]) -> None:
    if Program(node.cluster, ops).locks_exclusively:
        raise forbidden("write, change the schema, or lock for an update")


def check_transaction(node: Coordinator, txn: str) -> None:
    opened = node.transactions.by_token.get(txn)
    if opened and not opened.read_only:
        raise forbidden("use or end a transaction that can write")


def named_apart(statement: SqlStatement) -> SqlStatement:
    if statement.id is None:
        return statement
    return statement.model_copy(update={"id": STATEMENT_PREFIX + statement.id})
