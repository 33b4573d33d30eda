"""Keeps a client's batch of statements from passing a foreign key that they would fail one by one.

SQLite checks a foreign key at the end of a statement or a transaction, and a batch joins both.
"""

from quorlite.protocol.catalog import SCHEMA
from quorlite.protocol.errors import Unsupported
from quorlite.protocol.operations import SqlStatement
from quorlite.query.execute.session import StatementSession
from quorlite.query.parse.statement import Statement
from quorlite.query.parse.table_names import name_at
from quorlite.query.parse.tokens import find, folded
from quorlite.query.schema.foreign_keys import foreign_keys_in


async def check_batched(
    session: StatementSession, request: SqlStatement, statement: Statement
) -> None:
    """Make the checks that a write has asked for, once it has run."""
    if request.separate_rows and session.enforces_foreign_keys:
        named = name_at(statement.tokens, find(statement.tokens, "INTO") + 1)
        table = session.schema.relations.get(named[0].token.name) if named else None
        keys = foreign_keys_in(session.schema).of(table) if table else ()
        if any(folded(key.parent) == folded(key.child) for key in keys):
            raise Unsupported("The table refers to itself, so each row needs its own statement.")
    if request.separate_commit:
        await session.transaction.write_deferred_to(SCHEMA.id)
