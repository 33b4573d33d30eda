"""Adds and moves children while their parents are deleted, with totals that triggers keep.

A replay on one SQLite checks every result, and refuses any commit that leaves an orphan.
"""

import asyncio

from quorlite.chaos.check.sql_model import SqlModel
from quorlite.chaos.workloads.attempts import Action, Attempt, Json, sql
from quorlite.chaos.workloads.replayed import ReplayedWorkload
from quorlite.chaos.workloads.workload import expect
from quorlite.protocol.errors import ConstraintViolation

PARENTS, CHILDREN = 4, 12
HOLDING_SECONDS = (0, 0.002, 0.01, 0.05)
# In these, `@` stands for the workload's own name.
_SCHEMA = (
    "CREATE TABLE @_parents (id INTEGER PRIMARY KEY, code TEXT UNIQUE)",
    "CREATE TABLE @_children (id INTEGER PRIMARY KEY, amount INT,"
    " parent INT REFERENCES @_parents ON DELETE CASCADE ON UPDATE CASCADE)",
    "CREATE INDEX @_by_parent ON @_children (parent)",
    # Nothing but its foreign key ties a note to its parent.
    "CREATE TABLE @_notes (id INTEGER PRIMARY KEY,"
    " code TEXT REFERENCES @_parents (code) DEFERRABLE INITIALLY DEFERRED)",
    "CREATE TABLE @_totals (parent INTEGER PRIMARY KEY, total INT, largest INT)",
    "CREATE TRIGGER @_added AFTER INSERT ON @_children BEGIN {gain}; END",
    "CREATE TRIGGER @_moved AFTER UPDATE ON @_children BEGIN {loss}; {gain}; END",
    "CREATE TRIGGER @_removed AFTER DELETE ON @_children BEGIN {loss}; END",
)
_GAIN = (
    "INSERT INTO @_totals VALUES (NEW.parent, NEW.amount, NEW.amount) ON CONFLICT DO UPDATE"
    " SET total = total + NEW.amount, largest = max(ifnull(largest, 0), NEW.amount)"
)
_LOSS = (
    "UPDATE @_totals SET total = total - OLD.amount,"
    " largest = (SELECT max(amount) FROM @_children WHERE parent = OLD.parent)"
    " WHERE parent = OLD.parent"
)
_TABLES = ("totals", "notes", "children", "parents")
_FAULTS = (
    "SELECT (SELECT count(*) FROM @_children WHERE parent NOT IN (SELECT id FROM @_parents)),"
    " (SELECT count(*) FROM @_notes WHERE code NOT IN (SELECT code FROM @_parents)),"
    " (SELECT count(*) FROM @_totals t"
    "  WHERE total <> (SELECT total(amount) FROM @_children WHERE parent = t.parent))"
)


class Families(ReplayedWorkload):
    """This workload checks foreign keys, their actions, triggers and savepoints."""

    heavy = may_spill = True

    def set_up(self) -> list[Json]:
        definitions = (self._sql(each.format(gain=_GAIN, loss=_LOSS)) for each in _SCHEMA)
        return [*definitions, *map(self._parent, range(PARENTS))]

    def tear_down(self) -> list[Json]:
        return [*(self._sql(f"DROP TABLE @_{name}") for name in _TABLES), *super().tear_down()]

    def actions(self) -> list[Action]:
        return [self.at_once, self.at_once, self.with_a_rival, self.with_a_savepoint, self.audit]

    async def at_once(self, attempt: Attempt) -> None:
        attempt.may_fail = (ConstraintViolation,)
        await self.commit_with_receipt(attempt, [self._write(self.random.randrange(PARENTS))])

    async def with_a_rival(self, attempt: Attempt) -> None:
        """Hold a write open while another client writes to the same family."""
        attempt.may_fail = (ConstraintViolation,)
        parent = self.random.randrange(PARENTS)

        async def rival(its_attempt: Attempt) -> None:
            its_attempt.may_fail = (ConstraintViolation,)
            await self.commit_with_receipt(its_attempt, [self._write(parent)])

        with self.recorded(attempt) as record:
            await self.run(attempt, record, [self._write(parent)])
            attempt.start_rival(rival)
            await asyncio.sleep(self.random.choice(HOLDING_SECONDS))
            await self.commit(attempt, record, [self.receipt(record)])

    async def with_a_savepoint(self, attempt: Attempt) -> None:
        attempt.may_fail = (ConstraintViolation,)
        first, undone, last = (self._write(self.random.randrange(PARENTS)) for _ in range(3))
        with self.recorded(attempt) as record:
            await self.run(attempt, record, [first, sql("SAVEPOINT s"), undone])
            await attempt.think()
            await self.commit(attempt, record, [sql("ROLLBACK TO s"), last, self.receipt(record)])

    async def audit(self, attempt: Attempt) -> None:
        (found,) = await attempt.read([self._sql(_FAULTS)])
        expect(attempt, "the count of orphans and of wrong totals", found["rows"], [[0, 0, 0]])

    async def read_all(self, attempt: Attempt) -> None:
        with self.recorded(attempt) as record:
            everything = [self._sql(f"SELECT * FROM @_{name}") for name in _TABLES]
            await self.commit(attempt, record, everything)
        await self.judge(attempt, SqlModel(self.set_up()))

    def _write(self, parent: int) -> Json:
        random, code = self.random, f"p{parent}"
        child, amount = random.randrange(CHILDREN), random.randint(1, 99)
        upsert = "ON CONFLICT DO UPDATE SET amount = excluded.amount, parent = excluded.parent"
        writes = [
            *[self._parent(parent)] * 3,
            *[self._sql(f"INSERT INTO @_children VALUES (?, ?, ?) {upsert}", child, amount, parent)]
            * 3,
            *[self._sql("REPLACE INTO @_notes VALUES (?, ?)", child % 2, code)] * 2,
            *[self._sql("DELETE FROM @_parents WHERE id = ?", parent)] * 2,
            self._sql("UPDATE @_parents SET id = ? WHERE id = ?", child % PARENTS, parent),
            self._sql("DELETE FROM @_children WHERE parent = ? AND amount < ?", parent, amount),
            self._sql("DELETE FROM @_notes"),
            self._sql("SELECT * FROM @_totals WHERE parent = ?", parent),
        ]
        return random.choice(writes)

    def _parent(self, number: int) -> Json:
        return self._sql("INSERT OR IGNORE INTO @_parents VALUES (?, ?)", number, f"p{number}")

    def _sql(self, text: str, *params: Json) -> Json:
        return sql(text.replace("@", self.space), *params)
