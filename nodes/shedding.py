"""Drops the shards that have moved away from this node.

Their rows grow stale from that moment, and would revive deleted ones if a shard came back. So no
move starts until every member has finished with this.
"""

from collections.abc import Mapping

from quorlite.nodes.background import Step
from quorlite.nodes.database import Database
from quorlite.nodes.identity import furthest_mark
from quorlite.nodes.losses import forget_shed
from quorlite.nodes.store import Store, stored_marks
from quorlite.nodes.write_log import end_of
from quorlite.protocol import limits

_LATEST = 2**62


def drop_marks(database: Database, held: Mapping[int, bool]) -> dict[int, int]:
    """Before the store is opened, forget the other shards. Give how complete they were."""
    shed = {s: mark for s, mark in stored_marks(database, "complete").items() if not held[s]}
    database.remember("furthest", furthest_mark(database))
    for name in ("complete", "horizon", "audited"):
        marks = stored_marks(database, name).items()
        database.remember(name, {shard: version for shard, version in marks if held[shard]})
    forget_shed(database, held)
    return shed


async def drop_rows(database: Database, store: Store, held: Mapping[int, bool]) -> None:
    """Delete the rows, history and log entries of the shards that are not held."""
    for table in sorted(store.tables):
        for name in (f"rows_{table}", f"history_{table}"):
            await _drop_from_table(database, store, held, table, name)
    position = end_of(0)

    def drop_entries(step: Step) -> bool:
        nonlocal position
        entries = store.log_page(None, position, _LATEST)
        for position in step.share_of(entries):
            if not held[position[3]]:
                store.log.remove(position)
        return bool(entries)

    await store.background.run(drop_entries)


async def _drop_from_table(
    database: Database, store: Store, held: Mapping[int, bool], table: int, name: str
) -> None:
    after = 0

    def drop_some(step: Step) -> bool:
        nonlocal after
        if table not in store.tables:
            return False
        query = f"SELECT rowid, shard FROM {name} WHERE rowid > ? ORDER BY rowid LIMIT ?"
        rows = database.execute(query, (after, 2 * limits.SLICE_ROWS)).fetchall()
        for after, shard in step.share_of(rows):
            if not held[shard]:
                database.execute(f"DELETE FROM {name} WHERE rowid = ?", (after,))
        return bool(rows)

    await store.background.run(drop_some)
