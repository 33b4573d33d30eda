"""Rebuilding unique entries and materialized views, after REINDEX or a change of SQLite."""

import asyncio

import apsw
import pytest

from quorlite.nodes import sqlite
from quorlite.protocol.errors import ConstraintViolation, SnapshotTooOld, SqlError, Unavailable
from quorlite.query.rebuild import rebuilder, steps
from quorlite.query.rebuild.steps import RebuildSteps
from support import backed_up, problems, simulated, sql

GROUPS = "SELECT round(price, 2) AS r, count(*), sum(id), max(id) FROM p GROUP BY r"
PRICES = (
    "CREATE TABLE p (id INTEGER PRIMARY KEY, price REAL, tag UNIQUE)",
    "CREATE UNIQUE INDEX one_price ON p (round(price, 2))",
    f"CREATE MATERIALIZED VIEW v AS {GROUPS}",
    "CREATE MATERIALIZED VIEW total AS SELECT count(*) FROM p",
)


@pytest.fixture
def move_pin(monkeypatch):
    """Restart a cluster on a build of another name, whose `round` is the function given."""
    hooks = []
    monkeypatch.setattr(apsw, "connection_hooks", hooks)

    async def move(sim, function=lambda value, _: float(int(value)), down=()):
        sim.crash(*sim.processes)
        monkeypatch.setattr(sqlite, "BUILD", sqlite.BUILD + "+")
        hooks[:] = [lambda database: sqlite.define(database, "round", function, 2, True)]
        sim.start(*(name for name in sim.names if name not in down))

    return move


@pytest.fixture
def pages(monkeypatch):
    """Pages of three rows, of which only as many run as the list that this gives allows."""
    monkeypatch.setattr(steps, "PAGE_ROWS", 3)
    monkeypatch.setattr(rebuilder, "WAIT_SECONDS", 1)
    page, allowed = RebuildSteps.page, [0]

    async def when_allowed(*arguments):
        while not allowed[0]:
            await asyncio.sleep(0.1)
        allowed[0] -= 1
        return await page(*arguments)

    monkeypatch.setattr(RebuildSteps, "page", when_allowed)
    return allowed


async def fill(via, count):
    await via.script(*PRICES)
    for start in range(0, count, 4):
        await via.sql(
            "INSERT INTO p SELECT value, value, value FROM json_each(?)",
            [str([*range(start, start + 4)])],
        )


async def check_views(via):
    assert await via.rows("SELECT * FROM v ORDER BY r") == await via.rows(f"{GROUPS} ORDER BY r")
    assert await via.rows("SELECT * FROM total") == await via.rows("SELECT count(*) FROM p")


@pytest.mark.long
@simulated()
async def test_a_moved_pin_rebuilds_at_once_and_keeps_rows_that_collide(sim, move_pin):
    n2 = sim["n2"]
    await n2.script(*PRICES, "INSERT INTO p (id, price) VALUES (1, 2.675), (2, 2.1), (3, 5.5)")
    for number in range(12):
        await n2.sql(f"CREATE TABLE t{number} (a UNIQUE)")
    before = (await n2.sql("SELECT * FROM v"))["version"]
    await move_pin(sim)
    await sim.healthy()
    started = sim.scheduler.now
    assert await n2.rows("SELECT r FROM v ORDER BY 1") == [[2.0], [5.0]]
    await sim["n3"].sql("INSERT INTO t11 VALUES (1)")
    assert sim.scheduler.now - started < 1
    await asyncio.sleep(started + 1 - sim.scheduler.now)
    with pytest.raises(ConstraintViolation, match="one_price"):
        await n2.sql("INSERT INTO p (price) VALUES (5.9)")
    [problem] = await problems(sim["n1"])
    assert "table p" in problem and "one_price" in problem and "(1) and (2)" in problem
    with pytest.raises(Unavailable, match="begin a new one"):
        await n2.post("/v1/atomic", ops=[sql("SELECT * FROM v")], as_of=before)
    await n2.sql("DELETE FROM p WHERE id = 1")
    await check_views(n2)
    assert await problems(sim["n1"]) == []


@pytest.mark.long
@simulated(transaction_rows=5)
async def test_a_rebuild_resumes_after_kills_and_gives_no_answer_from_a_mix(sim, pages):
    n1, n2 = sim["n1"], sim["n2"]
    await fill(n1, 20)
    watched = (await n2.request("GET", "/v1/changes?table=v&wait=0"))["version"]
    await n1.sql("REINDEX")
    pages[0] = 2
    await asyncio.sleep(1)
    during = await n2.begin(read_only=True)
    assert await n2.rows("SELECT id FROM p WHERE tag = 19") == [[19]]
    assert len(await backed_up(n2, "p")) == 20 and await backed_up(n2, "v") == []
    assert "has done 6 of its rows" in (await problems(sim["n3"]))[0]
    refused = [
        *map(n2.sql, ("SELECT * FROM v", "DELETE FROM p WHERE id = 1", "ALTER TABLE p ADD x")),
        n2.request("GET", "/v1/changes?table=v&wait=0"),
        n2.post(
            f"/v1/partitions?version={(await n2.sql('SELECT 1'))['version']}", sql="SELECT * FROM v"
        ),
    ]
    for failure in await asyncio.gather(*refused, return_exceptions=True):
        assert isinstance(failure, Unavailable) and "has done 6 of its rows" in failure.message

    sim.crash("n1")
    pages[0] = 2
    await asyncio.sleep(2)
    sim.crash("n3")
    await sim.restart("n1", "n3")
    # This transaction holds the table's marker, and yet does not keep the rebuild from ending.
    txn = await n2.begin(sql("SELECT * FROM p WHERE id = 1"))
    writing = asyncio.ensure_future(txn.sql("UPDATE p SET price = 0.5 WHERE id = 1"))
    await asyncio.sleep(0.1)
    pages[0] = 100
    await writing
    await txn.commit()
    await check_views(n2)
    assert await problems(n2) == []
    assert await during.rows("SELECT id FROM p WHERE tag = 19") == [[19]]
    with pytest.raises(Unavailable):
        await during.sql("SELECT * FROM total")
    with pytest.raises(SnapshotTooOld, match="rebuilt"):
        await n2.request("GET", f"/v1/changes?table=v&wait=0&after={watched}")


@pytest.mark.long
@simulated()
async def test_reindex_is_transactional_and_mends_what_was_damaged(sim):
    n1, n2 = sim["n1"], sim["n2"]
    await fill(n1, 4)
    await check_views(n2)

    def relation(name):
        return sim.node("n1").coordinator.schemas.latest.relations[name]

    await (await n1.begin(sql("REINDEX p"))).rollback()
    await check_views(n1)
    assert relation("p").table.reindexed == 0
    for number, name in enumerate(("p", "main.one_price", "v", "binary", "expressions"), 1):
        await sim.settled()
        for node in sim.names:
            for table in (*relation("p").tables[1:], relation("v").table):
                sim.node(node).database.execute(f"UPDATE rows_{table.id} SET live = 0")
        txn = await n1.begin(sql(f"REINDEX {name}"))
        await txn.sql("INSERT INTO p VALUES (?1, ?1, ?1)", [10 + number])
        assert await txn.rows("SELECT * FROM total") == [[4 + number]]
        await txn.commit()
        assert await n2.rows("SELECT id FROM p WHERE tag = 2") == [[2]]
        with pytest.raises(ConstraintViolation, match=r"p\.tag"):
            await n2.sql("INSERT INTO p VALUES (50, 50, 2)")
        await check_views(n1)
        assert relation("p").table.reindexed == number
    await n1.script("REINDEX nocase", "REINDEX kv", "SELECT * FROM v")
    assert relation("p").table.reindexed == number
    with pytest.raises(SqlError, match="unable to identify"):
        await n1.sql("REINDEX absent")


@pytest.mark.long
@simulated()
async def test_writers_go_on_through_reindex_and_see_no_error(sim):
    await fill(sim["n1"], 4)

    async def write(name, first):
        for number in range(first, first + 12):
            await sim[name].sql("INSERT INTO p VALUES (?1, ?1, ?1)", [number])

    writers = asyncio.gather(write("n2", 100), write("n3", 200))
    for _ in range(4):
        await sim["n1"].sql("REINDEX")
        await asyncio.sleep(0.05)
    await writers
    await check_views(sim["n1"])
    assert await sim["n1"].rows("SELECT * FROM total") == [[28]]


@simulated()
async def test_a_table_whose_shards_are_down_holds_up_no_other(sim, move_pin):
    n1 = sim["n1"]
    await n1.sql("CREATE TABLE away (a UNIQUE) WITH (nodes = 'n3')")
    await fill(n1, 4)
    await move_pin(sim, down=["n3"])
    await sim.healthy()
    await check_views(n1)
    assert any("table away are being rebuilt" in problem for problem in await problems(n1))
    sim.crash("n2")
    async with asyncio.timeout(1):
        assert any("table away are being rebuilt" in problem for problem in await problems(n1))
    await sim.restart("n2", "n3")
    await n1.sql("INSERT INTO away VALUES (1)")


@simulated()
async def test_a_table_can_be_dropped_in_mid_rebuild(sim, pages):
    n1 = sim["n1"]
    await fill(n1, 8)
    await n1.sql("REINDEX")
    pages[0] = 1
    await asyncio.sleep(0.5)
    await n1.script("DROP MATERIALIZED VIEW v", "DROP MATERIALIZED VIEW total", "DROP TABLE p")
    pages[0] = 100
    await sim.settled()
    assert await problems(n1) == [] and sim.count("n1", "rows_3 WHERE live") == 1


@simulated()
async def test_a_view_that_now_fails_on_a_row_is_disabled_until_reindex(sim, move_pin, monkeypatch):
    monkeypatch.setattr(steps, "PAGE_ROWS", 1)
    n1, most = sim["n1"], 2**63 - 1
    await n1.script(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, n)",
        "CREATE MATERIALIZED VIEW fails AS SELECT max(json(round(id, 0))) FROM t",
        "CREATE MATERIALIZED VIEW sums AS SELECT sum(n) FROM t",
        f"INSERT INTO t VALUES (1, {most}), (2, {most}), (3, -{most})",
    )
    await move_pin(sim, lambda value, _: "oops" if value == 2 else value)
    await sim.healthy()
    assert await n1.rows("SELECT * FROM sums") == [[most]]
    with pytest.raises(SqlError, match="fails is disabled: malformed JSON"):
        await sim["n2"].sql("SELECT * FROM fails")
    assert "REINDEX fails" in (await problems(n1))[0]
    await sim["n3"].script("UPDATE t SET id = 4 WHERE id = 2", "REINDEX fails")
    assert await n1.rows("SELECT * FROM fails") == [["4"]]
