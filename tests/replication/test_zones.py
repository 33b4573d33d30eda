"""A running cluster keeps itself spread over zones, and goes on without any one of them."""

import asyncio
from functools import partial

import pytest

from support import put, simulated

KEYS = [f"k{number:02}" for number in range(24)]
ROWS = [[number] for number in range(24)]
SIX = {"nodes": 6, "shards": 8, "history_seconds": 0.5}


def nodes_in(sim, zone):
    return [name for name in sim.processes if sim.zones.get(name) == zone]


async def status(sim, name="n1"):
    return await sim[name].request("GET", "/v1/status")


async def at_rest(sim):
    """Wait until every running node knows the others' zones, and has nothing left to move."""
    zones = {name: sim.zones[name] for name in sim.processes if sim.zones.get(name)}

    def has_arrived(name):
        node = sim.processes[name].host.node
        catalog = node and node.takes_requests and node.membership.catalog
        if not catalog or catalog.target or node.coordinator.reconfigurer.plan:
            return False
        return catalog.zones == zones and node.peers.up == {*catalog.members} == {*sim.processes}

    await sim.until(lambda: all(map(has_arrived, sim.processes)), seconds=60)
    await asyncio.sleep(2)


async def fill(sim, replicas=5):
    await sim["n1"].atomic(*(put(key, key) for key in KEYS))
    await sim["n1"].sql(f"CREATE TABLE own (id INTEGER PRIMARY KEY) WITH (replicas = {replicas})")
    await sim["n1"].sql("INSERT INTO own VALUES " + ", ".join(f"({n})" for [n] in ROWS))


async def loses_any_zone(sim):
    await asyncio.sleep(1)
    assert (await status(sim))["summary"].endswith("Any one of the zones a, b, c may be lost.")
    for zone in "abc":
        sim.crash(*(lost := nodes_in(sim, zone)))
        via = sim[next(iter(sim.processes))]
        assert await via.values(*KEYS) == KEYS
        await via.atomic(*(put(key, key) for key in KEYS))
        assert await via.rows("SELECT id FROM own ORDER BY id") == ROWS
        await via.sql("UPDATE own SET id = id")
        assert (await status(sim, next(iter(sim.processes))))["can_lose_zones"] == []
        await sim.restart(*lost)


@pytest.mark.long
@simulated(**SIX, zones="aabbcc")
async def test_six_nodes_in_three_zones_lose_any_zone_and_go_on(sim):
    await fill(sim)
    await loses_any_zone(sim)


@pytest.mark.long
@pytest.mark.parametrize("together", [False, True])
@simulated(**SIX)
async def test_a_cluster_that_is_given_zones_spreads_itself(sim, together):
    await fill(sim)
    sim.zones = dict(zip(sim.names, "aabbcc", strict=True))
    for names in [sim.names] if together else [[name] for name in sim.names]:
        sim.crash(*names, power_lost=False)
        await sim.restart(*names)
    await at_rest(sim)
    await loses_any_zone(sim)
    await sim.settled()


@pytest.mark.long
@simulated(nodes=4, shards=8, zones="aabb")
async def test_a_third_zone_is_used_by_joins_a_removal_and_a_change_of_zone(sim):
    await fill(sim, replicas=2)
    await sim["n1"].sql("ALTER TABLE own SET (replicas = 4)")
    sim.join("n5", "c")
    sim.join("n6", "a")
    sim.join("n7", "b")
    await at_rest(sim)
    assert await sim["n1"].rows("PRAGMA table_placement(own)") == [["replicas", 4]]
    await sim["n1"].sql("ALTER TABLE own SET (replicas = 5)")
    sim.crash("n3")
    await sim["n1"].post("/v1/cluster/remove", node="n3")
    sim.crash("n2")
    sim.zones["n2"] = "c"
    sim.start("n2")
    await at_rest(sim)
    await loses_any_zone(sim)


@pytest.mark.long
@simulated(**SIX, zones="aabbcc")
async def test_with_a_node_down_only_the_rest_of_its_zone_may_be_lost(sim):
    sim.freeze("n6")
    await asyncio.sleep(2)
    report = await status(sim, "n4")
    assert [node["zone"] for node in report["nodes"]] == list("aabbcc")
    assert report["summary"].endswith("Of the zones, only c may be lost.")
    assert report["can_lose_zones"] == ["c"]


@pytest.mark.long
@simulated(nodes=4, shards=8, zones="aabb")
async def test_status_says_what_two_zones_and_a_node_without_one_need(sim):
    report = await status(sim)
    assert report["summary"].endswith("Any one node may be lost. No whole zone may be lost.")
    [notice] = report["notices"]
    assert "add nodes in other zones" in notice
    sim.join("n5")
    await at_rest(sim)
    report = await status(sim)
    assert report["can_lose_zones"] == ["a", "b"]
    [notice] = report["notices"]
    assert "a zone of its own: n5." in notice


@pytest.mark.long
@pytest.mark.parametrize("database", ["main", "placed"])
@simulated(**SIX, zones="aabbcc")
async def test_status_gives_the_statement_that_spreads_a_crowded_table(sim, database):
    await sim["n1"].sql("CREATE DATABASE 'old.db'")
    settings = (await sim["n1"].sql("ATTACH 'old.db' AS placed", settings={}))["settings"]
    run = partial(sim["n1"].rows, settings=settings)
    await run(f"CREATE TABLE {database}.crowded (x) WITH (nodes = 'n1,n2,n3')")
    await run("INSERT INTO crowded VALUES (1)")
    await asyncio.sleep(2)
    report = await status(sim)
    assert report["can_lose_zones"] == ["b", "c"]
    [notice] = report["notices"]
    assert ("the database 'old.db'" in notice) == (database == "placed")
    await run(notice.split("`")[1])
    await asyncio.sleep(6)
    report = await status(sim)
    assert (report["can_lose_zones"], report["notices"]) == (["a", "b", "c"], [])
    assert await run("SELECT x FROM crowded") == [[1]]
