"""Idle connections carry nothing, and yet a failure is noticed wherever it matters.

With twelve nodes the council is n1 to n3, and a node's turn to poll another comes every 4 s.
"""

import asyncio
from collections import Counter

import pytest

from quorlite.protocol import limits
from quorlite.protocol.messages import Accept, AskProgress, Heartbeat, Ran
from support import Cluster, get, put, simulated, still_waiting

TWELVE = {"nodes": 12, "shards": 12}
SUSPECT_SECONDS = limits.SUSPECT_AFTER_HEARTBEATS * limits.HEARTBEAT_SECONDS
FAR_FROM_THE_COUNCIL = ("n7", "n8", "n9")


async def idle_traffic(sim):
    """Count a second's messages by kind, once the cluster is quiet."""
    await asyncio.sleep(2)
    counts = Counter()
    hold = sim.network.hold(lambda source, target, message: counts.update([type(message)]))
    await asyncio.sleep(1)
    sim.network.release(hold)
    return counts


def others(sim, name):
    return [sim.node(other) for other in sim.names if other != name]


@pytest.mark.long
def test_each_further_node_adds_as_many_idle_messages_and_no_heartbeats():
    counts = []
    for nodes in (5, 8, 11):
        with Cluster(nodes, shards=4) as sim:
            counts.append(sim.run(idle_traffic(sim)))
    few, some, many = (each.total() for each in counts)
    assert many - some <= 1.1 * (some - few)
    assert counts[-1][Heartbeat] <= 1.1 * counts[0][Heartbeat]


@pytest.mark.long
@simulated(**TWELVE)
async def test_every_node_soon_knows_that_an_idle_one_has_frozen_and_that_it_is_back(sim):
    await asyncio.sleep(2)
    sim.freeze("n8")
    await sim.until(lambda: not any("n8" in node.peers.up for node in others(sim, "n8")), 2.6)
    sim.thaw("n8")
    await sim.until(lambda: all("n8" in node.peers.up for node in others(sim, "n8")), 1)


@pytest.mark.long
@simulated(**TWELVE)
async def test_a_cut_between_two_idle_nodes_is_found_in_turn(sim):
    await asyncio.sleep(2)
    sim.network.cut.add(("n5", "n8"))
    await sim.until(lambda: "n8" not in sim.node("n5").peers.up, 5)
    assert "n8" in sim.node("n6").peers.up


@pytest.mark.long
@pytest.mark.parametrize("held", ["lock", "prepared commit", "fragment"])
@simulated(**TWELVE)
async def test_a_replica_notices_at_once_that_a_node_with_something_here_has_frozen(sim, held):
    key = sim.key_on(*FAR_FROM_THE_COUNCIL)
    await sim["n1"].sql("CREATE TABLE t (x) WITH (nodes = 'n7', replicas = 1)")
    if held == "lock":
        await sim["n5"].begin(get(key, for_update=True))
    elif held == "prepared commit":
        sim.hold(Accept, "n5")
        await still_waiting(sim["n5"].atomic(put(key, 1)), 0.02)
    else:
        sim.hold(Ran, "n7")
        await still_waiting(sim["n5"].sql("SELECT sum(x) FROM t"), 0.05)
    lost = []
    sim.node("n7")._dispatcher.on_session_lost.append(lambda session: lost.append(session.peer))
    sim.freeze("n5")
    await sim.until(lambda: "n5" in lost, SUSPECT_SECONDS + 0.02)


@pytest.mark.long
@simulated(**TWELVE)
async def test_a_request_that_needs_one_frozen_node_waits_half_a_second(sim):
    await sim["n1"].atomic(put(key := sim.key_on(*FAR_FROM_THE_COUNCIL), 1))
    await asyncio.sleep(2)
    sim.freeze("n7")
    began = sim.scheduler.now
    assert await sim["n5"].rows("SELECT sum(value) FROM kv") == [[1]]
    await (await sim["n6"].begin(get(key, for_update=True))).commit(put(key, 2))
    assert sim.scheduler.now - began < SUSPECT_SECONDS + 0.2


@pytest.mark.long
@simulated(**TWELVE)
async def test_every_node_finds_a_distant_one_slow_until_it_is_near_again(sim):
    await asyncio.sleep(2)
    sim.network.extra_delay = lambda route: 0.05 * ("n8" in route)
    await sim.until(lambda: all(sim.node(name).peers.slow == {"n8"} for name in sim.names), 6)
    sim.network.extra_delay = lambda route: 0
    await sim.until(lambda: not any(sim.node(name).peers.slow for name in sim.names), 3)


@pytest.mark.long
@simulated(**TWELVE, zones="abc")
async def test_a_distant_zone_adds_no_polls_once_it_is_known_to_be_slow(sim):
    near = await idle_traffic(sim)
    sim.network.extra_delay = lambda route: 0.02 * ([*map(sim.zones.get, route)].count("c") == 1)
    await asyncio.sleep(8)
    assert sim.node("n5").peers.slow == {"n3", "n6", "n9", "n12"}
    assert (await idle_traffic(sim))[AskProgress] <= near[AskProgress]


@pytest.mark.long
@simulated(nodes=7, shards=7)
async def test_distant_nodes_do_not_suspect_each_other_whenever_a_connection_wakes(sim):
    sim.network.extra_delay = lambda route: 0.3
    await asyncio.sleep(8)
    changes = []
    for name in sim.names:
        sim.node(name).peers.on_change.append(lambda name=name: changes.append(name))
    await asyncio.sleep(5)
    assert changes == []


@pytest.mark.long
@simulated(**TWELVE)
async def test_progress_and_a_new_index_reach_every_node_through_the_council(sim):
    await asyncio.sleep(2)
    await sim["n5"].sql("CREATE INDEX by_value ON kv (value)")
    version = await sim["n5"].put(key := sim.key_on(*FAR_FROM_THE_COUNCIL), 1)
    shard = sim.item(key).shard

    def knows(name):
        node = sim.node(name).coordinator
        marks = node.progress.marks(node.cluster.placement.unit_of(shard))
        return min(marks.values()) >= version and node.schemas.latest.revision > 0

    await sim.until(lambda: all(map(knows, sim.names)), 2)
