"""Status counts on a node only if it has the data, and says what one that is behind lacks."""

import asyncio
from contextlib import contextmanager

import pytest

from quorlite.chaos.patching import replaced
from quorlite.nodes import damaged_rows
from quorlite.protocol.calls import Dispatcher
from quorlite.protocol.messages import Apply, Copy, Fetch, FetchVersions, Prepare, Reason, Refusal
from support import put, simulated

VALUE = "x" * 2000


async def status(sim, via="n1"):
    return await sim[via].request("GET", "/v1/status")


@contextmanager
def refusing(sim, kind, *names):
    """Have nodes refuse one kind of message. A hold would stop all that follows it too."""
    dispatch = Dispatcher.dispatch

    def unless_refused(dispatcher, message, call):
        hosts = [process.host for name, process in sim.processes.items() if name in names]
        if isinstance(message, kind) and any(
            h.node and h.node._dispatcher is dispatcher for h in hosts
        ):
            call.reply(Refusal(Reason.BUSY))
        else:
            dispatch(dispatcher, message, call)

    with replaced(Dispatcher, "dispatch", unless_refused):
        yield


async def load(sim, batches):
    for batch in range(batches):
        await sim["n1"].atomic(*[put(f"{batch}/{n}", VALUE) for n in range(250)])
    return batches * 250 * len(VALUE)


@pytest.mark.long
@simulated(shards=4)
async def test_a_node_that_was_away_shows_what_it_lacks_and_how_long_it_needs(sim):
    sim.crash("n3")
    size = await load(sim, 20)
    sim.disks["n3"].extra_sync_seconds = 0.6
    await sim.restart("n3")
    began, forecasts = sim.scheduler.now, []
    while behind := (report := await status(sim))["nodes"][2]["behind"]:
        assert report["can_lose"] == 0
        assert report["summary"].endswith("n3 is behind. No node may be lost.")
        if behind["seconds_left"]:
            assert "a second, and needs about" in report["problems"][0]
            stored = sim.count("n3", "rows_1") * len(VALUE)
            assert behind["lacking_bytes"] == pytest.approx(size - stored, abs=0.15 * size)
            forecasts.append(sim.scheduler.now + behind["seconds_left"])
        await asyncio.sleep(0.5)
    assert sim.count("n3", "rows_1") == 5000
    assert (report["can_lose"], report["problems"]) == (1, [])
    took = sim.scheduler.now - began
    assert forecasts[len(forecasts) // 2] == pytest.approx(sim.scheduler.now, abs=0.35 * took)


@pytest.mark.parametrize("how", ["restart", "partition", "wipe"])
@simulated(shards=4)
async def test_a_node_does_not_count_until_it_has_the_rows(sim, how):
    await asyncio.sleep(1)
    sim.partition("n3") if how == "partition" else sim.crash("n3")
    size = await load(sim, 1)
    await asyncio.sleep(6)
    if how == "wipe":
        sim.disks["n3"].durable = None
    with refusing(sim, (Fetch, Copy), "n1", "n2"):
        sim.heal() if how == "partition" else sim.start("n3")
        for _ in range(12):
            assert (report := await status(sim))["can_lose"] == 0
            await asyncio.sleep(0.25)
        assert not (await sim["n3"].request("GET", "/v1/health"))["caught_up"]
    assert size / 2 < report["nodes"][2]["behind"]["lacking_bytes"] < size * 3
    await asyncio.sleep(3)
    assert (await status(sim))["can_lose"] == 1


@simulated(shards=4)
async def test_a_joining_node_shows_what_it_lacks_and_is_not_relied_on(sim):
    await load(sim, 1)
    with refusing(sim, Copy, *sim.names):
        sim.join("n4")
        await asyncio.sleep(8)
        report = await status(sim)
    assert report["nodes"][3]["behind"]["lacking_bytes"] > 100_000
    assert (report["nodes"][3]["state"], report["can_lose"]) == ("joining", 1)
    await asyncio.sleep(5)
    assert (await status(sim))["can_lose"] == 1


@simulated(shards=4)
async def test_a_node_that_has_lost_a_row_does_not_count(sim):
    version = await sim["n1"].put("k", 1)
    await sim.settled()
    store = sim.node("n2").replica.store
    sim.processes["n2"].loop.call_soon(damaged_rows.distrust, store, sim.item("k"), version)
    with refusing(sim, FetchVersions, *sim.names):
        report = await status(sim)
    assert (report["damaged"], report["can_lose"]) == (True, 0)
    await asyncio.sleep(2)
    assert (await status(sim))["can_lose"] == 1


@pytest.mark.long
@simulated(shards=4)
async def test_a_replica_that_cannot_keep_up_is_said_to_be_losing_ground(sim):
    sim.crash("n3")
    await load(sim, 8)
    sim.disks["n3"].extra_sync_seconds = 3
    await sim.restart("n3")
    with refusing(sim, Prepare, "n3"):
        for number in range(30):
            await sim["n1"].atomic(*[put(f"more/{number}/{n}", VALUE) for n in range(150)])
            await asyncio.sleep(0.4)
        report = await status(sim)
    assert report["can_lose"] == 0
    assert "It is not gaining." in " ".join(report["problems"])


@simulated(shards=4)
async def test_a_round_that_is_long_but_lacks_nothing_is_no_alarm(sim):
    await asyncio.sleep(1)
    # Every replica waits out this commit before it can call itself complete.
    with refusing(sim, Apply, *sim.names):
        await sim["n1"].put("k", 1)
        await asyncio.sleep(0.1)
    for _ in range(12):
        await asyncio.sleep(1)
        report = await status(sim)
        assert (report["can_lose"], report["problems"]) == (1, [])
    assert min(node["lag_seconds"] for node in report["nodes"]) > 10


@pytest.mark.parametrize("change", ["DROP TABLE t", "ALTER TABLE t SET (replicas = DEFAULT)"])
@simulated(shards=4)
async def test_the_shards_that_a_table_has_left_do_not_count_as_lag(sim, change):
    await sim["n1"].script("CREATE TABLE t (a) WITH (replicas = 2)", "INSERT INTO t VALUES (1)")
    await sim["n1"].sql(change)
    sim.crash("n3")
    await asyncio.sleep(7)
    report = await status(sim)
    assert max(node["lag_seconds"] for node in report["nodes"][:2]) < 1.5


@simulated(shards=4)
async def test_status_takes_no_more_work_for_more_rows(sim):
    async def steps():
        await sim.settled()
        taken = []
        for name in sim.names:
            sim.node(name).database.connection.set_progress_handler(
                lambda: bool(taken.append(1)), 1
            )
        await status(sim)
        await sim["n1"].request("GET", "/metrics")
        for name in sim.names:
            sim.node(name).database.connection.set_progress_handler(None)
        return len(taken)

    await sim["n1"].script("CREATE TABLE t (a UNIQUE)", "INSERT INTO t VALUES (0)")
    few = await steps()
    await sim["n1"].sql("INSERT INTO t SELECT key + 1 FROM json_each(?)", [str([0] * 3000)])
    assert 0 < await steps() < few + 1000
