"""Inserts many rows with each statement, since running one costs more than a narrow row does."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain

import apsw

from quorlite.protocol.items import Values

VALUES_AT_ONCE = 500


@contextmanager
def in_one_transaction(connection: apsw.Connection) -> Iterator[None]:
    """Run a block in one SQLite transaction, which is committed even if the block fails."""
    connection.execute("BEGIN")
    try:
        yield
    finally:
        if connection.in_transaction:
            connection.execute("COMMIT")


def insert_rows(
    connection: apsw.Connection, table: str, rows: Sequence[Values], verb: str = "INSERT"
) -> None:
    if not rows:
        return
    row = f"({', '.join('?' * len(rows[0]))})"
    at_once = max(VALUES_AT_ONCE // len(rows[0]), 1)
    whole = len(rows) - len(rows) % at_once
    if whole:
        runs = (rows[start : start + at_once] for start in range(0, whole, at_once))
        connection.executemany(
            f"{verb} INTO {table} VALUES {', '.join([row] * at_once)}",
            (tuple(chain.from_iterable(run)) for run in runs),
        )
    connection.executemany(f"{verb} INTO {table} VALUES {row}", rows[whole:])
