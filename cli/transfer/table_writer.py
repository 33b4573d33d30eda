"""Writes batches of rows to a table as INSERT statements."""

from collections.abc import Callable, Sequence
from itertools import chain, groupby
from operator import attrgetter

from msgspec import Struct

from quorlite._wire.requests import Op
from quorlite._wire.statements import sql_op
from quorlite.cli.transfer.batch_writer import BatchWriter, Outgoing
from quorlite.cli.transfer.lifetimes import Countdown, Lifetime
from quorlite.cli.transfer.tables import insert_statement
from quorlite.protocol.items import size_of
from quorlite.protocol.sql_values import SqlValue

# Larger batches are no faster, and hold their locks for longer.
BATCH_ROWS = 4000
# A node keeps a statement compiled only if it is under 16 KiB. A row adds two characters to its
# values' two each.
VALUES_CHARACTERS = 14_000


class Insertion(Struct, frozen=True, gc=False):
    """Holds one row to insert, with the columns that it sets."""

    columns: Sequence[str]
    values: Sequence[SqlValue]
    # For a row of `kv` that expires.
    lifetime: Lifetime | None
    # These rows and this one refer to each other, so only one transaction can insert them.
    cycle: Sequence["Insertion"] = ()


def table_writer(
    send: Callable[[list[Op]], object],
    table: str,
    countdown: Countdown,
    on_interrupt: Callable[[], None] | None,
    overrule: bool = True,
) -> BatchWriter[Insertion]:
    def commit(batch: list[Insertion]) -> None:
        inserts, puts, expired = insertion_ops(table, batch, countdown, overrule)
        send([*inserts, *puts])
        countdown.left_out += expired

    return BatchWriter(commit, BATCH_ROWS, on_interrupt)


def insertion_ops(
    table: str, batch: list[Insertion], countdown: Countdown, overrule: bool = True
) -> tuple[list[Op], list[Op], int]:
    """Give a batch's INSERTs, the puts that must follow them, and how many keys have expired."""
    # A key that expires is inserted as any row is, to find conflicts, and then gets its ttl.
    kept: list[Insertion] = []
    puts: list[Op] = []
    for row in batch:
        if row.lifetime is None:
            kept.append(row)
            kept += row.cycle
        elif put := countdown.put(str(row.values[0]), str(row.values[1]), row.lifetime):
            kept.append(row)
            puts.append(put)
    inserts: list[Op] = []
    for columns, rows in groupby(kept, attrgetter("columns")):
        values = list(chain.from_iterable(map(attrgetter("values"), rows)))
        inserts += inserts_of(table, columns, values, overrule)
    if any(row.cycle for row in batch):
        inserts = [{**op, "settings": {"defer_foreign_keys": True}} for op in inserts]
    return inserts, puts, sum(row.lifetime is not None for row in batch) - len(puts)


def inserts_of(
    table: str, columns: Sequence[str], values: list[SqlValue], overrule: bool = True
) -> list[Op]:
    """Give the INSERTs of some rows, whose values are listed one row after another."""
    most = len(columns) * (VALUES_CHARACTERS // (2 * len(columns) + 2))
    parts = (values[start : start + most] for start in range(0, len(values), most))
    return [
        sql_op(insert_statement(table, columns, len(part) // len(columns), overrule), part)
        for part in parts
    ]


def outgoing(
    line: int, columns: Sequence[str], values: Sequence[SqlValue], lifetime: Lifetime | None
) -> Outgoing[Insertion]:
    return Outgoing(line, size_of(tuple(values)), Insertion(columns, values, lifetime))
