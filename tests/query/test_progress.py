"""Long statements: their progress, their time limits and their cancellation."""

import asyncio

import pytest

from quorlite.chaos.sim import workers
from quorlite.protocol import limits
from quorlite.protocol.errors import Cancelled, TooLarge
from support import simulated, sql

ROWS = 3000
FILL = (
    f"WITH RECURSIVE c(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM c WHERE n < {ROWS}) "
    "INSERT INTO t SELECT n, printf('%1000d', n) FROM c"
)
# It reads every row, and writes one.
LONG_WRITE = "INSERT INTO sums SELECT length(group_concat(text)) FROM t"
one_node = simulated(nodes=1, replicas=1, statement_seconds=1, idle_transaction_seconds=0.5)


async def slow_table(sim, monkeypatch):
    await sim["n1"].script("CREATE TABLE t (n, text)", "CREATE TABLE sums (n)", FILL)
    # Each chunk now takes this long to load.
    monkeypatch.setattr(workers, "JOB_SECONDS", (0.15, 0.15))
    return sim["n1"]


@one_node
async def test_a_write_shows_its_progress_and_outlasts_the_limits_as_it_advances(sim, monkeypatch):
    node = await slow_table(sim, monkeypatch)
    txn, began, shown = await node.begin(), sim.scheduler.now, []
    write = asyncio.ensure_future(txn.sql(LONG_WRITE, id="long"))
    while not write.done():
        [listed] = (await node.request("GET", "/v1/activity"))["transactions"]
        own = (await node.request("GET", "/v1/sql/progress?id=long"))["progress"]
        shown += [own] * bool(own and own == listed["progress"])
        await asyncio.sleep(0.1)
    await write
    await txn.commit()
    assert sim.scheduler.now - began > 2
    rows = [each["rows"] for each in shown if (each["phase"], each["total"]) == ("loading", ROWS)]
    assert rows == sorted(rows)
    assert len(set(rows)) > 5
    assert await node.request("GET", "/v1/sql/progress?id=long") == {"progress": None}
    assert await node.rows("SELECT n FROM sums") == [[1001 * ROWS - 1]]


@pytest.mark.long
@one_node
async def test_a_write_that_is_stopped_leaves_nothing(sim, monkeypatch):
    node = await slow_table(sim, monkeypatch)
    began = sim.scheduler.now
    with pytest.raises(TooLarge, match="statement_timeout"):
        await node.sql(LONG_WRITE, settings={"statement_timeout": 1500})
    assert sim.scheduler.now - began == pytest.approx(1.5, abs=0.1)
    with pytest.raises(TooLarge, match="statement_timeout"):
        await node.atomic(sql("PRAGMA statement_timeout = 300"), sql(LONG_WRITE))

    write = asyncio.ensure_future(node.sql(LONG_WRITE))
    await asyncio.sleep(1.5)
    [listed] = (await node.request("GET", "/v1/activity"))["transactions"]
    await node.post("/v1/activity/cancel", id=listed["id"])
    with pytest.raises(Cancelled):
        await write

    monkeypatch.setattr(limits, "ADVANCING_BYTES_PER_SECOND", 10 * limits.MIB)
    with pytest.raises(TooLarge, match="statement_seconds"):
        await node.sql(LONG_WRITE)
    assert await node.rows("SELECT n FROM sums") == []


@one_node
async def test_statement_timeout_is_a_setting_of_the_connection(sim):
    assert await sim["n1"].rows("PRAGMA statement_timeout") == [[0]]
    result = await sim["n1"].sql("PRAGMA statement_timeout = 250")
    assert (result["rows"], result["settings"]) == ([[250]], {"statement_timeout": 250})
