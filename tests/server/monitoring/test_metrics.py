import asyncio
from contextlib import suppress
from pathlib import Path

import msgspec
import pytest
from prometheus_client.parser import text_string_to_metric_families

from quorlite.protocol.answers.cluster import Traffic
from quorlite.protocol.errors import Conflict
from quorlite.protocol.messages import Accept
from support import put, simulated, still_waiting

PUTS = ("PUT", "/v1/kv/{key}")
MANUAL = (Path(__file__).parents[3] / "docs" / "monitoring.md").read_text()


async def scrape(sim, node):
    families = text_string_to_metric_families(await sim[node].request("GET", "/metrics"))
    return {
        (sample.name.removeprefix("quorlite_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


async def total(sim, name):
    return sum([(await scrape(sim, node))[name,] for node in sim.names])


@simulated()
async def test_each_node_counts_and_times_its_own_requests_by_route(sim):
    await sim["n1"].put("a", 1)
    holder = await sim["n2"].begin(put("b", 1))
    slow = await still_waiting(sim["n1"].put("b", 2), 2)
    assert (await scrape(sim, "n1"))["requests_in_progress",] == 2
    await holder.rollback()
    await slow

    figures = await scrape(sim, "n1")
    assert figures["requests_total", *PUTS] == 2
    buckets = [figures["request_seconds_bucket", le, *PUTS] for le in ("1.0", "2.5", "+Inf")]
    assert buckets == [1, 2, 2]
    assert figures["request_seconds_sum", *PUTS] == pytest.approx(2, abs=0.2)
    assert ("requests_total", *PUTS) not in await scrape(sim, "n2")


@simulated()
async def test_any_node_gives_the_traffic_of_all(sim):
    for node in ("n1", "n1", "n2"):
        await sim[node].put("a", 1)
    sim.crash("n3")
    traffic = msgspec.convert(await sim["n2"].request("GET", "/v1/traffic"), Traffic)
    counts = {name: node.requests[" ".join(PUTS)] for name, node in traffic.nodes.items()}
    assert {name: sum(buckets) for name, buckets in counts.items()} == {"n1": 2, "n2": 1}
    assert len(counts["n1"]) == len(traffic.bounds_seconds) + 1
    assert traffic.unreachable == ["n3"]


@simulated(lock_timeout_seconds=3)
async def test_waits_deadlocks_and_timeouts_are_each_counted_once(sim):
    older, younger = await sim["n1"].begin(put("a", 1)), await sim["n2"].begin(put("b", 1))
    wait = await still_waiting(older.run(put("b", 2)), 1)
    figures = await scrape(sim, "n1")
    assert (figures["open_transactions",], round(figures["oldest_transaction_seconds",])) == (1, 1)
    assert await total(sim, "lock_waiters") == 1
    await asyncio.gather(wait, younger.run(put("a", 2)), return_exceptions=True)
    with suppress(Conflict):
        await sim["n3"].begin(put("a", 3))
    counted = ["lock_waiters", "deadlocks_total", "lock_timeouts_total", "lock_waits_total"]
    assert [await total(sim, name) for name in counted] == [0, 1, 1, 3]
    assert await total(sim, "lock_wait_seconds_total") == pytest.approx(4, abs=0.2)


@simulated()
async def test_the_state_of_a_replica(sim):
    await asyncio.sleep(2)
    before = await scrape(sim, "n2")
    held = sim.hold(Accept)
    write = await still_waiting(sim["n1"].put("a", "x" * 100_000))
    assert (await scrape(sim, "n2"))["prepared_commits",] == 1
    sim.network.release(held)
    await write
    await sim.settled()
    after = await scrape(sim, "n2")
    assert after["prepared_commits",] == 0
    assert after["database_bytes",] - before["database_bytes",] > 100_000
    assert (after["can_commit",], after["can_lose",], after["shards",]) == (1, 1, 64)

    sim.crash("n1", "n3")
    await asyncio.sleep(10)
    alone = await scrape(sim, "n2")
    assert (after["peer_up", "n1"], alone["peer_up", "n1"], alone["can_commit",]) == (1, 0, 0)
    assert after["replica_lag_seconds",] < 2 < 9 < alone["replica_lag_seconds",]


@simulated()
async def test_a_node_whose_disk_has_failed_is_still_scraped(sim):
    await sim["n2"].put("a", 1)
    sim.disks["n2"].failing = True
    await sim["n1"].put("a", 2)
    await sim.until(lambda: sim.processes["n2"].host.node is None)
    figures = await scrape(sim, "n2")
    assert (figures["can_commit",], figures["requests_total", *PUTS]) == (0, 1)


@simulated()
async def test_the_manual_names_every_metric(sim):
    await asyncio.sleep(2)
    lines = (await sim["n1"].request("GET", "/metrics")).splitlines()
    names = [line.split()[2] for line in lines if line.startswith("# TYPE quorlite_")]
    assert len(names) > 20
    assert [name for name in names if f"`{name.removeprefix('quorlite_')}`" not in MANUAL] == []
