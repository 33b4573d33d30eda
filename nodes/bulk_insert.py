"""Inserts many rows with each statement, since running one costs more than a narrow row does."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain

import apsw

from quorlite.protocol.blocks import Block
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


def insert_block(connection: apsw.Connection, table: str, block: Block, version: int) -> None:
    """Add a block to a table of current rows, by binding slices of its arrays as they are."""
    keys, shards, values, width = block.keys(), block.shard_of_each(), block.values(), block.width
    done = 0
    # Two sizes of statement are enough, and any more would crowd SQLite's cache of them.
    for at_once in (max(VALUES_AT_ONCE // (width + 2), 1), 1):
        starts = range(done, block.count - at_once + 1, at_once)
        runs = ((start, start + at_once) for start in starts)
        connection.executemany(
            _block_statement(table, width, at_once),
            ([version, *keys[a:b], *shards[a:b], *values[a * width : b * width]] for a, b in runs),
        )
        done += len(starts) * at_once


@lru_cache(maxsize=64)
def _block_statement(table: str, width: int, count: int) -> str:
    """Return an INSERT whose parameters are the version, the keys, the shards and the values."""

    def row(place: int) -> str:
        first = 2 + 2 * count + place * width
        numbers = (1, 2 + place, 2 + count + place, *range(first, first + width))
        return f"(1, {', '.join(f'?{number}' for number in numbers)})"

    columns = ", ".join(f"c{slot}" for slot in range(width))
    return (
        f"INSERT OR FAIL INTO {table} (live, version, key, shard, {columns}) "
        f"VALUES {', '.join(map(row, range(count)))}"
    )
