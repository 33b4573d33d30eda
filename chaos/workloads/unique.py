"""Makes inserts compete for unique values, while columns and indexes come and go.

To the checker each email is a list, which an insert finds empty and then adds its token to.
Other rows change seats, while a unique index and a CHECK on those are added under them.
"""

import asyncio
import json
from collections.abc import Iterator
from itertools import islice
from random import Random

from quorlite.chaos.check.history import Append, ReadList
from quorlite.chaos.workloads.attempts import Action, Attempt, Json, sql
from quorlite.chaos.workloads.workload import Workload, expect
from quorlite.protocol.errors import ConstraintViolation, SqlError

TRIES_PER_EMAIL = 3
EMAILS_IN_USE = 4
BADGES = 6
SEATED_ROWS = 10
# So many writers race each build, and start after about so long.
RIVALS, RIVAL_SECONDS = 3, (0, 0.003, 0.01, 0.03, 0.1)
# Any number of rows may want these seats, and the CHECK forbids the second.
SHARED_SEATS = (-1, -1, -2)


class UniqueInserts(Workload):
    """This workload checks that unique values stay unique and rows fit their schema."""

    heavy = True

    def __init__(self, space: str, random: Random, numbers: Iterator[int]) -> None:
        super().__init__(space, random, numbers)
        self._tries = 0
        # The emails that an error has called taken. No row is ever deleted, so they stay taken.
        self._taken: set[str] = set()

    def set_up(self) -> list[Json]:
        columns = "id INTEGER PRIMARY KEY, email TEXT UNIQUE, token, badge, seat"
        seated = ", ".join(f"({n}, {next(self.numbers)})" for n in range(1, SEATED_ROWS + 1))
        return [
            sql(f"CREATE TABLE {self.space} ({columns})"),
            sql(f"INSERT INTO {self.space} (id, seat) VALUES {seated}"),
        ]

    def tear_down(self) -> list[Json]:
        return [sql(f"DROP TABLE {self.space}")]

    def actions(self) -> list[Action]:
        inserts = [self.insert, self.insert, self.insert, self.insert]
        seats = [self.reseat, self.constrain_seats, self.constrain_seats]
        return [*inserts, *seats, self.look_up, self.move, self.inspect, self.change_schema]

    async def insert(self, attempt: Attempt) -> None:
        self._tries += 1
        email, token = self._email(), next(self.numbers)
        attempt.steps = [ReadList(email, ()), Append(email, token)]
        statement = f"INSERT INTO {self.space} (email, token, badge) VALUES (?, ?, ?)"
        if self.random.random() < 0.5:
            statement += " ON CONFLICT (email) DO UPDATE SET token = token"
        badge = self.random.choice([None, self.random.randrange(BADGES)])
        if badge is not None or "CONFLICT" not in statement:
            attempt.may_fail = (ConstraintViolation,)
        insert = sql(statement + " RETURNING token", email, token, badge)
        try:
            answer = await attempt.commit([insert])
        except ConstraintViolation:
            if badge is None:
                self._taken.add(email)
            raise
        ((owner,),) = answer["results"][0]["rows"]
        if owner != token:
            attempt.steps = [ReadList(email, (owner,))]

    async def look_up(self, attempt: Attempt) -> None:
        email = self._email()
        (found,) = await attempt.read(
            [sql(f"SELECT token FROM {self.space} WHERE email = ?", email)]
        )
        attempt.steps.append(ReadList(email, tuple(token for (token,) in found["rows"])))

    async def move(self, attempt: Attempt) -> None:
        """Move a row to another shard by changing its key. Its unique values must follow."""
        statement = f"UPDATE {self.space} SET id = ? WHERE email = ?"
        await attempt.commit([sql(statement, -next(self.numbers), self._email())])

    async def reseat(self, attempt: Attempt) -> None:
        await asyncio.sleep(self.random.choice(RIVAL_SECONDS))
        row = self.random.randint(1, SEATED_ROWS)
        seat = self.random.choice([*SHARED_SEATS, None, *islice(self.numbers, 10)])
        attempt.may_fail = (ConstraintViolation,)
        await attempt.commit([sql(f"UPDATE {self.space} SET seat = ? WHERE id = ?", seat, row)])

    async def constrain_seats(self, attempt: Attempt) -> None:
        """Add a constraint while rivals write, or check one that is there and drop it."""
        table = self.space
        name = f"{table}_seat"
        adding, dropping = f"CREATE UNIQUE INDEX {name} ON {table} (seat)", f"DROP INDEX {name}"
        if self.random.random() < 0.25:
            name = f"{table}_allowed"
            adding = f"ALTER TABLE {table} ADD CONSTRAINT {name} CHECK (seat > -2)"
            dropping = f"ALTER TABLE {table} DROP CONSTRAINT {name}"
        # Another client may have done the same meanwhile.
        attempt.may_fail = (ConstraintViolation, SqlError)
        if name in await self._check_seats(attempt):
            await attempt.commit([sql(dropping)])
            return
        for _ in range(RIVALS):
            attempt.start_rival(self.reseat)
        if self.random.random() < 0.5:
            await attempt.run([sql(f"UPDATE {table} SET seat = NULL WHERE id = 1"), sql(adding)])
            await attempt.commit()
        else:
            await attempt.commit([sql(adding)])

    async def _check_seats(self, attempt: Attempt) -> str:
        """Check the rows against their constraints and entries, and return the schema's SQL."""
        ops = [
            sql("SELECT group_concat(sql) FROM sqlite_master WHERE tbl_name = ?", self.space),
            sql(f"PRAGMA integrity_check({self.space})"),
        ]
        schema, verdict = (await attempt.fetch("/v1/atomic", json.dumps({"ops": ops}).encode()))[
            "results"
        ]
        expect(attempt, f"the integrity of {self.space}", verdict["rows"], [["ok"]])
        return str(schema["rows"][0][0])

    async def change_schema(self, attempt: Attempt) -> None:
        table = self.space
        columns, indexes = self._schema(await attempt.run(self._reading_schema()))
        alteration = "DROP extra" if "extra" in columns else "ADD extra DEFAULT 7"
        changes = [
            [f"ALTER TABLE {table} {alteration}"],
            [f"CREATE INDEX {table}_token ON {table} (token)"],
            [
                f"UPDATE {table} SET badge = NULL WHERE badge NOTNULL "
                f"AND id NOT IN (SELECT min(id) FROM {table} GROUP BY badge)",
                f"CREATE UNIQUE INDEX {table}_badge ON {table} (badge)",
            ],
            [f"REINDEX {table}"],
        ]
        for place, index in enumerate((f"{table}_token", f"{table}_badge"), 1):
            if index in indexes:
                changes[place] = [f"DROP INDEX {index}"]
        await attempt.commit([sql(statement) for statement in self.random.choice(changes)])

    async def inspect(self, attempt: Attempt) -> None:
        await self._inspect(attempt, self._tries // TRIES_PER_EMAIL)

    async def read_all(self, attempt: Attempt) -> None:
        await self._check_seats(attempt)
        await self._inspect(attempt, 0)

    async def _inspect(self, attempt: Attempt, first_email: int) -> None:
        table, numbers = (
            self.space,
            range(first_email, self._tries // TRIES_PER_EMAIL + EMAILS_IN_USE),
        )
        taken = set(self._taken)
        *schema, everything = await attempt.read(
            [*self._reading_schema(), sql(f"SELECT * FROM {table} ORDER BY token")]
        )
        columns, indexes = self._schema(schema)
        rows = everything["rows"]
        expect(attempt, f"the list of columns of {table}", everything["columns"], columns)
        if "extra" in columns:
            expect(attempt, f"the added column of {table}", {row[5] for row in rows} | {7}, {7})
        badges = [row[3] for row in rows if row[3] is not None]
        if f"{table}_badge" in indexes:
            expect(attempt, f"the list of badges in {table}", sorted(badges), sorted(set(badges)))
        tokens: dict[str, tuple[int, ...]] = {}
        for _, email, token, *_ in rows:
            tokens[email] = (*tokens.get(email, ()), token)
        expect(attempt, "the list of taken emails with no row", sorted(taken - tokens.keys()), [])
        emails = (f"{table}/{number}" for number in numbers)
        attempt.steps += [ReadList(email, tokens.get(email, ())) for email in emails]

    def _email(self) -> str:
        number = self._tries // TRIES_PER_EMAIL + self.random.randrange(EMAILS_IN_USE)
        return f"{self.space}/{number}"

    def _reading_schema(self) -> list[Json]:
        return [
            sql("SELECT name FROM pragma_table_info(?)", self.space),
            sql("SELECT name FROM sqlite_master WHERE type = 'index'"),
        ]

    @staticmethod
    def _schema(results: list[Json]) -> tuple[list[str], list[str]]:
        columns, indexes = ([name for (name,) in result["rows"]] for result in results)
        return columns, indexes
