"""Temporary objects belong to one connection, hold up no other, and go when it does."""

import asyncio

import pytest
from hrana_client import Failed, Stream

from quorlite.protocol.errors import SqlError, Unsupported
from quorlite.query.write.sweeper import SWEEP_SECONDS
from support import simulated, sql


async def connection(sim, name, ttl=1000):
    await sim["n1"].atomic({"op": "grant", "lease": name, "ttl": ttl})
    return {"settings": {"lease": name}}


async def stored_tables(sim):
    """Count a replica's tables, once what has been dropped has been collected."""
    await asyncio.sleep(SWEEP_SECONDS + 5)
    await sim.settled()
    return sim.count("n2", "tables")


@simulated()
async def test_an_open_transaction_on_temp_holds_up_nobody_and_shows_nothing(sim):
    one, other, via = await connection(sim, "one"), await connection(sim, "other"), sim["n2"]
    await via.script("CREATE TABLE t (a)", "INSERT INTO t VALUES ('main')")
    version = await via.rows("PRAGMA schema_version")
    steps = ["CREATE TEMP TABLE t (a UNIQUE)", "INSERT INTO t VALUES ('one')"]
    steps += ["CREATE TEMP VIEW v AS SELECT * FROM main.t", "CREATE INDEX i ON t (a)"]
    txn = await sim["n1"].begin(*[sql(step, **one) for step in steps])
    patient = {"settings": other["settings"] | {"busy_timeout": 50}}
    await via.sql("CREATE TEMP TABLE t AS SELECT 'other'", **patient)
    assert await via.rows("PRAGMA schema_version") == version
    await via.sql("ALTER TABLE t ADD b", settings={"busy_timeout": 50})
    await txn.commit()
    assert await via.rows("SELECT * FROM t", **one) == [["one"]]
    assert await via.rows("SELECT * FROM v", **one) == [["main", None]]
    assert await via.rows("SELECT * FROM t", **other) == [["other"]]
    listed = "SELECT name FROM sqlite_master UNION ALL SELECT name FROM sqlite_temp_master"
    assert await via.rows(listed) == [["t"]]
    at = (await via.sql("SELECT 1"))["version"]
    manifest = await via.request("GET", f"/v1/backup/manifest?version={at}")
    assert (len(manifest["definitions"]), manifest["databases"]) == (2, {})


@pytest.mark.long
@simulated(history_seconds=2)
async def test_a_dead_connection_leaves_nothing_and_a_lost_one_is_told(sim):
    via = sim["n1"]
    await via.script("CREATE TABLE t (a)", "INSERT INTO t VALUES ('main')")
    before, lost = await stored_tables(sim), await connection(sim, "lost", ttl=3)
    await via.sql("CREATE TEMP TABLE t (a UNIQUE)", **lost)
    await via.sql("INSERT INTO t VALUES (1)", **lost)
    lost["settings"] |= (await via.sql("ATTACH '' AS m", **lost))["settings"]
    await via.sql("CREATE TABLE m.t AS SELECT 1", **lost)
    assert sim.count("n2", "tables") > before
    await asyncio.sleep(SWEEP_SECONDS)
    assert await stored_tables(sim) == before
    for text in ("SELECT * FROM t", "DELETE FROM t", "DROP TABLE t", "CREATE TEMP TABLE u (a)"):
        with pytest.raises(SqlError, match="has lost its temporary objects"):
            await via.sql(text, **lost)
    assert await via.rows("SELECT * FROM t") == [["main"]]


@pytest.mark.long
@simulated(history_seconds=2)
async def test_they_outlast_restarts_and_idle_counters(sim):
    own = await connection(sim, "own")
    await sim["n1"].sql("CREATE TEMP TABLE t (id INTEGER PRIMARY KEY AUTOINCREMENT)", **own)
    await sim["n1"].sql("INSERT INTO t VALUES (NULL), (NULL)", **own)
    await sim["n1"].sql("DELETE FROM t WHERE id = 2", **own)
    await asyncio.sleep(SWEEP_SECONDS + 1)
    sim.crash(*sim.names)
    await sim.restart(*sim.names)
    await sim["n2"].sql("INSERT INTO t VALUES (NULL)", **own)
    assert await sim["n3"].rows("SELECT id <> 2 FROM t", **own) == [[1], [1]]


@pytest.mark.long
@simulated(
    history_seconds=2, idle_stream_seconds=3, idle_transaction_seconds=2, statement_seconds=1
)
async def test_a_stream_keeps_them_until_it_closes(sim):
    before, stream = await stored_tables(sim), Stream(sim["n1"])
    await stream.run("BEGIN", "CREATE TEMP TABLE t AS SELECT 1 a", "COMMIT")
    for _ in range(12):
        await asyncio.sleep(2.5)
        assert await stream.run("SELECT a FROM t") == [[1]]
    described = await stream.ask({"type": "describe", "sql": "SELECT * FROM t"})
    assert [column["name"] for column in described["cols"]] == ["a"]
    with pytest.raises(Failed, match="no such table"):
        await Stream(sim["n1"]).run("SELECT a FROM t")
    await stream.ask({"type": "close"})
    assert await stored_tables(sim) == before


@pytest.mark.parametrize("timing", ["AFTER", "INSTEAD OF"])
@simulated(nodes=1, replicas=1)
async def test_a_trigger_rests_while_another_kind_of_object_has_its_tables_name(sim, timing):
    own, via = await connection(sim, "own"), sim["n1"]
    kinds = [("TABLE", "CREATE TABLE t (a)"), ("VIEW", "CREATE VIEW t AS SELECT 1 a")]
    (kind, create), (other_kind, create_other) = kinds if timing == "AFTER" else kinds[::-1]
    await via.script(create, "CREATE TABLE log (a)")
    trigger = f"CREATE TEMP TRIGGER g {timing} INSERT ON t BEGIN INSERT INTO log VALUES (1); END"
    await via.sql(trigger, **own)
    await via.script(f"DROP {kind} t", create_other)
    await via.sql("INSERT INTO log SELECT count(*) FROM t WHERE a = 2", **own)
    await via.script(f"DROP {other_kind} t", create)
    await via.sql("INSERT INTO t VALUES (1)", **own)
    assert await via.rows("SELECT a FROM log ORDER BY a") == [[0], [1]]


@simulated()
async def test_what_cannot_be_kept_is_refused(sim):
    for text in ("CREATE TEMP TABLE t (a)", "CREATE VIEW temp.v AS SELECT 1", "ATTACH '' AS m"):
        with pytest.raises(Unsupported, match="Grant a lease"):
            await sim["n1"].sql(text)
    own = await connection(sim, "own")
    with pytest.raises(Unsupported, match="neither replicas nor nodes"):
        await sim["n1"].sql("CREATE TEMP TABLE t (a) WITH (replicas = 1)", **own)
    with pytest.raises(SqlError, match="taken by the built-in table"):
        await sim["n1"].sql("CREATE TEMP VIEW kv AS SELECT 1", **own)
    with pytest.raises(Unsupported, match="not supported on kv"):
        await sim["n1"].sql("CREATE TEMP TRIGGER g DELETE ON kv BEGIN SELECT 1; END", **own)
    with pytest.raises(Unsupported, match="connections share"):
        await sim["n1"].sql("ATTACH 'file::memory:?cache=shared' AS m", **own)
