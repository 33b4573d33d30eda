"""Inserts many rows with each statement, since running one costs more than a narrow row does."""

from collections.abc import Iterator
from contextlib import contextmanager

import apsw

from quorlite.nodes.bulk_insert import insert_rows as insert_rows


@contextmanager
def in_one_transaction(connection: apsw.Connection) -> Iterator[None]:
    """Run a block in one SQLite transaction, which is committed even if the block fails."""
    connection.execute("BEGIN")
    try:
        yield
    finally:
        if connection.in_transaction:
            connection.execute("COMMIT")
