"""The routes that read a table in parallel."""

import asyncio
from urllib.parse import urlencode

import pytest

from quorlite.protocol.errors import (
    BadRequest,
    NotFound,
    Overloaded,
    SnapshotTooOld,
    SqlError,
    Unsupported,
)
from quorlite.protocol.messages import CompareLog, RunFragments
from quorlite.query.execute.workspace import Workspace
from quorlite.query.export import partition_pages
from support import delete, put, simulated, sql, still_waiting

NUMBERS = "WITH n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 200)"


@pytest.fixture
def small_pages(monkeypatch):
    monkeypatch.setattr(partition_pages, "PAGE_BYTES", 1000)


async def now(via):
    return (await via.sql("SELECT 1"))["version"]


async def divide(via, version, text, params=None, **options):
    query = urlencode({"version": version, **options})
    return await via.post(f"/v1/partitions?{query}", sql=text, params=params)


async def pages(via, version, shards, text, params=None, **options):
    found, cursor = [], ""
    while cursor is not None:
        place = {"version": version, "shards": ",".join(map(str, shards)), "cursor": cursor}
        query = urlencode(place | options)
        found.append(await via.post(f"/v1/partitions/rows?{query}", sql=text, params=params))
        cursor = found[-1]["cursor"]
    return found


def rows_of(found):
    return [row for page in found for row in page["rows"]]


async def read(sim, version, text, params=None, **options):
    """Every partition, each from the node that it names first."""
    rows = []
    for partition in (await divide(sim["n1"], version, text, params, **options))["partitions"]:
        node = partition["nodes"][0]
        found = await pages(sim[node], version, partition["shards"], text, params, **options)
        assert all(page["read_from"] == [node] for page in found)
        rows += rows_of(found)
    return sorted(rows, key=repr)


@simulated(shards=64)
async def test_three_nodes_that_hold_everything_share_the_partitions(sim):
    version = await now(sim["n1"])
    for count, expected in [({}, 12), ({"count": 1}, 1), ({"count": 6}, 6), ({"count": 99}, 64)]:
        partitions = (await divide(sim["n1"], version, "SELECT * FROM kv", **count))["partitions"]
        assert len(partitions) == expected
        assert sorted(s for partition in partitions for s in partition["shards"]) == [*range(64)]
        firsts = [partition["nodes"][0] for partition in partitions]
        assert max(map(firsts.count, firsts)) <= expected // 3 + 1


@pytest.mark.parametrize(
    "placing", ["", "WITH (replicas = 'all')", "WITH (nodes = 'n4,n5', replicas = 1)"]
)
@simulated(nodes=5, shards=8)
async def test_partitions_give_what_the_statement_gave_at_that_version(sim, small_pages, placing):
    n1 = sim["n1"]
    await n1.script(
        f"CREATE TABLE t (id INTEGER PRIMARY KEY, x, word TEXT COLLATE NOCASE, r REAL) {placing}",
        f"{NUMBERS} INSERT INTO t SELECT i, 0, char(65 + i % 3), i / 2 FROM n",
        "ALTER TABLE t DROP x",
        "ALTER TABLE t ADD doc DEFAULT '[1]'",
        "UPDATE t SET doc = 'not JSON' WHERE id % 7 = 0",
        "DELETE FROM t WHERE id % 7 = 0",
    )
    selects = [
        ("SELECT * FROM t", None),
        # The collation and the affinity decide these, and the last fails on rows not in view.
        ("SELECT r, rowid FROM t WHERE word = ? AND t.id > ?", ["a", "50"]),
        ("SELECT id FROM t WHERE json_extract(doc, '$[0]') = :one -- a comment", {"one": 1}),
        ("SELECT id FROM t WHERE word = ?", ["A' OR 1 --"]),
    ]
    expected = [sorted(await n1.rows(*select), key=repr) for select in selects]
    assert [len(rows) for rows in expected] == [172, 43, 172, 0]
    version = await now(n1)
    await n1.script(
        "UPDATE t SET word = 'z', doc = 'not JSON' WHERE id % 2",
        "DELETE FROM t WHERE id % 3 = 0",
        "INSERT INTO t VALUES (7, 'a', 1, 'not JSON'), (999, 'a', 1, 'not JSON')",
        "ALTER TABLE t DROP r",
    )
    for select, rows in zip(selects, expected, strict=True):
        assert repr(await read(sim, version, *select)) == repr(rows)


@simulated(nodes=5, shards=8)
async def test_any_node_gives_any_shards_in_the_order_of_the_keys(sim, small_pages):
    keys = [f"k{number:03}" for number in range(100)]
    await sim["n1"].atomic(*(put(key, 1) for key in keys))
    found = await pages(sim["n5"], await now(sim["n1"]), range(8), "SELECT key FROM kv")
    assert rows_of(found) == [[key] for key in keys]
    assert len(found[0]["read_from"]) > 1


@simulated(shards=4)
async def test_a_page_is_bounded_by_what_it_examines(sim, small_pages):
    n1 = sim["n1"]
    await n1.atomic(*(put(f"big{n}", "x" * 2000) for n in range(5)))
    await n1.atomic(*(put(f"gone{n}", 1) for n in range(100)))
    await n1.atomic(*(delete(f"gone{n}") for n in range(100)))
    found = await pages(n1, await now(n1), range(4), "SELECT * FROM kv")
    assert [len(page["rows"]) for page in found] == [1] * 5 + [0] * 9


@simulated(shards=4)
async def test_a_prefix_is_not_a_pattern(sim):
    keys = ["j", "k", "k_1", "kx1", "K_2", "k😀", "k\U0010ffff", "k\U0010ffffz", "l"]
    await sim["n1"].atomic(*(put(key, 1) for key in keys))
    version = await now(sim["n1"])
    for prefix in ("", "k", "k_", "k\U0010ffff", "none"):
        rows = await read(sim, version, "SELECT key FROM kv", prefix=prefix)
        assert {key for (key,) in rows} == {key for key in keys if key.startswith(prefix)}


@simulated(shards=4)
async def test_a_stale_replica_catches_up_before_it_filters(sim):
    await sim["n1"].script("CREATE TABLE job (state)", "INSERT INTO job VALUES ('open')")
    await sim.settled()
    sim.crash("n3")
    version = (await sim["n1"].sql("UPDATE job SET state = 'done'"))["version"]
    catching_up = sim.hold(CompareLog, source="n3")
    await sim.restart("n3")
    sim.crash("n1")
    text = "SELECT state FROM job WHERE state = ?"
    reading = await still_waiting(pages(sim["n3"], version, range(4), text, ["open"]))
    sim.network.release(catching_up)
    assert rows_of(await reading) == []
    assert rows_of(await pages(sim["n3"], version, range(4), text, ["done"])) == [["done"]]


@simulated(nodes=4, shards=4, concurrent_statements=1)
async def test_another_replica_is_read_when_one_dies_under_a_page(sim):
    n4 = sim["n4"]
    await n4.script("CREATE TABLE t (a) WITH (nodes = 'n1,n2,n3')", "INSERT INTO t VALUES (1)")
    version = await now(n4)
    [partition] = (await divide(n4, version, "SELECT a FROM t"))["partitions"]
    sim.hold(RunFragments, target="n1")
    reading = await still_waiting(pages(n4, version, partition["shards"], "SELECT a FROM t"))
    with pytest.raises(Overloaded, match="concurrent_statements"):
        await pages(n4, version, partition["shards"], "SELECT a FROM t")
    sim.crash("n1")
    assert await reading == [{"rows": [[1]], "cursor": None, "read_from": ["n2"]}]


@simulated(shards=4, history_seconds=1)
async def test_collected_history_is_refused(sim):
    n1 = sim["n1"]
    await n1.put("k", 1)
    txn = await n1.begin(sql("SELECT 1"), read_only=True, hold=True)
    version = txn.results[0]["version"]
    await n1.put("k", 2)
    await asyncio.sleep(4)
    assert await read(sim, version, "SELECT * FROM kv") == [["k", "1"]]
    await txn.rollback()
    await asyncio.sleep(2)
    with pytest.raises(SnapshotTooOld):
        await pages(n1, version, range(4), "SELECT * FROM kv")


@simulated(shards=4)
async def test_a_materialized_view_is_read_as_a_table_is(sim):
    await sim["n1"].script(
        "CREATE TABLE t (a, b)",
        "CREATE MATERIALIZED VIEW v AS SELECT a, avg(b) AS mean FROM t GROUP BY a",
        "INSERT INTO t VALUES ('x', 1), ('x', 2), (NULL, 4), ('y', 0)",
    )
    rows = await read(sim, await now(sim["n1"]), "SELECT * FROM v WHERE mean > 1")
    assert rows == [["x", 1.5], [None, 4.0]]


@simulated(shards=4)
async def test_the_widest_table_is_read(sim):
    names = ", ".join(f"c{number}" for number in range(1989))
    await sim["n1"].script(f"CREATE TABLE t ({names})", "INSERT INTO t DEFAULT VALUES")
    found = await pages(sim["n1"], await now(sim["n1"]), range(4), "SELECT * FROM t")
    assert rows_of(found) == [[None] * 1989]


@simulated(shards=4)
async def test_what_cannot_be_read_in_parts_is_refused(sim):
    n1 = sim["n1"]
    await n1.script(
        "CREATE TABLE t (a, twice AS (a * 2))",
        "CREATE VIEW v AS SELECT a FROM t",
        "INSERT INTO t VALUES ('text')",
    )
    version = await now(n1)
    for text, error, message in [
        ("SELECT * FROM v", Unsupported, "is a view"),
        ("SELECT * FROM nowhere", NotFound, "no table nowhere"),
        ("SELECT twice FROM t", Unsupported, "generated"),
        ("SELECT a FROM t WHERE twice", Unsupported, "generated"),
        ('SELECT a FROM t WHERE "b" = 1', SqlError, "no such column: b"),
        ("SELECT FROM t", SqlError, "syntax error"),
        ("SELECT a FROM t WHERE", SqlError, "incomplete"),
        ("SELECT a FROM t WHERE 1) OR (1", SqlError, "syntax error"),
        ("SELECT a FROM t WHERE a = 'open", SqlError, "unrecognized token"),
        ("SELECT a FROM t WHERE a = ?", BadRequest, "1 parameters"),
        ("SELECT a FROM t WHERE json(a)", SqlError, "malformed JSON"),
        ("SELECT a FROM t WHERE random() > 0", Unsupported, "deterministic"),
        ("SELECT a FROM t WHERE a IN (SELECT a FROM t)", Unsupported, "no subquery"),
        ("SELECT a FROM t WHERE 1 LIMIT 1", Unsupported, "SELECT columns"),
        ("SELECT DISTINCT a FROM t", Unsupported, "SELECT columns"),
        ("SELECT count(*) FROM t", Unsupported, "SELECT columns"),
        ("SELECT a FROM t, kv", Unsupported, "SELECT columns"),
        ("SELECT a FROM t FOR UPDATE", Unsupported, "SELECT columns"),
        ("DELETE FROM t", Unsupported, "SELECT columns"),
    ]:
        with pytest.raises(error, match=message):
            await pages(n1, version, range(4), text)
    with pytest.raises(BadRequest, match="no shard 4"):
        await pages(n1, version, [4], "SELECT a FROM t")
    with pytest.raises(BadRequest, match="is for the table kv"):
        await divide(n1, version, "SELECT a FROM t", prefix="a")
    with pytest.raises(BadRequest, match="has not reached"):
        await divide(n1, 2**62, "SELECT a FROM t")
    assert await read(sim, version, "SELECT * FROM t") == [["text"]]


@simulated()
async def test_a_page_does_not_go_through_the_writes_since_its_snapshot(sim, monkeypatch):
    await sim["n1"].put("a", 1)
    version = await now(sim["n1"])
    await sim["n1"].put("a", 2)
    statements, execute = [], Workspace.execute

    def noted(workspace, text, *arguments):
        statements.append(text)
        return execute(workspace, text, *arguments)

    monkeypatch.setattr(Workspace, "execute", noted)
    assert await read(sim, version, "SELECT * FROM kv") == [["a", "1"]]
    assert statements
    assert not [text for text in statements if "FROM log" in text]
