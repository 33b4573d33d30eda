"""Deadlines that meet long transactions, restarts and damage."""

import asyncio

import pytest
from damage_scenes import spoil
from spoiling import zero

from quorlite.protocol.messages import AskTimers
from support import MISSING, add, simulated, sql

RENAME = "UPDATE kv SET key = 'new' WHERE key = 'old'"


@simulated()
async def test_a_rename_in_a_long_transaction_keeps_the_deadline(sim):
    due = sim.scheduler.now + 10
    await sim["n1"].put("old", 1, "?ttl=10")
    txn = await sim["n2"].begin(sql(RENAME))
    for _ in range(8):
        await asyncio.sleep(1)
        await txn.run()
    await txn.commit()
    assert (await sim["n3"].entry("new"))["ttl"] == pytest.approx(due - sim.scheduler.now, abs=1)


@simulated(nodes=1, replicas=1, shards=4)
async def test_damage_to_the_facts_adds_no_running_time_to_a_ttl(sim):
    await asyncio.sleep(200)
    await sim["n1"].put("k", 1, "?ttl=5")
    await asyncio.sleep(1)
    await spoil(sim, zero("facts"), "n1")
    await asyncio.sleep(2)
    assert (await sim["n1"].entry("k"))["ttl"] <= 5
    await asyncio.sleep(6)
    assert await sim["n1"].get("k") is MISSING


@simulated()
async def test_a_rename_through_two_restarted_replicas_keeps_the_deadline(sim):
    due = sim.scheduler.now + 60
    await sim["n1"].put("old", 1, "?ttl=60")
    await asyncio.sleep(1)
    sim.crash("n2", "n3")
    await asyncio.sleep(30)
    slow = sim.hold(AskTimers, target="n1")
    await sim.restart("n2", "n3")
    renaming = asyncio.ensure_future(sim["n2"].sql(RENAME))
    # Any longer, and n1 would count as down.
    await asyncio.sleep(0.25)
    sim.network.release(slow)
    await renaming
    await asyncio.sleep(2)
    assert (await sim["n1"].entry("new"))["ttl"] == pytest.approx(due - sim.scheduler.now, abs=2)


@pytest.mark.long
@simulated(shards=4)
async def test_a_write_that_is_put_back_leaves_the_current_deadline_its_timer(sim):
    await sim["n1"].put("k", 1, "?ttl=20")
    await asyncio.sleep(2)
    sim.crash("n3")
    copy = sim.disks["n1"].durable
    await sim["n1"].put("k", 5, "?ttl=20")
    await asyncio.sleep(2)
    sim.crash("n1", "n2")
    sim.disks["n1"].durable = copy
    await sim.restart("n1", "n3")
    await sim["n3"].atomic(add("k", 1))
    await asyncio.sleep(2)
    sim.start("n2")
    await asyncio.sleep(100)
    assert await sim["n3"].get("k") is MISSING
