"""What must be true inside a simulated cluster once its faults have healed."""

from quorlite.chaos.simulation import Simulation
from quorlite.protocol.catalog import KV
from quorlite.protocol.items import Item, Row, Span


def stored_rows(simulation: Simulation, name: str) -> dict[Item, Row]:
    """One node's current rows, tombstones included."""
    replica = simulation.node(name).replica
    assert replica
    rows = replica.store.scan(Span(KV.id), reverse=False, at=None)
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
        live[name] = {i: row for i, row in stored_rows(simulation, name).items() if row.values}
    for name, rows in live.items():
        catalog = simulation.node(name).membership.catalog
        assert catalog
        for item, row in rows.items():
            for other in catalog.shards[item.shard]:
                if other in live and live[other].get(item) != row:
                    found.append(f"{name} and {other} differ on {item.key!r}")
    return found


async def settled(simulation: Simulation, seconds: float = 30) -> None:
    """Wait until there are no leftovers."""
    try:
        await simulation.until(lambda: not leftovers(simulation), seconds)
    except Exception as failure:
        raise AssertionError("; ".join(leftovers(simulation))) from failure
