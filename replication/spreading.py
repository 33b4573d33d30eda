"""Chooses the nodes of each shard: in as many zones as there are, and then evenly.

A shard is spread if no replica could go to a zone that has two fewer of them than its own. That
comes before balance, so a node that is alone in one of three zones holds every shard. A node that
has no zone is a zone of its own.
"""

from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence

Shards = tuple[tuple[str, ...], ...]
# The zone of each node that has one.
Zones = Mapping[str, str]
# A replica of the shard with this number goes from the first node to the second.
_Handover = tuple[int, str, str]
# A zone's name, or in a tuple, that of a node which has none.
_Domain = str | tuple[str]


def _domain(node: str, zones: Zones) -> _Domain:
    return zones.get(node) or (node,)


def in_turns(nodes: Iterable[str], zones: Zones) -> list[str]:
    """Order nodes with the first of each zone, then the second of each, and so on.

    So any number of them from the front are spread, and are otherwise the earliest.
    """
    taken: Counter[_Domain] = Counter()
    turns = {}
    for node in nodes:
        turns[node] = taken[domain := _domain(node, zones)]
        taken[domain] += 1
    return sorted(turns, key=turns.__getitem__)


def is_spread(replicas: Sequence[str], nodes: Iterable[str], zones: Zones) -> bool:
    """Say whether no other choice among these nodes would spread the replicas better."""
    preferred = dict.fromkeys((*replicas, *nodes))
    return {*in_turns(preferred, zones)[: len(replicas)]} == {*replicas}


def laid_out(count: int, nodes: Sequence[str], replicas: int, zones: Zones) -> Shards:
    """Place new shards around a ring of the nodes, which makes few different groups."""
    ring = in_turns(nodes, zones)
    shards = tuple(
        tuple(ring[(shard + step) % len(ring)] for step in range(replicas))
        for shard in range(count)
    )
    return rearranged(shards, nodes, replicas, zones) if zones else shards


def rearranged(shards: Shards, nodes: Sequence[str], replicas: int, zones: Zones) -> Shards:
    """Keep what can stay, fill the gaps from the emptiest nodes, then even out the rest."""
    layout = _Layout(shards, nodes, zones)
    for number in range(len(shards)):
        layout.spread(number, replicas)
    layout.even_out()
    return tuple(map(tuple, layout.placed))


class _Layout:
    """Holds a placement while it is being changed."""

    def __init__(self, before: Shards, nodes: Sequence[str], zones: Zones) -> None:
        self._before = before
        self._nodes = nodes
        self._zones = zones
        self._domains = {node: _domain(node, zones) for node in nodes}
        self.placed = [[node for node in shard if node in self._domains] for shard in before]
        self._held: dict[str, set[int]] = {node: set() for node in nodes}
        for number, shard in enumerate(self.placed):
            for node in shard:
                self._held[node].add(number)
        # The answers of `_free_to_go`, which each handover keeps true.
        self._free: dict[str, dict[_Domain, set[int]]] = {node: {} for node in nodes}

    def spread(self, number: int, replicas: int) -> None:
        """Give a shard this many replicas, spread, and keep as many as that allows."""
        shard = self.placed[number]
        if len(shard) == replicas and len({*map(self._domains.get, shard)}) == replicas:
            return
        others = [node for node in self._nodes if node not in shard]
        fullest_first = sorted(shard, key=self._load, reverse=True)
        preferred = [*reversed(fullest_first), *sorted(others, key=self._load)]
        chosen = in_turns(preferred, self._zones)[:replicas]
        for node in shard:
            self._held[node].remove(number)
        shard[:] = [node for node in dict.fromkeys(shard + chosen) if node in chosen]
        for node in shard:
            self._held[node].add(number)

    def even_out(self) -> None:
        """Hand replicas on until no node can pass one to a node that has two fewer."""
        unsettled = list(self._nodes)
        while unsettled:
            fullest = max(unsettled, key=self._load)
            chain, reached = self._relief_for(fullest)
            for handover in chain:
                self._hand_over(*handover)
            if not chain:
                # These can pass replicas only to each other, and none is much emptier.
                unsettled = [node for node in unsettled if node not in reached]

    def _load(self, node: str) -> int:
        return len(self._held[node])

    def _relief_for(self, fullest: str) -> tuple[list[_Handover], Iterable[str]]:
        """Find the shortest chain of handovers to a much emptier node, and the nodes reached.

        Zones may forbid the direct one. Two handovers of one shard could undo its spread only if
        they could be made as one, and so not in a shortest chain.
        """
        chains: dict[str, list[_Handover]] = {fullest: []}
        givers, takers = deque([fullest]), sorted(self._nodes, key=self._load)
        while givers:
            giver = givers.popleft()
            for taker in takers:
                if taker not in chains and (handover := self._cheapest(giver, taker)):
                    chains[taker] = [*chains[giver], handover]
                    if self._load(taker) < self._load(fullest) - 1:
                        return chains[taker], chains
                    givers.append(taker)
        return [], chains

    def _cheapest(self, giver: str, taker: str) -> _Handover | None:
        """Choose a replica that one node can hand to another, with the shard as spread after."""

        def cost(number: int) -> tuple[int, int, int]:
            """Prefer one that adds least to the copying, and then a shard that changes least."""
            before, now = self._before[number], self.placed[number]
            return (giver in before) - (taker in before), len({*now} - {*before}), number

        numbers = self._free_to_go(giver, self._domains[taker]) - self._held[taker]
        return (min(numbers, key=cost), giver, taker) if numbers else None

    def _free_to_go(self, giver: str, target: _Domain) -> set[int]:
        """Return the shards whose replica on this node could as well be in that zone."""
        source, known = self._domains[giver], self._free[giver]
        if source == target:
            return self._held[giver]
        if target not in known:
            known[target] = {
                number
                for number in self._held[giver]
                if self._count(number, source) > self._count(number, target)
            }
        return known[target]

    def _count(self, number: int, domain: _Domain) -> int:
        return [self._domains[node] for node in self.placed[number]].count(domain)

    def _hand_over(self, number: int, giver: str, taker: str) -> None:
        shard = self.placed[number]
        shard[shard.index(giver)] = taker
        self._held[giver].remove(number)
        self._held[taker].add(number)
        for node in (giver, *shard):
            here = self._count(number, self._domains[node]) if node in shard else 0
            for target, free in self._free[node].items():
                (free.add if here > self._count(number, target) else free.discard)(number)
