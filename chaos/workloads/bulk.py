"""Rewrites every row of a table that is too large for a transaction, beside writes of single rows.

Each large write gives all the rows its stamp, so a reader must find just one. To the checker that
stamp is a register, and so are a few rows, whose own writes a copy of the table must not lose.
"""

from quorlite.chaos.check.history import Read
from quorlite.chaos.workloads.attempts import Action, Attempt, Json, sql
from quorlite.chaos.workloads.workload import Workload, expect, write_register

REGISTERS = range(1, 5)
COLUMNS = "id INTEGER PRIMARY KEY, code UNIQUE, generation, stamp, revision, writer"


class BulkWrites(Workload):
    """This workload checks that a large write commits whole or not at all, and loses no other."""

    heavy = may_spill = True

    def set_up(self) -> list[Json]:
        numbers = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < ?)"
        rows = "SELECT i, i, 0, NULL, 0, NULL FROM n"
        return [
            sql(f"CREATE TABLE {self.space} ({COLUMNS})"),
            sql(f"{numbers} INSERT INTO {self.space} {rows}", self.large_rows),
        ]

    def tear_down(self) -> list[Json]:
        return [sql(f"DROP TABLE {self.space}")]

    def actions(self) -> list[Action]:
        small = [self.update_one, self.update_one, self.read_one, self.read_one, self.read_all]
        # The larger the table, the longer each large write keeps the small ones waiting.
        return [self.rewrite, *small * (1 + self.large_rows // 500)]

    async def update_one(self, attempt: Attempt) -> None:
        number, writer = self.random.choice(REGISTERS), next(self.numbers)
        statement = (
            f"UPDATE {self.space} SET revision = revision + 1, writer = ? WHERE id = ? "
            "RETURNING revision"
        )
        ops = [sql(statement, writer, number)]
        await write_register(attempt, f"{self.space}/{number}", writer, ops)

    async def read_one(self, attempt: Attempt) -> None:
        """Read a row through its unique value, which each large write changes."""
        number = self.random.choice(REGISTERS)
        code = f"(SELECT generation * {self.large_rows} + ?1 FROM {self.space} WHERE id = ?1)"
        query = (
            f"SELECT id, writer, revision, stamp, generation FROM {self.space} WHERE code = {code}"
        )
        [result] = await attempt.read([sql(query, number)])
        expect(attempt, "the row with a code", [row[0] for row in result["rows"]], [number])
        [[_, writer, revision, stamp, generation]] = result["rows"]
        attempt.steps = [
            Read(f"{self.space}/{number}", writer, revision),
            Read(f"{self.space}/stamp", stamp, generation),
        ]

    async def rewrite(self, attempt: Attempt) -> None:
        stamp = next(self.numbers)
        ops, look = (
            self._large_write(stamp),
            sql(f"SELECT generation FROM {self.space} WHERE id = 1"),
        )
        attempt.start_rival(self.update_one)
        if self.random.random() < 0.4:
            undone = [sql("SAVEPOINT s"), sql(f"DELETE FROM {self.space}"), sql("ROLLBACK TO s")]
            await attempt.run([*undone * (self.random.random() < 0.3), *ops])
            await attempt.think()
            ops = []
        await write_register(attempt, f"{self.space}/stamp", stamp, [*ops, look])

    async def read_all(self, attempt: Attempt) -> None:
        kinds = (
            f"SELECT stamp, generation, count(*), sum(code - id) FROM {self.space} GROUP BY 1, 2"
        )
        registers = f"SELECT id, writer, revision FROM {self.space} WHERE id < {REGISTERS.stop}"
        found, rows = (each["rows"] for each in await attempt.read([sql(kinds), sql(registers)]))
        stamp, generation = found[0][:2] if found else (None, 0)
        whole = [[stamp, generation, self.large_rows, generation * self.large_rows**2]]
        expect(attempt, f"each generation of {self.space}", found, whole)
        attempt.steps = [Read(f"{self.space}/stamp", stamp, generation)]
        attempt.steps += [Read(f"{self.space}/{n}", writer, count) for n, writer, count in rows]

    def _large_write(self, stamp: int) -> list[Json]:
        """Return an update, a rebuild or a refill, which all have the same effect."""
        table, copy = self.space, f"{self.space}_copy"
        code = f"code + {self.large_rows}"
        renewed = f"SELECT id, {code}, generation + 1, {stamp}, revision, writer FROM {table}"
        ways = [
            [f"UPDATE {table} SET code = {code}, generation = generation + 1, stamp = {stamp}"],
            [
                f"CREATE TABLE {copy} ({COLUMNS})",
                f"INSERT INTO {copy} {renewed}",
                f"DROP TABLE {table}",
                f"ALTER TABLE {copy} RENAME TO {table}",
            ],
            [
                f"CREATE TABLE {copy} AS {renewed}",
                f"DELETE FROM {table}",
                f"INSERT INTO {table} SELECT * FROM {copy}",
                f"DROP TABLE {copy}",
            ],
        ]
        return list(map(sql, self.random.choice(ways)))
