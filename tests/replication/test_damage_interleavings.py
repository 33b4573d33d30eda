"""Damage that meets a second damage, an absent node, collection or a change of members."""

import asyncio
from contextlib import suppress

import pytest
from damage_scenes import (
    HUNDRED_ROWS,
    KEYS,
    ROW_OF_K007,
    accept_loss,
    fill,
    outcomes,
    spoil,
    status,
    table_id,
    value_of,
)
from spoiling import zero, zero_leaf_with

from quorlite.nodes.checksums import PAGE_BYTES
from quorlite.protocol.catalog import MARKERS, SCHEMA
from quorlite.protocol.errors import DataLost, SnapshotTooOld, Unavailable
from quorlite.protocol.messages import AskProgress
from support import MISSING, put, simulated


@simulated(shards=4)
async def test_a_lost_row_is_still_mended_after_its_history_is_damaged_too(sim):
    await sim["n1"].put("k007", "an earlier value")
    await fill(sim)
    sim.crash(*sim.names)
    sim.disks["n2"].damage(ROW_OF_K007)
    sim.start("n2")
    await asyncio.sleep(1)
    await spoil(sim, zero("history_1"), "n2")
    await sim.restart("n1", "n3")
    await asyncio.sleep(5)
    assert (await status(sim))["summary"].startswith("Healthy")
    query = "SELECT count(*) FROM kv WHERE value LIKE '%of k%'"
    assert [await sim[name].rows(query) for name in sim.names] == [[[120]]] * 3
    assert await sim["n2"].get("k007", "?consistency=stale") == value_of("k007")


@simulated(nodes=1, replicas=1, shards=4)
async def test_lost_rows_are_not_called_absent_after_the_list_of_them_is_damaged(sim):
    await fill(sim)
    await spoil(sim, ROW_OF_K007, "n1")
    await asyncio.sleep(3)
    assert "k007" in await outcomes(sim["n1"])
    await spoil(sim, zero("losses"), "n1")
    await asyncio.sleep(3)
    with pytest.raises(DataLost):
        await sim["n1"].get("k007")


@simulated(shards=4)
async def test_a_loss_can_be_accepted_when_the_third_replica_never_had_the_rows(sim):
    sim.crash("n3")
    await fill(sim)
    await spoil(sim, ROW_OF_K007, "n1", "n2")
    await sim.restart("n3")
    await asyncio.sleep(5)
    assert (await accept_loss(sim))["problems"] == []
    assert await sim["n1"].get("k007") == MISSING


@pytest.mark.long
@pytest.mark.parametrize(("nodes", "replicas"), [(1, 1), (3, 3)])
def test_a_loss_can_be_accepted_while_its_shard_is_moving(nodes, replicas):
    @simulated(nodes=nodes, replicas=replicas, shards=4, history_seconds=0.5)
    async def scenario(sim):
        await fill(sim)
        await spoil(sim, ROW_OF_K007, *sim.names)
        await asyncio.sleep(3)
        sim.join("n4")
        await asyncio.sleep(10)
        left = (await accept_loss(sim))["problems"]
        await asyncio.sleep(5)
        assert (left, (await status(sim))["changing"]) == ([], False)

    scenario()


@simulated(shards=4, history_seconds=0.5)
async def test_a_node_that_has_lost_votes_keeps_the_only_copy_of_a_row(sim):
    await fill(sim)
    sim.crash(*sim.names)
    sim.disks["n1"].damage(ROW_OF_K007)
    sim.disks["n3"].damage(ROW_OF_K007)
    sim.disks["n2"].damage(zero("prepared"))
    sim.start(*sim.names)
    await asyncio.sleep(15)
    assert (await status(sim))["summary"].startswith("Healthy")
    assert await outcomes(sim["n2"]) == []


@pytest.mark.long
@pytest.mark.parametrize("damaged", [False, True])
@simulated(shards=4, history_seconds=3)
async def test_mending_leaves_no_history_that_revives_a_deleted_row(sim, damaged):
    await fill(sim)
    await sim["n1"].delete("k007")
    await asyncio.sleep(1.5)
    sim.crash(*sim.names)
    if damaged:
        sim.disks["n1"].damage(zero_leaf_with("rows_1", b"k007"))
    sim.start("n1")
    await asyncio.sleep(6)
    await sim.restart("n2", "n3")
    await asyncio.sleep(15)
    assert await sim["n1"].get("k007") == MISSING
    sim.join("n4")
    await asyncio.sleep(10)
    assert (await status(sim))["summary"].startswith("Healthy")
    assert [await sim[name].get("k007") for name in sim.names] == [MISSING] * 4


@pytest.mark.parametrize("once_mended", [False, True])
@simulated(nodes=3, replicas=1, shards=4)
async def test_an_older_copy_of_a_sole_replica_loses_no_write_unreported(sim, once_mended):
    await fill(sim)
    if once_mended:
        await spoil(sim, zero("prepared"), "n2")
        await asyncio.sleep(8)
        await accept_loss(sim)
    await asyncio.sleep(3)
    key = sim.key_on("n2")
    await sim["n1"].put(key, "old")
    await asyncio.sleep(2)
    copy = sim.disks["n2"].durable
    await sim["n1"].put(key, "acknowledged")
    await asyncio.sleep(3)
    sim.crash("n2")
    sim.disks["n2"].durable = copy
    sim.start("n2")
    await asyncio.sleep(10)
    assert (await status(sim))["problems"]
    with pytest.raises(Unavailable):
        await sim["n1"].get(key)


@simulated(nodes=2, replicas=1, shards=4)
async def test_the_whole_council_mends_a_table_that_has_another_replica(sim):
    db = sim["n1"]
    await db.script("CREATE TABLE t (id INTEGER PRIMARY KEY, body) WITH (replicas = 2)")
    await db.sql(HUNDRED_ROWS)
    await asyncio.sleep(3)
    rows = f"rows_{table_id(sim, 't')}"
    await spoil(sim, zero(rows, f"sqlite_autoindex_{rows}_1"), "n1")
    await asyncio.sleep(8)
    await accept_loss(sim)
    await asyncio.sleep(3)
    assert (await status(sim))["summary"].startswith("Healthy")
    counts = [await sim[name].rows("SELECT count(*) FROM t") for name in sim.names]
    assert counts == [[[100]]] * 2


@pytest.mark.parametrize("with_keys", [False, True])
@simulated(nodes=1, replicas=1, shards=4, history_seconds=5)
async def test_damage_to_the_markers_costs_no_table_its_rows(sim, with_keys):
    db = sim["n1"]
    await db.script("CREATE TABLE t (id INTEGER PRIMARY KEY, body)", HUNDRED_ROWS)
    await db.sql("CREATE VIEW w AS SELECT count(*) FROM t")
    await asyncio.sleep(2)
    name = f"rows_{MARKERS.id}"
    await spoil(sim, zero(name, *[f"sqlite_autoindex_{name}_1"] * with_keys), "n1")
    await asyncio.sleep(15)
    assert (await accept_loss(sim))["problems"] == []
    await asyncio.sleep(3)
    assert await db.rows("SELECT count(*) FROM t") == [[100]]
    assert await db.rows("SELECT * FROM w") == [[100]]


@simulated(shards=4)
async def test_an_undone_write_is_reported_though_its_last_holder_is_damaged(sim):
    await sim["n1"].put("k007", "before")
    await asyncio.sleep(2)
    sim.crash("n3")
    copy = sim.disks["n1"].durable
    await sim["n1"].put("k007", value_of("k007"))
    await asyncio.sleep(2)
    sim.crash("n1", "n2")
    sim.disks["n1"].durable = copy
    await sim.restart("n1", "n3")
    await sim["n3"].put("other", 1)
    await asyncio.sleep(2)
    sim.disks["n2"].damage(ROW_OF_K007)
    sim.start("n2")
    await asyncio.sleep(10)
    assert await sim["n3"].get("k007") == "before"
    assert "'k007'" in str((await status(sim))["problems"])


@simulated(nodes=1, replicas=1, shards=4)
async def test_a_row_that_was_given_up_does_not_come_back_as_an_older_version(sim):
    await sim["n1"].atomic(*(put(key, "stale") for key in KEYS))
    await fill(sim)
    await spoil(sim, zero("rows_1", "sqlite_autoindex_rows_1_1"), "n1")
    await asyncio.sleep(3)
    await accept_loss(sim)
    before = await sim["n1"].values(*KEYS)
    assert None in before
    sim.join("n2")
    await asyncio.sleep(10)
    assert await sim["n1"].values(*KEYS) == before


@simulated(nodes=1, replicas=1, shards=4, history_seconds=2)
async def test_damage_to_the_facts_lets_no_snapshot_read_collected_history(sim):
    past = await sim["n1"].put("k", 1)
    await sim["n1"].put("k", 2)
    await asyncio.sleep(6)
    await spoil(sim, zero("facts"), "n1")
    await asyncio.sleep(1)
    with pytest.raises(SnapshotTooOld):
        await sim["n1"].post("/v1/atomic", ops=[{"op": "get", "key": "k"}], as_of=past)


@simulated(nodes=3, replicas=1, shards=4, history_seconds=0.5)
async def test_rows_lost_together_with_the_facts_are_reported(sim):
    await fill(sim)
    await sim.until(lambda: not sim.count("n2", "log"))
    await spoil(sim, zero("facts", "rows_1", "sqlite_autoindex_rows_1_1"), "n2")
    await asyncio.sleep(10)
    absent = []
    for key in KEYS:
        with suppress(DataLost):
            absent += [key] * (await sim["n1"].get(key) == MISSING)
    state = (await status(sim))["summary"].partition(":")[0]
    assert (len(absent), state, sim.disks["n2"].keeps_damaged) == (0, "Damaged", True)


@simulated(nodes=1, replicas=1, shards=4)
async def test_views_follow_the_rows_though_the_history_of_the_schema_is_lost(sim):
    db = sim["n1"]
    await db.script(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, body)",
        "CREATE MATERIALIZED VIEW v AS SELECT count(*) FROM t",
        HUNDRED_ROWS,
    )
    await asyncio.sleep(2)
    past = f"history_{SCHEMA.id}"
    await spoil(sim, zero(f"rows_{table_id(sim, 't')}", past, f"links_{SCHEMA.id}"), "n1")
    await asyncio.sleep(3)
    assert (await accept_loss(sim))["problems"] == []
    await asyncio.sleep(3)
    assert await db.rows("SELECT * FROM v") == await db.rows("SELECT count(*) FROM t")


@simulated(shards=4, history_seconds=0.5)
async def test_a_node_is_rebuilt_from_two_replicas_that_each_lack_other_rows(sim):
    await fill(sim)
    sim.crash(*sim.names)
    sim.disks["n1"].damage(zero("rows_1", which=0))
    sim.disks["n3"].damage(zero("rows_1", which=1))
    sim.disks["n2"].damage(zero("prepared"))
    sim.start(*sim.names)
    await asyncio.sleep(15)
    assert (await status(sim))["summary"].startswith("Healthy")
    assert await outcomes(sim["n2"]) == []


@simulated(shards=4)
async def test_a_replica_that_was_behind_keeps_no_older_version_of_a_row_that_is_given_up(sim):
    await sim["n1"].atomic(*(put(key, "stale") for key in KEYS))
    await asyncio.sleep(2)
    sim.crash("n3")
    await fill(sim)
    await spoil(sim, ROW_OF_K007, "n1", "n2")
    await sim.restart("n3")
    await asyncio.sleep(3)
    assert (await accept_loss(sim))["problems"] == []
    await asyncio.sleep(3)
    assert (await status(sim))["summary"].startswith("Healthy")
    assert [await sim[name].get("k007", "?consistency=stale") for name in sim.names] == [
        MISSING
    ] * 3
    assert await sim["n3"].rows("""SELECT count(*) FROM kv WHERE value = '"stale"'""") == [[0]]


@pytest.mark.long
@pytest.mark.parametrize("tables", [0, 30])
@pytest.mark.parametrize("page", ["first", "last of the schema"])
@simulated(nodes=1, replicas=1, shards=4)
async def test_a_sole_replica_loses_nothing_with_its_list_of_tables(sim, tables, page):
    await sim["n1"].script(*(f"CREATE TABLE t{n} (a, b UNIQUE)" for n in range(tables)))
    await sim["n1"].script("CREATE TABLE t (id INTEGER PRIMARY KEY, body)", HUNDRED_ROWS)
    await fill(sim)

    def zero_the_first(file):
        file[:PAGE_BYTES] = bytes(PAGE_BYTES)

    await spoil(sim, zero_the_first if page == "first" else zero("sqlite_schema", which=-1), "n1")
    await asyncio.sleep(2)
    assert await outcomes(sim["n1"]) == []
    assert await sim["n1"].rows("SELECT count(*) FROM t") == [[100]]
    assert (await status(sim))["summary"].startswith("Healthy")


@pytest.mark.parametrize("away_seconds", [0, 2])
@simulated(shards=4)
async def test_unique_values_and_views_follow_rows_that_are_put_back(sim, away_seconds):
    await sim["n1"].script(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, u UNIQUE)",
        "CREATE MATERIALIZED VIEW v AS SELECT count(*) FROM t",
    )
    await asyncio.sleep(2)
    sim.crash("n3")
    copy = sim.disks["n1"].durable
    await sim["n1"].sql("INSERT INTO t VALUES (1, 'x'), (3, 'y')")
    await asyncio.sleep(2)
    sim.crash("n1", "n2")
    sim.disks["n1"].durable = copy
    await sim.restart("n1", "n3")
    await sim["n3"].sql("INSERT INTO t VALUES (2, 'x')")
    await asyncio.sleep(away_seconds)
    sim.start("n2")
    await asyncio.sleep(8)
    assert await sim["n3"].rows("SELECT id FROM t WHERE u = 'x' ORDER BY id") == [[1], [2]]
    assert await sim["n3"].rows("SELECT * FROM v") == [[3]]
    assert "the row (3) of t" in str((await status(sim))["problems"])


@simulated(shards=2)
async def test_a_crash_never_takes_back_an_audit_that_was_reported(sim):
    """Peers collect tombstones by it, and a second audit would then bring their rows back."""
    version, shard = await sim["n1"].put("k", 1), sim.item("k").shard
    while sim.node("n2").replica.store.audited[shard] < version:
        await asyncio.sleep(0.0005)
    reports = []
    sim.node("n1").peers.links["n2"].call(AskProgress(), reports.append)
    while not reports:
        await asyncio.sleep(0.0005)
    sim.crash("n2")
    await sim.restart("n2")
    assert sim.node("n2").replica.store.audited[shard] >= reports[0].audited.get(shard, 0)
