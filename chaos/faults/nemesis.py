"""Defines the faults. Each is done to a cluster for a while and then undone.

They act through `FaultTarget`, so the same ones strike the simulator and real processes.
"""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from random import Random
from typing import Literal, Protocol

from quorlite.chaos.faults.damage import TARGETS, DiskDamage
from quorlite.chaos.faults.operator import MembershipTarget, Operator

# Traffic from the first node to the second.
Route = tuple[str, str]
DiskFault = Literal["full", "crowded", "failing", "slow"]

DURATIONS_SECONDS = (0.01, 0.2, 0.7, 1.5, 3.5)
DELAYS_SECONDS = (0.005, 0.03, 0.1, 0.3)
SKEWS_SECONDS = (-5 * 3600, -3600, -1, 0.05, 3600, 5 * 3600)


@dataclass(frozen=True, eq=False)
class Impairment:
    """An impairment cuts, delays or loses the traffic on some routes."""

    routes: frozenset[Route]
    # Whether nothing passes. As with TCP, it is held up and not lost.
    cut: bool = False
    # Each write is delayed by up to the first of these, and by all of the second.
    delay_seconds: float = 0
    distance_seconds: float = 0
    # The fraction of writes that must be sent again, after a retransmission timeout.
    loss: float = 0


RETRANSMIT_SECONDS = 0.2


def extra_delay(impairments: Iterable[Impairment], route: Route, random: Random) -> float:
    """Draw the delay that the impairments add to one write on a route."""
    return sum(
        each.distance_seconds
        + random.uniform(0, each.delay_seconds)
        + RETRANSMIT_SECONDS * (random.random() < each.loss)
        for each in impairments
        if route in each.routes
    )


class FaultTarget(MembershipTarget, Protocol):
    """A fault target is a cluster, simulated or real, on which faults can act."""

    majority_timeout_seconds: float

    @property
    def zones(self) -> Mapping[str, str]:
        """Return the zone of each node, if the cluster has zones."""

    def set_zone(self, name: str) -> None:
        """Choose a zone afresh for a node, which has it from its next start."""

    def impair(self, impairments: Sequence[Impairment]) -> None:
        """Make these the network's only impairments."""

    def reset_connections(self, name: str) -> None: ...

    async def kill(self, names: Sequence[str], power_lost: bool) -> None:
        """Kill these nodes. If power is lost, their disks lose what was not synced."""

    async def start(self, names: Sequence[str]) -> None: ...

    def pause(self, name: str, paused: bool) -> None: ...

    def skew_clock(self, name: str, seconds: float) -> None: ...

    def set_disk_fault(self, name: str, fault: DiskFault | None) -> None: ...

    def swap_directory(self, name: str, empty: bool) -> None:
        """Give a stopped node an empty data directory, or its own again."""

    def damage(self, name: str, damage: DiskDamage) -> bool:
        """Spoil a node's files, and say whether that could be done in the state that it is in."""

    async def critical_moment(self) -> str | None:
        """Wait for a step of the protocol, and name a node that takes part, if that can be told."""

    async def leftovers(self) -> list[str]:
        """Describe whatever keeps the cluster from being consistent and idle."""


@dataclass
class Episode:
    """An episode records when one fault struck, and which nodes."""

    fault: str
    nodes: Sequence[str]
    began: float
    ended: float


def between(side: Iterable[str], others: Iterable[str]) -> frozenset[Route]:
    """Return the routes in both directions between two sets of nodes."""
    pairs = [(one, other) for other in others for one in side if one != other]
    return frozenset(pairs + [(other, one) for one, other in pairs])


class Nemesis:
    """The nemesis injects faults at random.

    Each fault is a method that takes the nodes in a random order, and returns those it struck.
    """

    def __init__(self, target: FaultTarget, random: Random, elapsed: Callable[[], float]) -> None:
        self.episodes: list[Episode] = []
        self._target = target
        self._random = random
        self._elapsed = elapsed
        self._impairments: list[Impairment] = []
        self._processes: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._operator = Operator(target, random)

    async def keep_striking(self, faults: Sequence[str], until: float, rest: float) -> None:
        """Inject one fault after another, with a mean of `rest` seconds between them."""
        while True:
            await asyncio.sleep(min(rest * self._random.expovariate(1), until - self._elapsed()))
            # Faults matter most in the middle of a commit, which is a small part of the time.
            aimed = await self._target.critical_moment() if self._random.random() < 0.6 else None
            if self._elapsed() >= until:
                return
            nodes = self._random.sample(self._target.names, len(self._target.names))
            nodes.sort(key=lambda node: node != aimed)
            fault, began = self._random.choice(faults), self._elapsed()
            struck = await FAULTS[fault](self, nodes)
            self.episodes.append(Episode(fault, sorted(struck), began, self._elapsed()))

    @asynccontextmanager
    async def impaired(self, impairment: Impairment) -> AsyncIterator[None]:
        self._impairments.append(impairment)
        self._target.impair(self._impairments)
        yield
        self._impairments.remove(impairment)
        self._target.impair(self._impairments)

    async def partition(self, nodes: list[str]) -> list[str]:
        minority = nodes[: self._random.randint(1, max(1, len(nodes) // 2))]
        await self._impair(Impairment(between(minority, nodes[len(minority) :]), cut=True))
        return minority

    async def bridge(self, nodes: list[str]) -> list[str]:
        """Split the nodes into two sides that can both reach only the last node."""
        half = max(1, (len(nodes) - 1) // 2)
        await self._impair(Impairment(between(nodes[:half], nodes[half:-1]), cut=True))
        return nodes[:-1]

    async def one_way(self, nodes: list[str]) -> list[str]:
        others, end = nodes[1 : self._random.choice((2, None))], self._random.randrange(2)
        routes = frozenset(r for r in between(nodes[:1], others) if r[end] == nodes[0])
        await self._impair(Impairment(routes, cut=True))
        return nodes[:1]

    async def flapping(self, nodes: list[str]) -> list[str]:
        for _ in range(self._random.randint(2, 4)):
            async with self.impaired(Impairment(between(nodes[:1], nodes), cut=True)):
                await asyncio.sleep(self._random.uniform(0.05, 0.7))
            await asyncio.sleep(self._random.uniform(0.01, 0.2))
        return nodes[:1]

    async def delay(self, nodes: list[str]) -> list[str]:
        routes = [r for r in sorted(between(nodes, nodes)) if self._random.random() < 0.4]
        seconds = self._random.choice(DELAYS_SECONDS)
        await self._impair(Impairment(frozenset(routes), delay_seconds=seconds))
        return nodes

    async def loss(self, nodes: list[str]) -> list[str]:
        fraction = self._random.choice((0.01, 0.05, 0.3))
        await self._impair(Impairment(between(nodes[:2], nodes), loss=fraction))
        return nodes[:2]

    async def reconnect(self, nodes: list[str]) -> list[str]:
        for _ in range(self._random.randint(1, 3)):
            self._target.reset_connections(nodes[0])
            await asyncio.sleep(self._random.uniform(0, 0.2))
        return nodes[:1]

    async def kill(self, nodes: list[str]) -> list[str]:
        return await self._stop(
            nodes[: self._random.choice((1, 1, 2))], self._random.random() < 0.5
        )

    async def power_loss(self, nodes: list[str]) -> list[str]:
        return await self._stop(nodes, power_lost=True)

    async def pause(self, nodes: list[str]) -> list[str]:
        return await self._freeze(nodes[:1])

    async def zone_outage(self, nodes: list[str]) -> list[str]:
        """Have a whole zone lose its power, freeze, or be cut off from the others."""
        zones, kind = self._target.zones, self._random.randrange(3)
        zone = zones.get(nodes[0])
        struck = [node for node in nodes if zones.get(node) == zone] if zone else nodes[:1]
        if kind == 0:
            return await self._stop(struck, power_lost=True)
        if kind == 1:
            return await self._freeze(struck)
        others = [node for node in nodes if node not in struck]
        await self._impair(Impairment(between(struck, others), cut=True))
        return struck

    async def clock(self, nodes: list[str]) -> list[str]:
        """Make a node's wall clock jump twice, and sometimes leave it wrong."""
        for _ in range(2):
            self._target.skew_clock(nodes[0], self._random.choice(SKEWS_SECONDS))
            await self._let_fault_last()
        self._target.skew_clock(nodes[0], self._random.choice((0, 0, *SKEWS_SECONDS[:2])))
        return nodes[:1]

    async def full_disk(self, nodes: list[str]) -> list[str]:
        """Make every write of a node fail, or leave one or two nodes only their reserves."""
        if not (crowded := nodes[: self._random.randrange(3)]):
            return await self._set_disk_fault(nodes[0], "full")
        await asyncio.gather(*[self._set_disk_fault(node, "crowded") for node in crowded])
        return crowded

    async def failed_fsync(self, nodes: list[str]) -> list[str]:
        return await self._set_disk_fault(nodes[0], "failing")

    async def slow_disk(self, nodes: list[str]) -> list[str]:
        return await self._set_disk_fault(nodes[0], "slow")

    async def wipe(self, nodes: list[str]) -> list[str]:
        """Run a node on an empty directory for a while, and then give it its own back."""
        target = self._target
        # If every node were empty at once, they would found a new cluster.
        async with self._operator.exclusive_change():
            if len(target.names) == 1 or nodes[0] not in target.names:
                return []
            async with self._processes[nodes[0]]:
                await self._swap_directory(nodes[0], empty=True)
                await self._let_fault_last()
                await self._swap_directory(nodes[0], empty=False)
        return nodes[:1]

    async def lost_disk(self, nodes: list[str]) -> list[str]:
        """Take a node's directory away for good, so that the node must rebuild itself."""
        async with self._operator.exclusive_change() as replicas:
            if replicas == 1 or nodes[0] not in self._target.names:
                return []
            async with self._processes[nodes[0]]:
                await self._swap_directory(nodes[0], empty=True)
        return nodes[:1]

    async def damage(self, nodes: list[str]) -> list[str]:
        """Damage a node's files, while it runs or is down, and wait until it has mended them."""
        target, random = self._target, self._random
        async with self._operator.exclusive_change() as replicas:
            if nodes[0] not in target.names:
                return []
            damage = DiskDamage(
                random.choice(TARGETS), replicas > 1 and random.random() < 0.5, random
            )
            async with self._processes[nodes[0]]:
                if not (random.random() < 0.5 and target.damage(nodes[0], damage)):
                    await target.kill(nodes[:1], power_lost=False)
                    target.damage(nodes[0], damage)
                    await target.start(nodes[:1])
            await self._operator.until_scrubbed(nodes[0])
        return nodes[:1]

    async def membership(self, nodes: list[str]) -> list[str]:
        """Add nodes, remove one alive or dead, or change a zone or the number of replicas."""
        target = self._target
        async with self._operator.exclusive_change() as replicas:
            if target.zones and self._random.random() < 0.3:
                target.set_zone(nodes[0])
                return await self._stop(nodes[:1], power_lost=False)
            return await self._operator.change_something(nodes[0], replicas)

    async def _swap_directory(self, node: str, empty: bool) -> None:
        await self._target.kill([node], power_lost=False)
        self._target.swap_directory(node, empty)
        await self._target.start([node])

    async def _let_fault_last(self) -> None:
        await asyncio.sleep(self._random.choice(DURATIONS_SECONDS) * self._random.uniform(0.8, 1.2))

    async def _impair(self, impairment: Impairment) -> None:
        async with self.impaired(impairment):
            await self._let_fault_last()

    @asynccontextmanager
    async def _holding(self, nodes: list[str]) -> AsyncIterator[None]:
        """Keep other faults off these nodes' processes."""
        async with AsyncExitStack() as held:
            for node in sorted(nodes):
                await held.enter_async_context(self._processes[node])
            yield

    async def _freeze(self, nodes: list[str]) -> list[str]:
        async with self._holding(nodes):
            for node in nodes:
                self._target.pause(node, True)
            await self._let_fault_last()
            for node in nodes:
                self._target.pause(node, False)
        return nodes

    async def _stop(self, nodes: list[str], power_lost: bool) -> list[str]:
        async with self._holding(nodes):
            await self._target.kill(nodes, power_lost)
            await self._let_fault_last()
            # Those that come back first have to make do with what their own disks kept.
            late = self._random.sample(nodes, self._random.choice((0, (len(nodes) - 1) // 2, 1)))
            await self._target.start([node for node in nodes if node not in late])
            if late:
                await self._let_fault_last()
                await self._target.start(late)
        return nodes

    async def _set_disk_fault(self, node: str, fault: DiskFault) -> list[str]:
        async with self._processes[node]:
            self._target.set_disk_fault(node, fault)
            await self._let_fault_last()
            self._target.set_disk_fault(node, None)
        return [node]


FAULTS: dict[str, Callable[[Nemesis, list[str]], Awaitable[list[str]]]] = {
    fault.__name__.replace("_", "-"): fault
    for fault in (
        *(Nemesis.partition, Nemesis.bridge, Nemesis.one_way, Nemesis.flapping),
        *(Nemesis.delay, Nemesis.loss, Nemesis.reconnect),
        *(Nemesis.kill, Nemesis.pause, Nemesis.power_loss, Nemesis.clock),
        *(Nemesis.full_disk, Nemesis.failed_fsync, Nemesis.slow_disk, Nemesis.wipe),
        *(Nemesis.lost_disk, Nemesis.damage, Nemesis.membership, Nemesis.zone_outage),
    )
}
ZONE_OUTAGE = "zone-outage"
SIMULATED_ONLY = ("membership",)
