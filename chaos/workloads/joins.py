"""Writes orders and their lines, while joins under every strategy add them up.

A customer's `spent` is always the sum of the lines of that customer's orders. To the checker each
customer is a register, whose version is the count of its changes.
"""

from typing import get_args

from quorlite.chaos.check.history import Read
from quorlite.chaos.workloads.attempts import Action, Attempt, Json, sql
from quorlite.chaos.workloads.workload import Workload, expect, write_register
from quorlite.protocol.answers.plan import Strategy

CUSTOMERS = range(4)


class Joins(Workload):
    """This workload checks that a join of three tables agrees with their running totals."""

    heavy = True

    def set_up(self) -> list[Json]:
        shop, rows = self.space, ", ".join(f"({c}, 0, 0, NULL)" for c in CUSTOMERS)
        return [
            sql(f"CREATE TABLE {shop}_customers (id INTEGER PRIMARY KEY, spent, revision, writer)"),
            sql(f"CREATE TABLE {shop}_orders (id INTEGER PRIMARY KEY, customer INT)"),
            sql(
                f"CREATE TABLE {shop}_lines (sale INT, line, amount, PRIMARY KEY (sale, line)) "
                "WITH (shard_key = 'sale')"
            ),
            sql(f"INSERT INTO {shop}_customers VALUES {rows}"),
        ]

    def tear_down(self) -> list[Json]:
        return [sql(f"DROP TABLE {self.space}_{t}") for t in ("customers", "orders", "lines")]

    def actions(self) -> list[Action]:
        return [self.order, self.order, self.cancel, self.read_all, self.read_all]

    async def order(self, attempt: Attempt) -> None:
        shop, customer, sale = self.space, self.random.choice(CUSTOMERS), next(self.numbers)
        amounts = [self.random.randint(1, 99) for _ in range(self.random.randint(1, 3))]
        lines = f"INSERT INTO {shop}_lines SELECT ?, key, value FROM json_each(?)"
        ops = [sql(f"INSERT INTO {shop}_orders VALUES (?, ?)", sale, customer)]
        await self._spend(attempt, customer, sum(amounts), [*ops, sql(lines, sale, str(amounts))])

    async def cancel(self, attempt: Attempt) -> None:
        shop, customer = self.space, self.random.choice(CUSTOMERS)
        oldest = f"SELECT id FROM {shop}_orders WHERE customer = ? ORDER BY id LIMIT 2"
        lines, _ = await attempt.run(
            [
                sql(
                    f"DELETE FROM {shop}_lines WHERE sale IN ({oldest}) RETURNING amount", customer
                ),
                sql(f"DELETE FROM {shop}_orders WHERE id IN ({oldest})", customer),
            ]
        )
        await self._spend(attempt, customer, -sum(amount for (amount,) in lines["rows"]), [])

    async def read_all(self, attempt: Attempt) -> None:
        shop, strategy = self.space, self.random.choice([None, *get_args(Strategy)])
        report = (
            f"SELECT c.id, c.revision, c.writer, c.spent, total(amount) FROM {shop}_customers c "
            f"LEFT JOIN {shop}_orders o ON o.customer = c.id "
            f"LEFT JOIN {shop}_lines ON sale = o.id GROUP BY c.id, c.revision, c.writer, c.spent"
        )
        orphans = (
            f"SELECT count(*) FROM {shop}_lines WHERE sale NOT IN (SELECT id FROM {shop}_orders)"
        )
        rows, stray = await attempt.read([sql(report, strategy=strategy), sql(orphans)])
        expect(attempt, f"the count of lines without an order in {shop}", stray["rows"][0][0], 0)
        expect(attempt, f"the count of customers in {shop}", len(rows["rows"]), len(CUSTOMERS))
        for customer, revision, writer, spent, total in rows["rows"]:
            expect(attempt, f"the sum of customer {customer}'s lines in {shop}", total, spent)
            attempt.steps.append(Read(f"{shop}/{customer}", writer, revision))

    async def _spend(self, attempt: Attempt, customer: int, amount: int, ops: list[Json]) -> None:
        register, writer = f"{self.space}/{customer}", next(self.numbers)
        update = (
            f"UPDATE {self.space}_customers SET spent = spent + ?, revision = revision + 1, "
            "writer = ? WHERE id = ? RETURNING revision"
        )
        ops = [*ops, sql(update, amount, writer, customer)]
        await write_register(attempt, register, writer, ops)
