"""A disk that fills refuses growth, keeps everything else working, and can be emptied again."""

import asyncio
from contextlib import suppress

import apsw
import pytest

from quorlite.nodes.index_build import IndexBuild
from quorlite.nodes.room import SHORT_HISTORY_SECONDS
from quorlite.nodes.upkeep import SORT_AGAIN_SECONDS
from quorlite.protocol.errors import DiskFull, SnapshotTooOld
from quorlite.protocol.limits import MIB
from support import MISSING, backed_up, delete, get, put, simulated, sql

CAPACITY = 8 * MIB
BLOB = 100_000
INSERT = f"INSERT INTO t VALUES (?, zeroblob({BLOB}))"
UNTIL_COLLECTED = SHORT_HISTORY_SECONDS + 3


async def status(sim, via="n1"):
    return await sim[via].request("GET", "/v1/status")


def shrink(sim, *names):
    for name in names:
        sim.disks[name].capacity = CAPACITY


def sizes(sim):
    return {name: sim.node(name).room.use.used for name in sim.processes}


async def fill(sim, first=0, pause=0):
    """Insert rows until that is refused, and give the states that status went through."""
    states = {}
    for number in range(first, first + CAPACITY // BLOB):
        try:
            await sim["n1"].sql(INSERT, [number])
        except DiskFull:
            return number, list(states)
        await asyncio.sleep(pause)
        if number % 3 == 0:
            states[(await status(sim))["summary"].split(":")[0]] = None
    pytest.fail("No write was refused.")


@pytest.fixture
def table():
    return "CREATE TABLE t (id INTEGER PRIMARY KEY, data)"


@pytest.mark.long
@simulated(shards=4)
async def test_full_disks_warn_refuse_growth_and_are_emptied_by_deletes(sim, table):
    shrink(sim, *sim.names)
    await sim["n1"].sql(table)
    first = await sim["n1"].put("kept", 1)
    await sim["n1"].put("brief", 1, "?ttl=5")
    rows, states = await fill(sim)
    assert states[:2] == ["Healthy", "Filling"]

    report = await status(sim, "n2")
    assert (report["can_commit"], report["can_grow"], report["can_lose"]) == (True, False, 0)
    assert report["summary"].startswith("Full:")
    assert "The disk of n1 is full" in report["problems"][0]
    assert (await sim["n1"].request("GET", "/v1/health"))["disk"] == "full"
    for growth in (put("new", 1), sql("CREATE INDEX by_data ON t (data)")):
        with pytest.raises(DiskFull, match="database or disk is full"):
            await sim["n3"].atomic(growth)
    txn = await sim["n2"].begin(put("new", 1))
    with pytest.raises(DiskFull):
        await txn.commit(key="commit")

    assert await sim["n2"].get("kept") == await sim["n3"].get("kept", "?consistency=stale") == 1
    assert await sim["n2"].values("kept", "new") == [1, None]
    assert await sim["n3"].rows("SELECT count(*) FROM t") == [[rows]]
    assert await backed_up(sim["n2"], "t")
    await sim["n2"].put("kept", 2)
    await sim["n2"].sql("DELETE FROM t WHERE id % 2", key="delete")
    await asyncio.sleep(UNTIL_COLLECTED)
    assert await sim["n1"].get("brief") is MISSING
    with pytest.raises(SnapshotTooOld):
        await sim["n1"].get("kept", f"?as_of={first}")
    assert (await status(sim))["summary"].startswith("Healthy")
    more, _ = await fill(sim, rows)
    assert more - rows > rows // 3

    await sim["n3"].sql("DROP TABLE t")
    await asyncio.sleep(UNTIL_COLLECTED)
    assert max(sizes(sim).values()) < MIB


@pytest.mark.long
@simulated(shards=4, transaction_rows=20)
async def test_large_writes_stop_cleanly_and_a_large_delete_still_empties_a_table(sim, table):
    shrink(sim, *sim.names)
    await sim["n1"].sql(table)
    with pytest.raises(DiskFull):
        await sim["n1"].sql(
            f"INSERT INTO t SELECT key, zeroblob({BLOB}) FROM json_each(?)", [str([0] * 90)]
        )
    await asyncio.sleep(2 * UNTIL_COLLECTED)
    assert await sim["n2"].rows("SELECT count(*) FROM t") == [[0]]

    # What it had staged gives way to new rows.
    rows, _ = await fill(sim, pause=0.2)
    assert rows * BLOB > CAPACITY * 0.6
    assert (await sim["n2"].sql("DELETE FROM t"))["changes"] == rows
    await asyncio.sleep(UNTIL_COLLECTED)
    assert max(sizes(sim).values()) < MIB


@pytest.mark.long
@pytest.mark.parametrize(
    "derived",
    [
        "CREATE INDEX by_size ON t (length(data))",
        "CREATE MATERIALIZED VIEW v AS SELECT id % 3 AS g, count(*) AS n FROM t GROUP BY 1",
    ],
)
@simulated(shards=4, transaction_rows=30)
async def test_a_plain_delete_needs_no_room_for_indexes_or_views(sim, table, derived):
    shrink(sim, *sim.names)
    await sim["n1"].script(table, derived)
    rows, _ = await fill(sim)
    with pytest.raises(DiskFull):
        for number in range(rows, 100 * rows):
            await sim["n1"].sql("INSERT INTO t VALUES (?, zeroblob(2000))", [number])
    assert (await sim["n2"].sql("DELETE FROM t"))["changes"] == number
    assert await sim["n3"].rows("PRAGMA integrity_check") == [["ok"]]


@pytest.mark.long
@simulated(shards=4)
async def test_status_names_an_index_that_cannot_be_sorted(sim, table, monkeypatch):
    def no_room(*_):
        raise apsw.FullError("database or disk is full")

    await sim["n1"].sql(table)
    await sim["n1"].sql("INSERT INTO t SELECT key, key FROM json_each(?)", [str([0] * 6000)])
    with monkeypatch.context() as patch:
        patch.setattr(IndexBuild, "sort", no_room)
        await sim["n1"].sql("CREATE INDEX by_data ON t (data)")
        await asyncio.sleep(1)
        stuck = await status(sim)
    assert stuck["summary"].startswith("Limited")
    assert "n2 cannot sort an index in its TMPDIR (database or disk is full)" in str(stuck)
    await asyncio.sleep(SORT_AGAIN_SECONDS + 5)
    assert (await status(sim))["problems"] == []


@pytest.mark.long
@simulated(shards=4)
async def test_history_gives_way_before_a_write_is_refused(sim):
    shrink(sim, *sim.names)
    for number in range(CAPACITY // BLOB):
        await sim["n1"].put("k", "x" * (BLOB + number))
        await asyncio.sleep(0.6)
    assert max(sizes(sim).values()) < CAPACITY * 0.7


@pytest.mark.long
@simulated(shards=4)
async def test_a_held_snapshot_keeps_its_history_on_a_full_disk(sim, table):
    shrink(sim, *sim.names)
    await sim["n1"].sql(table)
    rows, _ = await fill(sim)
    held = await sim["n2"].begin(read_only=True, hold=True)
    await sim["n1"].sql("DELETE FROM t")
    await asyncio.sleep(UNTIL_COLLECTED)
    assert await held.rows("SELECT count(data) FROM t") == [[rows]]
    await held.rollback()
    await asyncio.sleep(2)
    await sim["n1"].sql(INSERT, [0])


@pytest.mark.long
@pytest.mark.parametrize("emptying", ["DELETE FROM t WHERE id >= 0", "DROP TABLE t", None])
@simulated(shards=4)
async def test_one_full_node_neither_stops_the_others_nor_fills_up(sim, table, emptying):
    shrink(sim, "n1")
    await sim["n2"].sql(table)
    first = await sim["n2"].put("k", 1)
    for number in range(90):
        await sim[sim.names[number % 3]].sql(INSERT, [number])
    await sim["n1"].put("k", 2)
    await asyncio.sleep(UNTIL_COLLECTED)
    assert sizes(sim)["n1"] < CAPACITY * 7 // 8 < sizes(sim)["n2"]
    assert await sim["n1"].rows("SELECT count(data) FROM t") == [[90]]
    assert await sim["n1"].get("k", f"?as_of={first}") == 1

    # Writes that it could follow, were it needed, leave it no fuller.
    before = sizes(sim)["n1"]
    for number in range(20):
        await sim["n2"].atomic(*[delete(f"{number}/{n:0200}") for n in range(200)])
    assert sizes(sim)["n1"] < max(before + MIB // 8, CAPACITY * 27 // 32)

    report = await status(sim, "n2")
    assert (report["can_grow"], report["can_lose"]) == (True, 0)
    assert "the disk of n1 is full" in report["summary"]
    assert "once its disk has room" in report["problems"][1]

    sim.crash("n3")
    await asyncio.sleep(1)
    with pytest.raises(DiskFull, match="on n1, and there is no vote from n3"):
        await sim["n2"].put("new", 1)
    await sim.restart("n3")

    if emptying:
        # It misses this, and cannot come to it by catching up in order.
        sim.crash("n1")
        await sim["n2"].sql(emptying)
        await sim.restart("n1")
    else:
        sim.disks["n1"].capacity *= 4
    await asyncio.sleep(2 * UNTIL_COLLECTED)
    assert (await status(sim))["summary"].endswith("3 replicas. Any one node may be lost.")
    assert (sizes(sim)["n1"] < CAPACITY // 2) == bool(emptying)


@simulated(shards=4)
async def test_disks_that_another_program_fills_serve_after_a_restart_and_recover(sim):
    sim.crash("n3")
    await sim["n1"].atomic(put("a", 1), put("b", 2))
    for disk in sim.disks.values():
        disk.crowded = True
    sim.crash("n1", "n2")
    await sim.restart(*sim.names)
    with pytest.raises(DiskFull):
        await sim["n1"].put("c", 3, idempotency_key="c")
    await sim["n2"].delete("a")
    assert (await sim["n3"].atomic(get("a"), get("b")))["results"][1]["value"] == 2
    report = await status(sim)
    assert [node["disk"]["free_bytes"] for node in report["nodes"]] == [0, 0, 0]
    assert [p[:22] for p in report["problems"]] == [f"The disk of {n} is full" for n in sim.names]

    for disk in sim.disks.values():
        disk.crowded = False
    await asyncio.sleep(1)
    await sim["n1"].put("c", 3, idempotency_key="c")
    assert await sim["n2"].values("a", "b", "c") == [None, 2, 3]


@simulated(shards=4)
async def test_a_node_that_cannot_write_at_all_is_not_taken_for_stopped(sim):
    sim.disks["n2"].full = True
    await sim["n1"].put("a", 1)
    await asyncio.sleep(3)
    for via in ("n1", "n2"):
        [problem] = (await status(sim, via))["problems"]
        assert problem.startswith("The disk of node n2 is full")
    sim.crash("n2")
    await asyncio.sleep(3)
    assert (await status(sim))["problems"][0].startswith("n2 is down. Start it.")


@simulated(shards=4)
async def test_a_delete_is_not_refused_with_the_growth_that_shares_its_commit(sim):
    await sim["n1"].atomic(*[put(f"old{n}", n) for n in range(8)])
    for disk in sim.disks.values():
        disk.crowded = True
    await asyncio.sleep(1)

    async def grow(key):
        with suppress(DiskFull):
            await sim["n1"].put(key, 1)

    await asyncio.gather(
        *[w for n in range(8) for w in (grow(f"new{n}"), sim["n1"].delete(f"old{n}"))]
    )
    assert (await sim["n2"].page())["items"] == []


@pytest.mark.long
@simulated(shards=4)
async def test_a_wiped_node_copies_only_what_fits(sim, table):
    await sim["n2"].sql(table)
    for number in range(80):
        await sim["n2"].sql(INSERT, [number])
    sim.crash("n1")
    sim.disks["n1"].durable = None
    shrink(sim, "n1")
    sim.start("n1")
    await asyncio.sleep(20)
    report = await status(sim, "n2")
    assert (report["can_lose"], report["nodes"][0]["up"]) == (0, True)
    assert "It will catch up once its disk has room." in " ".join(report["problems"])
    assert sizes(sim)["n1"] < CAPACITY * 7 // 8
    sim.disks["n1"].capacity *= 4
    await asyncio.sleep(5)
    assert (await status(sim, "n2"))["can_lose"] == 1
