"""Looks inside a cluster for what must be true once its faults have healed."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import apsw
import msgspec

from quorlite.chaos.simulation import Simulation
from quorlite.protocol import fallbacks
from quorlite.protocol.catalog import KEY_LEASES, KV, MARKERS, SCHEMA, SEQUENCES, Catalog
from quorlite.protocol.items import Item, Row, Span
from quorlite.query.write.staging import STAGED_ROWS
from quorlite.replication.placement import Placement


def stored_rows(simulation: Simulation, name: str, table: int = KV.id) -> dict[Item, Row]:
    """Return one node's current rows of a table, tombstones included."""
    replica = simulation.node(name).replica
    assert replica
    rows = replica.store.scan(Span(table), reverse=False, at=None)
    return {change.item: change.row for change in rows}


def differences(databases: Mapping[str, apsw.Connection]) -> list[str]:
    """Describe the live rows on which replicas differ, given each node's own database."""
    live = {name: _live_rows(database) for name, database in databases.items()}
    stored = next(iter(databases.values())).execute(
        "SELECT value FROM facts WHERE name = 'catalog'"
    )
    placement = Placement(msgspec.msgpack.decode(stored.get, type=Catalog))
    strays = [
        f"{name} keeps {item.key!r}, which has moved away"
        for name, rows in live.items()
        for item in rows
        if name not in placement.group_of[item.shard]
    ]
    staged = [
        f"{name} keeps tables that were staged and never adopted"
        for name, rows in live.items()
        if any(item.table == SCHEMA.id and STAGED_ROWS.contains(item.key) for item in rows)
    ]
    return (
        strays
        + staged
        + [fault for name, database in databases.items() for fault in broken_chains(name, database)]
        + [
            f"{name} and {other} differ on {item.key!r}"
            for name, rows in live.items()
            for item, row in rows.items()
            for other in placement.group_of[item.shard]
            if other in live and live[other].get(item) != row
        ]
    )


def broken_chains(name: str, database: apsw.Connection) -> list[str]:
    """Describe the rows of a node's history that do not lead to their items' next versions."""
    return [
        f"{name} has version {version} of {key!r} until {until}, and the next is {following}"
        for (table,) in database.execute("SELECT id FROM tables").fetchall()
        for key, version, until, following in database.execute(
            "SELECT * FROM (SELECT key, version, until, lead(version) OVER "
            "(PARTITION BY key, shard ORDER BY version) AS following FROM "
            f"(SELECT key, shard, version, until FROM history_{table} UNION ALL "
            f"SELECT key, shard, version, NULL FROM rows_{table})) WHERE until IS NOT following"
        )
    ]


def _live_rows(database: apsw.Connection) -> dict[Item, Any]:
    marked = database.execute(f"SELECT key FROM rows_{MARKERS.id} WHERE live AND c1 NOTNULL")
    built_in = [KV.id, SCHEMA.id, MARKERS.id, SEQUENCES.id, KEY_LEASES.id]
    tables = [*built_in, *(int.from_bytes(k) for (k,) in marked)]
    return {
        Item(table, key, shard): row
        for table in dict.fromkeys(tables)
        for key, shard, *row in database.execute(f"SELECT * FROM rows_{table} WHERE live")
    }


def unexpected_fallbacks(directory: Path) -> list[str]:
    """Return the lines in real nodes' logs that report a fallback which only a bug can cause."""
    logs = (path.read_text(errors="replace") for path in sorted(directory.glob("*.log")))
    return [line for text in logs for line in text.splitlines() if fallbacks.UNEXPECTED in line]


def leftovers(simulation: Simulation) -> list[str]:
    """Describe the locks, undecided commits and differences that the running nodes still have."""
    found = []
    for name, process in simulation.processes.items():
        replica = process.host.node and process.host.node.replica
        if not replica:
            return [f"{name} is not up"]
        if replica.participant.prepared:
            found.append(f"{name} has commits in doubt: {list(replica.participant.prepared)}")
        if replica.lock_manager.locks or replica.lock_manager.has_waiters:
            found.append(f"{name} has locks left")
        replica.store.flush()
    databases = {name: simulation.node(name).database.connection for name in simulation.processes}
    return found or differences(databases)


async def settled(simulation: Simulation, seconds: float = 30) -> None:
    """Wait until there are no leftovers."""
    try:
        await simulation.until(lambda: not leftovers(simulation), seconds)
    except Exception as failure:
        raise AssertionError("; ".join(leftovers(simulation))) from failure
