"""Large statements that lose nodes at each message of each of their commits, one after another."""

import asyncio
from itertools import count

import pytest

from quorlite.protocol import limits
from quorlite.protocol.catalog import BUILT_IN_TABLES
from quorlite.protocol.errors import ConstraintViolation, OutcomeUnknown
from quorlite.protocol.messages import Accept, Apply, Prepare, Votes
from quorlite.query.write import new_entries
from quorlite.query.write.sweeper import SWEEP_SECONDS
from support import simulated

pytestmark = [
    pytest.mark.long,
    pytest.mark.parametrize("victims", [["n1"], ["n2"], ["n1", "n2", "n3"]], ids=" ".join),
]

ROWS = 30
FILL = (
    f"WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {ROWS}) "
    "INSERT INTO t SELECT i, i, 0 FROM n"
)
BRIEF = {"nodes": 3, "shards": 2, "transaction_rows": 20, "history_seconds": 1}


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(limits, "SLICE_ROWS", 5)
    monkeypatch.setattr(new_entries, "STAGED_AT_ONCE", 20)


async def crashing_at_each_step(sim, statement, victims):
    """Run a statement through n1 again and again, and yield whether each run was acknowledged."""
    for step in count(1):
        messages, crashed = count(1), []

        def crash(crashed=crashed):
            sim.crash(*victims)
            crashed.append(True)

        def watch(_source, _target, message, step=step, messages=messages, crash=crash):
            if isinstance(message, Prepare | Votes | Accept | Apply) and next(messages) == step:
                sim.scheduler.outside.call_soon(crash)
            return False

        watching = sim.network.hold(watch)
        try:
            await sim["n1"].sql(statement)
            acknowledged = True
        except OutcomeUnknown:
            assert "n1" in victims
            acknowledged = False
        await asyncio.sleep(0.05)
        sim.network.release(watching)
        await asyncio.sleep(0.001)
        if not crashed:
            assert step > 20
            yield acknowledged
            return
        await sim.restart(*victims)
        yield acknowledged


async def require_tables(sim, expected):
    await asyncio.sleep(2 * SWEEP_SECONDS)
    for name in sim.names:
        assert len(sim.node(name).replica.store.tables.keys() - BUILT_IN_TABLES.keys()) == expected
        assert await sim[name].rows("PRAGMA integrity_check") == [["ok"]]


@simulated(**BRIEF)
async def test_a_large_update_leaves_all_or_nothing(sim, victims):
    await sim["n1"].script("CREATE TABLE t (id INTEGER PRIMARY KEY, code UNIQUE, round)", FILL)
    update, done = f"UPDATE t SET round = round + 1, code = code + {ROWS}", 0
    async for acknowledged in crashing_at_each_step(sim, update, victims):
        [[now, rows]] = await sim["n3"].rows("SELECT round, count(*) FROM t GROUP BY round")
        assert rows == ROWS
        assert now == done + 1 or (now == done and not acknowledged)
        assert await sim["n2"].rows("SELECT id FROM t WHERE code = ?", [now * ROWS + 7]) == [[7]]
        done = now
    await require_tables(sim, 2)


@simulated(**BRIEF)
async def test_a_unique_index_is_whole_or_absent(sim, victims):
    await sim["n1"].script("CREATE TABLE t (id INTEGER PRIMARY KEY, code, round)", FILL)
    create = "CREATE UNIQUE INDEX by_code ON t (code)"
    async for acknowledged in crashing_at_each_step(sim, create, victims):
        if await sim["n3"].rows("SELECT name FROM pragma_index_list('t')"):
            for code in (1, ROWS):
                with pytest.raises(ConstraintViolation):
                    await sim["n2"].sql("INSERT INTO t (code) VALUES (?)", [code])
            assert await sim["n3"].rows("PRAGMA integrity_check") == [["ok"]]
            await sim["n1"].sql("DROP INDEX by_code")
        else:
            assert not acknowledged
    await require_tables(sim, 1)
