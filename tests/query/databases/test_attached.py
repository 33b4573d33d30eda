"""A cluster's other databases are shared, durable, and never made by ATTACH."""

import pytest

from quorlite.protocol.errors import BadRequest, ConstraintViolation, SqlError
from support import simulated, sql

AUX = {"settings": {"attached": {"aux": "aux.db"}}}


async def in_aux(via, *statements):
    await via.sql("CREATE DATABASE IF NOT EXISTS 'aux.db'")
    await via.atomic(*[sql(text, **AUX) for text in statements])


@simulated()
async def test_a_database_that_is_not_there_never_seems_empty(sim):
    via = sim["n1"]
    with pytest.raises(SqlError, match=r"Run CREATE DATABASE 'aux\.db' once"):
        await via.sql("ATTACH ? AS ?", ["aux.db", "aux"])
    await in_aux(via, "CREATE TABLE aux.t AS SELECT 1")
    assert (await sim["n2"].sql("ATTACH ? AS ?", ["aux.db", "aux"]))["settings"] == AUX["settings"]
    assert await sim["n2"].rows("SELECT * FROM t", **AUX) == [[1]]
    assert await via.rows("PRAGMA database_list", **AUX) == [[0, "main", ""], [2, "aux", "aux.db"]]
    assert await via.rows("PRAGMA cluster_databases") == [["aux.db"]]
    assert await via.rows("SELECT name FROM sqlite_master") == []
    for text, message in [
        ("CREATE DATABASE 'AUX.db'", "already exists"),
        ("CREATE DATABASE ''", "a database's name"),
        ("ATTACH 'file:aux.db' AS again", "already attached"),
    ]:
        with pytest.raises(SqlError, match=message):
            await via.sql(text, **AUX)
    with pytest.raises(BadRequest, match="twice"):
        await via.sql("SELECT 1", settings={"attached": {"Main": "aux.db"}})
    await via.sql("DROP DATABASE 'aux.db'")
    for text in (
        "SELECT * FROM t",
        "SELECT * FROM aux.t",
        "SELECT * FROM aux.sqlite_master",
        "CREATE TABLE aux.u (a)",
    ):
        with pytest.raises(SqlError, match="no such database"):
            await sim["n2"].sql(text, **AUX)


@simulated()
async def test_a_new_table_in_main_hides_an_attached_one_through_every_node(sim):
    await in_aux(sim["n1"], "CREATE TABLE aux.t AS SELECT 'aux' a")
    for name in ("n2", "n3"):
        assert await sim[name].rows("SELECT * FROM t", **AUX) == [["aux"]]
    await sim["n1"].sql("CREATE TABLE t AS SELECT 'main' a")
    assert await sim["n2"].rows("SELECT * FROM t", **AUX) == [["main"]]
    assert await sim["n3"].rows("DELETE FROM t RETURNING a", **AUX) == [["main"]]


@pytest.mark.long
@simulated()
async def test_rebuilds_locks_and_the_clusters_setting_cover_it(sim):
    via = sim["n1"]
    await via.post("/v1/cluster/set", foreign_keys=False)
    await in_aux(
        via,
        "CREATE TABLE aux.p (id INTEGER PRIMARY KEY, code UNIQUE) WITH (replicas = 2)",
        "CREATE TABLE aux.c (p REFERENCES p)",
        "CREATE MATERIALIZED VIEW aux.m AS SELECT code, count(*) n FROM p GROUP BY code",
        "INSERT INTO p VALUES (1, 'a'), (2, 'b')",
        "INSERT INTO c VALUES (7)",
        "REINDEX",
    )
    sim.crash(*sim.names)
    await sim.restart(*sim.names)
    with pytest.raises(ConstraintViolation, match=r"UNIQUE constraint failed: p\.code"):
        await sim["n2"].sql("INSERT INTO p VALUES (3, 'a')", **AUX)
    assert await sim["n3"].rows("SELECT * FROM m ORDER BY 1", **AUX) == [["a", 1], ["b", 1]]
    with pytest.raises(ConstraintViolation, match=r"in the database 'aux\.db'"):
        await via.post("/v1/cluster/set", foreign_keys=True)
    await sim["n2"].sql("DELETE FROM c", **AUX)
    await via.post("/v1/cluster/set", foreign_keys=True)
    with pytest.raises(ConstraintViolation, match="FOREIGN KEY"):
        await sim["n2"].sql("INSERT INTO c VALUES (7)", **AUX)
    take = "SELECT p.id FROM p CROSS JOIN own ORDER BY p.id LIMIT 1 FOR UPDATE OF p SKIP LOCKED"
    for job in (1, 2):
        own = {"settings": AUX["settings"] | {"lease": f"worker {job}"}}
        grant = {"op": "grant", "lease": f"worker {job}", "ttl": 100}
        await via.atomic(grant)
        await via.sql("CREATE TEMP TABLE own AS SELECT 1", **own)
        assert (await via.begin(sql(take, **own))).results[0]["rows"] == [[job]]
