"""Changes of membership that meet a crash, a lost message or a statement at a bad moment."""

import asyncio

import pytest

from quorlite.chaos.inspection import stored_rows
from quorlite.chaos.sim.disk import SimulatedDisk
from quorlite.protocol.errors import Unavailable
from quorlite.protocol.messages import Adopt, Copied, Copy
from quorlite.server.config.file import NodeConfig
from quorlite.server.host import Host
from support import MISSING, delete, keys_of, put, simulated

KEYS = [f"k{number:02}" for number in range(40)]
SHORT_HISTORY = {"history_seconds": 0.5, "shards": 8}


async def status(sim, name):
    return await sim[name].request("GET", "/v1/status")


def is_whole(report, names):
    """What `quorlite cluster` waits for."""
    up = {node["name"]: node["up"] for node in report["nodes"]}
    return up == dict.fromkeys(names, True) and not report["changing"]


async def whole(sim, *names):
    for _ in range(200):
        await asyncio.sleep(0.1)
        seen = [await status(sim, name) for name in names]
        if all(is_whole(report, names) for report in seen):
            return seen[0]
    raise AssertionError([(report["summary"], report["problems"]) for report in seen])


async def fill(sim):
    """Write keys and let their log entries be collected, so that only a copy can bring them."""
    await sim["n1"].atomic(*(put(key, key) for key in KEYS))
    await sim.until(lambda: not any(sim.count(name, "log") for name in sim.processes))


async def remove(sim, name, via="n1"):
    await sim[via].post("/v1/cluster/remove", node=name)


def catalog(sim, name):
    node = sim.processes[name].host.node
    return node and node.coordinator and node.coordinator.cluster.placement.catalog


async def until_all(sim, condition, *names):
    await sim.until(lambda: all(catalog(sim, n) and condition(catalog(sim, n)) for n in names))


async def until_moving(sim, *names):
    await until_all(sim, lambda catalog: catalog.target, *names)


def wipe(sim, name):
    sim.crash(name)
    sim.disks[name] = SimulatedDisk(sim.random)
    sim.start(name)


@simulated(nodes=1, replicas=1, shards=8)
async def test_a_table_made_before_the_replicas_are_raised_gets_them_too(sim):
    sim.join("n2")
    sim.join("n3")
    await until_all(sim, lambda catalog: len(catalog.members) == 3, *sim.names)
    await sim["n1"].post("/v1/cluster/replicas", replicas=3)
    await sim["n1"].script("CREATE TABLE plain (a)", "INSERT INTO plain VALUES (1)")
    assert (await whole(sim, *sim.names))["can_lose"] == 1
    sim.crash("n1")
    assert await sim["n2"].rows("SELECT a FROM plain") == [[1]]


@pytest.mark.parametrize(("nodes", "replicas", "leaving"), [(2, 1, 1), (5, 3, 2)])
def test_removed_nodes_do_not_take_the_news_of_their_removal_with_them(nodes, replicas, leaving):
    @simulated(nodes=nodes, replicas=replicas, shards=8)
    async def scenario(sim):
        removed, staying = sim.names[:leaving], sim.names[leaving:]
        await sim["n1"].put("kept", 1)
        last_step = sim.network.hold(
            lambda _, receiver, message: (
                isinstance(message, Adopt)
                and receiver in staying
                and "n1" not in message.catalog.members
            )
        )
        for name in removed:
            await remove(sim, name)
        await sim.until(lambda: last_step.caught)
        sim.crash(*staying)
        sim.network.release(last_step)
        await asyncio.sleep(1)
        sim.crash(*removed)
        sim.start(*sim.names)
        await whole(sim, *staying)
        assert await sim[staying[0]].get("kept") == 1

    scenario()


@simulated(nodes=1, replicas=1, shards=8)
async def test_a_wiped_founder_waits_for_peers_that_are_still_dialling_its_dead_host(sim):
    sim.join("n2")
    sim.join("n3")
    await whole(sim, *sim.names)
    await sim["n2"].post("/v1/cluster/replicas", replicas=3)
    cluster = (await whole(sim, *sim.names))["cluster"]
    sim.crash("n1")
    await asyncio.sleep(0.01)
    # A host that is off refuses nothing, so an attempt to connect lasts until its timeout.
    sim.partition("n1")
    await asyncio.sleep(0.3)
    sim.heal()
    sim.disks["n1"] = SimulatedDisk(sim.random)
    sim.start("n1")
    await sim.until(lambda: catalog(sim, "n1"))
    assert catalog(sim, "n1").cluster == cluster


@simulated(nodes=1, replicas=1, **SHORT_HISTORY)
async def test_a_move_to_another_machine_survives_the_loss_of_that_machine(sim):
    await fill(sim)
    copying = sim.hold(Copied)
    sim.join("n2")
    await until_moving(sim, *sim.names)
    await remove(sim, "n1")
    await until_all(sim, lambda c: c.target and c.target.council == ("n2",), *sim.names)
    wipe(sim, "n2")
    sim.network.release(copying)
    await whole(sim, "n2")
    assert await sim["n2"].values(*KEYS) == KEYS


@pytest.mark.parametrize("put_back", [False, True])
@simulated(replicas=1, shards=6)
async def test_a_copy_from_before_a_move_is_known_to_be_older_though_nothing_was_written(
    sim, put_back
):
    await sim["n1"].atomic(*(put(key, key) for key in KEYS))
    await asyncio.sleep(2)
    older = sim.disks["n2"].durable
    await remove(sim, "n3")
    await whole(sim, "n1", "n2")
    await asyncio.sleep(2)
    sim.crash("n2")
    if put_back:
        sim.disks["n2"].durable = older
    sim.start("n2")
    await asyncio.sleep(2)
    if put_back:
        with pytest.raises(Unavailable):
            await sim["n1"].values(*KEYS)
    else:
        assert await sim["n1"].values(*KEYS) == KEYS


@pytest.mark.long
@simulated(nodes=4, **SHORT_HISTORY)
async def test_a_removal_is_not_called_done_while_a_replica_is_blank(sim):
    await fill(sim)
    copying = sim.hold(Copied, target="n4")
    await remove(sim, "n3")
    await sim.until(lambda: copying.caught)
    sim.crash("n4")
    await until_all(sim, lambda catalog: "n3" not in catalog.members, "n1", "n2")
    sim.start("n4")
    for _ in range(40):
        await asyncio.sleep(0.05)
        assert len(stored_rows(sim, "n4")) < len(KEYS)
        assert not is_whole(await status(sim, "n1"), ["n1", "n2", "n4"])
    sim.network.release(copying)
    while not is_whole(await status(sim, "n1"), ["n1", "n2", "n4"]):
        await asyncio.sleep(0.005)
    assert len(stored_rows(sim, "n4")) == len(KEYS)


@simulated(nodes=4, shards=8)
async def test_status_counts_a_table_that_chooses_its_nodes(sim):
    await sim["n1"].sql("CREATE TABLE pair (a) WITH (nodes = 'n1,n2')")
    await asyncio.sleep(1)
    report = await status(sim, "n1")
    assert report["can_lose"] == 0 or "pair" in " ".join([report["summary"], *report["problems"]])


@pytest.mark.long
@simulated(shards=8)
async def test_nodes_that_change_their_addresses_one_after_another_find_each_other(sim):
    sim.join("n4")
    sim.join("n5")
    await whole(sim, *sim.names)
    for name in ("n4", "n5"):
        sim.crash(name)
        moved = NodeConfig(http=f"{name}:3", peer=f"{name}:4")
        sim._joiners[name] = sim.config.model_copy(update={"nodes": {name: moved}})
        sim.start(name)
        await whole(sim, *sim.names)
        await asyncio.sleep(2)


@simulated(shards=8)
async def test_a_table_that_names_every_node_stays_on_them(sim):
    await sim["n1"].script(
        "CREATE TABLE named (a) WITH (nodes = 'n1,n2,n3')",
        "INSERT INTO named SELECT value FROM json_each('[1,2,3,4,5,6,7,8,9,10,11,12]')",
    )
    sim.join("n4")
    await whole(sim, *sim.names)
    sim.crash("n3", "n4")
    assert await sim["n1"].rows("SELECT count(*) FROM named") == [[12]]


@pytest.mark.long
@simulated(**SHORT_HISTORY)
async def test_rows_deleted_while_a_half_copied_replica_is_down_stay_deleted(sim):
    keys = [f"k{number:04}" for number in range(2500)]
    await sim["n1"].atomic(*(put(key, 1) for key in keys))
    await sim.until(lambda: not any(sim.count(name, "log") for name in sim.names))
    second_page = sim.network.hold(lambda _, __, ask: isinstance(ask, Copy) and ask.after[0] > 0)
    sim.join("n4")
    await sim.until(lambda: second_page.caught)
    assert stored_rows(sim, "n4")
    sim.crash("n4")
    sim.network.release(second_page)
    await until_all(sim, lambda catalog: "n4" in catalog.map.nodes, "n1", "n2", "n3")
    await sim["n1"].atomic(*map(delete, keys[1:]))
    await asyncio.sleep(3)
    sim.start("n4")
    await whole(sim, *sim.names)
    await sim.settled()
    assert keys_of(await sim["n4"].page()) == keys[:1]


@pytest.mark.long
@pytest.mark.parametrize("abandoned", [False, True])
@simulated(**SHORT_HISTORY)
async def test_tables_made_and_dropped_during_a_move(sim, abandoned):
    await sim["n1"].script(
        "CREATE TABLE dropped (a) WITH (nodes = 'n3')",
        "CREATE TABLE everywhere (a) WITH (replicas = 'all')",
        "INSERT INTO dropped VALUES (1)",
        "INSERT INTO everywhere VALUES (1)",
    )
    await fill(sim)
    copying = sim.hold(Copied)
    sim.join("n4")
    await sim.until(lambda: copying.caught)
    sim.network.release(copying)
    await sim["n1"].script(
        "DROP TABLE dropped",
        "CREATE TABLE again (a) WITH (nodes = 'n3')",
        "CREATE TABLE newcomer (a) WITH (nodes = 'n4')",
        "CREATE UNIQUE INDEX once ON everywhere (a)",
        "INSERT INTO again VALUES (2)",
        "INSERT INTO newcomer VALUES (3)",
    )
    assert catalog(sim, "n1").target
    leaving = "n4" if abandoned else "n3"
    if abandoned:
        sim.crash("n4")
    else:
        await whole(sim, *sim.names)
    await remove(sim, leaving)
    await whole(sim, *(name for name in sim.names if name != leaving))
    await sim["n2"].sql("INSERT OR IGNORE INTO everywhere VALUES (1)")
    assert await sim["n2"].rows("SELECT * FROM everywhere, again, newcomer") == [[1, 2, 3]]


@pytest.mark.long
@pytest.mark.parametrize("state", ["joining", "leaving"])
@simulated(nodes=4, **SHORT_HISTORY)
async def test_a_node_is_wiped_in_the_middle_of_its_own_move(sim, state):
    await fill(sim)
    copying = sim.hold(Copied)
    if state == "joining":
        sim.join("n5")
    else:
        await remove(sim, "n2")
    await sim.until(lambda: copying.caught)
    wipe(sim, "n5" if state == "joining" else "n2")
    await until_all(sim, lambda catalog: catalog.map.lost, "n1")
    sim.network.release(copying)
    await whole(sim, *(name for name in sim.names if state == "joining" or name != "n2"))
    sim.crash("n1")
    assert await sim["n4"].values(*KEYS) == KEYS


@pytest.mark.long
@simulated(**SHORT_HISTORY)
async def test_a_directory_that_was_given_up_comes_back_without_its_rows(sim):
    await fill(sim)
    given_up = sim.disks["n2"]
    wipe(sim, "n2")
    await whole(sim, *sim.names)
    await sim["n1"].atomic(*map(delete, KEYS))
    await sim.until(lambda: not any(stored_rows(sim, name) for name in sim.names))
    sim.crash("n2")
    sim.disks["n2"] = given_up
    sim.start("n2")
    await whole(sim, *sim.names)
    sim.crash("n1")
    assert await sim["n2"].get(KEYS[0]) == MISSING
    assert keys_of(await sim["n2"].page()) == []


@simulated(**SHORT_HISTORY)
async def test_only_one_of_two_nodes_that_join_under_one_name_is_let_in(sim, monkeypatch):
    def named_n4(config, name, *rest):
        return Host(config.model_copy(update={"nodes": {"n4": config.nodes[name]}}), "n4", *rest)

    await fill(sim)
    monkeypatch.setattr("quorlite.chaos.simulation.Host", named_n4)
    sim.join("n4")
    sim.join("twin")
    await until_all(sim, lambda catalog: "n4" in catalog.map.nodes, *sim.names)
    await asyncio.sleep(3)
    assert not catalog(sim, "n1").replaced
    (refused,) = [name for name in ("n4", "twin") if not sim.node(name).membership.voting]
    assert "under that name" in " ".join((await status(sim, refused))["problems"])
    assert await sim[refused].values(*KEYS) == KEYS
