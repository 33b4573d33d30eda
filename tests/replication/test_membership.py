"""Growing, shrinking and rebuilding a cluster."""

import asyncio

import pytest

from quorlite.chaos.inspection import stored_rows
from quorlite.chaos.sim.disk import SimulatedDisk
from quorlite.protocol.errors import BadRequest, NotFound, StartupError, Unavailable
from quorlite.protocol.messages import Accept, AcceptorState, Adopt, Apply, Copied
from support import MISSING, Cluster, keys_of, put, simulated, still_waiting

KEYS = [f"k{number:02}" for number in range(40)]
SHORT_HISTORY = {"history_seconds": 0.5, "shards": 8}


async def status(sim, name):
    return await sim[name].request("GET", "/v1/status")


async def whole(sim, *names):
    """Wait until these are the members, and none of them sees anything left to do."""
    for _ in range(300):
        await asyncio.sleep(0.1)
        seen = [await status(sim, name) for name in names]
        members = [{node["name"] for node in each["nodes"] if node["up"]} for each in seen]
        listed = all(len(each["nodes"]) == len(names) for each in seen)
        if (
            listed
            and all(up == {*names} for up in members)
            and not any(s["changing"] for s in seen)
        ):
            return seen[0]
    raise AssertionError(seen)


async def fill(sim):
    """Write keys and let their log entries be collected, so that only a copy can bring them."""
    await sim["n1"].atomic(*(put(key, key) for key in KEYS))
    await sim.until(lambda: not any(sim.count(name, "log") for name in sim.processes))


async def has_everything(sim, name):
    assert await sim[name].values(*KEYS) == KEYS
    assert await sim[name].rows("SELECT count(*) FROM kv WHERE key LIKE 'k__'") == [[len(KEYS)]]


async def remove(sim, name, via="n1"):
    await sim[via].post("/v1/cluster/remove", node=name)


def catalog(sim, name):
    node = sim.processes[name].host.node
    return node and node.coordinator and node.coordinator.cluster.placement.catalog


async def until_moving(sim, *names):
    await sim.until(lambda: all(catalog(sim, n) and catalog(sim, n).target for n in names))


@pytest.mark.long
@simulated(**SHORT_HISTORY)
async def test_new_nodes_take_their_share_and_the_old_ones_let_it_go(sim):
    await fill(sim)
    sim.join("n4")
    sim.join("n5")
    report = await whole(sim, *sim.names)
    assert sorted(node["shards"] for node in report["nodes"]) == [4, 5, 5, 5, 5]
    assert report["can_lose"] == 1
    await sim.settled()
    assert sum(len(stored_rows(sim, name)) for name in sim.names) == 3 * len(KEYS)
    await has_everything(sim, "n5")


@pytest.mark.long
@simulated(**SHORT_HISTORY)
async def test_every_founder_can_be_replaced(sim):
    await fill(sim)
    await sim["n1"].script(
        "CREATE TABLE pinned (id INTEGER PRIMARY KEY, name UNIQUE) WITH (nodes = 'n1')",
        "INSERT INTO pinned (name) VALUES ('a'), ('b')",
        "CREATE VIEW names AS SELECT name FROM pinned",
    )
    # With the clocks this far behind, only the old council's clock keeps versions rising.
    before = await sim["n1"].put("last", 1)
    members = list(sim.names)
    for old, new in (("n1", "n4"), ("n2", "n5"), ("n3", "n6")):
        sim.join(new)
        sim.clock_skew_seconds[new] = -3600
        await whole(sim, *members, new)
        await remove(sim, old, via=new)
        members = [*members[1:], new]
        await whole(sim, *members)
        sim.crash(old)
    await has_everything(sim, "n4")
    assert await sim["n5"].rows("SELECT name FROM names ORDER BY 1") == [["a"], ["b"]]
    assert await sim["n6"].put("other", 2) > before


@simulated(nodes=4, **SHORT_HISTORY)
async def test_a_dead_council_member_is_replaced_and_then_another_may_die(sim):
    await fill(sim)
    sim.crash("n2")
    await remove(sim, "n2")
    report = await whole(sim, "n1", "n3", "n4")
    assert all(node["council"] and node["shards"] == 8 for node in report["nodes"])
    sim.crash("n1")
    await has_everything(sim, "n4")
    await sim["n3"].put("still", "writable")


@simulated(nodes=1, replicas=1, **SHORT_HISTORY)
async def test_one_node_grows_into_three(sim):
    await fill(sim)
    sim.join("n2")
    sim.join("n3")
    assert (await whole(sim, *sim.names))["can_lose"] == 0
    await sim["n2"].post("/v1/cluster/replicas", replicas=3)
    assert (await whole(sim, *sim.names))["can_lose"] == 1
    sim.crash("n1")
    await has_everything(sim, "n3")

    # Its config lists nobody else, and yet it does not found a new cluster.
    sim.disks["n1"] = SimulatedDisk(sim.random)
    sim.start("n1")
    await has_everything(sim, "n1")


@pytest.mark.parametrize("damage", ["wiped", "older copy"])
@simulated(**SHORT_HISTORY)
async def test_a_node_that_lost_its_directory_rebuilds_itself(sim, damage):
    await sim["n1"].put("deleted", 1)
    await asyncio.sleep(2)
    older = sim.disks["n2"].durable
    await sim["n1"].delete("deleted")
    await fill(sim)
    sim.crash("n2")
    sim.disks["n2"].durable = older if damage == "older copy" else None
    sim.start("n2")
    await whole(sim, *sim.names)
    await sim.settled()
    assert [item.key.decode() for item in stored_rows(sim, "n2")] == KEYS
    sim.crash("n1")
    await has_everything(sim, "n2")


@simulated(**SHORT_HISTORY)
async def test_a_node_does_not_vote_for_the_directory_that_it_lost_while_it_copies(sim):
    await fill(sim)
    sim.hold(Copied)
    sim.crash("n2")
    sim.disks["n2"] = SimulatedDisk(sim.random)
    sim.start("n2")
    await until_moving(sim, *sim.names)
    sim.crash("n1")
    for name in ("n2", "n3"):
        with pytest.raises(Unavailable):
            await sim[name].get("k00")


@simulated(replicas=1, shards=3)
async def test_a_directory_with_the_only_copy_is_not_given_up(sim):
    await sim["n1"].atomic(*(put(key, key) for key in KEYS))
    sim.crash("n2")
    own, sim.disks["n2"] = sim.disks["n2"], SimulatedDisk(sim.random)
    sim.start("n2")
    await asyncio.sleep(5)
    assert "no majority without n2" in " ".join((await status(sim, "n2"))["problems"])
    with pytest.raises(BadRequest, match="no majority without n2"):
        await remove(sim, "n2")
    sim.crash("n2")
    sim.disks["n2"] = own
    await sim.restart("n2")
    await has_everything(sim, "n1")


@simulated(nodes=4, shards=8)
async def test_unsafe_wishes_are_refused_with_the_reason(sim):
    await sim["n1"].sql("CREATE TABLE lonely (a) WITH (nodes = 'n4')")
    with pytest.raises(NotFound, match="no node 'n9'"):
        await remove(sim, "n9")
    with pytest.raises(BadRequest, match="5 replicas need as many nodes"):
        await sim["n1"].post("/v1/cluster/replicas", replicas=5)
    sim.crash("n4")
    await asyncio.sleep(0.1)
    with pytest.raises(BadRequest, match="table lonely has no majority without n4"):
        await remove(sim, "n4")
    await sim.restart("n4")
    await remove(sim, "n4")
    await whole(sim, "n1", "n2", "n3")
    with pytest.raises(BadRequest, match="fewer nodes than the 3"):
        await remove(sim, "n3")


@pytest.mark.long
@simulated(nodes=4, **SHORT_HISTORY)
async def test_a_shard_that_comes_back_does_not_bring_its_old_rows(sim):
    await fill(sim)
    await sim["n1"].post("/v1/cluster/replicas", replicas=1)
    await whole(sim, *sim.names)
    for key in KEYS[1:]:
        await sim["n1"].delete(key)
    await sim.until(lambda: not any(sim.count(name, "log") for name in sim.names))
    await sim["n1"].post("/v1/cluster/replicas", replicas=3)
    await whole(sim, *sim.names)
    assert keys_of(await sim["n1"].page()) == KEYS[:1]
    await sim.settled()


@pytest.mark.parametrize("moment", [Accept, Adopt, Copied])
@simulated(**SHORT_HISTORY)
async def test_a_move_outlives_the_node_that_drives_it(sim, moment):
    await fill(sim)
    sim.join("n4")
    await sim.until(lambda: catalog(sim, "n1") and "n4" in catalog(sim, "n1").members)
    hold = sim.hold(moment, "n1", "n4" if moment is Copied else "n2")
    await sim.until(lambda: hold.caught)
    sim.crash("n1")
    sim.network.release(hold)
    await sim.until(lambda: catalog(sim, "n4") and "n4" in catalog(sim, "n4").map.nodes)
    await has_everything(sim, "n4")


async def lose_a_node_that_is_joining(sim):
    await fill(sim)
    copying = sim.hold(Copied)
    sim.join("n4")
    await until_moving(sim, *sim.names)
    sim.crash("n4")
    sim.network.release(copying)


@simulated(replicas=1, **SHORT_HISTORY)
async def test_a_move_to_a_node_that_dies_is_given_up(sim):
    await lose_a_node_that_is_joining(sim)
    await asyncio.sleep(3)
    assert catalog(sim, "n1").target
    await remove(sim, "n4")
    await whole(sim, "n1", "n2", "n3")
    await has_everything(sim, "n3")


@simulated(**SHORT_HISTORY)
async def test_a_move_ends_without_a_dead_node_where_the_rest_are_a_majority(sim):
    await lose_a_node_that_is_joining(sim)
    await sim.until(lambda: catalog(sim, "n1") and "n4" in catalog(sim, "n1").map.nodes)
    await remove(sim, "n4")
    await whole(sim, "n1", "n2", "n3")
    await has_everything(sim, "n3")


@simulated(nodes=1, replicas=1, shards=2)
async def test_a_move_waits_for_a_commit_in_doubt_and_the_council_keeps_its_decision(sim):
    sim.join("n2")
    await whole(sim, *sim.names)
    key = sim.key_on("n2")
    sim.hold(Apply, "n1", "n2")
    await sim["n1"].put(key, "decided")
    sim.crash("n2")
    sim.network.holds.clear()
    sim.start("n2")
    await sim.healthy()
    await remove(sim, "n1")
    await whole(sim, "n2")
    assert await sim["n2"].get(key) == "decided"


@simulated(nodes=4, shards=8)
async def test_a_council_does_not_move_before_its_new_member_has_the_acceptor_state(sim):
    hold = sim.hold(AcceptorState, target="n4")
    await remove(sim, "n3")
    finished = await still_waiting(whole(sim, "n1", "n2", "n4"), 5)
    assert hold.caught
    sim.network.release(hold)
    await finished


@simulated(**SHORT_HISTORY)
async def test_a_node_that_slept_through_a_move_does_not_serve_the_old_placement(sim):
    await fill(sim)
    sim.hold(Copied)
    sim.join("n4")
    await until_moving(sim, *sim.names)
    sim.freeze("n3")
    sim.network.holds.clear()
    sim.network.resume()
    await sim.until(lambda: catalog(sim, "n1") and not catalog(sim, "n1").target)
    for key in KEYS:
        await sim["n4"].delete(key)
    sim.thaw("n3")
    await whole(sim, *sim.names)
    assert {await sim["n3"].get(key) for key in KEYS} == {MISSING}
    await sim.settled()


@pytest.mark.long
@simulated(nodes=4, shards=8)
async def test_a_removed_node_stays_out_until_it_comes_with_an_empty_directory(sim):
    await remove(sim, "n4")
    await whole(sim, "n1", "n2", "n3")
    sim.crash("n4")
    sim.start("n4")
    await asyncio.sleep(3)
    assert sim.processes["n4"].host.node is None
    assert len((await status(sim, "n1"))["nodes"]) == 3
    sim.crash("n4")
    sim.join("n4")
    await whole(sim, *sim.names)


def test_a_stranger_is_told_how_to_join():
    with Cluster(nodes=4) as sim:
        sim.run(remove(sim, "n4"))
        sim.run(whole(sim, "n1", "n2", "n3"))
        sim.crash("n4")
        sim.disks["n4"] = SimulatedDisk(sim.random)
        sim.start("n4")
        with pytest.raises(StartupError, match="--join"):
            sim.run(asyncio.sleep(1))


@pytest.mark.long
@simulated()
async def test_plain_requests_do_not_notice_a_change(sim):
    sim.join("n4")
    finished = asyncio.ensure_future(whole(sim, *sim.names))
    number = 0
    while not finished.done():
        number += 1
        via = sim[f"n{number % 3 + 1}"]
        await via.put("counter", number)
        assert await via.get("counter") == number
    await finished


@simulated(nodes=5, replicas=5)
async def test_status_says_what_is_wrong_and_what_more_can_be_borne(sim):
    said = []
    for name in ("n5", "n4", "n3", None):
        await asyncio.sleep(1)
        report = await status(sim, "n1")
        said.append((report["can_lose"], report["summary"].split(":")[0], len(report["problems"])))
        sim.crash(*[name] * bool(name))
    assert said == [
        (2, "Healthy", 0),
        (1, "Degraded", 1),
        (0, "Degraded", 2),
        (0, "Unavailable", 4),
    ]
    assert report["problems"][-1] == "n5 is down. Start it."


@pytest.mark.parametrize("wiped", [False, True])
@simulated(nodes=4, shards=8)
async def test_a_table_on_two_nodes_outlives_either(sim, wiped):
    await sim["n1"].script("CREATE TABLE t (a) WITH (nodes = 'n1,n2')", "INSERT INTO t VALUES (1)")
    sim.crash("n2")
    if wiped:
        sim.join("n2")
    else:
        await asyncio.sleep(0.1)
        await remove(sim, "n2")
    await whole(sim, *sim.processes)
    await sim["n3"].sql("INSERT INTO t VALUES (2)")
    assert await sim["n4"].rows("SELECT sum(a) FROM t") == [[3]]
    await sim.settled()


def test_a_directory_that_founded_its_own_cluster_cannot_join_another():
    with Cluster(nodes=1, replicas=1) as sim:
        with Cluster(nodes=2, replicas=1, seed=1) as other:
            other.run(remove(other, "n1"))
            other.run(whole(other, "n2"))
            foreign = other.disks["n2"].durable
        sim.join("n2")
        sim.disks["n2"].durable = foreign
        with pytest.raises(StartupError, match="another cluster"):
            sim.run(asyncio.sleep(1))
