"""One round of chaos: workloads under faults, then healing, then proof that all is well."""

import asyncio
import json
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from random import Random

from quorlite.chaos.attempts import Attempt
from quorlite.chaos.checker import Violation, check
from quorlite.chaos.clients import Clients
from quorlite.chaos.faults import Episode, Ground, Impairment, Nemesis, between
from quorlite.chaos.workload import expect
from quorlite.protocol.errors import NotFound, OutcomeUnknown, QuorliteError, Unavailable

# With every fault healed, nothing may take longer than this.
STUCK_SECONDS = 60
POLL_SECONDS = 0.25
# A cut-off node first has to notice, and a busy machine adds to that.
REFUSAL_SLACK_SECONDS = 1.5


@dataclass(frozen=True)
class Round:
    workloads: Sequence[str]
    faults: Sequence[str]
    seconds: float
    clients: int
    # How many faults may overlap, and the mean rests of clients and of faults.
    troublemakers: int
    client_rest_seconds: float
    fault_rest_seconds: float


class Trial:
    """Any method raises a Violation if a promise is broken."""

    def __init__(self, ground: Ground, random: Random) -> None:
        self.clients = Clients(ground, random)
        self.nemesis = Nemesis(ground, random, self.clients.elapsed)
        self._ground = ground
        self._random = random

    async def play(self, plan: Round, tidy: bool = False) -> None:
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
                for _ in range(plan.troublemakers if plan.faults else 0)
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
        """Every node commits again, no lock or doubt is left, and replicas are equal."""
        give_up = self.clients.elapsed() + STUCK_SECONDS
        for look in (self._unhealthy, self._ground.leftovers):
            while found := "; ".join((await look())[:5]):
                if self.clients.elapsed() > give_up:
                    raise Violation(f"{STUCK_SECONDS} s after the last fault, {found}.")
                await asyncio.sleep(POLL_SECONDS)

    async def drill(self) -> None:
        """Cut one node off. It must refuse in time yet serve stale reads, and the rest commit."""
        ground, began = self._ground, self.clients.elapsed()
        cut_off, other = self._random.sample(ground.names, 2)
        key = await self._key_on(cut_off)

        async def put(name: str, value: str) -> None:
            await ground.request(name, "PUT", key, json.dumps(value).encode())

        await put(other, "before")
        await self.settle()
        async with self.nemesis.impaired(Impairment(between([cut_off], ground.names), cut=True)):
            try:
                await put(other, "during")
                stale = await ground.request(cut_off, "GET", key + "?consistency=stale")
            except QuorliteError as failure:
                raise Violation(f"With only {cut_off} cut off: {failure.message}") from None
            probe = Attempt(ground, self._random, "")
            probe.node = cut_off
            expect(probe, "a stale read in the minority", stale["value"], "before")
            await asyncio.gather(
                self._refused(put(cut_off, "never")),
                self._refused(ground.request(cut_off, "GET", key)),
            )
        self.nemesis.episodes.append(Episode("drill", [cut_off], began, self.clients.elapsed()))
        await self.settle()
        expect(
            probe,
            "the value after healing",
            (await ground.request(cut_off, "GET", key))["value"],
            "during",
        )

    async def _key_on(self, name: str) -> str:
        while True:
            key = f"drill{self._random.getrandbits(32)}"
            if (
                name
                in (await self._ground.request(name, "GET", f"/v1/locate?key={key}"))["replicas"]
            ):
                return f"/v1/kv/{key}"

    async def _refused(self, request: Awaitable[object]) -> None:
        seconds = self._ground.majority_timeout_seconds + REFUSAL_SLACK_SECONDS
        try:
            await asyncio.wait_for(request, seconds)
        except Unavailable:
            return
        except (TimeoutError, NotFound, OutcomeUnknown):
            pass
        raise Violation(f"A node in the minority did not refuse a request within {seconds:g} s.")

    async def _unhealthy(self) -> list[str]:
        found = []
        for name in self._ground.names:
            try:
                await self._ground.request(name, "PUT", f"/v1/kv/progress/{name}", b"1")
            except QuorliteError as failure:
                found.append(f"{name} cannot commit ({failure.message})")
        return found

    @staticmethod
    async def _in_time(work: Awaitable[object], what: str) -> None:
        try:
            await asyncio.wait_for(work, STUCK_SECONDS)
        except TimeoutError:
            raise Violation(f"{what} was stuck {STUCK_SECONDS} s after the last fault.") from None
