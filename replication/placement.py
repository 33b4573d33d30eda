"""Works out where shards live, and what makes a majority."""

from collections.abc import Callable, Container, Iterable, Sequence
from itertools import repeat
from typing import Self, TypeVar

from xxhash import xxh3_64_intdigest

from quorlite.protocol.catalog import COUNCIL_SHARD, EVERYWHERE_SHARD, MOVABLE, Catalog, ShardMap
from quorlite.replication.spreading import in_turns

# A set of replicas, sorted by name. Shards that have the same one are counted together.
Group = tuple[str, ...]
# Shards that catch up and are collected together: those of one group, or one pinned shard.
Unit = tuple[int, ...]

Value = TypeVar("Value")

# A pinned shard's number has a bit for each, and must fit a signed 64-bit integer.
PINNABLE_MEMBERS = 62
# In a set of replicas, one whose directory is gone. No node has this name.
LOST = ""


class Joint(tuple[str, ...]):
    """Is a group that is moving, or has lost a replica.

    It needs a majority of each of its `sets`.
    """

    sets: tuple[Group, ...]

    def __new__(cls, *sets: Group) -> Self:
        group = super().__new__(cls, sorted({node for nodes in sets for node in nodes} - {LOST}))
        group.sets = sets
        return group

    def __eq__(self, other: object) -> bool:
        return type(other) is Joint and self.sets == other.sets

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.sets)


def sets_of(group: Group) -> tuple[Group, ...]:
    """Return the set that has the data, and after it any set that the group is moving to."""
    return group.sets if type(group) is Joint else (group,)


def holders_of(group: Group) -> Group:
    """Return the group as it would be if its move were given up."""
    holders = sets_of(group)[0]
    return Joint(holders) if LOST in holders else holders


def majority(nodes: Group) -> int:
    return len(nodes) // 2 + 1


def has_majority(group: Group, nodes: Container[str]) -> bool:
    if type(group) is Joint:
        return covers(group.sets, nodes)
    lead = 0
    for node in group:
        lead += 1 if node in nodes else -1
    return lead > 0


def covers(groups: Iterable[Group], nodes: Container[str]) -> bool:
    """Say whether these nodes include a majority of every group."""
    return all(map(has_majority, groups, repeat(nodes)))


def nodes_of(groups: Iterable[Group]) -> list[str]:
    return sorted({node for group in groups for node in group})


def held_by_majority(group: Group, marks: dict[str, int]) -> int:
    """Return the highest mark that a majority of the group has reached. No report counts as 0."""
    return min(
        sorted([marks.get(node, 0) for node in nodes])[-majority(nodes)] for nodes in sets_of(group)
    )


def replicas_in(shard_map: ShardMap, shard: int) -> list[str]:
    """Return a shard's replicas in queueing order."""
    if shard < COUNCIL_SHARD:
        nodes = list(shard_map.shards[shard])
    elif shard == COUNCIL_SHARD:
        nodes = sorted(shard_map.council)
    elif shard == EVERYWHERE_SHARD:
        nodes = sorted(shard_map.nodes)
    else:
        nodes = _pinned_replicas(shard_map, shard)
    # A sole replica is admitted again only with what it has salvaged, which is all that there is.
    if len(nodes) > 1:
        nodes = [LOST if node in shard_map.lost else node for node in nodes]
    # Half of an even number meets every majority of it, so one of a pair can carry on alone.
    if LOST in nodes and len(nodes) % 2 == 0:
        nodes.remove(LOST)
    return nodes


def is_movable(shard: int) -> bool:
    """Say whether a pinned shard belongs to a table that did not name its nodes."""
    return shard > EVERYWHERE_SHARD


def _pinned_replicas(shard_map: ShardMap, shard: int) -> list[str]:
    """Return the nodes that a shard's number spells out, with stand-ins where it needs them.

    A node has one if it has left, or if it crowds a movable shard into one zone. Each shard ranks
    the nodes by a hash, so the stand-ins are many, and a change of members replaces few.
    """
    mask = (shard - COUNCIL_SHARD) % MOVABLE
    own = sorted(n for bit, n in enumerate(shard_map.slots) if n and mask >> bit & 1)
    ranked = sorted(
        shard_map.nodes, key=lambda node: (node not in own, xxh3_64_intdigest(node.encode(), mask))
    )
    kept = [] if is_movable(shard) else own
    chosen = [*dict.fromkeys(kept + in_turns(ranked, shard_map.zones))][: mask.bit_count()]
    return [node for node in dict.fromkeys(own + chosen) if node in chosen]


class _ByShard(dict[int, Value]):
    def __init__(self, work_out: Callable[[int], Value]) -> None:
        self._work_out = work_out

    def __missing__(self, shard: int) -> Value:
        self[shard] = self._work_out(shard)
        return self[shard]


class Placement:
    """Maps each shard to its replicas, for one catalog.

    Besides the cluster's own shards there are pinned ones, for tables that choose their nodes.

    A pinned shard's number spells out its replicas, so any node can serve it without a lookup.
    """

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self._maps = [catalog.map, catalog.target] if catalog.target else [catalog.map]
        self.members = self._maps[-1].nodes
        self.group_of = _ByShard(self._group)
        self.queue_order: dict[int, Sequence[str]] = _ByShard(self._queue_order)
        self.council = self.group_of[COUNCIL_SHARD]
        self._shards_of: dict[Group, Unit] = {}
        for shard in range(len(catalog.shards)):
            group = self.group_of[shard]
            self._shards_of[group] = (*self._shards_of.get(group, ()), shard)
        # The groups of the cluster's own shards.
        self.groups = list(self._shards_of)
        self.units = {unit: group for group, unit in self._shards_of.items()}
        self.pinned: list[int] = []
        # Those of them that no table had a few seconds ago. Snapshots may still read them.
        self.unused: set[int] = set()
        self.on_pinned: list[Callable[[Unit], None]] = []

    def held_by(self, node: str) -> dict[int, bool]:
        """Return a mapping that says of any shard whether this node is one of its replicas."""
        return _ByShard(lambda shard: node in self.group_of[shard])

    def pin(self, nodes: Iterable[str], movable: bool = False) -> int:
        """Return the pinned shard that has these replicas."""
        shard = COUNCIL_SHARD + sum(1 << self._maps[-1].slots.index(node) for node in nodes)
        # Only a shard of 46 replicas or more can have no room for the mark.
        return shard + MOVABLE if movable and shard < MOVABLE else shard

    def learn(self, shards: Iterable[int]) -> bool:
        """Take note of pinned shards that are in use, and say whether any was news."""
        known = len(self.pinned)
        for shard in shards:
            if shard >= COUNCIL_SHARD and (shard,) not in self.units:
                self.units[shard,] = self.group_of[shard]
                self.pinned.append(shard)
                for callback in self.on_pinned:
                    callback((shard,))
        return len(self.pinned) > known

    def groups_of(self, shards: Iterable[int]) -> list[Group]:
        return list(dict.fromkeys(map(self.group_of.__getitem__, shards)))

    def unit_of(self, shard: int) -> Unit:
        return (shard,) if shard >= COUNCIL_SHARD else self._shards_of[self.group_of[shard]]

    def units_on(self, node: str) -> list[Unit]:
        return [unit for unit, group in self.units.items() if node in group]

    def _group(self, shard: int) -> Group:
        first, *others = dict.fromkeys(tuple(sorted(replicas_in(m, shard))) for m in self._maps)
        return Joint(first, *others) if others or LOST in first else first

    def _queue_order(self, shard: int) -> Sequence[str]:
        listed = (node for shard_map in self._maps for node in replicas_in(shard_map, shard))
        return [node for node in dict.fromkeys(listed) if node != LOST]
