"""Which replica each shard of a query is read from: as few nodes as will do, and this one first."""

from collections import Counter
from collections.abc import Collection, Sequence

from quorlite.protocol.fragments import TableRead
from quorlite.query.analysis.scope import TableReference
from quorlite.query.planner.costs import FRAGMENT_BYTES, PULL_BYTES
from quorlite.query.planner.plan import Shares
from quorlite.replication.placement import Group, Placement, holders_of


class ReplicaChoice:
    def __init__(
        self,
        placement: Placement,
        here: str,
        shards: dict[int, Sequence[int]],
        ranks: dict[str, int],
    ) -> None:
        """`shards` are each use's. `ranks` has the nodes that are up; lower is fitter."""
        self.here = here
        self.shards = shards
        self._group_of = placement.group_of
        self._ranks = ranks
        self._site_of: dict[Group, str] = {}
        self._by_site: dict[Sequence[int], dict[str, tuple[int, ...]]] = {}
        groups = placement.groups_of(shard for listed in shards.values() for shard in listed)
        waiting = {group: self._fittest(group) for group in groups}
        while waiting:
            votes = Counter(node for nodes in waiting.values() for node in nodes)
            chosen = here if here in votes else votes.most_common(1)[0][0]
            for group in [group for group, nodes in waiting.items() if chosen in nodes]:
                self._site_of[group] = chosen
                del waiting[group]

    def of(self, reference: TableReference) -> dict[str, tuple[int, ...]]:
        shards = tuple(self.shards[reference.number])
        if shards not in self._by_site:
            by_site: dict[str, list[int]] = {}
            for shard in shards:
                by_site.setdefault(self._site_of[self._group_of[shard]], []).append(shard)
            self._by_site[shards] = {site: tuple(by_site[site]) for site in sorted(by_site)}
        return self._by_site[shards]

    def shares(self, reference: TableReference) -> Shares:
        total = len(self.shards[reference.number])
        return {site: len(shards) / total for site, shards in self.of(reference).items()}

    def reads(
        self, reference: TableReference, slots: Collection[int]
    ) -> dict[str, tuple[TableRead, ...]]:
        return {
            site: (self.read(reference, slots, shards),)
            for site, shards in self.of(reference).items()
        }

    @staticmethod
    def read(reference: TableReference, slots: Collection[int], shards: Sequence[int]) -> TableRead:
        return TableRead(
            reference.number, reference.relation.table.id, tuple(sorted(slots)), tuple(shards)
        )

    def route(self, reference: TableReference) -> tuple[str, ...] | None:
        """The site of each of the table's shards in turn, if the use reads them all."""
        if len(self.shards[reference.number]) < len(reference.relation.shards):
            return None
        return tuple(self._site_of[self._group_of[shard]] for shard in reference.relation.shards)

    def holds_all(self, site: str, reference: TableReference) -> bool:
        groups = {self._group_of[shard] for shard in self.shards[reference.number]}
        return all(site in holders_of(group) for group in groups)

    def step_bytes(self, shares: Shares) -> float:
        return FRAGMENT_BYTES * sum(site != self.here for site in shares)

    def delivery_bytes(self, shares: Shares, size: float) -> float:
        return self.step_bytes(shares) + size * (1 - shares.get(self.here, 0))

    def broadcast_bytes(self, shares: Shares, size: float, receivers: Collection[str]) -> float:
        sent = (
            size * share + PULL_BYTES for s, share in shares.items() for r in receivers if r != s
        )
        return self.step_bytes(shares) + sum(sent)

    def _fittest(self, group: Group) -> list[str]:
        holders = holders_of(group)
        best = min(self._ranks[node] for node in holders if node in self._ranks)
        return [node for node in holders if self._ranks.get(node) == best]
