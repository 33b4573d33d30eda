"""The interleavings that each saved round must survive. Each also fails with its bug planted."""

import asyncio

import pytest

from quorlite.chaos.plants import planted
from quorlite.protocol import limits
from quorlite.protocol.errors import CheckFailed, OutcomeUnknown
from quorlite.protocol.messages import (
    Accept,
    Apply,
    Claim,
    Forward,
    Forwarded,
    LockKeys,
    Peek,
    Prepare,
    RaiseClock,
    ReadAtClock,
    ReadClock,
    Repair,
    RowsAtClock,
)
from support import Cluster, add, ask, contend, delete, get, simulated, still_waiting


async def behind_the_council(sim, key):
    """Set the wall clocks back, so that only the order of steps decides versions."""
    version = await sim["n1"].put(key, "old")
    await sim.settled()
    sim.clock_skew_seconds = dict.fromkeys(sim.names, -3600)
    return version + 1000


async def snapshot_through_n3(sim, key, version):
    """Read at a version that the clocks of n1 and n3 have reached, and that of n2 has not."""
    for member in ("n1", "n3"):
        await ask(sim, "n3", member, RaiseClock(version))
    sim.node("n3").coordinator.cluster.council.note_snapshot(version)
    return await sim["n3"].get(key, f"?as_of={version}")


async def own_clock_is_read_after_the_vote(sim):
    snapshot = await behind_the_council(sim, "k")
    late, _ = sim.hold(Prepare, "n1", "n2"), sim.hold(Prepare, "n1", "n3")
    write = await still_waiting(sim["n1"].put("k", "new"), 0.02)
    # The hold on n1's own connections leaves it free to answer n3.
    assert await snapshot_through_n3(sim, "k", snapshot) == "old"
    sim.network.release(late)
    return await write > snapshot


async def a_vote_before_the_majority_is_no_reading(sim):
    key = sim.key_on("n1", "n2", "n3")
    snapshot = await behind_the_council(sim, key)
    late, _ = sim.hold(Prepare, "n5", "n2"), sim.hold(Prepare, "n5", "n3")
    write = await still_waiting(sim["n5"].put(key, "new"), 0.02)
    assert await snapshot_through_n3(sim, key, snapshot) == "old"
    sim.network.release(late)
    return await write > snapshot


async def a_stamp_is_above_the_clocks_in_its_votes(sim):
    key = sim.key_on("n1", "n2", "n3")
    ahead = await behind_the_council(sim, key)
    await ask(sim, "n2", "n2", RaiseClock(ahead))
    # n2 has read at its clock, which n1 has yet to hear of.
    sim.hold(ReadAtClock, "n1", "n3")
    answer = sim.hold(RowsAtClock, "n2", "n1")
    read = await still_waiting(sim["n1"].atomic(get(key)), 0.005)
    # The write is prepared at n2 and n3, since n1 votes no, and is stamped by n1 and n3.
    rival = LockKeys(("n4", 0, 1), 0, 1, False, [Claim(sim.item(key), False, False)])
    await ask(sim, "n4", "n1", rival)
    sim.hold(ReadClock, "n5", "n2")
    decision = sim.hold(Accept, "n5")
    write = await still_waiting(sim["n5"].put(key, "new"), 0.035)
    sim.network.release(answer)
    snapshot = await read
    assert (snapshot["version"], snapshot["results"][0]["value"]) == (ahead, "old")
    sim.network.release(decision)
    return await write > ahead


async def a_first_read_has_the_commits_that_its_node_missed(sim):
    await behind_the_council(sim, "k")
    sim.hold(Prepare, "n2", "n1")
    await sim["n2"].put("k", "new")
    await asyncio.sleep(0.02)
    return await sim["n1"].values("k") == ["new"]


async def a_forwarded_transaction_commits_once(sim):
    await contend(sim, "k")
    answer = sim.hold(Forwarded)
    await sim["n2"].atomic(add("k", 1))
    assert answer.caught
    return await sim["n3"].get("k") == 1


SCENARIOS = {
    "early-own-clock": (3, own_clock_is_read_after_the_vote),
    "any-vote-stamps": (5, a_vote_before_the_majority_is_no_reading),
    "vote-clocks-ignored": (5, a_stamp_is_above_the_clocks_in_its_votes),
    "first-read-alone": (3, a_first_read_has_the_commits_that_its_node_missed),
    "forwarded-twice": (3, a_forwarded_transaction_commits_once),
}


@pytest.mark.parametrize("is_planted", [False, True])
@pytest.mark.parametrize("plant", SCENARIOS)
def test_it_holds_unless_its_bug_is_planted(plant, is_planted):
    nodes, scenario = SCENARIOS[plant]
    with planted(plant if is_planted else None), Cluster(nodes=nodes) as sim:
        assert sim.run(scenario(sim)) is not is_planted


@pytest.mark.parametrize("bound", [{}, {"min": 0}])
@simulated()
async def test_a_stale_own_copy_decides_neither_a_write_nor_a_failure(sim, bound):
    await sim["n1"].put("k", 0)
    await sim.settled()
    sim.network.hold(lambda _, to, m: to == "n1" and isinstance(m, Prepare | Apply | Repair))
    await sim["n2"].put("k", 5)
    assert sim.stored("n1", "k").values[1] == "0"
    assert (await sim["n1"].atomic(add("k", -1, **bound)))["results"] == [{"value": 4}]


@simulated()
async def test_a_forwarded_transaction_outlives_its_host(sim):
    await contend(sim, "k")
    with pytest.raises(CheckFailed, match="below its min"):
        await sim["n2"].atomic(add("k", -1, min=0))
    sent = sim.hold(Forward)
    adding = await still_waiting(sim["n2"].atomic(add("k", 1)), 0.02)
    assert sent.caught
    sim.crash("n1")
    assert (await asyncio.wait_for(adding, 0.1))["results"] == [{"value": 1}]


@simulated(majority_timeout_seconds=1)
async def test_a_forward_that_cannot_be_followed_up_is_not_called_a_failure(sim):
    await contend(sim, "k")
    sim.hold(Forwarded)
    adding = await still_waiting(sim["n2"].atomic(add("k", 1)), 0.05)
    sim.partition("n2")
    with pytest.raises(OutcomeUnknown):
        await adding
    assert await sim["n3"].get("k") == 1


@pytest.mark.parametrize("stalled", ["n1", "n2"])
@simulated()
async def test_a_first_read_does_not_wait_for_a_stalled_disk(sim, stalled):
    await behind_the_council(sim, "k")
    sim.disks[stalled].extra_sync_seconds = 60
    await sim["n3"].put("k", "new")
    for node in ("n1", "n2", "n3"):
        assert await asyncio.wait_for(sim[node].values("k"), 0.2) == ["new"]
    await sim.until(lambda: stalled in sim.node("n3").peers.slow)


@simulated(nodes=5)
async def test_a_first_read_does_not_wait_for_the_only_peer_that_would_do(sim):
    key = sim.key_on("n2", "n3", "n4")
    await sim["n2"].put(key, "v")
    assert sim.node("n2").coordinator.cluster.council.members == ("n1", "n2", "n3")
    sim.hold(ReadAtClock, "n2", "n3")
    assert await asyncio.wait_for(sim["n2"].values(key), 0.2) == ["v"]


@simulated()
async def test_a_peek_reads_no_more_than_a_slice_at_once(sim):
    keys = ["a", "b", "c", "d"]
    for key in keys:
        await sim["n1"].put(key, "x" * (limits.SLICE_BYTES // 2))
    await asyncio.sleep(0.02)
    answer = await ask(sim, "n1", "n1", Peek([Claim(sim.item(key), True, True) for key in keys]))
    assert len(answer.rows) == 2
    deleted = await sim["n1"].atomic(*map(delete, keys))
    assert deleted["results"] == [{"deleted": True}] * 4


@simulated(nodes=5)
async def test_nodes_that_differ_on_who_is_slow_do_not_deadlock_on_one_key(sim):
    key = sim.key_on("n1", "n2", "n3")
    sim.crash("n3")
    await sim["n4"].put(key, 0)
    for node, slow in (("n4", {"n1"}), ("n5", set())):
        peers = sim.node(node).peers
        peers.delays.slow_among, peers.slow = lambda _, slow=slow: slow, slow

    async def add_one(node):
        txn = await sim[node].begin(get(key, for_update=True))
        await txn.commit(add(key, 1))

    holder = await sim["n1"].begin(get(key, for_update=True))
    rivals = await still_waiting(asyncio.gather(add_one("n4"), add_one("n5")), 0.02)
    await holder.rollback()
    await rivals
    assert await sim["n4"].get(key) == 2
