"""The classic anomalies, each attempted through different coordinators."""

import asyncio

import pytest

from quorlite.protocol.errors import (
    BadRequest,
    CheckFailed,
    Conflict,
    Deadlock,
    TransactionExpired,
    UnknownTransaction,
)
from quorlite.protocol.messages import Apply
from support import MISSING, add, check, get, keys_of, put, scan, simulated, still_waiting


async def one_survives(older, younger):
    results = await asyncio.gather(older, younger, return_exceptions=True)
    assert isinstance(results[0], dict)
    assert isinstance(results[1], Deadlock)


@simulated(nodes=5)
async def test_no_lost_update(sim):
    await sim["n1"].put("n", 0)
    first, second = await sim["n1"].begin(get("n")), await sim["n4"].begin(get("n"))
    await one_survives(first.commit(put("n", 1)), second.commit(put("n", 100)))
    assert await sim["n5"].get("n") == 1


@simulated(nodes=5)
async def test_no_write_skew(sim):
    await sim["n1"].atomic(put("a", "on"), put("b", "on"))
    first = await sim["n1"].begin(get("a"), get("b"))
    second = await sim["n4"].begin(get("a"), get("b"))
    await one_survives(first.commit(put("a", "off")), second.commit(put("b", "off")))
    assert await sim["n5"].values("a", "b") == ["off", "on"]


@simulated(nodes=5)
async def test_no_write_skew_through_an_empty_range(sim):
    first, second = await sim["n1"].begin(scan("room/")), await sim["n4"].begin(scan("room/"))
    await one_survives(first.commit(put("room/a", 1)), second.commit(put("room/b", 1)))
    assert keys_of(await sim["n2"].page(prefix="room/")) == ["room/a"]


@simulated(nodes=5)
async def test_no_phantom(sim):
    await sim["n1"].put("p/1", 1)
    reader = await sim["n2"].begin(scan("p/"))
    insert = await still_waiting(sim["n3"].put("p/2", 2))
    await sim["n3"].put("q/outside", 3)
    assert keys_of((await reader.run(scan("p/")))[0]) == ["p/1"]
    read_at = (await reader.commit(put("count", 1)))["version"]
    assert await insert > read_at


@simulated(nodes=5)
async def test_no_dirty_read(sim):
    await sim["n1"].put("k", "clean")
    writer = await sim["n1"].begin(put("k", "dirty"), put("new", "dirty"))
    assert await sim["n1"].get("k") == await sim["n1"].get("k", "?consistency=stale") == "clean"
    assert keys_of(await sim["n2"].page()) == ["k"]
    locked_read = await still_waiting(sim["n2"].begin(get("k")))
    await writer.rollback()
    assert (await locked_read).results[0]["value"] == "clean"


@simulated(nodes=5)
async def test_no_fractured_read_while_a_commit_is_half_applied(sim):
    a, b = sim.key_on("n1", "n2", "n3"), sim.key_on("n3", "n4", "n5")
    await sim["n1"].atomic(put(a, 0), put(b, 0))
    await sim.settled()
    late = sim.network.hold(lambda _, to, m: isinstance(m, Apply) and to in ("n3", "n4", "n5"))
    await sim["n1"].atomic(put(a, 1), put(b, 1))
    assert await sim["n2"].get(a) == 1
    reads = [await still_waiting(r, 0.05) for r in (sim["n2"].values(a, b), sim["n2"].get(b))]
    sim.network.release(late)
    assert await asyncio.gather(*reads) == [[1, 1], 1]


@simulated()
async def test_a_read_only_transaction_keeps_its_snapshot_and_blocks_nobody(sim):
    await sim["n1"].atomic(put("a", 1), put("b", 1))
    reader = await sim["n2"].begin(get("a"), scan(), read_only=True)
    await sim["n3"].atomic(put("a", 2), {"op": "delete", "key": "b"}, put("c", 2))
    assert [await reader.get(key) for key in "abc"] == [1, 1, None]
    with pytest.raises(BadRequest, match="read-only"):
        await reader.run(put("a", 3))
    assert keys_of((await reader.commit(scan()))["results"][0]) == ["a", "b"]


@pytest.mark.parametrize(
    "ending", [[], [put("b", 1)], [check("a", 5)], [add("a", 1, max=0)]], ids=str
)
@pytest.mark.parametrize("read", [get("a", for_update=True), scan("a")], ids=["key", "range"])
@simulated()
async def test_nothing_is_concluded_from_a_read_whose_lock_was_lost(sim, read, ending):
    await sim["n1"].put("a", 1)
    txn = await sim["n1"].begin(read)
    sim.freeze("n1")
    await sim["n2"].put("a", -10)
    sim.thaw("n1")
    await sim.healthy()
    with pytest.raises(Conflict):
        await txn.commit(*ending)
    assert await sim["n2"].get("b") == MISSING
    await sim.settled()


@simulated()
async def test_a_transaction_outlives_any_node_but_its_own(sim):
    await sim["n1"].put("a", 1)
    txn = await sim["n2"].begin(get("a"), scan("p/"), put("b", 2))
    sim.crash("n1")
    await txn.commit(put("c", 3))
    assert await sim["n3"].values("a", "b", "c") == [1, 2, 3]


@simulated()
async def test_a_failed_operation_rolls_everything_back(sim):
    txn = await sim["n1"].begin(put("a", 1))
    with pytest.raises(CheckFailed, match="'b'"):
        await txn.run(check("b", 7))
    with pytest.raises(TransactionExpired, match="rolled back"):
        await txn.commit()
    assert await sim["n2"].get("a") == MISSING
    await sim.settled()


@simulated(idle_transaction_seconds=2)
async def test_an_idle_transaction_expires_and_a_busy_one_does_not(sim):
    idle, busy = await sim["n1"].begin(put("a", 1)), await sim["n1"].begin(put("b", 1))
    blocked = asyncio.ensure_future(sim["n2"].put("a", 2))
    for _ in range(3):
        await asyncio.sleep(1)
        await busy.get("b")
    await blocked
    await busy.commit()
    with pytest.raises(TransactionExpired, match="idle"):
        await idle.commit()
    with pytest.raises(UnknownTransaction):
        await busy.commit()
    assert await sim["n3"].values("a", "b") == [2, 1]


@simulated(lock_timeout_seconds=1)
async def test_the_lock_timeout_ends_a_wait_and_the_queue_behind_it(sim):
    holder = await sim["n1"].begin(put("a", 1))
    waits = [sim["n2"].put("a", 2), sim["n2"].put("a", 3), sim["n3"].begin(get("a"))]
    for error in await asyncio.gather(*waits, return_exceptions=True):
        assert isinstance(error, Conflict)
        assert "lock_timeout_seconds" in error.message
    await holder.commit()
    await sim.settled()


@simulated()
async def test_a_rollback_ends_a_lock_wait(sim):
    holder, waiter = await sim["n1"].begin(put("a", 1)), await sim["n2"].begin(put("b", 1))
    waiting = await still_waiting(waiter.run(put("a", 2)))
    await waiter.rollback()
    with pytest.raises(TransactionExpired):
        await waiting
    await holder.commit(put("b", 3))
    await sim.settled()


@simulated()
async def test_writes_that_share_a_commit_fail_and_wait_separately(sim):
    await sim["n1"].put("taken", 0)
    holder = await sim["n2"].begin(get("locked"))
    via = sim["n1"]
    must_wait = asyncio.ensure_future(via.put("locked", 1))
    *versions, failure = await asyncio.gather(
        *(via.put(f"free{n}", n) for n in range(20)),
        via.put("taken", 1, "?if_version=0"),
        return_exceptions=True,
    )
    assert len(set(versions)) == 1
    assert isinstance(failure, CheckFailed)
    assert not must_wait.done()
    assert await via.values("taken", "locked", "free19") == [0, None, 19]
    await holder.commit()
    await must_wait


@simulated(nodes=5)
async def test_a_hot_key_counts_every_addition(sim):
    answers = await asyncio.gather(*(sim[n].atomic(add("hot", 1)) for n in sim.names * 20))
    answers.sort(key=lambda answer: answer["version"])
    assert [answer["results"][0]["value"] for answer in answers] == list(range(1, 101))
