"""libSQL's ALTER COLUMN ... TO changes a column's rules, and never its stored values."""

import pytest

from quorlite.protocol.errors import ConstraintViolation, SqlError, Unsupported
from support import simulated

DEFINITIONS = "SELECT name, sql FROM sqlite_master ORDER BY name"


@simulated()
async def test_a_column_gains_and_loses_its_rules_on_every_node(sim):
    n1, n2 = sim["n1"], sim["n2"]
    await n1.script(
        "CREATE TABLE p (id INTEGER PRIMARY KEY)",
        "CREATE TABLE t (id INTEGER PRIMARY KEY AUTOINCREMENT, p INT, u TEXT UNIQUE)",
        "INSERT INTO p VALUES (1), (2)",
        "INSERT INTO t VALUES (1, 1, 'a'), (2, 2, 'b')",
        "ALTER TABLE t ADD v INT DEFAULT 3",
        "CREATE INDEX by_v ON t (v)",
        'ALTER TABLE `t` ALTER COLUMN "v" TO "v" integer NOT NULL DEFAULT 5 CHECK (t.v > 0);',
        "ALTER TABLE main.T ALTER COLUMN P TO p INT REFERENCES p (id) ON DELETE CASCADE",
        "ALTER TABLE t ALTER COLUMN u TO u VARCHAR(9) NOT NULL UNIQUE",
    )
    for values, message in [
        ("1, 'c', NULL", "NOT NULL"),
        ("1, 'c', 0", "CHECK"),
        ("9, 'c', 1", "FOREIGN KEY"),
        ("1, 'a', 1", "UNIQUE"),
    ]:
        with pytest.raises(ConstraintViolation, match=message):
            await n2.sql(f"INSERT INTO t (p, u, v) VALUES ({values})")
    await n2.script(
        "INSERT INTO t (p, u) VALUES (1, 'c')",
        "DELETE FROM p WHERE id = 2",
        "ALTER TABLE t ALTER COLUMN v TO v INT",
    )
    await n1.sql("INSERT INTO t (p, u) VALUES (1, 'd')")
    assert await n1.rows("SELECT u, v FROM t ORDER BY v") == [["d", None], ["a", 3], ["c", 5]]
    assert await n2.rows("SELECT u FROM t WHERE v = 3") == [["a"]]
    assert await n2.rows("PRAGMA integrity_check") == [["ok"]]


@simulated()
async def test_a_refused_definition_changes_nothing(sim):
    n1 = sim["n1"]
    await n1.script(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, v INT, u TEXT UNIQUE, g AS (v + 1))",
        "INSERT INTO t (id, v, u) VALUES (1, NULL, 'a'), (2, -1, 'b')",
        "CREATE VIEW w AS SELECT v FROM t",
        "CREATE MATERIALIZED VIEW m AS SELECT u, count(*) AS n FROM t GROUP BY u",
    )
    before = await n1.rows(DEFINITIONS)
    for table, change, error, message in [
        ("t", "v TO v INT NOT NULL", ConstraintViolation, "NULL value in t.v"),
        ("t", "v TO v INT CHECK (v > 0)", ConstraintViolation, "CHECK"),
        ("t", "v TO v INT CHECK (json(u))", SqlError, "malformed JSON"),
        ("t", "v TO v TEXT", Unsupported, "affinity"),
        ("t", "v TO v INT COLLATE NOCASE", Unsupported, "collation"),
        ("t", "v TO v INT UNIQUE", Unsupported, "UNIQUE"),
        ("t", "u TO u TEXT", Unsupported, "UNIQUE"),
        ("t", "id TO id INT PRIMARY KEY", Unsupported, "PRIMARY KEY"),
        ("t", "id TO id INTEGER", Unsupported, "PRIMARY KEY"),
        ("t", "id TO id INTEGER PRIMARY KEY AUTOINCREMENT", Unsupported, "AUTOINCREMENT"),
        ("t", "g TO g AS (v + 2)", Unsupported, "generated"),
        ("t", "g TO g", Unsupported, "generated"),
        ("t", "v TO v INT CHECK (load_extension(v))", Unsupported, "load_extension"),
        ("t", "v TO v INT CHECK (other)", SqlError, "no such column"),
        ("t", "v TO v INT NOT", SqlError, "syntax error"),
        ("t", "v TO x INT", SqlError, "RENAME COLUMN"),
        ("t", "v TO v INT, x INT", SqlError, "one column"),
        ("t", "x TO x INT", SqlError, "no such column"),
        ("x", "v TO v INT", SqlError, "no such table"),
        ("w", "v TO v INT", SqlError, "may not be altered"),
        ("m", "n TO n INT", Unsupported, "materialized view"),
        ("kv", "value TO value TEXT DEFAULT 1", Unsupported, "kv"),
    ]:
        with pytest.raises(error, match=message):
            await n1.sql(f"ALTER TABLE {table} ALTER COLUMN {change}")
    assert await sim["n2"].rows(DEFINITIONS) == before
    assert await n1.rows("SELECT id, v, g FROM t ORDER BY id") == [[1, None, None], [2, -1, 0]]
