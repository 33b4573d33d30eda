"""Statements that common builds of SQLite take, and the pinned one does not by itself."""

import pytest

from quorlite.protocol.errors import SqlError
from support import simulated

TABLES = {
    "rowid": "CREATE TABLE t (id INTEGER PRIMARY KEY, g, n)",
    "hidden-rowid": "CREATE TABLE t (id, g, n)",
    "without-rowid": "CREATE TABLE t (id, g, n, PRIMARY KEY (g, id)) WITHOUT ROWID",
    "null-shard-key": (
        "CREATE TABLE t (id PRIMARY KEY, g, n, s) WITHOUT ROWID WITH (shard_key = 's')"
    ),
}
FILL = "INSERT INTO t (id, g, n) SELECT value, value % 2, 0 FROM json_each('[1,2,3,4,5,6,7,8]')"


@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
@simulated()
async def test_an_update_or_a_delete_takes_order_by_and_limit(sim, table):
    db = sim["n1"]
    await db.script(table, "CREATE INDEX by_g ON t (g)", FILL)
    update = "UPDATE t AS x INDEXED BY by_g SET n = ? WHERE x.g = ? RETURNING id, ? "
    updated = await db.sql(update + "ORDER BY id DESC LIMIT ? OFFSET ?", [7, 1, "r", 2, 1])
    assert (updated["columns"], sorted(updated["rows"])) == (["id", "?"], [[3, "r"], [5, "r"]])
    delete = "WITH t (id) AS (VALUES (1)) DELETE FROM t NOT INDEXED WHERE n = :n "
    deleted = await db.sql(delete + "ORDER BY -id * :one LIMIT :one, 2", {"n": 0, "one": 1})
    assert deleted["changes"] == 2
    await db.sql(
        "UPDATE OR IGNORE t SET n = p.v IS DISTINCT FROM 0 "
        "FROM (SELECT 0 k, 9 v UNION ALL SELECT 0, 9) p WHERE g = p.k ORDER BY id LIMIT 2"
    )
    expected = [[1, 0], [2, 1], [3, 7], [4, 1], [5, 7], [8, 0]]
    assert await db.rows("SELECT id, n FROM t ORDER BY id") == expected
    assert (await db.sql("DELETE FROM t LIMIT 0"))["changes"] == 0
    assert (await db.sql("DELETE FROM t LIMIT 4"))["changes"] == 4
    assert (await db.sql("DELETE FROM t LIMIT -1"))["changes"] == 2


@simulated()
async def test_a_limited_write_has_sqlites_errors_and_still_goes_by_key(sim):
    db = sim["n1"]
    await db.script(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, body) WITH (nodes = 'n2', replicas = 1)",
        "WITH n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 2000) "
        "INSERT INTO t SELECT i, printf('%100d', i) FROM n",
    )
    for statement, error in [
        ("DELETE FROM t ORDER BY id", "ORDER BY without LIMIT on DELETE"),
        ("DELETE FROM absent LIMIT 1", r"no such table: absent \(line 1, column 13\)"),
        ("UPDATE t SET body = 1 ORDER BY nope LIMIT 1", r"no such column: nope .*column 32"),
        ("DELETE FROM t LIMIT 1) OR (1", "syntax error"),
        ("DELETE FROM t LIMIT 1 RETURNING id", "syntax error"),
    ]:
        with pytest.raises(SqlError, match=error):
            await db.sql(statement)
    deleted = await db.sql("DELETE FROM t WHERE id IN (1, 2, 3, 4) ORDER BY id LIMIT 3")
    assert (deleted["changes"], deleted["stats"]["bytes_moved"] < 5000) == (3, True)


@simulated()
async def test_soundex_works_in_queries_and_definitions(sim):
    db = sim["n1"]
    names = ["Robert", "Rupert", "Ashcraft", "Pfister", "  lee", "42", None]
    codes = await db.rows(f"VALUES ({', '.join(['soundex(?)'] * len(names))})", names)
    assert codes == [["R163", "R163", "A226", "P236", "L000", "?000", "?000"]]
    await db.script(
        "CREATE TABLE t (name, CHECK (soundex(name) <> '?000'))",
        "CREATE UNIQUE INDEX sounds ON t (soundex(name))",
        "INSERT OR IGNORE INTO t VALUES ('Robert'), ('Rupert'), ('42'), ('Lee')",
    )
    assert await db.rows("SELECT name FROM t WHERE soundex(name) = 'R163'") == [["Robert"]]


@pytest.mark.long
@simulated()
async def test_a_statement_may_have_more_parameters_than_sqlite_has_variables(sim):
    db, count = sim["n1"], 33_000
    await db.sql("CREATE TABLE t (a INT, b TEXT)")
    rows = ", ".join(["(?, ?)"] * (count // 2))
    await db.sql(f"INSERT INTO t VALUES {rows}", list(range(count)))
    assert await db.rows("SELECT count(*), max(a), max(+b + 0) FROM t") == [
        [16_500, 32_998, 32_999]
    ]
    values = [*range(-39_999, 0), 32_999]
    # The text column's affinity applies to the last one, as it does to a variable.
    found = await db.sql("SELECT a, ?40000 FROM t WHERE b IN (?1, ?40000) LIMIT?40000", values)
    assert (found["columns"], found["rows"]) == (["a", "?40000"], [[32_998, 32_999]])


@simulated()
async def test_an_error_is_placed_in_characters(sim):
    with pytest.raises(SqlError, match=r'near "1": syntax error \(line 2, column 8\)'):
        await sim["n1"].sql("SELECT 1,\n'é€' a 1")
