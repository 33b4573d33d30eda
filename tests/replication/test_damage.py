"""Damage to one disk or to all: what is served, what is mended, and what is reported."""

import asyncio

import pytest
from damage_scenes import (
    KEYS,
    fill,
    outcomes,
    relations_of,
    spoil,
    status,
    table_id,
)
from spoiling import flip_in, zero, zero_leaf_with

from quorlite.chaos.inspection import broken_chains, stored_rows
from quorlite.chaos.sim import network
from quorlite.protocol.catalog import KV, SCHEMA
from quorlite.protocol.channel import Channel
from quorlite.protocol.errors import DataLost, Unavailable
from quorlite.protocol.items import Span
from quorlite.protocol.messages import Apply
from support import MISSING, add, put, simulated


async def whole(sim):
    await sim.healthy()
    await sim.until(lambda: not any(disk.keeps_damaged for disk in sim.disks.values()))
    await asyncio.sleep(1.5)
    await sim.settled()
    assert (await status(sim))["summary"].startswith("Healthy")


async def compare(sim):
    cursor, outvoted = "", {}
    while cursor is not None:
        page = await sim["n1"].post("/v1/verify/rows", cursor=cursor)
        assert page["unreachable"] == []
        cursor, outvoted = page["cursor"], outvoted | page["outvoted"]
    return outvoted


@pytest.mark.parametrize(
    ("damage", "keeps_its_vote"),
    [
        (flip_in(b"value of k007"), True),
        (zero("rows_1"), True),
        (zero("rows_1", kind="internal"), True),
        (zero("sqlite_autoindex_rows_1_1"), True),
        (zero("history_1"), True),
        (zero("log"), True),
        (zero("timers"), True),
        (zero("rows_1", "sqlite_autoindex_rows_1_1"), False),
        (zero("prepared"), False),
        (zero("decisions"), False),
        (zero("facts"), False),
        (zero("tables"), False),
        (zero("sqlite_schema"), True),
        (zero("sqlite_schema", "spare_schema"), False),
        (lambda file: file.__delitem__(slice(len(file) // 2, None)), False),
    ],
    ids=[
        *("bit", "rows", "root", "index", "history", "log", "timers", "rows-and-index"),
        *("prepared", "decisions", "facts", "tables", "header", "both-schemas", "cut-short"),
    ],
)
@simulated(shards=4)
async def test_one_damaged_node_is_mended_and_spreads_nothing(sim, damage, keeps_its_vote, caplog):
    past = await sim["n1"].put("counter", 1)
    await sim["n1"].atomic(add("counter", 1))
    await sim["n1"].put("expiring", 1, "?ttl=9")
    await fill(sim)
    before = sim.node("n2").identity.directory
    await spoil(sim, damage, "n2")
    await sim.until(lambda: sim.processes["n2"].host.problem() is None)
    assert await outcomes(sim["n2"], KEYS[:10]) == []
    assert await sim["n2"].rows("SELECT count(*) FROM kv WHERE value LIKE '%of k%'") == [[120]]
    await whole(sim)
    assert (sim.node("n2").identity.directory == before) == keeps_its_vote
    assert sim.node("n2").replica.store.read(sim.item("counter"), past).values[1] == "1"
    assert "n2 found its database damaged" in (await status(sim))["nodes"][1]["mended"]
    assert "quorlite_damage_found_total 1.0" in await sim.request("n2", "GET", "/metrics")
    assert "The database of node n2 is damaged" in caplog.text
    assert sim.count("n2", "timers") == 1


@simulated(shards=4)
async def test_a_row_that_only_an_absent_node_shares_is_waited_for(sim):
    sim.crash("n3")
    await fill(sim)
    sim.crash("n1")
    await spoil(sim, zero_leaf_with("rows_1", b"value of k007"), "n2")
    await sim.restart("n3")
    await asyncio.sleep(2)
    # Between them the two that are up have no trace of its value, and must not call it absent.
    with pytest.raises(Unavailable):
        await sim["n3"].get("k007")
    assert "'k007'" in str((await status(sim, "n3"))["problems"])
    assert sim.disks["n2"].keeps_damaged
    with pytest.raises(Unavailable, match="n1 may have what is lost"):
        await sim.request("n2", "POST", "/v1/verify/accept-loss")
    sim.start("n1")
    await whole(sim)
    assert await outcomes(sim["n3"]) == []


@simulated(shards=4)
async def test_three_damaged_nodes_make_each_other_whole(sim):
    await fill(sim)
    sim.crash(*sim.names)
    for which, name in enumerate(sim.names):
        sim.disks[name].damage(zero("rows_1", which=which // 2))
    sim.start(*sim.names)
    await whole(sim)
    assert await outcomes(sim["n1"]) == []


@pytest.mark.parametrize(("nodes", "replicas"), [(1, 1), (3, 3)])
def test_with_no_healthy_copy_the_rest_is_served_and_the_loss_is_named(nodes, replicas):
    @simulated(nodes=nodes, replicas=replicas, shards=4)
    async def scenario(sim):
        db = sim["n1"]
        await fill(sim)
        await spoil(sim, zero_leaf_with("rows_1", b"value of k007"), *sim.names)
        await sim.healthy()
        await asyncio.sleep(2)
        lost = await outcomes(db)
        assert "k007" in lost
        assert len(lost) < 40
        named = (await sim.request("n1", "GET", "/v1/verify/damage"))["problems"][0]
        assert [key for key in KEYS if f"'{key}'" in named] == lost
        assert (await status(sim))["summary"].startswith("Damaged")
        for refused in (
            lambda: db.page(prefix="k"),
            lambda: db.get("k007", "?consistency=stale"),
            lambda: db.atomic(add("k007", 1)),
            lambda: db.rows("SELECT count(*) FROM kv"),
            lambda: db.begin({"op": "scan", "prefix": "k"}),
        ):
            with pytest.raises(DataLost):
                await refused()
        assert len((await db.page(prefix="k11"))["items"]) == 10
        await db.put("k007", "written again")
        assert await db.get("k007") == "written again"
        assert sim.disks["n1"].keeps_damaged
        accepted = await sim.request("n1", "POST", "/v1/verify/accept-loss")
        assert accepted["problems"] == []
        assert await db.rows("SELECT count(*) FROM kv") == [[len(KEYS) - len(lost) + 1]]
        assert await db.values("k007", lost[0]) == ["written again", None]
        await whole(sim)

    scenario()


@simulated(nodes=1, replicas=1, shards=4, history_seconds=0.5)
async def test_the_rows_below_a_damaged_inner_page_are_found(sim):
    await sim["n1"].atomic(*(put(key, "stale" * 200) for key in KEYS))
    await fill(sim)
    await spoil(sim, zero("rows_1", kind="internal"), "n1")
    await whole(sim)
    assert await outcomes(sim["n1"]) == []


@pytest.mark.long
@pytest.mark.parametrize("table", ["facts", "prepared", "decisions", "tables", "log", "losses"])
@pytest.mark.parametrize("nodes", [1, 2, 3])
def test_a_sole_replica_that_may_have_lost_votes_still_serves_its_rows(nodes, table):
    @simulated(nodes=nodes, replicas=1, shards=4)
    async def scenario(sim):
        await fill(sim)
        await spoil(sim, zero(table), "n1")
        await asyncio.sleep(8)
        assert await outcomes(sim["n1"], KEYS[:20]) == []
        await sim[sim.names[-1]].atomic(*(put(key, "later") for key in KEYS[:8]))
        assert await sim["n1"].values(*KEYS[:8]) == ["later"] * 8
        problems = (await status(sim))["problems"]
        assert ("may have taken" in str(problems)) == (table != "log")
        assert sim.disks["n1"].keeps_damaged == (table != "log")

    scenario()


@simulated(shards=4)
async def test_rows_whose_keys_are_lost_too_are_not_called_absent(sim):
    db = sim["n1"]
    await db.script(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, body UNIQUE) WITH (nodes = 'n2', replicas = 1)",
        "WITH n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 100) "
        "INSERT INTO t SELECT i, printf('%200d', i) FROM n",
    )
    await fill(sim)
    rows = f"rows_{table_id(sim, 't')}"
    await spoil(sim, zero(rows, f"sqlite_autoindex_{rows}_1"), "n2")
    await asyncio.sleep(8)
    assert await db.rows("SELECT id FROM t WHERE id = 100") == [[100]]
    for query in ("SELECT id FROM t WHERE id = 1", "SELECT count(*) FROM t"):
        with pytest.raises(DataLost):
            await db.sql(query)
    assert "keys are not known, from all of t." in str((await status(sim))["problems"])
    assert await outcomes(sim["n2"], KEYS[:10]) == []
    await sim.request("n1", "POST", "/v1/verify/accept-loss")
    await db.sql("INSERT INTO t VALUES (1, printf('%200d', 1))")
    await whole(sim)


@pytest.mark.long
@pytest.mark.parametrize("with_keys", [False, True])
@pytest.mark.parametrize("victim", ["rows", "unique", "view"])
def test_accepting_a_loss_makes_unique_values_and_views_follow_the_rows(victim, with_keys):
    @simulated(nodes=1, replicas=1, shards=4)
    async def scenario(sim):
        db, groups = sim["n1"], "SELECT kind, count(*) AS n FROM t GROUP BY kind"
        await db.script(
            "CREATE TABLE t (id INTEGER PRIMARY KEY, body UNIQUE, kind)",
            f"CREATE MATERIALIZED VIEW v AS {groups}",
            "WITH n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 200) "
            "INSERT INTO t SELECT i, printf('%99d', i), printf('%99d', i / 2) FROM n",
        )
        await asyncio.sleep(2)
        relations = relations_of(sim)
        holder = {
            "rows": relations["t"],
            "unique": relations["t"].uniques[0],
            "view": relations["v"],
        }
        name = f"rows_{holder[victim].table.id}"
        await spoil(sim, zero(name, *[f"sqlite_autoindex_{name}_1"] * with_keys), "n1")
        await asyncio.sleep(8)
        assert (await status(sim))["damaged"]

        await sim.request("n1", "POST", "/v1/verify/accept-loss")
        await whole(sim)
        kept = {id for (id,) in await db.rows("SELECT id FROM t")}
        assert (len(kept) < 200) == (victim == "rows")
        assert await db.rows("SELECT * FROM v ORDER BY 1") == await db.rows(f"{groups} ORDER BY 1")
        await db.sql(
            "WITH n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 200) "
            "INSERT OR IGNORE INTO t SELECT -i, printf('%99d', i), 0 FROM n"
        )
        added = {-id for (id,) in await db.rows("SELECT id FROM t WHERE id < 0")}
        assert added == set(range(1, 201)) - kept

    scenario()


@simulated(nodes=1, replicas=1, shards=4)
async def test_a_lost_schema_leaves_the_keys_served_and_can_be_given_up(sim):
    db = sim["n1"]
    await db.sql("CREATE TABLE t (id INTEGER PRIMARY KEY)")
    await fill(sim)
    await spoil(sim, zero(f"rows_{SCHEMA.id}"), "n1")
    await asyncio.sleep(8)
    assert await outcomes(db) == []
    with pytest.raises(DataLost):
        await db.sql("SELECT * FROM t")
    assert (await status(sim))["damaged"]
    assert (await sim.request("n1", "GET", "/v1/verify/damage"))["problems"]
    await sim.request("n1", "POST", "/v1/verify/accept-loss")
    await db.script("CREATE TABLE u (id INTEGER PRIMARY KEY)", "INSERT INTO u VALUES (1)")
    assert await db.rows("SELECT * FROM u") == [[1]]
    await whole(sim)


@simulated(nodes=1, replicas=1)
async def test_a_node_that_can_read_nothing_founds_no_new_cluster(sim):
    await fill(sim)
    await spoil(sim, zero("sqlite_schema", "spare_schema"), "n1")
    await asyncio.sleep(5)
    with pytest.raises(Unavailable, match="damaged beyond reading"):
        await sim["n1"].get("k007")
    assert sim.disks["n1"].keeps_damaged


@simulated(shards=4)
async def test_a_node_that_has_lost_its_last_vote_does_not_vote_again(sim):
    await fill(sim)
    sim.crash("n3")
    sim.hold(Apply)
    await sim["n1"].put("voted", True)
    sim.crash("n1", "n2")
    sim.network.holds.clear()
    sim.disks["n2"].lose_last_sync()
    sim.start("n2", "n3")
    await asyncio.sleep(3)
    with pytest.raises(Unavailable):
        await sim["n3"].get("voted")
    sim.start("n1")
    await whole(sim)
    assert await sim["n3"].get("voted") is True


@pytest.mark.parametrize(
    "change",
    [
        "UPDATE rows_1 SET c1 = '0' WHERE c0 = 'k007'",
        "UPDATE rows_1 SET key = CAST('k0o7' AS BLOB) WHERE c0 = 'k007'",
        "UPDATE rows_1 SET version = version + (1 << 55) WHERE c0 = 'k007'",
        "UPDATE rows_1 SET version = version - 8 WHERE c0 = 'k007'",
        "UPDATE rows_1 SET live = 0 WHERE c0 = 'k007'",
        # The disk has dropped the write of the row's page, and kept those of its history.
        "UPDATE rows_1 SET (version, c1) = (SELECT version, c1 FROM history_1) WHERE c0 = 'k007'",
    ],
)
@simulated(shards=4)
async def test_a_difference_with_a_valid_checksum_is_outvoted(sim, change):
    await fill(sim)
    past = (await sim["n1"].page())["version"]
    await sim["n1"].put("k007", "again")
    await asyncio.sleep(2)
    await sim["n1"].script("CREATE TABLE t (a)", "INSERT INTO t VALUES (1)", "ALTER TABLE t ADD b")
    assert await compare(sim) == {}
    sim.node("n2").database.execute(change)
    assert (await compare(sim)).keys() == {"n2"}
    await whole(sim)
    assert stored_rows(sim, "n2") == stored_rows(sim, "n1")
    assert await compare(sim) == {}
    stores = [sim.node(name).replica.store for name in ("n1", "n2")]
    sound, mended = ([*store.scan(Span(KV.id), False, past)] for store in stores)
    assert mended == sound
    assert broken_chains("n2", sim.node("n2").database.connection) == []


@pytest.mark.parametrize(
    "trees",
    [["history_1"], ["links_1"], ["landmarks_1"], ["rows_1"], ["history_1", "links_1"]],
    ids="+".join,
)
@simulated(shards=4)
async def test_old_snapshots_are_as_they_were_once_damage_is_mended(sim, trees):
    versions = [await sim["n1"].put(f"k{number % 3}", number) for number in range(60)]
    await asyncio.sleep(2)
    await spoil(sim, zero(*trees), "n2")
    await whole(sim)
    sound, mended = (sim.node(name).replica.store for name in ("n1", "n2"))
    for at in versions:
        assert [*mended.scan(Span(KV.id), False, at)] == [*sound.scan(Span(KV.id), False, at)]
    assert broken_chains("n2", sim.node("n2").database.connection) == []


@simulated(shards=4)
async def test_a_row_on_which_all_differ_is_reported_until_it_is_written(sim):
    await fill(sim)
    for name in ("n2", "n3"):
        sim.node(name).database.execute(f"UPDATE rows_1 SET c1 = '{name[1]}' WHERE c0 = 'k007'")
    assert await compare(sim) == {}
    await asyncio.sleep(1)
    assert "no majority on the key 'k007'" in str((await status(sim))["problems"])
    await sim["n1"].put("k007", 1)
    await compare(sim)
    await whole(sim)


@pytest.mark.long
@pytest.mark.parametrize("away_seconds", [0, 0.2, 8], ids=["at-once", "soon", "past-history"])
@pytest.mark.parametrize("applied", [False, True], ids=["prepared", "applied"])
@pytest.mark.parametrize("writer", ["n1", "n2"])
@simulated(shards=4, history_seconds=3)
async def test_writes_that_an_older_copy_has_undone_are_reported(
    sim, writer, applied, away_seconds
):
    await sim["n1"].atomic(put("overwritten", 0), put("untouched", 0), put("deleted", 0))
    await asyncio.sleep(2)
    sim.crash("n3")
    copy = sim.disks["n1"].durable
    await sim["n1"].put("earlier", 1)
    await asyncio.sleep(1.5)
    await sim[writer].atomic(put("overwritten", 1), {"op": "delete", "key": "deleted"})
    await asyncio.sleep(1.5 * applied)
    sim.crash("n1", "n2")
    sim.disks["n1"].durable = copy
    await sim.restart("n1", "n3")
    assert await sim["n3"].get("overwritten") == 0
    await sim["n3"].put("overwritten", 2)
    await asyncio.sleep(away_seconds)
    sim.start("n2")
    await asyncio.sleep(6)
    await sim.settled()
    for name in sim.names:
        report = await status(sim, name)
        [problem] = report["problems"]
        assert report["summary"].startswith("Damaged")
        named = [key in problem for key in ("'earlier'", "'overwritten'", "'deleted'", "untouched")]
        assert named == [True, True, True, False]
        assert [await sim[name].get(key) for key in ("earlier", "overwritten", "deleted")] == [
            *(1, 2, MISSING)
        ]
    await sim.request("n1", "POST", "/v1/verify/accept-loss")
    await whole(sim)


@simulated()
async def test_a_message_that_is_damaged_on_the_way_is_not_taken(sim, monkeypatch):
    send, before = network._Socket._send, Channel.damaged_messages
    spoilt = []

    def flipping(self, data):
        if b"12345" in data and len(spoilt) < 2:
            spoilt.append(data)
            data = data.replace(b"12345", b"12344") if spoilt[1:] else b"\1" + data[1:]
        send(self, data)

    monkeypatch.setattr(network._Socket, "_send", flipping)
    await sim["n1"].put("k", 12345)
    await sim.settled()
    assert [sim.stored(name, "k").values[1] for name in sim.names] == ["12345"] * 3
    assert Channel.damaged_messages == before + 2
