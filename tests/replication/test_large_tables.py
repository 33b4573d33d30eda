"""What a cluster does with tables and logs that are too large for one step."""

import asyncio

import msgspec
import pytest

from quorlite.coordinator.transaction import Transaction
from quorlite.nodes import index_reads, layout, participant, stand_ins, upkeep
from quorlite.nodes.background import VISITS_A_STEP
from quorlite.nodes.index_build import IndexBuild
from quorlite.nodes.write_log import WriteLog
from quorlite.protocol import limits
from quorlite.protocol.catalog import Column, Table
from quorlite.protocol.errors import SnapshotTooOld
from quorlite.query.schema.model import marker
from quorlite.replication.collection import Collector
from support import delete, put, simulated

FILL = (
    "WITH n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 200) "
    "INSERT INTO t SELECT i, -i, zeroblob(2000) FROM n"
)
CREATE = "CREATE TABLE t (id INTEGER PRIMARY KEY, a, padding)"


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(layout, "INDEX_AT_ONCE_ROWS", 10)
    monkeypatch.setattr(stand_ins, "AT_ONCE_PAGES", 4)
    monkeypatch.setattr(upkeep, "LEAST_FREE_PAGES", 4)


def pages(sim, name):
    return sim.node(name).database.connection.pragma("page_count")


def store_of(sim, name):
    return sim.node(name).replica.store


async def commit_markers(sim, table, values):
    cluster = sim.node("n1").coordinator.cluster

    async def commit():
        txn = Transaction(cluster, cluster.wall_micros())
        for shard in range(4):
            txn.write(marker(table, shard), values)
        await txn.commit()
        txn.release()

    task = sim.processes["n1"].loop.create_task(commit())
    await sim.until(task.done)
    task.result()


@simulated(shards=4, history_seconds=2)
async def test_a_dropped_table_is_read_by_snapshots_and_then_goes_though_a_node_is_away(sim):
    await sim["n1"].script(CREATE, "CREATE INDEX by_a ON t (a)", FILL)
    await asyncio.sleep(1.5)
    full = pages(sim, "n1")
    sim.crash("n3")
    snapshot = await sim["n1"].begin(read_only=True)
    assert await snapshot.rows("SELECT count(*) FROM t") == [[200]]
    await sim["n2"].sql("DROP TABLE t")
    await asyncio.sleep(1.2)
    assert await snapshot.rows("SELECT sum(length(padding)) FROM t") == [[400_000]]
    await sim.until(lambda: max(pages(sim, "n1"), pages(sim, "n2")) < full - 90)
    with pytest.raises(SnapshotTooOld):
        await snapshot.rows("SELECT sum(length(padding)) FROM t")
    await sim.restart("n3")
    await sim.until(lambda: pages(sim, "n3") < full - 90)
    await sim.until(lambda: not any(sim.count(name, "log") for name in sim.names))
    assert not any(sim.count(name, "losses") for name in sim.names)
    await sim.settled()


@simulated(nodes=1, replicas=1, shards=4, history_seconds=1)
async def test_the_space_of_deleted_rows_comes_back(sim):
    await sim["n1"].script(CREATE, "CREATE INDEX by_a ON t (a)", FILL)
    await asyncio.sleep(1.5)
    full = pages(sim, "n1")
    await sim["n1"].sql("DELETE FROM t WHERE id > 1")
    await sim.until(lambda: pages(sim, "n1") < full - 90)
    assert await sim["n1"].rows("SELECT id FROM t WHERE a < 0") == [[1]]


@pytest.mark.parametrize("adopted", [False, True])
@simulated(shards=4)
async def test_only_a_table_that_was_never_more_than_staged_goes_at_once(sim, adopted):
    staged = Table(900, (Column("BLOB"),), staged=True)
    await commit_markers(sim, 900, (0, msgspec.msgpack.encode(staged)))
    await asyncio.sleep(1.5)
    assert all(900 in store_of(sim, name).tables for name in sim.names)
    # This node sees the tombstones before it has seen the table adopted.
    sim.crash("n3")
    if adopted:
        await commit_markers(
            sim, 900, (1, msgspec.msgpack.encode(Table(900, staged.columns, (), 1)))
        )
    await sim.restart("n3")
    await commit_markers(sim, 900, None)
    await asyncio.sleep(2)
    assert [900 in store_of(sim, name).tables for name in sim.names] == [adopted] * 3


@simulated(shards=4, history_seconds=0.5)
async def test_a_wiped_node_indexes_a_large_table_after_it_has_copied_it(sim, monkeypatch):
    monkeypatch.setattr(layout, "POSTPONE_ROWS", 20)
    monkeypatch.setattr(limits, "LOG_PAGE_ENTRIES", 30)
    await sim["n1"].script(CREATE, "CREATE INDEX by_a ON t (a)", FILL)
    await sim.until(lambda: not any(sim.count(name, "log") for name in sim.names))
    sort, sorted_rows = IndexBuild.sort, []
    monkeypatch.setattr(IndexBuild, "sort", lambda b, r: (sort(b, r), sorted_rows.append(b.total)))
    sim.crash("n2")
    sim.disks["n2"].durable = None
    sim.start("n2")
    await sim.until(lambda: sorted_rows, 30)
    await asyncio.sleep(3)
    await sim.settled()
    assert {*sorted_rows} == {200}
    assert store_of(sim, "n2").index_names.keys() == store_of(sim, "n1").index_names.keys()
    assert sum(map(len, store_of(sim, "n2").index_names.values())) == 2
    assert sim.node("n2").database.execute("PRAGMA integrity_check").get == "ok"


@simulated(shards=4, history_seconds=3)
async def test_no_step_passes_over_a_long_run_of_other_shards_in_the_log(sim, monkeypatch):
    """The placed table is a unit of its own, and has a few entries among hundreds."""
    monkeypatch.setattr(limits, "LOG_SEARCHED_ENTRIES", 100)
    monkeypatch.setattr(limits, "SLICE_ROWS", 50)
    entries, widest = WriteLog.entries, [0]

    def measured(log, shards, tables, after, last):
        between = "(version, tbl, key, shard) BETWEEN (?, ?, ?, ?) AND (?, ?, ?, ?)"
        count = log._database.execute(f"SELECT count(*) FROM log WHERE {between}", (*after, *last))
        widest.append(count.get)
        return entries(log, shards, tables, after, last)

    monkeypatch.setattr(WriteLog, "entries", measured)
    await sim["n1"].sql("CREATE TABLE one (a) WITH (nodes = 'n1,n2,n3')")
    sim.crash("n3")
    await sim["n1"].atomic(*(put(f"k{number}", 1) for number in range(600)))
    await sim["n1"].sql("INSERT INTO one VALUES (1)")
    await sim.restart("n3")
    await sim.until(lambda: not any(sim.count(name, "log WHERE tbl <> 2") for name in sim.names))
    assert 50 < max(widest) <= 102
    await sim.settled()


@pytest.mark.parametrize("crashed", [False, True])
@simulated(shards=4)
async def test_a_put_commits_while_a_large_commit_rests_and_readers_get_all_of_that(
    sim, monkeypatch, crashed
):
    monkeypatch.setattr(limits, "SLICE_ROWS", 10)
    monkeypatch.setattr(participant, "REST_SECONDS_A_ROW", 0.001)

    def is_applying(name):
        return any(p.applying for p in sim.node(name).replica.participant.prepared.values())

    await sim["n1"].atomic(*(put(f"k{number}", 1) for number in range(600)))
    await sim["n2"].put("other", 1)
    assert all(map(is_applying, sim.names))
    if crashed:
        for name in sim.names:
            sim.crash(name)
        await asyncio.gather(*map(sim.restart, sim.names))
    assert await sim["n3"].rows("SELECT count(*) FROM kv") == [[601]]
    await sim.settled()


@simulated(nodes=1, replicas=1, shards=4)
async def test_a_search_gives_way_to_a_scan_before_it_passes_over_much(sim, monkeypatch):
    monkeypatch.setattr(index_reads, "MOST_PASSED", 100)
    monkeypatch.setattr(index_reads, "_SAMPLED", 4)
    store, first = store_of(sim, "n1"), "SELECT key FROM kv WHERE key > 'a' ORDER BY key LIMIT 1"

    def found(at):
        search = index_reads.IndexSearch(store, 1, at)
        return next(search.entries(index_reads.Span(1, b"a"), False))[0]

    await sim["n1"].put("z", 1)
    early = sim.stored("n1", "z").version
    for start, is_quick in ((0, True), (80, False)):
        keys = [f"k{number}" for number in range(start, start + 80)]
        await sim["n1"].atomic(*(put(key, 1) for key in keys))
        await sim["n1"].atomic(*map(delete, keys))
        await sim.settled()
        assert await sim["n1"].rows(first) == [["z"]]
        if is_quick:
            assert found(None) == b"z"
    for at in (None, early):
        with pytest.raises(index_reads.Unindexed):
            found(at)


@pytest.mark.long
@simulated(nodes=1, replicas=1, key_bytes=65536, history_seconds=1)
async def test_a_step_of_collection_is_bounded_for_wide_keys(sim, monkeypatch):
    sweep_some, visits = Collector._sweep_some, []

    def measured(self, sweep, through, step):
        before = step._visits()
        more = sweep_some(self, sweep, through, step)
        visits.append(step._visits() - before)
        return more

    monkeypatch.setattr(Collector, "_sweep_some", measured)
    await sim["n1"].sql("CREATE TABLE w (k TEXT PRIMARY KEY) WITHOUT ROWID")
    await sim["n1"].sql(
        "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 60) "
        "INSERT INTO w SELECT i || hex(zeroblob(10000)) FROM n"
    )
    await asyncio.sleep(8)
    assert sim.count("n1", "log") < 30
    assert max(visits) < 3 * VISITS_A_STEP
