"""Runs a job queue, whose workers each claim the first pending jobs of an index.

A replay on one SQLite checks that no job is claimed twice, and that a worker which waits for locks
gets the very first. One that skips locked rows may get any pending jobs, so its search is replayed
with the further condition that the job is one of those that it got.
"""

from collections import defaultdict
from collections.abc import Iterator
from random import Random

from quorlite.chaos.check.replay import Record
from quorlite.chaos.check.sql_model import SqlModel
from quorlite.chaos.workloads.attempts import Action, Attempt, Json, search_strategy, sql
from quorlite.chaos.workloads.replayed import ReplayedWorkload
from quorlite.protocol.errors import LockNotAvailable

PENDING = "state = 'pending'"
SKIPPING = " FOR UPDATE SKIP LOCKED"
LOCKING = ("", " FOR UPDATE", SKIPPING, SKIPPING, SKIPPING)
INDEXES = ("(state, due)", f"(due) WHERE {PENDING}")
FIRST_JOBS = 12


class JobQueue(ReplayedWorkload):
    """This workload checks that each job is claimed once, with every way of locking it."""

    heavy = True

    def __init__(self, space: str, random: Random, numbers: Iterator[int]) -> None:
        super().__init__(space, random, numbers)
        self._jobs: list[int] = []
        # Each transaction that skips locked rows, with its worker.
        self._skipping: list[tuple[Record, int]] = []
        self._set_up = [
            sql(f"CREATE TABLE {space} (id INTEGER PRIMARY KEY, state, due, worker, claims)"),
            sql(f"CREATE INDEX {space}_index ON {space} {random.choice(INDEXES)}"),
            self._insert(FIRST_JOBS),
        ]

    def set_up(self) -> list[Json]:
        return self._set_up

    def tear_down(self) -> list[Json]:
        return [sql(f"DROP TABLE {self.space}"), *super().tear_down()]

    def actions(self) -> list[Action]:
        claims = [self.claim, self.claim, self.claim, self.find_and_claim, self.find_and_claim]
        return [*claims, self.enqueue, self.enqueue, self.enqueue, self.reschedule_or_cancel]

    async def enqueue(self, attempt: Attempt) -> None:
        await self.commit_with_receipt(attempt, [self._insert(self.random.choice((1, 1, 4)))])

    async def reschedule_or_cancel(self, attempt: Attempt) -> None:
        job = self.random.choice(self._jobs[-FIRST_JOBS:])
        move = f"UPDATE {self.space} SET due = ? WHERE id = ?"
        cancel = sql(f"DELETE FROM {self.space} WHERE id = ? AND {PENDING}", job)
        write = cancel if self.random.random() < 0.3 else sql(move, self._due(), job)
        await self.commit_with_receipt(attempt, [write])

    async def claim(self, attempt: Attempt) -> None:
        """Claim jobs in one statement."""
        locking, worker = self.random.choice((*LOCKING, " FOR UPDATE NOWAIT")), next(self.numbers)
        update = self._sql(self._update(f"id IN ({self._first(locking)})"), worker)
        attempt.may_fail = (LockNotAvailable,) if "NOWAIT" in locking else ()
        with self.recorded(attempt) as record:
            self._note_worker(record, worker, locking)
            await self.commit(attempt, record, [update, self.receipt(record)])

    async def find_and_claim(self, attempt: Attempt) -> None:
        """Find jobs, and claim them by key in a later request."""
        locking, worker = self.random.choice(LOCKING), next(self.numbers)
        with self.recorded(attempt) as record:
            self._note_worker(record, worker, locking)
            query = self._sql(self._first(locking))
            if locking == " FOR UPDATE" and self.random.random() < 0.5:
                await self.run_without_waiting(attempt, record, query)
            else:
                await self.run(attempt, record, [query], deferred=self.random.random() < 0.3)
            await attempt.think()
            update = self._update("id = ?")
            claims = [sql(update, worker, job) for (job,) in record.results[0]["rows"]]
            await self.commit(attempt, record, [*claims, self.receipt(record)])

    async def read_all(self, attempt: Attempt) -> None:
        with self.recorded(attempt) as last:
            await self.commit(attempt, last, [sql(f"SELECT * FROM {self.space}")])
        claimed = defaultdict(list)
        for job, _, _, worker, _ in last.results[0]["rows"]:
            claimed[worker].append(job)
        for record, worker in self._skipping:
            # The table tells what a worker got even if its answer was lost.
            jobs = [row[0] for row in record.results[0]["rows"]] if record.results else None
            _restrict(record, claimed[worker] if jobs is None else jobs)
        self._skipping.clear()
        await self.judge(attempt, SqlModel(self._set_up))

    def _note_worker(self, record: Record, worker: int, locking: str) -> None:
        if locking == SKIPPING:
            self._skipping.append((record, worker))

    def _first(self, locking: str) -> str:
        limit = self.random.choice((1, 1, 1, 3))
        return (
            f"SELECT id FROM {self.space} WHERE {PENDING} ORDER BY due, id LIMIT {limit}{locking}"
        )

    def _update(self, where: str) -> str:
        changes = "state = 'claimed', worker = ?, claims = claims + 1"
        return f"UPDATE {self.space} SET {changes} WHERE {where} RETURNING id"

    def _insert(self, count: int) -> Json:
        self._jobs += (jobs := [next(self.numbers) for _ in range(count)])
        rows = ", ".join(["(?, 'pending', ?, NULL, 0)"] * count)
        values = [value for job in jobs for value in (job, self._due())]
        return sql(f"INSERT INTO {self.space} VALUES {rows}", *values)

    def _due(self) -> int:
        return self.random.randrange(20)

    def _sql(self, text: str, *params: Json) -> Json:
        return sql(text, *params, strategy=search_strategy(self.random))


def _restrict(record: Record, jobs: list[int]) -> None:
    """Make a search that skipped locked rows one that only these jobs can match."""
    only = f"WHERE {PENDING} AND id IN ({', '.join(map(str, jobs))})"
    search = record.ops[0]
    search["sql"] = search["sql"].replace(SKIPPING, "").replace(f"WHERE {PENDING}", only)
