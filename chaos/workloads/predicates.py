"""Searches ranges of indexes and writes by what it found, while other rows move through them.

A replay on one SQLite checks every result, so a phantom, write skew or a missed row always shows.
"""

from collections.abc import Iterator
from dataclasses import replace
from random import Random

from quorlite.chaos.check.replay import Record
from quorlite.chaos.check.sql_model import SqlModel
from quorlite.chaos.workloads.attempts import Attempt, Json, sql
from quorlite.chaos.workloads.indexed_tables import KEYS, OWNERS, orderings
from quorlite.chaos.workloads.predicate_statements import Statements
from quorlite.chaos.workloads.replayed import ReplayedWorkload
from quorlite.chaos.workloads.workload import Action


class Predicates(ReplayedWorkload):
    """This workload checks reads and writes by predicate, over a few of the orderings."""

    heavy = True

    def __init__(self, space: str, random: Random, numbers: Iterator[int]) -> None:
        super().__init__(space, random, numbers)
        # Transactions meet more often in a few orderings than they would in all.
        chosen = random.sample(orderings(space, random), random.choice((1, 1, 2, 3)))
        self._searches = [Statements(space, ordering, random, numbers) for ordering in chosen]
        self._tables = list({search.table.name: search for search in self._searches}.values())
        self._indexes = {
            f"{space}_index{number}": f"{ordering.table.name} {ordering.index}"
            for number, ordering in enumerate(chosen)
            if ordering.index
        }
        self._set_up = self._creation()

    def set_up(self) -> list[Json]:
        return self._set_up

    def tear_down(self) -> list[Json]:
        drops = [f"INDEX IF EXISTS {name}" for name in self._indexes]
        drops += [f"VIEW {search.view}" for search in self._tables]
        drops += [f"TABLE {s.table.name}" for s in self._tables if s.table.definition]
        drops += [f"TABLE {self.space}_owners"]
        return [*(sql(f"DROP {what}") for what in drops), *super().tear_down()]

    def actions(self) -> list[Action]:
        writes = [self.by_key] * 5 + [self.by_predicate] * 2 + [self.read_then_write] * 4
        usual = [*writes, self.write_then_read, self.snapshot, self.snapshot, self.locked_read]
        return [*usual, *usual, self.in_bulk, *([self.remake_index] if self._indexes else [])]

    async def by_key(self, attempt: Attempt) -> None:
        """Write one row by its key, which is small enough to commit in a convoy."""
        search = self._search()
        await self.commit_with_receipt(
            attempt, [self.random.choice((search.write_by_key, search.insert))()]
        )

    async def by_predicate(self, attempt: Attempt) -> None:
        await self.commit_with_receipt(attempt, [self._search().write_by_predicate()])

    async def in_bulk(self, attempt: Attempt) -> None:
        await self.commit_with_receipt(attempt, [self._search().write_in_bulk()])

    async def remake_index(self, attempt: Attempt) -> None:
        """Drop an index and make it again, in one transaction or in two."""
        name = self.random.choice(list(self._indexes))
        drop = sql(f"DROP INDEX IF EXISTS {name}")
        create = sql(f"CREATE INDEX IF NOT EXISTS {name} ON {self._indexes[name]}")
        await self.commit_with_receipt(
            attempt, self.random.choice(([drop], [create], [create], [drop, create]))
        )

    async def read_then_write(self, attempt: Attempt) -> None:
        """Search a range, and then change a row that was found, or add one if none was."""
        search, deferred = self._search(), self.random.random() < 0.35
        with self.recorded(attempt) as record:
            others = [self._search().query() for _ in range(self.random.choice((0, 0, 1)))]
            rows = search.rows("" if deferred else self.random.choice(("", " FOR UPDATE")))
            whole_rows = self.random.random() < 0.6
            reads = [*others, rows if whole_rows else search.query()]
            await self.run(attempt, record, reads, deferred=deferred)
            if deferred:
                self._note_snapshot(record)
            await attempt.think()
            if found := record.results[-1]["rows"]:
                write = search.write_by_key(self.random.choice(found) if whole_rows else None)
            else:
                write = search.insert()
            await self.commit(attempt, record, [write, self.receipt(record)])

    async def write_then_read(self, attempt: Attempt) -> None:
        """Search ranges that the transaction's own writes have changed."""
        search = self._search()
        write = self.random.choice((search.write_by_key, search.insert, search.write_by_predicate))
        with self.recorded(attempt) as record:
            await self.run(attempt, record, [write(), search.query()])
            await attempt.think()
            await self.commit(attempt, record, [search.query(), self.receipt(record)])

    async def snapshot(self, attempt: Attempt) -> None:
        with self.recorded(attempt) as record:
            if self.random.random() < 0.5:
                await self.run(attempt, record, [self._search().query()], read_only=True)
                self._note_snapshot(record)
                await attempt.think()
            await self.commit(attempt, record, [self._search().query(), self._search().rows()])

    async def locked_read(self, attempt: Attempt) -> None:
        with self.recorded(attempt) as record:
            for _ in range(2):
                await self.run(attempt, record, [self._search().query()])
                await attempt.think()
            await attempt.commit()

    async def read_all(self, attempt: Attempt) -> None:
        everything = [sql(f"SELECT * FROM {self.space}_owners")]
        everything += [sql(f"SELECT * FROM {search.view}") for search in self._tables]
        with self.recorded(attempt) as record:
            await self.commit(attempt, record, [*everything, *(s.rows() for s in self._searches)])
        await self.judge(attempt, SqlModel(self._set_up))

    def _creation(self) -> list[Json]:
        owners = f"{self.space}_owners"
        ops = [
            sql(f"CREATE TABLE {owners} (number INTEGER PRIMARY KEY, level)"),
            sql(f"INSERT INTO {owners} VALUES {', '.join(f'({n}, 0)' for n in OWNERS)}"),
        ]
        for search in self._tables:
            table = search.table
            if table.definition:
                ops.append(sql(f"CREATE TABLE {table.name} {table.definition}"))
            own = f"key > '{self.space}/k' AND key < '{self.space}/l'" * (table.name == "kv")
            query = f"SELECT * FROM {table.name}{own and f' WHERE {own}'}"
            ops += [sql(f"CREATE VIEW {search.view} AS {query}"), search.insert(KEYS * 3 // 4)]
        return [*ops, *(sql(f"CREATE INDEX {name} ON {on}") for name, on in self._indexes.items())]

    def _search(self) -> Statements:
        return self.random.choice(self._searches)

    def _note_snapshot(self, record: Record) -> None:
        """Record the snapshot reads so far apart, since they must hold however the rest ends."""
        ops, results, ended = [*record.ops], [*record.results], next(self.moments)
        version = results[0]["version"]
        self.records.append(replace(record, ended=ended, ops=ops, results=results, version=version))
