"""Divides a table's shards into partitions, each of which one node can read from its own disk."""

from collections import Counter
from collections.abc import Container, Iterable, Sequence

from quorlite.protocol.answers.bulk import Partition
from quorlite.replication.placement import Group, Placement, holders_of, nodes_of

# This keeps a few workers busy at each node. Every partition costs a pass over the table's keys.
PARTITIONS_PER_NODE = 4


def shards_by_holders(placement: Placement, shards: Iterable[int]) -> dict[Group, list[int]]:
    """Group shards by the replicas that hold them."""
    found: dict[Group, list[int]] = {}
    for shard in shards:
        found.setdefault(holders_of(placement.group_of[shard]), []).append(shard)
    return found


def partitions_of(
    placement: Placement, shards: Sequence[int], wanted: int | None, up: Container[str]
) -> list[Partition]:
    """Divide shards into about `wanted` partitions, and spread those over the nodes.

    There is at least one for each group of replicas, and at most one for each shard.
    """
    groups = shards_by_holders(placement, shards)
    wanted = min(wanted or PARTITIONS_PER_NODE * len(nodes_of(groups)), len(shards))
    counts = dict.fromkeys(groups, 1)
    for _ in range(wanted - len(groups)):
        counts[max(groups, key=lambda group: len(groups[group]) / counts[group])] += 1
    partitions = []
    load: Counter[str] = Counter()
    for group, count in counts.items():
        for number in range(count):
            assigned = groups[group][number::count]
            nodes = sorted(group, key=lambda node: (node not in up, load[node]))
            load.update(dict.fromkeys(nodes[:1], len(assigned)))
            partitions.append(Partition(shards=assigned, nodes=nodes))
    return partitions
