"""Changes of schema beside other transactions, absent nodes and restarts."""

import asyncio

import pytest

from quorlite.nodes import background, index_build, layout
from quorlite.protocol.errors import ConstraintViolation, SqlError, Unavailable
from quorlite.query.write import new_entries
from quorlite.query.write.sweeper import SWEEP_SECONDS
from support import simulated, sql, still_waiting

NUMBERS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {})"


def stored_tables(sim, name):
    """The ids of the users' tables, hidden ones included, that have storage on a node."""
    listed = sim.node(name).database.execute("SELECT id FROM tables WHERE id > 100")
    return [table for (table,) in listed]


async def known_everywhere(sim, table="t"):
    for name in sim.names:
        await sim[name].sql(f"SELECT * FROM {table}")


@pytest.mark.parametrize("read", ["SELECT * FROM t", "SELECT * FROM t WHERE a = 1"])
@simulated(nodes=5)
async def test_no_node_answers_from_a_schema_that_it_cached(sim, read):
    await sim["n1"].script("CREATE TABLE t (a PRIMARY KEY, b)", "INSERT INTO t VALUES (1, 2)")
    for change, columns, rows in [
        (["ALTER TABLE t ADD c DEFAULT 3"], ["a", "b", "c"], [[1, 2, 3]]),
        (["ALTER TABLE t DROP b"], ["a", "c"], [[1, 3]]),
        (["ALTER TABLE t RENAME c TO d"], ["a", "d"], [[1, 3]]),
        (["DROP TABLE t", "CREATE TABLE t (a PRIMARY KEY)"], ["a"], []),
        (["DROP TABLE t", "CREATE VIEW t AS SELECT 1 AS a"], ["a"], [[1]]),
        (["DROP VIEW t", "CREATE VIEW t AS SELECT 1 AS a, 9 AS z"], ["a", "z"], [[1, 9]]),
    ]:
        await known_everywhere(sim)
        await sim["n1"].script(*change)
        txn = await sim["n3"].begin(sql(read))
        for answer in (await sim["n2"].sql(read), txn.results[0]):
            assert (answer["columns"], answer["rows"]) == (columns, rows)
        await txn.commit()


@simulated(nodes=5)
async def test_a_node_that_missed_a_new_constraint_enforces_it(sim):
    await sim["n1"].script("CREATE TABLE t (a PRIMARY KEY, b)", "INSERT INTO t VALUES (1, 2)")
    await known_everywhere(sim)
    await sim["n1"].sql("CREATE UNIQUE INDEX one_b ON t (b)")
    with pytest.raises(ConstraintViolation):
        await sim["n2"].sql("INSERT INTO t VALUES (5, 2)")
    await sim["n1"].sql("DROP INDEX one_b")
    await sim["n2"].sql("INSERT INTO t VALUES (5, 2)")


@simulated(nodes=5)
async def test_a_change_waits_for_the_transactions_that_use_the_table(sim):
    await sim["n1"].script("CREATE TABLE t (a PRIMARY KEY, b)", "INSERT INTO t VALUES (1, 2)")
    writer = await sim["n2"].begin(sql("INSERT INTO t VALUES (5, 2)"))
    index = await still_waiting(sim["n3"].sql("CREATE UNIQUE INDEX one_b ON t (b)"))
    await writer.commit()
    with pytest.raises(ConstraintViolation):
        await index
    await sim.settled()


@simulated(nodes=5)
async def test_a_change_is_rolled_back_with_its_transaction(sim):
    await sim["n1"].script("CREATE TABLE t (a PRIMARY KEY)", "INSERT INTO t VALUES (1)")
    txn = await sim["n2"].begin(
        sql("ALTER TABLE t ADD b DEFAULT 2"),
        sql("CREATE TABLE u AS SELECT * FROM t"),
        sql("DROP TABLE t"),
    )
    assert await txn.rows("SELECT * FROM u") == [[1, 2]]
    await txn.rollback()
    assert await sim["n2"].rows("SELECT * FROM t") == [[1]]
    with pytest.raises(SqlError, match="no such table: u"):
        await sim["n2"].sql("SELECT * FROM u")


@simulated(nodes=5)
async def test_a_snapshot_keeps_the_schema_of_its_version(sim):
    await sim["n1"].script("CREATE TABLE t (a PRIMARY KEY, b)", "INSERT INTO t VALUES (1, 2)")
    snapshot = await sim["n2"].begin(read_only=True)
    await sim["n2"].script("DROP TABLE t", "CREATE TABLE u (x)", "SELECT * FROM u")
    assert await snapshot.rows("SELECT * FROM t") == [[1, 2]]
    with pytest.raises(SqlError, match="no such table: u"):
        await snapshot.sql("SELECT * FROM u")


@simulated(nodes=5)
async def test_tables_created_at_once_through_every_node_all_exist(sim):
    await asyncio.gather(*[sim[name].sql(f"CREATE TABLE {name} (a)") for name in sim.names])
    listed = await sim["n1"].rows("SELECT name FROM sqlite_master WHERE name LIKE 'n_' ORDER BY 1")
    assert listed == [[name] for name in sim.names]


@simulated(nodes=3)
async def test_a_replica_that_missed_the_changes_catches_up_with_them(sim):
    sim.crash("n3")
    await sim["n1"].script(
        "CREATE TABLE t (a PRIMARY KEY, b)",
        "INSERT INTO t VALUES (1, 2)",
        "ALTER TABLE t ADD c DEFAULT 'old'",
        "INSERT INTO t VALUES (2, 3, 'new')",
        "CREATE UNIQUE INDEX one_c ON t (c)",
    )
    await sim.restart("n3")
    sim.crash("n1")
    assert await sim["n3"].rows("SELECT * FROM t WHERE b > 0") == [[1, 2, "old"], [2, 3, "new"]]
    await sim.restart("n1")
    await sim.settled()


@simulated(nodes=3, history_seconds=1)
async def test_a_dropped_table_gives_its_storage_back(sim):
    await sim["n1"].script("CREATE TABLE t (a, b UNIQUE)", "INSERT INTO t VALUES (1, 2)")
    await sim.settled()
    assert len(stored_tables(sim, "n2")) == 2
    await sim["n1"].sql("DROP TABLE t")
    await sim.until(lambda: not any(stored_tables(sim, name) for name in sim.names))


@pytest.mark.long
@simulated(nodes=3, history_seconds=1)
async def test_a_large_unique_index_that_is_rolled_back_gives_its_storage_back(sim, monkeypatch):
    monkeypatch.setattr(new_entries, "STAGED_AT_ONCE", 20)
    await sim["n1"].script(
        "CREATE TABLE t (a PRIMARY KEY, b)",
        f"{NUMBERS.format(50)} INSERT INTO t SELECT i, i FROM n",
    )
    await sim["n2"].begin(sql("CREATE UNIQUE INDEX one_b ON t (b)"))
    await sim.until(lambda: len(stored_tables(sim, "n1")) == 2)
    sim.crash("n2")
    await sim.restart("n2")
    await sim["n1"].sql("CREATE UNIQUE INDEX one_b ON t (b)")
    await asyncio.sleep(SWEEP_SECONDS + 5)
    assert [len(stored_tables(sim, name)) for name in sim.names] == [2, 2, 2]
    with pytest.raises(ConstraintViolation):
        await sim["n3"].sql("INSERT INTO t VALUES (99, 50)")


@pytest.mark.parametrize("crash", [False, True])
@simulated(nodes=3)
async def test_a_large_table_is_indexed_while_it_is_written(sim, monkeypatch, crash):
    monkeypatch.setattr(layout, "INDEX_AT_ONCE_ROWS", 10)
    monkeypatch.setattr(index_build, "LOADED_ROWS", 1)
    monkeypatch.setattr(background, "STEPS_A_SLICE", 1)
    monkeypatch.setattr(layout, "NEARLY_INDEXED_ROWS", 0)
    await sim["n1"].script(
        "CREATE TABLE t (a, b)",
        f"{NUMBERS.format(400)} INSERT INTO t SELECT i, i FROM n",
    )
    await sim.settled()

    def objects(kind):
        query = "SELECT count(*) FROM sqlite_master WHERE type = ? AND sql NOTNULL"
        return sim.node("n2").database.execute(query, (kind,)).fetchone()[0]

    indexes = objects("index")
    await sim["n1"].sql("CREATE INDEX by_b ON t (b)")
    await sim.until(lambda: objects("trigger"))
    await sim["n1"].script("UPDATE t SET b = -b WHERE a IN (1, 400)", "DELETE FROM t WHERE a = 2")
    assert await sim["n2"].rows("SELECT a FROM t WHERE b < 3") == [[400], [1]]
    assert objects("trigger")
    builds = (await sim["n1"].request("GET", "/v1/activity"))["index_builds"]
    assert ("n2", "t", "indexing") in [
        (b["node"], b["table"], b["progress"]["phase"]) for b in builds
    ]
    if crash:
        sim.crash("n2")
        await sim.restart("n2")
    await sim.until(lambda: not objects("trigger"))
    assert objects("index") == indexes + 1
    assert await sim["n2"].rows("SELECT a FROM t WHERE b < 3") == [[400], [1]]
    await sim.settled()


@simulated(nodes=5)
async def test_a_table_lives_only_on_the_nodes_that_it_names(sim):
    await sim["n1"].script(
        "CREATE TABLE one (a) WITH (nodes = 'n5', replicas = 1)",
        "CREATE TABLE every (a) WITH (replicas = 'all')",
        "INSERT INTO one VALUES (1)",
        "INSERT INTO every VALUES (2)",
    )
    await sim.settled()
    assert [len(stored_tables(sim, name)) for name in sim.names] == [1, 1, 1, 1, 2]
    assert (await sim["n2"].sql("SELECT * FROM every"))["stats"]["bytes_moved"] == 0
    sim.crash("n5")
    assert await sim["n2"].rows("SELECT * FROM every") == [[2]]
    with pytest.raises(Unavailable, match="n5"):
        await sim["n2"].sql("SELECT * FROM one")
    sim.crash("n1", "n2", "n3", "n4")
    await sim.restart(*sim.names)
    assert await sim["n3"].rows("SELECT * FROM one, every") == [[1, 2]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("nodes = 'n9'", "no such node"),
        ("replicas = 4", "from 1 to 3"),
        ("shard_key = 'z'", "z"),
        ("colour = 'red'", "no such table option"),
    ],
)
@simulated(nodes=3)
async def test_a_wrong_placement_is_named(sim, options, message):
    with pytest.raises(SqlError, match=message):
        await sim["n1"].sql(f"CREATE TABLE t (a) WITH ({options})")
