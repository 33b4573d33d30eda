"""Runs a cluster of the shipped nodes in virtual time. One seed always gives the same run."""

import asyncio
import json
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from itertools import cycle
from random import Random
from types import TracebackType
from typing import Any, Self, TypeVar

from quorlite.chaos.sim.disk import SimulatedDisk
from quorlite.chaos.sim.network import Interface, SimulatedNetwork
from quorlite.chaos.sim.scheduler import ProcessLoop, Scheduler, Stalled
from quorlite.chaos.sim.workers import SimulatedWorkers
from quorlite.protocol.catalog import Address
from quorlite.protocol.errors import OutcomeUnknown, QuorliteError, Unavailable
from quorlite.protocol.runtime import Runtime
from quorlite.protocol.supervisor import fulfil
from quorlite.server.api.dispatch import respond
from quorlite.server.api.route import Document, StreamAnswer
from quorlite.server.config.file import Config, NodeConfig
from quorlite.server.host import Host
from quorlite.server.node import Node

Result = TypeVar("Result")

EPOCH_MICROS = 1_800_000_000_000_000
POLL_SECONDS = 0.005


@dataclass
class Process:
    """A process is one running node, with its event loop and its unanswered requests."""

    loop: ProcessLoop
    host: Host
    requests: dict[asyncio.Future[bytes], None] = field(default_factory=dict)


def _addresses(name: str) -> NodeConfig:
    return NodeConfig(http=f"{name}:1", peer=f"{name}:2")


def _as_json(document: Document | StreamAnswer) -> bytes:
    assert isinstance(document, Document), "a simulated watcher uses /v1/changes"
    return json.dumps(document.body.decode()).encode()


class Simulation:
    """A simulation owns a cluster's nodes, disks, network and clocks, and can break each."""

    def __init__(
        self,
        nodes: int = 3,
        replicas: int = 3,
        seed: int = 0,
        shards: int = 64,
        zones: Sequence[str] = (),
        **limits: float | int,
    ) -> None:
        self.names = [f"n{number}" for number in range(1, nodes + 1)]
        # A node reads its zone here when it starts. The first ones take those given in turn.
        self.zones = dict(zip(self.names, cycle(zones)))
        addresses = {name: _addresses(name) for name in self.names}
        self.config = Config.model_validate(
            {"replicas": replicas, "shards": shards, "nodes": addresses, "limits": limits}
        )
        self.random = Random(seed)
        self.scheduler = Scheduler()
        self.network = SimulatedNetwork(self.scheduler, self._fork_random())
        self.disks = {name: SimulatedDisk(self._fork_random()) for name in self.names}
        self.clock_skew_seconds = dict.fromkeys(self.names, 0.0)
        self.processes: dict[str, Process] = {}
        self._joiners: dict[str, Config] = {}

    def __enter__(self) -> Self:
        self.start(*self.names)
        self.run(self.healthy())
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self.scheduler.close()
        for disk in self.disks.values():
            disk.close()

    def run(self, scenario: Coroutine[Any, Any, Result], seconds: float = 600) -> Result:
        """Run a scenario to its end, or raise Stalled after `seconds` of virtual time."""
        return self.scheduler.run(scenario, seconds)

    def node(self, name: str) -> Node:
        node = self.processes[name].host.node
        assert node, f"{name} is not running"
        return node

    def start(self, *names: str) -> None:
        for name in names:
            assert name not in self.processes, f"{name} is already running"
            loop = self.scheduler.new_loop()
            runtime = Runtime(
                self.disks[name],
                Interface(self.network, name, loop),
                SimulatedWorkers(self._fork_random()),
                self._fork_random(),
                self._wall_clock(name),
            )
            find_cluster = self._find_cluster if name in self._joiners else None
            config = self._with_zones(self._joiners.get(name, self.config))
            host = Host(config, name, {}, runtime, find_cluster)
            loop.create_task(host.run()).add_done_callback(asyncio.Task.result)
            self.processes[name] = Process(loop, host)

    def join(self, name: str, zone: str = "") -> None:
        """Start a node on an empty directory, as `quorlite node --join` does."""
        if zone:
            self.zones[name] = zone
        self._joiners[name] = self.config.model_copy(update={"nodes": {name: _addresses(name)}})
        self.disks[name] = SimulatedDisk(self._fork_random())
        self.clock_skew_seconds[name] = 0.0
        if name not in self.names:
            self.names.append(name)
        self.start(name)

    def crash(self, *names: str, power_lost: bool = True) -> None:
        """Stop these nodes at once. If power is lost, their disks may lose what was not synced."""
        for name in names:
            process = self.processes.pop(name)
            process.loop.crashed = True
            self.disks[name].close(power_lost=power_lost)
            self.network.reset(name)
            for answer in list(process.requests):
                fulfil(answer, OutcomeUnknown(f"{name} died before it answered."))

    def freeze(self, name: str) -> None:
        """Stop running a node's code until `thaw`, as SIGSTOP does."""
        self.processes[name].loop.freeze()

    def thaw(self, name: str) -> None:
        self.processes[name].loop.thaw()

    def partition(self, *side: str) -> None:
        """Cut these nodes off from the others, in both directions."""
        for inside in side:
            for outside in self.names:
                if outside not in side:
                    self.network.cut |= {(inside, outside), (outside, inside)}

    def heal(self) -> None:
        self.network.cut.clear()
        self.network.resume()

    async def until(self, condition: Callable[[], object], seconds: float = 30) -> None:
        deadline = self.scheduler.now + seconds
        while not condition():
            if self.scheduler.now > deadline:
                raise Stalled(f"a condition did not come true in {seconds:g} s of virtual time")
            await asyncio.sleep(POLL_SECONDS)

    async def healthy(self) -> None:
        """Wait until every running node has the vote of every other."""
        hosts = [process.host for process in self.processes.values()]
        await self.until(
            lambda: all(h.node and h.node.peers.up == self.processes.keys() for h in hosts)
        )

    async def request(
        self,
        name: str,
        method: str,
        target: str,
        body: bytes = b"",
        idempotency_key: str | None = None,
    ) -> Any:
        """Send an HTTP request to a node, and return the parsed answer or raise its error."""
        process = self.processes.get(name)
        if process is None:
            raise Unavailable(f"{name} is not running.")
        answer: asyncio.Future[bytes] = self.scheduler.outside.create_future()

        async def serve() -> None:
            try:
                given = await respond(process.host, method, target, body, idempotency_key)
                fulfil(answer, given if isinstance(given, bytes) else _as_json(given))
            except QuorliteError as error:
                fulfil(answer, error)
            finally:
                del process.requests[answer]

        process.requests[answer] = None
        process.loop.create_task(serve()).add_done_callback(asyncio.Task.result)
        return json.loads(await answer)

    def _with_zones(self, config: Config) -> Config:
        nodes = {
            name: node.model_copy(update={"zone": self.zones.get(name, "")})
            for name, node in config.nodes.items()
        }
        return config.model_copy(update={"nodes": nodes})

    async def _find_cluster(self) -> dict[str, Address]:
        return {name: Address(f"{name}:1", f"{name}:2") for name in self.names}

    def _wall_clock(self, name: str) -> Callable[[], int]:
        return lambda: (
            EPOCH_MICROS + int(1e6 * (self.scheduler.now + self.clock_skew_seconds[name]))
        )

    def _fork_random(self) -> Random:
        return Random(self.random.getrandbits(64))
