"""Random schemas, rows, queries and writes, held against one SQLite.

QUORLITE_EXAMPLES=500 runs that many databases in each test, and other ones each time.
"""

import os
from collections import Counter
from contextlib import closing, contextmanager, nullcontext
from copy import deepcopy
from functools import partial
from random import Random

import pytest
from connected_twins import connected_twins
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from random_effects import TABLES, EffectMaker
from random_queries import QueryMaker
from random_schemas import (
    FRAGILE_PLACEMENTS,
    SURVIVING_PLACEMENTS,
    Dice,
    create_index,
    create_table,
    fill,
    fill_kv,
)
from random_writes import WriteMaker, alteration, mending, risky_column
from simulated_twins import simulated_twins
from twins import STRATEGIES

from quorlite.chaos.inspection import stored_rows
from quorlite.coordinator.transaction import Outgrown
from quorlite.protocol.catalog import KV, MARKERS
from quorlite.query.write.dml import Write
from quorlite.query.write.spilled_write import SpilledWrite

EXAMPLES = int(os.environ.get("QUORLITE_EXAMPLES", 0))
pytestmark = [pytest.mark.timeout(0)] if EXAMPLES else []


class Database:
    def __init__(self, twins, dice, placements, strict_share):
        self.twins, self.dice = twins, dice
        self.tables, self.views = [], []
        self.outcomes = Counter()
        # Rows that one node numbers keep SQLite's order, which decides conflicts within a write.
        self.writer = twins.via = dice.pick(twins.sim.names)
        while len(self.tables) < 3:
            number = len(self.tables)
            table, sql = create_table(dice, f"t{number}", placements, strict_share)
            if twins.check(sql).error:
                continue
            self.tables.append(table)
            indexes = [create_index(dice, table, f"i{number}")] * dice.chance(0.5)
            for statement in dice.random.sample(both := [*indexes, *fill(dice, table)], len(both)):
                twins.check(statement)
        twins.script(fill_kv(dice))

    def add_view(self):
        query = QueryMaker(self.dice, self.tables, parameters=False).query()
        self.twins.script(f"CREATE VIEW v AS {query.sql}")
        self.views.append(query.as_table("v"))

    def query(self, strategies=STRATEGIES):
        # An empty answer shows less, so most are passed over.
        for _ in range(3):
            maker = QueryMaker(self.dice, self.tables * 2 + self.views)
            query = maker.listing() if self.dice.chance(0.15) else maker.statement()
            if self.twins.ask_sqlite(query.sql, maker.params).rows:
                break
        answer = self.twins.check(
            query.sql, maker.params, ordered=query.ordered, strategies=strategies
        )
        self.outcomes["refused" if answer.error else "rows" if answer.rows else "no rows"] += 1

    def write(self):
        table, maker = self.dice.pick(self.tables), WriteMaker(self.dice, self.tables)
        self.twins.via = self.writer
        self.twins.today = self.dice.between(0, 5)
        sql = maker.write(table)
        answer = self.twins.check(sql, maker.params, strategies=[self.dice.pick(STRATEGIES)])
        self.outcomes[
            answer.error[0] if answer.error else "wrote" if answer.changes else "idle"
        ] += 1
        return table

    def alter(self):
        table = self.dice.pick(self.tables)
        self.twins.via = self.writer
        sql, apply = alteration(self.dice, table, self.outcomes.total())
        self.outcomes["altered"] += 1
        if not self.twins.check(sql).error:
            apply()
        return table

    def compare(self, *tables):
        for table in tables:
            self.twins.script(f"SELECT * FROM {table.name}")


@contextmanager
def database(seed, placements=SURVIVING_PLACEMENTS + FRAGILE_PLACEMENTS, strict_share=0.07):
    with simulated_twins(seed) as twins:
        yield Database(twins, Dice(Random(seed)), placements, strict_share)


def explore(scenario, examples):
    """Run a scenario on many seeds, and count its outcomes and the strategies that it used."""
    seen = Counter()

    @settings(
        max_examples=EXAMPLES or examples,
        derandomize=not EXAMPLES,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.integers(0, 2**32 if EXAMPLES else examples - 1))
    def run(seed):
        db = scenario(seed)
        seen.update(db.outcomes + db.twins.strategies)

    run()
    print(dict(seen))
    return seen


def queries(seed):
    with database(seed) as db:
        db.add_view()
        for _ in range(25):
            db.twins.via = db.dice.pick(db.twins.sim.names)
            db.query()
        return db


def writes(seed):
    with database(seed) as db:
        for _ in range(8):
            ending = db.dice.pick((None, None, "COMMIT", "COMMIT", "ROLLBACK"))
            db.twins.via = db.writer
            with db.twins.transaction(ending) if ending else nullcontext():
                for _ in range(4):
                    alters = ending != "ROLLBACK" and db.dice.chance(0.2)
                    db.compare(db.alter() if alters else db.write())
                db.query([db.dice.pick(STRATEGIES)])
            db.twins.via = db.dice.pick(db.twins.sim.names)
            db.compare(*db.tables)
        return db


def offending_rows(seed):
    with database(seed, strict_share=0.4) as db:
        twins, dice = db.twins, db.dice
        for number in range(4):
            table = dice.pick(db.tables)
            refused = twins.check(risky_column(dice, table, f"r{number}")).error
            db.outcomes["column refused" if refused else "column added"] += 1
            with twins.transaction() if dice.chance(0.3) else nullcontext():
                for _ in range(6):
                    twins.today = dice.between(0, 5)
                    unreadable = twins.check(f"SELECT * FROM {table.name}").error
                    answer = twins.check(mending(dice, table), strategies=[dice.pick(STRATEGIES)])
                    db.outcomes["wrote beside a failing row"] += bool(unreadable and answer.changes)
                    stored = ", ".join(column.name for column in table.stored)
                    twins.script(f"SELECT {stored} FROM {table.name}")
        return db


class Effects:
    """A database with foreign keys and triggers, and no orphans."""

    def __init__(self, twins, dice):
        self.twins, self.dice, self.maker = twins, dice, EffectMaker(dice)
        self.outcomes = Counter()
        twins.configure(foreign_keys=False)
        twins.script(*self.maker.schema(), *map(self.maker.fill, TABLES))
        for table, *_ in twins.check("PRAGMA foreign_key_check").rows:
            twins.script(f"UPDATE {table} SET b = NULL")
        twins.configure(foreign_keys=True, recursive_triggers=dice.chance(0.2))
        twins.script(*self.maker.triggers())

    def step(self, in_transaction):
        twins, dice = self.twins, self.dice
        if in_transaction and dice.chance(0.3):
            verb = dice.pick(("SAVEPOINT", "SAVEPOINT", "RELEASE", "ROLLBACK TO", "ROLLBACK TO"))
            failed = twins.check(f"{verb} s{dice.between(0, 1)}").error
            self.outcomes[verb] += not failed
        else:
            before = twins.sqlite.total_changes()
            answer = twins.check(self.maker.write(), strategies=[dice.pick((None, None, "ship"))])
            self.outcomes[answer.error[1] if answer.error else "wrote"] += 1
            set_off = twins.sqlite.total_changes() - before > answer.changes
            self.outcomes["set off more"] += set_off and not answer.error
        self.compare()

    def compare(self):
        every = " UNION ALL ".join(f"SELECT '{name}', id, a, b, c FROM {name}" for name in TABLES)
        self.twins.script(every)
        self.twins.check("SELECT what FROM log ORDER BY n", ordered=True)


def effects(seed):
    with simulated_twins(seed) as twins:
        db = Effects(twins, dice := Dice(Random(seed)))
        for _ in range(8):
            twins.via = dice.pick(twins.sim.names)
            ending = dice.pick((None, "COMMIT", "ROLLBACK"))
            with twins.transaction(ending) if ending else nullcontext():
                for _ in range(5 if ending else 2):
                    db.step(bool(ending))
            db.compare()
        return db


def old_snapshot(seed):
    with database(seed) as db, closing(db.twins.snapshot()) as frozen:
        tables = deepcopy(db.tables)
        for _ in range(12):
            db.alter() if db.dice.chance(0.15) else db.write()
        db.twins, db.tables = frozen, tables
        db.compare(*tables)
        for _ in range(8):
            db.query()
        return db


def is_behind(sim, name, other):
    markers = stored_rows(sim, name, MARKERS.id)
    for table in {int.from_bytes(item.key) for item in markers}:
        own, others = stored_rows(sim, name, table), stored_rows(sim, other, table)
        if any(others.get(item, row) != row for item, row in own.items()):
            return True
    return False


def stale_and_down(seed):
    with database(seed, SURVIVING_PLACEMENTS) as db:
        sim = db.twins.sim
        for strategy in STRATEGIES:
            stale, down = db.dice.random.sample([n for n in sim.names if n != db.writer], 2)
            sim.crash(stale)
            written = [db.write().name for _ in range(4)]
            sim.crash(down)
            sim.start(stale)
            sim.run(sim.healthy())
            db.outcomes["stale"] += is_behind(sim, stale, db.writer)
            db.twins.via = stale
            # It soon catches up, so what it missed is read first.
            for name in dict.fromkeys(written):
                db.twins.check(
                    f"SELECT * FROM {name} JOIN {name} x USING (id)", strategies=[strategy]
                )
            for _ in range(2):
                db.query([strategy])
            db.compare(db.write())
            sim.run(sim.restart(down))
        return db


@pytest.mark.long
def test_queries_under_every_strategy():
    seen = explore(queries, 4)
    assert all(seen[strategy] for strategy in STRATEGIES[1:])
    assert seen["rows"] > seen["no rows"] > seen["refused"]


@pytest.mark.long
def test_writes_and_changes_of_schema_in_and_out_of_transactions():
    seen = explore(writes, 4)
    assert seen["wrote"] > seen["constraint"] > 0
    assert seen["semijoin"] and seen["bloom"] and seen["altered"]


@pytest.mark.long
def test_columns_that_fail_on_rows_which_are_stored_already():
    seen = explore(offending_rows, 4)
    assert seen["wrote beside a failing row"] and seen["column refused"]


@pytest.mark.long
def test_triggers_foreign_keys_and_savepoints():
    seen = explore(effects, 6)
    assert seen["set off more"] and seen["FOREIGN KEY constraint failed"] and seen["ROLLBACK TO"]


@pytest.mark.long
@pytest.mark.parametrize("scenario", [writes, effects])
def test_writes_that_are_run_on_disk(scenario, monkeypatch):
    random, ways, run, make_fit = Random(0), Counter(), Write.run, SpilledWrite._make_fit

    async def outgrow(write, *arguments):
        target, in_convoy = write._compiled.target, write._session.transaction.convoy
        if write._compiled.may_spill and not (in_convoy or (target and target.name == "kv")):
            raise Outgrown("", "transaction_rows")
        return await run(write, *arguments)

    def rewrite_some(write, captured, changes_schema):
        chosen = [t for t in captured.tables if t != KV.id and random.random() < 0.6]
        ways.update(whole=len(chosen), ordinary=len(captured.tables) - len(chosen))
        whole = [captured.tables.pop(table).relation for table in chosen]
        return whole + make_fit(write, captured, changes_schema)

    monkeypatch.setattr(Write, "run", outgrow)
    monkeypatch.setattr(SpilledWrite, "_make_fit", rewrite_some)
    explore(scenario, 3)
    assert ways["whole"] and ways["ordinary"]


@pytest.mark.long
def test_a_snapshot_from_before_writes_and_changes_of_schema():
    seen = explore(old_snapshot, 2)
    assert seen["wrote"] and seen["semijoin"] and seen["broadcast"]


@pytest.mark.long
def test_with_one_replica_stale_and_another_down():
    seen = explore(stale_and_down, 3)
    assert seen["stale"]
    assert all(seen[strategy] for strategy in STRATEGIES[1:])


@pytest.mark.long
@pytest.mark.parametrize("scenario", [queries, writes, effects])
def test_tables_in_several_databases(scenario, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Triggers and foreign keys stay within one database.
    homes = {} if scenario is effects else {"t0": "temp", "v": "temp", "t2": "main"}
    spread = partial(connected_twins, homes=homes, nodes=5)
    monkeypatch.setitem(globals(), "simulated_twins", spread)
    seen = explore(scenario, 1)
    assert seen["rows"] + seen["wrote"] > 5
