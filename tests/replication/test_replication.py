import asyncio

import pytest

from quorlite.chaos.inspection import stored_rows
from quorlite.chaos.sim.disk import SimulatedDisk
from quorlite.protocol.errors import (
    CheckFailed,
    OutcomeUnknown,
    SnapshotTooOld,
    StartupError,
    Unavailable,
)
from quorlite.protocol.messages import CompareLog, Fetched
from support import MISSING, Cluster, delete, keys_of, put, scan, simulated


@simulated(nodes=5, replicas=5)
async def test_a_majority_read_takes_the_highest_version(sim):
    # Without anti-entropy, only the read's own rule can give the right answer.
    sim.hold(Fetched)
    sim.crash("n4", "n5")
    await sim["n1"].put("x", 20)
    await asyncio.sleep(0.1)
    sim.crash("n1")
    await sim.restart("n4")
    await sim["n2"].put("x", 30)
    sim.crash("n2")
    await sim.restart("n5")
    assert sim.stored("n5", "x") is None
    assert await sim["n5"].get("x") == 30
    await sim.until(lambda: sim.stored("n5", "x"), 0.05)
    assert sim.stored("n5", "x").values == ("x", "30", None, None)


@pytest.mark.parametrize(("nodes", "replicas"), [(1, 1), (2, 1), (4, 3), (5, 3), (5, 5), (7, 5)])
def test_a_shard_survives_a_minority_and_no_more(nodes, replicas):
    async def scenario(sim):
        key = sim.key_on(*sim.names[-replicas:])
        await sim["n1"].put(key, 1)
        await sim.settled()
        assert [name for name in sim.names if sim.stored(name, key)] == sim.names[-replicas:]
        losses = sim.names[::-1][: replicas // 2 + 1]
        sim.crash(*losses[:-1])
        await sim["n1"].put(key, 2)
        assert await sim["n1"].get(key) == 2
        sim.crash(losses[-1])
        for request in (sim["n1"].get(key), sim["n1"].put(key, 3), sim["n1"].page()):
            with pytest.raises(Unavailable):
                await request
        await sim.restart(*losses)
        assert await sim["n1"].get(key) == 2

    with Cluster(nodes, replicas) as sim:
        sim.run(scenario(sim))


@simulated()
async def test_the_minority_refuses_in_time_and_still_serves_stale_reads(sim):
    await sim["n1"].put("k", 1)
    await sim.settled()
    sim.partition("n1")
    await sim["n2"].put("k", 2)
    await asyncio.sleep(1)
    started = sim.scheduler.now
    requests = [sim["n1"].put("k", 3) for _ in range(5)] + [sim["n1"].get("k")]
    for error in await asyncio.gather(*requests, return_exceptions=True):
        assert isinstance(error, Unavailable)
        assert "n2, n3" in error.message
    assert sim.scheduler.now - started < 5.1
    assert await sim["n1"].get("k", "?consistency=stale") == 1
    with pytest.raises(Unavailable):
        await sim["n1"].request("GET", "/v1/health")
    sim.heal()
    await sim.settled()
    assert await sim["n1"].get("k", "?consistency=stale") == 2


@simulated()
async def test_a_frozen_node_delays_nobody(sim):
    sim.freeze("n1")
    started = sim.scheduler.now
    await sim["n2"].put("k", 1)
    assert await sim["n3"].get("k") == 1
    assert keys_of(await sim["n3"].page()) == ["k"]
    assert sim.scheduler.now - started < 0.05


@simulated(history_seconds=1)
async def test_a_deleted_key_does_not_come_back_with_an_absent_replica(sim):
    await sim["n1"].put("k", 1)
    await sim.settled()
    await asyncio.sleep(1)
    sim.crash("n3")
    await sim["n1"].delete("k")
    await asyncio.sleep(10)
    assert sim.count("n1", "history_1") == 0
    await sim.restart("n3")
    sim.crash("n1")
    assert sim.stored("n3", "k").values
    assert await sim["n3"].get("k") == MISSING


@pytest.mark.parametrize("in_transaction", [False, True])
@simulated()
async def test_a_scan_pages_over_a_replica_that_missed_deletes(sim, in_transaction):
    await sim["n1"].atomic(*(put(f"k{n}", n) for n in range(1, 7)))
    await asyncio.sleep(1)
    sim.crash("n3")
    await sim["n1"].atomic(*(delete(f"k{n}") for n in range(1, 4)))
    await sim.restart("n3")
    sim.crash("n1")
    assert sim.stored("n3", "k1").values
    if in_transaction:
        assert keys_of((await sim["n3"].begin(scan(limit=2))).results[0]) == ["k4", "k5"]
        return
    first = await sim["n3"].page(limit=2)
    second = await sim["n2"].page(limit=2, cursor=first["cursor"])
    assert (keys_of(first), keys_of(second), second["cursor"]) == (["k4", "k5"], ["k6"], None)


@simulated(nodes=5)
async def test_a_stale_node_catches_up_by_itself_at_the_cost_of_what_it_missed(sim):
    await sim["n1"].atomic(*(put(f"old{n}", n) for n in range(3000)))
    await asyncio.sleep(2)
    sim.crash("n3")
    key = sim.key_on("n1", "n2", "n3")
    await sim["n1"].put(key, 1)
    reader = await sim["n2"].begin(read_only=True)
    await sim["n1"].put(key, 2)
    await sim["n1"].delete(key)
    fetched = []
    sim.network.hold(lambda _, __, m: isinstance(m, Fetched) and fetched.extend(m.changes))
    await sim.restart("n3")
    await sim.until(lambda: sim.stored("n3", key))
    assert [change.row.values for change in fetched] == [
        (key, "1", None, None),
        (key, "2", None, None),
        None,
    ]
    assert sim.count("n3", "history_1") == 2
    assert await reader.get(key) == 1


@simulated()
async def test_catching_up_pages_through_one_large_commit(sim):
    sim.crash("n3")
    await sim["n1"].atomic(*(put(f"k{n}", n) for n in range(4500)))
    pages = []
    # An audit compares logs too, and waits for nothing.
    sim.network.hold(
        lambda at, _, m: at == "n3" and isinstance(m, CompareLog) and m.wait and pages.append(m)
    )
    await sim.restart("n3")
    await asyncio.sleep(2)
    assert stored_rows(sim, "n3") == stored_rows(sim, "n1")
    assert len(pages) == 3


@pytest.mark.parametrize("absent", [[], ["n3"]])
@simulated(history_seconds=1, idempotency_seconds=3)
async def test_history_tombstones_answers_and_decisions_are_collected(sim, absent):
    sim.crash(*absent)
    for number in range(10):
        await sim["n1"].put("kept", number, idempotency_key=f"key{number}")
        await sim["n2"].put(f"gone{number}", number)
        await sim["n2"].delete(f"gone{number}")
    tables = ["rows_1", "history_1", "rows_2", "decisions", "prepared", "log"]
    assert all(sim.count("n2", table) > 9 for table in ("rows_1", "history_1", "rows_2", "log"))
    assert sim.count("n2", "decisions")
    await asyncio.sleep(8)
    if absent:
        assert [sim.count("n2", table) for table in tables] == [11, 0, 10, 0, 0, 21]
        await sim.restart(*absent)
        await asyncio.sleep(8)
    for name in sim.names:
        assert [sim.count(name, table) for table in tables] == [1, 0, 0, 0, 0, 0]
    assert await sim["n3"].get("kept") == 9


@simulated()
async def test_the_decisions_of_an_earlier_boot_are_collected(sim):
    await sim["n1"].put("k", 1)
    sim.crash("n1")
    await asyncio.sleep(5)
    assert sim.count("n2", "decisions") == 1
    await sim.restart("n1")
    await asyncio.sleep(5)
    assert [sim.count(name, "decisions") for name in sim.names] == [0, 0, 0]


@simulated(history_seconds=2)
async def test_a_snapshot_past_the_history_is_refused_even_by_a_node_that_was_away(sim):
    await sim["n1"].atomic(put("a", 0), put("b", 0))
    await asyncio.sleep(1)
    sim.crash("n3")
    await sim["n1"].put("b", 1)
    reader, page = await sim["n1"].begin(read_only=True), await sim["n1"].page(limit=1)
    await sim["n1"].put("b", 2)
    assert await reader.get("b") == 1
    await asyncio.sleep(5)
    await sim.restart("n3")
    await asyncio.sleep(1)
    assert min(sim.node("n3").replica.store.horizon.values()) > page["version"]
    for read in (reader.get("b"), sim["n3"].page(cursor=page["cursor"])):
        with pytest.raises(SnapshotTooOld):
            await read


@simulated()
async def test_a_wiped_node_does_not_vote(sim):
    sim.crash("n3")
    await sim["n1"].put("k", "value")
    sim.crash("n1", "n2")
    sim.disks["n2"] = SimulatedDisk(sim.random)
    sim.start("n2", "n3")
    for name in ("n2", "n3"):
        with pytest.raises(Unavailable):
            await sim[name].get("k")
        wiped = (await sim[name].request("GET", "/v1/status"))["nodes"][1]
        assert not wiped["up"]
        assert "does not vote" in wiped["problem"]
    sim.start("n1")
    for name in sim.names:
        assert await sim[name].get("k") == "value"
    await sim["n2"].put("k", "it still coordinates")


@simulated()
async def test_a_wiped_majority_does_not_found_a_new_cluster(sim):
    await sim["n1"].put("k", "value")
    sim.crash(*sim.names)
    sim.disks |= {name: SimulatedDisk(sim.random) for name in ("n1", "n2")}
    for names in (["n1", "n2"], ["n3"]):
        sim.start(*names)
        with pytest.raises(Unavailable):
            await sim["n1"].get("k")


@pytest.mark.parametrize("idle_seconds", [1.5, 1.75, 2, 2.25, 5])
@simulated()
async def test_a_directory_restored_from_an_older_copy_does_not_vote(sim, idle_seconds):
    await sim["n1"].put("k", "old")
    await asyncio.sleep(2)
    copy = sim.disks["n2"].durable
    await sim["n1"].put("other", 1)
    await asyncio.sleep(idle_seconds)
    sim.crash("n3")
    await sim["n1"].put("k", "new")
    sim.crash("n1", "n2")
    sim.disks["n2"].durable = copy
    sim.start("n2", "n3")
    for name in ("n2", "n3"):
        with pytest.raises(Unavailable):
            await sim[name].get("k")
    sim.start("n1")
    assert await sim["n2"].get("k") == "new"


@pytest.fixture
def foreign():
    with Cluster(seed=1) as other:
        return other.disks["n2"].durable


@simulated()
async def test_a_directory_of_another_cluster_does_not_vote(sim, foreign):
    sim.crash("n3")
    await sim["n1"].put("k", 1)
    sim.crash("n1", "n2")
    sim.disks["n2"].durable = foreign
    sim.start("n2", "n3")
    with pytest.raises(Unavailable):
        await sim["n3"].get("k")
    status = await sim["n3"].request("GET", "/v1/status")
    assert "another cluster" in status["nodes"][1]["problem"]


def test_swapped_directories_are_refused():
    with Cluster() as sim:
        sim.crash("n1", "n2")
        sim.disks["n1"] = sim.disks["n2"]
        sim.start("n1")
        with pytest.raises(StartupError, match="belongs to node n2"):
            sim.run(asyncio.sleep(1))


@simulated()
async def test_full_disks(sim):
    sim.disks["n2"].full = True
    await sim["n1"].put("a", 1)
    await sim["n3"].put("b", 2)
    with pytest.raises(Unavailable, match="No space left"):
        await sim["n2"].put("c", 3)
    sim.disks["n3"].full = True
    with pytest.raises(OutcomeUnknown):
        await sim["n3"].put("c", 3)
    with pytest.raises(Unavailable, match="disks have room"):
        await sim["n1"].put("d", 4)
    sim.disks["n2"].full = sim.disks["n3"].full = False
    await sim.healthy()
    await sim.settled()
    assert await sim["n2"].values("a", "b", "c", "d") == [1, 2, None, None]


@pytest.mark.parametrize("fast", [["n1"], ["n1", "n2", "n3"]])
@simulated()
async def test_wall_clocks_do_not_order_writes(sim, fast):
    sim.clock_skew_seconds |= dict.fromkeys(fast, 3600)
    first = await sim["n1"].put("k", "first")
    second = await sim["n2"].put("k", "second")
    assert await sim["n3"].get("k") == "second"
    sim.clock_skew_seconds |= dict.fromkeys(fast, 0)
    assert first < second < (await sim["n1"].delete("k"))["version"]
    assert await sim["n3"].get("k") == MISSING
    with pytest.raises(CheckFailed):
        await sim["n1"].put("k", "third", f"?if_version={second}")
