"""Says which whole zones may be lost, and what keeps the others from it."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import starmap

from quorlite.protocol.catalog import Catalog
from quorlite.query.parse.tokens import quoted
from quorlite.query.schema.renaming import MAIN, own_name
from quorlite.replication.placement import is_movable, replicas_in
from quorlite.replication.spreading import in_turns, is_spread
from quorlite.server.reports.margins import Margins


def dispensable(catalog: Catalog, up: Collection[str], margins: Margins) -> list[str]:
    """Return the zones of which any one may be lost. One that is lost already is left out."""
    zones = catalog.zones
    return [
        zone
        for zone in sorted({zone for node, zone in zones.items() if node in up})
        if margins.survives([node for node in zones if zones[node] == zone])
    ]


def in_words(zones: Sequence[str]) -> str:
    if len(zones) > 1:
        return f"Any one of the zones {', '.join(zones)} may be lost."
    if zones:
        return f"Of the zones, only {zones[0]} may be lost."
    return "No whole zone may be lost."


def notices(catalog: Catalog, pinned_tables: Mapping[int, str]) -> Iterator[str]:
    """Say what an operator must do for a better spread, since the cluster cannot."""
    zones, staying = catalog.zones, catalog.staying
    if not zones:
        return
    if without := [node for node in staying if node not in zones]:
        yield (
            f"A node without a zone counts as a zone of its own: {', '.join(without)}. To give it "
            "one, set `zone` in its config file and restart it."
        )
    best = Counter(zones.get(node) for node in in_turns(staying, zones)[: catalog.replicas])
    if catalog.replicas > 1 and any(2 * n > catalog.replicas for z, n in best.items() if z):
        yield (
            "With these zones, one of them must hold a majority of a shard's replicas. To survive "
            "the loss of any, add nodes in other zones with `quorlite node --join`."
        )
    if catalog.target or catalog.map.lost:
        return
    crowded = {}
    for shard, table in pinned_tables.items():
        replicas = replicas_in(catalog.map, shard)
        if not (is_movable(shard) or is_spread(replicas, catalog.map.nodes, zones)):
            crowded[table] = len(replicas)
    yield from starmap(_how_to_spread, crowded.items())


def _how_to_spread(flat_name: str, replicas: int) -> str:
    database, table = own_name(flat_name)
    target = quoted(table) if database == MAIN else f"placed.{quoted(table)}"
    attach = "" if database == MAIN else f"attach the database {database} as placed, and "
    return (
        f"The table {table} stays on nodes that crowd it into too few zones. To spread it, {attach}"
        f"run `ALTER TABLE {target} SET (nodes = DEFAULT, replicas = {replicas})`."
    )
