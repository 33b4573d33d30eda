"""Runs one round of chaos: workloads under faults, then healing, then the checks."""

import asyncio
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from random import Random

from quorlite.chaos.check.checker import Violation, check
from quorlite.chaos.faults.nemesis import FaultTarget, Nemesis
from quorlite.chaos.workloads.clients import Clients
from quorlite.protocol.errors import QuorliteError

# With every fault healed, nothing may take longer than this.
STUCK_SECONDS = 60
POLL_SECONDS = 0.25


@dataclass(frozen=True)
class Round:
    """A round says which workloads run under which faults, how hard and for how long."""

    workloads: Sequence[str]
    faults: Sequence[str]
    seconds: float
    clients: int
    # How many faults may overlap, and the mean rests of clients and of faults.
    concurrent_faults: int
    client_rest_seconds: float
    fault_rest_seconds: float


class Trial:
    """A trial runs rounds on one cluster, and raises a Violation if a guarantee is broken."""

    def __init__(self, target: FaultTarget, random: Random) -> None:
        self.clients = Clients(target, random)
        self.nemesis = Nemesis(target, random, self.clients.elapsed)
        self.target = target

    async def play(self, plan: Round, tidy: bool = False) -> None:
        """Run one round and check it. With `tidy`, drop the workloads' data afterwards."""
        clients, stop = self.clients, asyncio.Event()
        first = len(clients.history)
        workloads = [clients.workload(name) for name in plan.workloads]
        await clients.must_commit([op for workload in workloads for op in workload.set_up()])
        actions = [action for workload in workloads for action in workload.actions()]
        until = clients.elapsed() + plan.seconds
        running = [
            asyncio.ensure_future(clients.keep_running(actions, stop, plan.client_rest_seconds))
            for _ in range(plan.clients)
        ]
        striking = asyncio.gather(
            asyncio.sleep(plan.seconds),
            *(
                self.nemesis.keep_striking(plan.faults, until, plan.fault_rest_seconds)
                for _ in range(plan.concurrent_faults if plan.faults else 0)
            ),
        )
        try:
            await striking
            stop.set()
            await self._in_time(asyncio.gather(*running), "A request")
        finally:
            for task in running:
                task.cancel()
        await self.settle()
        for workload in workloads:
            await clients.must_run(workload.read_all)
        check(clients.history[first:])
        if tidy:
            await clients.must_commit([op for workload in workloads for op in workload.tear_down()])

    async def settle(self) -> None:
        """Wait until every node commits, no lock, doubt or loss is left, and replicas agree."""
        give_up = self.clients.elapsed() + STUCK_SECONDS
        for look in (self._unhealthy, self.target.leftovers):
            while found := "; ".join((await look())[:5]):
                if self.clients.elapsed() > give_up:
                    raise Violation(f"{STUCK_SECONDS} s after the last fault, {found}.")
                await asyncio.sleep(POLL_SECONDS)

    async def _unhealthy(self) -> list[str]:
        found = []
        for name in self.target.names:
            try:
                await self.target.request(name, "PUT", f"/v1/kv/progress/{name}", b"1")
            except QuorliteError as failure:
                found.append(f"{name} cannot commit ({failure.message})")
                continue
            with suppress(QuorliteError):
                if (status := await self.target.request(name, "GET", "/v1/status"))["damaged"]:
                    found.append(f"{name} reports a loss ({' '.join(status['problems'])})")
        return found

    @staticmethod
    async def _in_time(work: Awaitable[object], what: str) -> None:
        try:
            await asyncio.wait_for(work, STUCK_SECONDS)
        except TimeoutError:
            raise Violation(f"{what} was stuck {STUCK_SECONDS} s after the last fault.") from None
