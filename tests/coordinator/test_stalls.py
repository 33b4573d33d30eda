"""A node that stalls for a moment costs a long transaction nothing. A dead one holds nobody up."""

import asyncio

import pytest

from quorlite.chaos.sim import workers
from quorlite.protocol import limits
from quorlite.protocol.errors import Conflict
from quorlite.protocol.messages import LockSpans
from support import add, put, scan, simulated, sql, still_waiting

UPDATE = "UPDATE t SET n = n + 1"


async def table(sim, rows=3):
    values = ", ".join(f"({number}, 0)" for number in range(rows))
    await sim["n1"].script(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, n)", f"INSERT INTO t VALUES {values}"
    )


async def stall(sim, name, seconds):
    sim.freeze(name)
    await asyncio.sleep(seconds)
    sim.thaw(name)


@pytest.mark.parametrize("seconds", [1, pytest.param(6, marks=pytest.mark.long)])
@simulated()
async def test_locks_that_nobody_wants_outlast_any_nodes_stall(sim, seconds):
    await table(sim)
    txn = await sim["n1"].begin(sql(UPDATE))
    for name in sim.names:
        await stall(sim, name, seconds)
        await sim.healthy()
    await txn.commit()
    assert await sim["n2"].rows("SELECT sum(n) FROM t") == [[3]]


@pytest.mark.long
@simulated()
async def test_a_rival_waits_out_the_stall_of_a_long_holder(sim):
    await table(sim)
    txn = await sim["n1"].begin(sql(UPDATE))
    rival = await still_waiting(sim["n2"].sql("UPDATE t SET n = n * 10 WHERE id = 1"), 1)
    await stall(sim, "n1", 2)
    await txn.commit()
    await rival
    assert await sim["n2"].rows("SELECT n FROM t WHERE id = 1") == [[10]]


@pytest.mark.parametrize("then", ["commit", pytest.param("scan", marks=pytest.mark.long)])
@simulated()
async def test_a_long_holder_waits_for_a_replica_of_its_bare_majority(sim, then):
    late = sim.hold(LockSpans, target="n3")
    txn = await sim["n1"].begin(scan("a"), put("a", 1))
    sim.network.release(late)
    await asyncio.sleep(1)
    if then == "scan":
        late = sim.hold(LockSpans, target="n3")
        reading = asyncio.ensure_future(txn.run(scan("b")))
        await asyncio.sleep(0.02)
        await stall(sim, "n2", 1)
        sim.network.release(late)
        await reading
    await asyncio.gather(stall(sim, "n2", 1), txn.commit())
    assert await sim["n3"].get("a") == 1


@pytest.mark.long
@simulated()
async def test_a_large_commit_outlasts_a_stall_between_its_slices(sim):
    await table(sim, 2000)
    txn = await sim["n1"].begin(sql(UPDATE))
    await asyncio.sleep(1)
    commit = asyncio.ensure_future(txn.commit())
    await sim.until(lambda: sim.node("n2").replica.participant.prepared)
    assert not commit.done()
    await stall(sim, "n1", 2)
    await commit
    assert await sim["n2"].rows("SELECT sum(n) FROM t") == [[2000]]


@pytest.mark.long
@pytest.mark.parametrize(
    ("held", "fault", "most"), [(0, "freeze", 0.7), (5, "freeze", 3.7), (5, "crash", 0.2)]
)
@simulated()
async def test_a_coordinator_that_is_gone_keeps_a_rival_waiting_only_so_long(
    sim, held, fault, most
):
    txn = await sim["n1"].begin(scan("a"), put("a", 10))
    await asyncio.sleep(held)
    getattr(sim, fault)("n1")
    began = sim.scheduler.now
    assert (await sim["n2"].atomic(add("a", 1)))["results"] == [{"value": 1}]
    assert sim.scheduler.now - began < most
    if fault == "freeze":
        sim.thaw("n1")
        with pytest.raises(Conflict, match="lost a lock"):
            await txn.commit()


@pytest.mark.long
@simulated()
async def test_locks_that_are_never_reclaimed_are_dropped(sim):
    await sim["n1"].begin(scan("a"))
    sim.freeze("n1")
    await asyncio.sleep(5)
    assert sim.node("n2").replica.lock_manager.locks
    await asyncio.sleep(limits.UNCLAIMED_LOCK_SECONDS)
    assert not sim.node("n2").replica.lock_manager.locks


@pytest.mark.long
@simulated(lock_timeout_seconds=5)
async def test_a_statement_that_does_lose_its_lock_is_run_again(sim, monkeypatch):
    await table(sim)
    await sim["n2"].sql("UPDATE t SET n = 0 WHERE id = 1")
    monkeypatch.setattr(workers, "JOB_SECONDS", (0.5, 0.5))
    statement = asyncio.ensure_future(sim["n1"].sql(UPDATE))
    t = sim.node("n2").coordinator.schemas.latest.relations["t"].table.id
    await sim.until(lambda: sim.node("n2").replica.lock_manager.locks.holders_of_table(t))
    rival = asyncio.ensure_future(sim["n2"].sql("UPDATE t SET n = 10 WHERE id = 1"))
    await stall(sim, "n1", 6)
    await asyncio.gather(statement, rival)
    assert await sim["n2"].rows("SELECT n FROM t ORDER BY id") == [[1], [11], [1]]
