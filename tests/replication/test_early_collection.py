"""A write that one replica has collected early is not taken for lost by those that lag behind."""

import asyncio
from collections import Counter

import msgspec
import pytest
from damage_scenes import status
from spoiling import zero

from quorlite.coordinator.transaction import Transaction
from quorlite.nodes.room import SHORT_HISTORY_SECONDS
from quorlite.protocol.catalog import Column, Table
from quorlite.protocol.items import Item
from quorlite.query.schema.model import marker
from quorlite.query.write.schema_writes import write_hidden
from quorlite.replication.catch_up import CatchUp
from support import simulated

STAGED = Table(900, (Column("BLOB"),), staged=True)


@pytest.fixture
def rounds(monkeypatch):
    """How many more rounds of catching up a node may finish. The next then waits, as a long one."""
    left, complete = Counter(), CatchUp._complete

    async def delayed(catch_up, *arguments):
        name = catch_up._peers.name
        while left.get(name) == 0:
            await asyncio.sleep(0.1)
        if name in left:
            left[name] -= 1
        return await complete(catch_up, *arguments)

    monkeypatch.setattr(CatchUp, "_complete", delayed)
    return left


async def commit(sim, writes):
    cluster = sim.node("n1").coordinator.cluster

    async def write():
        txn = Transaction(cluster, cluster.wall_micros())
        write_hidden(txn, [STAGED], ())
        for item, values in writes.items():
            txn.write(item, values)
        await txn.commit()
        txn.release()

    task = sim.processes["n1"].loop.create_task(write())
    await sim.until(task.done)
    task.result()


async def stage(sim):
    await commit(sim, {marker(900, 0): (0, msgspec.msgpack.encode(STAGED))})
    await commit(sim, {Item(900, bytes([key]), 0): (bytes(500),) for key in range(40)})
    await asyncio.sleep(1.5)


async def sweep(sim):
    await commit(sim, {marker(900, 0): None})
    await sim.until(lambda: 900 not in sim.node("n1").replica.store.tables)


async def check_nothing_is_reported(sim, rounds):
    await asyncio.sleep(3)
    rounds.clear()
    await asyncio.sleep(3)
    assert not [problem for problem in (await status(sim))["problems"] if "disk" not in problem]
    assert not any(sim.count(name, "losses") for name in sim.names)
    latest = max(sim.node(name).replica.store.complete[0] for name in sim.names)
    assert all(sim.node(name).replica.store.audited[0] == latest for name in sim.names)


@pytest.mark.long
@simulated(shards=1)
async def test_a_write_that_a_full_peer_has_replaced_during_a_long_catch_up(sim, rounds):
    await sim["n1"].put("k", 1)
    await asyncio.sleep(1.5)
    sim.crash("n3")
    await sim["n1"].put("k", 2)
    rounds["n3"] = 0
    await sim.restart("n3")
    await asyncio.sleep(1.5)
    sim.partition("n3")
    await asyncio.sleep(6)
    await sim["n1"].put("k", 3)
    sim.disks["n1"].crowded = True
    await asyncio.sleep(SHORT_HISTORY_SECONDS + 2)
    sim.heal()
    await sim.healthy()
    rounds["n3"] = 1
    await sim.until(lambda: not rounds["n3"])
    await asyncio.sleep(0.3)
    store = sim.node("n3").replica.store
    assert store.complete[0] < store.horizon[0]
    await check_nothing_is_reported(sim, rounds)
    assert await sim["n3"].get("k", "?consistency=stale") == 3


@simulated(shards=1)
async def test_staged_rows_that_a_peer_has_dropped_during_a_long_catch_up(sim, rounds):
    sim.crash("n3")
    await stage(sim)
    rounds.update(n2=0, n3=0)
    await sim.restart("n3")
    await asyncio.sleep(1)
    sim.crash("n2")
    await sweep(sim)
    rounds["n3"] = 1
    await sim.restart("n2")
    await check_nothing_is_reported(sim, rounds)


@simulated(shards=1)
async def test_staged_rows_that_are_damaged_here_and_dropped_elsewhere(sim, rounds):
    await stage(sim)
    sim.crash("n3")
    sim.disks["n3"].damage(zero("rows_900"))
    await sweep(sim)
    await asyncio.sleep(1.5)
    rounds["n3"] = 0
    await sim.restart("n3")
    assert sim.node("n3").replica.store.losses.rows
    await check_nothing_is_reported(sim, rounds)
