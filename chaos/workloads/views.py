"""Changes rows under materialized views, while one view is made and dropped and REINDEX runs.

Whoever reads a view and its query together must find the same rows. To the checker each row that is
never deleted is a register, so that a view cannot agree with its table by both losing a write.
"""

from quorlite.chaos.check.history import Read
from quorlite.chaos.workloads.attempts import Action, Attempt, Json, sql
from quorlite.chaos.workloads.workload import Workload, expect, write_register
from quorlite.protocol.errors import ConstraintViolation

REGISTERS = range(4)
PASSING_ROWS = range(10, 40)
GROUPS = (None, 0, 1, 2)
# A few of these fill a group's row, and the rest then go to the hidden table.
LABEL_CHARACTERS = 200


class Views(Workload):
    """This workload checks that each materialized view equals its query."""

    heavy = may_spill = True

    def set_up(self) -> list[Json]:
        rows = ", ".join(f"({number}, 0, 0, NULL, 0, NULL)" for number in REGISTERS)
        columns = "id INTEGER PRIMARY KEY, kind, amount, label, revision, writer"
        return [
            sql(f"CREATE TABLE {self.space} ({columns})"),
            sql(f"INSERT INTO {self.space} VALUES {rows}"),
            sql(self._creation("kinds")),
        ]

    def tear_down(self) -> list[Json]:
        drops = [sql(f"DROP MATERIALIZED VIEW IF EXISTS {self.space}_{v}") for v in self._queries]
        return [*drops, sql(f"DROP TABLE {self.space}")]

    def actions(self) -> list[Action]:
        writes = [self.update, self.update, self.update, self.churn, self.churn, self.churn]
        usual = [*writes, self.write_and_look, self.read_all, self.read_all, self.make_or_drop]
        return [*usual, *usual, self.reindex]

    @property
    def _queries(self) -> dict[str, str]:
        return {
            "kinds": "SELECT kind, count(*), sum(amount), avg(amount), min(label), max(label), "
            f"count(DISTINCT label) FROM {self.space} WHERE amount >= 0 GROUP BY kind",
            "whole": f"SELECT count(label), sum(revision), min(amount), max(label) "
            f"FROM {self.space}",
        }

    async def update(self, attempt: Attempt) -> None:
        """Update one row by its key, which is small enough to commit in a convoy."""
        number, writer = self.random.choice(REGISTERS), next(self.numbers)
        statement = (
            f"UPDATE {self.space} SET kind = ?, amount = ?, label = ?, "
            "revision = revision + 1, writer = ? WHERE id = ? RETURNING revision"
        )
        ops = [sql(statement, *self._values(), writer, number)]
        await write_register(attempt, f"{self.space}/{number}", writer, ops)

    async def churn(self, attempt: Attempt) -> None:
        attempt.may_fail = (ConstraintViolation,)
        await attempt.commit([self._write() for _ in range(self.random.randint(1, 2))])

    async def write_and_look(self, attempt: Attempt) -> None:
        attempt.may_fail = (ConstraintViolation,)
        await attempt.run([self._write()])
        await attempt.think()
        answer = await attempt.commit([*self._both("kinds"), self._write()])
        self._compare(attempt, "kinds", answer["results"][:2])

    async def make_or_drop(self, attempt: Attempt) -> None:
        drop = f"DROP MATERIALIZED VIEW IF EXISTS {self.space}_whole"
        await attempt.commit([sql(drop if self.random.random() < 0.3 else self._creation("whole"))])

    async def reindex(self, attempt: Attempt) -> None:
        attempt.may_fail = (ConstraintViolation,)
        await attempt.commit([sql(f"REINDEX {self.space}"), self._write()])

    async def read_all(self, attempt: Attempt) -> None:
        registers = f"SELECT id, writer, revision FROM {self.space} WHERE id < {len(REGISTERS)}"
        exists = sql("SELECT 1 FROM sqlite_master WHERE name = ?", f"{self.space}_whole")
        read_only = self.random.random() < 0.7
        found, rows, *kinds = await attempt.run(
            [exists, sql(registers), *self._both("kinds")], read_only
        )
        await attempt.think()
        whole = await attempt.run(self._both("whole")) if found["rows"] else None
        await attempt.commit()
        self._compare(attempt, "kinds", kinds)
        if whole:
            self._compare(attempt, "whole", whole)
        attempt.steps += [
            Read(f"{self.space}/{n}", writer, revision) for n, writer, revision in rows["rows"]
        ]

    def _creation(self, view: str) -> str:
        name = f"{self.space}_{view}"
        return f"CREATE MATERIALIZED VIEW IF NOT EXISTS {name} AS {self._queries[view]}"

    def _both(self, view: str) -> list[Json]:
        queries = (f"SELECT * FROM {self.space}_{view}", self._queries[view])
        return [sql(f"{query} ORDER BY 1") for query in queries]

    def _compare(self, attempt: Attempt, view: str, results: list[Json]) -> None:
        # They are compared as text, in which 1 and 1.0 differ.
        kept, computed = (
            repr(result["rows"]).replace("." * LABEL_CHARACTERS, "") for result in results
        )
        expect(attempt, f"the view {self.space}_{view}", kept, computed)

    def _values(self) -> list[Json]:
        amount = self.random.choice((self.random.randint(-2, 9), self.random.randint(0, 9) + 0.25))
        label = f"{self.random.randrange(50):02}" + "." * LABEL_CHARACTERS
        return [self.random.choice(GROUPS), amount, label]

    def _write(self) -> Json:
        table, numbers = self.space, self.random.sample(PASSING_ROWS, self.random.choice((1, 8)))
        rows = f"INTO {table} VALUES " + ", ".join(["(?, ?, ?, ?, 0, NULL)"] * len(numbers))
        values = [value for number in numbers for value in (number, *self._values())]
        passing = f"id >= {PASSING_ROWS.start} AND kind IS ?"
        return self.random.choice(
            [
                sql(f"INSERT {rows}", *values),
                sql(f"REPLACE {rows}", *values),
                sql(f"INSERT {rows} ON CONFLICT DO UPDATE SET label = excluded.label", *values),
                sql(f"DELETE FROM {table} WHERE id IN ({', '.join(map(str, numbers))})"),
                sql(f"DELETE FROM {table} WHERE {passing}", values[1]),
            ]
        )
