"""Drops the shards that have moved away from this node.

Their rows grow stale from that moment, and would revive deleted ones if a shard came back. So no
move starts until every member has finished with this.
"""

import asyncio
from collections.abc import Mapping

from quorlite.nodes.database import Database
from quorlite.nodes.identity import furthest_mark
from quorlite.nodes.losses import forget_shed
from quorlite.nodes.store import stored_marks
from quorlite.protocol import limits


def drop_marks(database: Database, held: Mapping[int, bool]) -> dict[int, int]:
    """Before the store is opened, forget the other shards. Give how complete they were."""
    shed = {s: mark for s, mark in stored_marks(database, "complete").items() if not held[s]}
    database.remember("furthest", furthest_mark(database))
    for name in ("complete", "horizon", "audited"):
        marks = stored_marks(database, name).items()
        database.remember(name, {shard: version for shard, version in marks if held[shard]})
    forget_shed(database, held)
    return shed


async def drop_rows(database: Database, held: Mapping[int, bool]) -> None:
    """Delete the rows, history and log entries of the shards that are not held."""
    for (table,) in database.execute("SELECT id FROM tables").fetchall():
        await _sweep(database, held, f"rows_{table}", "key", b"")
        await _sweep(database, held, f"history_{table}", "key", b"")
    await _sweep(database, held, "log", "version", 0)


async def _sweep(
    database: Database, held: Mapping[int, bool], table: str, column: str, first: bytes | int
) -> None:
    low: bytes | int | None = first
    execute = database.execute
    while low is not None and execute("SELECT 1 FROM pragma_table_info(?)", (table,)).fetchall():
        (high,) = execute(
            f"SELECT {column} FROM {table} WHERE {column} > ? ORDER BY {column} LIMIT 1 OFFSET ?",
            (low, limits.SLICE_ROWS),
        ).fetchone() or (None,)
        bounds = (low,) if high is None else (low, high)
        rows = f"FROM {table} WHERE {column} >= ?" + f" AND {column} < ?" * (high is not None)
        shards = execute(f"SELECT DISTINCT shard {rows}", bounds).fetchall()
        if gone := ", ".join(str(shard) for (shard,) in shards if not held[shard]):
            execute(f"DELETE {rows} AND shard IN ({gone})", bounds)
        await (database.synced() if gone else asyncio.sleep(0))
        low = high
