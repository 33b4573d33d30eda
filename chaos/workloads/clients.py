"""Runs workloads as clients, and records what they see."""

import asyncio
from collections.abc import Callable, Sequence
from itertools import count
from random import Random

from quorlite.chaos.check.checker import Violation
from quorlite.chaos.check.history import Outcome, Transaction
from quorlite.chaos.workloads.attempts import REFUSALS, Action, Api, Attempt, Json
from quorlite.chaos.workloads.bank import Bank, SqlBank
from quorlite.chaos.workloads.bulk import BulkWrites
from quorlite.chaos.workloads.expiring import Expiring
from quorlite.chaos.workloads.families import Families
from quorlite.chaos.workloads.feeds import KeyFeed, TableFeed
from quorlite.chaos.workloads.ids import AutomaticIds
from quorlite.chaos.workloads.jobs import JobQueue
from quorlite.chaos.workloads.joins import Joins
from quorlite.chaos.workloads.key_leases import KeyLeases
from quorlite.chaos.workloads.lists import ListAppend, Ranges, SqlRanges
from quorlite.chaos.workloads.model import KeyOperations
from quorlite.chaos.workloads.predicates import Predicates
from quorlite.chaos.workloads.registers import Registers
from quorlite.chaos.workloads.unique import UniqueInserts
from quorlite.chaos.workloads.views import Views
from quorlite.chaos.workloads.workload import Workload
from quorlite.protocol.errors import OutcomeUnknown, QuorliteError

WORKLOADS: dict[str, type[Workload]] = {
    "append": ListAppend,
    "registers": Registers,
    "ranges": Ranges,
    "bank": Bank,
    "sql-ranges": SqlRanges,
    "sql-bank": SqlBank,
    "unique": UniqueInserts,
    "joins": Joins,
    "views": Views,
    "watch": KeyFeed,
    "sql-watch": TableFeed,
    "expiry": Expiring,
    "model": KeyOperations,
    "predicates": Predicates,
    "queue": JobQueue,
    "ids": AutomaticIds,
    "families": Families,
    "leases": KeyLeases,
    "bulk": BulkWrites,
}
# With every fault healed, a transaction gets this many tries.
TRIES_WITHOUT_FAULTS = 10
REFUSED_REST_SECONDS = 0.05
MOVE_ON_SECONDS = 0.2
MOST_UNANSWERED = 5
BURST, BURST_PROBABILITY = 4, 0.1


class Clients:
    """The clients of one cluster run the workloads' actions, and share one history."""

    def __init__(self, api: Api, random: Random) -> None:
        self.history: list[Transaction] = []
        self._api = api
        self._random = random
        self._numbers = count(1)
        self._now = asyncio.get_running_loop().time
        self._started = self._now()

    def elapsed(self) -> float:
        return self._now() - self._started

    def workload(self, name: str) -> Workload:
        space = f"{name.replace('-', '_')}{next(self._numbers)}"
        workload = WORKLOADS[name](space, self._random, self._numbers)
        workload.large_rows = self._api.large_rows
        return workload

    async def keep_running(
        self, actions: Sequence[Action], stop: asyncio.Event, rest: float
    ) -> None:
        """Act as one client, which rests for a mean of `rest` seconds between transactions."""
        running: list[asyncio.Future[Transaction]] = []
        try:
            while not stop.is_set():
                action, node = self._random.choice(actions), self._random.choice(self._api.names)
                # Requests that reach a node together share a commit.
                for _ in range(BURST if self._random.random() < BURST_PROBABILITY else 1):
                    running.append(asyncio.ensure_future(self.run(action, node)))
                # It does not wait long, or a fault would soon hold up every client and go untested.
                await asyncio.wait(running[-1:], timeout=MOVE_ON_SECONDS)
                if len(running) > MOST_UNANSWERED:
                    await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                errors = [task.result().error for task in running if task.done()]
                rest_seconds = max(rest, REFUSED_REST_SECONDS * any(errors))
                running = [task for task in running if not task.done()]
                await asyncio.sleep(rest_seconds * self._random.expovariate(1))
            await asyncio.gather(*running)
        finally:
            for task in running:
                task.cancel()

    async def must_run(self, action: Action) -> None:
        """Run an action until it commits, which it must soon do once no fault is left."""
        for _ in range(TRIES_WITHOUT_FAULTS):
            txn = await self.run(action, self._random.choice(self._api.names))
            if txn.outcome == "committed":
                return
            if txn.outcome == "unknown":
                break
        raise Violation(f"With no fault left, {txn.label} got {txn.error}.")

    async def must_commit(self, ops: list[Json]) -> None:
        async def housekeeping(attempt: Attempt) -> None:
            # A repeat waits for the first attempt, which may take longer than a lock's timeout.
            attempt.patient_repeats = TRIES_WITHOUT_FAULTS
            await attempt.commit(ops)

        await self.must_run(housekeeping)

    async def run(self, action: Action, node: str) -> Transaction:
        """Run an action once through a node, and wait for any rivals that it starts."""
        rivals: list[asyncio.Future[Transaction]] = []

        def start(rival: Action) -> None:
            via = self._random.choice(self._api.names)
            rivals.append(asyncio.ensure_future(self.run(rival, via)))

        try:
            txn = await self._record(action, node, start)
            await asyncio.gather(*rivals)
        finally:
            for task in rivals:
                task.cancel()
        return txn

    async def _record(
        self, action: Action, node: str, start: Callable[[Action], None]
    ) -> Transaction:
        """Run an action, and add it to the history."""
        number = next(self._numbers)
        attempt = Attempt(self._api, node, self._random, f"chaos-{number}", start)
        workload = getattr(action, "__self__", None)
        label = f"{getattr(workload, 'space', 'the')} {action.__name__} via {attempt.node}"
        began, error, validated = self.elapsed(), "", False
        outcome: Outcome = "committed"
        try:
            await action(attempt)
        except QuorliteError as failure:
            if not isinstance(failure, (*REFUSALS, OutcomeUnknown, *attempt.may_fail)):
                raise Violation(f"{label} got {failure.code}: {failure.message}") from failure
            outcome, error = "unknown" if attempt.in_doubt else "failed", failure.code
            validated = attempt.failure_validates and isinstance(failure, attempt.may_fail)
        steps, ended = attempt.steps, self.elapsed()
        txn = Transaction(number, began, ended, outcome, steps, label, error, validated)
        self.history.append(txn)
        return txn
