"""Where shards live, and the arithmetic of majorities."""

from collections.abc import Container, Iterable
from itertools import repeat

from xxhash import xxh3_64_hexdigest

from quorlite.protocol.catalog import Catalog, Plan

# A set of replicas, sorted by name. Shards that have the same one are counted together.
Group = tuple[str, ...]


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


class Placement:
    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self.council: Group = tuple(sorted(catalog.council))
        self.group_of: list[Group] = [tuple(sorted(replicas)) for replicas in catalog.shards]
        self.shards_of: dict[Group, tuple[int, ...]] = {}
        for shard, group in enumerate(self.group_of):
            self.shards_of[group] = (*self.shards_of.get(group, ()), shard)
        self.groups = list(self.shards_of)

    def groups_on(self, node: str) -> list[Group]:
        return [group for group in self.groups if node in group]
