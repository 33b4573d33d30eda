"""Searches ranges of indexes and writes by what it found, while other rows move through them.

A replay on one SQLite checks every result, so a phantom, write skew or a missed row always shows.
"""

import asyncio
import math
from collections.abc import Iterator
from dataclasses import replace
from random import Random

from quorlite.chaos.check.replay import Record
from quorlite.chaos.check.sql_model import SqlModel
from quorlite.chaos.workloads.attempts import Action, Attempt, Json, sql
from quorlite.chaos.workloads.indexed_tables import KEYS, OWNERS, orderings
from quorlite.chaos.workloads.predicate_statements import Statements
from quorlite.chaos.workloads.replayed import ReplayedWorkload

# A rival's commit takes a few rounds, and these waits let it reach any one of them.
HEAD_START_SECONDS = (0, 0.001, 0.002, 0.004, 0.008, 0.03)
HOLDING_SECONDS = (0.01, 0.03, 0.1)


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
        # After a change of schema no statement is compiled, so few writes can join a convoy.
        self._remakes_indexes = bool(self._indexes) and random.random() < 0.3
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
        usual = [*[self.read_then_write] * 5, self.try_then_write, self.write_then_read]
        usual += [self.by_key, self.by_key, self.by_predicate, self.by_predicate]
        usual += [self.snapshot, self.poll, self.poll, self.locked_read]
        return [*usual, *usual, self.in_bulk, *[self.remake_index] * self._remakes_indexes]

    async def by_key(self, attempt: Attempt) -> None:
        search = self._search()
        write = search.insert() if self.random.random() < 0.3 else search.write_by_key()
        await self.commit_with_receipt(attempt, [write])

    async def by_predicate(self, attempt: Attempt) -> None:
        write = (search := self._search()).write_by_predicate()
        await self._race(attempt, search)
        await self.commit_with_receipt(attempt, [write])

    async def in_bulk(self, attempt: Attempt) -> None:
        await self.commit_with_receipt(attempt, [self._search().write_in_bulk()])

    async def remake_index(self, attempt: Attempt) -> None:
        """Drop an index and make it again, in one transaction or in two."""
        name = self.random.choice(list(self._indexes))
        drop = sql(f"DROP INDEX IF EXISTS {name}")
        create = sql(f"CREATE INDEX IF NOT EXISTS {name} ON {self._indexes[name]}")
        ops = self.random.choice(([drop], [create], [create], [drop, create]))
        await self.commit_with_receipt(attempt, ops)

    async def read_then_write(self, attempt: Attempt) -> None:
        """Search a range, and then change a row that was found, or add one if none was."""
        search, deferred = self._search(), self.random.random() < 0.3
        locking = "" if deferred else self.random.choice(("", " FOR UPDATE"))
        whole_rows = self.random.random() < 0.6
        reads = [self._search().query() for _ in range(self.random.choice((0, 0, 0, 1)))]
        reads.append(search.rows(locking) if whole_rows else search.query())
        phantom = search.phantom()
        if self.random.random() < 0.5:
            await self._race(attempt, search)
        with self.recorded(attempt) as record:
            await self.run(attempt, record, reads, deferred=deferred)
            if deferred:
                self._note_snapshot(record)
            await self._hold(attempt, phantom)
            if found := record.results[-1]["rows"]:
                write = search.write_by_key(self.random.choice(found) if whole_rows else None)
            else:
                write = search.insert()
            await self.commit(attempt, record, [write, self.receipt(record)])

    async def try_then_write(self, attempt: Attempt) -> None:
        """Search a range with NOWAIT, which may fail with only some of its locks taken."""
        search = self._search()
        query, phantom = search.rows(" FOR UPDATE"), search.phantom()
        with self.recorded(attempt) as record:
            await self.run_without_waiting(attempt, record, query)
            await self._hold(attempt, phantom)
            await self.commit(attempt, record, [search.write_by_key(), self.receipt(record)])

    async def write_then_read(self, attempt: Attempt) -> None:
        """Search a range that the transaction's own write has changed."""
        query = (search := self._search()).query()
        phantom = search.phantom()
        write = self.random.choice((search.phantom, search.write_by_key, search.write_by_predicate))
        with self.recorded(attempt) as record:
            await self.run(attempt, record, [write(), query])
            await self._hold(attempt, phantom)
            await self.commit(attempt, record, [search.query(), self.receipt(record)])

    async def snapshot(self, attempt: Attempt) -> None:
        """Search a range in one snapshot, before and after a write into it."""
        query = (search := self._search()).query()
        phantom = search.phantom()
        with self.recorded(attempt) as record:
            await self.run(attempt, record, [query], read_only=True)
            self._note_snapshot(record)
            await self._hold(attempt, phantom)
            await self.commit(attempt, record, [query, self._search().rows()])

    async def poll(self, attempt: Attempt) -> None:
        """Search a range in snapshot after snapshot, while a write into it commits."""
        query = (search := self._search()).rows()
        self._start_rival(attempt, search.phantom())
        # A search of every row also meets any commit that a fault has left in doubt.
        for read in (sql(f"SELECT * FROM {search.view}", strategy="index"), query) * 2:
            with self.recorded(attempt) as record:
                await self.commit(attempt, record, [read])

    async def locked_read(self, attempt: Attempt) -> None:
        """Search a range twice under locks, and write nothing."""
        query = (search := self._search()).query()
        phantom = search.phantom()
        with self.recorded(attempt) as record:
            await self.run(attempt, record, [query])
            await self._hold(attempt, phantom)
            await self.run(attempt, record, [query])
            version = (await attempt.commit())["version"]
        # The reads must hold at that version too, though it may be below that of an earlier answer.
        self.records.append(replace(record, began=-math.inf, ended=math.inf, version=version))

    async def read_all(self, attempt: Attempt) -> None:
        everything = [sql(f"SELECT * FROM {self.space}_owners")]
        everything += [sql(f"SELECT * FROM {search.view}") for search in self._tables]
        with self.recorded(attempt) as record:
            await self.commit(attempt, record, [*everything, *(s.rows() for s in self._searches)])
        await self.judge(attempt, SqlModel(self._set_up))

    async def _race(self, attempt: Attempt, search: Statements) -> None:
        """Start a write into the latest range, so that a search meets it in mid-commit."""
        self._start_rival(attempt, search.phantom())
        await asyncio.sleep(self.random.choice(HEAD_START_SECONDS))

    async def _hold(self, attempt: Attempt, write: Json) -> None:
        """Keep a transaction open while another client writes, and at times through a fault."""
        self._start_rival(attempt, write)
        await asyncio.sleep(self.random.choice(HOLDING_SECONDS))
        if self.random.random() < 0.3:
            await attempt.think()

    def _start_rival(self, attempt: Attempt, write: Json) -> None:
        async def rival(its_attempt: Attempt) -> None:
            await self.commit_with_receipt(its_attempt, [write])

        attempt.start_rival(rival)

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
