"""Decides which nodes may be lost. Every such verdict, of nodes or of zones, comes from here.

Nodes may be lost if every shard and the council keep a majority of replicas that count. A replica
counts if it is up, has the shard's writes, has lost none of its rows, and has room for more.
"""

from collections.abc import Collection, Iterable, Mapping

from quorlite.protocol.catalog import COUNCIL_SHARD
from quorlite.protocol.messages import Condition, LossKind
from quorlite.replication.placement import Placement, majority, sets_of
from quorlite.replication.shortfall import OVERDUE_SECONDS

_HIDING_ROWS = {LossKind.ROW, LossKind.TABLE}


def is_stalled(condition: Condition) -> bool:
    """Say whether a replica's disk is so slow that it is behind on it, though not in memory."""
    return condition.sync_seconds > OVERDUE_SECONDS


class Margins:
    """Works out what some shards can bear, from the condition of each node that is up."""

    def __init__(
        self,
        placement: Placement,
        up: Collection[str],
        conditions: Mapping[str, Condition],
        pinned: Iterable[int],
    ) -> None:
        self._placement = placement
        self._up = set(up)
        answered = {name: each for name, each in conditions.items() if name in up}
        self._with_room = self._up - {name for name, c in answered.items() if c.disk.is_full}
        self._able = {n for n, c in answered.items() if n in self._with_room and not is_stalled(c)}
        self._whole = {n for n, c in answered.items() if _HIDING_ROWS.isdisjoint(c.losses.counts)}
        self._behind = {name: set(each.shortfall.shards) for name, each in answered.items()}
        # The shards of one unit are caught up together, so one stands for all.
        self.usual = [COUNCIL_SHARD, *(u[0] for u in placement.units if u[0] < COUNCIL_SHARD)]
        self._all = [*self.usual, *pinned]

    @property
    def can_lose(self) -> int:
        """Return how many more nodes may be lost, whichever they are."""
        return max(0, self.spare(self._all))

    @property
    def has_majorities(self) -> bool:
        return self.reaches(self._all)

    @property
    def can_grow(self) -> bool:
        return self._lead(self.usual, self._with_room) >= 0

    def survives(self, lost: Collection[str]) -> bool:
        """Say whether these nodes may all be lost together."""
        return self.spare(self._all, lost) >= 0

    def reaches(self, shards: Iterable[int]) -> bool:
        """Say whether a majority of each of these shards is up, whatever its condition."""
        return self._lead(shards, self._up) >= 0

    def spare(self, shards: Iterable[int], lost: Collection[str] = ()) -> int:
        """Return the fewest replicas that count, beyond a majority, in any of these shards."""
        spare = []
        for shard in shards:
            holders, *targets = sets_of(self._placement.group_of[shard])
            able = self._able.difference(lost)
            current = {node for node in able & self._whole if shard not in self._behind[node]}
            spare.append(len(current.intersection(holders)) - majority(holders))
            # A set that the shard is moving to has only to vote. The holders have its rows.
            spare += [len(able.intersection(nodes)) - majority(nodes) for nodes in targets]
        return min(spare)

    def _lead(self, shards: Iterable[int], nodes: set[str]) -> int:
        sets = (each for shard in shards for each in sets_of(self._placement.group_of[shard]))
        return min(len(nodes.intersection(each)) - majority(each) for each in sets)
