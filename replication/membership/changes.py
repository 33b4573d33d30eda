"""Works out the next catalog from the current one.

An operator's wish, or a node's, only marks a member. The moves that follow are planned from the
marks. A move can always be given up, since whatever was written meanwhile is on an old majority.
"""

from typing import Any

from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest

from quorlite.protocol.catalog import Address, Catalog, FoundingConfig, Member, ShardMap
from quorlite.replication.spreading import in_turns, laid_out, rearranged


def founded(plan: FoundingConfig, members: dict[str, Member]) -> Catalog:
    """Return the catalog of a new cluster. Every founder works out the same one."""
    nodes, zones = plan.nodes, plan.zones
    shards = laid_out(plan.shards, nodes, plan.replicas, zones)
    return Catalog(
        xxh3_64_hexdigest("".join(members[node].directory for node in nodes).encode()),
        plan.replicas,
        {node: replace(members[node], zone=zones.get(node, "")) for node in nodes},
        ShardMap(_council(nodes, plan.replicas, zones), shards, nodes, zones=zones),
        starts_with_foreign_keys=True,
    )


def admitted(catalog: Catalog, name: str, member: Member) -> Catalog:
    """Return the catalog with a new member, or a new directory in place of a member's lost one."""
    if name not in catalog.members:
        return _next(catalog, members=catalog.members | {name: member})
    before = catalog.members[name]
    return _next(
        _at_rest(catalog),
        members=catalog.members | {name: replace(member, leaving=before.leaving)},
        map=_losing(catalog.map, name),
        replaced=(*catalog.replaced, before.directory),
    )


def dismissed(catalog: Catalog, name: str, lost: bool = False) -> Catalog:
    """Return the catalog with a member marked as leaving, and its directory gone if `lost`."""
    return _next(
        _at_rest(catalog),
        members=catalog.members | {name: replace(catalog.members[name], leaving=True)},
        map=_losing(catalog.map, name) if lost else catalog.map,
    )


def readdressed(catalog: Catalog, name: str, address: Address) -> Catalog:
    moved = replace(catalog.members[name], address=address)
    return _next(catalog, members=catalog.members | {name: moved})


def rezoned(catalog: Catalog, name: str, zone: str) -> Catalog:
    changed = replace(catalog.members[name], zone=zone)
    return _next(_at_rest(catalog), members=catalog.members | {name: changed})


def with_replicas(catalog: Catalog, replicas: int) -> Catalog:
    return _next(_at_rest(catalog), replicas=replicas)


def planned(catalog: Catalog) -> Catalog | None:
    """Return the catalog with the move that its members call for, or None if they call for none."""
    staying, current = catalog.staying, catalog.map
    zones = {node: zone for node, zone in catalog.zones.items() if node in staying}
    as_wanted = {*current.nodes} == {*staying} and len(current.shards[0]) == catalog.replicas
    settled = not current.lost and len(staying) == len(catalog.members)
    if as_wanted and settled and zones == current.zones:
        return None
    council = dict.fromkeys(node for node in (*current.council, *staying) if node in staying)
    target = ShardMap(
        _council(tuple(council), catalog.replicas, zones),
        rearranged(current.shards, staying, catalog.replicas, zones),
        _slots(current.slots, staying),
        zones=zones,
    )
    return _next(catalog, target=target)


def finished(catalog: Catalog) -> Catalog:
    """Return the catalog with the new sets alone.

    A node is marked as leaving only between moves, so it is in none of them.
    """
    assert catalog.target
    left = [member.directory for member in catalog.members.values() if member.leaving]
    return _next(
        _at_rest(catalog),
        map=catalog.target,
        members={name: catalog.members[name] for name in catalog.staying},
        removed=(*catalog.removed, *left),
    )


def _next(catalog: Catalog, **changed: Any) -> Catalog:
    return replace(catalog, epoch=catalog.epoch + 1, **changed)


def _at_rest(catalog: Catalog) -> Catalog:
    return replace(catalog, target=None, moves_ended=catalog.moves_ended + bool(catalog.target))


def _losing(shard_map: ShardMap, name: str) -> ShardMap:
    return replace(shard_map, lost=tuple(dict.fromkeys((*shard_map.lost, name))))


def _council(nodes: tuple[str, ...], replicas: int, zones: dict[str, str]) -> tuple[str, ...]:
    """Choose the council from all the nodes, and prefer the earlier ones."""
    return tuple(in_turns(nodes, zones)[: max(replicas, 3 if len(nodes) >= 3 else 1)])


def _slots(slots: tuple[str, ...], staying: list[str]) -> tuple[str, ...]:
    """Give each newcomer the slot of a node that has left, and so that node's pinned tables."""
    newcomers = iter([node for node in staying if node not in slots])
    return (*[node if node in staying else next(newcomers, "") for node in slots], *newcomers)
