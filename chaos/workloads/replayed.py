"""Records the transactions of a workload that is judged by a replay on a model."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from random import Random

from quorlite.chaos.check.replay import Model, Record, replay
from quorlite.chaos.workloads.attempts import Attempt, Json, put
from quorlite.chaos.workloads.workload import Workload
from quorlite.protocol.errors import CheckFailed, LockNotAvailable, QuorliteError


class ReplayedWorkload(Workload):
    """This kind of workload keeps every operation and result, and a receipt for each commit."""

    def __init__(self, space: str, random: Random, numbers: Iterator[int]) -> None:
        super().__init__(space, random, numbers)
        self.records: list[Record] = []
        # Events are counted and not timed, so that no two have the same moment.
        self.moments = count()

    @contextmanager
    def recorded(self, attempt: Attempt) -> Iterator[Record]:
        """Record one transaction, with the error that ends it."""
        self.records.append(record := Record(next(self.moments)))
        try:
            yield record
        except QuorliteError as failure:
            record.error, record.refused = failure.code, not attempt.in_doubt
            record.validated = isinstance(failure, CheckFailed)
            raise
        finally:
            record.ended = next(self.moments)

    @staticmethod
    async def run(attempt: Attempt, record: Record, ops: list[Json], **mode: bool) -> None:
        """Run operations in a transaction, which is begun in this mode if it is not yet open."""
        record.ops += ops
        record.results += await attempt.run(ops, **mode)

    async def run_without_waiting(self, attempt: Attempt, record: Record, query: Json) -> None:
        """Run a query FOR UPDATE NOWAIT. If it meets a lock, run it again, and wait this time."""
        # A transaction whose first request fails is not left open.
        await attempt.run([])
        try:
            record.results += await attempt.run([query | {"sql": f"{query['sql']} NOWAIT"}])
            record.ops.append(query)
        except LockNotAvailable:
            await self.run(attempt, record, [query])

    async def commit(self, attempt: Attempt, record: Record, ops: list[Json]) -> None:
        """End a transaction with these operations, and note the version that it is told."""
        record.ops += ops
        answer = await attempt.commit(ops)
        record.results += answer["results"]
        record.version = answer["version"]

    async def commit_with_receipt(self, attempt: Attempt, ops: list[Json]) -> None:
        """Record and run a transaction that writes, in one request."""
        with self.recorded(attempt) as record:
            await self.commit(attempt, record, [*ops, self.receipt(record)])

    def receipt(self, record: Record) -> Json:
        """Return the operation that writes a transaction's receipt."""
        record.receipt = f"{self.space}/receipt/{next(self.numbers)}"
        return put(record.receipt, 1)

    async def judge(self, attempt: Attempt, model: Model) -> None:
        """Read the receipts, and replay every recorded transaction on an empty model."""
        items = (await attempt.pages(f"{self.space}/receipt/", 1000))["items"]
        replay(self.records, {item["key"]: item["version"] for item in items}, model)
