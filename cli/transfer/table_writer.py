"""Writes batches of rows to a table as INSERT statements."""

from collections.abc import Callable, Sequence
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import quorlite
from quorlite._wire.requests import Op
from quorlite._wire.statements import sql_op
from quorlite.cli.transfer.batch_writer import BatchWriter, Outgoing
from quorlite.cli.transfer.lifetimes import Countdown, Lifetime
from quorlite.cli.transfer.tables import insert_statement
from quorlite.protocol.items import size_of
from quorlite.protocol.sql_values import SqlValue

# Larger batches are no faster, and hold their locks for longer.
BATCH_ROWS = 2000
STATEMENT_PARAMETERS = 32_766

Record = tuple[Sequence[str], Sequence[SqlValue]]
"""The columns that a row sets, and their values."""


class Insertion(NamedTuple):
    """Holds one row to insert, with the columns that it sets."""

    columns: Sequence[str]
    values: Sequence[SqlValue]
    # For a row of `kv` that expires.
    lifetime: Lifetime | None


def table_writer(
    db: quorlite.Database,
    table: str,
    width: int,
    countdown: Countdown,
    on_interrupt: Callable[[], None] | None,
) -> BatchWriter[Insertion]:
    def commit(batch: list[Insertion]) -> None:
        inserts, puts, expired = insertion_ops(table, batch, countdown)
        db.atomic([*inserts, *puts])
        countdown.left_out += expired

    return BatchWriter(commit, min(BATCH_ROWS, STATEMENT_PARAMETERS // width), on_interrupt)


def insertion_ops(
    table: str, batch: list[Insertion], countdown: Countdown
) -> tuple[list[Op], list[Op], int]:
    """Give a batch's INSERTs, the puts that must follow them, and how many keys have expired."""
    # A key that expires is inserted as any row is, to find conflicts, and then gets its ttl.
    kept: list[Insertion] = []
    puts: list[Op] = []
    for row in batch:
        if row.lifetime is None:
            kept.append(row)
        elif put := countdown.put(str(row.values[0]), str(row.values[1]), row.lifetime):
            kept.append(row)
            puts.append(put)
    inserts: list[Op] = []
    for columns, rows in groupby(kept, attrgetter("columns")):
        values = [value for row in rows for value in row.values]
        text = insert_statement(table, columns, len(values) // len(columns))
        inserts.append(sql_op(text, values))
    return inserts, puts, len(batch) - len(kept)


def outgoing(
    line: int, columns: Sequence[str], values: Sequence[SqlValue], lifetime: Lifetime | None
) -> Outgoing[Insertion]:
    return Outgoing(line, size_of(tuple(values)), Insertion(columns, values, lifetime))
