"""No list of tables has kv or its indexes, and nothing of an application's can take its name."""

import pytest

from quorlite.protocol.errors import SqlError
from support import simulated, sql

LISTS = (
    "SELECT name FROM sqlite_master",
    "SELECT name FROM main.sqlite_schema",
    "SELECT name FROM pragma_table_list WHERE name NOT GLOB 'sqlite_*'",
)


@simulated()
async def test_kv_and_its_indexes_are_unlisted_and_still_work(sim):
    via = sim["n1"]
    await via.script("CREATE TABLE t (a)", "CREATE INDEX by_value ON kv (value)")
    await via.put("t", 1)
    for listing in LISTS:
        assert await via.rows(listing) == [["t"]]
        assert await via.rows(f"INSERT INTO t {listing} RETURNING a") == [["t"]]
        assert await via.rows(f"SELECT value FROM kv WHERE key IN ({listing})") == [["1"]]
    assert "kv" not in [row[1] for row in await via.rows("PRAGMA table_list")]
    for by_name in ("PRAGMA table_list(kv)", "SELECT * FROM pragma_table_list('KV')"):
        assert await via.rows(by_name) == [["main", "kv", "table", 2, 1, 0]]
    assert await via.rows("SELECT ncol FROM pragma_table_list('T')") == [[1]]
    assert [row[1] for row in await via.rows("PRAGMA table_info(kv)")] == ["key", "value"]
    assert "by_value" in [row[1] for row in await via.rows("PRAGMA index_list(kv)")]
    whole = "SELECT name FROM quorlite_schema ORDER BY 1"
    assert await via.rows(whole) == [["by_value"], ["kv"], ["t"]]
    own = {"settings": {"lease": "own"}}
    await via.atomic({"op": "grant", "lease": "own", "ttl": 100})
    txn = await via.begin(
        sql("DROP INDEX by_value"), sql("CREATE TEMP TABLE brief (a UNIQUE)", **own)
    )
    await txn.sql("INSERT INTO brief VALUES (1)", **own)
    assert await txn.rows(f"SELECT name FROM ({whole}), brief", **own) == [["kv"], ["t"]]
    assert await txn.rows(LISTS[0], **own) == [["t"]]
    await txn.rollback()
    # A query that fails must leave its scratch database fit for the next.
    with pytest.raises(SqlError, match="malformed JSON"):
        await via.rows("SELECT json(name) FROM sqlite_master")
    assert await via.rows(whole) == [["by_value"], ["kv"], ["t"]]


@simulated()
async def test_an_application_cannot_take_the_name(sim):
    via = sim["n1"]
    await via.sql("CREATE TABLE t (a)")
    for statement in (
        "CREATE TABLE kv (k, v)",
        "CREATE TABLE IF NOT EXISTS kv (key TEXT PRIMARY KEY, value TEXT)",
        'CREATE TABLE IF NOT EXISTS main."KV" AS SELECT 1',
        "CREATE TEMP TABLE IF NOT EXISTS [kv] (a)",
        "CREATE VIEW IF NOT EXISTS 'kv' AS SELECT 1",
        "CREATE MATERIALIZED VIEW IF NOT EXISTS kv AS SELECT count(*) FROM t",
        "CREATE UNIQUE INDEX IF NOT EXISTS kv ON t (a)",
        "ALTER TABLE t RENAME TO kv",
    ):
        with pytest.raises(SqlError, match="taken by the built-in table"):
            await via.sql(statement)
    await via.script(
        "ALTER TABLE t RENAME a TO kv", "CREATE TRIGGER kv AFTER INSERT ON t BEGIN SELECT 1; END"
    )
    assert await via.rows(LISTS[0]) == [["t"], ["kv"]]
