"""Chooses the replica that a query reads each shard from. That node is the shard's site."""

from collections import Counter
from collections.abc import Collection, Sequence

from quorlite.protocol.fragments import TableRead
from quorlite.query.analysis.scope import TableReference
from quorlite.query.planner.costs import FRAGMENT_BYTES, PULL_BYTES
from quorlite.query.planner.plan import Shares
from quorlite.replication.placement import Group, Placement, holders_of


class ReplicaChoice:
    """Holds the site of each shard that a query reads, and prices traffic between the sites.

    It prefers this node, and then whichever holds the most of what is left, so few nodes take part.
    """

    def __init__(
        self,
        placement: Placement,
        here: str,
        shards: dict[int, Sequence[int]],
        ranks: dict[str, int],
    ) -> None:
        """Choose sites for `shards`, which lists the shards of each table reference.

        `ranks` has the nodes that are up. Only a shard's replicas of the lowest rank are
        considered.
        """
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
        """Return the sites of a reference, each with the shards that it reads."""
        shards = tuple(self.shards[reference.number])
        if shards not in self._by_site:
            by_site: dict[str, list[int]] = {}
            for shard in shards:
                by_site.setdefault(self._site_of[self._group_of[shard]], []).append(shard)
            self._by_site[shards] = {site: tuple(by_site[site]) for site in sorted(by_site)}
        return self._by_site[shards]

    def shares(self, reference: TableReference) -> Shares:
        """Return the fraction of a reference's shards that each of its sites reads."""
        total = len(self.shards[reference.number])
        return {site: len(shards) / total for site, shards in self.of(reference).items()}

    def reads(
        self, reference: TableReference, slots: Collection[int]
    ) -> dict[str, tuple[TableRead, ...]]:
        """Return what each site must read to scan these slots of a reference."""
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
        """Return the site of each of a table's shards, or None if the reference reads only some."""
        if len(self.shards[reference.number]) < len(reference.relation.shards):
            return None
        return tuple(self._site_of[self._group_of[shard]] for shard in reference.relation.shards)

    def holds_all(self, site: str, reference: TableReference) -> bool:
        """Say whether a node has a replica of every shard that a reference reads."""
        groups = {self._group_of[shard] for shard in self.shards[reference.number]}
        return all(site in holders_of(group) for group in groups)

    def step_bytes(self, shares: Shares) -> float:
        """Estimate the bytes of the messages that start a step on these sites."""
        return FRAGMENT_BYTES * sum(site != self.here for site in shares)

    def delivery_bytes(self, shares: Shares, size: float) -> float:
        """Estimate the bytes that move when a step sends `size` bytes to the coordinator."""
        return self.step_bytes(shares) + size * (1 - shares.get(self.here, 0))

    def broadcast_bytes(self, shares: Shares, size: float, receivers: Collection[str]) -> float:
        """Estimate the bytes that move when a step sends `size` bytes to every receiver."""
        sent = (
            size * share + PULL_BYTES for s, share in shares.items() for r in receivers if r != s
        )
        return self.step_bytes(shares) + sum(sent)

    def _fittest(self, group: Group) -> list[str]:
        holders = holders_of(group)
        best = min(self._ranks[node] for node in holders if node in self._ranks)
        return [node for node in holders if self._ranks.get(node) == best]
