"""Inserts rows with automatic ids, while others are given ids by hand, deleted or rolled back."""

from collections.abc import Iterator
from random import Random

from quorlite.chaos.check.checker import Violation
from quorlite.chaos.workloads.attempts import Action, Attempt, Json, sql
from quorlite.chaos.workloads.workload import Workload, expect
from quorlite.protocol.errors import ConstraintViolation

MOST_ROWS = 3
# An id given by hand is at most this far above the highest, so that it races with automatic ones.
FARTHEST_BY_HAND = 6


class AutomaticIds(Workload):
    """This workload checks that automatic ids follow real time, and that none is used twice."""

    heavy = True

    def __init__(self, space: str, random: Random, numbers: Iterator[int]) -> None:
        super().__init__(space, random, numbers)
        self._counted, self._hidden = f"{space}_counted", f"{space}_hidden"
        # These have the acknowledged ids of each table: the highest, and all automatic ones.
        self._highest = dict.fromkeys((self._counted, self._hidden), 0)
        self._automatic: dict[str, set[int]] = {table: set() for table in self._highest}

    def set_up(self) -> list[Json]:
        return [
            sql(f"CREATE TABLE {self._counted} (id INTEGER PRIMARY KEY AUTOINCREMENT, token)"),
            # No key of this one would show two rows with one rowid.
            sql(f"CREATE TABLE {self._hidden} (token TEXT PRIMARY KEY)"),
        ]

    def tear_down(self) -> list[Json]:
        return [sql(f"DROP TABLE {table}") for table in self._highest]

    def actions(self) -> list[Action]:
        inserts = [self.insert, self.insert, self.insert, self.insert_slowly]
        return [*inserts, self.give_by_hand, self.delete_newest, self.read_all]

    async def insert(self, attempt: Attempt) -> None:
        table = self.random.choice(list(self._highest))
        before = self._highest[table]
        answer = await attempt.commit([self._insert(table)])
        self._check(attempt, table, before, answer["results"][0])

    async def insert_slowly(self, attempt: Attempt) -> None:
        """Hold ids in an open transaction, and perhaps give them back."""
        table, made = self.random.choice(list(self._highest)), []
        for _ in range(self.random.randint(1, 2)):
            before = self._highest[table]
            made += [(before, result) for result in await attempt.run([self._insert(table)])]
            await attempt.think()
        if self.random.random() < 0.4:
            await attempt.rollback()
            return
        await attempt.commit()
        for before, result in made:
            self._check(attempt, table, before, result)

    async def give_by_hand(self, attempt: Attempt) -> None:
        table = self._counted
        given = self._highest[table] + self.random.randint(1, FARTHEST_BY_HAND)
        statement = self.random.choice(
            (
                f"INSERT INTO {table} (id) VALUES (?)",
                f"UPDATE {table} SET id = ? WHERE id = {self._highest[table]}",
            )
        )
        attempt.may_fail = (ConstraintViolation,)
        if (await attempt.commit([sql(statement, given)]))["results"][0]["changes"]:
            self._highest[table] = max(self._highest[table], given)

    async def delete_newest(self, attempt: Attempt) -> None:
        newest = self._highest[self._counted]
        await attempt.commit([sql(f"DELETE FROM {self._counted} WHERE id = ?", newest)])

    async def read_all(self, attempt: Attempt) -> None:
        before = self._highest[self._counted]
        rowids, sequence = await attempt.read(
            [
                sql(f"SELECT rowid FROM {self._hidden} ORDER BY 1", strategy="ship"),
                sql("SELECT total(seq) FROM sqlite_sequence WHERE name = ?", self._counted),
            ]
        )
        listed = [rowid for (rowid,) in rowids["rows"]]
        expect(attempt, f"the list of rowids in {self._hidden}", listed, sorted(set(listed)))
        if (shown := sequence["rows"][0][0]) < before:
            raise Violation(f"Through {attempt.node}, sqlite_sequence had {shown} after {before}.")

    def _insert(self, table: str) -> Json:
        tokens = [next(self.numbers) for _ in range(self.random.randint(1, MOST_ROWS))]
        rows = ", ".join(["(?)"] * len(tokens))
        return sql(f"INSERT INTO {table} (token) VALUES {rows}", *tokens)

    def _check(self, attempt: Attempt, table: str, before: int, result: Json) -> None:
        """Check the ids of a committed insert, given the highest acknowledged before it began."""
        last = result["last_insert_id"]
        ids = range(last - result["changes"] + 1, last + 1)
        if ids.start <= before:
            raise Violation(
                f"Through {attempt.node}, an insert into {table} got the id {ids.start}, though it "
                f"began after {before} had been committed."
            )
        if repeated := self._automatic[table].intersection(ids):
            raise Violation(f"Through {attempt.node}, {table} gave the id {min(repeated)} again.")
        self._automatic[table].update(ids)
        self._highest[table] = max(self._highest[table], last)
