"""Held snapshots, and the routes that a backup and a restore use."""

import asyncio
from urllib.parse import urlencode

import pytest

from quorlite.protocol import limits
from quorlite.protocol.backup_api import HIGHEST_RAISED_VERSION
from quorlite.protocol.errors import (
    BadRequest,
    ConstraintViolation,
    NotFound,
    SnapshotTooOld,
)
from support import delete, put, simulated, sql

BRIEF = {"history_seconds": 1, "idle_transaction_seconds": 5}


async def held(via):
    txn = await via.begin(sql("SELECT 1"), read_only=True, hold=True)
    return txn, txn.results[0]["version"]


async def keep_open(seconds, *txns):
    for _ in range(seconds):
        await asyncio.sleep(1)
        for txn in txns:
            await txn.run()


async def pages(via, version, table="kv"):
    found, cursor = [], ""
    while cursor is not None:
        query = urlencode({"version": version, "table": table, "cursor": cursor})
        page = await via.request("GET", f"/v1/backup/rows?{query}")
        found.append(page["rows"])
        cursor = page["cursor"]
    return found


@pytest.mark.long
@simulated(nodes=5, **BRIEF)
async def test_a_hold_keeps_history_on_every_node_until_it_ends(sim):
    n1, n5 = sim["n1"], sim["n5"]
    keys = [f"k{number}" for number in range(10, 30)]
    await n1.atomic(*(put(key, 1) for key in keys))
    await n1.script(
        "CREATE TABLE t (a) WITH (nodes = 'n4')",
        "INSERT INTO t VALUES ('old')",
        "CREATE TABLE u (a PRIMARY KEY, b) WITHOUT ROWID",
        "INSERT INTO u VALUES (1, 2)",
    )
    txn, version = await held(n1)
    await n5.atomic(*map(delete, keys[:10]), *(put(key, 2) for key in keys[10:]), put("new", 2))
    await n5.script("DROP TABLE t", "ALTER TABLE u DROP b", "ALTER TABLE u ADD c DEFAULT 3")
    await keep_open(15, txn)
    sim.crash("n4")
    await keep_open(3, txn)
    await sim.restart("n4")
    await keep_open(5, txn)
    assert await pages(n5, version) == [[[key, "1"] for key in keys]]
    assert await pages(n5, version, "t") == [[["old", 1]]]
    assert await pages(n5, version, "u") == [[[1, 2]]]
    assert await txn.rows("SELECT a, (SELECT sum(value) FROM kv) FROM t") == [["old", 20]]
    await txn.commit()
    await asyncio.sleep(3)
    with pytest.raises(SnapshotTooOld):
        await pages(n5, version)
    assert [sim.count(name, "history_1") for name in sim.names] == [0] * 5


@pytest.mark.long
@simulated(transaction_rows=20, **BRIEF)
async def test_a_backup_goes_on_across_a_large_write(sim, monkeypatch):
    monkeypatch.setattr(limits, "SLICE_BYTES", 100)
    rows = [[number, "old" * 10] for number in range(1, 31)]
    await sim["n1"].sql("CREATE TABLE t (id INTEGER PRIMARY KEY, a)")
    for row in rows:
        await sim["n1"].sql("INSERT INTO t VALUES (?, ?)", row)
    txn, version = await held(sim["n1"])
    before = await pages(sim["n2"], version, "t")
    await sim["n3"].sql("UPDATE t SET a = 'new'")
    await keep_open(15, txn)
    assert len(before) > 1
    assert await pages(sim["n2"], version, "t") == before
    assert [row for page in before for row in page] == rows
    _, later = await held(sim["n1"])
    after = await pages(sim["n2"], later, "t")
    assert [row for page in after for row in page] == [[number, "new"] for number, _ in rows]


@pytest.mark.parametrize("end", ["rollback", "idle", "crash"])
@simulated(**BRIEF)
async def test_holds_end_separately(sim, end):
    await sim["n1"].put("k", 1)
    first, first_version = await held(sim["n1"])
    await sim["n1"].put("k", 2)
    second, second_version = await held(sim["n2" if end == "crash" else "n1"])
    await sim["n1"].put("k", 3)
    await keep_open(3, first, second)
    assert await first.get("k") == 1
    if end == "rollback":
        await first.rollback()
    elif end == "crash":
        sim.crash("n1")
    await keep_open(12, second)
    with pytest.raises(SnapshotTooOld):
        await pages(sim["n3"], first_version)
    assert await pages(sim["n3"], second_version) == [[["k", "2"]]]


@simulated(history_seconds=1)
async def test_a_stall_everywhere_does_not_end_a_hold(sim):
    await sim["n1"].put("k", 1)
    txn, _ = await held(sim["n1"])
    await sim["n1"].put("k", 2)
    await asyncio.sleep(3)
    for name in sim.names:
        sim.freeze(name)
    await asyncio.sleep(15)
    for name in ("n2", "n3", "n1"):
        sim.thaw(name)
        await asyncio.sleep(1)
    assert await txn.get("k") == 1


@pytest.mark.long
@simulated(shards=8)
async def test_a_snapshot_stays_whole_while_its_shards_move(sim):
    keys = [f"k{number}" for number in range(10, 50)]
    version = (await sim["n1"].atomic(*(put(key, 1) for key in keys)))["version"]
    await sim["n1"].atomic(*map(delete, keys[:20]), *(put(key, 2) for key in keys[20:]))
    sim.join("n4")
    await sim["n2"].post("/v1/cluster/replicas", replicas=1)
    for _ in range(100):
        assert await pages(sim["n2"], version) == [[[key, "1"] for key in keys]]
        await asyncio.sleep(0.1)
    status = await sim["n2"].request("GET", "/v1/status")
    assert [node["shards"] for node in status["nodes"]] == [2] * 4


@simulated()
async def test_a_page_ends_even_among_deleted_rows(sim, monkeypatch):
    keys = [f"k{number}" for number in range(100, 300)]
    await sim["n1"].atomic(*(put(key, 1) for key in keys))
    version = (await sim["n1"].atomic(*map(delete, keys[40:-1])))["version"]
    monkeypatch.setattr(limits, "SLICE_ROWS", 2)
    found = await pages(sim["n2"], version)
    assert [key for page in found for key, _ in page] == [*keys[:40], keys[-1]]
    assert [] in found


@simulated()
async def test_a_raised_clock_outlives_slow_wall_clocks_and_crashes(sim):
    floor = await sim["n1"].put("k", 1) + 10**12
    sim.crash("n3")
    await sim["n1"].post("/v1/restore/clock", version=floor)
    await sim["n1"].post("/v1/restore/clock", version=5)
    sim.crash("n1", "n2")
    await sim.restart("n2", "n3")
    assert await sim["n3"].put("k", 2) > floor


@simulated()
async def test_refusals(sim):
    n1 = sim["n1"]
    version = await n1.put("k", 1)
    with pytest.raises(BadRequest, match="read_only"):
        await n1.begin(hold=True)
    with pytest.raises(BadRequest, match="has not reached"):
        await pages(n1, version + 1)
    with pytest.raises(NotFound, match="no table 'absent'"):
        await pages(n1, version, "absent")
    with pytest.raises(BadRequest, match="cursor"):
        await n1.request("GET", f"/v1/backup/rows?version={version}&table=kv&cursor=abc")
    with pytest.raises(BadRequest, match="version"):
        await n1.post("/v1/restore/clock", version=HIGHEST_RAISED_VERSION + 1)


@simulated()
async def test_a_restored_rowid_that_no_key_guards_stays_unique(sim):
    await sim["n1"].sql("CREATE TABLE t (a TEXT PRIMARY KEY)")
    insert = "INSERT INTO t (rowid, a) VALUES (?, ?)"
    await sim["n1"].post("/v1/restore/rows", ops=[sql(insert, [7, "restored"])])
    with pytest.raises(ConstraintViolation, match=r"UNIQUE constraint failed: t\.rowid"):
        await sim["n1"].sql(insert, [7, "again"])
    assert await sim["n2"].rows("SELECT rowid, a FROM t") == [[7, "restored"]]
