"""What must be true inside a simulated cluster once its faults have healed."""

from quorlite.chaos.simulation import Simulation
from quorlite.protocol.catalog import KV, MARKERS, SCHEMA, SEQUENCES
from quorlite.protocol.items import Item, Row, Span
from quorlite.replication.placement import Placement


def stored_rows(simulation: Simulation, name: str, table: int = KV.id) -> dict[Item, Row]:
    """One node's current rows of a table, tombstones included."""
    replica = simulation.node(name).replica
    assert replica
    rows = replica.store.scan(Span(table), reverse=False, at=None)
    return {change.item: change.row for change in rows}


def leftovers(simulation: Simulation) -> list[str]:
    """The locks, undecided commits and differences between replicas on the running nodes."""
    found = []
    live: dict[str, dict[Item, Row]] = {}
    for name, process in simulation.processes.items():
        replica = process.host.node and process.host.node.replica
        if not replica:
            return [f"{name} is not up"]
        if replica.participant.prepared:
            found.append(f"{name} has commits in doubt: {list(replica.participant.prepared)}")
        if replica.leases.locks or replica.leases.has_waiters:
            found.append(f"{name} has locks left")
        marked = stored_rows(simulation, name, MARKERS.id).items()
        tables = [int.from_bytes(item.key) for item, marker in marked if marker.values]
        live[name] = {
            item: row
            for table in dict.fromkeys([KV.id, SCHEMA.id, MARKERS.id, SEQUENCES.id, *tables])
            for item, row in stored_rows(simulation, name, table).items()
            if row.values
        }
    for name, rows in live.items():
        catalog = simulation.node(name).membership.catalog
        assert catalog
        placement = Placement(catalog)
        for item, row in rows.items():
            for other in placement.group_of[item.shard]:
                if other in live and live[other].get(item) != row:
                    found.append(f"{name} and {other} differ on {item.key!r}")
    return found


async def settled(simulation: Simulation, seconds: float = 30) -> None:
    """Wait until there are no leftovers."""
    try:
        await simulation.until(lambda: not leftovers(simulation), seconds)
    except Exception as failure:
        raise AssertionError("; ".join(leftovers(simulation))) from failure
