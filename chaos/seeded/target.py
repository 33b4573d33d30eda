"""Makes the simulator a target for faults."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from random import Random

from quorlite.chaos.faults.damage import DiskDamage
from quorlite.chaos.faults.nemesis import DiskFault, Impairment, extra_delay
from quorlite.chaos.inspection import leftovers
from quorlite.chaos.sim.disk import SimulatedDisk
from quorlite.chaos.simulation import Simulation
from quorlite.protocol import messages
from quorlite.protocol.supervisor import fulfil

CRITICAL_MESSAGES = (
    *(messages.Granted, messages.Prepare, messages.Votes, messages.Accept, messages.Apply),
    *(messages.Done, messages.Promise, messages.RaiseClock, messages.Fetch, messages.Ran),
    *(messages.Adopt, messages.Copied),
)
LARGE_ROWS = 16
CRITICAL_WAIT_SECONDS = 0.3
# A new zone is mostly one that the cluster has, and sometimes none.
ZONES = ("a", "b", "c", "c", "d", "")
SLOW_SYNC_SECONDS = (0.02, 0.3, 2)


class SimulatedTarget:
    """This target applies faults to a simulation's processes, disks, clocks and network."""

    def __init__(self, simulation: Simulation, random: Random) -> None:
        self.names = simulation.names
        self.zones = simulation.zones
        self.request = simulation.request
        self.large_rows = LARGE_ROWS
        self.majority_timeout_seconds = simulation.config.limits.majority_timeout_seconds
        self._sim = simulation
        self._random = random
        self._aside: dict[str, SimulatedDisk] = {}

    def impair(self, impairments: Sequence[Impairment]) -> None:
        network = self._sim.network
        network.cut = {route for each in impairments if each.cut for route in each.routes}
        slowing = [each for each in impairments if not each.cut]
        network.extra_delay = partial(extra_delay, slowing, random=self._random)
        network.resume()

    def reset_connections(self, name: str) -> None:
        self._sim.network.reset(name)

    async def kill(self, names: Sequence[str], power_lost: bool) -> None:
        self._sim.crash(*[name for name in names if name in self.names], power_lost=power_lost)

    async def start(self, names: Sequence[str]) -> None:
        self._sim.start(*[name for name in names if name in self.names])

    def join(self, name: str) -> None:
        if self.zones:
            self.set_zone(name)
        self._sim.join(name)

    def set_zone(self, name: str) -> None:
        self.zones[name] = self._random.choice(ZONES)

    def retire(self, name: str) -> None:
        self.names.remove(name)
        if name in self._sim.processes:
            self._sim.crash(name)

    def pause(self, name: str, paused: bool) -> None:
        if name in self.names:
            (self._sim.freeze if paused else self._sim.thaw)(name)

    def skew_clock(self, name: str, seconds: float) -> None:
        self._sim.clock_skew_seconds[name] = seconds

    def set_disk_fault(self, name: str, fault: DiskFault | None) -> None:
        disk = self._sim.disks[name]
        disk.full, disk.failing = fault == "full", fault == "failing"
        disk.crowded = fault == "crowded"
        disk.extra_sync_seconds = self._random.choice(SLOW_SYNC_SECONDS) * (fault == "slow")

    def swap_directory(self, name: str, empty: bool) -> None:
        disks = self._sim.disks
        if empty:
            self._aside[name], disks[name] = disks[name], SimulatedDisk(self._random)
        else:
            disks[name].close()
            disks[name] = self._aside.pop(name)

    def damage(self, name: str, damage: DiskDamage) -> bool:
        def spoil(file: bytearray) -> None:
            offset, spoilt = damage.aimed_at(bytes(file))
            file[offset : offset + len(spoilt)] = spoilt

        disk = self._sim.disks[name]
        if name in self._sim.processes or not disk.durable:
            return False
        if damage.target == "wal" and damage.zeroes_a_block:
            disk.lose_last_sync()
        else:
            disk.damage(spoil)
        return True

    async def critical_moment(self) -> str | None:
        kind, end = self._random.choice(CRITICAL_MESSAGES), self._random.randrange(2)
        seen: asyncio.Future[str] = self._sim.scheduler.outside.create_future()

        def watch(source: str, target: str, message: messages.Message) -> bool:
            if isinstance(message, kind):
                fulfil(seen, (source, target)[end])
            return False

        hold = self._sim.network.hold(watch)
        with suppress(TimeoutError):
            await asyncio.wait_for(seen, CRITICAL_WAIT_SECONDS)
        self._sim.network.release(hold)
        return None if seen.cancelled() else seen.result()

    async def leftovers(self) -> list[str]:
        return leftovers(self._sim)
