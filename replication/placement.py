"""Where shards live, and the arithmetic of majorities."""

from collections.abc import Callable, Container, Iterable, Sequence
from itertools import repeat

from xxhash import xxh3_64_hexdigest

from quorlite.protocol.catalog import Catalog, Plan

# A set of replicas, sorted by name. Shards that have the same one are counted together.
Group = tuple[str, ...]
# Shards that catch up and are collected together: those of one group, or one pinned shard.
Unit = tuple[int, ...]

FIRST_PINNED_SHARD = 1 << 16
# A pinned shard's number has a bit for each, and must fit a signed 64-bit integer.
PINNABLE_MEMBERS = 62


def majority(group: Group) -> int:
    return len(group) // 2 + 1


def has_majority(group: Group, nodes: Container[str]) -> bool:
    lead = 0
    for node in group:
        lead += 1 if node in nodes else -1
    return lead > 0


def covers(groups: Iterable[Group], nodes: Container[str]) -> bool:
    return all(map(has_majority, groups, repeat(nodes)))


def nodes_of(groups: Iterable[Group]) -> list[str]:
    return sorted({node for group in groups for node in group})


def held_by_majority(group: Group, marks: dict[str, int]) -> int:
    """The highest mark that a majority of the group has reached. No report counts as 0."""
    return sorted([marks.get(node, 0) for node in group])[-majority(group)]


def found(plan: Plan, directories: dict[str, str]) -> Catalog:
    """The catalog of a new cluster. Every founder works out the same one."""
    nodes = plan.nodes
    council_size = max(plan.replicas, 3 if len(nodes) >= 3 else 1)
    return Catalog(
        cluster=xxh3_64_hexdigest("".join(directories[node] for node in nodes).encode()),
        replicas=plan.replicas,
        directories={node: directories[node] for node in nodes},
        council=nodes[:council_size],
        shards=tuple(
            tuple(nodes[(shard + step) % len(nodes)] for step in range(plan.replicas))
            for shard in range(plan.shards)
        ),
    )


class _Groups(dict[int, Group]):
    def __init__(self, members: list[str]) -> None:
        self._members = members

    def __missing__(self, shard: int) -> Group:
        mask = shard - FIRST_PINNED_SHARD
        self[shard] = tuple(sorted(n for bit, n in enumerate(self._members) if mask >> bit & 1))
        return self[shard]


class Placement:
    """Besides the cluster's own shards there are pinned ones, for tables that choose their nodes.

    A pinned shard's number spells out its replicas, so any node can serve it without a lookup.
    """

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self.members = list(catalog.directories)
        self.council: Group = tuple(sorted(catalog.council))
        self.group_of = _Groups(self.members)
        self._shards_of: dict[Group, Unit] = {}
        for shard, replicas in enumerate(catalog.shards):
            group = self.group_of[shard] = tuple(sorted(replicas))
            self._shards_of[group] = (*self._shards_of.get(group, ()), shard)
        # The groups of the cluster's own shards.
        self.groups = list(self._shards_of)
        self.units = {unit: group for group, unit in self._shards_of.items()}
        self.pinned: list[int] = []
        self.on_pinned: list[Callable[[Unit], None]] = []

    def pin(self, nodes: Container[str]) -> int:
        """The pinned shard that has these replicas."""
        bits = (1 << bit for bit, member in enumerate(self.members) if member in nodes)
        return FIRST_PINNED_SHARD + sum(bits)

    def learn(self, shards: Iterable[int]) -> bool:
        """Take note of pinned shards that are in use, and say whether any was news."""
        known = len(self.pinned)
        for shard in shards:
            if shard >= FIRST_PINNED_SHARD and (shard,) not in self.units:
                self.units[shard,] = self.group_of[shard]
                self.pinned.append(shard)
                for callback in self.on_pinned:
                    callback((shard,))
        return len(self.pinned) > known

    def groups_of(self, shards: Iterable[int]) -> list[Group]:
        return list(dict.fromkeys(map(self.group_of.__getitem__, shards)))

    def unit_of(self, shard: int) -> Unit:
        return (shard,) if shard >= FIRST_PINNED_SHARD else self._shards_of[self.group_of[shard]]

    def units_on(self, node: str) -> list[Unit]:
        return [unit for unit, group in self.units.items() if node in group]

    def queue_order(self, shard: int) -> Sequence[str]:
        return self.group_of[shard] if shard >= FIRST_PINNED_SHARD else self.catalog.shards[shard]
