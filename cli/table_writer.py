"""Batches of rows as INSERT statements."""

from collections.abc import Callable, Sequence
from itertools import groupby
from operator import itemgetter

import quorlite
from quorlite._statements import sql_op
from quorlite.cli.batch_writer import BatchWriter, Outgoing
from quorlite.cli.tables import insert_statement
from quorlite.protocol.items import size_of
from quorlite.protocol.sql_values import SqlValue

# Larger batches are no faster, and hold their locks for longer.
BATCH_ROWS = 2000
STATEMENT_PARAMETERS = 32_766

Record = tuple[Sequence[str], Sequence[SqlValue]]
"""The columns that a row sets, and their values."""


def table_writer(
    db: quorlite.Database, table: str, width: int, on_interrupt: Callable[[], None] | None
) -> BatchWriter[Record]:
    def commit(batch: list[Record]) -> None:
        statements = []
        for columns, records in groupby(batch, itemgetter(0)):
            values = [value for _, row in records for value in row]
            text = insert_statement(table, columns, len(values) // len(columns))
            statements.append(sql_op(text, values))
        db.atomic(statements)

    return BatchWriter(commit, min(BATCH_ROWS, STATEMENT_PARAMETERS // width), on_interrupt)


def outgoing(line: int, columns: Sequence[str], values: Sequence[SqlValue]) -> Outgoing[Record]:
    return Outgoing(line, size_of(tuple(values)), (columns, values))
