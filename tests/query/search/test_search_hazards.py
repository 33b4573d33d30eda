"""Corners of locking index ranges, and work that must stay bounded on the event loop."""

import asyncio

import pytest

from quorlite.coordinator.read_set import ReadSet
from quorlite.nodes import held_ranges, range_reader
from quorlite.nodes.range_reader import RangeReader
from quorlite.protocol.errors import Unsupported
from quorlite.protocol.items import Span
from quorlite.protocol.limits import Limits
from quorlite.protocol.messages import Apply
from support import simulated, sql, still_waiting

NUMBERS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {})"


async def halves(sim):
    await sim["n1"].script(
        # The writer's node holds no replica, since it would apply the commit at once.
        "CREATE TABLE t (id INTEGER PRIMARY KEY, x) WITH (nodes = 'n2,n3,n4')",
        "CREATE INDEX by_half ON t (x / 2)",
    )
    await asyncio.sleep(1)
    writes = ["INSERT INTO t VALUES (1, 1)", "UPDATE t SET x = 1.0 WHERE id = 1"]
    return await sim["n1"].begin(*map(sql, writes))


HALF = "SELECT id FROM t WHERE x / 2 = 0.5"


@simulated(nodes=4)
async def test_an_acknowledged_row_is_seen_though_1_equals_1_point_0(sim):
    writer = await halves(sim)
    applies = sim.hold(Apply)
    await writer.commit()
    reading = asyncio.ensure_future(sim["n2"].rows(HALF))
    await asyncio.sleep(0.2)
    sim.network.release(applies)
    assert await reading == [[1]]


@simulated(nodes=4)
async def test_no_phantom_commits_though_1_equals_1_point_0(sim):
    writer = await halves(sim)
    applies = sim.hold(Apply)
    await writer.commit()
    reader = await sim["n2"].begin()
    reading = asyncio.ensure_future(reader.rows(HALF))
    await asyncio.sleep(0.2)
    sim.network.release(applies)
    first = await reading
    await asyncio.sleep(0.2)
    second = await reader.rows(HALF)
    await reader.commit()
    assert first == second


@simulated(nodes=3)
async def test_a_new_group_waits_for_a_reader_of_its_materialized_view(sim):
    await sim["n1"].script(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, g INT, x INT)",
        "INSERT INTO t VALUES (1, 1, 1)",
        "CREATE MATERIALIZED VIEW m AS SELECT g, sum(x) AS s FROM t GROUP BY g",
    )
    await asyncio.sleep(2)
    reader = await sim["n1"].begin(sql("SELECT * FROM m LIMIT 5"))
    writer = await sim["n2"].begin(sql("INSERT INTO t VALUES (2, 7, 1)"))
    committing = await still_waiting(writer.commit())
    await reader.commit()
    await committing


@pytest.mark.parametrize(
    "claim",
    [
        "SELECT id FROM jobs WHERE tag IN (SELECT value FROM json_each('[1, \"a\"]')) LIMIT 1",
        "SELECT main.jobs.id FROM main.jobs LIMIT 1",
    ],
)
@simulated(nodes=3)
async def test_skip_locked_is_refused_rather_than_wait_for_a_table(sim, claim):
    await sim["n1"].script(
        "CREATE TABLE jobs (id INTEGER PRIMARY KEY, tag TEXT)",
        "CREATE INDEX by_tag ON jobs (tag)",
        "INSERT INTO jobs VALUES (1, 'a'), (2, 'a')",
    )
    await sim["n1"].begin(sql("SELECT * FROM jobs WHERE id = 1 FOR UPDATE"))
    txn = await sim["n2"].begin()
    async with asyncio.timeout(1):
        with pytest.raises(Unsupported, match="SKIP LOCKED must search an index"):
            await txn.rows(f"{claim} FOR UPDATE SKIP LOCKED")


@pytest.mark.parametrize("condition", ["1", "id > 0"])
@simulated(nodes=3)
async def test_skipped_rows_count_towards_a_page(sim, monkeypatch, condition):
    monkeypatch.setattr(range_reader, "ANSWER_ROWS", 50)
    await sim["n1"].script(
        "CREATE TABLE jobs (id INTEGER PRIMARY KEY, x)",
        f"{NUMBERS.format(200)} INSERT INTO jobs SELECT i, 0 FROM n",
    )
    await sim["n1"].begin(sql(f"SELECT sum(x) FROM jobs WHERE {condition}"))
    pages, skipped = RangeReader._pages, []

    def counted(reader, request):
        skipped.append(len((answer := pages(reader, request)).skipped))
        return answer

    monkeypatch.setattr(RangeReader, "_pages", counted)
    assert await sim["n2"].rows("SELECT id FROM jobs LIMIT 1 FOR UPDATE SKIP LOCKED") == []
    assert max(skipped) <= 50


@pytest.mark.parametrize("term", ["email", "lower(email)"])
@simulated(nodes=1, replicas=1)
async def test_an_entry_is_not_computed_again_for_each_holder(sim, monkeypatch, term):
    await sim["n1"].script(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, email TEXT)", f"CREATE INDEX e ON t ({term})"
    )
    for number in range(30):
        await sim["n1"].begin(sql(f"SELECT id FROM t WHERE {term} = ?", [f"reader{number}"]))
    entry_of, calls = held_ranges.entry_of, []
    monkeypatch.setattr(held_ranges, "entry_of", lambda *a: calls.append(1) or entry_of(*a))
    await sim["n1"].sql(f"{NUMBERS.format(500)} INSERT INTO t SELECT i, 'w' || i FROM n")
    assert len(calls) < 10 * 500


def test_a_read_set_of_one_range_in_each_of_many_tables_widens_some():
    reads = ReadSet(Limits())
    for table in range(100, 602):
        reads.add_span(Span(table, b"a", b"b"), [0], [0])
    assert sum(table.whole for table in reads.tables.values()) == 2
