"""What follows from the highest version that a lost row is taken to have had."""

import asyncio

import pytest
from damage_scenes import KEYS, ROW_OF_K007, accept_loss, fill, spoil, status, value_of
from spoiling import zero

from quorlite.protocol.catalog import ANSWERS
from quorlite.protocol.errors import DataLost, SnapshotTooOld
from support import add, put, simulated


@simulated(shards=4, idempotency_seconds=5, history_seconds=60)
async def test_an_idempotency_key_that_the_others_have_collected_is_no_lost_write(sim):
    await sim["n1"].atomic(add("n", 1), key="k")
    await asyncio.sleep(3)
    sim.crash("n2")
    await asyncio.sleep(8)
    sim.disks["n2"].damage(zero(f"rows_{ANSWERS.id}"))
    sim.start("n2")
    await asyncio.sleep(5)
    assert (await status(sim))["problems"] == []


@simulated(nodes=1, replicas=1, shards=4)
async def test_a_snapshot_that_had_a_row_does_not_call_it_absent_once_it_is_given_up(sim):
    await fill(sim)
    past = await sim["n1"].put("other", 1)
    assert await sim["n1"].get("k007", f"?as_of={past}") == value_of("k007")
    await spoil(sim, ROW_OF_K007, "n1")
    await asyncio.sleep(3)
    await accept_loss(sim)
    with pytest.raises((SnapshotTooOld, DataLost)):
        await sim["n1"].get("k007", f"?as_of={past}")


@pytest.mark.parametrize("damaged", [False, True])
@simulated(shards=4)
async def test_mending_a_fresh_row_costs_the_cluster_no_history(sim, damaged):
    await fill(sim)
    past = await sim["n1"].put("other", "earlier")
    await asyncio.sleep(2)
    await sim["n1"].atomic(*(put(key, value_of(key)) for key in KEYS))
    await asyncio.sleep(0.02)
    # A scan takes the rows to their table, and the next commit takes that to the disk.
    await sim["n1"].page()
    await sim["n1"].put("other", "later")
    await spoil(sim, ROW_OF_K007 if damaged else lambda _: None, "n1")
    await asyncio.sleep(5)
    assert (await status(sim))["problems"] == []
    assert [await sim[name].get("other", f"?as_of={past}") for name in sim.names] == ["earlier"] * 3
